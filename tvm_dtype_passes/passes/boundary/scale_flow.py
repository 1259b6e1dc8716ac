"""Says which ops keep an integer's scale. Where no rule says so, we refuse and do not guess."""

from collections.abc import Iterator

from ...dtypes import INTEGERS
from ...errors import Error
from ...graph.dims import Shape
from ...graph.program import Node, Program, Value
from ...graph.signatures import SHUFFLES, Trait
from ...reference.constants import Constants

# Relay's qnn ops end in the scale and zero point of their result, except for these, which take
# (x, w, x_zero, w_zero, x_scale, w_scale) and return a total on the scale x_scale * w_scale.
QNN = "relay.qnn."
QNN_PRODUCTS = ("conv2d", "conv2d_transpose", "dense", "batch_matmul")


def scale_sources(result: Value, constants: Constants) -> list[Value]:
    """List the operands whose scale a result has."""
    node = result.producer
    if node is None or _is_position(result):
        return []
    if node.has(Trait.SORT) or node.op in SHUFFLES:
        return node.inputs[:1]
    is_bias = node.op == "add" and (
        result.dtype == "int32" or any(value in constants for value in node.inputs)
    )
    if node.has(Trait.KEEPS_QUANTIZATION | Trait.POOL) or is_bias:
        return [value for value in _data(node) if value not in constants]
    return []


def integer_flows(program: Program) -> Iterator[tuple[Value, Value]]:
    """Pair each integer with one that is computed from its amount, by any op at all."""
    for source, result in program.flows():
        if source.dtype in INTEGERS and result.dtype in INTEGERS and not _is_position(result):
            node = result.producer
            if node is None or node.kind in ("control", "opaque"):
                if source.dtype == result.dtype:
                    yield source, result
            elif source in _data(node):
                yield source, result


def keeps_axes_of(node: Node, parameter: Shape) -> bool:
    """Whether a node keeps its rank, and the size of each axis along which a parameter varies."""
    before, after = node.inputs[0].shape, node.output.shape
    sizes = zip(parameter[::-1], before[::-1], after[::-1])
    return len(before) == len(after) and all(own == 1 or old == new for own, old, new in sizes)


def lost(node: Node | None) -> Error:
    return Error(
        f"the scale of a quantized tensor cannot be followed through {node or 'a call'}; "
        "state it with dp.Quantized"
    )


def _data(node: Node) -> list[Value]:
    return node.inputs if node.op == "cast" else node.data


def _is_position(value: Value) -> bool:
    node = value.producer
    return node is not None and node.has(Trait.POSITION) and value is node.outputs[-1]
