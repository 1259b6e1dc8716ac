"""Finds which of Relay's symbolic sizes are equal. Relay itself knows only that each is unknown."""

import contextlib
from typing import Any

import numpy as np
import sympy

from ...errors import Error
from ...graph import dims
from ...graph.dims import Dim, Shape
from ...graph.program import Node, Program, Value
from ...graph.shapes import shape_of_call
from ...reference.size_arithmetic import follow, may_be_shape

_MOST_OPS = 16  # in the expression for a size; SymPy is slow on long ones
_TAKE_SHAPES = {"reshape_to": "reshape", "broadcast_to_shape": "broadcast_to"}


def recover_sizes(program: Program) -> None:
    """Give each result, in place of symbols of its own, the sizes that follow from its operands."""
    meanings: dict[dims.Symbol, Dim] = {}
    contents: dict[Value, np.ndarray] = {}  # of the tensors that hold sizes

    def elements(value: Value) -> np.ndarray:
        known = contents.get(value, value.constant)
        return np.full(value.shape, None) if known is None else known.astype(object)

    for node in program.walk():
        node.attrs = dims.substitute(node.attrs, meanings)
        held = [elements(value) if may_be_shape(value) else None for value in node.inputs]
        held = [None if sizes is None or None in sizes else sizes for sizes in held]
        if node.op in _TAKE_SHAPES and held[1] is not None:
            _make_explicit(node, tuple(held[1]))
        if node.outputs and not dims.is_static(node.output.shape):
            with contextlib.suppress(Error):
                for old, new in zip(node.output.shape, _shape(node, held)):
                    if dims.is_symbol(old) and sympy.count_ops(new) <= _MOST_OPS:
                        meanings[old] = dims.normal(new)
        for value in node.outputs:
            value.shape = dims.substitute(value.shape, meanings)
        if node.op == "shape_of":
            contents[node.output] = np.array(node.inputs[0].shape, object)
        elif node.outputs and (found := follow(node, elements)) is not None:
            contents[node.output] = found


def _make_explicit(node: Node, shape: Shape) -> None:
    """Turn an op that takes its shape as a tensor into one that has it as an attribute."""
    before = node.inputs[0].shape

    def is_literal(axis: int, size: Dim) -> bool:
        if node.attrs.get("copy_zeros"):
            return dims.is_at_most(1, size) or before[axis : axis + 1] == (size,)
        return dims.is_at_most(0, size)

    if all(is_literal(*pair) for pair in enumerate(shape)):
        node.op, node.attrs, node.origin = _TAKE_SHAPES[node.op], {"shape": shape}, None
        del node.inputs[1:]


def _shape(node: Node, held: list[Any]) -> Shape:
    """A result's shape as far as it can be told, which may be not at all."""
    operands, attrs = [value.shape for value in node.inputs], node.attrs
    match node.op:
        case "reshape":
            given = dims.size(size for size in attrs["shape"] if size != -1)
            rest = dims.size(operands[0]) // given if given != 0 else 0
            return tuple(rest if size == -1 else size for size in attrs["shape"])
        case "squeeze" if attrs["axes"]:
            return tuple(size for axis, size in enumerate(operands[0]) if axis not in attrs["axes"])
        case "expand_dims":
            sizes = iter(operands[0])
            return tuple(1 if a in attrs["axes"] else next(sizes) for a in range(node.output.rank))
        case "relay.arange" if all(sizes is not None for sizes in held):
            start, stop, step = (sizes.item() for sizes in held)
            return (dims.maximum(stop, 0),) if (start, step) == (0, 1) else ()
    shape = shape_of_call(node.op, operands, attrs) if len(node.outputs) == 1 else None
    return shape if shape and len(shape) == node.output.rank else ()
