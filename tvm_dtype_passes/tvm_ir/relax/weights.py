"""Relax's ways to keep weights beside a function.

The parameters after the attribute `num_input` are weights. The attribute `params` may hold their
values, and they may be packed into one tuple.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tvm import relax

from ...graph.dims import Shape
from ...graph.program import CONVERTED_WEIGHTS, Graph, Value, flatten, nest
from .. import version


class _Pack(NamedTuple):
    parts: tuple[Value, ...]
    names: dict[int, str]  # of the parts that its function unpacks
    is_named: bool  # whether those are all that the function uses


def mark_weights(graphs: Iterable[Graph]) -> None:
    packs = []
    for graph in graphs:
        function, trees = graph.origin, nest(graph.input_layout, graph.inputs)
        first = int(function.attrs.get("num_input", len(trees)))
        for value in flatten(trees[first:]):
            value.is_weight = True
        for value, tensor in zip(graph.inputs[::-1], list(function.attrs.get("params", ()))[::-1]):
            value.is_weight, value.load = True, functools.partial(version.view, tensor)
        for variable, parts in zip(list(function.params)[first:], trees[first:]):
            if isinstance(parts, tuple) and all(isinstance(part, Value) for part in parts):
                for part in parts:
                    part.packed_in = str(variable.name)
                names = dict(_unpacked_names(function, variable))
                used = {*graph.outputs, *(value for node in graph.nodes for value in node.uses())}
                is_named = all(i in names for i, part in enumerate(parts) if part in used)
                packs.append(_Pack(parts, names, is_named))
    for group in _grouped(packs):
        for index, name in _shortest_names(group).items():
            for pack in group:
                pack.parts[index].name = name


def _grouped(packs: Iterable[_Pack]) -> list[list[_Pack]]:
    """Group the packs that are one, as several functions take it."""
    groups: list[list[_Pack]] = []
    for pack in sorted(packs, key=lambda pack: sum(map(len, pack.names.values()))):
        if group := next((group for group in groups if _are_one([*group, pack])), None):
            group.append(pack)
        else:
            groups.append([pack])
    return groups


def _are_one(packs: list[_Pack]) -> bool:
    """Whether the parts agree in types and names. `nn` gives every pack itself the same name."""
    types = {tuple((v.packed_in, v.dtype, _fixed(v.shape)) for v in pack.parts) for pack in packs}
    shortest = _shortest_names(packs)
    names = (item for pack in packs for item in pack.names.items())
    agree = all(re.fullmatch(rf"{re.escape(shortest[i])}(_?\d+)?", name) for i, name in names)
    return len(types) == 1 and agree and all(pack.is_named for pack in packs)


def _fixed(shape: Shape) -> tuple[int | None, ...]:
    return tuple(dim if isinstance(dim, int) else None for dim in shape)


def _shortest_names(packs: list[_Pack]) -> dict[int, str]:
    """Find the model's own names, to which TVM may have added a number to make them unique."""
    named = (item for pack in packs for item in pack.names.items())
    return dict(sorted(named, key=lambda item: -len(item[1])))


def share_notes(graphs: Mapping[str, Graph]) -> None:
    """Copy the weights' notes to the function that `LiftTransformParams` has moved them to."""
    for name, graph in graphs.items():
        for source, old in graphs.items():
            notes = old.attributes.get(CONVERTED_WEIGHTS)
            if notes and name in ("transform_params", f"{source}_transform_params"):
                own = graph.attributes.get(CONVERTED_WEIGHTS, {})
                graph.attributes[CONVERTED_WEIGHTS] = notes | own


def _unpacked_names(function: Any, pack: Any) -> Iterator[tuple[int, str]]:
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        item = binding.value
        if isinstance(item, relax.TupleGetItem) and item.tuple_value.same_as(pack):
            yield item.index, str(binding.var.name)


def with_weights(function: Any, graph: Graph) -> Any:
    """Bring the attributes `num_input` and `params` into line with the graph's inputs."""
    attrs = function.attrs
    if "num_input" in attrs:
        before = {str(p.name) for p in list(graph.origin.params)[: int(attrs["num_input"])]}
        count = sum(str(parameter.name) in before for parameter in function.params)
        function = function.with_attr("num_input", count)
    if "params" in attrs:
        attached = {str(p.name) for p in list(graph.origin.params)[::-1][: len(attrs["params"])]}
        arrays = (value.array() for value in graph.inputs if value.name in attached)
        function = function.with_attr("params", list(map(version.to_tensor, arrays)))
    return function
