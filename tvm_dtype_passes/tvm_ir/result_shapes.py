"""Compares the shapes that TVM gives a call's results with those that our op would give."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import Error
from ..graph import dims
from ..graph.builder import Builder
from ..graph.dims import Shape
from ..graph.program import Value, flatten
from ..graph.shapes import SHAPES
from ..graph.signatures import SIGNATURES, Trait
from ..reference.kernels import KERNELS


def gives_shapes_of(
    results: Sequence[Value], op: str, operands: Sequence[Value], attrs: dict[str, Any]
) -> bool:
    """False if our op refuses these operands, or gives another rank or another static size."""
    try:
        ours = _our_shapes(op, [value.shape for value in operands], attrs)
    except (Error, ValueError):
        return False
    return all(
        len(shape) == result.rank
        and all(m == n for m, n in zip(shape, result.shape) if dims.is_static((m, n)))
        for shape, result in zip(ours, results)
    )


def _our_shapes(op: str, shapes: list[Shape], attrs: dict[str, Any]) -> list[Shape]:
    """The shapes of the first results, as far as they can be told."""
    row = SIGNATURES[op]
    if row.traits & Trait.VIEW:  # NumPy takes a view of one repeated byte at no cost
        if not dims.is_static(shapes[0]) or dims.symbols_in(list(attrs.values())):
            return []
        views = KERNELS[op](np.broadcast_to(np.int8(0), shapes[0]), **attrs)
        return [view.shape for view in flatten(views)]
    is_flattened = "axis" in attrs and attrs["axis"] is None
    if op not in SHAPES or row.kind in ("elementwise", "create") or is_flattened:
        return []
    if overhang := attrs.get("overhang"):
        padding = tuple((a, b + extra) for (a, b), extra in zip(attrs["padding"], overhang))
        attrs = attrs | {"padding": padding}
    orders = attrs.get("layouts") or [attrs.get("layout")]
    if orders[0]:  # the rules want the channels first
        shapes = [tuple(shape[axis] for axis in order) for shape, order in zip(shapes, orders)]
    with Builder():  # asking must add nothing to the program
        shape = tuple(map(dims.normal, SHAPES[op](*shapes, **attrs)))
    return [tuple(shape[axis] for axis in np.argsort(orders[-1])) if orders[0] else shape]
