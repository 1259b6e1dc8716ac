"""Gives a mask a number that float16 holds, in the place of its -1e9 or -3e38."""

import functools
from collections.abc import Container

import numpy as np

from ... import dtypes
from ...graph.builder import constant, once, op, repeat
from ...graph.casts import cast, is_copy
from ...graph.plan import Plan
from ...graph.program import Consumers, Node, Program, Value, back_edges, edges, reachable
from ...graph.signatures import Scaling, Trait

MASK = 24576.0  # two of them and a score still fit
_LEAST_MASK = 30000
_ABSORBS = 1e8  # from here on a mask swallows the score that is added to it, in float32


def with_small_masks(program: Program) -> Program:
    consumers, plan = program.consumers(), Plan()
    results = (v for node in program.walk() if node.kind == "product" for v in node.outputs)
    computed = reachable(results, program.flows()).keys()
    # A float input is a real number too, unless it is turned into a mask as `1 - m`.
    steps = edges(node for node in program.walk() if not _complements(node))
    real = reachable((value for value in program.inputs() if value.is_float), steps).keys()
    returned, carriers, absorbing = program.returned(), set(), set()
    for mask in filter(_may_be_a_mask, consumers):
        is_infinity = mask.array().min() <= -_ABSORBS
        flow = _flow_of(mask, consumers, computed if is_infinity else computed | real)
        if flow and returned.isdisjoint(flow):
            array = dtypes.widen(mask.array())
            small = np.where(_is_huge(array), np.sign(array) * MASK, array)
            plan.bound[mask] = constant(small, mask.dtype, mask.name)
            carriers |= flow
            absorbing |= flow if (np.abs(array[_is_huge(array)]) >= _ABSORBS).all() else set()
    sizes = [np.abs(x[_is_huge(x)]) for x in (dtypes.widen(mask.array()) for mask in plan.bound)]
    softmaxed = (node.inputs[0] for node in program.walk() if node.has(Trait.SOFTMAX))
    scores = reachable(softmaxed, back_edges(n for n in program.walk() if _carries(n, ())))
    for node in (node for node in program.walk() if not carriers.isdisjoint(node.inputs)):
        if node.has(Trait.COMPARISON | Trait.LIMIT):
            least, most = min(x.min() for x in sizes), max(x.max() for x in sizes)
            plan.replaced[node] = functools.partial(_with_small_limits, least, most)
        elif node.op == "add" and (place := _masking(node, absorbing, scores)) is not None:
            is_masked = node.inputs[1 - place] in carriers
            plan.replaced[node] = functools.partial(_absorbed, place, is_masked)
    return plan.apply(program)


def _complements(node: Node) -> bool:
    takes_one = node.has(Trait.SUM) and any(value.number in (1, -1) for value in node.inputs)
    return takes_one or not all(value.is_float for value in node.outputs)


def _is_huge(array: np.ndarray) -> np.ndarray:
    return (np.abs(array) >= _LEAST_MASK) & np.isfinite(array)


def _may_be_a_mask(value: Value) -> bool:
    """Whether its huge numbers stand for infinity: all alike, or all past any real one."""
    if value.constant is None or value.dtype != "float32" or not value.constant.size:
        return False
    if value.constant.min() > -_LEAST_MASK and value.constant.max() < _LEAST_MASK:
        return False
    sizes = np.abs(value.constant[_is_huge(value.constant)])
    return bool(sizes.size and (sizes.min() == sizes.max() or sizes.min() >= _ABSORBS))


def _flow_of(mask: Value, consumers: Consumers, computed: Container[Value]) -> set[Value] | None:
    """Find the tensors that hold the mask, if a sum or a choice brings it to ops that saturate."""
    flow, steps, saturated, is_attended = {mask: None}, [], [], False
    pending = [mask]
    for value in pending:
        for node in consumers[value]:
            if node.attrs.get("takes_masks") and value is not node.inputs[0]:
                is_attended = True
            elif node.has(Trait.SOFTMAX) or node.signature.scaling == (Scaling.SATURATES,):
                saturated.append(value)
            elif _carries(node, computed):
                pending += [result for result in node.outputs if result not in flow]
                flow |= dict.fromkeys(node.outputs)
                steps += [(value, result) for result in node.outputs]
            elif not (node.has(Trait.COMPARISON | Trait.TEST) or node.op == "shape_of"):
                return None
    is_past_doubt = np.abs(mask.array()).max() >= _ABSORBS

    def joins(node: Node) -> bool:
        """Whether it brings a mask to scores. `x * 4e4 - 2` has none, and means its number."""
        has_scores = any(value not in flow and not value.is_known for value in node.inputs)
        return node.op == "where" or (node.has(Trait.SUM) and (has_scores or is_past_doubt))

    nodes = filter(None, (value.producer for value in flow))
    joined = reachable((node.output for node in nodes if joins(node)), steps)
    return set(flow) if (is_attended or saturated) and all(v in joined for v in saturated) else None


def _carries(node: Node, computed: Container[Value]) -> bool:
    if node.op == "multiply":  # a huge factor of what a product has computed is a real number
        return node.output not in computed
    moves = is_copy(node) or node.kind == "move" or node.op in ("full", "negative")
    return moves or node.has(Trait.SUM | Trait.LIMIT)


def _with_small_limits(least: float, most: float, node: Node, *operands: Value) -> list[Value]:
    """Move each threshold to keep its place: before the masks, among them or beyond them."""

    def moved(x: Value) -> Value:
        if x.constant is None or not x.is_float:
            return x
        array = dtypes.widen(x.constant)
        size = MASK * np.select([abs(array) < least, abs(array) <= most], [0.5, 1], 1.5)
        is_moved = (abs(array) > MASK / 2) & np.isfinite(array) & (abs(array) != MASK)
        return constant(np.where(is_moved, np.sign(array) * size, array), x.dtype, x.name)

    return repeat(node, list(map(moved, operands)), [value.dtype for value in node.outputs])


def _masking(node: Node, absorbing: set[Value], scores: Container[Value]) -> int | None:
    """Find the term of a sum that is a mask, and may hide a whole row and swallow its scores."""
    places = [at for at, v in enumerate(node.inputs) if v in absorbing and _is_synthetic(v)]
    places = [at for at in places if not _is_synthetic(node.inputs[1 - at])]
    if not places or node.output not in scores:
        return None
    mask = node.inputs[places[0]]
    if mask.constant is not None:
        return places[0] if mask.rank and (mask.constant <= -_LEAST_MASK).all(-1).any() else None
    # A mask of keys alone hides a row only in an empty sequence, and runtimes fuse its plain sum.
    return None if mask.shape[-2:-1] in ((), (1,)) else places[0]


def _is_synthetic(value: Value) -> bool:
    """Whether it follows from no product and no input of the scores' own shape."""
    pending, seen = [value], {value}
    for x in pending:
        if x.producer and x.producer.kind == "product":
            return False
        if not x.producer and not x.is_known and x.shape == value.shape and value.rank > 1:
            return False
        inputs = [v for v in x.producer.inputs if v.is_float] if x.producer else []
        pending += [v for v in inputs if v not in seen]
        seen.update(inputs)
    return True


def _absorbed(place: int, is_masked: bool, node: Node, *operands: Value) -> list[Value]:
    """Clear the hidden scores before the sum, since beside a small mask they would count."""
    mask, scores = operands[place], operands[1 - place]
    is_seen = once((mask, "seen"), lambda: mask > -MASK / 2)
    if is_masked:
        scores = op.where(is_seen | (scores < -MASK / 2), scores, 0)
    else:
        scores = scores * cast(is_seen, scores.dtype)
    return repeat(node, [scores, mask] if place else [mask, scores], [scores.dtype])
