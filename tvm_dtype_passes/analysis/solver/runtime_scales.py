"""Proves tensors to fit under a scale that a run measures, where no bound holds on every input.

Products, sums, relu and pools hand a scale on. So one measurement bounds all the tensors that
follow, as an input's range would, until the bounds have grown too loose. A residual block needs
one.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ...graph import dims, product_axes
from ...graph.casts import is_copy
from ...graph.program import Node, Value
from ...graph.signatures import Scaling, Trait
from ..intervals import ANYTHING
from .exponents import operands_with, scaling_of
from .problem import Held, Problem, RuntimeScale
from .windows import Window, proved_window

_CREST = 32  # the largest element of a tensor, over the typical size of its largest channel
_SLACK = 16  # by which the least scale is smaller than the tolerance allows
_SPARE_WEIGHTS = 0.04  # the share that may be widened, so that their products need no scale
_FEW_CHANNELS = 8
_ROUNDING = 1 + 2.0**-7


class Relative(NamedTuple):
    """A tensor is at most `peak` times the scale."""

    scale: RuntimeScale
    peak: float


class RuntimeScales:
    """Chooses the scales to measure, and bounds tensors by them.

    bounds: of the tensors that follow from a measured one, whatever their dtype.
    worthwhile: the tensors that a product takes, at once or after ops that hand a scale on.
    """

    def __init__(self, problem: Problem, consumers: Mapping[Value, list[Node]]) -> None:
        self.facts, self.support = problem.facts, problem.support
        self.target = problem.narrowing.target
        self.bounds: dict[Value, Relative] = {}
        self.worthwhile: set[Value] = set()
        self._uses = {v: sum(n.op != "shape_of" for n in nodes) for v, nodes in consumers.items()}
        returned = problem.program.returned()
        weights = sum(dims.size(value.shape) for value in consumers if value.is_known)
        self._spare = 0 if self.support.wide_products else _SPARE_WEIGHTS * weights
        for node in reversed(list(problem.program.walk())):
            if self.leading_axes(node) is not None:
                self.worthwhile.add(node.inputs[0])
            elif node.outputs and node.output in self.worthwhile and node.kind != "product":
                shared = operands_with(node, Scaling.SHARED, Scaling.FACTOR)
                self.worthwhile |= {v for v in shared if self._uses[v] == 1} - returned

    def leading_axes(self, product: Node) -> int | None:
        """How many axes of the first operand may have scales of their own, if it may have any."""
        facts = self.facts.get(product.output) if product.kind == "product" else None
        if facts is None or facts.weighting is None or facts.weighting.obstacle:
            return None
        x, weight = product.inputs[:2]
        kept = product_axes.result_axes(product, 0)
        is_leading = list(kept) == list(kept.values()) == list(range(len(kept)))
        is_plain = x.rank == product.output.rank and (product.op != "matmul" or weight.rank == 2)
        return len(kept) if is_leading and is_plain and 0 not in x.shape else None

    def spares(self, product: Node) -> bool:
        """Whether a small product stays float32, since a scale of its own would cost it more.

        That is so where nothing fuses the division and the casts to it, as in an ONNX file.
        """
        x, weight = product.inputs[:2]
        size, depth = dims.size(weight.shape), x.shape[product_axes.inner_axis(product, 0)]
        is_shallow = isinstance(depth, int) and depth < _FEW_CHANNELS
        is_alone = product.output not in self.worthwhile or self._uses[product.output] > 1
        is_spared = (is_shallow or is_alone) and size <= self._spare
        self._spare -= size if is_spared else 0
        return is_spared

    def candidates(self, product: Node, before: Held | None) -> list[Relative]:
        """List the scales that a product may use, best first.

        before: the narrow form of its operand, if that is under a scale.
        """
        if (kept := self.leading_axes(product)) is None:
            return []
        x = product.inputs[0]
        old = self.bounds.get(x)
        old = old if old and old.scale.kept <= kept else None
        before = before if old else None
        new = self._measurement(x, old.scale.kept if old and before else kept, before)
        # Both sides of a fork need one scale when they join, so it is measured before they part.
        is_a_fork = old and before and old.scale.source is not x and self._uses[x] > 1
        return [found for found in ((new, old) if is_a_fork else (old, new)) if found]

    def _measurement(self, x: Value, kept: int, before: Held | None) -> Relative | None:
        size, (assured, nominal) = self.facts[x].size, self.facts[x].tolerance
        if not (0 < size < math.inf and 0 < nominal < math.inf):
            return None
        needed = 2.0 ** math.ceil(math.log2(self.target.loss * _CREST * size / nominal))
        # An input has all the range, for its outliers. Later on, growing bounds need it more.
        first_top = self.target.top / (1 if self.support.wide_products else 2**7)
        top = max(needed, 1) if before else first_top
        unit = top / (_CREST * size)
        least = min(assured / (nominal * unit * _SLACK), 2.0**60)
        if before and before.scale:
            least = min(least, before.scale.least * 2.0**before.exponent * self.target.top)
        scale = RuntimeScale(x, kept, top, least, unit, self.facts[x].bound.low < 0, before)
        return Relative(scale, top * (_ROUNDING if before else 2))

    def window(self, value: Value, relative: Relative) -> Window:
        scale, (assured, nominal) = relative.scale, self.facts[value].tolerance
        tolerance = assured / scale.least if scale.least else nominal * scale.unit
        if self.facts[value].bound.peak > self.target.largest:
            tolerance = min(tolerance, nominal * scale.unit)
        return proved_window(relative.peak, tolerance, self.target)

    def relative(self, value: Value, scale: RuntimeScale) -> Relative:
        """Bound a tensor under a scale. A bound of its own, as of a bias, is over the least."""
        if (found := self.bounds.get(value)) and found.scale is scale:
            return found
        peak = self.facts[value].bound.peak if value in self.facts else math.inf
        return Relative(scale, peak and (peak / scale.least if scale.least else math.inf))

    def after_product(self, node: Node, x: Relative, with_bias: bool) -> Relative:
        weighting = self.facts[node.output].weighting
        assert weighting
        peak = x.peak * weighting.gain() * max(abs(node.attrs.get("alpha", 1)), 1)
        for bias in node.inputs[2:] if with_bias else ():
            peak += self.relative(bias, x.scale).peak * max(abs(node.attrs.get("beta", 1)), 1)
        return Relative(x.scale, peak * _ROUNDING)

    def after(self, node: Node) -> Relative | None:
        """Bound any other node's result, if its rows or images are those of its operand."""
        measured = [value for value in node.inputs if value in self.bounds]
        if not (measured and len(node.outputs) == 1 and node.output in self.facts):
            return None
        x = max(measured, key=lambda value: self.facts[value].bound.peak)
        scale, peak = self.bounds[x]
        lines = (value for value in measured if self.bounds[value].scale is scale)
        others = [value for value in node.data if value is not x and value.is_float]
        if not all(_keeps_lines(node, value, scale.kept) for value in lines):
            return None
        if not all(value in self.facts for value in others):
            return None
        peaks = [self.relative(value, scale).peak for value in others]
        other, is_first = self.facts[others[0]].bound if others else ANYTHING, x is node.inputs[0]
        if node.has(Trait.SUM):
            peak += sum(peaks)
        elif node.op == "multiply" or (node.op == "prelu" and is_first):
            peak *= max(other.peak, node.op == "prelu")
        elif node.op == "divide" and is_first and other.floor:
            peak /= other.floor
        elif node.op == "leaky_relu":
            peak *= max(abs(node.attrs["alpha"]), 1)
        elif node.op in ("resize", "interpolate"):
            peak *= 8 if "cubic" in node.attrs["method"] else 1
        elif node.signature.gain == 1 and scaling_of(node, 0) is Scaling.SHARED:
            peak = max([peak, *peaks])
        elif node.op not in ("gelu", "gelu_tanh", "silu"):
            return None
        peak *= 1 if node.has(Trait.EXACT) else _ROUNDING
        return Relative(scale, peak) if peak < math.inf else None


def _keeps_lines(node: Node, x: Value, kept: int) -> bool:
    """Whether the node leaves the leading axes of an operand alone."""
    result, attrs = node.output, node.attrs
    if result.shape[:kept] != x.shape[:kept]:
        return False
    if node.has(Trait.RESHAPE) or is_copy(node):
        return True
    if node.op == "transpose":
        return attrs["axes"][:kept] == tuple(range(kept))
    if node.kind == "elementwise" or node.op in ("where", "pad"):
        return result.rank == x.rank
    if "window" in attrs:
        return kept <= 1
    axes = attrs.get("axes", [attrs.get("axis")])
    return bool(axes) and all(axis is not None and axis >= kept for axis in axes)
