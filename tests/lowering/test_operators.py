"""Every op that the readers know, in every dtype that its IR accepts for it."""

import numpy as np
import pytest
import tvm
from modules import IR, build, ops, run_stock
from native_calls import CALLS, CHANNELS, is_defined, is_refused, operands
from onnx_models import assert_close
from operators_page import PAGE, opaque_ops, rendered

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.graph.signatures import SIGNATURES
from tvm_dtype_passes.reference.kernels import KERNELS

QUICK = ("float16",) if IR == "relay" else dtypes.HALVES
ERF_ERROR = 1e-13  # in float64


def is_accepted(name, feeds):
    try:
        build(CALLS[name], **feeds)
    except TypeError:
        return False
    return True


def cancellation(name, x, y):
    """A few roundings of the terms that cancel in a result. Halves compute these in float32."""
    noise = 4 * dtypes.epsilon("float64" if x.dtype == "float64" else "float32")
    if name == "nn.gelu" and x.dtype == "float64":
        noise = ERF_ERROR
    if name in ("nn.gelu", "nn.gelu_tanh"):  # x / 2 + x / 2 * erf, where erf is nearly -1
        return noise * abs(x.astype("float64")) / 2
    if name in ("nn.batch_norm", "nn.instance_norm"):  # beta, and a product of about -beta
        return noise * y.astype("float64").ravel()[CHANNELS, None, None]
    return 0


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_the_ir_refuses_just_the_calls_that_the_sweep_expects(dtype):
    feeds = operands(dtype)
    refused = [name for name in CALLS if not is_accepted(name, feeds)]
    assert refused == [name for name in CALLS if is_refused(name, dtype)]


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(dtype, marks=() if dtype in QUICK else pytest.mark.slow) for dtype in dtypes.ALL],
)
def test_a_stock_build_agrees_with_numpy_after_the_passes(dtype):
    feeds = operands(dtype)
    names = [name for name in CALLS if is_defined(name, dtype) and not is_refused(name, dtype)]
    module = build(lambda x, y: tuple(CALLS[name](x, y) for name in names), **feeds)
    legalized = dp.pipeline(bf16="keep")(module)
    assert dp.pipeline(bf16="keep")(legalized).same_as(legalized)

    got = run_stock(legalized, *feeds.values())
    want = dp.evaluate(module, feeds, rounded=True).values()
    declared = [value.dtype for value in tvm_ir.read(module).main.outputs]
    wrong = []
    for name, actual, expected, result_dtype in zip(names, got, want, declared, strict=True):
        try:
            assert actual.dtype == result_dtype
            assert_close([actual], [expected], atol=[cancellation(name, **feeds)])
        except AssertionError as error:
            wrong.append(f"{name}: {error}")
    assert not wrong, "\n".join(wrong)


def test_an_op_without_meaning_in_a_dtype_is_refused():
    module = build(ops.bitwise_and, **operands("float16"))
    with pytest.raises(dp.Error, match=r"bitwise_and .* has no meaning on float16"):
        dp.WidenOps()(module)


def test_float64_erf_has_float64s_precision():
    from math import erf

    x = np.array([0, 1e-200, -0.5, 2, -5.9, 7, np.inf, np.nan])
    (got,) = run_stock(dp.WidenOps()(build(ops.erf, x=x)), x)
    np.testing.assert_allclose(got, list(map(erf, x)), rtol=ERF_ERROR)


def test_every_row_is_an_op_of_tvm_and_has_a_kernel():
    prefix = "relax." if IR == "relax" else ""
    assert {prefix + name for name in tvm_ir.READERS} <= set(map(str, tvm.ir.Op.list_op_names()))
    assert {op for op, _ in tvm_ir.READERS.values()} <= SIGNATURES.keys()
    assert {op for op, _ in tvm_ir.READERS.values()} - KERNELS.keys() == {"resize"}


def test_the_page_lists_each_op_of_tvm_as_known_or_opaque():
    assert "einsum" in opaque_ops()
    assert rendered() in PAGE.read_text("utf-8"), "run `make operators`"
