"""The names that the user gave to a program's dimensions. PyTorch itself calls them `s77`."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import onnx
import sympy
import torch
from torch.export import ExportedProgram

from ...graph import dims, shape_constraints
from ...graph.input_shapes import Shapes
from ...graph.program import Program


def name_dimensions(inputs: Iterable[Any], exported: ExportedProgram) -> None:
    sizes = _named_sizes(exported)
    for value in inputs:
        shape = [str(sizes[str(dim)]) if str(dim) in sizes else dim for dim in value.shape]
        value.shape = type(value.shape)(shape)


def with_derived_sizes(shapes: Shapes | None, exported: ExportedProgram) -> Shapes | None:
    """Add the sizes such as `2*batch`, which to ONNX have nothing to do with `batch`."""
    if not isinstance(shapes, Mapping):
        return shapes
    given = {sympy.Symbol(str(n)): size for n, size in shapes.items() if isinstance(size, Integral)}
    found = {str(size): size.subs(given) for size in _named_sizes(exported).values()}
    return {name: int(size) for name, size in found.items() if size.is_number} | dict(shapes)


def merge_equal_sizes(graph: onnx.GraphProto, program: Program) -> bool:
    """Give one name to the inputs' sizes that must be equal. Returns whether there were any.

    Each tensor of a cache may have a length of its own, and then no two layers share a kernel.
    """
    declared = [dim for info in graph.input for dim in info.type.tensor_type.shape.dim]
    merged: dict[str, str] = {}
    for excess in (node.attrs["excess"] for node in program.main.nodes if node.op == "require"):
        pair = dims.symbols_in(excess)
        is_named_pair = len(pair) == 2 and all(map(dims.is_named, pair))
        if is_named_pair and shape_constraints.is_equality(excess, *pair):
            kept, dropped = sorted((merged.get(x.name, x.name) for x in pair), key=_users_first)
            merged = {old: kept if new == dropped else new for old, new in merged.items()}
            merged[dropped] = kept
    for dim in (dim for dim in declared if dim.dim_param in merged):
        dim.dim_param = merged[dim.dim_param]
    return bool(merged)


def _users_first(name: str) -> tuple[bool, str]:
    return bool(re.fullmatch(r"s\d+", name)), name


def _named_sizes(exported: ExportedProgram) -> dict[str, Any]:
    """Each symbolic size of an input in the user's names, by PyTorch's name for it."""
    examples = (node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder"))
    sizes = (size for example in examples for size in getattr(example, "shape", ()))
    nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    names = {}
    for node in nodes:
        known = node.shape_env.source_name_to_debug_name
        for symbol in node.expr.free_symbols:
            sources = node.shape_env.var_to_sources.get(symbol, ())
            given = (known[source.name] for source in sources if source.name in known)
            names[symbol] = sympy.Symbol(next(filter(str.isidentifier, given), symbol.name))
    return {str(node.expr): node.expr.xreplace(names) for node in nodes}
