"""One measurement, in a process of its own: `measure.py NAME JSON_ARGUMENTS` prints JSON."""

import functools
import importlib
import json
import resource
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from engines import in_turns, seconds_per_call, timed
from weights_beside import Checkpoint
from workloads import WORKLOADS, exported

Figures = dict[str, Any]


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def normal(*shape: int) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(0).standard_normal(shape).astype("float16")}


def turns(name: str, models: str, scratch: str, peers: list[str]) -> Figures:
    """`name` is a workload's, or that of an exported model's folder."""
    folder = Path(models)
    make = WORKLOADS.get(name) or (lambda *_: exported(folder / name))
    return in_turns(make(folder, Path(scratch)), peers)


def symbolic(path: str, shapes: list[list[int]]) -> Figures:
    """For each shape, the time of one model that takes any over that of one built for it."""
    import tvm_dtype_passes as dp

    options = {"samples": [normal(*shapes[0])]}
    flexible, ratios = dp.compile(path, **options), []
    for shape in shapes:
        fixed = dp.compile(path, shapes={"x": shape}, samples=[feeds := normal(*shape)])
        calls = [lambda m=m, feeds=feeds: m.run(feeds) for m in (flexible, fixed)]
        rounds = [[seconds_per_call(call, 0.3) for call in calls] for _ in range(3)]
        ratios.append(statistics.median(a / b for a, b in rounds))
    return {"ratios": ratios}


def stages(path: str) -> Figures:
    """Measures the processor time of the passes without calibration, and of TVM's own build."""
    import tvm

    import tvm_dtype_passes as dp
    from tvm_dtype_passes.tvm_ir.version import IR

    warnings.simplefilter("ignore", dp.RangeWarning)
    stock = importlib.import_module("tvm.relay").build if IR == "relay" else tvm.compile
    steps = {"passes": dp.pipeline(), "build": lambda module: stock(module, dp.host_target())}
    result, figures = dp.from_onnx(path), {}
    for name, step in steps.items():
        result, figures[name] = timed(functools.partial(step, result), time.process_time)
    return figures


def growth(small: str, large: str, shape: list[int], is_to_onnx: bool) -> Figures:
    """Measures the processor time of each stage on a small graph and on a large one."""
    import tvm_dtype_passes as dp

    shapes = {"x": shape}
    precisions = {"mixed": {}, "float16": {"samples": [normal(*shape)]}}

    def seconds_on(path: str) -> dict[str, float]:
        module, seconds = None, {}
        if not is_to_onnx:
            module, seconds["import"] = timed(lambda: dp.from_onnx(path, shapes), time.process_time)
        for precision, options in precisions.items():
            if is_to_onnx:
                call = functools.partial(
                    dp.to_onnx, path, shapes=shapes, precision=precision, **options
                )
            else:
                call = functools.partial(dp.pipeline(precision=precision, **options), module)
            seconds[f'`"{precision}"`'] = timed(call, time.process_time)[1]
        return seconds

    # The first round loads our modules, which would flatter the ratio.
    _, few, many = map(seconds_on, (small, small, large))
    return {stage: (few[stage], many[stage]) for stage in few}


def large(path: str, shape: list[int]) -> Figures:
    import tvm_dtype_passes as dp

    feeds = normal(*shape)
    compiled, build = timed(lambda: dp.compile(path, shapes={"x": shape}, samples=[feeds]))
    figures = {"build": build, "memory": peak_bytes()}
    assert all(np.isfinite(result).all() for result in compiled.run(feeds).values())
    return figures


def conversion(path: str, result: str) -> Figures:
    """The processor time of `to_onnx`, with no options."""
    import tvm_dtype_passes as dp

    seconds = timed(functools.partial(dp.to_onnx, path, result), time.process_time)[1]
    return {"seconds": seconds, "memory": peak_bytes()}


def compilation(path: str) -> Figures:
    """The same for `compile`."""
    import tvm_dtype_passes as dp

    seconds = timed(functools.partial(dp.compile, path), time.process_time)[1]
    return {"seconds": seconds, "memory": peak_bytes()}


def parameters(path: str, shapes: list[list[int]]) -> Figures:
    """For each shape, the time with weights as parameters over that with constants."""
    import tvm_dtype_passes as dp

    weights, ratios = Checkpoint(path), []
    for shape in shapes:
        options, feeds = {"shapes": {"x": shape}}, normal(*shape)
        models = dp.compile(weights.model, weights=weights, **options), dp.compile(path, **options)
        calls = [functools.partial(model.run, feeds) for model in models]
        np.testing.assert_allclose(*(next(iter(call().values())) for call in calls), atol=0.01)
        rounds = [[seconds_per_call(call, 0.3) for call in calls] for _ in range(3)]
        ratios.append(statistics.median(a / b for a, b in rounds))
    return {"ratios": ratios}


def lazy(path: str, shape: list[int]) -> Figures:
    """The time of the passes on weights that load one at a time, and the memory that they add."""
    import tvm_dtype_passes as dp

    weights = Checkpoint(path)
    module, passes = dp.from_onnx(weights.model, {"x": shape}), dp.pipeline(weights=weights)
    before = peak_bytes()
    return {"seconds": timed(lambda: passes(module))[1], "memory": peak_bytes() - before}


if __name__ == "__main__":
    measurements = {f.__name__: f for f in (turns, symbolic, stages, growth, large)}
    measurements |= {f.__name__: f for f in (parameters, lazy, conversion, compilation)}
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    print(json.dumps(measurements[sys.argv[1]](*json.loads(sys.argv[2]))))
