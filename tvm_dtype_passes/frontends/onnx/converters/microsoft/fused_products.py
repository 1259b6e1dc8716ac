"""Matrix products with something fused in, and those of quantized operands."""

from typing import Literal

import numpy as np

from .....dtypes import accumulator
from .....errors import Error, require
from .....graph import dims
from .....graph.builder import constant, emit, op
from .....graph.casts import cast
from .....graph.indexing import along, permute, positions, reshape, slice_axis, with_shape
from .....graph.program import Value
from ...folding import known
from ..operands import axis_of, choice, move_axis, single, wide
from ..quantization import in_a_dtype_of_tvm
from ..table import CONVERTERS, in_microsoft


def biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + with_shape(cast(bias, y.dtype), y.shape[-1:])


@in_microsoft("FusedMatMul")
def _fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, is_transposed: int, has_rows_first: int) -> Value:
        x = move_axis(x, 0, -2) if has_rows_first else x
        return move_axis(x, -1, -2) if is_transposed and x.rank > 1 else x

    is_disputed = transA and a.rank > 1 and b.rank == 1
    require(not is_disputed, "ONNX Runtime departs from its own spec for transA with a vector")
    if transBatchA or transBatchB:
        require(a.rank == b.rank > 2, "to transpose batches, both need one rank of at least 3")
    operands = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    y = op.matmul(*operands, dtype=accumulator(a.dtype))
    return cast(y if alpha == 1 else y * alpha, a.dtype)


@in_microsoft("FusedGemm")
def _fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str,
    activation_alpha: float = 0.01,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = CONVERTERS["Gemm"](a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if activation == "LeakyRelu":
        return op.leaky_relu(y, alpha=activation_alpha)
    names = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh", "LeakyRelu": None}
    return emit(choice("activation", activation, names), y)


@in_microsoft("MatMulIntegerToFloat")
def integer_product(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    for parameter in (x for x in (a_scale, a_zero_point) if x is not None):
        require(dims.size(parameter.shape) == 1, f"{parameter} must be one number")
    total = CONVERTERS["MatMulInteger"](a, b, a_zero_point, b_zero_point)
    y = cast(total, "float32") * (single(wide(a_scale)) * wide(b_scale))
    return cast(biased(y, bias), a_scale.dtype)


@in_microsoft("DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero_point = CONVERTERS["DynamicQuantizeLinear"](a)
    return cast(integer_product(codes, b, scale, b_scale, zero_point, b_zero_point, bias), a.dtype)


@in_microsoft("MatMulNBits")
def _matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    # `accuracy_level` is the least that will do, and float32 is the most.
    require(g_idx is None, "the input g_idx is not supported")
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    blocks = -(-K // block_size)
    codes = reshape(_unpacked(b, bits, N * blocks, block_size), (N, blocks, block_size))
    if zero_points is None:
        zeros = constant(2 ** (bits - 1), "uint8")
    else:
        is_packed = zero_points.dtype == "uint8"
        zeros = _unpacked(zero_points, bits, N, blocks) if is_packed else zero_points
        zeros = reshape(zeros, (N, blocks, 1))
    weights = op.dequantize(codes, reshape(scales, (N, blocks, 1)), zeros, dtype="float32")
    weights = permute(slice_axis(reshape(weights, (N, -1)), 1, 0, K), (1, 0))
    return cast(biased(wide(a) @ weights, bias), a.dtype)


@in_microsoft("GatherBlockQuantized")
def _gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Gather rows, and dequantize only those. An index out of range gives zeros."""
    axis, blocked = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    require(block_size >= 0 and scales.rank == data.rank, f"{scales} has no blocks of {data}")
    zeros = constant(0, "int8") if zero_points is None else zero_points
    if data.dtype == "uint8":
        data = _unpacked_like(data, bits, (*data.shape[:-1], data.shape[-1] * 8 // bits))
        middle = constant(2 ** (bits - 1), "uint8")
        zeros = middle if zero_points is None else _unpacked_like(zeros, bits, scales.shape)
    count, block_size = data.shape[axis], block_size or data.shape[blocked]
    indices = cast(indices, "int64")
    is_inside = (indices >= -count) & (indices < count)
    rows = op.where(is_inside, indices, 0) % count

    def gathered(x: Value, block: int) -> Value:
        """Pick, for each element of the result, from `x`, which has one for each block."""
        x = in_a_dtype_of_tvm(x)
        if not x.rank:
            return x
        picked = rows * 0 if x.shape[axis] == 1 else rows // block if axis == blocked else rows
        x = op.take(x, picked, axis=axis)
        if block == 1 or axis == blocked:
            return x
        blocks = positions(data.shape[blocked]) // block
        return op.take(x, blocks, axis=blocked + (indices.rank - 1) * (blocked > axis))

    parameters = (gathered(x, block_size) for x in (scales, zeros))
    y = op.dequantize(gathered(data, 1), *parameters, dtype=scales.dtype)
    return op.where(along(is_inside, range(axis, axis + indices.rank), y.rank), y, 0)


def _unpacked_like(x: Value, bits: int, shape: dims.Shape) -> Value:
    return reshape(_unpacked(x, bits, dims.size(shape[:-1]), shape[-1]), shape)


def _unpacked(x: Value, bits: int, rows: int, count: int) -> Value:
    """Rows of `count` numbers. Each row starts at a byte, and a byte at its lowest bits."""
    array, length = known(x), -(-count * bits // 8)
    if array is None:
        raise Error(f"packed numbers must be constant, but {x} is known only at run time")
    is_packed = (x.dtype, array.size) == ("uint8", rows * length)
    require(is_packed, f"{x} is not {rows} x {length} bytes")
    fields = [(array.reshape(rows, length) >> at) & (2**bits - 1) for at in range(0, 8, bits)]
    return constant(np.stack(fields, axis=2).reshape(rows, -1)[:, :count])
