"""Puts a barrier in the way of each fusion that Relax's stock GPU schedules cannot handle."""

from collections.abc import Iterator

from ..graph.builder import op, repeat
from ..graph.plan import Plan
from ..graph.program import Consumers, Node, Program, Role, Value
from ..graph.signatures import Trait


def block_faulty_fusions(program: Program) -> Program:
    consumers = program.consumers()
    pools = (node for node in program.walk() if _is_a_fused_pool(node, consumers))
    plan = Plan(replaced=dict.fromkeys(pools, with_barrier))
    plan.replaced |= dict.fromkeys(_sums_of_broadcasts(program, consumers), _behind_barrier)
    return plan.apply(program)


def _is_a_fused_pool(node: Node, consumers: Consumers) -> bool:
    # With our guard or cast fused to it, a GPU gives each pixel of a pool a block of threads.
    users = consumers[node.output] if "window" in node.attrs and node.has(Trait.POOL) else []
    is_ours = node.role is Role.LEGALIZED or any(user.is_our_cast for user in users)
    return is_ours and any(user.op != "barrier" for user in users)


def _sums_of_broadcasts(program: Program, consumers: Consumers) -> Iterator[Node]:
    """Find the sums whose fused kernel reads one number for each result, as `sum(x - max(x))` does.

    The schedule for products with a vector takes such a kernel for its own, and fails.
    """
    returned = program.returned()
    fused_into: dict[Node, Node] = {}
    for node in reversed(list(program.walk())):
        if node.op == "sum":
            fused_into[node] = node
        elif (node.kind == "elementwise" or node.op == "where") and node.output not in returned:
            total, *others = {fused_into.get(user) for user in consumers[node.output]} or [None]
            if total and not others:
                fused_into[node] = total
                if any(_has_the_rows_of(total, value) for value in node.inputs):
                    yield total


def _has_the_rows_of(total: Node, value: Value) -> bool:
    terms = total.inputs[0].shape
    rows = tuple(1 if axis in total.attrs["axes"] else size for axis, size in enumerate(terms))
    is_broadcast = rows != terms and any(size != 1 for size in rows)
    return is_broadcast and (1,) * (len(terms) - value.rank) + value.shape == rows


def with_barrier(node: Node, x: Value) -> Value:
    return op.barrier(*repeat(node, [x], [node.output.dtype]))


def _behind_barrier(node: Node, x: Value) -> list[Value]:
    return repeat(node, [op.barrier(x)], [node.output.dtype])
