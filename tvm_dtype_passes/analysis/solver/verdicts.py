"""Judges each tensor by itself: which powers of two suit it, or why it must be float32."""

import math
from typing import NamedTuple

from ...errors import Error, listing, option_text
from ...graph import dims
from ...graph.casts import copied_operand
from ...graph.program import Node, Value, reachable
from ...graph.signatures import Scaling, Trait
from ..sensitivity import LARGE
from .exponents import COMFORT, scaling_of
from .problem import Mode, Problem
from .windows import ONLY_ZERO, Window, keeping, window_of

_TOP_BITS = 14  # of float16's range, in which a scaled weight's largest element lies
_LARGEST_ANGLE = 32  # float16 rounds a larger one by over 0.01


class Finding(NamedTuple):
    verdict: str
    reason: str


class Verdicts:
    """windows: of the tensors that the target can hold under some power of two.

    wide: the tensors that are float32, each with the cause. A product may round a copy of one.
    exact: those of them that nothing may round.
    assumed: the tensors that are narrow though neither a proof nor a sample speaks for them.
    boundary: the inputs that could be narrow, and are not.
    roots: for each weight and each view of one, the weight. It is stored once.
    exact_products: those that may round no operand.
    fused: the steps of the written-out activations that are narrow from end to end.
    """

    def __init__(self, problem: Problem, nodes: list[Node]) -> None:
        self.problem, self.facts, self.target = problem, problem.facts, problem.narrowing.target
        self.is_strict = problem.mode is Mode.NARROW_ONLY
        self.floats = [v for v in problem.program.values() if v.dtype in problem.narrowing.sources]
        self.windows: dict[Value, Window] = {}
        self.wide: dict[Value, Finding] = {}
        self.exact: set[Value] = set()
        self.assumed: set[Value] = set()
        self.boundary: set[Value] = set()
        for value in self.floats:
            self._judge(value)
        self.roots = self._weights(nodes)
        self.exact_products = self._exact_products(nodes)
        self.fused = self._activations(nodes)
        self._give_up_headroom(nodes)
        if self.is_strict:
            self._require_windows(nodes)
        elif not problem.support.wide_products:
            self._keep_attentions_whole(nodes)

    def _judge(self, value: Value) -> None:
        facts, kept = self.facts.get(value), self.problem.kept.get(value)
        if facts is None or kept:
            self.wide[value] = (
                Finding("kept", kept) if kept else Finding("unproven", "nothing is known of it")
            )
            self.exact.add(value)
            return
        window = window_of(facts, self.problem.mode, self.target)
        is_measured = facts.observed is not None and self.problem.mode is not Mode.PROVED
        if facts.need and not self.is_strict:
            self.wide[value] = Finding("guarded", facts.need.reason)
            self.exact.update([value] if facts.need.is_exact else [])
        if not window.is_empty or (self.is_strict and (is_measured or facts.is_constant)):
            self.windows[value] = window
        elif self.problem.mode is Mode.SAMPLED and not (
            is_measured or facts.is_constant or facts.need
        ):
            self.windows[value] = ONLY_ZERO
            self.assumed.add(value)
        elif facts.is_constant:
            self.wide.setdefault(
                value, Finding("proved", "no one scale keeps its large and its small numbers")
            )
        elif is_measured:
            self.wide.setdefault(
                value, Finding("observed", "no one scale keeps its large and its small numbers")
            )
        else:
            self.wide.setdefault(value, Finding("unproven", _doubt(window)))

    def _weights(self, nodes: list[Node]) -> dict[Value, Value]:
        def is_weight(value: Value) -> bool:
            is_matrix = sum(size != 1 for size in value.shape) > 1
            return bool(value.load) or (
                value.constant is not None and (is_matrix or is_large(value))
            )

        first = {value.name: value for value in reversed(self.problem.program.inputs())}
        roots = {v: first.get(v.name, v) if v.load else v for v in self.floats if is_weight(v)}
        for node in nodes:
            is_view = node.has(Trait.VIEW) or (node.outputs and copied_operand(node) is not None)
            if (
                is_view
                and node.inputs[0] in roots
                and all(v in self.windows or v in self.wide for v in node.outputs)
            ):
                roots |= dict.fromkeys(node.outputs, roots[node.inputs[0]])
        for value in roots.keys() & self.windows.keys():  # one that is scaled up keeps all its bits
            window = self.windows[value]
            if window.high < 0 and not self.problem.narrowing.rounds(value.dtype):
                self.windows[value] = window._replace(high=min(window.high, window.low + _TOP_BITS))
        for value, root in roots.items():  # entries share a parameter
            if value.load and value is not root:
                self._share(value, root)
        return roots

    def _exact_products(self, nodes: list[Node]) -> set[Node]:
        """A weight that only they take is not rounded, since a runtime would widen it anyway."""
        products = (node for node in nodes if node.kind == "product")
        found = {n for n in products if not self.exact.isdisjoint((*n.inputs, *n.outputs))}
        others = (
            node
            for node in nodes
            if node not in found and self.roots.keys().isdisjoint(node.outputs)
        )
        shared = {self.roots.get(value) for node in others for value in node.inputs}
        for node in found:
            weights = {self.roots[v] for v in node.inputs if v in self.roots} - shared
            for weight in (v for v in weights if self.problem.narrowing.rounds(v.dtype)):
                self.wide.setdefault(
                    weight,
                    Finding("guarded", f"a weight of the float32 {node.op} {node.output.name!r}"),
                )
        return found

    def _share(self, value: Value, root: Value) -> None:
        if value in self.wide:
            self.wide.setdefault(root, self.wide[value])
        elif root in self.windows:
            high = min(self.windows[root].high, self.windows[value].high)
            self.windows[root] = self.windows[root]._replace(high=high)

    def _activations(self, nodes: list[Node]) -> set[Node]:
        """Such a pattern is right even where a step overflows, as the cube in a GELU may."""
        groups: dict[Node, list[Node]] = {}
        for node in nodes:
            found = (
                self.facts[v].pattern
                for v in (*node.inputs, *node.outputs)
                if v in self.facts and v.constant is None
            )
            if (pattern := next(filter(None, found), None)) and not pattern.norm:
                groups.setdefault(pattern.node, []).append(node)
        fused: set[Node] = set()
        if self.is_strict and not self.problem.support.fuses:
            return fused
        for whole, group in groups.items():
            pattern_input = whole.inputs[0]
            values = {
                v for node in group for v in (*node.inputs, *node.outputs) if v.constant is None
            }
            inner = {value for value in values if value in self.facts and self.facts[value].pattern}
            cause = next(
                (
                    v
                    for v in values - inner
                    if v in self.wide or not (v in self.windows and self.windows[v].admits(0))
                ),
                None,
            )
            for value in inner if cause is None or not self.is_strict else ():
                self.wide.pop(value, None)
                self.assumed.discard(value)
                self.windows[value] = ONLY_ZERO
                if cause is not None or value in self.problem.kept:
                    self.wide[value] = Finding(
                        "guarded",
                        f"a step of a float32 activation on {pattern_input.name!r}",
                    )
            if cause is None and inner.isdisjoint(self.wide):
                fused.update(group)
        return fused

    def _give_up_headroom(self, nodes: list[Node]) -> None:
        """A tensor that an op needs at its true size gains nothing by a scale. Nor does a mask."""
        unscaled = [
            value
            for node in nodes
            for at, value in enumerate(node.inputs)
            if node in self.fused
            or (scaling_of(node, at) is Scaling.NONE and node.kind != "control")
        ]
        joins = (n for n in nodes if n.has(Trait.SUM) or n.kind == "move" or n.op == "maximum")
        back = [(new, old) for node in joins for new in node.outputs for old in node.inputs]
        scores = reachable((node.inputs[0] for node in nodes if node.has(Trait.SOFTMAX)), back)
        program = self.problem.program
        boundary = (v for graph in program.entry_graphs() for v in (*graph.inputs, *graph.outputs))
        # One rare token may take a residual stream far beyond its samples.
        boundary = (
            v for v in boundary if self.is_strict or not (v.producer and v.producer.op == "add")
        )
        unscaled += [*scores, *boundary, *(node.output for node in self.fused)]
        for value in self.windows.keys() & unscaled:
            self.windows[value] = self.windows[value].without_headroom()

    def _keep_attentions_whole(self, nodes: list[Node]) -> None:
        """With float32 scores, a cast of the probabilities would part what runtimes fuse."""
        starts = [n.output for n in nodes if n.op == "softmax" and n.inputs[0] in self.wide]
        moves = (
            (old, new) for n in nodes if n.kind == "move" for old in n.inputs for new in n.outputs
        )
        for value in reachable(starts, moves):
            self.wide.setdefault(value, Finding("guarded", "a softmax of float32 scores"))

    def _require_windows(self, nodes: list[Node]) -> None:
        for node in nodes:
            floats = [value for value in node.inputs if value in self.facts]
            if node.kind == "move" and len(floats) == 1 and floats[0] in self.windows:
                for copy in (
                    v for v in node.outputs if v in self.facts
                ):  # in a branch that no sample takes
                    self.wide.pop(copy, None)
                    self.windows.setdefault(copy, self.windows[floats[0]])
            self._require_enough_bits(node)
            self._keep_an_epsilon(node)
        if unknown := [value.name for value in self.wide if value in self.facts]:
            raise Error(
                f"no scale is known to suit {listing(unknown, most=5)}, since no bound is tight "
                f"enough and no sample reaches them; pass {option_text('samples=')} that do, or "
                f"{option_text('input_ranges=')}",
                "samples",
            )

    def _keep_an_epsilon(self, node: Node) -> None:
        is_floor = node.has(Trait.SUM) or node.op in ("maximum", "clip")
        if is_floor and (window := self.windows.get(node.output)) and self.facts[node.output].need:
            for x in (
                v
                for v in node.inputs
                if v.constant is not None and v.constant.size == 1 and v in self.facts
            ):
                if peak := self.facts[x].bound.peak:
                    high = max(
                        keeping(peak * self.target.negligible, self.target) + COMFORT, window.low
                    )
                    self.windows[node.output] = window = window._replace(
                        high=min(high, window.high)
                    )

    def _require_enough_bits(self, node: Node) -> None:
        """A scale fixes a range, and never a lack of precision."""
        if not any(value in self.facts for value in (*node.inputs, *node.outputs)):
            return
        if node.is_foreign and not node.attrs.get("is_onnx"):
            raise Error(f"{node.attrs.get('kernel', node.op)!r} cannot change its dtypes")
        if node.has(Trait.QUANTIZES):
            mixed = option_text("precision", "mixed")
            raise Error(f"{node.described} needs float32; {mixed} leaves it that", "precision")
        makes_integers = node.has(Trait.WHOLE) and node.has(Trait.STEP)
        makes_integers |= node.op == "cast" and "int" in node.output.dtype
        if (node.has(Trait.PERIODIC) or makes_integers) and (
            facts := self.facts.get(x := node.inputs[0])
        ):
            # A sample says nothing of how far positions may go.
            peak = (facts.bound if facts.is_synthetic else facts.observed or facts.bound).peak
            if peak > (2**self.target.bits if makes_integers else _LARGEST_ANGLE):
                otherwise = f"fix its size with {option_text('shapes=')}, or " * facts.is_synthetic
                raise Error(
                    f"{node.described} needs more bits of {x.name!r} than {self.target.name} has, "
                    f"since that may reach {peak:.3g}; {otherwise}use "
                    f"{option_text('precision', 'mixed')}",
                    "precision",
                )


def is_large(value: Value) -> bool:
    return dims.is_static(value.shape) and dims.size(value.shape) > LARGE


def _doubt(window: Window) -> str:
    if window.low == math.inf:
        return "it has no bound"
    if window.high == -math.inf:
        return "it may be tiny"
    return f"its bound is 2^{window.low - window.high:.0f} times too loose to leave it its bits"
