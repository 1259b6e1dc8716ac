"""Makes each op compute in a dtype that TVM gets right, or writes it in simpler ops."""

from collections.abc import Callable

from ..dtypes import HALVES
from ..graph.casts import is_faulty
from ..graph.plan import Plan, Retyping
from ..graph.program import Node, Program
from .corrections import correction
from .definitions import DEFINITIONS
from .epilogues import epilogues
from .working_dtypes import needs_definition, working_dtypes


def legalize(program: Program, only: Callable[[Node], bool] = lambda node: True) -> Program:
    """Apply the remedies of `working_dtypes.py` and `corrections.py`, also to what they emit."""
    while True:
        plan = Plan(keep_storage=True)
        for node in program.walk():
            if node.pinned or node.kind == "control" or not only(node):
                continue
            operands, results = working_dtypes(node)
            if [*operands, *results] != [value.dtype for value in node.tensors]:
                plan.retyped[node] = Retyping(operands, results)
            elif is_faulty(node) if node.op == "cast" else needs_definition(node):
                plan.replaced[node] = DEFINITIONS[node.op]
            elif corrected := correction(node):
                plan.replaced[node] = corrected
        if not (plan.retyped or plan.replaced):
            return program
        _keep_epilogues_wide(program, plan)
        plan.dissolved = _widenings_at_outputs(program, plan)
        _keep_statistics_wide(program, plan)
        program = plan.apply(program)


def _widenings_at_outputs(program: Program, plan: Plan) -> set[Node]:
    """Find the casts of outputs that were asked for wide, and so need no rounding first."""
    casts = (v.producer for graph in program.entry_graphs() for v in graph.outputs if v.producer)
    return {
        node
        for node in casts
        if node.is_our_cast and node.inputs[0].producer in plan.retyped
        if node.inputs[0].dtype in HALVES and node.output.dtype in ("float32", "float64")
    }


def _keep_epilogues_wide(program: Program, plan: Plan) -> None:
    for node, value in epilogues(program).items():
        typing = plan.retyped.get(value.producer) if value.producer else None
        if typing and typing.results == ["float32"] and value.dtype == "float16":
            plan.stored[value] = value.dtype  # its user takes it as computed
            plan.retyped[node] = Retyping(["float32"] * len(node.inputs), ["float32"])


def _keep_statistics_wide(program: Program, plan: Plan) -> None:
    """Round only the result of `sqrt(variance(x, mean(x)))`, as which Relay writes `std(x)`."""
    for node in program.walk():
        source = node.inputs[-1].producer if node.op in ("sqrt", "variance") else None
        is_step = source and (source.op, node.op) in [("mean", "variance"), ("variance", "sqrt")]
        if is_step and source in plan.retyped and node.output.dtype in HALVES:
            plan.stored[node.inputs[-1]] = node.output.dtype  # its users take it as computed
            plan.retyped[node] = Retyping(["float32"] * len(node.inputs), ["float32"])
