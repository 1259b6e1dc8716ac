"""Reads a Relay module into a program, even one whose constants fail type inference."""

from typing import Any

import tvm
from tvm import relay

from ...errors import Error
from ...graph import dims
from ...graph.builder import Builder, append
from ...graph.program import Graph, Names, Node, Program, Tree, Value, flatten, nest
from ...graph.signatures import Operand, signature
from .. import reading
from ..attributes import give_names, read_attributes
from ..reading import Call, Tensors, is_ordinary, layout_of, plain, read_call
from ..spans import name_in
from ..version import fields_of
from .inference import infer_types, result_type, tensor_type
from .op_readers import PINNED, READERS
from .scopes import Scope, captures, local_function, schedule
from .size_recovery import recover_sizes

DIM_NAMES = "dim_names"  # an attribute of `main`, since Relay's `Any` has no name


def read(module: tvm.IRModule, with_sizes: bool = False) -> Program:
    """Read a module. `with_sizes` finds which symbolic sizes are equal, for our kernels."""
    try:
        module, typed = infer_types(module), True
    except Error:
        typed = False
    reader = _Reader(module, typed)
    names = list(reading.ordinary_functions(relay, module))
    for name in sorted(names, key=lambda name: name != "main"):
        before = dict(reader.graphs), dict(reader.names)
        try:
            reader.function(name, module[name], [], {})
        except Error:  # what `main` does not reach, such as the prelude, may be past our reading
            if name == "main" or "main" not in names:
                raise
            reader.graphs, reader.names = before
    program = Program(reader.graphs, [], module)
    for name in program.uncalled():  # Relay has no private functions, so the called ones count
        program.functions[name].is_public = True
    for graph in program.functions.values():
        graph.attributes = read_attributes(graph.origin)
    give_names(program)
    if with_sizes:
        recover_sizes(program)
    return program


def _values(ty: Any, name: str) -> Tree[Value]:
    """New values of a type."""
    if isinstance(ty, relay.TupleType):
        return tuple(_values(part, name and f"{name}.{i}") for i, part in enumerate(ty.fields))
    if not isinstance(ty, relay.TensorType):
        raise Error(f"{name or 'a value'} has the type {ty}; we know only tensors and tuples")
    shape = (dim.value if isinstance(dim, tvm.tir.IntImm) else dims.fresh() for dim in ty.shape)
    return Value(str(ty.dtype), tuple(shape), name)


def type_of(tree: Tree[Value]) -> Any:
    return nest(tree, (tensor_type(v.dtype, v.shape) for v in flatten(tree)), relay.TupleType)


class _Reader:
    def __init__(self, module: tvm.IRModule, typed: bool) -> None:
        self.module, self.typed = module, typed
        self.graphs: dict[str, Graph] = {}
        self.names: dict[Any, str] = {}  # of the functions that were read, or are being read
        self.constants = Tensors()
        self.fixed: set[Value] = set()  # computed from constants alone

    def function(self, name: str, function: Any, captured: list[Any], lets: dict[Any, Any]) -> str:
        """Read a function unless that was done, and return its name in the program."""
        if function not in self.names:
            taken = [*self.names.values(), *(v.name_hint for v in self.module.get_global_vars())]
            if function not in self.module.functions.values():
                name = Names(taken).free(name)
            self.names[function] = name
            local = {var: value for var, value in lets.items() if isinstance(value, relay.Function)}
            self.graphs[name] = _FunctionReader(self, function, captured, local).graph
        return self.names[function]


class _FunctionReader:
    def __init__(self, reader: _Reader, function: Any, captured: list[Any], lets: dict[Any, Any]):
        self.reader, self.lets = reader, lets
        self.read = {var: self._parameter(var, function) for var in [*function.params, *captured]}
        inputs = tuple(self.read.values())
        self.schedule = schedule(function.body, self.lets)
        with Builder() as builder:
            outputs = self._scope((), function.body)
        layouts = layout_of(inputs), layout_of(outputs)
        self.graph = Graph(flatten(inputs), builder.nodes, flatten(outputs), *layouts, function)

    def _parameter(self, variable: Any, function: Any) -> Tree[Value]:
        ty = variable.checked_type if self.reader.typed else variable.type_annotation
        if ty is None:
            raise Error(f"the parameter {variable.name_hint!r} needs a type annotation")
        tree = _values(ty, str(variable.name_hint))
        names = function.attrs.get(DIM_NAMES, {}) if function.attrs else {}
        for value in flatten(tree):
            if len(named := names.get(value.name, ())) == value.rank:
                value.shape = tuple(
                    dims.symbol(str(name)) if name and dims.is_symbol(dim) else dim
                    for name, dim in zip(named, value.shape)
                )
        return tree

    def _scope(self, scope: Scope, result: Any) -> Tree[Value]:
        for expr in self.schedule.get(scope, ()):
            if expr not in self.read:
                self.read[expr] = self._expr(expr, scope)
        return self.read[result]

    def _expr(self, expr: Any, scope: Scope) -> Tree[Value]:
        if isinstance(expr, relay.Call):
            return self._call(expr)
        if isinstance(expr, relay.Constant):
            value = self.reader.constants.read(expr.data, name_in(expr))
            self.reader.fixed.add(value)
            return value
        if isinstance(expr, relay.Tuple):
            return tuple(self.read[field] for field in expr.fields)
        if isinstance(expr, relay.TupleGetItem):
            return reading.tuple_item(self.read[expr.tuple_value], expr)
        if isinstance(expr, relay.Let):
            return self.read[expr.body]
        if isinstance(expr, relay.If):
            return self._if(expr, scope)
        if expr in self.lets:
            return self.read[self.lets[expr]]
        raise Error(f"a Relay {type(expr).__name__} in the place of a tensor is not supported")

    def _if(self, expr: Any, scope: Scope) -> Tree[Value]:
        regions = []
        for taken, arm in (True, expr.true_branch), (False, expr.false_branch):
            with Builder(branch=True) as builder:
                outputs = self._scope((*scope, (expr, taken)), arm)
            regions.append(Graph([], builder.nodes, flatten(outputs)))
        ty = expr.checked_type if self.reader.typed else type_of(outputs)
        results = _values(ty, name_in(expr))
        append(Node("if", flatten(self.read[expr.cond]), flatten(results), regions=regions))
        return results

    def _call(self, expr: Any) -> Tree[Value]:
        arguments = tuple(self.read[argument] for argument in expr.args)
        is_global = isinstance(expr.op, relay.GlobalVar)
        if isinstance(expr.op, tvm.ir.Op):
            name = expr.op.name
        elif is_global and is_ordinary(relay, function := self.reader.module[expr.op]):
            return self._invoke(expr, expr.op.name_hint, function, [], arguments)
        elif is_ordinary(relay, function := local_function(expr, self.lets)):
            name = str(getattr(expr.op, "name_hint", "local"))
            return self._invoke(expr, name, function, captures(function, self.lets), arguments)
        elif function or is_global:
            name = "call_extern"
        else:
            raise Error(f"a call of a Relay {type(expr.op).__name__} is not supported")
        ty = expr.checked_type if self.reader.typed else self._inferred_type(expr, name, arguments)
        results = _values(ty, name_in(expr))
        if self.reader.fixed.issuperset(flatten(arguments)):
            self.reader.fixed.update(flatten(results))
        attrs = {key: plain(item) for key, item in fields_of(expr.attrs).items()}
        call = Call(name, arguments, attrs, flatten(results))
        read_call(call, READERS, expr, results, pinned=name.startswith(PINNED))
        return results

    def _invoke(
        self, expr: Any, name: str, function: Any, captured: list[Any], arguments: Tree[Value]
    ) -> Tree[Value]:
        name = self.reader.function(name, function, captured, self.lets)
        if self.reader.typed or function.ret_type is not None:
            ty = expr.checked_type if self.reader.typed else function.ret_type
        elif callee := self.reader.graphs.get(name):
            ty = type_of(nest(callee.output_layout, callee.outputs))
        else:
            raise Error(f"the recursive function {name!r} needs a return type")
        results = _values(ty, name_in(expr))
        inputs = flatten((arguments, *(self.read[variable] for variable in captured)))
        append(Node("call", inputs, flatten(results), {"function": name}))
        return results

    def _inferred_type(self, expr: Any, name: str, arguments: tuple[Tree[Value], ...]) -> Any:
        """The type of a call in an ill-typed module, if its constants followed its data."""
        operands = flatten(arguments)

        def infer(retyped: dict[Value, str]) -> Any:
            stand_ins = [
                relay.Constant(v.origin)
                if v.constant is not None and v not in retyped
                else relay.var("operand", tensor_type(retyped.get(v, v.dtype), v.shape))
                for v in operands
            ]
            return result_type(expr, nest(arguments, stand_ins, relay.Tuple).fields)

        op = READERS[name][0] if name in READERS else name
        data, variables = _leading_operands(op, operands, self.reader.fixed)
        try:
            return infer({})
        except Error as error:
            if len({value.dtype for value in variables}) > 1:
                found = " and ".join(map(_describe, variables))
                raise Error(f"{name} has operands of different dtypes: {found}; cast one") from None
            if len({value.dtype for value in data}) < 2:
                raise Error(f"{name}: {error}") from None
        return infer(dict.fromkeys(data, variables[0].dtype))


def _leading_operands(op: str, operands: list[Value], constants: set[Value]) -> list[list[Value]]:
    """The operands that must share a dtype, and those among them that the others follow."""
    row, floats = signature(op), [value for value in operands if value.is_float]
    roles = zip(operands, row.roles(len(operands)))
    data = floats if row.kind == "opaque" else [v for v, r in roles if r is not Operand.INDEPENDENT]
    # Among constants a float leads, or 0.5 would be 0. A pad's value never leads.
    fallback = [value for value in data if value in floats and op != "pad"]
    return [data, [value for value in data if value not in constants] or (fallback or data)[:1]]


def _describe(value: Value) -> str:
    source = f"the result of {value.producer.op}" if value.producer else "a constant"
    return f"{repr(value.name) if value.name else source} ({value.dtype})"
