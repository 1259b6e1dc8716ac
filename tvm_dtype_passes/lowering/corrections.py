"""The ops that TVM gets wrong on some values only, such as NaN, and what is put in their place.

`working_dtypes.py` has those that it gets wrong in a whole dtype. A node comes here once it is in
its working dtype.
"""

import math
from collections.abc import Callable

import numpy as np

from .. import dtypes
from ..graph import shapes
from ..graph.builder import constant, emit, in_role, op, repeat
from ..graph.casts import cast
from ..graph.indexing import broadcast, reshape, slice_axis
from ..graph.program import Node, Role, Value
from ..graph.signatures import Trait
from . import guards, long_sums, resampling
from .definitions import DEFINITIONS, Definition

# Quantized products that may have int16 data, and whether its weights must then be int16 too.
_QUANTIZED_PRODUCTS = {
    "relay.qnn.conv2d": True,
    "relay.qnn.conv2d_transpose": False,
    "relay.qnn.dense": False,
}


def correction(node: Node) -> Definition | None:
    if node.role is Role.LEGALIZED or not node.inputs:
        return None
    if is_unbounded_cast(node):
        return _bounded_cast
    if node.role is not Role.MODEL:  # we wrote it with TVM's faults in mind
        return None
    if resampling.loses_bits(node):
        return resampling.resize
    if _shifts_in_int16(node):
        return _shifted_afterwards
    if node.op == "dequantize":
        return _saturated if node.attrs.get("limit") and node.output.dtype != "float16" else None
    if not node.inputs[0].is_float:
        return None
    return next((definition for applies, definition in _OF_FLOATS if applies(node)), None)


def loses_nan(node: Node) -> bool:
    """Whether TVM's op would give a number for a NaN that this node must not overlook."""
    matters = (node.has(Trait.LOSES_NAN) and not node.drops_nan) or node.op == "not_equal"
    return matters and any(v.is_float and guards.may_be_nan(v) for v in node.inputs)


def is_unbounded_cast(node: Node) -> bool:
    """Whether this is a cast to an integer of a float that may not fit, which LLVM leaves open."""
    if node.op != "cast" or node.role is Role.LEGALIZED or node.output.dtype not in dtypes.INTEGERS:
        return False
    if (clip := node.inputs[0].made_by("clip")) and clip.drops_nan:  # a quantization by hand
        bounds = [value.constant for value in clip.inputs[1:]]
        return any(x is None or dtypes.overflows(x, node.output.dtype).any() for x in bounds)
    return node.inputs[0].is_float


def _bounded_cast(node: Node, x: Value) -> Value:
    """Cast a float to an integer as `dtypes.convert` does."""
    dtype, x = node.output.dtype, cast(x, dtypes.promote(x.dtype, "float32"))
    carrier = dtypes.carrier(dtype)
    lowest = float(dtypes.limits(carrier)[0])
    fitting = op.where((x > lowest) & (x < -lowest), x, lowest)
    with in_role(Role.LEGALIZED):
        result = op.cast(fitting, dtype=carrier)
    result = result if carrier == dtype else op.cast(result, dtype=dtype)
    if dtype != "uint64":
        return result
    is_large = (x >= -lowest) & (x < -2 * lowest)
    large = op.where(is_large, x, 0)
    with in_role(Role.LEGALIZED):
        large = op.cast(large, dtype=dtype)
    return op.where(is_large, large, result)


def _saturated(node: Node, *operands: Value) -> Value:
    """Clip at float16's limit, as TVM's dequantize does only while it gives float16 itself."""
    (wide,) = repeat(node, operands, [node.output.dtype])
    assert wide.producer
    wide.producer.attrs = {"axis": node.attrs["axis"]}
    return op.clip(wide, -node.attrs["limit"], node.attrs["limit"])


def _shifts_in_int16(node: Node) -> bool:
    """Whether TVM would overflow int16 with the zero point, or refuse the narrower weights."""
    if node.op not in _QUANTIZED_PRODUCTS or node.inputs[0].dtype != "int16":
        return False
    _, weight, zero_point, *_ = node.inputs
    is_shifted = zero_point.constant is None or bool(zero_point.constant.any())
    is_narrow = _QUANTIZED_PRODUCTS[node.op] and weight.dtype != "int16"
    return is_narrow or (is_shifted and not zero_point.rank)


def _shifted_afterwards(node: Node, x: Value, weight: Value, zero: Value, *rest: Value) -> Value:
    """The product of `x`, less that of a tensor full of its zero point."""
    weight = cast(weight, "int16") if _QUANTIZED_PRODUCTS[node.op] else weight

    def product(data: Value, zero_point: Value) -> Value:
        return repeat(node, [data, weight, zero_point, *rest], [node.output.dtype])[0]

    if zero.rank or (zero.constant is not None and not zero.constant.any()):
        return product(x, zero)
    none = constant(0, zero.dtype)
    return product(x, none) - product(broadcast(cast(zero, "int16"), x.shape), none)


def _is_literal_zero(value: Value) -> bool:
    """Whether TVM may come to see a 0 in its code here, and not a tensor that holds zeros."""
    if value.constant is not None and value.rank:
        return False
    while (node := value.producer) and (node.kind == "move" or node.op in ("cast", "full")):
        if len(node.data) > 1:
            return False
        value = node.inputs[0]
    return value.constant is not None and value.constant.size == 1 and not value.constant.any()


def _meets_zero(node: Node) -> bool:
    return node.op in ("multiply", "divide") and any(map(_is_literal_zero, node.inputs))


def _with_hidden_zero(node: Node, *operands: Value) -> Value:
    """Hide a zero in a vector: TVM takes `inf * 0` and `0 / 0` for 0, and refuses `x / 0`."""

    def hidden(value: Value) -> Value:
        zero = value.traced_back(lambda _: True).constant
        return constant(np.reshape(dtypes.convert(zero, node.output.dtype), 1))

    pairs = zip(node.inputs, operands)
    result = emit(node.op, *(hidden(old) if _is_literal_zero(old) else new for old, new in pairs))
    shape = shapes.broadcast(*(value.shape for value in operands))
    return broadcast(result, shape) if shape else reshape(result, ())


def _sorts_nan(node: Node) -> bool:
    keys = node.inputs[0].made_by("where")
    return node.has(Trait.SORT) and not (keys and keys.role is Role.LEGALIZED)


def _with_nan_as_largest(node: Node, x: Value) -> Value | list[Value]:
    """Sort with NaN as the largest. In TVM it equals everything, and disorders the others."""
    axis, is_nan = node.attrs["axis"], op.isnan(x)
    how = {"axis": axis, "descending": node.attrs.get("largest", node.attrs.get("descending"))}
    keys = cast(x, "float64")
    if x.dtype != "float64":  # which has room between float32's infinity and its own
        keys = op.where(keys > 1e300, 1e300, keys)
    with in_role(Role.LEGALIZED):
        keys = op.where(is_nan, math.inf, keys)
    if x.dtype == "float64":  # a second sort puts NaN beyond infinity, and keeps the rest in order
        order = op.argsort(keys, dtype="int64", **how)
        flags = op.gather_elements(cast(is_nan, "int32"), order, axis=axis)
        order = op.gather_elements(order, op.argsort(flags, dtype="int64", **how), axis=axis)
        order = slice_axis(order, axis, 0, node.attrs["k"]) if node.op == "topk" else order
    elif node.op == "topk":
        _, order = op.topk(keys, dtype="int64", **node.attrs)
    else:
        order = op.argsort(keys, dtype="int64", **how)
    if node.op == "argsort":
        return order
    values = op.gather_elements(x, order, axis=axis)
    return [values, order] if node.op == "topk" else values


def _has_flags_off(node: Node) -> bool:
    """Whether it is a norm without gamma or beta, which Relax would apply all the same."""
    return node.has(Trait.NORM) and not (node.attrs["center"] and node.attrs["scale"])


def _rounds_epsilon(node: Node) -> bool:
    """Whether it is a float64 batch norm, whose epsilon Relay takes as a float32."""
    is_inference = node.op == "batch_norm" and node.attrs["momentum"] is None
    return is_inference and node.output.dtype == "float64"


def _by_definition(node: Node, *operands: Value) -> Value | list[Value]:
    return DEFINITIONS[node.op](node, *operands)


# The first row that applies holds.
_OF_FLOATS: list[tuple[Callable[[Node], bool], Definition]] = [
    (loses_nan, guards.through_nan),
    (_meets_zero, _with_hidden_zero),
    (_sorts_nan, _with_nan_as_largest),
    (_has_flags_off, _by_definition),
    (_rounds_epsilon, _by_definition),
    (long_sums.is_long, long_sums.in_float64),
    (lambda node: node.op == "negative", lambda node, x: x * -1),  # Relay's 0 - x is never -0
]
