"""Narrows products, and the ops between them, under the scales that a run measures."""

from collections.abc import Mapping

from ...graph.program import Node, Value
from ...graph.signatures import Scaling, Trait
from .exponents import Operand, scaling_of
from .problem import WIDE, Held, Step
from .runtime_scales import Relative, RuntimeScales
from .state import State
from .windows import ANY


class ScaledSteps(RuntimeScales):
    """Makes the steps that use run-time scales.

    forms: for each tensor that is proved to fit under a scale, its narrow form.
    """

    def __init__(self, state: State) -> None:
        super().__init__(state.problem, state.consumers)
        self.state = state
        self.forms: dict[Value, Held] = {}

    def copy(self, source: Value, result: Value) -> None:
        if source in self.bounds:
            self.bounds[result] = self.bounds[source]
            self.forms |= {result: self.forms[source]} if source in self.forms else {}

    def product(self, node: Node, others: Mapping[int, Operand]) -> Step | None:
        """Put the first operand under a scale. `others` are the weight, and perhaps a bias."""
        x, result, is_wide = node.inputs[0], node.output, self.support.wide_products
        for relative in self.candidates(node, self.forms.get(x)):
            scale, is_measured = relative.scale, relative.scale.source is x
            if is_measured and self.bounds.get(x) is not relative and self.spares(node):
                return None
            is_single = all(size == 1 for size in x.shape[: scale.kept])
            has_bias = 2 in others and scale.least > 0 and (is_single or result in self.worthwhile)
            after = self.after_product(node, relative, has_bias)
            operands = {0: self._operand(x, relative), 1: others[1]}
            if has_bias:
                bias = node.inputs[2]
                operands[2] = self._operand(bias, self.relative(bias, scale), result)
            window = self.window(result, after)
            is_kept = not window.is_empty and (result in self.worthwhile or not is_wide)
            preferred = window.nearest(0) if is_kept else operands[0].start
            under = dict.fromkeys(operands.keys() - {1}, scale)
            if step := self.state.fit(node, operands, ANY if is_wide else window, preferred, under):
                self.bounds[x] = relative
                if is_measured:
                    self.forms[x] = Held(self.target.name, 0, scale)
                if 2 in others and not has_bias:  # it is added afterwards, in float32
                    self.state.held[result] = WIDE
                    return step._replace(operands={**step.operands, 2: WIDE})
                self.bounds[result] = after
                if window.admits(step.result.exponent):
                    self.forms[result] = step.result._replace(dtype=self.target.name)
                return step
        return None

    def other_op(self, node: Node, operands: Mapping[int, Value], step: Step | None) -> Step | None:
        """Hand a scale on through a node. `step` is its narrow step without one, if it has any."""
        if after := self.after(node):
            if step is None or step.result.scale:
                step = self._under_a_scale(node, operands, after)
            self.bounds[node.output] = after
        return step

    def _operand(self, value: Value, relative: Relative, result: Value | None = None) -> Operand:
        # `result` is that of a sum, whose tolerance is all that a term of it needs.
        window = self.window(value if result is None else result, relative)
        if relative.scale.source is value:
            return Operand(window, 0)
        held = self.forms.get(value)
        return Operand(window, held.exponent if held and held.scale is relative.scale else None)

    def _under_a_scale(
        self, node: Node, operands: Mapping[int, Value], after: Relative
    ) -> Step | None:
        """Narrow a node under a scale, if a product will want its result so."""
        state, scale, result = self.state, after.scale, node.output
        forms = (self.forms.get(value) for value in operands.values())
        is_begun = any(held and held.scale is scale for held in forms) or len(operands) == 1
        is_sensitive = any(self.facts[value].need for value in (*operands.values(), result))
        if result in state.problem.kept or is_sensitive:
            return None
        if not (result in self.worthwhile and is_begun):
            return None
        found, under, total = {}, {}, result if node.has(Trait.SUM) else None
        for at, value in operands.items():
            is_measured = value in self.bounds and self.bounds[value].scale is scale
            is_shared = scaling_of(node, at) is Scaling.SHARED
            if is_measured and not (is_shared or scaling_of(node, at) is Scaling.FACTOR):
                return None
            if is_measured or (total is not None and value not in state.exact):
                found[at] = self._operand(value, self.relative(value, scale), total)
                under[at] = scale
            elif state.may_be_narrow(value) and not (is_shared and self.facts[value].bound.peak):
                found[at] = state.operand(value)
            else:
                return None
        if step := state.fit(node, found, self.window(result, after), 0, under):
            self.forms[result] = step.result._replace(dtype=self.target.name)
        return step
