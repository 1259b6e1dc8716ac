"""The model that the planner works on, with what it needs to know of the IR that it is for."""

from collections.abc import Mapping, Sequence

from ..analysis.facts import Facts
from ..analysis.solver.problem import Mode, Support
from ..backends.opaque import OpaqueRunner
from ..graph.plan import Plan, Rewrite
from ..graph.program import Node, Program, Value
from ..graph.signatures import Trait
from ..lowering.epilogues import epilogues
from ..lowering.working_dtypes import remedy
from ..reference.interpreter import Interpreter
from .rewrites.constant_folding import folded_constants


def _widened_by_tvm(program: Program, dtype: str) -> list[Node]:
    """List what TVM gets wrong in 16 bits, and the biases and activations on products' sums."""
    nodes = (node for node in program.walk() if node.kind not in ("product", "move"))
    wrong = (node for node in nodes if not node.has(Trait.CACHE) and remedy(node.op, dtype))
    return [*wrong, *epilogues(program)]


ANY_TVM_TARGET = Support(wide_products=True, widened=_widened_by_tvm)
OUR_CPU_KERNELS = Support(wide_products=True, narrow_activations=False)
WITHOUT_FLOAT32 = Support(wide_products=False)


class Subject:
    """A program for TVM. `converting/` has the subclass for an ONNX file.

    program: what is planned and changed.
    meaning: what is analysed and run. For TVM that is the same program.
    """

    is_a_file = False

    def __init__(self, program: Program) -> None:
        self.program = self.meaning = program

    def support(self, mode: Mode) -> Support:
        return WITHOUT_FLOAT32 if mode is Mode.NARROW_ONLY else ANY_TVM_TARGET

    def values_of(self, value: Value) -> Sequence[Value]:
        """List the values of `meaning` that a tensor of `program` stands for."""
        return [value]

    def facts(self, of_meaning: Mapping[Value, Facts], mode: Mode) -> Mapping[Value, Facts]:
        """Give the facts of the tensors of `program`, from those of `meaning`."""
        return of_meaning

    def after(self, program: Program) -> "Subject":
        """Make the subject for a changed `program`."""
        return self if program is self.program else Subject(program)

    def folded(self) -> Mapping[Value, Rewrite]:
        """Fold the floats of `meaning` that arithmetic on constants gives."""
        return folded_constants(self.meaning)

    def rewritten(self, rewrites: Mapping[Value, Rewrite]) -> "Subject":
        """Give the subject in which some tensors of `meaning` are computed in another way."""
        return self.after(Plan(rewritten=dict(rewrites)).apply(self.program))

    def interpreter(self, unrounded: tuple[str, ...] = ()) -> Interpreter:
        return Interpreter(self.meaning, OpaqueRunner(self.meaning), unrounded=unrounded)
