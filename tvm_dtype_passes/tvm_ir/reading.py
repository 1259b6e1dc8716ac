"""From a call in either IR to a neutral node, by a table of rows.

A row is a neutral op and a function from the call to that op's attributes. The node is opaque
where there is no row, where the function raises NotImplementedError, and where what it returns
does not say all that the call does: see `_says_it_all`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tvm

from .. import dtypes
from ..graph import dims
from ..graph.builder import append
from ..graph.program import OBJECT, Node, Source, Tree, Value, flatten
from ..graph.signatures import SIGNATURES
from .result_shapes import gives_shapes_of
from .spans import drops_nan, marks_on, name_in, role_of
from .version import IR, tir, view

Attrs: TypeAlias = dict[str, Any]
AttrsReader: TypeAlias = Callable[["Call"], Attrs]
OpReader: TypeAlias = tuple[str, AttrsReader]

# Attributes that say nothing but what the types of the operands and results do.
_IN_THE_TYPES = {"dtype", "out_dtype", "channels", "kernel_size", "units", "output_size", "shape"}


@dataclass
class Literal:
    """An argument that is no tensor, such as a shape."""

    expr: Any
    meaning: Any


Argument: TypeAlias = Tree[Value | Literal]


class Origin(NamedTuple):
    """A call as the user wrote it. Its arguments are tuples, literals, and None for a tensor."""

    expr: Any
    arguments: tuple[Tree[Literal | None], ...]
    results: Tree[None]
    dtypes: list[str]  # of its operands, then of its results


@dataclass
class Call:
    """A native call in plain Python. A row that sets `new_operands` gives the node those operands,
    and the node is then written from its neutral form. It notes what the row has `seen`."""

    name: str
    arguments: tuple[Argument, ...]
    attrs: Attrs
    results: list[Value]
    marks: int = 0
    new_operands: list[Value] | None = None
    other_nodes: list[Node] = field(default_factory=list)  # that follow the op's own
    seen: set[str | int] = field(default_factory=set)

    def __getitem__(self, key: str | int) -> Any:
        """An attribute by name, or what an argument means by position."""
        self.ignore(key)
        return self.attrs[key] if isinstance(key, str) else meaning_of(self.arguments[key])

    def get(self, key: str, default: Any = None) -> Any:
        """An attribute that only one IR, or only some ops of a row, have."""
        return self[key] if key in self.attrs else default

    def ignore(self, *keys: str | int) -> None:
        """State that these attributes or arguments make no difference to the row."""
        self.seen.update(key if isinstance(key, str) else key % len(self.arguments) for key in keys)

    def unseen(self) -> list[str | int]:
        """The attributes that are set, and the literal arguments, that the row passed over."""
        given: list[str | int] = [
            key for key, attr in self.attrs.items() if attr is not None and key not in _IN_THE_TYPES
        ]
        for position, argument in enumerate(self.arguments):
            if any(isinstance(leaf, Literal) for leaf in flatten(argument)):
                given.append(position)
        return [key for key in given if key not in self.seen]

    @property
    def literals(self) -> tuple[Any, ...]:
        return tuple(leaf.meaning for leaf in flatten(self.arguments) if isinstance(leaf, Literal))

    @property
    def operands(self) -> list[Value]:
        return [leaf for leaf in flatten(self.arguments) if isinstance(leaf, Value)]

    @property
    def x(self) -> Value:
        only_if(self.operands)
        return self.operands[0]

    @property
    def result(self) -> Value:
        return self.results[0]

    def axis(self, key: str = "axis") -> int:
        only_if(self[key] is not None and self.x.rank > 0)
        return self[key] % self.x.rank

    def axes(self, key: str = "axis") -> tuple[int, ...]:
        """The axes that an attribute names; None names them all."""
        named = range(self.x.rank) if self[key] is None else np.atleast_1d(self[key])
        return tuple(int(axis) % max(self.x.rank, 1) for axis in named)


class Tensors:
    """One value for each tensor, however many expressions hold it, so that it is converted once."""

    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Value] = {}

    def read(self, tensor: Any, name: str) -> Value:
        array = view(tensor)
        value = Value(array.dtype.name, array.shape, name, array, origin=tensor)
        return self._values.setdefault((array.ctypes.data, value.dtype, value.shape), value)


def meaning_of(argument: Argument) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(meaning_of, argument))
    return argument.meaning if isinstance(argument, Literal) else argument


def tuple_item(parts: Any, expr: Any) -> Any:
    """The part of a tuple that a `TupleGetItem` takes, under the name that it gives it."""
    item = parts[expr.index]
    if isinstance(item, Value) and item.producer:
        item.name = name_in(expr) or item.name
    return item


def ordinary_functions(ir: Any, module: tvm.IRModule) -> dict[str, Any]:
    return {var.name_hint: f for var, f in module.functions.items() if is_ordinary(ir, f)}


def is_ordinary(ir: Any, function: Any) -> bool:
    """Whether we read a function. One that is fused, or for another compiler, keeps its dtypes."""
    special = ("Primitive", "Codegen", "Compiler", "Composite")
    return isinstance(function, ir.Function) and not any(key in function.attrs for key in special)


def plain(item: Any) -> Any:
    """An attribute in Python's own types."""
    if isinstance(item, tvm.ir.Array):
        return tuple(map(plain, item))
    if isinstance(item, tir.IntImm | tir.FloatImm):
        return item.value
    return str(item) if isinstance(item, str) else item


def only_if(condition: object) -> None:
    """Leave the call opaque, unless `condition` holds."""
    if not condition:
        raise NotImplementedError


def layout_of(tree: Argument) -> Any:
    """The tree with None in the place of each tensor."""
    if isinstance(tree, tuple):
        return tuple(map(layout_of, tree))
    return tree if isinstance(tree, Literal) else None


def read_call(
    call: Call, rows: dict[str, OpReader], expr: Any, results: Tree[Value], **flags: bool
) -> None:
    """Add the node for `call`, whose native form is `expr`."""
    values, call.marks = [*call.operands, *call.results], marks_on(expr)
    try:
        only_if(call.name in rows and all(value.dtype in dtypes.ALL for value in values))
        op, attributes = rows[call.name]
        attrs = SIGNATURES[op].defaults | attributes(call)
        only_if(_says_it_all(call, op, attrs))
    except NotImplementedError:
        call = Call(call.name, call.arguments, call.attrs, flatten(results), call.marks)  # unread
        literals = {"literals": call.literals} if call.literals else {}
        op, attrs = f"{IR}.{call.name}", call.attrs | literals
        flags["pinned"] |= not call.results or any(value.dtype == OBJECT for value in values)
    node = Node(op, call.operands, call.results, attrs, **flags)  # type: ignore[arg-type]
    node.role, node.drops_nan = role_of(node, call.marks), drops_nan(node, call.marks)
    node.source = Source(call.name, call.result.name if call.results else "")
    if call.new_operands is None:
        layouts = layout_of(call.arguments), layout_of(results)
        node.origin = Origin(expr, *layouts, [value.dtype for value in values])
    else:
        node.inputs = call.new_operands
    for added in node, *call.other_nodes:
        added.source = node.source
        append(added)


def _says_it_all(call: Call, op: str, attrs: Attrs) -> bool:
    """Whether the row saw all that is set, and our op can be computed and has the call's shapes."""
    operands = call.operands if call.new_operands is None else call.new_operands
    if call.unseen() or not all(isinstance(operand, Value) for operand in operands):
        return False
    # A size that only the result has is not known until the op has run.
    given = dims.symbols_in([call.literals, *(value.shape for value in call.operands)])
    is_computable = dims.symbols_in(list(attrs.values())) <= given
    return is_computable and gives_shapes_of(call.results, op, operands, attrs)
