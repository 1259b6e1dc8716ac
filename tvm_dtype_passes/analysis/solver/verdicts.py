"""Judges each tensor by itself: which powers of two suit it, or why it must be float32."""

import math
from typing import NamedTuple

from ...errors import Error, listing, option_text
from ...graph.casts import is_copy
from ...graph.program import Node, Value, back_edges, edges, reachable
from ...graph.signatures import Scaling, Trait
from ..sensitivity import makes_integers
from .exponents import COMFORT, operands_with
from .problem import Mode, Problem
from .windows import ONLY_ZERO, Window, keeping, window_of

_TOP_BITS = 14  # of float16's range, in which a scaled weight's largest element lies
_FEW_KEYS = 128  # twice the usual size of a head
_LARGEST_ANGLE = 32  # float16 rounds a larger one by over 0.01


class Finding(NamedTuple):
    verdict: str
    reason: str


class Verdicts:
    """What each tensor of a problem may be, whatever its neighbours are.

    windows: of the tensors that the target can hold under some power of two.
    wide: the tensors that are float32, each with the cause. A product may round a copy of one.
    exact: those of them that nothing may round.
    assumed: the tensors that are narrow though neither a proof nor a sample speaks for them.
    rounded: the tensors that are stored narrow if they fit, though only float32 ops take them.
    boundary: the inputs that could be narrow, and are not.
    roots: for each weight and each view of one, the weight. It is stored once.
    exact_products: those that may round no operand.
    fused: the steps of the written-out activations that are narrow from end to end.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.facts, self.support = problem, problem.facts, problem.support
        self.sources, self.target = problem.narrowing
        self.nodes, self.consumers = list(problem.program.walk()), problem.program.consumers()
        self.is_strict = problem.mode is Mode.NARROW_ONLY
        self.floats = [value for value in self.consumers if value.dtype in self.sources]
        self.windows: dict[Value, Window] = {}
        self.wide: dict[Value, Finding] = {}
        self.exact: set[Value] = set()
        self.assumed: set[Value] = set()
        self.rounded: set[Value] = set()
        self.boundary: set[Value] = set()
        for value in self.floats:
            self._judge(value)
        if not self.is_strict:
            self._keep_operands_of_norms()
        self.roots = self._weights()
        self.exact_products = self._exact_products()
        self.fused = self._activations() if self.support.fuses or not self.is_strict else set()
        self._give_up_headroom()
        if self.is_strict:
            self._require_windows()
        elif not self.support.wide_products:
            self._keep_attentions_whole()

    def may_be_narrow(self, value: Value) -> bool:
        return value in self.windows and value not in self.wide

    def fits_unscaled(self, value: Value) -> bool:
        return self.may_be_narrow(value) and self.windows[value].admits(0)

    def _judge(self, value: Value) -> None:
        facts, kept = self.facts.get(value), self.problem.kept.get(value)
        if facts is None or kept:
            verdict = "kept" if kept else "unproven"
            self.wide[value] = Finding(verdict, kept or "nothing is known of it")
            self.exact.add(value)
            return
        window = window_of(facts, self.problem.mode, self.target)
        is_measured = facts.observed is not None and self.problem.mode is not Mode.PROVED
        has_numbers = is_measured or facts.is_constant
        if facts.need and not self.is_strict:
            self.wide[value] = Finding("guarded", facts.need.reason)
            self.exact.update([value] if facts.need.is_exact else [])
        if not window.is_empty or (self.is_strict and has_numbers):
            self.windows[value] = window
        elif has_numbers:
            reason = "no one scale keeps its large and its small numbers"
            verdict = "proved" if facts.is_constant else "observed"
            self.wide.setdefault(value, Finding(verdict, reason))
        elif self.problem.mode is Mode.SAMPLED and not facts.need:
            self.windows[value] = ONLY_ZERO
            self.assumed.add(value)
        else:
            self.wide.setdefault(value, Finding("unproven", _doubt(window)))

    def _keep_operands_of_norms(self) -> None:
        """Keep a written-out norm's operand float32, since its cast would part the norm from the
        residual sum that runtimes fuse with it. On TVM, a product's result is rounded instead."""
        reasons: dict[Value, str] = {}
        for node in (node for node in self.nodes if node.outputs and node.output in self.facts):
            if (pattern := self.facts[node.output].pattern) and pattern.norm:
                reasons |= dict.fromkeys(node.inputs, f"the operand of {pattern.described}")
        reshapes = back_edges(node for node in self.nodes if node.has(Trait.RESHAPE))
        for value, operand in reachable(reasons, reshapes).items():
            if value not in self.windows or self.facts[value].is_constant:
                continue
            source = value.traced_back(lambda node: node.has(Trait.RESHAPE))
            if self.support.wide_products and _is_a_biased_product(source):
                self.rounded.add(value)
            else:
                self.wide.setdefault(value, Finding("kept", reasons[operand]))

    def _weights(self) -> dict[Value, Value]:
        def is_weight(value: Value) -> bool:
            is_matrix = sum(size != 1 for size in value.shape) > 1
            return value.is_known and (bool(value.load) or is_matrix or value.is_large)

        first = {value.name: value for value in reversed(self.problem.program.inputs())}
        roots = {v: first.get(v.name, v) if v.load else v for v in self.floats if is_weight(v)}
        for node in (node for node in self.nodes if node.has(Trait.VIEW) or is_copy(node)):
            if node.inputs[0] in roots and all(v.dtype in self.sources for v in node.outputs):
                roots |= dict.fromkeys(node.outputs, roots[node.inputs[0]])
        for value in roots.keys() & self.windows.keys():  # one that is scaled up keeps all its bits
            window = self.windows[value]
            if window.high < 0 and not self.problem.narrowing.rounds(value.dtype):
                self.windows[value] = window.up_to(window.low + _TOP_BITS)
        for value, root in roots.items():  # entries share a parameter
            if value.load and value in self.wide:
                self.wide.setdefault(root, self.wide[value])
            elif value.load and root in self.windows:
                self.windows[root] = self.windows[root].up_to(self.windows[value].high)
        return roots

    def _exact_products(self) -> set[Node]:
        """Find the products that may not round. Their own weights stay wide, as they are used."""
        products = (node for node in self.nodes if node.kind == "product")
        found = {node for node in products if not self.exact.isdisjoint(node.tensors)}
        others = (n for n in self.nodes if n not in found and not self.roots.keys() & n.outputs)
        shared = {self.roots.get(value) for node in others for value in node.inputs}
        for node in found:
            reason = f"a weight of the float32 {node.op} {node.output.name!r}"
            for weight in {self.roots[v] for v in node.inputs if v in self.roots} - shared:
                if self.problem.narrowing.rounds(weight.dtype):
                    self.wide.setdefault(weight, Finding("guarded", reason))
        return found

    def _activations(self) -> set[Node]:
        """Narrow whole activations. They are right even if a step, as GELU's cube, overflows."""
        known = ((v, facts.pattern) for v, facts in self.facts.items() if v.constant is None)
        patterns = {value: pattern for value, pattern in known if pattern}
        groups: dict[Node, list[Node]] = {}
        for node in self.nodes:
            pattern = next((patterns[v] for v in node.tensors if v in patterns), None)
            if pattern and not pattern.norm:
                groups.setdefault(pattern.node, []).append(node)
        fused: set[Node] = set()
        for whole, group in groups.items():
            values = {v for node in group for v in node.tensors if v.constant is None}
            inner = {value for value in values if value in patterns}
            fits = all(map(self.fits_unscaled, values - inner))
            reason = f"a step of a float32 activation on {whole.inputs[0].name!r}"
            for value in inner if fits or not self.is_strict else ():
                self.wide.pop(value, None)
                self.assumed.discard(value)
                self.windows[value] = ONLY_ZERO
                if not fits or value in self.problem.kept:
                    self.wide[value] = Finding("guarded", reason)
            if fits and not any(value in self.wide for value in inner):
                fused.update(group)
        return fused

    def _give_up_headroom(self) -> None:
        """Leave masks, and tensors that an op needs at their true size, unscaled if they fit."""
        unscaled = [value for node in self.fused for value in node.tensors]
        for node in (node for node in self.nodes if node.kind != "control"):
            unscaled += operands_with(node, Scaling.NONE)
        joins = (n for n in self.nodes if n.has(Trait.SUM) or n.kind == "move" or n.op == "maximum")
        scores = (node.inputs[0] for node in self.nodes if node.has(Trait.SOFTMAX))
        unscaled += reachable(scores, back_edges(joins))
        for graph in self.problem.program.entry_graphs():
            # One rare token may take a residual stream far beyond its samples.
            streams = {v for v in graph.outputs if v.made_by("add")}
            unscaled += {*graph.inputs, *graph.outputs} - (set() if self.is_strict else streams)
        for value in self.windows.keys() & unscaled:
            self.windows[value] = self.windows[value].without_headroom()

    def _keep_attentions_whole(self) -> None:
        """Make an attention float32 throughout if its softmax is, so that runtimes still fuse it.

        With few keys, casts of its queries, keys and values would cost more than that saves.
        """
        scores = [n.inputs[0] for n in self.nodes if n.op == "softmax" and n.inputs[0] in self.wide]
        steps = back_edges(n for n in self.nodes if n.kind in ("elementwise", "move"))
        before = reachable(scores, (step for step in steps if step[0].shape == step[1].shape))
        whole = {x for x in scores if x.shape[-1] not in range(_FEW_KEYS)}
        sums = [value for value in before if value.made_by("matmul")]
        whole |= {before[value] for value in sums if value in self.wide}
        results = (n.output for n in self.nodes if n.op == "softmax" and n.inputs[0] in whole)
        after = reachable(results, edges(node for node in self.nodes if node.kind == "move"))
        for value in (*after, *(value for value in sums if before[value] in whole)):
            self.wide.setdefault(value, Finding("guarded", "part of a float32 attention"))

    def _require_windows(self) -> None:
        for node in (node for node in self.nodes if self.facts.keys() & node.tensors):
            floats = [value for value in node.inputs if value in self.facts]
            if node.kind == "move" and len(floats) == 1 and floats[0] in self.windows:
                for copy in self.facts.keys() & node.outputs:  # in a branch that no sample takes
                    self.wide.pop(copy, None)
                    self.windows.setdefault(copy, self.windows[floats[0]])
            self._require_enough_bits(node)
            if node.has(Trait.SUM) or node.op in ("maximum", "clip"):
                self._keep_an_epsilon(node.output, floats)
        if unknown := [value.name for value in self.wide if value in self.facts]:
            raise Error(
                f"no scale is known to suit {listing(unknown, most=5)}, since no bound is tight "
                f"enough and no sample reaches them; pass {option_text('samples=')} that do, or "
                f"{option_text('input_ranges=')}",
                "samples",
            )

    def _keep_an_epsilon(self, result: Value, operands: list[Value]) -> None:
        for x in operands if result in self.windows and self.facts[result].need else ():
            if x.number is not None and self.facts[x].bound.peak:
                high = keeping(self.facts[x].bound.peak * self.target.negligible, self.target)
                window = self.windows[result]
                self.windows[result] = window.up_to(max(high + COMFORT, window.low))

    def _require_enough_bits(self, node: Node) -> None:
        """Refuse a node that lacks precision, which no scale can add."""
        mixed = option_text("precision", "mixed")
        if node.is_foreign and not node.attrs.get("is_onnx"):
            raise Error(f"{node.attrs.get('kernel', node.op)!r} cannot change its dtypes")
        if node.has(Trait.QUANTIZES):
            raise Error(f"{node.described} needs float32; {mixed} leaves it that", "precision")
        rounds = makes_integers(node)
        if (node.has(Trait.PERIODIC) or rounds) and (facts := self.facts.get(x := node.inputs[0])):
            # A sample says nothing of how far positions may go.
            peak = (facts.bound if facts.is_synthetic else facts.observed or facts.bound).peak
            if peak > (2**self.target.bits if rounds else _LARGEST_ANGLE):
                otherwise = f"fix its size with {option_text('shapes=')}, or " * facts.is_synthetic
                raise Error(
                    f"{node.described} needs more bits of {x.name!r} than {self.target.name} has, "
                    f"since that may reach {peak:.3g}; {otherwise}use {mixed}",
                    "precision",
                )


def _is_a_biased_product(value: Value) -> bool:
    terms = node.inputs if (node := value.made_by("add", "bias_add")) else []
    has_product = any(term.producer and term.producer.kind == "product" for term in terms)
    return has_product and any(term.is_known for term in terms)


def _doubt(window: Window) -> str:
    if window.low == math.inf:
        return "it has no bound"
    if window.high == -math.inf:
        return "it may be tiny"
    excess = window.low - window.high
    return f"from its smallest channel to its bound is 2^{excess:.0f} times more than float16 spans"
