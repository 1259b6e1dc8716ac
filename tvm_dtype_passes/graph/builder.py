"""Building graphs: `with Builder() as builder:` collects what `op.add(x, y)` and `x + y` emit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from .. import dtypes
from ..errors import Error
from . import dims, shape_constraints
from .program import BUILDING, Graph, Node, Role, Source, Value, defined_symbols
from .shapes import SHAPES
from .signatures import SIGNATURES, Operand, Trait

T = TypeVar("T")


class Builder:
    """The nodes of one function, or of one branch of the graph that is being built."""

    def __init__(self, *, branch: bool = False) -> None:
        self.nodes: list[Node] = []
        self.emit = emit  # for the operators of values
        self.made: ChainMap[Hashable, Any] = current().made.new_child() if branch else ChainMap()

    def __enter__(self) -> Builder:
        self._outer = BUILDING.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        BUILDING.reset(self._outer)

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value], **fields: Any) -> Graph:
        """The graph, without the nodes that its outputs do not need."""
        definers: dict[dims.Symbol, Node | None] = {d: None for v in inputs for d in v.shape}
        for node in self.nodes:
            for symbol in defined_symbols(node):
                definers.setdefault(symbol, node)
        needed = {value.producer for value in outputs}
        for node in reversed(self.nodes):
            if node in needed or not node.pure or node.has(Trait.ASSERTION):
                needed.update([node, *(value.producer for value in node.uses())])
                needed.update(definers.get(symbol) for symbol in symbols_of(node))
        nodes = [node for node in self.nodes if node in needed]
        return Graph(list(inputs), nodes, list(outputs), **fields)


def symbols_of(node: Node) -> set[dims.Symbol]:
    """The symbols that a node, or any in its regions, mentions."""
    shapes = [value.shape for value in (*node.inputs, *node.outputs)]
    inner = (symbols_of(inner) for region in node.regions for inner in region.nodes)
    return dims.symbols_in([*node.attrs.values(), *shapes]).union(*inner)


def current() -> Builder:
    return BUILDING.get()


def once(key: Hashable, make: Callable[[], T]) -> T:
    """Call `make`, unless the current graph can see what it has emitted under this key."""
    made = current().made
    if key not in made:
        made[key] = make()
    return made[key]


@contextlib.contextmanager
def unshared() -> Iterator[None]:
    """Make `once` forget what is emitted meanwhile, so that the next user gets its own."""
    current().made = current().made.new_child()
    yield
    current().made = current().made.parents


def append(node: Node) -> list[Value]:
    current().nodes.append(node)
    return node.outputs


@contextlib.contextmanager
def in_role(role: Role) -> Iterator[None]:
    """Give a role to the nodes that are emitted meanwhile, unless they have one."""
    start = len(current().nodes)
    yield
    for node in current().nodes[start:]:
        node.role = role if node.role is Role.MODEL else node.role


@contextlib.contextmanager
def coming_from(source: Source | None) -> Iterator[None]:
    start = len(current().nodes)
    yield
    for node in current().nodes[start:]:
        node.source = source


@contextlib.contextmanager
def checking_shapes() -> Iterator[None]:
    """Add a "require" node for each constraint that is stated meanwhile, unless there is one."""
    found: list[shape_constraints.Constraint] = []
    outer = shape_constraints.UNSETTLED.set(found)
    try:
        yield
    finally:
        shape_constraints.UNSETTLED.reset(outer)
    for attrs in found:
        once(attrs["excess"], functools.partial(append, Node("require", [], [], attrs)))


# Constraints for code that is no shape rule. Each adds its own "require" node.
require_at_most = checking_shapes()(shape_constraints.at_most)
require_equal = checking_shapes()(shape_constraints.equal)
require_broadcasts = checking_shapes()(SHAPES["broadcast_to"])


def constant(data: Any, dtype: str | None = None, name: str = "") -> Value:
    array = np.asarray(data) if dtype is None else dtypes.convert(data, dtype)
    return Value(array.dtype.name, array.shape, name, constant=array)


def emit(name: str, *operands: Any, dtype: str | None = None, **attrs: Any) -> Any:
    """Add a node, and return its result, or a tuple of them.

    A number or an array among the operands becomes a constant of the data's dtype. `dtype` is
    that of the result, for ops that declare theirs.
    """
    signature = SIGNATURES[name]
    is_data = [role is not Operand.INDEPENDENT for role in signature.roles(len(operands))]
    data = [x for x in itertools.compress(operands, is_data) if isinstance(x, Value)]
    if len({value.dtype for value in data}) > 1:
        raise Error(f"{name} needs operands of one dtype, not {' and '.join(map(repr, data))}")
    data_dtype = data[0].dtype if data else dtype
    inputs = [
        x if isinstance(x, Value) else constant(x, data_dtype if follows_data else None)
        for x, follows_data in zip(operands, is_data)
    ]
    attrs = signature.defaults | attrs
    with checking_shapes():
        shape = tuple(map(dims.normal, SHAPES[name](*(value.shape for value in inputs), **attrs)))
        for dim in set(shape).difference(*(value.shape for value in inputs)):
            shape_constraints.at_most(0, dim, f"{name} would have the shape {{}}", shape)
    results = signature.result_dtypes(data_dtype or inputs[-1].dtype, dtype)
    outputs = append(Node(name, inputs, [Value(result, shape) for result in results], attrs))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Ops:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(emit, name)


op = _Ops()


def branch(condition: Value, *arms: Callable[[], Sequence[Value]]) -> list[Value]:
    """Add an "if" that runs the first arm where the scalar `condition` holds, else the second."""
    regions = []
    for arm in arms:
        with Builder(branch=True) as builder:
            regions.append(builder.finish([], arm()))
    first, second = (region.outputs for region in regions)
    if [(v.dtype, v.rank) for v in first] != [(v.dtype, v.rank) for v in second]:
        raise Error(f"the branches return different types: {first} and {second}")
    outputs = [
        Value(a.dtype, tuple(m if m == n else dims.fresh() for m, n in zip(a.shape, b.shape)))
        for a, b in zip(first, second)
    ]
    return append(Node("if", [condition], outputs, regions=regions))


def call(function: str, arguments: Sequence[Value], results: Sequence[Value]) -> list[Value]:
    """Add a call of the program's `function`, whose results have the types of `results`."""
    outputs = [Value(result.dtype, result.shape) for result in results]
    return append(Node("call", list(arguments), outputs, {"function": function}))


def repeat(node: Node, inputs: Sequence[Value], results: Sequence[str]) -> list[Value]:
    """Add `node` again, on other inputs and with results of other dtypes."""
    outputs = [Value(dtype, value.shape) for dtype, value in zip(results, node.outputs)]
    return append(dataclasses.replace(node, inputs=list(inputs), outputs=outputs))
