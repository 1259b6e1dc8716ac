"""Keeps quantized weights as the integers that they are, for a product's kernel to widen.

They are known by their form, so they are found in a module that was written and read again too.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from .... import dtypes
from ....graph import dims
from ....graph.builder import append, constant, op, repeat
from ....graph.casts import cast
from ....graph.indexing import along, reshape
from ....graph.program import Node, Program, Role, Value
from ....graph.signatures import Trait
from ....lowering.definitions import Definition
from ....reference.constants import Constants
from ....reference.kernels import KERNELS
from .rules import has_rule
from .terms import Encoding

_LONGEST_BLOCK = 128  # a depth is padded to whole blocks, and shared out in them
_SHORTEST_BLOCK = 8  # with fewer, the scales would take as much memory as float16 weights


class _Quantized(NamedTuple):
    """A weight is `(codes - zeros) * scales`. All three have its shape, if only as views."""

    codes: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray


def quantized_products(program: Program, constants: Constants) -> dict[Node, Definition]:
    """What takes the place of each product whose weights can stay integers."""
    replaced: dict[Node, Definition] = {}
    made: dict[tuple[object, ...], Definition | None] = {}  # products may share a weight
    for node in program.walk():
        is_product = node.op in ("matmul", "conv") and not node.attrs.get("transpose_a")
        if is_product and node.inputs[1] in constants and has_rule(node):
            key = node.inputs[1], node.op, node.attrs.get("transpose_b"), node.attrs.get("layouts")
            if key not in made:
                made[key] = _replacement(node, constants)
            if definition := made[key]:
                replaced[node] = definition
    return replaced


def _replacement(node: Node, constants: Constants) -> Definition | None:
    if node.output.dtype == "int32":
        return _of_bytes(constants[node.inputs[1]]) if node.op == "matmul" else None
    weight = _quantized(node.inputs[1], constants)
    if weight is None:
        return None
    if node.op == "conv":
        return _scaled_conv(weight, (node.attrs["layouts"] or [(0,)] * 3)[1][0])
    if node.inputs[1].rank != 2:
        return None
    matrices = (x.T if node.attrs["transpose_b"] else x for x in weight)
    return _quantized_matmul(_Quantized(*matrices))


def _of_bytes(weights: np.ndarray) -> Definition | None:
    """Narrow both operands to bytes, and take the first's zero point off the sums instead."""
    if weights.ndim != 2 or dtypes.overflows(weights, "int8").any():
        return None
    stored = constant(weights, "int8")

    def multiply(node: Node, x: Value, _: Value) -> Value:
        codes, zero = _as_byte(x), None
        if (shift := x.made_by("subtract")) and x.dtype in ("int16", "int32"):
            first, second = map(_as_byte, shift.inputs)
            if first is not None and second is not None and first.shape == x.shape:
                codes, zero = (first, second) if dims.size(second.shape) == 1 else (None, None)
        (sums,) = repeat(node, [x if codes is None else codes, stored], ["int32"])
        if zero is None:
            return sums
        totals = weights.sum(axis=int(node.attrs["transpose_b"]), dtype="int32")
        return sums - cast(reshape(zero, ()), "int32") * constant(totals)

    return multiply


def _as_byte(x: Value) -> Value | None:
    """Find the bytes that `x` is a cast of. A small constant stands for itself."""
    if x.constant is not None:
        return x if -256 < x.constant.min() <= x.constant.max() < 256 else None
    widening = x.made_by("cast") if x.dtype in ("int16", "int32") else None
    source = widening.inputs[0] if widening else x
    return source if source.dtype in ("int8", "uint8") else None


def _quantized(value: Value, constants: Constants) -> _Quantized | None:
    views, held_in = [], {value.dtype}
    while (node := value.producer) and _only_hands_on(node):
        views += [node] if node.op != "cast" else []
        value = node.inputs[0]
        held_in.add(value.dtype)
    operands = _dequantized(node, constants) if node and value.is_float else None
    if operands is None or operands[0].dtype.name not in ("int8", "uint8"):
        return None
    codes, (zeros, scales) = operands[0], (dtypes.convert(x, "float32") for x in operands[1:])
    peak = (255 + float(abs(zeros).max())) * float(abs(scales).max())
    if not all(peak <= dtypes.limits(dtype)[1] for dtype in held_in):  # an infinity must stay one
        return None
    arrays = [np.broadcast_to(x, value.shape) for x in (codes, zeros, scales)]
    for view in reversed(views):
        arrays = [KERNELS[view.op](x, **view.attrs) for x in arrays]
    return _Quantized(*arrays)


def _only_hands_on(node: Node) -> bool:
    """Whether it is a view, or a cast between floats at which the model does not round."""
    if node.op != "cast":
        return node.has(Trait.VIEW) and len(node.outputs) == 1
    source, result = node.inputs[0].dtype, node.output.dtype
    is_exact = source in dtypes.HALVES and result == "float32"
    is_ours = node.role is Role.CONVERSION and result != "bfloat16"
    return dtypes.is_float(source) and (is_exact or is_ours)


def _dequantized(node: Node, constants: Constants) -> list[np.ndarray] | None:
    """The codes, zero points and scales of a dequantization, or of its definition."""
    if node.op == "dequantize":
        codes, scales, zeros = (constants[value] for value in node.inputs)
        axis = node.attrs["axis"]
        if axis is not None:
            shape = [-1 if own == axis else 1 for own in range(codes.ndim)]
            zeros, scales = zeros.reshape(shape), scales.reshape(shape)
        return [codes, zeros, scales]
    if node.op != "multiply":
        return None
    (steps, scale), zero = node.inputs, constant(0, "float32")
    if shift := steps.made_by("subtract"):
        steps, zero = shift.inputs
    if not (widening := steps.made_by("cast")) or widening.inputs[0].dtype not in dtypes.INTEGERS:
        return None
    return [constants[value] for value in (*widening.inputs, zero, scale)]


def _scaled_conv(weight: _Quantized, outputs: int) -> Definition | None:
    """Convolve with the integers, and scale each channel of the sums afterwards."""
    scales = np.moveaxis(weight.scales, outputs, 0).reshape(weight.scales.shape[outputs], -1)
    steps = weight.codes - weight.zeros
    fitting = (x for x in (steps.astype("int8"), steps.astype("int16")) if (x == steps).all())
    if (scales != scales[:, :1]).any() or (integers := next(fitting, None)) is None:
        return None
    stored, factors = constant(integers), constant(scales[:, 0].copy())

    def convolve(node: Node, x: Value, _: Value) -> Value:
        operands = [cast(x, "float32"), cast(stored, "float32", fold=False)]
        (sums,) = repeat(node, operands, ["float32"])
        channels = node.attrs["layouts"][2][1] if node.attrs["layouts"] else 1
        return sums * along(factors, [channels], sums.rank)

    return convolve


def _quantized_matmul(weight: _Quantized) -> Definition | None:
    depth = len(weight.codes)
    differs = (weight.scales[1:] != weight.scales[:-1]) | (weight.zeros[1:] != weight.zeros[:-1])
    starts = np.flatnonzero(differs.any(axis=1)) + 1
    block = math.gcd(_LONGEST_BLOCK, *starts.tolist())
    if math.gcd(block, depth) >= 4 * _SHORTEST_BLOCK:  # shorter blocks, where they spare padding
        block = math.gcd(block, depth)
    if block < _SHORTEST_BLOCK:
        return None
    words, encoding = _words(weight.codes, weight.zeros[::block], weight.scales[::block], block)
    return functools.partial(_emit_quantized, constant(words), encoding)


def _words(
    codes: np.ndarray, zeros: np.ndarray, scales: np.ndarray, block: int
) -> tuple[np.ndarray, Encoding]:
    """The matrix of int32 that `Encoding` describes."""
    low, high = int(codes.min()), int(codes.max())
    bits = 4 if high - low < 16 else 8
    half, first = 2 ** (bits - 1), float(zeros.flat[0])
    is_centered = first.is_integer() and high - half < first <= low + half
    encoding = Encoding(bits, block, has_zeros=not (is_centered and (zeros == first).all()))
    middle = low + half if encoding.has_zeros else int(first)
    fields = np.zeros((len(scales) * block, codes.shape[1]), "uint8")
    fields[: len(codes)] = (codes.view("uint8") - np.uint8(middle % 256)) & (2**bits - 1)
    packed = np.zeros((len(fields) // encoding.per_word, codes.shape[1]), "uint32")
    for place in range(encoding.per_word):
        packed |= fields[place :: encoding.per_word].astype("uint32") << (bits * place)
    header = [scales, zeros - np.float32(middle)][: encoding.header]
    parts = np.stack(header, 1).view("uint32"), packed.reshape(len(scales), -1, codes.shape[1])
    return np.concatenate(parts, 1).reshape(-1, codes.shape[1]).view("int32"), encoding


def _emit_quantized(words: Value, encoding: Encoding, node: Node, x: Value, _: Value) -> Value:
    if missing := -node.inputs[1].shape[node.attrs["transpose_b"]] % encoding.block:
        x = op.pad(x, 0, widths=(*[(0, 0)] * (x.rank - 1), (0, missing)))
    result = Value(node.output.dtype, node.output.shape)
    return append(Node("quantized_matmul", [x, words], [result], {"encoding": encoding}))[0]
