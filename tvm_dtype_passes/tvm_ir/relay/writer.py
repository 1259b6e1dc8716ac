"""Writes a program as a Relay module."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm
from tvm import relay

from ...graph import dims
from ...graph.program import Graph, Node, Program, Tree, Value, flatten, nest
from ...lowering.relay_rewrites import block_faulty_rewrites
from ..attributes import parameter_spans, with_attributes
from ..spans import span
from ..writing import (
    Expr,
    arguments,
    blaming,
    original_attrs,
    parameters,
    paths,
    tensor_of,
    writable,
)
from .inference import infer_types
from .op_writers import WRITERS, can_write, int64, restated
from .reader import DIM_NAMES, type_of


def write(program: Program) -> tvm.IRModule:
    program = block_faulty_rewrites(writable(program, can_write))
    module = program.origin.clone() if program.origin else tvm.IRModule()
    known = {variable.name_hint: variable for variable in module.get_global_vars()}
    names = {name: known.get(name) or relay.GlobalVar(name) for name in program.functions}
    for name, graph in program.functions.items():
        function = _Writer(program, names).function(graph, annotated=name not in program.entries)
        if name in program.entries:
            function = _with_dim_names(with_attributes(function, program, name), graph)
        module[names[name]] = function
    return infer_types(module)


def _with_dim_names(function: Any, graph: Graph) -> Any:
    names = {
        value.name: [str(dim) if dims.is_named(dim) else "" for dim in value.shape]
        for value in graph.inputs
        if any(map(dims.is_named, value.shape))
    }
    return function.with_attr(DIM_NAMES, names) if names else function


def write_with_sizes(program: Program, sizes: Mapping[dims.Symbol, dims.Dim]) -> tvm.IRModule:
    """Write with `sizes` for the symbols of the inputs. Type inference does the rest."""
    for graph in program.entry_graphs():
        for value in graph.values():
            value.shape = dims.substitute(value.shape, sizes)
        for node in graph.walk():
            node.attrs = dims.substitute(node.attrs, sizes)
    return write(program)


def write_alone(program: Program) -> tvm.IRModule:
    """Write with only those kernels and functions of its source that `main` calls."""
    return relay.transform.RemoveUnusedFunctions()(write(program))


class _Writer:
    def __init__(self, program: Program, names: dict[str, Any]) -> None:
        self.program, self.names = program, names
        self.exprs: dict[Value, Expr] = {}
        # For each symbol, how to compute it from the tensor that defines it.
        self.symbols: ChainMap[dims.Symbol, Callable[[], Expr]] = ChainMap()

    def function(self, graph: Graph, annotated: bool) -> Any:
        variables = []
        for (name, tree), note in zip(parameters(graph), parameter_spans(graph)):
            variables.append(relay.Var(name, type_of(tree), note))
            self._unpack(variables[-1], tree)
        body = self._checked(graph, nest(graph.output_layout, self._results(graph), relay.Tuple))
        # Inference needs the result's type to get round a recursion.
        result = type_of(nest(graph.output_layout, graph.outputs)) if annotated else None
        return relay.Function(variables, body, result, attrs=getattr(graph.origin, "attrs", None))

    def _results(self, graph: Graph) -> list[Expr]:
        self.symbols = self.symbols.new_child()
        # Only our own back end can test a need in Relay, and it has made those into size checks.
        for node in (node for node in graph.nodes if node.op != "require"):
            with blaming(node):
                self._node(node)
        self.symbols = self.symbols.parents
        return list(map(self._expr, graph.outputs))

    def _checked(self, graph: Graph, body: Expr) -> Expr:
        """Make the body wait for the size checks, since Relay runs only what the result needs."""
        for node in (node for node in reversed(graph.nodes) if node.op == "size_check"):
            passed, result = relay.var("passed"), relay.var("result")
            body = relay.Let(result, body, relay.If(passed, result, result))
            body = relay.Let(passed, self.exprs[node.output], body)
        return body

    def _if(self, node: Node, condition: Expr, layout: Tree[None]) -> Expr:
        def as_result(expr: Expr, value: Value, result: Value) -> Expr:
            if all(m == n or not isinstance(m, int) for m, n in zip(value.shape, result.shape)):
                return expr
            # Relay would take this arm's size for both, so hide it behind what it cannot fold.
            sizes = relay.shape_of(expr, "int64")
            hidden = relay.reshape(expr, relay.where(condition, sizes, sizes), allowzero=True)
            return restated(hidden, result.shape)

        def branch(arm: Graph) -> Expr:
            results = map(as_result, self._results(arm), arm.outputs, node.outputs)
            return self._checked(arm, nest(layout, results, relay.Tuple))

        return relay.If(condition, *map(branch, node.regions))

    def _expr(self, value: Value) -> Expr:
        if value not in self.exprs:
            self.exprs[value] = relay.Constant(tensor_of(value), span(value))
        return self.exprs[value]

    def _node(self, node: Node) -> None:
        operands = [self._expr(value) for value in node.inputs]
        layout: Tree[None] = None if len(node.outputs) == 1 else (None,) * len(node.outputs)
        if node.origin:
            inputs = arguments(node.origin.arguments, operands, relay.Tuple)
            expr = relay.Call(node.origin.expr.op, inputs, original_attrs(node))
            layout = node.origin.results
        elif node.op == "if":
            expr = self._if(node, operands[0], layout)
        elif node.op == "call":
            callee = self.program.functions[node.attrs["function"]]
            inputs = arguments(callee.input_layout, operands, relay.Tuple)
            expr, layout = self.names[node.attrs["function"]](*inputs), callee.output_layout
        else:
            if node.op == "bind":
                self._define(node.attrs["symbols"], lambda: operands[0])
            expr = WRITERS[node.op](node, *operands, **dims.map_symbolic(node.attrs, self._size))
        if layout is None and isinstance(expr, relay.Call) and expr not in operands:
            expr = relay.Call(expr.op, expr.args, expr.attrs, span=span(node.output))
        self._unpack(expr, nest(layout, node.outputs))

    def _unpack(self, expr: Expr, tree: Tree[Value]) -> None:
        """Bind the values of `tree` to the parts of `expr`."""
        for value, path in zip(flatten(tree), paths(tree)):
            part = expr
            for index in path:
                part = relay.TupleGetItem(part, index, span(value))
            self.exprs[value] = part
            self._define(value.shape, functools.partial(relay.shape_of, part, "int64"))

    def _define(self, sizes: Iterable[dims.Dim], vector: Callable[[], Expr]) -> None:
        for at, size in enumerate(sizes):
            if dims.is_symbol(size) and size not in self.symbols:
                self.symbols[size] = functools.cache(lambda i=at: relay.take(vector(), int64(i), 0))

    def _size(self, dim: dims.Dim) -> Expr:
        return dims.translate(
            dim,
            lambda leaf: int64(leaf) if isinstance(leaf, int) else self.symbols[leaf](),
            lambda op, a, b: getattr(relay, op)(a, b),
        )
