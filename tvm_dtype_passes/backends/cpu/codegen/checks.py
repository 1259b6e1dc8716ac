"""The kernels that test sizes, indices and ranges, and stop the model with a message."""

from collections.abc import Sequence
from typing import Any

from ....errors import printable
from ....graph import dims
from ....graph.dims import Shape
from ....graph.program import Node
from ....tvm_ir.version import tir
from .code import Code, convert, integer, literal, load

REFUSAL = "The feeds do not fit the model"


def _message(node: Node, problem: str) -> str:
    return printable(f"{REFUSAL}: {node.described}: {problem}")


def size_check(requirements: Sequence[Node], symbols: Shape) -> Any:
    """Test the sizes, in a function that takes the symbols' values and gives true."""
    code = Code()
    (result,) = code.parameters([("bool", ())], symbols)
    for node in requirements:
        problem = node.attrs["problem"].format(*node.attrs["shown"])
        code.require(code.size(node.attrs["excess"]) <= 0, _message(node, problem))
    code.store(result, 0, integer(1))
    return code.function()


def index_check(node: Node) -> Any:
    """Test indices and count them from the start. The function's one symbol is the axis's size."""
    code, shape, symbol = Code(), _any_sizes(node.output.shape), dims.fresh()
    indices, result = code.parameters([("int64", shape)] * 2, (symbol,))
    size = code.size(symbol)
    problem = f"an index lies outside a size of {node.attrs['size']}"
    with code.loop(0, code.size(dims.size(shape))) as place:
        index = code.let(load(indices, place))
        code.require(tir.And(index >= -size, index < size), _message(node, problem))
        code.store(result, place, tir.Select(index < 0, index + size, index))
    return code.function()


def range_check(node: Node) -> Any:
    """Test an input's range and copy it."""
    code, shape = Code(), _any_sizes(node.output.shape)
    fed, result = code.parameters([(node.output.dtype, shape)] * 2)
    outside = code.variable(literal(0, "int32"), "outside")
    name, low, high = (node.attrs[key] for key in ("fed", "low", "high"))
    lowest, highest = (tir.FloatImm("float64", end) for end in (low, high))
    with code.loop(0, code.size(dims.size(shape))) as place:
        code.store(result, place, load(fed, place))
        number = code.let(convert(load(fed, place), "float64"))
        is_outside = tir.Or(tir.LT(number, lowest), tir.LT(highest, number))
        outside.set(outside.value | convert(is_outside, "int32"))
    problem = f"{name!r} lies outside its input_ranges entry of {low:.3g} to {high:.3g}"
    code.require(tir.EQ(outside.value, literal(0, "int32")), printable(f"{REFUSAL}: {problem}"))
    return code.function()


def _any_sizes(shape: Shape) -> Shape:
    return tuple(dim if isinstance(dim, int) else dims.fresh() for dim in shape)
