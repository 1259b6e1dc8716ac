"""Quantized ops."""

from typing import Any

from .... import dtypes
from ....errors import require
from ....graph import dims
from ....graph.builder import constant, op
from ....graph.casts import cast
from ....graph.indexing import along, positions
from ....graph.program import Value
from ....lowering.saturating_casts import quantize
from ..files import element_type
from ..folding import known
from .arithmetic import convert
from .convolutions import convolve
from .operands import axis_of, single, unsqueeze, wide
from .reductions import reduce
from .table import converts


def _broadcastable(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for a tensor, an axis or blocks, in a form that broadcasts to `x`."""
    if dims.size(parameter.shape) == 1:
        return single(parameter)
    axis = axis_of(axis, x.rank)
    if not block_size:
        require(parameter.rank == 1, f"{parameter} needs a block_size")
        return along(parameter, [axis], x.rank)
    return op.take(parameter, positions(x.shape[axis]) // block_size, axis=axis)


@converts("QuantizeLinear")
def _quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    if zero_point is None:
        dtype = element_type(output_dtype, "the result") if output_dtype else "uint8"
        zero_point = constant(0, dtype)
    division = element_type(precision, "precision") if precision else scale.dtype
    require(zero_point.dtype in dtypes.INTEGERS, f"cannot quantize to {zero_point.dtype}")
    scale, zero = (_broadcastable(p, x, axis, block_size) for p in (scale, zero_point))
    return quantize(x, scale, zero, zero_point.dtype, division)


def in_a_dtype_of_tvm(x: Value) -> Value:
    """Convert to a dtype that TVM has. Integers of a few bits stay integers, for our kernels."""
    return x if x.dtype in dtypes.ALL else convert(x, "int8" if "int" in x.dtype else "float32")


@converts("DequantizeLinear")
def _dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype, "the result") if output_dtype else scale.dtype
    require(dtype in dtypes.FLOATS, f"cannot dequantize to {dtype}")

    given = x, scale, constant(0, "int8") if zero_point is None else zero_point
    x, *parameters = map(in_a_dtype_of_tvm, given)
    placed = (_broadcastable(parameter, x, axis, block_size) for parameter in parameters)
    return op.dequantize(x, *placed, dtype=dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    x, axes = wide(x), tuple(range(x.rank))
    low = op.minimum(reduce("min", x, axes, keepdims=False), 0)
    span = op.maximum(reduce("max", x, axes, keepdims=False), 0) - low
    scale = op.where(op.equal(span, 0), 1, span / 255)
    zero_point = op.round(op.clip(-low / scale, 0, 255))
    return quantize(x, scale, zero_point, "uint8"), scale, op.cast(zero_point, dtype="uint8")


def _centered(x: Value, zero_point: Value | None) -> Value:
    """Subtract the zero point, in a dtype that holds it whether `x` is signed or not."""
    require(x.dtype in ("int8", "uint8"), f"{x} is not of 8-bit integers")
    if zero_point is None or ((array := known(zero_point)) is not None and not array.any()):
        return cast(x, "int16")
    return cast(x, "int16") - cast(zero_point, "int16")


def _per_row(parameter: Any) -> Any:
    is_vector = parameter is not None and parameter.rank == 1 and parameter.shape != (1,)
    return unsqueeze(parameter, 1) if is_vector else parameter


@converts("MatMulInteger")
def _matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return op.matmul(_centered(a, _per_row(a_zero)), _centered(b, b_zero), dtype="int32")


@converts("ConvInteger")
def _conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    x = _centered(x, None if x_zero is None else single(x_zero))
    w = _centered(w, None if w_zero is None else _broadcastable(w_zero, w, 0))
    return convolve(x, w, "int32", **attributes)


def _requantize(total: Value, scales: list[Value], scale: Value, zero_point: Value) -> Value:
    """Quantize an int32 total again, by way of float64, which holds it exactly."""
    require(zero_point.dtype in dtypes.INTEGERS, f"cannot quantize to {zero_point.dtype}")
    first, second = (cast(factor, "float64") for factor in scales)
    return quantize(cast(total, "float64") * first * second, scale, zero_point, zero_point.dtype)


@converts("QLinearMatMul")
def _qlinear_matmul(*operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = operands
    total = _matmul_integer(a, b, a_zero, b_zero)
    return _requantize(total, [_per_row(a_scale), b_scale], _per_row(scale), _per_row(zero_point))


@converts("QLinearConv")
def _qlinear_conv(*operands: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero_point, *bias = operands
    total = _conv_integer(x, w, x_zero, w_zero, **attributes)
    if bias and bias[0] is not None:
        total = total + along(bias[0], [1], total.rank)
    scales = [single(x_scale), _broadcastable(w_scale, total, 1)]
    return _requantize(total, scales, single(scale), single(zero_point))
