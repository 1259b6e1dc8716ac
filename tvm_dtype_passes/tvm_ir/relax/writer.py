"""Writes a program as a Relax module."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from ...graph import dims
from ...graph.program import OBJECT, Graph, Names, Node, Program, Tree, Value, nest
from ...graph.signatures import Trait
from ...lowering.requirements import requirements_first
from .. import version
from ..attributes import parameter_spans, with_attributes
from ..reading import is_ordinary
from ..spans import span
from ..writing import Expr, arguments, blaming, original_attrs, parameters, tensor_of, writable
from .alignment import aligned
from .blocks import Blocks, escaping, has_shape, is_dataflow
from .branches import has_intermediates, outline
from .op_writers import WRITERS, can_write
from .sizes import Sizes
from .weights import with_weights


def write(program: Program) -> tvm.IRModule:
    program = requirements_first(writable(program, can_write))
    module = program.origin.module.clone() if program.origin else tvm.IRModule()
    names = {name: tvm.ir.GlobalVar(name) for name in program.functions}
    for old, function in module.functions_items():
        if is_ordinary(relax, function):
            del module[old]
    writers = {name: _Writer(program, name, names, module) for name in program.functions}
    for name, writer in writers.items():
        relax.expr._update_type(names[name], writer.function_type())
    for name, writer in writers.items():
        module[names[name]] = writer.function()
    return module


def write_with_sizes(program: Program, sizes: Mapping[dims.Symbol, dims.Dim]) -> tvm.IRModule:
    """Write with `sizes` in the place of the symbols of the inputs."""
    module, write_size = program.origin.module.clone(), program.origin.sizes.write
    for name in program.entries:
        own = dims.symbols_in([value.shape for value in program.functions[name].inputs])
        bound = {write_size(symbol): write_size(n) for symbol, n in sizes.items() if symbol in own}
        module[name] = module[name].bind_symbolic_vars(bound)
    return module


def write_alone(program: Program) -> tvm.IRModule:
    """Write with only those kernels and functions of its source that `main` calls."""
    module = write(program)
    for name, function in module.functions_items():
        if name.name_hint != "main":
            module[name] = function.without_attr("global_symbol")
    return relax.transform.DeadCodeElimination()(module)


class _Writer:
    """Writes one function."""

    def __init__(self, program: Program, name: str, names: dict[str, Any], module: Any) -> None:
        self.program, self.name, self.names, self.module = program, name, names, module
        self.graph = graph = program.functions[name]
        self.sizes = Sizes(program.origin.sizes if program.origin else None)
        self.blocks = Blocks(relax.BlockBuilder())
        self.exprs: dict[Value, Expr] = {}
        self.parameters = [
            relax.Var(name, self._type(tree), note)
            for (name, tree), note in zip(parameters(graph), parameter_spans(graph))
        ]
        self.pure = graph.origin.is_pure if graph.origin else True
        self.escaping = escaping(graph)

    def function_type(self) -> Any:
        known = dims.symbols_in([value.shape for value in self.graph.inputs])
        result = self._type(nest(self.graph.output_layout, self.graph.outputs), known)
        return relax.FuncType([parameter.ty for parameter in self.parameters], result, self.pure)

    def function(self) -> Any:
        self.blocks.builder.begin_scope(self.parameters)
        trees = nest(self.graph.input_layout, self.graph.inputs)
        for parameter, tree in zip(self.parameters, trees):
            self._unpack(parameter, tree)
        body = self._body(self.graph, self.graph.output_layout)
        self.blocks.builder.end_scope()
        attrs = self.graph.origin.attrs if self.graph.origin else None
        function = relax.Function(self.parameters, body, None, self.pure, attrs)
        if attrs is None and self.name == self.program.entry:
            function = function.with_attr("global_symbol", self.name)
        return with_attributes(with_weights(function, self.graph), self.program, self.name)

    def _body(self, graph: Graph, layout: Tree[None]) -> Expr:
        for node in graph.nodes:
            with blaming(node):
                self._node(node)
        self.blocks.in_dataflow = False
        return self.blocks.finish(nest(layout, map(self._operand, graph.outputs), relax.Tuple))

    def _branch(self, region: Graph, layout: Tree[None]) -> Expr:
        outer, self.blocks = self.blocks, Blocks(self.blocks.builder)
        body = self._body(region, layout)
        if has_intermediates(region):
            taken = {*self.names, *(found.name_hint for found in self.module.get_global_vars())}
            name = Names(taken).free(f"{self.name}_branch")
            call = outline(body, all(node.pure for node in region.nodes), name, self.module)
            self.blocks = Blocks(outer.builder)
            body = self.blocks.finish(self.blocks.bind(call, "branch"))
        self.blocks = outer
        return body

    def _expr(self, value: Value) -> Expr:
        if value not in self.exprs:
            self.exprs[value] = version.relax_constant(tensor_of(value), span(value))
        return self.exprs[value]

    def _operand(self, value: Value) -> Expr:
        if value.constant is not None and not value.constant.size:  # the VM cannot load one
            return self.blocks.bind(relax.op.zeros(value.shape, value.dtype))
        scalar = value.constant if (value.dtype, value.rank) == ("uint64", 0) else None
        if version.HAS_UINT64_IMMEDIATES or scalar is None or scalar < 2**63:
            return self._expr(value)
        # Lowering would make an immediate of this scalar, and 0.26 has none past int64.
        vector = version.relax_constant(version.to_tensor(scalar.reshape(1)), span(value))
        return self.blocks.bind(relax.op.reshape(vector, ()))

    def _node(self, node: Node) -> None:
        self.blocks.in_dataflow = is_dataflow(node)
        if node.op == "require":  # the VM tests a shape against its type
            excess = tirx.max(self.sizes.write(node.attrs["excess"]), 0)
            shape = self.blocks.bind(relax.ShapeExpr([excess]), "excess")
            self.blocks.bind(shape, node.described, relax.ShapeType([0]))
            return
        operands = list(map(self._operand, node.inputs))
        layout: Tree[None] = None if len(node.outputs) == 1 else (None,) * len(node.outputs)
        if node.origin:
            expr, layout = _original_call(node, operands), node.origin.results
        elif node.op == "if":
            expr = relax.If(operands[0], *(self._branch(arm, layout) for arm in node.regions))
        elif node.op == "call":
            callee = self.program.functions[node.attrs["function"]]
            inputs = arguments(callee.input_layout, operands, relax.Tuple)
            expr, layout = self.names[node.attrs["function"]](*inputs), callee.output_layout
        elif node.op == "bind":
            expr = operands[0]
            self._bind_symbols(expr, node.attrs["symbols"])
        else:
            attrs = dims.map_symbolic(node.attrs, self.sizes.write)
            operands = list(aligned(node, operands, self.blocks, self.sizes))
            expr = WRITERS[node.op](node, *operands, **attrs)
        if layout is None and isinstance(expr, relax.Call):
            expr = relax.Call(expr.op, expr.args, expr.attrs, expr.ty_args, span(node.output))
        self._unpack(expr, nest(layout, node.outputs))

    def _bind_symbols(self, sizes: Expr, symbols: Sequence[dims.Symbol]) -> None:
        if not isinstance(sizes.ty, relax.ShapeType):
            sizes = self.blocks.bind(relax.op.tensor_to_shape(sizes), "shape")
        self.blocks.bind(sizes, "shape", relax.ShapeType(list(map(self.sizes.write, symbols))))

    def _unpack(self, expr: Expr, tree: Tree[Value]) -> None:
        """Bind the values of `tree` to the parts of `expr`."""
        if isinstance(tree, Value):
            self.exprs[tree] = self._variable(expr, tree)
            return
        whole = expr if isinstance(expr, relax.Var) else self.blocks.bind(expr, "tuple")
        for index, part in enumerate(tree):
            name = span(part) if isinstance(part, Value) else None
            self._unpack(relax.TupleGetItem(whole, index, name), part)

    def _variable(self, expr: Expr, value: Value) -> Expr:
        """A variable for `value`, with our shape for it where TVM infers another or none."""
        expr, escapes = self.blocks.normalize(expr), value in self.escaping
        is_bound = isinstance(expr, relax.Var)
        if not self._has_type_of(expr, value):
            expr = expr if is_bound else self.blocks.bind(expr, value.name)
            return self.blocks.bind(expr, value.name, self._type(value), escapes)
        is_out_of_scope = escapes and isinstance(expr, relax.DataflowVar)
        if is_bound and not is_out_of_scope and not value.made_by("barrier"):
            return expr
        return self.blocks.bind(expr, value.name, escapes=escapes)

    def _has_type_of(self, expr: Expr, value: Value) -> bool:
        ty = expr.ty
        if value.dtype == OBJECT or isinstance(ty, relax.ShapeType):
            return True
        if not has_shape(ty):
            return False
        return tuple(map(self.sizes.read, ty.shape.values)) == value.shape and ty.dtype is not None

    def _type(self, tree: Tree[Value], known: set[dims.Symbol] | None = None) -> Any:
        """The type of some values. A shape is left out if it has symbols that are not `known`."""
        if isinstance(tree, tuple):
            return tvm.ir.TupleType([self._type(part, known) for part in tree])
        declared = getattr(tree.origin, "ty", None)
        if tree.dtype == OBJECT or isinstance(declared, relax.ShapeType):
            return declared or relax.AnyType()
        device = getattr(declared, "vdevice", None)
        if known is not None and not dims.symbols_in(tree.shape) <= known:
            return relax.TensorType(None, tree.dtype, device, tree.rank)
        return self.sizes.tensor_type(tree.dtype, tree.shape, device)


def _as_shape_if_it_was(argument: Expr, before: Expr) -> Expr:
    """Make a shape again of an int64 vector that a rewrite has put in a shape's place."""
    is_lost = isinstance(before.ty, relax.ShapeType) and isinstance(argument.ty, relax.TensorType)
    return relax.op.tensor_to_shape(argument) if is_lost else argument


def _original_call(node: Node, operands: Sequence[Expr]) -> Expr:
    call = node.origin.expr
    if not isinstance(call, relax.Call):
        return call
    inputs = arguments(node.origin.arguments, operands, relax.Tuple)
    inputs = list(map(_as_shape_if_it_was, inputs, call.args))
    types = call.ty_args
    if node.has(Trait.CACHE) and node.output.dtype != OBJECT:
        types = [relax.TensorType(types[0].shape, node.output.dtype)]
    return relax.Call(call.op, inputs, original_attrs(node), types)
