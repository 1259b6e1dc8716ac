"""An ONNX model as the planner's subject: it plans the file's nodes, by what their import shows."""

import functools
from collections.abc import Mapping, Sequence

from ..analysis.facts import Facts, merged
from ..analysis.intervals import ZERO, Interval
from ..analysis.magnitudes import measure, typical_size
from ..analysis.sensitivity import Need
from ..analysis.solver.problem import Mode, Support
from ..analysis.solver.windows import window_of
from ..analysis.underflow import Tolerance
from ..formats import FLOAT16, Narrowing
from ..frontends.onnx.tracing import Trace
from ..frontends.onnx.unimported import run_unimported
from ..graph.builder import constant
from ..graph.plan import Plan, Rewrite
from ..graph.program import Node, Program, Value, name_values
from ..passes.fix_dtypes import fix_dtypes
from ..passes.rewrites.norm_fusion import with_layer_norms
from ..passes.round_trips import keep_round_trips
from ..passes.subject import Subject
from ..reference.interpreter import Interpreter
from .document import Document
from .reader import Reader
from .writer import write

# A product's result has its operands' dtype, and WebGPU sums a mean in float16.
ONNX_RUNTIMES = Support(wide_products=False, narrow_branches=False, narrow_sums=True, fuses=True)
_OF_A_CONTAINER = Facts(ZERO, Tolerance(1, 1), need=Need("a sequence, which no cast converts"))
_TWO = Facts(Interval(2, 2), Tolerance(FLOAT16.loss, FLOAT16.loss), size=2, is_constant=True)
_FOLDED = Need("other constants follow from it", is_exact=True)


class FileSubject(Subject):
    """An ONNX model. With `has_rms_norm` it may get ONNX's RMSNormalization."""

    is_a_file = True

    def __init__(
        self, document: Document, narrowing: Narrowing, has_rms_norm: bool = False
    ) -> None:
        self.document, self.narrowing, self.has_rms_norm = document, narrowing, has_rms_norm

    @functools.cached_property
    def _imported(self) -> tuple[Program, Trace]:
        return self.document.imported()

    @property
    def trace(self) -> Trace:
        return self._imported[1]

    @functools.cached_property
    def meaning(self) -> Program:  # type: ignore[override]
        return keep_round_trips(fix_dtypes(self._imported[0]), self.narrowing)

    @functools.cached_property
    def read(self) -> Reader:
        return Reader(self.document.model, self.trace, self.narrowing.target.name)

    @functools.cached_property
    def program(self) -> Program:  # type: ignore[override]
        return keep_round_trips(name_values(self.read.program), self.narrowing)

    @functools.cached_property
    def _named(self) -> dict[str, Value]:
        return {value.name: value for value in self.meaning.values()}

    def support(self, mode: Mode) -> Support:
        return ONNX_RUNTIMES

    def values_of(self, value: Value) -> Sequence[Value]:
        tensor = self.trace.tensors.get(value.name)
        names = sorted({*tensor.names, *tensor.products}) if tensor else ()
        return [self._named[name] for name in names if name in self._named]

    def facts(self, of_meaning: Mapping[Value, Facts], mode: Mode) -> Mapping[Value, Facts]:
        containers, found = {value.name for value in self.read.containers}, {}
        for value in (value for value in self.program.values() if value.is_float):
            parts = [of_meaning[own] for own in self.values_of(value) if own in of_meaning]
            if value.name in containers:
                found[value] = _OF_A_CONTAINER
            elif parts:
                found[value], tensor = merged(parts), self.trace.tensors[value.name]
                if len(tensor.products) > 1:  # each call has weights of its own
                    found[value] = found[value]._replace(weighting=None)
                if tensor.is_computed_with:
                    found[value] = found[value]._replace(need=_FOLDED)
        for node in (node for node in self.program.walk() if node.origin):
            if node.op == "full" and node.output in found:
                found[node.inputs[-1]] = found[node.output]._replace(is_constant=True)
            if node.kind == "product" and node.inputs[2:] and node.inputs[2] not in found:
                found |= _of_a_folded_bias(node, found.get(node.output))
            if node.op == "power" and node.inputs[1].number == 2:  # the import has a square
                found.setdefault(node.inputs[1], _TWO)
            if node.attrs.get("is_composite") and node.outputs:  # its inner steps may not fit
                names = self.trace.inner.get(node.output.name, set()) & self._named.keys()
                inner = (self._named[name] for name in names)
                steps = (of_meaning[value] for value in inner if value in of_meaning)
                plain = (facts for facts in steps if not (facts.need or facts.pattern))
                if any(window_of(x, mode, self.narrowing.target).least > 0 for x in plain):
                    node.attrs["is_wide_only"] = True
        return found

    def written(self, program: Program) -> Document:
        program = with_layer_norms(program, lambda n: n.op == "layer_norm" or self.has_rms_norm)
        return Document(write(program))

    def of(self, document: Document) -> "FileSubject":
        return FileSubject(document, self.narrowing, self.has_rms_norm)

    def after(self, program: Program) -> "FileSubject":
        return self if program is self.program else self.of(self.written(program))

    def folded(self) -> Mapping[Value, Rewrite]:
        # The import has done some of that arithmetic already.
        found = dict(super().folded())
        nodes = (n for n in self.program.walk() if n.kind != "move" and n.op != "call")
        names = (v.name for node in nodes for v in node.outputs if v.dtype == "float32")
        for tensor in filter(None, map(self.trace.tensors.get, names)):
            if tensor.names and len(tensor.values) == 1 and tensor.values[0].constant is not None:
                (own,) = tensor.values
                found[own] = Rewrite([], functools.partial(constant, own.constant))
        return found

    def rewritten(self, rewrites: Mapping[Value, Rewrite]) -> Subject:
        """Apply the rewrites whose tensors are in the file, and not only steps inside a node."""
        scopes = {value.name: scope for value, scope in self.read.scopes.items()}
        tensors: dict[tuple[str, str], Value] = {}
        for value in (value for value in self.program.values() if value.name in self.trace.tensors):
            for own in self.trace.tensors[value.name].values:
                tensors.setdefault((own.name, scopes[value.name]), value)
        plan, own_values = Plan(), set(tensors.values())
        for (name, scope), result in tensors.items():
            parts = {value.name: value for value in self.trace.tensors[result.name].values}
            own = self._named.get(name, parts[name])
            if (rewrite := rewrites.get(own)) and result.producer:
                operands = [tensors.get((v.name, scope), v) for v in rewrite.operands]
                are_there = all(v.constant is not None or v in own_values for v in operands)
                is_single = len(self.trace.tensors[result.name].values) == 1
                if are_there and (is_single or rewrite.operands):
                    plan.rewritten[result] = rewrite._replace(operands=operands)
        return self.after(plan.apply(self.program))

    def interpreter(self, unrounded: tuple[str, ...] = ()) -> Interpreter:
        return Interpreter(self.meaning, run_unimported, unrounded=unrounded)


def _of_a_folded_bias(gemm: Node, result: Facts | None) -> dict[Value, Facts]:
    # The import has only the product of a Gemm's constant bias and its `beta`.
    bias, gain = gemm.inputs[2], max(abs(gemm.attrs.get("beta", 1)), 1)
    if result is None or bias.constant is None or (result.need and result.need.is_exact):
        return {}
    extent = measure(bias.constant).extent
    least = max(result.tolerance.assured / gain, typical_size(bias.constant) * FLOAT16.negligible)
    return {bias: Facts(extent, Tolerance(least, least), size=extent.peak, is_constant=True)}
