"""Matches the operands' sizes at run time, since Relax lowers only what it can prove to agree."""

from collections.abc import Iterator, Sequence

from tvm import relax, tirx

from ...graph.dims import Shape
from ...graph.program import Node, Value
from ..writing import Expr
from .blocks import Blocks
from .sizes import Sizes


def aligned(node: Node, operands: Sequence[Expr], blocks: Blocks, sizes: Sizes) -> Iterator[Expr]:
    """The operands, with the sizes that `node` expects of them."""
    for position, (value, expr) in enumerate(zip(node.inputs, operands)):
        if (shape := _required_shape(node, position)) != value.shape:
            expr = blocks.bind(expr, "checked", sizes.tensor_type(value.dtype, shape))
        for axis, (size, full) in enumerate(zip(shape, _broadcast_shape(node, value))):
            if size != full and not isinstance(size, int):
                expr = _stretch(expr, axis, sizes.write(size), sizes.write(full), blocks)
        yield expr


def _required_shape(node: Node, position: int) -> Shape:
    """An operand's shape, with those sizes replaced that must equal another operand's."""
    shape, first, last = (node.inputs[index].shape for index in (position, 0, -1))
    match node.op, position:
        case "concat", _:
            axis, result = node.attrs["axis"], node.output.shape
            return (*result[:axis], shape[axis], *result[axis + 1 :])
        case "matmul", 0:
            return (*shape[:-1], last[-2:][0])
        case "conv", 0:
            return (shape[0], last[1] * node.attrs["groups"], *shape[2:])
        case "conv_transpose", 0:
            return (shape[0], last[0], *shape[2:])
        case "layer_norm", 1 | 2:
            return tuple(first[axis] for axis in node.attrs["axes"])
    return shape


def _broadcast_shape(node: Node, operand: Value) -> Shape:
    """The sizes that an operand's axes are broadcast to, from its first axis on."""
    result = node.output.shape
    if node.op == "matmul":
        rank = max(value.rank for value in node.inputs)
        return result[rank - operand.rank : rank - 2] if operand.rank > 2 else ()
    broadcasts = node.kind == "elementwise" or node.op in ("where", "broadcast_to")
    return result[len(result) - operand.rank :] if broadcasts else ()


def _stretch(expr: Expr, axis: int, size: Expr, full: Expr, blocks: Blocks) -> Expr:
    """Broadcast along an axis whose `size` may turn out to be 1, or `full` already."""
    shape = list(expr.ty.shape.values)
    shape[axis] = tirx.Select(tirx.EQ(size, tirx.IntImm("int64", 1)), size, full)
    blocks.bind(expr, "checked", relax.TensorType(shape, expr.ty.dtype))
    positions = blocks.bind(relax.op.arange(0, full, 1, "int64"))
    positions = blocks.bind(positions, "positions", relax.TensorType([full], "int64"))
    return blocks.bind(relax.op.take(expr, positions, axis, "clip"), "stretched")
