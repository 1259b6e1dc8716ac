"""Computes in integers what leads from one integer to another, as T5's buckets of distances do.

float16 would move the places at which the result steps up. So those places are found now, and the
model searches among them. Some devices compute int64 in 32 bits, so no number here needs more.
"""

import functools

import numpy as np

from ... import dtypes
from ...graph.builder import constant, op
from ...graph.casts import cast
from ...graph.plan import Rewrite
from ...graph.program import Graph, Node, Program, Value
from ...reference.interpreter import Interpreter

_MOST_STEPS = 1024
_LARGEST = 2**31 - 1


def step_functions(program: Program) -> dict[Value, Rewrite]:
    casts = (n for n in program.walk() if n.op == "cast" and n.output.dtype in dtypes.INTEGERS)
    found = {x[-1].output: _as_a_search(x) for x in map(_from_an_integer, casts) if x}
    return {value: rewrite for value, rewrite in found.items() if rewrite}


def _search(starts: np.ndarray, levels: np.ndarray, x: Value) -> Value:
    """Emit a bisection for `levels[n]` from `starts[n]` on. A missing level stops the model."""
    x, place = cast(x, "int64"), constant(0, "int64")
    for bit in reversed(range((len(starts) - 1).bit_length())):
        further = op.minimum(place + 2**bit, len(starts) - 1)
        start = op.take(constant(starts), further, axis=0, mode="clip")
        # Without a barrier Relay would fuse the rounds, in exponential time.
        place = op.barrier(op.where(x < start, place, further))
    mode = "raise" if len(levels) < len(starts) else "clip"
    return op.take(constant(levels), place, axis=0, mode=mode)


def _from_an_integer(last: Node) -> list[Node]:
    """List the nodes from a cast of an integer to this one, if all keep their operand's order."""
    chain = [last]
    while dtypes.is_float((x := _varying(chain[-1])).dtype):
        if not (x.producer and _keeps_order(x.producer)):
            return []
        chain.append(x.producer)
    is_whole = x.dtype in dtypes.INTEGERS and np.can_cast(x.dtype, "int64")
    return chain[::-1] if is_whole and len(chain) > 2 else []


def _varying(node: Node) -> Value:
    return next((value for value in node.inputs if value.constant is None), node.inputs[0])


def _keeps_order(node: Node) -> bool:
    x = _varying(node)
    others = [value for value in node.inputs if value is not x]
    if x.constant is not None or node.output.rank != x.rank or node.inputs.count(x) > 1:
        return False
    if any(value.number is None for value in others):
        return False
    if node.op in ("multiply", "divide", "subtract"):
        is_ordered = node.op == "multiply" or x is node.inputs[0]
        return is_ordered and (node.op == "subtract" or others[0].array().item() > 0)
    return node.op in ("cast", "add", "maximum", "minimum", "log", "sqrt", "floor", "ceil")


def _as_a_search(chain: list[Node]) -> Rewrite | None:
    """Rewrite a chain, unless it has too many steps. A NaN, as of log(-1), counts as lowest."""
    x, result = chain[0].inputs[0], chain[-1].output
    interpreter = Interpreter(Program({"main": Graph([x], chain, [result])}, []))
    wide = Interpreter(Program({"main": Graph([x], chain[:-1], chain[-1].inputs)}, []))

    def levels_at(numbers: np.ndarray) -> np.ndarray:
        return interpreter.run([numbers.astype(x.dtype)])[0].reshape(-1)

    ends = np.array(dtypes.limits(x.dtype), "int64")
    low, high = ends.clip(-_LARGEST, _LARGEST)[:, None]
    goes_on = levels_at(np.concatenate([low, high])) != levels_at(ends)
    found = [low]
    while len(low):
        if len(low) + sum(map(len, found)) > _MOST_STEPS:
            return None
        has_a_step = levels_at(low) != levels_at(high)
        is_exact = low + 1 == high
        found.append(high[has_a_step & is_exact])
        low, high = low[has_a_step & ~is_exact], high[has_a_step & ~is_exact]
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
    starts = np.sort(np.concatenate(found))
    # A result that wraps round may hide steps between the numbers that we tried.
    top = wide.run([np.array(dtypes.limits(x.dtype)[1], x.dtype)])[0]
    may_wrap = result.dtype != dtypes.carrier(result.dtype) or dtypes.overflows(top, result.dtype)
    if len(starts) < 2 or goes_on[0] or may_wrap:
        return None
    levels = levels_at(starts)
    if (levels > _LARGEST).any() or (levels[1:] < -_LARGEST).any():
        return None
    starts = np.append(starts, [_LARGEST] * int(goes_on[1])).astype("int64")
    return Rewrite([x], functools.partial(_search, starts, levels.clip(min=-_LARGEST // 2)))
