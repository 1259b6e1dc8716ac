"""Writes a program as a Relax module."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from ...errors import Error
from ...graph import dims
from ...graph.graph import OBJECT, Graph, Node, Program, Tree, Value, flatten, nest
from ...ops.signatures import signature
from .. import version
from ..reading import declared_dtype, is_retyped, span
from ..writing import Expr, arguments, parameters, paths, spellable, with_output_names
from .reader import fields, plain
from .sizes import Sizes
from .spellings import SPELLINGS, can_spell


def write(program: Program) -> tvm.IRModule:
    program = spellable(program, can_spell)
    module = program.origin.module.clone() if program.origin else tvm.IRModule()
    names = {name: tvm.ir.GlobalVar(name) for name in program.functions}
    writers = {name: _Writer(program, name, names) for name in program.functions}
    for name, writer in writers.items():
        relax.expr._update_type(names[name], writer.function_type())
        if program.origin:
            del module[name]
    for name, writer in writers.items():
        module[names[name]] = writer.function()
    return module


class _Writer:
    """Writes one function. Its builder only infers types: we lay out the blocks ourselves."""

    def __init__(self, program: Program, name: str, names: dict[str, Any]) -> None:
        self.program, self.name, self.names = program, name, names
        self.graph = program.functions[name]
        self.sizes = Sizes(program.origin.sizes if program.origin else None)
        self.builder = relax.BlockBuilder()
        self.exprs: dict[Value, Expr] = {}
        self.bindings: list[
            tuple[Any, bool]
        ] = []  # each with whether it may be in a dataflow block
        self.parameters = [
            relax.Var(name, self._type(tree)) for name, tree in parameters(self.graph)
        ]
        self.pure = self.graph.origin.is_pure if self.graph.origin else True
        self.escaping = _escaping(self.graph)

    def _type(self, tree: Tree, known: set[dims.Symbol] | None = None) -> Any:
        """The type of some values, without their shape where it has symbols that are not `known`."""
        if isinstance(tree, tuple):
            return tvm.ir.TupleType([self._type(part, known) for part in tree])
        declared = getattr(tree.origin, "ty", None)
        if tree.dtype == OBJECT or isinstance(declared, relax.ShapeType):
            return declared or relax.AnyType()
        device = getattr(declared, "vdevice", None)
        if known is not None and not dims.symbols_in(tree.shape) <= known:
            return relax.TensorType(None, tree.dtype, device, tree.rank)
        return relax.TensorType(list(map(self.sizes.write, tree.shape)), tree.dtype, device)

    def function_type(self) -> Any:
        known = dims.symbols_in([value.shape for value in self.graph.inputs])
        result = self._type(nest(self.graph.output_layout, self.graph.outputs), known)
        return relax.FuncType([parameter.ty for parameter in self.parameters], result, self.pure)

    def function(self) -> Any:
        self.builder.begin_scope(self.parameters)
        trees = nest(self.graph.input_layout, self.graph.inputs)
        for parameter, tree in zip(self.parameters, trees):
            self._unpack(parameter, tree, in_dataflow=False)
        body = self._body(self.graph, self.graph.output_layout)
        self.builder.end_scope()
        attrs = self.graph.origin.attrs if self.graph.origin else None
        function = relax.Function(self.parameters, body, None, self.pure, attrs)
        if self.name != self.program.entry:
            return function
        function = function if attrs is not None else function.with_attr("global_symbol", self.name)
        return with_output_names(function, self.program.output_names)

    def _body(self, graph: Graph, layout: Tree) -> Expr:
        for node in graph.nodes:
            try:
                self._node(node)
            except (RuntimeError, TypeError, ValueError) as error:
                raise Error(f"{node} on {node.inputs}: {str(error).strip()}") from error
        result = nest(layout, map(self._expr, graph.outputs), relax.Tuple)
        blocks = [
            (relax.DataflowBlock if in_dataflow else relax.BindingBlock)([b for b, _ in run])
            for in_dataflow, run in itertools.groupby(self.bindings, key=lambda pair: pair[1])
        ]
        return self.builder.normalize(relax.SeqExpr(blocks, result))

    def _expr(self, value: Value) -> Expr:
        if value not in self.exprs:
            tensor = version.to_tensor(value.constant) if value.origin is None else value.origin
            self.exprs[value] = version.relax_constant(tensor, span(value))
        return self.exprs[value]

    def _node(self, node: Node) -> None:
        operands = [self._expr(value) for value in node.inputs]
        layout: Tree = None if len(node.outputs) == 1 else (None,) * len(node.outputs)
        if node.origin:
            expr, layout = self._as_before(node, operands), node.origin.results
        elif node.op == "if":
            expr = relax.If(operands[0], *(self._branch(arm, layout) for arm in node.regions))
        elif node.op == "call":
            callee = self.program.functions[node.attrs["function"]]
            inputs = arguments(callee.input_layout, operands, relax.Tuple)
            expr, layout = self.names[node.attrs["function"]](*inputs), callee.output_layout
        elif node.op == "bind":
            self._bind_symbols(operands[0], node.attrs["symbols"])
            expr = operands[0]
        elif node.op in ("identity", "barrier"):
            expr = operands[0]
        else:
            attrs = {key: self._attribute(attr) for key, attr in node.attrs.items()}
            expr = SPELLINGS[node.op](node, *self._aligned(node, operands), **attrs)
        if layout is None and isinstance(expr, relax.Call):
            expr = relax.Call(expr.op, expr.args, expr.attrs, expr.ty_args, span(node.output))
        self._unpack(expr, nest(layout, node.outputs), _may_be_in_dataflow(node))

    def _as_before(self, node: Node, operands: Sequence[Expr]) -> Expr:
        call = node.origin.expr
        if not isinstance(call, relax.Call):
            return call
        attrs = call.attrs
        if is_retyped(node):
            before = fields(attrs)
            if changes := declared_dtype(node, {k: plain(v) for k, v in before.items()}):
                kind = type(attrs).__tvm_ffi_type_info__.type_key
                attrs = tvm.ir.make_node(kind, **before | changes)
        inputs = arguments(node.origin.arguments, operands, relax.Tuple)
        return relax.Call(call.op, inputs, attrs, call.ty_args)

    def _attribute(self, attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(self._attribute, attr))
        return self.sizes.write(attr) if dims.symbols_in(attr) else attr

    def _branch(self, region: Graph, layout: Tree) -> Expr:
        outer, self.bindings = self.bindings, []
        body = self._body(region, layout)
        self.bindings = outer
        return body

    def _bind_symbols(self, sizes: Expr, symbols: Sequence[dims.Symbol]) -> None:
        if not isinstance(sizes.ty, relax.ShapeType):
            sizes = self._bind(relax.op.tensor_to_shape(sizes), "shape", False)
        self._bind(sizes, "shape", False, relax.ShapeType(list(map(self.sizes.write, symbols))))

    def _aligned(self, node: Node, operands: Sequence[Expr]) -> Iterator[Expr]:
        """Relax broadcasts only sizes that it knows to be 1 or equal, so decide the rest at run time."""
        for value, expr in zip(node.inputs, operands):
            shape = value.shape
            if node.op == "matmul":
                shape, wanted = (
                    shape[:-2],
                    node.output.shape[: max(v.rank for v in node.inputs) - 2],
                )
            elif signature(node.op).kind == "elementwise" or node.op in ("where", "broadcast_to"):
                wanted = node.output.shape
            else:
                shape = wanted = ()
            for axis, (size, full) in enumerate(zip(shape, wanted[len(wanted) - len(shape) :])):
                if size != full and not isinstance(size, int):
                    expr = self._stretch(expr, axis, self.sizes.write(size), self.sizes.write(full))
            yield expr

    def _stretch(self, expr: Expr, axis: int, size: Expr, full: Expr) -> Expr:
        shape = list(expr.ty.shape.values)
        shape[axis] = tirx.Select(tirx.EQ(size, tirx.IntImm("int64", 1)), size, full)
        self._bind(expr, "checked", True, relax.TensorType(shape, expr.ty.dtype))
        positions = self._bind(relax.op.arange(0, full, 1, "int64"), "positions", True)
        positions = self._bind(positions, "positions", True, relax.TensorType([full], "int64"))
        return self._bind(relax.op.take(expr, positions, axis, "clip"), "stretched", True)

    def _unpack(self, expr: Expr, tree: Tree, in_dataflow: bool) -> None:
        """Bind the values of `tree` to the parts of `expr`."""
        values = flatten(tree)
        is_alias = isinstance(expr, relax.Var) and not any(map(_is_barrier, values))
        if isinstance(tree, tuple) and not is_alias:
            expr = self._bind(expr, "tuple", in_dataflow)
        for value, path in zip(values, paths(tree)):
            part = expr
            for index in path:
                outer = (
                    part if isinstance(part, relax.Var) else self._bind(part, "tuple", in_dataflow)
                )
                part = relax.TupleGetItem(outer, index, span(value))
            part = self._normal(part, in_dataflow)
            restated = None if self._has_type_of(part, value) else self._type(value)
            if (
                path
                or not is_alias
                or (value in self.escaping
                and isinstance(part, relax.DataflowVar))
            ):
                part = self._bind(
                    part, value.name, in_dataflow, escapes=value in self.escaping and not restated
                )
            if restated:
                part = self._bind(part, value.name, in_dataflow, restated, value in self.escaping)
            self.exprs[value] = part

    def _has_type_of(self, expr: Expr, value: Value) -> bool:
        ty = expr.ty
        if value.dtype == OBJECT or isinstance(ty, relax.ShapeType):
            return True
        if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
            return False
        return tuple(map(self.sizes.read, ty.shape.values)) == value.shape and ty.dtype is not None

    def _normal(self, expr: Expr, in_dataflow: bool) -> Expr:
        """`expr` with its type, and with variables in the place of any calls inside it."""

        def leaf(part: Expr) -> Expr:
            if isinstance(part, relax.Call):
                return self._bind(part, "lv", in_dataflow)
            return (
                relax.Tuple(list(map(leaf, part.fields))) if isinstance(part, relax.Tuple) else part
            )

        if isinstance(expr, relax.Tuple):
            expr = leaf(expr)
        elif isinstance(expr, relax.Call) and any(isinstance(x, relax.Call) for x in expr.args):
            expr = relax.Call(
                expr.op, list(map(leaf, expr.args)), expr.attrs, expr.ty_args, expr.span
            )
        return self.builder.normalize(expr)

    def _bind(
        self, expr: Expr, name: str, in_dataflow: bool, ty: Any = None, escapes: bool = False
    ) -> Expr:
        """Add a binding, which checks the type at run time if one is given."""
        expr = self._normal(expr, in_dataflow)
        kind = relax.DataflowVar if in_dataflow and not escapes else relax.Var
        variable = kind(re.sub(r"\W", "_", name), expr.ty if ty is None else ty)
        binding = (
            relax.VarBinding(variable, expr) if ty is None else relax.MatchCast(variable, expr, ty)
        )
        self.bindings.append((binding, in_dataflow))
        return variable


def _is_barrier(value: Value) -> bool:
    return value.producer is not None and value.producer.op == "barrier"


def _may_be_in_dataflow(node: Node) -> bool:
    """TVM fuses only inside a dataflow block, so a barrier is a binding between two."""
    return node.pure and node.op not in ("if", "call", "barrier", "bind")


def _escaping(graph: Graph) -> set[Value]:
    """The values that are used outside the block that defines them."""
    escaping = set(graph.outputs)
    for in_dataflow, run in itertools.groupby(graph.nodes, _may_be_in_dataflow):
        nodes = list(run)
        local = {value for node in nodes for value in node.outputs} if in_dataflow else set()
        escaping.update(value for node in nodes for value in node.uses() if value not in local)
        escaping.update(*(_escaping(region) for node in nodes for region in node.regions))
    return escaping
