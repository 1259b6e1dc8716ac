"""Small programs for the CPU back end's tests, and their comparison with NumPy."""

import warnings

import numpy as np

from tvm_dtype_passes import cpu, dtypes, ir
from tvm_dtype_passes.cpu.kernels import NO_KERNELS
from tvm_dtype_passes.graph import dims
from tvm_dtype_passes.graph.builder import Builder, constant
from tvm_dtype_passes.graph.graph import Program, Value, name_values
from tvm_dtype_passes.interpreter import Interpreter

F16, F32 = "float16", "float32"
BATCH, LENGTH = dims.symbol("batch"), dims.symbol("length")


def random(dtype, shape, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtypes.is_float(dtype):
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(0, 2 if dtype == "bool" else 200, shape).astype(dtype)


def weight(*shape, dtype=F16):
    return constant(random(dtype, shape, seed=99))


def program(function, *inputs):
    """`inputs` are pairs of a dtype and a shape."""
    with Builder() as builder:
        values = [Value(*pair, f"x{index}") for index, pair in enumerate(inputs)]
        results = function(*values)
        results = [results] if isinstance(results, Value) else list(results)
    names = [f"y{index}" for index in range(len(results))]
    return name_values(Program({"main": builder.finish(values, results)}, names))


def feeds(source, sizes):
    shapes = [dims.substitute(value.shape, sizes) for value in source.main.inputs]
    return [random(x.dtype, shapes[seed], seed) for seed, x in enumerate(source.main.inputs)]


def assert_agrees(source, run, arrays):
    """Sums may differ in their order, and a float16 so in its last place."""
    expected = Interpreter(source, rounded=True).run(arrays)
    in_half = any(node.output.dtype == F16 for node in source.walk())
    for value, got, want in zip(source.main.outputs, run(arrays), expected, strict=True):
        assert (got.dtype, got.shape) == (value.dtype, want.shape)
        if dtypes.is_float(value.dtype):
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=scale * (1e-3 if in_half else 2e-6))
        else:
            np.testing.assert_array_equal(got, want)


def build(source, target=None):
    """Without the fall back to TVM's own lowering, which would hide a fault of ours."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", NO_KERNELS)
        return cpu.build(ir.write(source), target)


def check(function, *inputs, sizes=({},), target=None):
    source = program(function, *inputs)
    library = build(source, target)
    for chosen in sizes:
        assert_agrees(source, library.run, feeds(source, chosen))
