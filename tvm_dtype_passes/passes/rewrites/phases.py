"""Computes the sine of positions times frequencies in integers, since float16 would garble it.

A position is split into its bytes. For each byte and frequency, a table has the angle as a whole
number of 2**-20 turns. Their sum is right at any position, and picks an entry of a table of sines.
No number that this adds passes 2**24, so even a device that computes integers in float32 is right.
"""

import enum
import functools
import math
from collections.abc import Mapping

import numpy as np

from ... import dtypes
from ...graph.builder import constant, op, repeat
from ...graph.casts import cast
from ...graph.plan import Plan, Retyping
from ...graph.program import Node, Program, Value, back_edges, reachable
from ...graph.signatures import Trait

_TURN, _ENTRIES = 2**20, 2**15
_BASE, _DIGITS = 256, 4
_MOST_FREQUENCIES = 4096
_WAVES = {"sin": np.sin, "cos": np.cos}


class _Kind(enum.Enum):
    POSITION = enum.auto()
    FREQUENCY = enum.auto()  # held as its place in the list of all frequencies
    ANGLE = enum.auto()


def with_integer_phases(program: Program) -> Program:
    nodes, consumers = list(program.walk()), program.consumers()
    known = (v for v in consumers if v.constant is not None and v.dtype == "float32")
    kinds = dict.fromkeys(known, _Kind.FREQUENCY)
    for node in nodes:
        if node.outputs and node.output.dtype == "float32" and (kind := _kind_of(node, kinds)):
            kinds.update(dict.fromkeys(node.outputs, kind))
    waves = [n for n in nodes if n.op in _WAVES and kinds.get(n.inputs[0]) is _Kind.ANGLE]
    back = (step for step in back_edges(nodes) if step[1] in kinds)
    reached = reachable((node.inputs[0] for node in waves), back)
    steps = {value.producer for value in reached if value.producer}
    users = {user for value in reached if value.producer for user in consumers[value]}
    constants = [value.array().ravel() for value in reached if value.constant is not None]
    frequencies = np.unique(np.concatenate([np.zeros(0), *constants]))
    is_shared = not users <= {*steps, *waves} or not program.returned().isdisjoint(reached)
    if is_shared or not 0 < len(frequencies) <= _MOST_FREQUENCIES:
        return program
    plan = Plan(stored={value: "int64" for node in steps for value in node.outputs})
    step = functools.partial(_step, kinds, frequencies)
    for node in (*steps, *waves):
        sides = (list(map(plan.dtype_of, side)) for side in (node.inputs, node.outputs))
        plan.retyped[node] = Retyping(*sides)
        plan.replaced[node] = _look_up if node.op in _WAVES else step
    return plan.apply(program)


def _kind_of(node: Node, kinds: Mapping[Value, _Kind]) -> _Kind | None:
    floats = [value for value in node.inputs if value.is_float]
    found = [kinds.get(value) for value in floats]
    if node.op == "cast" and not floats:
        return _Kind.POSITION
    factors = [_Kind.POSITION, _Kind.FREQUENCY]
    if found in (factors, factors[::-1]) and (node.op == "multiply" or _is_outer_product(node)):
        return _Kind.ANGLE
    if found == factors and node.op == "divide":
        return _Kind.ANGLE
    if node.op in ("add", "subtract") and _Kind.ANGLE in found:  # a constant is a phase
        are_angles = all(kinds.get(v) is _Kind.ANGLE or v.constant is not None for v in floats)
        return _Kind.ANGLE if are_angles else None
    is_a_move = (node.kind == "move" and node.op not in ("pad", "trilu")) or node.op == "cast"
    if len(set(found)) == 1 and (is_a_move or (node.has(Trait.SUM) and found[0] is _Kind.POSITION)):
        return found[0]
    return None


def _is_outer_product(node: Node) -> bool:
    if node.op != "matmul" or node.attrs["transpose_a"] or node.attrs["transpose_b"]:
        return False
    are_matrices = min(value.rank for value in node.inputs) > 1
    return are_matrices and node.inputs[0].shape[-1] == 1 and node.attrs.get("alpha", 1) == 1


def _step(
    kinds: Mapping[Value, _Kind], frequencies: np.ndarray, node: Node, *given: Value
) -> Value | list[Value]:
    is_a_sum = node.has(Trait.SUM)

    def as_integers(x: Value) -> Value:
        if x.constant is None or x.dtype != "float32":
            return x
        array = _in_turns(x.constant) if is_a_sum else np.searchsorted(frequencies, x.constant)
        return constant(array, "int64")

    operands = list(map(as_integers, given))
    if node.op == "cast":
        return cast(operands[0], "int64")
    if node.op not in ("multiply", "matmul", "divide"):
        return repeat(node, operands, ["int64"] * len(node.outputs))
    position, index = operands if kinds[node.inputs[0]] is _Kind.POSITION else operands[::-1]
    with np.errstate(all="ignore"):
        rates = np.nan_to_num(1 / frequencies if node.op == "divide" else frequencies)
    digits, parts = np.arange(1 - _BASE, _BASE), []
    start = index * len(digits) + (_BASE - 1)
    for place in range(_DIGITS):
        table = constant(_in_turns(np.outer(rates, digits * float(_BASE**place))).ravel(), "int32")
        position, digit = _divided(position, _BASE)
        parts.append(op.take(table, start + digit, axis=0, mode="clip"))
    return cast(functools.reduce(op.add, parts), "int64")


def _divided(x: Value, divisor: int) -> tuple[Value, Value]:
    """Emit C's quotient and remainder without Mod, which Qualcomm's NPU computes in float16."""
    quotient = x / divisor
    return quotient, x - quotient * divisor


def _in_turns(angles: np.ndarray) -> np.ndarray:
    return np.rint(dtypes.widen(angles) / math.tau % 1 * _TURN)


def _look_up(node: Node, angle: Value) -> Value:
    centres = (np.arange(_ENTRIES) + 0.5) * math.tau / _ENTRIES
    table = constant(_WAVES[node.op](centres), "float32")
    _, angle = _divided(angle, _TURN)
    entry = op.where(angle < 0, angle + _TURN, angle) / (_TURN // _ENTRIES)
    return op.take(table, entry, axis=0, mode="clip")
