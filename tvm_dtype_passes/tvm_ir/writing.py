"""The parts of writing a module that are the same for Relay and Relax."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tvm

from ..errors import Error
from ..graph import dims
from ..graph.plan import Plan
from ..graph.program import (
    CONVERTED_WEIGHTS,
    INPUT_RANGES,
    NARROWED,
    OUTPUT_NAMES,
    PRECISION,
    Graph,
    Node,
    Program,
    Tree,
    Value,
    flatten,
    nest,
    output_names,
)
from ..lowering.definitions import DEFINITIONS
from . import version, weight_notes
from .reading import Literal, plain
from .version import tir

Expr: TypeAlias = tvm.runtime.Object  # the base of expressions has a name for each release
# Given the node, its operands and, as keywords, its attributes; returns its results.
OpWriter: TypeAlias = Callable[..., Expr]


def read_attributes(function: Any) -> dict[str, Any]:
    """Those of a function's attributes that we set."""
    keys = (
        key
        for key in (OUTPUT_NAMES, PRECISION, INPUT_RANGES, NARROWED)
        if key in (function.attrs or ())
    )
    found = {key: plain(function.attrs[key]) for key in keys}
    if notes := weight_notes.read_notes(function):
        found[CONVERTED_WEIGHTS] = notes
    return found


def with_attributes(function: Any, program: Program, name: str) -> Any:
    graph = program.functions[name]
    attributes = dict(graph.attributes)
    if name == program.entry and program.output_names != output_names(graph):
        attributes[OUTPUT_NAMES] = program.output_names
    if CONVERTED_WEIGHTS in attributes:
        attributes[CONVERTED_WEIGHTS] = weight_notes.as_text(attributes[CONVERTED_WEIGHTS])
    for key, attribute in attributes.items():
        function = function.with_attr(key, attribute)
    return function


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


def parameters(graph: Graph) -> Iterator[tuple[str, Tree]]:
    """Each parameter's name and values. The parts of a tuple `x` are called `x.0`, `x.1`."""
    for tree in nest(graph.input_layout, graph.inputs):
        first = flatten(tree)[0]
        yield first.packed_in or first.name.rsplit(".", len(paths(tree)[0]))[0], tree


def arguments(
    layout: Tree, operands: Sequence[Expr], make_tuple: Callable[..., Expr]
) -> list[Expr]:
    """A call's arguments: `operands` in the places that its layout leaves for tensors."""
    rest = iter(operands)
    leaves = iter([x.expr if isinstance(x, Literal) else next(rest) for x in flatten(layout)])
    return [nest(part, leaves, make_tuple) for part in layout]


def paths(layout: Tree) -> list[tuple[int, ...]]:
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


def flat_padding(padding: Sequence[tuple[int, int]]) -> list[int]:
    """As TVM's windows take it: all that comes before, then all that comes after."""
    return list(itertools.chain(*zip(*padding)))


def is_plain_transposed(node: Node) -> bool:
    """Whether a transposed convolution is of the kind that TVM lowers in every rank."""
    return node.attrs["groups"] == 1 and set(node.attrs["dilation"]) == {1}


def sliding(namespace: Any) -> dict[str, OpWriter]:
    """The writers of convolutions and pools, which both IRs' `nn` modules share."""

    def conv(node: Node, x: Expr, weight: Expr, padding: Any, layouts: None, **attrs: Any) -> Expr:
        spatial = "DHW"[5 - node.output.rank :]
        transposed = node.op == "conv_transpose"
        if not version.INFERS_CONV_SIZES:  # Relay's layout passes need them
            attrs |= {"channels": node.output.shape[1], "kernel_size": node.inputs[1].shape[2:]}
        return getattr(namespace, node.op.replace("conv", f"conv{len(spatial)}d"))(
            x,
            weight,
            padding=flat_padding(padding),
            kernel_layout=("IO" if transposed else "OI") + spatial,
            out_dtype=node.output.dtype,
            **attrs,
        )

    def pool(node: Node, x: Expr, window: Any, padding: Any, **attrs: Any) -> Expr:
        options = {key: attrs[key] for key in ("strides", "dilation")}
        if node.op == "avg_pool":
            options["count_include_pad"] = attrs["count_padding"]
        function = getattr(namespace, f"{node.op}{len(window)}d")
        return function(x, pool_size=window, padding=flat_padding(padding), **options)

    return {"conv": conv, "conv_transpose": conv, "max_pool": pool, "avg_pool": pool}


def by_name(namespace: Any, names: Sequence[str]) -> dict[str, OpWriter]:
    """Writers for ops that take the neutral operands and attributes as they are."""

    def write(node: Node, *operands: Expr, **attrs: Any) -> Expr:
        if "axes" in attrs:
            attrs["axis"] = list(attrs.pop("axes"))
        return getattr(namespace, node.op)(*operands, **attrs)

    return dict.fromkeys(names, write)
