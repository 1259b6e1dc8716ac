"""Adds up long sums in float64. In TVM a float32 total stops growing at 2**24 equal terms."""

from typing import Any

from ..graph import dims, product_axes
from ..graph.builder import op, repeat
from ..graph.casts import cast
from ..graph.program import Node, Value
from ..graph.signatures import Trait
from .definitions import DEFINITIONS

MOST_TERMS = 2**16  # that are added in float32
MOST_PRODUCTS = 2**20  # higher, since in float64 a product has no kernel of ours


def is_long(node: Node) -> bool:
    """Whether a sum is long. An unknown size is, except in attention's products and softmax."""
    if node.output.dtype != "float32":
        return False
    if node.kind == "product":
        return isinstance(count := term_count(node), int) and count > MOST_PRODUCTS
    if not node.has(Trait.ADDS_UP):
        return False
    count = term_count(node)
    return count > MOST_TERMS if isinstance(count, int) else not node.has(Trait.SOFTMAX)


def term_count(node: Node) -> dims.Dim:
    """How many terms each result of a product or a reduction combines."""
    if node.kind == "product":
        return product_axes.term_count(node)
    shape, attrs = node.inputs[0].shape, node.attrs
    if "window" in attrs:
        return dims.size(attrs["window"])
    if "axis" in attrs:
        return dims.size(shape) if attrs["axis"] is None else shape[attrs["axis"]]
    count = dims.size(shape[axis] for axis in attrs["axes"])
    if attrs.get("groups"):
        count *= shape[attrs["along"][0]] // attrs["groups"]
    return dims.normal(count // dims.size(attrs.get("sizes", ())))


def in_float64(node: Node, *operands: Value) -> Any:
    """Widen a long sum. A composite op becomes sums and means, which our kernels narrow again."""
    if node.has(Trait.NORM | Trait.SOFTMAX):
        return DEFINITIONS[node.op](node, *operands)
    if set(node.attrs.get("sizes", ())) == {1}:
        return op.mean(*operands, axes=node.attrs["axes"], keepdims=True)
    return repeat(node, [cast(x, "float64") for x in operands], ["float64"])
