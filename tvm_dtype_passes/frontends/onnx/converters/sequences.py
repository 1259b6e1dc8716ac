"""Sequences and optionals, which exist only while importing: as a list, and as a value or None."""

from typing import Any

from ....errors import require
from ....graph.builder import constant, op
from ....graph.indexing import slice_axis
from ....graph.program import Value
from ..folding import known
from .control import Subgraph
from .layout import split_up
from .operands import axis_of, concat, number, pick, single, stack, static
from .table import CONVERTERS, converts

_MAX_LENGTH = 2**16

CONVERTERS.update(
    Optional=lambda x=None, *, type=None: x,
    OptionalGetElement=lambda x: x,
    OptionalHasElement=lambda x=None: constant(x is not None),
    SequenceConstruct=lambda *items: list(items),
    SequenceEmpty=lambda *, dtype=None: [],
    SequenceLength=lambda items: constant(len(items), "int64"),
)


def _position(position: Value, items: list[Value], last: int) -> int:
    index = number(position, "the position in a sequence")
    require(-len(items) <= index <= last, f"a sequence of {len(items)} has no position {index}")
    return index + len(items) if index < 0 else index


@converts("SequenceAt")
def _at(items: list[Value], position: Value) -> Value:
    if known(position) is None and len({item.shape for item in items}) == 1:
        return op.take(stack(items, 0), single(position), axis=0)
    return items[_position(position, items, len(items) - 1)]


@converts("SequenceInsert")
def _insert(items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    index = len(items) if position is None else _position(position, items, len(items))
    return [*items[:index], item, *items[index:]]


@converts("SequenceErase")
def _erase(items: list[Value], position: Value | None = None) -> list[Value]:
    index = len(items) - 1 if position is None else _position(position, items, len(items) - 1)
    return [*items[:index], *items[index + 1 :]]


@converts("ConcatFromSequence")
def _concat(items: list[Value], *, axis: int, new_axis: int) -> Value:
    require(items, "the sequence is empty")
    return (stack if new_axis else concat)(items, axis_of(axis, items[0].rank + bool(new_axis)))


@converts("SplitToSequence")
def _split(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> list[Value]:
    axis = axis_of(axis, x.rank)
    if split is not None and split.rank:
        return list(split_up(x, split, axis=axis, outputs=static(split.shape[0], "the length")))
    length = static(x.shape[axis], "the length of a sequence")
    each = 1 if split is None else number(split, "the size of the parts")
    require(each > 0 and length // each <= _MAX_LENGTH, f"cannot split {x} into parts of {each}")
    if split is None and not keepdims:
        return [pick(x, axis, index) for index in range(length)]
    return [slice_axis(x, axis, at, min(each, length - at)) for at in range(0, length, each)]


@converts("SequenceMap")
def _map(items: list[Value], *others: Any, body: Subgraph, outputs: int) -> tuple[list[Value], ...]:
    columns = (other if isinstance(other, list) else [other] * len(items) for other in others)
    rows = [body(*arguments) for arguments in zip(items, *columns, strict=True)]
    return tuple([row[position] for row in rows] for position in range(outputs))
