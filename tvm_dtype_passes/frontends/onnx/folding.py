"""What is known of a value before the model runs: all of it, or some elements as dimensions.

Following dimensions through Shape, Gather, Concat and arithmetic is what gives a Reshape in a
model of any batch size a plain symbolic shape.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ... import dtypes
from ...graph import dims
from ...graph.program import Node, Value
from ...reference import convolution_kernels
from ...reference.interpreter import compute
from ...reference.kernels import KERNELS
from ...reference.size_arithmetic import follow

_MAX_GROWTH = 2**16  # elements of a folded constant that is larger than its operands

_elements: WeakKeyDictionary[Value, np.ndarray | None] = WeakKeyDictionary()


def fold(nodes: Iterable[Node]) -> None:
    """Turn the results that are wholly known into constants, which leaves their nodes unused."""
    for node in nodes:
        for value in node.outputs:
            _resolve(value)


def known(value: Value) -> np.ndarray | None:
    """The value, if it is a constant or follows from constants."""
    _resolve(value)
    return value.constant


def elements(value: Value) -> np.ndarray:
    """A small value's elements, each a number, a dimension, or None where it is not known."""
    _resolve(value)
    if value.constant is not None:
        return value.constant.astype(object)
    found = _elements[value]
    return np.full(value.shape, None) if found is None else found


def _resolve(value: Value) -> None:
    def is_open(x: Value) -> bool:
        return x.constant is None and x not in _elements

    pending = [value]
    while pending:
        node = pending[-1].producer
        if not is_open(pending[-1]):
            pending.pop()
        elif node is None:
            _elements[pending.pop()] = None
        elif operands := list(filter(is_open, node.inputs)):
            pending.extend(operands)
        else:
            _evaluate(node)


def _evaluate(node: Node) -> None:
    _elements.update(dict.fromkeys(node.outputs))
    if node.kind in ("control", "product") or node.op in convolution_kernels.KERNELS:
        return
    if not dims.is_static(node.output.shape):
        return
    if node.op == "size":
        _elements[node.output] = np.array(node.attrs["dim"], object)
    elif dims.symbols_in(list(node.attrs.values())):
        return
    elif all(x.constant is not None for x in node.inputs):
        for value, array in zip(node.outputs, _computed(node)):
            _make_constant(value, array)
    elif (found := follow(node, elements)) is not None:
        _elements[node.output] = found
        if dims.is_static(found.flat):
            _make_constant(node.output, found.astype("int64"))


def _make_constant(value: Value, array: np.ndarray) -> None:
    value.constant, value.producer = dtypes.convert(array, value.dtype), None


def _computed(node: Node) -> list[np.ndarray]:
    """The results of a node whose operands are constants, or none if it is better left alone."""
    operands: list[Any] = [x.constant for x in node.inputs]
    size = dims.size(node.output.shape)
    if size > max([_MAX_GROWTH, *(operand.size for operand in operands)]):
        return []
    narrows = node.op == "cast" and node.output.dtype == "float16"
    if narrows and dtypes.overflows(operands[0], "float16").any():  # which a pass may repair
        return []
    if node.kind == "move" or node.op in ("cast", "full"):
        return [KERNELS[node.op](*operands, **node.attrs)]
    # Rounding to 16 bits is the passes' decision, and whole weights are not worth a wide copy.
    involved = [x.dtype for x in (*node.inputs, *node.outputs)]
    if set(involved) & set(dtypes.HALVES if size <= _MAX_GROWTH else dtypes.FLOATS):
        return []
    with np.errstate(all="ignore"):
        return compute(node, operands, {})
