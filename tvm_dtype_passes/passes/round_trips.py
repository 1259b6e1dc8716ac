"""Keeps the rounding of a model that casts a tensor to bfloat16 and straight back.

Other casts to bfloat16 only say where the model works in 16 bits, and legalizing drops them.
This one has no effect but to round, so the model must mean that: `x - bf16(x)` is not 0.

Converters put casts to float16 and back round every op that they keep wide. So such a pair
counts only where a tensor is compared with its own rounding, or has it subtracted.
"""

from ..formats import Narrowing
from ..graph.builder import emit, repeat
from ..graph.casts import cast, uncast
from ..graph.plan import Plan
from ..graph.program import Node, Program, Value, back_edges, reachable
from ..graph.signatures import ROUND_TRIPS, Trait

_EXACT_IN_16_BITS = ("bool", "int8", "uint8")


def keep_round_trips(program: Program, narrowing: Narrowing) -> Program:
    """Put an op that rounds before each such cast."""
    casts = [node for node in program.walk() if node.op == "cast" and not node.is_our_cast]
    backward = ((result, source) for source, result in program.flows() if _is_a_copy(result))
    casts_back = (node for node in casts if node.output.dtype not in ("bfloat16", "bool"))
    returning = reachable((node.inputs[0] for node in casts_back), backward)
    kept = {"bfloat16": returning}
    kept["float16"] = _met_by_their_source(program) if "float16" in narrowing.sources else {}
    trips = [n for n in casts if n.output in kept.get(n.output.dtype, ()) and _rounds(n)]
    return Plan(replaced=dict.fromkeys(trips, _with_rounding)).apply(program)


def _met_by_their_source(program: Program) -> dict[Value, Value]:
    pairs = (n.inputs for n in program.walk() if n.op == "subtract" or n.has(Trait.COMPARISON))
    sides = (value for a, b in pairs if uncast(a) is uncast(b) for value in (a, b))
    return reachable(sides, back_edges(n for n in program.walk() if n.op in ("cast", "identity")))


def _is_a_copy(value: Value) -> bool:
    node = value.producer
    return node is None or node.is_our_cast or node.kind in ("move", "control")


def _rounds(node: Node) -> bool:
    (x,), dtype = node.inputs, node.output.dtype
    return x.dtype not in (dtype, *_EXACT_IN_16_BITS) and not x.made_by(ROUND_TRIPS[dtype])


def _with_rounding(node: Node, x: Value) -> list[Value]:
    dtype = node.output.dtype
    return repeat(node, [emit(ROUND_TRIPS[dtype], cast(x, "float32"))], [dtype])
