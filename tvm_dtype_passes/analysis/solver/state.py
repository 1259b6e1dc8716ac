"""Records how each tensor is held so far, and fits one node's tensors into their windows."""

import math
from collections.abc import Iterable, Mapping

from ...errors import Error, listing, option_text
from ...graph import dims
from ...graph.program import Node, Value
from ...graph.signatures import Scaling, Trait
from ..factors import find_factors
from . import exponents
from .exponents import COMFORT, Operand, is_a_limit, scaling_of
from .problem import LEAST_EPSILON, WIDE, Held, Problem, RuntimeScale, Solution, Step
from .verdicts import Verdicts
from .windows import ANY, Window

_USUAL_BITS = 12  # of the number of terms in a mean whose length is symbolic


class State(Verdicts):
    """The verdicts, with the solution so far.

    preferred: the exponent that each computed tensor would best have.
    widened: the nodes that compute in float32, even on narrow tensors.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.solution = Solution(problem, exact_products=self.exact_products, rounded=self.rounded)
        self.held, self.narrow = self.solution.held, Held(self.target.name)
        self.widened = {*self.support.widened(problem.program, self.target.name)}
        self.widened |= self.fused if self.support.wide_products else set()
        narrow = {value: window for value, window in self.windows.items() if value not in self.wide}
        self.preferred = exponents.preferences(self.nodes, narrow, self.is_stored)

    def is_stored(self, value: Value) -> bool:
        return value in self.roots or value.constant is not None

    def is_narrow(self, held: Held | None) -> bool:
        return held is not None and held.dtype == self.target.name

    def weight(self, value: Value, exponent: float = 0, is_needed: bool = True) -> Held:
        """Say how a weight, or a view of one, is stored. Its first use settles that."""
        if (root := self.roots[value]) not in self.held:
            settled = self.problem.stored.get(root)
            self.held[root] = settled or self._stored(root, exponent, is_needed)
        held, order = self.held[root], tuple(range(value.rank))
        while held.factors and (node := value.producer):
            if node.op == "transpose":
                order = tuple(node.attrs["axes"][axis] for axis in order)
            elif node.op not in ("identity", "cast"):
                return WIDE
            value = node.inputs[0]
        return held._replace(factors=held.factors.transposed(order)) if held.factors else held

    def _stored(self, weight: Value, exponent: float, is_needed: bool) -> Held:
        if self._may_store(weight) and (is_needed or weight.load or weight.is_large):
            return Held(self.target.name, self.windows[weight].nearest(exponent))
        is_uneven = weight not in self.windows and self.wide[weight].verdict == "proved"
        if not is_uneven or self.target.has_full_range or self._is_huge_parameter(weight):
            return WIDE
        factors = find_factors(weight.array())
        return Held(self.target.name, factors=factors) if factors else WIDE

    def _may_store(self, weight: Value) -> bool:
        return self.may_be_narrow(weight) and not self._is_huge_parameter(weight)

    def _is_huge_parameter(self, weight: Value) -> bool:
        """Whether it stays float32, so that its values are still the model's own."""
        if not weight.load or self.is_strict:
            return False
        return self.facts[weight].bound.peak > self.target.largest

    def current(self, value: Value) -> Held | None:
        """Say how a tensor is held, unless it is a constant that may still take any form."""
        if (root := self.roots.get(value)) is None:
            return None if value.constant is not None else self.held[value]
        is_settled = root in self.held or root in self.problem.stored
        return self.weight(value) if is_settled or not self._may_store(root) else None

    def operand(self, value: Value) -> Operand:
        if (held := self.current(value)) is None:
            return Operand(self.windows[self.roots.get(value, value)], None)
        return Operand(self.windows.get(value, ANY), None if held.scale else held.exponent)

    def fit(
        self,
        node: Node,
        operands: Mapping[int, Operand],
        result: Window,
        preferred: float,
        scales: Mapping[int, RuntimeScale] = {},
    ) -> Step | None:
        """Make a narrow step, if some powers of two suit all of the node's tensors."""
        if self.support.narrow_sums and node.has(Trait.ADDS_UP) and 0 in operands:
            if (window := self._window_of_terms(node, operands[0].window)) is None:
                return None
            operands = {**operands, 0: operands[0]._replace(window=window)}
        wanted, exponent = exponents.choose(node, operands, result, preferred)
        checked = [at for at in operands if not is_a_limit(node, node.inputs[at])]
        are_admitted = all(operands[at].window.admits(wanted[at]) for at in checked)
        if self.is_strict:
            unscaled = (node.inputs[at] for at in checked if scaling_of(node, at) is Scaling.NONE)
            self.require_fit(unscaled, f"{node.described} needs it at its true size")
            if exponent < result.least:
                obstacle = f"no scale of the operands of {node.described} makes it fit"
                raise self._refusal(node.outputs, obstacle)
        elif not (are_admitted and result.admits(exponent)):
            return None
        taken = {at: Held(self.target.name, wanted[at], scales.get(at)) for at in operands}
        return self.narrow_step(node, taken, exponent, next(iter(scales.values()), None))

    def _window_of_terms(self, node: Node, window: Window) -> Window | None:
        """Shrink an operand's window for a runtime that adds it up in 16 bits."""
        if node.has(Trait.NORM):  # its epsilon has a floor, which must stay negligible
            free = math.log2(max(node.attrs["epsilon"] / LEAST_EPSILON, 1)) // 2
            return window.up_to(max(window.high - COMFORT, free))
        if node.signature.gain != 1:
            return window
        if (bits := _bits_of_a_sum(node)) is None and not self.is_strict:
            return None
        least = window.least + (_USUAL_BITS if bits is None else bits)
        return window._replace(least=least, low=max(least, window.low))

    def narrow_step(
        self,
        node: Node,
        operands: Mapping[int, Held],
        exponent: float = 0,
        scale: RuntimeScale | None = None,
    ) -> Step:
        if node in self.widened:
            operands = {at: held._replace(dtype="float32") for at, held in operands.items()}
        is_wide = node in self.widened or (node.kind == "product" and self.support.wide_products)
        is_wide &= node.output not in self.rounded
        result = Held("float32" if is_wide else self.target.name, exponent, scale)
        return Step(operands, result, is_narrow=True)

    def require_fit(self, values: Iterable[Value], obstacle: str, remedy: str = "") -> None:
        if too_large := [value for value in values if self.windows[value].least > 0]:
            raise self._refusal(too_large, obstacle, remedy)

    def _refusal(self, values: list[Value], obstacle: str, remedy: str = "") -> Error:
        names = listing(dict.fromkeys(value.name for value in values))
        size = max(self.windows[value].least for value in values if value in self.windows)
        return Error(
            f"{names} may be {2.0**size:g} times too large for {self.target.name}, and {obstacle}. "
            f"{remedy or 'Make it smaller in the model'}, and "
            f"{option_text('precision', 'mixed')} keeps such tensors in float32.",
            "precision",
        )


def _bits_of_a_sum(mean: Node) -> int | None:
    """By how many bits the sum of its terms may exceed the largest, if their number is known."""
    count = dims.normal(dims.size(mean.inputs[0].shape) // (dims.size(mean.output.shape) or 1))
    count = dims.size(mean.attrs["window"]) if "window" in mean.attrs else count
    return max(count - 1, 0).bit_length() if isinstance(count, int) else None
