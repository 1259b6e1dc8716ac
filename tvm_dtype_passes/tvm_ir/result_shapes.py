"""Compares the shapes that TVM gives a call's results with those that our op would give."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import Error
from ..graph import dims
from ..graph.dims import Shape
from ..graph.program import Value, flatten
from ..graph.shapes import shape_of_call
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
    if row.kind in ("elementwise", "create"):
        return []
    shape = shape_of_call(op, shapes, attrs)
    return [] if shape is None else [tuple(map(dims.normal, shape))]
