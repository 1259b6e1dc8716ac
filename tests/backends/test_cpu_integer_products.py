"""Products of integers, for which each kind of CPU has other instructions."""

import numpy as np
import pytest
from cpu_programs import kernels_in
from modules import build, const, ops, run_stock
from native_calls import CALLS, is_defined, is_refused, operands
from onnx_models import assert_identical

import tvm_dtype_passes as dp
from tvm_dtype_passes.backends.cpu.target import parse_target, why_foreign

PRODUCTS = [name for name in CALLS if any(x in name for x in ("conv", "dense", "matmul"))]
slow = pytest.mark.slow


def assert_compiles_and_gives(module, feeds, want, cpu):
    """It runs only where this machine has the CPU's instructions."""
    target = parse_target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu})
    model = dp.compile(module, target=target)
    if why_foreign(target):
        with pytest.raises(dp.Error, match="can't run here"):
            model.run(feeds)
    else:
        assert_identical(list(model.run(feeds).values()), list(want))


@pytest.mark.parametrize(
    ("cpu", "dtype"),
    [
        ("cascadelake", "int8"),
        pytest.param("znver4", "uint8", marks=pytest.mark.slow_on_relay),
        *(pytest.param("cascadelake", x, marks=slow) for x in ("uint8", "int16", "int32")),
        *(pytest.param("znver4", x, marks=slow) for x in ("int8", "int16", "int32")),
    ],
)
def test_the_sweeps_products_compile_for_vnni(cpu, dtype):
    feeds = operands(dtype)
    names = [name for name in PRODUCTS if is_defined(name, dtype) and not is_refused(name, dtype)]
    assert len(names) >= 4
    module = build(lambda x, y: tuple(CALLS[name](x, y) for name in names), **feeds)
    assert_compiles_and_gives(module, feeds, dp.evaluate(module, feeds).values(), cpu)


@pytest.mark.relay
@pytest.mark.parametrize("cpu", ["znver4", pytest.param("haswell", marks=slow)])
def test_quantized_products_neither_crash_nor_saturate(cpu):
    large = np.full((1, 16, 4), 127, "int8")
    how = const(-3, "int32"), const(0, "int32"), const(1, "float32"), const(1, "float32")

    def products(x):
        return (
            ops.qnn.conv2d(
                ops.reshape(x, (16, 4, 1, 1)), const(large.reshape(16, 4, 1, 1)), *how, (1, 1), 16
            ),
            ops.qnn.conv2d(
                ops.reshape(x, (8, 8, 1, 1)),
                const(large.reshape(16, 4, 1, 1)),
                *how,
                (1, 1),
                16,
                groups=2,
            ),
            ops.qnn.dense(ops.reshape(x, (16, 4)), const(large[0]), *how, units=16),
            ops.qnn.batch_matmul(x, const(large), *how),
        )

    shapes = (16, 16, 1, 1), (8, 16, 1, 1), (16, 16), (1, 16, 16)
    want = [np.full(shape, 4 * 130 * 127, "int32") for shape in shapes]
    assert_compiles_and_gives(build(products, x=large), {"x": large}, want, cpu)


@pytest.mark.relay
@pytest.mark.parametrize(
    ("layouts", "dtype", "zeros"),
    [
        (("NHWC", "HWIO"), "uint8", [1, -2, 0, 9, 3, 7]),
        pytest.param(("NCHW", "OIHW"), "int8", 5, marks=slow),
    ],
)
def test_quantized_products_get_kernels_that_agree_with_tvm(layouts, dtype, zeros):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (2, 6, 6, 6)).astype(dtype)
    w = rng.integers(-128, 128, [{"H": 3, "W": 2}.get(axis, 6) for axis in layouts[1]], "int8")
    how = const(-3, "int32"), const(zeros, "int32"), const(1, "float32"), const(1, "float32")
    window = {"strides": (2, 1), "padding": (1, 0, 2, 1), "dilation": (1, 2)}
    window |= dict(zip(["data_layout", "kernel_layout"], layouts))

    def products(x):
        dense = ops.qnn.dense(ops.reshape(x, (12, 36)), const(w.reshape(6, 36)), *how, units=6)
        return ops.qnn.conv2d(x, const(w), *how, (3, 2), 6, **window), dense

    model = dp.compile(module := build(products, x=x))
    assert kernels_in(model._library).count("product") == 2
    assert_identical(list(model.run({"x": x}).values()), run_stock(module, x))
