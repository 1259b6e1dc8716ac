"""Chooses the powers of two that one node works with, so that few multiplications are added.

Tensors that sums and moves join would best share a power, so each such family first gets the one
nearest to 1 that suits them all. A product then folds what it can of the way there into its
weights.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from ...graph.program import Node, Value
from ...graph.signatures import Scaling, Trait
from .windows import Window

T = TypeVar("T", bound=Hashable)

COMFORT = 6  # bits, by which a tiny tensor is scaled up further than it has to be
_COMBINED = (Scaling.FACTOR, Scaling.DIVISOR, Scaling.BASE)


def scaling_of(node: Node, position: int) -> Scaling:
    """Look up what a node does with an operand's power of two. Its attributes may change that."""
    attrs, scaling = node.attrs, node.signature.scaling
    if "scaling" in attrs:
        scaling = attrs["scaling"]
    elif attrs.get("pad_value") or attrs.get("reduction") == "mul":
        scaling = (Scaling.NONE,)
    elif node.op == "cast" and not node.output.is_float:
        scaling = (Scaling.ANY if node.output.dtype == "bool" else Scaling.NONE,)
    elif node.op == "power" and _degree(node):
        scaling = Scaling.BASE, Scaling.NONE
    elif node.has(Trait.NORM) and not attrs["scale"]:
        scaling = Scaling.ANY, Scaling.NONE
    return scaling[min(position, len(scaling) - 1)]


def _degree(node: Node) -> float:
    return (node.inputs[1].number or 0) if node.op == "power" else node.signature.degree


def is_a_limit(node: Node, value: Value) -> bool:
    """Whether an operand is only compared with, so that it may as well overflow."""
    return node.has(Trait.COMPARISON | Trait.LIMIT) and value.constant is not None


def operands_with(node: Node, *kinds: Scaling) -> list[Value]:
    return [value for at, value in enumerate(node.inputs) if scaling_of(node, at) in kinds]


class Operand(NamedTuple):
    """An operand's window, and the exponent that it has, unless it can take any at no cost."""

    window: Window
    settled: float | None

    @property
    def start(self) -> float:
        return self.window.nearest(0 if self.settled is None else self.settled)


def choose(
    node: Node, operands: Mapping[int, Operand], result: Window, preferred: float
) -> tuple[dict[int, float], float]:
    """Choose the operands' exponents by position, and the results'. They may not suit all."""

    def having(*kinds: Scaling) -> dict[int, Operand]:
        return {at: x for at, x in operands.items() if scaling_of(node, at) in kinds}

    wanted: dict[int, float] = dict.fromkeys(operands, 0)
    wanted |= {at: x.start for at, x in having(Scaling.ANY, Scaling.LOGARITHM).items()}
    joint = having(Scaling.SHARED)
    shared = [x for at, x in joint.items() if not is_a_limit(node, node.inputs[at])]
    result = result._replace(low=max([result.low, *(x.window.low for x in shared)]))
    if factors := having(*_COMBINED):
        exponent = _multiplied(node, factors, result, preferred, wanted)
    elif joint:
        high = min([result.high, *(x.window.high for x in shared)])
        settled = {x.settled for x in shared if x.settled is not None}
        is_free = len(settled) == 1 and result.low <= min(settled) <= max(high, result.low)
        exponent = min(settled) if is_free else result._replace(high=high).nearest(preferred)
    else:
        exponent = 0
    return wanted | dict.fromkeys(joint, exponent), exponent


def _multiplied(
    node: Node,
    factors: Mapping[int, Operand],
    result: Window,
    preferred: float,
    wanted: dict[int, float],
) -> float:
    """Puts the factors' exponents into `wanted`, and returns that of the result."""
    bases = [at for at in factors if scaling_of(node, at) is Scaling.BASE]
    degrees = {Scaling.FACTOR: 1, Scaling.DIVISOR: -1, Scaling.BASE: _degree(node)}
    powers = {at: degrees[scaling_of(node, at)] for at in factors if at not in bases[1:]}
    wanted |= {at: factors[at].start for at in powers}
    target = result.nearest(preferred)

    def total() -> float:
        return sum(power * wanted[at] for at, power in powers.items())

    def move(positions: list[int], is_forced: bool = False) -> None:
        for at in positions:
            if change := (target - total()) / powers[at]:
                rounded = math.ceil(change) if powers[at] > 0 else math.floor(change)
                own = factors[at].window
                own = own._replace(high=math.inf if is_forced else max(own.high, wanted[at]))
                wanted[at] = own.nearest(wanted[at] + rounded)

    free = sorted((at for at in powers if factors[at].settled is None), reverse=True)
    move(free)
    if not result.low <= total() <= max(result.high, result.low):
        move([at for at in powers if at not in free])
    if total() < result.low:
        move(sorted(powers, key=lambda at: at in free), is_forced=True)
    wanted |= dict.fromkeys(bases, wanted[min(factors)])
    return total()


def preferences(
    nodes: list[Node], windows: Mapping[Value, Window], is_stored: Callable[[Value], bool]
) -> dict[Value, float]:
    """Find the exponent that each computed tensor's family would best have."""

    def members(values: Iterable[Value]) -> list[Value]:
        return [value for value in values if value in windows and not is_stored(value)]

    groups = [[value] for value in members(windows)]
    for node in nodes:
        groups.append(members([*operands_with(node, Scaling.SHARED), *node.outputs]))
    found: dict[Value, float] = {}
    families: dict[Value, list[Value]] = {}
    limits = {}
    for family in joined(groups):
        families |= dict.fromkeys(family, family)
        low, high = max(windows[v].low for v in family), min(windows[v].high for v in family)
        limits[family[0]] = Window(low, low, high, low)
        found |= dict.fromkeys(family, max(low, high - COMFORT if high < 0 else 0))
    # A product of two tensors hands its power back to the one that a weight can give it to.
    results = (n.output for n in nodes if n.kind == "product" and is_stored(n.inputs[1]))
    unscaled = (v for n in nodes for v in operands_with(n, Scaling.NONE, Scaling.SATURATES))
    weighted = {families[value][0] for value in results if value in families}
    weighted -= {families[value][0] for value in unscaled if value in families}
    for node in reversed(nodes):
        if node.op == "multiply" and len(members([*node.inputs, node.output])) == 3:
            for own, other in node.inputs, node.inputs[::-1]:
                if (first := families[own][0]) in weighted and own is not other:
                    weighted.remove(first)
                    exponent = limits[first].nearest(found[node.output] - found[other])
                    found |= dict.fromkeys(families[own], exponent)
    return found


def joined(groups: Iterable[list[T]]) -> list[list[T]]:
    """Merge the groups that overlap."""
    neighbours: dict[T, list[T]] = {}
    for group in groups:
        for x in group:
            neighbours.setdefault(x, []).append(group[0])
            neighbours.setdefault(group[0], []).append(x)
    found, seen = [], set()
    for start in (x for x in neighbours if x not in seen):
        family = [start]
        seen.add(start)
        for x in family:
            new = [other for other in dict.fromkeys(neighbours[x]) if other not in seen]
            family += new
            seen.update(new)
        found.append(family)
    return found
