"""Which axes of a matrix product or a convolution meet, and where the others go."""

from . import dims
from .program import Node

_PLAIN_LAYOUTS = ((0, 1),) * 3


def result_axes(node: Node, position: int) -> dict[int, int]:
    """Map each axis of an operand that the product does not sum over to that of the result."""
    if node.op != "matmul":
        orders = node.attrs["layouts"] or _PLAIN_LAYOUTS
        own = orders[position][position == 1 and node.op == "conv_transpose"]
        return {own: orders[2][position]}
    operand, rank = node.inputs[position], node.output.rank
    stacked = rank - sum(value.rank > 1 for value in node.inputs)
    places = [*range(stacked - operand.rank + 2, stacked), rank - 1 if position else stacked]
    kept = (axis for axis in range(operand.rank) if axis != inner_axis(node, position))
    return dict(zip(kept, places))


def summed_axes(node: Node, position: int) -> tuple[int, ...]:
    kept = result_axes(node, position)
    return tuple(axis for axis in range(node.inputs[position].rank) if axis not in kept)


def inner_axis(node: Node, position: int) -> int:
    """The axis along which an operand meets the other: a matrix's depth, or the input channels."""
    if node.op != "matmul":
        order = (node.attrs["layouts"] or _PLAIN_LAYOUTS)[position]
        return order[position == 0 or node.op == "conv"]
    is_last = node.attrs["transpose_b"] if position else not node.attrs["transpose_a"]
    return max(node.inputs[position].rank - 2 + is_last, 0)


def term_count(node: Node) -> dims.Dim:
    """How many terms each element of the result has, at most."""
    return dims.size(node.inputs[1].shape[axis] for axis in summed_axes(node, 1))
