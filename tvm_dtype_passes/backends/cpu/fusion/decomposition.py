"""Writes composite ops, such as softmax, in the simple ops that kernels are made of."""

import functools
from collections.abc import Container

from ....graph.builder import constant, op
from ....graph.casts import in_float32
from ....graph.dims import Shape
from ....graph.indexing import along, reshape, scalar, slice_axis
from ....graph.plan import Plan
from ....graph.program import Node, Program, Role, Value
from ....graph.signatures import Trait, ops_with
from ....lowering.definitions import DEFINITIONS, Definition
from ....reference.constants import Constants
from . import channels_last, qnn_products, shared_heads
from .concatenation import joined
from .quantized_weights import quantized_products
from .rules import FLOATS, widens_a_constant


def expand(program: Program) -> Program:
    """Expand the composite ops. The result is always a new program, since fusion changes it."""
    # These come first, so that their rearranged weights are folded like any others.
    first: dict[Node, Definition] = {}
    for node in program.walk():
        if node.op == "conv_transpose" and is_expanded(node):
            first[node] = channels_last.conv_transpose
        elif qnn_products.suits(node):
            first[node] = qnn_products.in_int16
    constants = Constants(program := Plan(replaced=first, keep_storage=True).apply(program))
    replaced = quantized_products(program, constants)
    replaced |= _folded_weights(program, constants, spared=replaced)
    for node in program.walk():
        if node.op == "shape_of" and node.inputs[0].rank:  # it would have its operand computed
            replaced[node] = lambda node, x: size_vector(x.shape)
        elif node.role is Role.BLOCKER:  # writing puts back those that are still needed
            replaced[node] = lambda node, x: x
        elif node.op == "reshape":
            replaced.setdefault(node, channels_last.undone_reshape)
        elif shared_heads.repeats_heads(node):
            replaced.setdefault(node, shared_heads.by_groups)
        elif _ends_a_round_trip(node):
            replaced.setdefault(node, _round_trip)
        elif is_expanded(node):
            replaced.setdefault(node, _EXPANSIONS[node.op])
    return Plan(replaced=replaced, keep_storage=True).rebuild(program)


def is_expanded(node: Node) -> bool:
    return node.op in _EXPANSIONS and _is_expandable(node)


def size_vector(sizes: Shape) -> Value:
    return joined([reshape(scalar(size), (1,)) for size in sizes], 0)


def _folded_weights(
    program: Program, constants: Constants, spared: Container[Node]
) -> dict[Node, Definition]:
    """Fold the weights that are computed from constants, so that they can be packed."""
    products = (node for node in program.walk() if node.op in ("matmul", "conv"))
    weights = [node.inputs[1] for node in products if node not in spared]
    return {
        weight.producer: lambda node, *_: constant(constants[node.output], node.output.dtype)
        for weight in weights
        if weight.producer and len(weight.producer.outputs) == 1 and weight in constants
        if not _is_view(weight)
    }


def _is_view(value: Value) -> bool:
    """Whether packing reads a constant's value straight from where it is stored."""
    while node := value.made_by("transpose", "reshape", "cast"):
        if node.op == "cast" and node.inputs[0].dtype != "float16":
            return widens_a_constant(node)
        value = node.inputs[0]
    return value.constant is not None


def _before_bfloat16(x: Value) -> Value | None:
    """The float32 that `x` is rounded from."""
    rounding = x.traced_back(lambda node: node.op == "barrier").made_by("cast")
    return rounding.inputs[0] if rounding and rounding.inputs[0].dtype == "float32" else None


def _ends_a_round_trip(node: Node) -> bool:
    is_widening = node.op == "cast" and [v.dtype for v in node.tensors] == ["bfloat16", "float32"]
    return is_widening and _before_bfloat16(*node.inputs) is not None


def _round_trip(node: Node, x: Value) -> Value:
    """Round to bfloat16 in float32, since our kernels store no bfloat16."""
    source = _before_bfloat16(x)
    return op.cast(x, dtype="float32") if source is None else op.round_bfloat16(source)


def _is_expandable(node: Node) -> bool:
    x, attrs, values = node.inputs[0], node.attrs, node.tensors
    if not x.rank or any(value.dtype not in FLOATS or 0 in value.shape for value in values):
        return False
    match node.op:
        case "conv_transpose":
            return all(list(order) == sorted(order) for order in attrs["layouts"] or ())
        case "power":
            exponent = node.inputs[1].constant
            whole = exponent is not None and exponent.size == 1 and exponent.item() in (1, 2, 3, 4)
            suits = whole and node.output.shape == x.shape
        case "adaptive_avg_pool" | "adaptive_max_pool":
            suits = set(attrs["sizes"]) == {1}
        case _:
            suits = attrs.get("momentum") is None  # a batch norm has one in training
    return suits and all(value.dtype == x.dtype for value in values)


def _power(node: Node, x: Value, exponent: Value) -> Value:
    assert exponent.constant is not None
    return functools.reduce(op.multiply, [x] * int(exponent.constant.item()))


def _softmax(node: Node, x: Value) -> Value:
    """Divide once for each row. Its sum is at least 1, so the reciprocal loses no range."""
    row = {"axes": (node.attrs["axis"],), "keepdims": True}
    largest = op.max(x, **row)
    largest.producer.drops_nan = True  # the sum hands a NaN on to the whole row
    powers = op.exp(x - largest)
    return powers * (1 / op.sum(powers, **row))


def _along_axis(node: Node, x: Value, vector: Value) -> Value:
    vector = along(vector, [node.attrs["axis"]], x.rank)
    return x + vector if node.op == "bias_add" else op.where(x > 0, x, x * vector)


def _split(node: Node, x: Value) -> list[Value]:
    axis, starts = node.attrs["axis"], (0, *node.attrs["starts"])
    return [slice_axis(x, axis, at, part.shape[axis]) for at, part in zip(starts, node.outputs)]


_EXPANSIONS: dict[str, Definition] = {
    **{name: DEFINITIONS[name] for name in (*ops_with(Trait.NORM | Trait.SOFTMAX), "batch_norm")},
    **{name: DEFINITIONS[name] for name in ("gelu", "gelu_tanh", "silu", "square")},
    **dict.fromkeys(["instance_norm", "group_norm"], channels_last.channel_norm),
    "softmax": in_float32(_softmax),
    "conv_transpose": channels_last.conv_transpose,
    "bias_add": _along_axis,
    "prelu": _along_axis,
    "power": in_float32(_power),
    "leaky_relu": lambda node, x: op.where(x > 0, x, x * node.attrs["alpha"]),
    "adaptive_avg_pool": lambda node, x: op.mean(x, axes=node.attrs["axes"], keepdims=True),
    "adaptive_max_pool": lambda node, x: op.max(x, axes=node.attrs["axes"], keepdims=True),
    "split": _split,
}
