"""Lets several engines take turns at one piece of work, in one process."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Run, Workload

THREADS = int(os.environ["TVM_NUM_THREADS"])
_ROUNDS = 5
_REST = 0.1  # seconds, for the threads of the engine before to stop spinning


def seconds_per_call(function: Callable[[], Any], budget: float = 2) -> float:
    """The median after a first call, which loads the model."""
    function()
    times: list[float] = []
    while sum(times) < budget:
        times.append(timed(function)[1])
    return statistics.median(times)


def timed(
    function: Callable[[], Any], clock: Callable[[], float] = time.perf_counter
) -> tuple[Any, float]:
    start = clock()
    return function(), clock() - start


def ours(path: Path, precision: str | None = None) -> Run:
    import tvm_dtype_passes as dp

    model = dp.compile(path, precision=precision)
    return lambda feeds: list(model.run(feeds).values())


def stock_tvm(path: Path) -> Run:
    """TVM's own build for this CPU. Its ONNX importers do not read all of these models."""
    import tvm

    import tvm_dtype_passes as dp
    from tvm_dtype_passes.tvm_ir.version import IR, to_tensor

    module, target = dp.from_onnx(path), dp.host_target()
    if IR == "relax":
        main = tvm.relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
        names = [str(parameter.name) for parameter in module["main"].params]
        return lambda feeds: [main(*(to_tensor(feeds[name]) for name in names)).numpy()]
    from tvm import relay
    from tvm.contrib.graph_executor import GraphModule

    with tvm.transform.PassContext(opt_level=3, config={"tir.disable_cse_tir": True}):
        graph = GraphModule(relay.build(module, target)["default"](tvm.cpu()))

    def run(feeds: Any) -> Any:
        graph.run(**feeds)
        return [graph.get_output(0).numpy()]

    return run


def onnx_runtime(path: Path) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def open_vino(path: Path, **hints: str) -> Run:
    """By default it multiplies in bfloat16 where the CPU can."""
    import openvino

    options = {"INFERENCE_NUM_THREADS": THREADS, **hints}
    compiled = openvino.Core().compile_model(path, "CPU", options)
    return lambda feeds: list(compiled(feeds).values())


PEERS = {
    "ONNX Runtime": onnx_runtime,
    "OpenVINO, float32": functools.partial(open_vino, INFERENCE_PRECISION_HINT="f32"),
    "OpenVINO, default": open_vino,
    "stock TVM": stock_tvm,
}


def in_turns(workload: Workload, peers: list[str]) -> dict[str, Any]:
    """Our compile time, and each engine's seconds, with its ratio and error to the first peer."""
    run, build = timed(lambda: ours(workload.ours, workload.precision))
    runs = {name: PEERS[name](workload.theirs) for name in peers} | {"ours": run}
    results = {name: workload.work(run).astype("float64") for name, run in runs.items()}
    want = results[peers[0]]
    errors = {name: np.linalg.norm(x - want) / np.linalg.norm(want) for name, x in results.items()}
    assert errors["ours"] <= workload.error, "a wrong result"
    times: dict[str, list[float]] = {name: [] for name in runs}
    for name in [*runs] * _ROUNDS:
        time.sleep(_REST)
        times[name].append(seconds_per_call(lambda run=runs[name]: workload.work(run), 0.3))
    return {
        "build": build,
        "errors": errors,
        "seconds": {name: statistics.median(times[name]) for name in runs},
        "ratios": {name: np.median(np.divide(times[name], times[peers[0]])) for name in runs},
    }
