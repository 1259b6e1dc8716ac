"""Reads a Relax module into a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax, tirx

from ...errors import Error
from ...graph import dims, shape_constraints
from ...graph.builder import Builder, append, checking_shapes, coming_from, op
from ...graph.program import OBJECT, Graph, Node, Program, Source, Tree, Value, flatten
from ...graph.signatures import Trait
from .. import reading, version
from ..attributes import give_names, read_attributes
from ..reading import Argument, Call, Literal, Origin, Tensors, layout_of, plain, read_call
from ..spans import name_in
from .kv_cache import name_cache_ops
from .local_functions import LocalFunctions
from .op_readers import PINNED, READERS
from .sizes import Sizes
from .weights import mark_weights, share_notes


class ReadFrom(NamedTuple):
    """What a program that was read from Relax needs in order to be written again."""

    module: tvm.IRModule
    sizes: Sizes


def read(module: tvm.IRModule, with_sizes: bool = False) -> Program:
    """Read a module. Relax always says which sizes are equal, so `with_sizes` changes nothing."""
    functions = reading.ordinary_functions(relax, module)
    source = ReadFrom(module, Sizes())
    reader = _Reader(source, set(functions))
    graphs = {name: reader.function(function) for name, function in functions.items()}
    for graph in graphs.values():
        graph.is_public = "global_symbol" in graph.origin.attrs
        graph.attributes = read_attributes(graph.origin)
    mark_weights(graphs.values())
    share_notes(graphs)
    program = Program(graphs | reader.lifted, [], source)
    name_cache_ops(program)
    give_names(program)
    return program


def _is_requirement(shape: Any, ty: Any) -> bool:
    """Whether a match_cast tests that a size is 0, as we write a "require" node."""
    return isinstance(shape, Literal) and plain(getattr(ty, "values", None)) == (0,)


class _Reader:
    def __init__(self, source: ReadFrom, functions: set[str]) -> None:
        self.sizes, self.functions = source.sizes, functions
        self.local = LocalFunctions(source.module, source.sizes)
        self.lifted: dict[str, Graph] = {}
        self.bound: dict[Any, Argument] = {}
        self.constants = Tensors()

    def function(self, function: Any, captured: Sequence[Any] = ()) -> Graph:
        with Builder() as builder:
            inputs = tuple(map(self._parameter, [*function.params, *captured]))
            outputs = self._tensors(self._body(function.body))
        layouts = layout_of(inputs), layout_of(outputs)
        return Graph(flatten(inputs), builder.nodes, flatten(outputs), *layouts, origin=function)

    def _parameter(self, variable: Any) -> Tree[Value]:
        self.bound[variable] = tree = self._values(variable.ty, str(variable.name))
        if isinstance(tree, Value):
            tree.origin = variable
            if isinstance(variable.ty, relax.ShapeType) and variable.ty.values is not None:
                self._bind(tree, variable.ty)
        return tree

    def _values(self, ty: Any, name: str) -> Tree[Value]:
        """New values of a type."""
        if isinstance(ty, tvm.ir.TupleType):
            return tuple(self._values(part, f"{name}.{i}") for i, part in enumerate(ty.fields))
        if isinstance(ty, relax.ShapeType) and ty.ndim >= 0:
            return Value("int64", (ty.ndim,), name)
        if not isinstance(ty, relax.TensorType) or ty.ndim < 0 or ty.dtype is None:
            return Value(OBJECT, (), name)
        known = None if ty.shape is None else ty.shape.ty.values  # also of a variable's shape
        known = [None] * ty.ndim if known is None else known
        shape = (dims.fresh() if (dim := self.sizes.read(x)) is None else dim for x in known)
        return Value(str(ty.dtype), tuple(shape), name)

    def _body(self, body: Any) -> Argument:
        for block in body.blocks:
            for binding in block.bindings:
                in_dataflow = isinstance(block, relax.DataflowBlock)
                if not self.local.define(binding, self.bound):
                    self.bound[binding.var] = self._binding(binding, in_dataflow)
        return self._atom(body.body)

    def _binding(self, binding: Any, in_dataflow: bool) -> Argument:
        expr, ty = binding.value, binding.var.ty
        name = (not isinstance(expr, relax.Var) and name_in(expr)) or str(binding.var.name)
        if isinstance(binding, relax.MatchCast) and _is_requirement(self.bound.get(expr), ty):
            with coming_from(Source("match_cast", name)), checking_shapes():
                (excess,) = reading.meaning_of(self._atom(expr))
                shape_constraints.at_most(excess or 0, 0, "its sizes are off by {}", excess)
            return self._atom(expr)
        if isinstance(binding, relax.MatchCast):
            return self._match(self._tensors(self._expr(expr, expr.ty, name)), ty, name)
        found = self._expr(expr, ty, name)
        is_alias = isinstance(expr, relax.Var) and not in_dataflow
        if is_alias and isinstance(found, Value) and _may_need_a_barrier(found):
            return op.barrier(found)
        return found

    def _expr(self, expr: Any, ty: Any, name: str) -> Argument:
        if isinstance(expr, relax.Call):
            return self._call(expr, self._values(ty, name))
        if isinstance(expr, relax.If):
            return self._if(expr, self._values(ty, name))
        return self._atom(expr)

    def _atom(self, expr: Any) -> Argument:
        if isinstance(expr, relax.Var) and expr in self.bound:
            return self.bound[expr]
        if isinstance(expr, relax.Tuple):
            return tuple(map(self._atom, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return reading.tuple_item(self._atom(expr.tuple_value), expr)
        if (tensor := version.relax_constant_data(expr)) is not None:
            return self.constants.read(tensor, name_in(expr))
        if isinstance(expr, relax.Function):
            raise Error("a fused or external function is defined inside another: run LambdaLift")
        if isinstance(expr, relax.Var) and expr in self.local:
            raise Error(f"the function {expr.name!r} is used as a value; we follow only calls")
        if isinstance(expr, tvm.ir.GlobalVar) and expr.name_hint in self.functions:
            raise Error(f"the function {expr.name_hint!r} is used as a value; we follow only calls")
        if isinstance(expr, relax.Var) and isinstance(expr.ty, relax.TensorType | tvm.ir.TupleType):
            problem = f"nothing defines the variable {expr.name!r}"
            raise Error(f"the module is not well formed: {problem}")
        if isinstance(expr, relax.ShapeExpr):
            return Literal(expr, tuple(map(self.sizes.read, expr.values)))
        meaning = expr.value if isinstance(expr, tirx.FloatImm) else self.sizes.read(expr)
        return Literal(expr, meaning)

    def _tensors(self, tree: Argument) -> Tree[Value]:
        """The tree with a value for each literal, where nothing else will do."""
        if isinstance(tree, tuple):
            return tuple(map(self._tensors, tree))
        if isinstance(tree, Literal):
            (value,) = flatten(self._values(tree.expr.ty, ""))
            origin = Origin(tree.expr, (), None, [value.dtype])
            name = "size" if isinstance(tree.expr, relax.ShapeExpr) else "relax.literal"
            append(Node(name, [], [value], {"dim": tree.meaning}, origin=origin, pinned=True))
            return value
        return tree

    def _match(self, tree: Tree[Value], ty: Any, name: str) -> Tree[Value]:
        if isinstance(tree, tuple):
            return tuple(self._match(part, field, name) for part, field in zip(tree, ty.fields))
        if isinstance(ty, relax.ShapeType):
            return tree if ty.values is None else self._bind(tree, ty)
        result = self._values(ty, name)
        if isinstance(result, tuple):
            raise Error(f"{name!r} matches an object against a tuple, which is not supported")
        is_same_kind = (result.dtype, result.rank) == (tree.dtype, tree.rank)
        if result.dtype == OBJECT or (is_same_kind and ty.shape is None):
            return tree
        return append(Node("identity", [tree], [result], pinned=tree.dtype == OBJECT))[0]

    def _bind(self, shape: Value, ty: Any) -> Value:
        found = map(self.sizes.read, ty.values)
        symbols = tuple(dim if dims.is_symbol(dim) else dims.fresh() for dim in found)
        return op.bind(shape, symbols=symbols)

    def _if(self, expr: Any, results: Tree[Value]) -> Tree[Value]:
        condition, regions = self._tensors(self._atom(expr.cond)), []
        for arm in expr.true_branch, expr.false_branch:
            with Builder(branch=True) as builder:
                outputs = flatten(self._tensors(self._body(arm)))
            regions.append(Graph([], builder.nodes, outputs))
        pure = all(node.pure for region in regions for node in region.nodes)
        append(Node("if", flatten(condition), flatten(results), regions=regions, pure=pure))
        return results

    def _call(self, expr: Any, results: Tree[Value]) -> Tree[Value]:
        callee, arguments = expr.op, tuple(map(self._atom, expr.args))
        if isinstance(callee, tvm.ir.Op):
            arguments = tuple(map(self._with_known_sizes, expr.args, arguments))
            name, pure = callee.name.removeprefix("relax."), bool(callee.get_attr("FPurity"))
            pinned = name.startswith(PINNED)
        elif _global_name(callee) == "vm.builtin.tensor_to_shape":  # TVM's importer calls it
            name, pure, pinned = "tensor_to_shape", False, False
        elif callee in self.local:
            return self._call_local(callee, arguments, results)
        elif isinstance(callee, relax.Var):
            raise Error(f"{callee.name!r} is a closure; we follow only calls of known functions")
        else:
            name, pure, pinned = "call_extern", bool(getattr(callee.ty, "purity", False)), True
            if isinstance(callee, tvm.ir.GlobalVar) and callee.name_hint in self.functions:
                inputs, attrs = flatten(self._tensors(arguments)), {"function": callee.name_hint}
                append(Node("call", inputs, flatten(results), attrs, pure=pure))
                return results
        attrs = {key: plain(item) for key, item in version.fields_of(expr.attrs).items()}
        call = Call(name, arguments, attrs, flatten(results))
        if pinned:
            attrs["kernel"] = next(filter(None, map(_global_name, [callee, *expr.args])), name)
        read_call(call, READERS, expr, results, pinned=pinned, pure=pure)
        return results

    def _with_known_sizes(self, expr: Any, argument: Argument) -> Argument:
        """Read a variable that holds a shape as that shape, if its type gives every size."""
        if isinstance(expr, relax.Var) and isinstance(expr.ty, relax.ShapeType):
            sizes = expr.ty.values
            if sizes is not None and None not in map(self.sizes.read, sizes):
                return self._atom(relax.ShapeExpr(sizes))
        return argument

    def _call_local(self, callee: Any, arguments: Argument, results: Tree[Value]) -> Tree[Value]:
        name, function, captured = self.local[callee]
        if name not in self.lifted:
            self.lifted[name] = Graph([], [], [])  # so that a recursion does not read it again
            outer, self.bound = self.bound, dict(self.bound)
            self.lifted[name] = self.function(function, captured)
            self.bound = outer
        inputs = flatten(self._tensors((arguments, *map(self._atom, captured))))
        append(Node("call", inputs, flatten(results), {"function": name}, pure=function.is_pure))
        return results


def _global_name(expr: Any) -> str:
    if isinstance(expr, relax.ExternFunc):
        return str(expr.global_symbol)
    return expr.name_hint if isinstance(expr, tvm.ir.GlobalVar) else ""


def _may_need_a_barrier(value: Value) -> bool:
    """Whether an alias of it may be one of ours, which keeps it out of a fused kernel."""
    node = value.producer
    return value.dtype == "bfloat16" or bool(node and (node.op == "max" or node.has(Trait.POOL)))
