"""The parts of writing a module that are the same for Relay and Relax."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tvm

from ..errors import Error
from ..graph import dims
from ..graph.plan import Plan
from ..graph.program import Graph, Node, Program, Tree, Value, flatten, nest
from ..lowering.definitions import DEFINITIONS
from . import version
from .reading import Attrs, Literal, plain
from .version import tir

Expr: TypeAlias = tvm.runtime.Object  # the base of expressions has a name for each release


def writable(program: Program, can_write: Callable[[Node], bool]) -> Program:
    """Replace the nodes that an IR has no way to say by their definitions."""
    while True:
        neutral = (node for node in program.walk() if not node.origin)
        lacking = [node for node in neutral if node.kind != "control" and not can_write(node)]
        if not lacking:
            return program
        for node in lacking:
            if node.op not in DEFINITIONS:
                raise Error(f"{node} on {node.inputs} cannot be written in this version of TVM")
        program = Plan(replaced={node: DEFINITIONS[node.op] for node in lacking}).apply(program)


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Turn TVM's refusal to write `node` into an error that names it."""
    try:
        yield
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{node} on {node.inputs}: {str(error).strip()}") from error


def tensor_of(value: Value) -> Any:
    """A constant as a TVM tensor. It moves into that memory, so that no weight is held twice."""
    assert value.constant is not None, f"{value} is used before it is computed"
    if value.origin is None:
        value.origin = version.to_tensor(value.constant)
        value.constant = version.view(value.origin)
    return value.origin


def parameters(graph: Graph) -> Iterator[tuple[str, Tree[Value]]]:
    """Each parameter's name and values. The parts of a tuple `x` are called `x.0`, `x.1`."""
    declared = map(version.name_and_type, graph.origin.params if graph.origin else ())
    empty = (name for name, ty in declared if _is_empty(ty))  # no value has the name of these
    for tree in nest(graph.input_layout, graph.inputs):
        if values := flatten(tree):
            yield values[0].packed_in or values[0].name.rsplit(".", len(paths(tree)[0]))[0], tree
        else:
            yield next(empty, "empty"), tree


def _is_empty(ty: Any) -> bool:
    return isinstance(ty, tvm.ir.TupleType) and all(map(_is_empty, ty.fields))


def arguments(
    layout: Sequence[Tree[object]], operands: Sequence[Expr], make_tuple: Callable[..., Expr]
) -> list[Expr]:
    """A call's arguments: the operands in the places that its layout leaves for tensors."""
    rest = iter(operands)
    leaves = iter([x.expr if isinstance(x, Literal) else next(rest) for x in flatten(layout)])
    return [nest(part, leaves, make_tuple) for part in layout]


def original_attrs(node: Node) -> Any:
    """The attributes of the call that a node was read from, with the dtypes that it has now."""
    attrs = node.origin.expr.attrs
    if node.origin.dtypes == [value.dtype for value in node.tensors]:
        return attrs
    before, now = node.origin.dtypes[len(node.inputs) :], [value.dtype for value in node.outputs]
    fields = version.fields_of(attrs)
    declared: Attrs = {key: plain(fields[key]) for key in ("dtype", "out_dtype") if key in fields}
    if node.kind == "opaque":
        changes = {key: now[before.index(old)] for key, old in declared.items() if old in before}
    else:
        changes = dict.fromkeys(declared, now[-1]) if "declared" in node.signature.results else {}
    return version.with_fields(attrs, changes) if changes else attrs


def paths(layout: Tree[object]) -> list[tuple[int, ...]]:
    """The indices that lead to each leaf."""
    if not isinstance(layout, tuple):
        return [()]
    return [(index, *path) for index, part in enumerate(layout) for path in paths(part)]


def size_in_tir(dim: dims.Dim, variable: Callable[[dims.Symbol], Expr]) -> Expr:
    ops = {"add": operator.add, "multiply": operator.mul, "minimum": tir.min, "maximum": tir.max}
    ops |= {"floor_divide": tir.floordiv, "floor_mod": tir.floormod}
    return dims.translate(
        dim,
        lambda leaf: tir.IntImm("int64", leaf) if isinstance(leaf, int) else variable(leaf),
        lambda op, a, b: ops[op](a, b),
    )
