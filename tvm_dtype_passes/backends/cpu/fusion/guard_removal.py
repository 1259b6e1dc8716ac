"""Takes off what keeps TVM's lowering right, where our kernels compute the op and need none of it.

Guards, barriers and float64 sums are known by their form, so they are found in a module too.
"""

from ....graph import dims
from ....graph.builder import emit
from ....graph.plan import Plan
from ....graph.program import Node, Program, Role, Value, defined_symbols
from ....lowering.corrections import is_unbounded_cast
from ....lowering.legalize import legalize
from .decomposition import is_expanded
from .rules import FLOATS, has_rule


def without_guards(program: Program) -> Program:
    barriers = filter(_is_barrier_after_our_pool, program.walk())
    program = Plan(dissolved=set(barriers), keep_storage=True).apply(program)
    plan = Plan(keep_storage=True)
    for node in program.walk():
        source = node.inputs[-1].producer if node.inputs else None
        if source is None:
            continue
        is_guard = node.role is Role.GUARD and source.role is Role.LEGALIZED
        if is_guard and not source.drops_nan and _is_ours(source):
            plan.replaced[node] = lambda node, is_wrong, right, found: found
        elif node.is_our_cast and node.output.dtype == "float32" and _is_widened_sum(source):
            plan.replaced[node] = _narrow_sum
    return plan.apply(program)


def with_needed_guards(program: Program) -> Program:
    """Legalize what is left to TVM, since a module may not have been through the passes."""

    def is_at_risk(node: Node) -> bool:
        is_left = node.kind not in ("opaque", "create") and not _is_ours(node)
        is_wide = all(value.dtype in ("float32", "float64") for value in node.data)
        return is_unbounded_cast(node) or (is_left and is_wide and bool(node.data))

    return legalize(program, only=is_at_risk)


def _is_ours(node: Node) -> bool:
    known = dims.symbols_in([value.shape for value in node.inputs])
    return known.issuperset(defined_symbols(node)) and (has_rule(node) or is_expanded(node))


def _is_barrier_after_our_pool(node: Node) -> bool:
    """Whether it is what `WidenOps` puts between a pool and its guard, for the sake of GPUs."""
    pool = node.inputs[0].made_by("max_pool", "avg_pool") if node.op == "barrier" else None
    return pool is not None and _is_ours(pool)


def _is_widened_sum(node: Node) -> bool:
    widening = node.inputs[0].producer if node.op in ("sum", "mean") else None
    if widening is None or not widening.is_our_cast or not node.attrs["axes"]:
        return False
    (x,) = widening.inputs
    return x.dtype in FLOATS and node.output.dtype == "float64" and 0 not in x.shape


def _narrow_sum(node: Node, total: Value) -> Value:
    """Sum in float32 again: our kernels keep a long total in float64 themselves."""
    assert total.producer and total.producer.inputs[0].producer
    (x,) = total.producer.inputs[0].producer.inputs
    x = x if x.dtype == "float32" else emit("cast", x, dtype="float32")
    return emit(total.producer.op, x, **total.producer.attrs)
