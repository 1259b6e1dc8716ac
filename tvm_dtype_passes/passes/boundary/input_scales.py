"""Carries the scale and the zero point from where a tensor is dequantized back to an input."""

import numpy as np

from ... import dtypes
from ...errors import Error
from ...graph import dims
from ...graph.program import Node, Program, Role, Value, reachable
from ...graph.signatures import Trait
from ...reference.constants import Constants
from .scale_flow import QNN, QNN_PRODUCTS, integer_flows, keeps_axes_of, lost, scale_sources

_QNN_BINARY = ("add", "subtract", "mul")


def input_scale(program: Program, value: Value) -> tuple[np.ndarray, np.ndarray] | None:
    """Find the scale and zero point of an input. None says that it is a plain integer."""
    if found := as_consumed(program, value):
        return found
    consumers = program.consumers()
    for reached in reachable([value], integer_flows(program)):
        if any(_read_by(node, reached, consumers) for node in consumers[reached]):
            raise lost(reached.producer)
    return None


def as_consumed(program: Program, value: Value) -> tuple[np.ndarray, np.ndarray] | None:
    """Find the scale and zero point with which the graph dequantizes all or part of `value`."""
    consumers, constants = program.consumers(), Constants(program)
    found = []
    pending: list[tuple[Value, tuple[Node, ...]]] = [(value, ())]
    seen: set[Node] = set()
    while pending:
        current, moves = pending.pop()
        for node in consumers[current]:
            if stated := _read_by(node, current, consumers):
                if not all(isinstance(part, int) or part in constants for part in stated[:2]):
                    raise Error(f"the scale of {value.name!r} is not constant; use dp.Quantized")
                axis = stated[2]
                found.append([_moved_back(x, axis, current, moves, constants) for x in stated[:2]])
            elif node.op != "add" and node not in seen:
                integers = (result for result in node.outputs if result.dtype in dtypes.INTEGERS)
                onward = [v for v in integers if current in scale_sources(v, constants)]
                seen.update([node] if onward else [])
                pending += [(result, (node, *moves)) for result in onward]
    if any(not np.array_equal(a, b) for other in found[1:] for a, b in zip(found[0], other)):
        raise Error(
            f"the graph reads {value.name!r} on several scales; state one with dp.Quantized"
        )
    return (found[0][0], found[0][1]) if found else None


def _read_by(
    node: Node, value: Value, consumers: dict[Value, list[Node]]
) -> tuple[Value, Value | int, int | None] | None:
    """Find the scale and zero point with which a node reads `value`, and their axis."""
    name, position = node.op.removeprefix(QNN), node.inputs.index(value)
    if node.op.startswith(QNN) and name in QNN_PRODUCTS:
        return node.inputs[4 + position], node.inputs[2 + position], 0
    if node.op == f"{QNN}concatenate":
        count = (len(node.inputs) - 2) // 3
        return node.inputs[count + position], node.inputs[2 * count + position], 0
    if node.op == "dequantize" or node.op.startswith(QNN):
        start = 2 + 2 * position if name in _QNN_BINARY else 1
        return node.inputs[start], node.inputs[start + 1], node.attrs.get("axis", 0)
    return _read_in_arithmetic(node, consumers) if node.is_our_cast else None


def _read_in_arithmetic(
    node: Node, consumers: dict[Value, list[Node]]
) -> tuple[Value, Value | int, None] | None:
    """Read `(cast(x) - zero_point) * scale`, as a module that we wrote has it. Where an integer
    product comes in between, the scales of its operands follow in their order."""
    zero_point: Value | int = 0
    other_scales = 0
    while users := consumers[node.output]:
        value, node = node.output, users[0]
        kind, is_real = node.kind, value.is_float
        if node.op == "multiply" and is_real:
            if not other_scales:
                return node.inputs[1], zero_point, None
            other_scales -= 1
        elif node.op == "subtract":
            zero_point = node.inputs[1]
        elif kind == "product" and not is_real:
            other_scales = node.inputs.index(value)
        elif is_real or not (kind == "move" or node.op == "add" or node.role is not Role.MODEL):
            break
    return None


def _moved_back(
    parameter: Value | int,
    axis: int | None,
    at: Value,
    moves: tuple[Node, ...],
    constants: Constants,
) -> np.ndarray:
    """Carry a parameter of `at` back to the value that `moves` made it from."""
    given = constants[parameter] if isinstance(parameter, Value) else parameter
    array = np.asarray(given, "float64")
    if (array == array.flat[0]).all():
        return np.array(array.flat[0])
    shape = [1] * (at.rank - array.ndim) + list(array.shape)
    array = array.reshape(shape if axis is None else np.roll(shape, axis + 1))
    for node in moves:
        before, after = node.inputs[0].shape, node.output.shape
        keeps_places = node.op == "pad" or node.kind == "elementwise" or node.has(Trait.POOL)
        if node.op == "transpose":
            array = array.transpose(np.argsort(node.attrs["axes"]))
        elif node.has(Trait.RESHAPE) and dims.is_static(before):
            array = np.broadcast_to(array, after).reshape(before)
        elif not (keeps_places and keeps_axes_of(node, array.shape)):
            raise lost(node)
    return array
