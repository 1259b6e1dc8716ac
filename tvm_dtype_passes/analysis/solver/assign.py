"""Goes through the nodes in order, and says how each one takes its operands and gives its results.

A tensor is held as its node computes it, and each user converts it as it needs. So no casts come in
pairs. A node is narrow if all of its tensors may be, under powers of two that go together.
"""

from collections.abc import Mapping

from ...gc_pause import gc_paused
from ...graph import product_axes
from ...graph.casts import copied_operand
from ...graph.program import Node, Value
from ...graph.signatures import Scaling, Trait
from .decisions import decisions_of
from .exponents import Operand, scaling_of
from .problem import WIDE, Held, Mode, Problem, Solution, Step
from .scaled_steps import ScaledSteps
from .slots import settle_slots
from .state import State
from .windows import ANY, ONLY_ZERO, intersection

Operands = Mapping[int, Value]  # the floats to be narrowed, by position


@gc_paused()
def solve(problem: Problem) -> Solution:
    return _Solver(problem).solve()


class _Solver(State):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.narrows_all = self.support.narrow_activations and not self.target.has_full_range
        has_scales = problem.mode is Mode.PROVED and self.narrows_all
        self.scaled = ScaledSteps(self) if has_scales else None

    def solve(self) -> Solution:
        settle_slots(self)
        views = {node: None for node in self.nodes if node.outputs and node.output in self.roots}
        for node in (node for node in self.nodes if node not in views):
            self._take(node)
        for value in (value for value in self.roots if not value.producer):
            self.held[value] = self.weight(value)
        for node in views:
            held = self.weight(node.output)
            self.held.update(dict.fromkeys(node.outputs, held))
            source = self.held[node.inputs[0]] if held.factors else held
            self.solution.steps[node] = Step({0: source}, held)
        self.solution.decisions = decisions_of(self)
        return self.solution

    def _take(self, node: Node) -> None:
        operands = {at: v for at, v in enumerate(node.inputs) if v.dtype in self.sources}
        results = [value for value in node.outputs if value.dtype in self.sources]
        if not (operands or results):
            return
        if node.is_foreign:
            step = Step({at: Held(value.dtype) for at, value in operands.items()}, WIDE)
            self.held.update((value, Held(value.dtype)) for value in results)
        elif node.op == "call":  # an input of an entry may have a dtype of its own
            callee = self.problem.program.functions[node.attrs["function"]]
            step = Step({at: self.held[callee.inputs[at]] for at in operands}, WIDE)
        elif node.kind == "control" or node.regions or node.attrs.get("is_container"):
            step = Step({at: self.solution.slots.get((node, at), WIDE) for at in operands}, WIDE)
        elif node.has(Trait.CACHE):
            held = self._of_cache_objects()
            step = Step(dict.fromkeys(operands, held), held, is_narrow=held != WIDE)
        else:
            step = self._copy(node) or self._step(node, operands, results)
        for at, value in operands.items():
            if value in self.roots:
                is_needed = step.is_narrow or self.is_narrow(step.operands[at])
                is_needed |= node.kind in ("product", "move")
                self.weight(value, step.operands[at].exponent, is_needed)
        for value in results:
            self.held.setdefault(value, step.result)
        self.solution.steps[node] = step

    def _of_cache_objects(self) -> Held:
        nodes = (node for node in self.nodes if node.has(Trait.CACHE))
        cached = [value for node in nodes for value in node.tensors if value.is_float]
        fits = cached and all(map(self.fits_unscaled, cached))
        return self.narrow if fits and not self.target.has_full_range else WIDE

    def _copy(self, node: Node) -> Step | None:
        """Let a cast between floats give way to those that the new dtypes need."""
        x = copied_operand(node)
        if x is None or not x.is_float or x.dtype == "float64":
            return None
        is_fence = node.op == "barrier" and x.dtype == "float32"
        is_small_constant = x.constant is not None and x not in self.roots
        if is_fence or is_small_constant or node.output.dtype not in self.sources:
            return None
        held = self.weight(x) if x in self.roots else self.held.get(x, Held(x.dtype))
        if self.scaled:
            self.scaled.copy(x, node.output)
        return Step({len(node.inputs) - 1: held}, held)

    def _step(self, node: Node, operands: Operands, results: list[Value]) -> Step:
        if not results and node.op == "cast" and node.output.is_float:
            held = self.current(node.inputs[0]) or WIDE
            return Step({0: held if held == Held(held.dtype) else WIDE}, WIDE)
        if not results and all(scaling_of(node, at) is Scaling.ANY for at in operands):
            taken = {at: self.current(value) or WIDE for at, value in operands.items()}
            if node.op == "shape_of" or not any(x.factors or x.scale for x in taken.values()):
                return Step(taken, WIDE)
        wide = dict.fromkeys(operands, WIDE)
        fixed = node.attrs.get("wide_operands", ())
        operands = {at: value for at, value in operands.items() if at not in fixed}
        if node.attrs.get("is_wide_only"):
            step = None
        elif node.kind == "product":
            step = self._product(node, operands)
        else:
            step = self._move(node, operands) or self._narrowed(node, operands, results)
            step = self.scaled.other_op(node, operands, step) if self.scaled else step
        return step._replace(operands={**wide, **step.operands}) if step else Step(wide, WIDE)

    def _move(self, node: Node, operands: Operands) -> Step | None:
        """Narrow a move of one narrow tensor, which loses nothing whatever its result needs."""
        if node.kind != "move" or list(operands) != [0] or self.is_strict:
            return None
        if (x := operands[0]) in self.roots and (x.is_large or x.load):
            held = self.weight(x, self.preferred.get(node.output, 0))
        else:
            held = self.current(x) or WIDE
        exponent = held.exponent if scaling_of(node, 0) is Scaling.SHARED else 0
        is_plain = not held.factors and held == Held(self.target.name, exponent)
        return Step({0: held}, held, is_narrow=True) if is_plain else None

    def _narrowed(self, node: Node, operands: Operands, results: list[Value]) -> Step | None:
        """Make a step on narrow tensors, under fixed powers of two."""
        values = [*operands.values(), *results]
        current = {value: self.current(value) for value in operands.values()}
        is_move = node.kind == "move"
        if not (self.narrows_all or (is_move and any(map(self.is_narrow, current.values())))):
            return None
        if is_move and self._would_be_widened_again(node, list(current.values())):
            return None
        wide = self.exact if self._is_a_narrow_bias(node) else self.wide
        if any(value in wide or value not in self.windows for value in values):
            return None
        others = (v for v in (*node.data, *node.outputs) if v.dtype not in self.sources)
        if node.op != "cast" and any(value.is_float for value in others):
            return None
        for value, held in current.items():
            if held and (held.factors or (value in self.roots and not self.is_narrow(held))):
                return None
        if node in self.fused:
            return self.narrow_step(node, dict.fromkeys(operands, self.narrow))
        window = intersection(self.windows[value] for value in results)
        wishes = (self.preferred[v] for v in (*results, *values) if v in self.preferred)
        taken = {at: self.operand(value) for at, value in operands.items()}
        return self.fit(node, taken, window, next(wishes, 0))

    def _would_be_widened_again(self, move: Node, operands: list[Held | None]) -> bool:
        """Whether it would round float32 tensors for users that all compute in float32."""
        users = [user for value in move.outputs for user in self.consumers[value]]
        are_wide = (u.kind != "product" and any(v in self.wide for v in u.outputs) for u in users)
        is_wide = all(held and held.dtype == "float32" for held in operands)
        return is_wide and bool(users) and all(are_wide) and not self.is_strict

    def _is_a_narrow_bias(self, node: Node) -> bool:
        # A product that rounds its result may as well round it after its bias.
        sums = [v for v in node.inputs if v.producer and v.producer.kind == "product"]
        is_bias = node.has(Trait.SUM) and any(map(self.is_stored, node.inputs))
        return is_bias and len(sums) == 1 and self.is_narrow(self.held.get(sums[0]))

    def _product(self, node: Node, operands: Operands) -> Step | None:
        """Make the step of a product, whose operands may be rounded copies of float32 tensors."""
        result, is_wide = node.output, self.support.wide_products
        is_mixed = not {0, 1} <= operands.keys() or not (is_wide or result.dtype in self.sources)
        if is_mixed or node in self.exact_products:
            return None
        values = [*operands.values(), result]
        has_weight = any(self.facts[v].is_constant for v in operands.values() if v in self.facts)
        may_cast = is_wide or has_weight or self.target.has_full_range
        if not may_cast and any(value in self.wide for value in values):
            return None  # a cast would part an attention
        weights = {at: self.current(v) for at, v in operands.items() if v in self.roots}
        if not self.support.narrow_activations:
            return self._on_wide_activations(operands)
        factored = {at: held for at, held in weights.items() if held and held.factors}
        if any(held and not self.is_narrow(held) for held in weights.values()):
            return None
        if not all(at == 1 and is_wide and _are_outer(node, x) for at, x in factored.items()):
            return None
        rest = {at: value for at, value in operands.items() if at and at not in factored}
        if not all(value in self.windows for value in rest.values()):
            return None
        others = dict.fromkeys(factored, Operand(ONLY_ZERO, 0))
        others |= {at: self.operand(value) for at, value in rest.items()}
        step = None
        if operands[0] in self.windows and (is_wide or result in self.windows):
            users = (user.output for user in self.consumers[result] if user.outputs)
            is_free = is_wide and not any(value in self.preferred for value in users)
            preferred = 0 if is_free else self.preferred.get(result, 0)
            window = ANY if is_wide else self.windows[result]
            taken = {0: self.operand(operands[0]), **others}
            if not is_wide and not self.consumers[result]:
                # An output is wanted at its true size, and logits are far larger than their source.
                step = self.fit(node, taken, window.up_to(max(window.low, 0)), preferred)
            step = step or self.fit(node, taken, window, preferred)
        if step is None and self.scaled:
            step = self.scaled.product(node, others)
        return step._replace(operands={**step.operands, **factored}) if step else None

    def _on_wide_activations(self, operands: Operands) -> Step:
        """Widen the weights as they are read, and leave their power of two in the result."""
        taken = dict.fromkeys(operands, WIDE)
        for at, value in operands.items():
            if value in self.roots and not (held := self.weight(value)).factors:
                taken[at] = Held("float32", held.exponent)
        return Step(taken, Held("float32", sum(held.exponent for held in taken.values())))


def _are_outer(product: Node, weight: Held) -> bool:
    """Whether the factors of a product's weight can be applied to its result."""
    assert weight.factors
    kept, shape = product_axes.result_axes(product, 1), product.inputs[1].shape
    axes = weight.factors.axes
    return all(axis in kept and shape[axis] == product.output.shape[kept[axis]] for axis in axes)
