"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ....errors import require
from ....graph.builder import op
from ....graph.indexing import scalar, with_shape
from ....graph.program import Value
from .loops import always, choose, repeat
from .operands import axis_of, flip, move_axis, single, tensor
from .table import converts

Subgraph: TypeAlias = Callable[..., list[Any]]


@converts("If")
def _if(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(choose(single(condition), then_branch, else_branch))


@converts("Loop")
def _loop(
    trips: Value | None, condition: Value | None, *state: Any, body: Subgraph
) -> tuple[Any, ...]:
    require(trips is not None or condition is not None, "the loop never ends")

    def step(index: Value, carried: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        go, *results = body(index, always(), *carried)
        go = always() if condition is None else single(go)
        return go, results[: len(state)], results[len(state) :]

    limit = single(tensor(2**63 - 1 if trips is None else trips))
    go = None if condition is None else single(condition)
    final, collected = repeat(step, limit, list(state), go)
    return *final, *collected


@converts("Scan")
def _scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> tuple[Value, ...]:
    require(opset >= 9, "opset 8's form, with a batch axis, is not supported")
    require(0 < num_scan_inputs <= len(operands), f"num_scan_inputs is {num_scan_inputs}")
    state, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]

    def settings(values: Sequence[Value], *lists: Sequence[int]) -> Any:
        return zip(values, *(given or [0] * len(values) for given in lists), strict=True)

    rows = []
    for x, axis, backwards in settings(scanned, scan_input_axes, scan_input_directions):
        x = move_axis(x, axis_of(axis, x.rank), 0)
        rows.append(flip(x, 0) if backwards else x)
    rows = [with_shape(x, (rows[0].shape[0], *x.shape[1:])) for x in rows]

    def step(index: Value, carried: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        results = body(*carried, *(op.take(x, index, axis=0) for x in rows))
        return always(), results[: len(state)], results[len(state) :]

    final, collected = repeat(step, scalar(rows[0].shape[0]), list(state))
    for y, axis, backwards in settings(collected, scan_output_axes, scan_output_directions):
        final.append(move_axis(flip(y, 0) if backwards else y, 0, axis_of(axis, y.rank)))
    return tuple(final)
