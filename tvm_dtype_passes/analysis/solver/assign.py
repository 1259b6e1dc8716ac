"""Goes through the nodes in order, and says how each one takes its operands and gives its results.

A tensor is held as its node computes it, and each user converts it as it needs. So no casts come in
pairs. A node is narrow if all of its tensors may be, under powers of two that go together.
"""

import math
from collections.abc import Iterable, Mapping

from ... import dtypes
from ...errors import Error, listing, option_text
from ...gc_pause import gc_paused
from ...graph import dims, product_axes
from ...graph.casts import copied_operand
from ...graph.program import Node, Value
from ...graph.signatures import Scaling, Trait
from ..factors import find_factors
from . import exponents
from .decisions import decisions_of
from .exponents import COMFORT, Operand, is_a_limit, scaling_of
from .problem import LEAST_EPSILON, WIDE, Held, Mode, Problem, RuntimeScale, Solution, Step
from .runtime_scales import Relative, RuntimeScales
from .slots import Slots, slot_groups
from .verdicts import Verdicts, is_large
from .windows import ANY, Window

_USUAL_BITS = 12  # of the number of terms in a mean whose length is symbolic


@gc_paused()
def solve(problem: Problem) -> Solution:
    return _Solver(problem).solution


class _Solver:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.support, self.solution = problem, problem.support, Solution()
        self.target, self.sources = problem.narrowing.target, problem.narrowing.sources
        nodes, self.consumers = list(problem.program.walk()), problem.program.consumers()
        self.verdicts = verdicts = Verdicts(problem, nodes)
        self.windows, self.wide, self.roots = verdicts.windows, verdicts.wide, verdicts.roots
        self.held, self.is_strict = self.solution.held, verdicts.is_strict
        self.widened = {*self.support.widened(problem.program, self.target.name)}
        self.widened |= verdicts.fused if self.support.wide_products else set()
        narrow = {value: window for value, window in self.windows.items() if value not in self.wide}
        self.preferred = exponents.preferences(nodes, narrow, self._is_stored)
        has_scales = problem.mode is Mode.PROVED and self.support.narrow_activations
        self.scales = (
            RuntimeScales(problem, self.consumers)
            if has_scales and not self.target.has_full_range
            else None
        )
        self.inputs = set(problem.program.inputs())
        self.under_scales: dict[Value, Held] = {}  # the narrow forms that are proved to fit

        for group in slot_groups(problem):
            self._settle_slots(group)
        views = [node for node in nodes if node.outputs and node.output in self.roots]
        for node in (node for node in nodes if not (node.outputs and node.output in self.roots)):
            self._take(node)
        for value in (value for value in self.roots if not value.producer):
            self.held[value] = self._weight(value)
        for node in views:
            self._take_a_view(node)
        self.solution.exact_products = verdicts.exact_products
        self.solution.decisions = decisions_of(problem, verdicts, self.solution)

    def _is_stored(self, value: Value) -> bool:
        return value in self.roots or value.constant is not None

    def _settle_slots(self, group: Slots) -> None:
        fixed = {slot: self.problem.fixed[slot] for slot in group if slot in self.problem.fixed}
        entries = self.problem.program.entries
        is_outer = any(
            slot[0] in entries if isinstance(slot, tuple) else slot in self.inputs for slot in group
        )
        is_branch = any(
            isinstance(p, tuple) and not isinstance(p[0], str) and getattr(p[0], "op", "") != "call"
            for p in group
        )
        values, held = list(group.values()), Held(self.target.name)
        if not set(fixed.values()) <= {self.target.name} or not all(
            value in self.windows for value in values
        ):
            held = WIDE
        elif self.is_strict and is_outer:
            self._require_fit(
                values,
                "it is an input or an output",
                f"{option_text('keep_io', True)} leaves those wide",
            )
        elif self.is_strict:
            lows = (self.windows[value].low for value in values)
            held = held._replace(exponent=max(self.preferred.get(values[0], 0), *lows))
        elif (
            (is_branch and not self.support.narrow_branches)
            or self.target.has_full_range
            or any(value in self.wide or self.windows[value].nearest(0) for value in values)
        ):
            held = WIDE
        for slot, value in group.items():
            is_narrow_already = slot is value and is_outer and value.dtype == self.target.name
            own = Held(fixed.get(slot, value.dtype)) if slot in fixed or is_narrow_already else held
            (self.held if slot is value else self.solution.slots)[slot] = own  # type: ignore[index]
            if (
                own.dtype != self.target.name
                and slot is value
                and is_outer
                and value not in self.wide
            ):
                self.verdicts.boundary.add(value)

    def _weight(self, value: Value, exponent: float = 0, is_needed: bool = True) -> Held:
        """How a weight is stored. Its first use settles that, and may ask for an exponent."""
        root = self.roots[value]
        if root not in self.held:
            self.held[root] = self.problem.stored.get(root) or self._stored(
                root, exponent, is_needed
            )
        held, order = self.held[root], tuple(range(value.rank))
        while held.factors and (node := value.producer):
            if node.op not in ("transpose", "identity", "cast"):
                return WIDE
            order = (
                tuple(node.attrs["axes"][axis] for axis in order)
                if node.op == "transpose"
                else order
            )
            value = node.inputs[0]
        return held._replace(factors=held.factors.transposed(order)) if held.factors else held

    def _stored(self, weight: Value, exponent: float, is_needed: bool) -> Held:
        window = self.windows.get(weight)
        if self._may_store(weight) and (is_needed or weight.load or is_large(weight)):
            assert window
            return Held(self.target.name, window.nearest(exponent))
        is_uneven = weight in self.wide and self.wide[weight].verdict == "proved" and window is None
        if not is_uneven or self.target.has_full_range or self._is_huge_parameter(weight):
            return WIDE
        factors = find_factors(weight.array())
        return Held(self.target.name, factors=factors) if factors else WIDE

    def _may_store(self, weight: Value) -> bool:
        return (
            weight in self.windows
            and weight not in self.wide
            and not self._is_huge_parameter(weight)
        )

    def _is_huge_parameter(self, weight: Value) -> bool:
        """It stays float32, where its values are still the model's own."""
        return (
            bool(weight.load)
            and not self.is_strict
            and self.problem.facts[weight].bound.peak > self.target.largest
        )

    def _take_a_view(self, node: Node) -> None:
        held = self._weight(node.output)
        self.held.update(dict.fromkeys(node.outputs, held))
        self.solution.steps[node] = Step(
            {0: self.held[node.inputs[0]] if held.factors else held}, held
        )

    def _take(self, node: Node) -> None:
        operands = {
            at: value for at, value in enumerate(node.inputs) if value.dtype in self.sources
        }
        results = [value for value in node.outputs if value.dtype in self.sources]
        if not (operands or results):
            return
        if node.is_foreign:
            step = Step({at: Held(value.dtype) for at, value in operands.items()}, WIDE)
            self.held.update((value, Held(value.dtype)) for value in results)
        elif node.kind == "control" or node.regions or node.attrs.get("is_container"):
            slots = self.solution.slots
            step = Step({at: slots.get((node, at), WIDE) for at in operands}, WIDE)
            if node.op == "call":  # an input of an entry may have a dtype of its own
                callee = self.problem.program.functions[node.attrs["function"]]
                step = Step({at: self.held[callee.inputs[at]] for at in operands}, WIDE)
        else:
            step = self._copy(node) or self._step(node, operands, results)
        for at, value in operands.items():
            if value in self.roots:
                is_needed = step.is_narrow or node.kind in ("product", "move")
                is_needed |= step.operands[at].dtype == self.target.name
                self._weight(value, step.operands[at].exponent, is_needed)
        for value in results:
            self.held.setdefault(value, step.result)
        self.solution.steps[node] = step

    def _copy(self, node: Node) -> Step | None:
        """A cast between floats gives way to those that the new dtypes need."""
        x = copied_operand(node) if node.outputs else None
        if (
            x is None
            or (node.op == "barrier" and x.dtype == "float32")
            or not dtypes.is_float(x.dtype)
        ):
            return None
        if (
            node.output.dtype not in self.sources
            or x.dtype == "float64"
            or (x.constant is not None and x not in self.roots)
        ):
            return None
        held = self._weight(x) if x in self.roots else self.held.get(x, Held(x.dtype))
        if self.scales and x in self.scales.bounds:
            self.scales.bounds[node.output] = self.scales.bounds[x]
            self.under_scales |= (
                {node.output: self.under_scales[x]} if x in self.under_scales else {}
            )
        return Step({len(node.inputs) - 1: held}, held)

    def _step(self, node: Node, operands: Mapping[int, Value], results: list[Value]) -> Step:
        wide = Step(dict.fromkeys(operands, WIDE), WIDE)
        if node.has(Trait.CACHE):
            held = self._of_cache_objects()
            return Step(dict.fromkeys(operands, held), held, held != WIDE)
        if (
            node.op == "cast" and not results and scaling_of(node, 0) is Scaling.SHARED
        ):  # to a wide float
            held = self._current(node.inputs[0]) or WIDE
            return Step({0: held if held == Held(held.dtype) else WIDE}, WIDE)
        if not results and all(scaling_of(node, at) is Scaling.ANY for at in operands):
            taken = {at: self._current(value) or WIDE for at, value in operands.items()}
            if (
                not any(held.factors or held.scale for held in taken.values())
                or node.op == "shape_of"
            ):
                return Step(taken, WIDE)
        fixed = dict.fromkeys(
            (at for at in node.attrs.get("wide_operands", ()) if at in operands), WIDE
        )
        operands = {at: value for at, value in operands.items() if at not in fixed}
        if node.attrs.get("is_wide_only"):
            step = None
        elif node.kind == "product":
            step = self._product(node, operands)
        else:
            relative = self.scales.after(node) if self.scales else None
            step = self._moved(node, operands) or self._narrow(node, operands, results)
            if self.scales and relative:
                step = (
                    step
                    if step and not step.result.scale
                    else self._under_a_scale(node, operands, relative)
                )
                self.scales.bounds[node.output] = relative
        return step._replace(operands={**step.operands, **fixed}) if step else wide

    def _of_cache_objects(self) -> Held:
        cached = [
            v
            for pair in self.problem.aliases
            for v in pair
            if any(n.has(Trait.CACHE) for n in (*self.consumers[v], *filter(None, [v.producer])))
        ]
        fits = all(
            v in self.windows and v not in self.wide and self.windows[v].admits(0) for v in cached
        )
        return (
            Held(self.target.name) if cached and fits and not self.target.has_full_range else WIDE
        )

    def _current(self, value: Value) -> Held | None:
        """How a tensor is held, unless it is a constant that may still take any form."""
        if value in self.roots:
            is_open = (
                self.roots[value] not in self.held and self.roots[value] not in self.problem.stored
            )
            return None if is_open and self._may_store(self.roots[value]) else self._weight(value)
        return None if value.constant is not None else self.held[value]

    def _moved(self, node: Node, operands: Mapping[int, Value]) -> Step | None:
        """A move of one narrow tensor loses nothing, whatever its result needs."""
        if node.kind != "move" or list(operands) != [0] or self.is_strict:
            return None
        x = operands[0]
        if x in self.roots and (is_large(x) or x.load):
            held = self._weight(x, self.preferred.get(node.output, 0))
        else:
            held = self._current(x) or WIDE
        is_plain = held.dtype == self.target.name and not (held.scale or held.factors)
        return (
            Step({0: held}, held, True)
            if is_plain and (not held.exponent or scaling_of(node, 0) is Scaling.SHARED)
            else None
        )

    def _narrow(
        self, node: Node, operands: Mapping[int, Value], results: list[Value]
    ) -> Step | None:
        """The node on narrow tensors, under fixed powers of two."""
        values, current = (
            [*operands.values(), *results],
            list(map(self._current, operands.values())),
        )
        if not self.support.narrow_activations or self.target.has_full_range:
            is_narrow = any(held and held.dtype == self.target.name for held in current)
            if not (node.kind == "move" and is_narrow):
                return None
        if node.kind == "move" and self._would_be_widened_again(node, current):
            return None
        wide = self.verdicts.exact if self._is_a_narrow_bias(node) else self.wide
        if any(value in wide or value not in self.windows for value in values):
            return None
        if (
            any(
                value.dtype in dtypes.FLOATS and value.dtype not in self.sources
                for value in (*node.data, *node.outputs)
            )
            and node.op != "cast"
        ):
            return None
        if any(
            (value in self.roots and held and held.dtype != self.target.name)
            or (held and held.factors)
            for value, held in zip(operands.values(), current)
        ):
            return None
        if node in self.verdicts.fused:
            return self._as_computed(node, dict.fromkeys(operands, Held(self.target.name)), 0)
        window = _intersection([self.windows[value] for value in results])
        preferred = next(
            (self.preferred[v] for v in (*results, *operands.values()) if v in self.preferred), 0
        )
        return self._scaled(
            node, {at: self._operand(v) for at, v in operands.items()}, window, preferred
        )

    def _would_be_widened_again(self, move: Node, operands: list[Held | None]) -> bool:
        """Whether it would round float32 tensors for users that all compute in float32."""
        users = [user for value in move.outputs for user in self.consumers[value]]
        are_wide = (u.kind != "product" and any(v in self.wide for v in u.outputs) for u in users)
        is_wide = all(held and held.dtype == "float32" for held in operands)
        return is_wide and bool(users) and all(are_wide) and not self.is_strict

    def _is_a_narrow_bias(self, node: Node) -> bool:
        """A product that rounds its result may as well round it after its bias."""
        products = [v for v in node.inputs if v.producer and v.producer.kind == "product"]
        is_bias = (
            node.has(Trait.SUM) and len(products) == 1 and any(map(self._is_stored, node.inputs))
        )
        return is_bias and self.held.get(products[0], WIDE).dtype == self.target.name

    def _operand(self, value: Value) -> Operand:
        held = self._current(value)
        window = (
            self.windows[self.roots.get(value, value)]
            if held is None
            else self.windows.get(value, ANY)
        )
        return Operand(window, None if held is None or held.scale else held.exponent)

    def _scaled(
        self,
        node: Node,
        operands: Mapping[int, Operand],
        result: Window,
        preferred: float,
        scales: Mapping[int, RuntimeScale] = {},
    ) -> Step | None:
        """None if no powers of two suit all of the node's tensors."""
        if self.support.narrow_sums and node.has(Trait.ADDS_UP) and 0 in operands:
            if (window := self._window_of_terms(node, operands[0].window)) is None:
                return None
            operands = {**operands, 0: operands[0]._replace(window=window)}
        wanted, exponent = exponents.choose(node, operands, result, preferred)
        checked = {
            at: x.window for at, x in operands.items() if not is_a_limit(node, node.inputs[at])
        }
        if self.is_strict:
            unscaled = (
                node.inputs[at]
                for at, window in checked.items()
                if scaling_of(node, at) is Scaling.NONE
            )
            self._require_fit(unscaled, f"{node.described} needs it at its true size")
            if exponent < result.least:
                raise self._refusal(
                    node.outputs, f"no scale of the operands of {node.described} makes it fit"
                )
        elif not (
            result.admits(exponent)
            and all(window.admits(wanted[at]) for at, window in checked.items())
        ):
            return None
        taken = {at: Held(self.target.name, wanted[at], scales.get(at)) for at in operands}
        return self._as_computed(node, taken, exponent, next(iter(scales.values()), None))

    def _window_of_terms(self, node: Node, window: Window) -> Window | None:
        """Narrows an operand's window for a runtime that adds it up in 16 bits."""
        if node.has(Trait.NORM):  # its epsilon has a floor, which must stay negligible
            free = math.log2(max(node.attrs["epsilon"] / LEAST_EPSILON, 1)) // 2
            return window._replace(high=min(window.high, max(window.high - COMFORT, free)))
        if node.signature.gain != 1:
            return window
        if (bits := _bits_of_a_sum(node)) is None and not self.is_strict:
            return None
        least = window.least + (_USUAL_BITS if bits is None else bits)
        return window._replace(least=least, low=max(least, window.low))

    def _as_computed(
        self,
        node: Node,
        operands: Mapping[int, Held],
        exponent: float,
        scale: RuntimeScale | None = None,
    ) -> Step:
        if node in self.widened:
            operands = {at: held._replace(dtype="float32") for at, held in operands.items()}
        is_wide = node in self.widened or (node.kind == "product" and self.support.wide_products)
        return Step(
            operands, Held("float32" if is_wide else self.target.name, exponent, scale), True
        )

    def _product(self, node: Node, operands: Mapping[int, Value]) -> Step | None:
        """Its operands may be rounded copies of float32 tensors."""
        result, has_weight = (
            node.output,
            any(
                self.problem.facts[v].is_constant
                for v in operands.values()
                if v in self.problem.facts
            ),
        )
        values = [*operands.values(), result]
        is_mixed = not {0, 1} <= operands.keys() or (
            result.dtype not in self.sources and not self.support.wide_products
        )
        if is_mixed or node in self.verdicts.exact_products:
            return None
        if not (self.support.wide_products or has_weight or self.target.has_full_range) and any(
            v in self.wide for v in values
        ):
            return None  # a cast would part an attention
        weights = {
            at: self._current(value) for at, value in operands.items() if value in self.roots
        }
        if not self.support.narrow_activations:
            return self._on_wide_activations(node, operands)
        factored = {at: held for at, held in weights.items() if held and held.factors}
        for at, held in weights.items():
            is_foldable = (
                at == 1
                and self.support.wide_products
                and held
                and held.factors
                and _are_outer(node, held.factors.axes)
            )
            if held and (held.dtype != self.target.name or (held.factors and not is_foldable)):
                return None
        if not all(value in self.windows or at in factored for at, value in operands.items() if at):
            return None
        others = {
            at: Operand(ANY._replace(least=0, low=0, high=0), 0)
            if at in factored
            else self._operand(v)
            for at, v in operands.items()
            if at
        }
        is_wide = self.support.wide_products
        step = None
        if operands[0] in self.windows and (is_wide or result in self.windows):
            window, preferred = self.windows.get(result, ANY), self.preferred.get(result, 0)
            if is_wide and not any(
                user.outputs and user.output in self.preferred for user in self.consumers[result]
            ):
                preferred = 0
            first = {0: self._operand(operands[0]), **others}
            step = self._scaled(node, first, ANY if is_wide else window, preferred)
        if step is None and self.scales:
            step = self._product_under_a_scale(node, others)
        if step and factored:
            step = step._replace(operands={**step.operands, **factored})
        return step

    def _on_wide_activations(self, node: Node, operands: Mapping[int, Value]) -> Step:
        """Widens the weights as they are read, and leaves their power of two in the result."""
        taken = dict.fromkeys(operands, WIDE)
        for at, value in operands.items():
            if value in self.roots and not (held := self._weight(value)).factors:
                taken[at] = Held("float32", held.exponent)
        return Step(taken, Held("float32", sum(held.exponent for held in taken.values())))

    def _product_under_a_scale(self, node: Node, others: Mapping[int, Operand]) -> Step | None:
        assert self.scales
        scales, x, result = self.scales, node.inputs[0], node.output
        for relative in scales.candidates(node, self.under_scales.get(x)):
            scale, is_measured = relative.scale, relative.scale.source is x
            if is_measured and scales.bounds.get(x) is not relative and scales.spares(node):
                return None
            is_single = all(size == 1 for size in x.shape[: scale.kept])
            has_bias = (
                2 in others and scale.least > 0 and (is_single or result in scales.worthwhile)
            )
            after = scales.after_product(node, relative, has_bias)
            operands = {0: self._relative_operand(x, relative), 1: others[1]}
            if has_bias:
                operands[2] = self._relative_operand(
                    node.inputs[2], scales.relative(node.inputs[2], scale), result
                )
            window = scales.window(result, after)
            is_kept = not window.is_empty and (
                result in scales.worthwhile or not self.support.wide_products
            )
            preferred = window.nearest(0) if is_kept else operands[0].start
            under = dict.fromkeys(operands.keys() - {1}, scale)
            if step := self._scaled(
                node, operands, ANY if self.support.wide_products else window, preferred, under
            ):
                scales.bounds[x] = relative
                if is_measured:
                    self.under_scales[x] = Held(self.target.name, 0, scale)
                if 2 in others and not has_bias:  # it is added afterwards, in float32
                    self.held[result] = WIDE
                    return step._replace(operands={**step.operands, 2: WIDE})
                scales.bounds[result] = after
                if window.admits(step.result.exponent):
                    self.under_scales[result] = step.result._replace(dtype=self.target.name)
                return step
        return None

    def _relative_operand(
        self, value: Value, relative: Relative, result: Value | None = None
    ) -> Operand:
        """result: of a sum, whose tolerance is all that a term with a bound of its own needs."""
        assert self.scales
        window = self.scales.window(value if result is None else result, relative)
        held = self.under_scales.get(value)
        if relative.scale.source is value:
            return Operand(window, 0)
        return Operand(window, held.exponent if held and held.scale is relative.scale else None)

    def _under_a_scale(
        self, node: Node, operands: Mapping[int, Value], after: Relative
    ) -> Step | None:
        """Narrows a node under a run-time scale, if a product will want its result so."""
        assert self.scales
        scales, scale, result = self.scales, after.scale, node.output
        held = [self.under_scales.get(value) for value in operands.values()]
        is_begun = any(x and x.scale is scale for x in held) or len(operands) == 1
        needs = (self.problem.facts[value].need for value in (*operands.values(), result))
        if (
            result not in scales.worthwhile
            or not is_begun
            or any(needs)
            or result in self.problem.kept
        ):
            return None
        found, under = {}, {}
        for at, value in operands.items():
            is_measured = value in scales.bounds and scales.bounds[value].scale is scale
            if scaling_of(node, at) not in (Scaling.SHARED, Scaling.FACTOR) and is_measured:
                return None
            if is_measured or (node.has(Trait.SUM) and value not in self.verdicts.exact):
                found[at] = self._relative_operand(
                    value, scales.relative(value, scale), result if node.has(Trait.SUM) else None
                )
                under[at] = scale
            elif (
                value in self.windows
                and value not in self.wide
                and (
                    scaling_of(node, at) is not Scaling.SHARED
                    or not self.problem.facts[value].bound.peak
                )
            ):
                found[at] = self._operand(value)
            else:
                return None
        step = self._scaled(node, found, scales.window(result, after), 0, under)
        if step:
            self.under_scales[result] = step.result._replace(dtype=self.target.name)
        return step

    def _require_fit(self, values: Iterable[Value], obstacle: str, remedy: str = "") -> None:
        if too_large := [value for value in values if self.windows[value].least > 0]:
            raise self._refusal(too_large, obstacle, remedy)

    def _refusal(self, values: list[Value], obstacle: str, remedy: str = "") -> Error:
        names = listing(dict.fromkeys(value.name for value in values))
        size = max(self.windows[value].least for value in values if value in self.windows)
        return Error(
            f"{names} may be {2.0**size:g} times too large for "
            f"{self.target.name}, and {obstacle}. {remedy or 'Make it smaller in the model'}, and "
            f"{option_text('precision', 'mixed')} keeps such tensors in float32.",
            "precision",
        )


def _bits_of_a_sum(mean: Node) -> int | None:
    """By how many bits the sum of its terms may exceed the largest, if their number is known."""
    count = dims.normal(dims.size(mean.inputs[0].shape) // (dims.size(mean.output.shape) or 1))
    count = dims.size(mean.attrs["window"]) if "window" in mean.attrs else count
    return max(count - 1, 0).bit_length() if isinstance(count, int) else None


def _intersection(windows: list[Window]) -> Window:
    least, low, high, proved = zip(ANY, *windows)
    return Window(max(least), max(low), min(high), max(proved))


def _are_outer(product: Node, axes: set[int]) -> bool:
    """Whether factors along these axes of a product's weight can be applied to its result."""
    kept = product_axes.result_axes(product, 1)
    return all(
        axis in kept and product.inputs[1].shape[axis] == product.output.shape[kept[axis]]
        for axis in axes
    )
