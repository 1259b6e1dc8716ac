"""Makes a program test its sizes and its indices before any op relies on them."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from .. import dtypes
from ..errors import require
from ..graph import dims, shape_constraints
from ..graph.builder import Builder, checking_shapes, constant, op, repeat, symbols_of
from ..graph.casts import cast
from ..graph.dims import Dim
from ..graph.indexing import slice_axis
from ..graph.plan import Plan
from ..graph.program import Graph, Node, Program, Value, defined_symbols
from ..graph.shapes import constrain_call
from ..graph.signatures import Trait


def with_sizes_required(program: Program) -> Program:
    """Add the needs of the nodes that were read from a module, which keeps none of its own."""

    def stated(node: Node, *operands: Value) -> list[Value]:
        with checking_shapes():
            shapes = [value.shape for value in node.inputs]
            constrain_call(node.op, shapes, node.output.shape, node.attrs)
        return repeat(node, operands, [value.dtype for value in node.outputs])

    symbolic = (
        node
        for node in program.walk()
        if node.outputs and node.kind not in ("control", "opaque")
        if not all(dims.is_static(value.shape) for value in node.tensors)
    )
    return Plan(replaced=dict.fromkeys(symbolic, stated)).apply(program)


def with_inputs_required(program: Program) -> Program:
    """Test that inputs which share a symbol have one size. Relay's VM does not."""
    tested = {name: _testing_inputs(program.functions[name]) for name in program.entries}
    return dataclasses.replace(program, functions=program.functions | tested)


def _testing_inputs(graph: Graph) -> Graph:
    """Test all the sizes in one "bind", and so in one kernel, since Relay is slow on many."""
    seen: set[Dim] = set()
    repeats = []
    for value in graph.inputs:
        for axis, dim in enumerate(value.shape):
            if dims.is_symbol(dim) and dim in seen:
                repeats.append((value, axis))
            seen.add(dim)
    if not repeats:
        return graph
    actual = {value: tuple(dims.fresh() for _ in value.shape) for value, _ in repeats}
    with Builder() as builder:
        sizes = op.concat(*(op.shape_of(value, dtype="int64") for value in actual), axis=0)
        op.bind(sizes, symbols=tuple(size for shape in actual.values() for size in shape))
        with checking_shapes():
            for x, axis in repeats:
                problem = "{!r} takes the shape {}"
                shape_constraints.equal(actual[x][axis], x.shape[axis], problem, x.name, x.shape)
    return dataclasses.replace(graph, nodes=[*builder.nodes, *graph.nodes])


def with_indices_required(program: Program) -> Program:
    """Put a "require_indices" before each gather and scatter that could reach too far."""

    def is_open(node: Node) -> bool:
        if node.op == "take":
            return node.attrs["mode"] == "raise"
        return node.has(Trait.INDEXED) and bool(node.origin)  # ours have had theirs tested

    return Plan(replaced=dict.fromkeys(filter(is_open, program.walk()), _tested)).apply(program)


def _tested(node: Node, x: Value, indices: Value, *updates: Value) -> list[Value]:
    if node.op == "gather_nd":
        axis = 0 if node.attrs["components_first"] else indices.rank - 1
        sizes = x.shape[node.attrs["batch_dims"] :][: indices.shape[axis]]
        parts = (_in_range(node, slice_axis(indices, axis, i, 1), n) for i, n in enumerate(sizes))
        indices = op.concat(*parts, axis=axis)
    else:
        axis = node.attrs["axis"]
        indices = _in_range(node, indices, dims.size(x.shape) if axis is None else x.shape[axis])
    if node.op == "take" and 0 in x.shape and 0 not in indices.shape:
        # The indices are all that is left to look at.
        nothing = cast(op.sum(indices, axes=tuple(range(indices.rank))), x.dtype)
        return [op.broadcast_to(nothing, shape=node.output.shape)]
    if node.op == "take":
        result = Value(x.dtype, node.output.shape)
        node = dataclasses.replace(node, attrs=node.attrs | {"mode": "clip"}, outputs=[result])
    return repeat(node, [x, indices, *updates], [node.output.dtype])


def _in_range(node: Node, indices: Value, size: Dim) -> Value:
    if indices.constant is None or not isinstance(size, int):
        widening = indices.made_by("cast")
        given = widening.inputs[0] if widening and widening.is_our_cast else indices
        indices = op.minimum(given, 2**63 - 1) if given.dtype == "uint64" else indices
        return op.require_indices(cast(indices, "int64"), size=size)
    array: Any = dtypes.convert(indices.constant, "int64")
    outside = array[(array < -size) | (array >= size)]
    require(not outside.size, f"{node.described}: the index {outside[:1]} lies outside {size}")
    return constant(array % max(size, 1))


def requirements_first(program: Program) -> Program:
    """Move each "require" node to where its sizes become known, so that they stand together."""
    functions = {name: _hoisted(graph, ()) for name, graph in program.functions.items()}
    return dataclasses.replace(program, functions=functions)


def _hoisted(graph: Graph, outer: Collection[dims.Symbol]) -> Graph:
    places = dict.fromkeys([*outer, *dims.symbols_in([value.shape for value in graph.inputs])], -1)
    for place, node in enumerate(graph.nodes):
        for region in node.regions:
            region.nodes = _hoisted(region, places.keys()).nodes
        places |= {symbol: place for symbol in defined_symbols(node) if symbol not in places}

    def position(item: tuple[int, Node]) -> tuple[int, int]:
        place, node = item
        if node.op != "require":
            return place, 0
        # That is later than it stood, if it is about a size that its own op defines.
        return max((places.get(symbol, place) for symbol in symbols_of(node)), default=-1), 1

    ordered = sorted(enumerate(graph.nodes), key=position)
    return dataclasses.replace(graph, nodes=[node for _, node in ordered])


def with_sizes_settled(program: Program, is_ours: Callable[[Node], bool]) -> Program:
    """Write `n` for `max(m, n)` wherever a need says that they are equal.

    A broadcast gives such a size, as when a mask meets scores, and kernels fuse only over sizes
    that are plainly the same. This changes the nodes in place, and comes last: whoever infers a
    shape afterwards gets the maximum again, and so does TVM for a node that is not ours.
    """
    for graph in program.functions.values():
        others = (node for node in graph.walk() if not is_ours(node))
        inferred = {dim for node in others for value in node.outputs for dim in value.shape}
        kept = {maximum for dim in inferred for maximum, _ in dims.maxima_in(dim)}
        settled = {
            maximum: size
            for excess in (node.attrs["excess"] for node in graph.nodes if node.op == "require")
            for maximum, size in dims.maxima_in(excess)
            if maximum not in kept and shape_constraints.is_equality(excess, maximum, size)
        }
        for node in (node for node in graph.walk() if settled and node.op != "require"):
            symbolic = {key: x for key, x in node.attrs.items() if dims.symbols_in(x)}
            node.attrs = node.attrs | {k: dims.substitute(x, settled) for k, x in symbolic.items()}
            for value in node.outputs:
                value.shape = dims.substitute(value.shape, settled)
    return program
