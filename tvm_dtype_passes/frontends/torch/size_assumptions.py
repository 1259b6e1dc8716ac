"""Tests at run time what a program assumed of its sizes, such as `n % 2 == 0` for a branch.

PyTorch states each as a Python expression, its "guard". That is translated, and never executed.
A program has guards of its own, and gains more when it is traced again to be decomposed.
"""

import ast
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ShapeGuard
from torch.utils._pytree import keystr, tree_leaves_with_path
from torch.utils._sympy.printers import PythonPrinter

from ...errors import Error
from ...graph.builder import Builder, constant, emit, op, require_at_most
from ...graph.casts import cast
from ...graph.indexing import scalar
from ...graph.program import Node, Value
from ..onnx.converters.operands import entries, sizes

_SIZE = re.compile(r"\.size\(\)\[(\d+)\]")
_SYMBOL = re.compile(r"\bs\d+\b")
_OF_MEMORY = re.compile(r"\.(stride|storage_offset)\(")  # a feed's layout does not matter to us
# Where a guard was made, as "file:function". The harmless ones chose between two ways to the same
# values: a view or a copy, an order of strides, a kernel or an algorithm.
_DECOMPOSITION = re.compile(r"torch\W(_decomp|_refs|decompositions|size_assumptions)\b")
_HARMLESS = re.compile(r"torch\W_prims_common\b|:(_reshape_view_helper\w*|conv|isin)$")


def user_inputs(exported: ExportedProgram) -> list[Any]:
    """List the arguments that a caller passes: tensors, sizes and constants."""
    specs = exported.graph_signature.input_specs
    return [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]


@contextlib.contextmanager
def keeping_guards(exported: ExportedProgram) -> Iterator[None]:
    """Let the program be traced again, with what that assumes left where we look for it."""
    sizes = _shape_env(exported)
    before = sizes.settings
    sizes.settings = dataclasses.replace(before, prefer_deferred_runtime_asserts_over_guards=False)
    try:
        yield
    finally:
        sizes.settings = before
        sizes.pending_fresh_unbacked_symbols.clear()  # or it could not be traced a third time


def assume_not_one(*assumed: Any) -> None:
    """Add the guards that PyTorch leaves out, since it takes a symbolic size for 2 or more."""
    for node in (size.node for size in assumed if isinstance(size, torch.SymInt)):
        sizes = node.shape_env
        sizes.guards.append(ShapeGuard(sympy.Ne(node.expr, 1), sizes._get_sloc(), False))


def _shape_env(exported: ExportedProgram) -> Any:
    return torch.export.exported_program._get_shape_env(exported.graph_module) or ShapeEnv()


def assumption_checks(exported: ExportedProgram, inputs: list[Value]) -> list[Node]:
    """The nodes that refuse the sizes for which the graph does not hold."""
    by_name = {value.name: value for value in inputs}
    examples = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    with Builder() as builder:
        variables: dict[str, Value] = {}
        expected: list[tuple[Any, Value]] = []
        names: dict[str, str] = {}
        for name, value in by_name.items():
            _require_ranges(exported, value, examples.get(name))
            for key, size, actual in _symbolic_sizes(value, examples.get(name)):
                variables[key], names[key] = actual, key
                names.setdefault(str(size.node.expr), key)
                expected.append((size.node.expr, actual))
        conditions = list(_relations(expected, variables))
        for claim in (*_assertions(exported), *_decompositions_guards(exported)):
            if all(symbol.name in variables for symbol in claim.free_symbols):
                conditions.append(PythonPrinter().doprint(claim))
        named = (_SYMBOL.sub(lambda s: names.get(s[0], s[0]), text) for text in conditions)
        for condition in dict.fromkeys([*named, *_guards(exported)]):
            _require(condition, variables)
        return builder.finish(inputs, []).nodes


def _symbolic_sizes(value: Value, example: Any) -> Iterator[tuple[str, Any, Value]]:
    """Yield an input's symbolic sizes, each with its variable and its value in a run."""
    if isinstance(example, torch.SymInt):
        yield value.name, example, value
    for axis, size in enumerate(getattr(example, "shape", ())):
        if isinstance(size, torch.SymInt):
            yield f"{value.name}_size{axis}", size, scalar(value.shape[axis])


def _require_ranges(exported: ExportedProgram, value: Value, example: Any) -> None:
    problem = "{!r} has the size {} where it was exported for {} to {}"
    for size, dim in zip(getattr(example, "shape", ()), value.shape):
        if isinstance(size, torch.SymInt) and size.node.expr in exported.range_constraints:
            bounds = exported.range_constraints[size.node.expr]
            # PyTorch writes 2 for a size without a minimum, and lets 0 and 1 pass.
            low, high = int(bounds.lower) if bounds.lower > 2 else 0, int(min(bounds.upper, 2**62))
            for pair in [(low, dim)] + [(dim, high)] * (high < 2**62):
                require_at_most(*pair, problem, value.name, dim, low, str(bounds.upper))


def _relations(expected: list[tuple[Any, Value]], variables: dict[str, Value]) -> Iterator[str]:
    """Yield the conditions for sizes such as `2*n`, and give PyTorch's symbols their values."""
    names = {value: name for name, value in variables.items()}
    for size, actual in sorted(expected, key=lambda pair: not pair[0].is_Symbol):
        unknown = [symbol for symbol in size.free_symbols if symbol.name not in variables]
        if len(unknown) == 1 and len(size.free_symbols) == 1 and size.diff(*unknown).is_Integer:
            offset, factor = int(size.subs(*unknown, 0)), int(size.diff(*unknown))
            variables[unknown[0].name] = (actual - offset) // factor
        if not size.is_Symbol and all(symbol.name in variables for symbol in size.free_symbols):
            yield f"{names[actual]} == {PythonPrinter().doprint(size)}"


def _assertions(exported: ExportedProgram) -> Iterator[Any]:
    """Yield the graph's assertions on sizes, to which PyTorch may defer a guard."""
    target = torch.ops.aten._assert_scalar.default
    for node in exported.graph.find_nodes(op="call_function", target=target):
        if isinstance(claim := getattr(node.args[0], "meta", {}).get("val"), torch.SymBool):
            yield claim.node.expr


def _decompositions_guards(exported: ExportedProgram) -> Iterator[Any]:
    """Yield the guards on which a decomposition branched, and those that fix a size at a number.

    The rest only served to find the strides of a result, and would refuse sizes that work.
    """
    sizes = _shape_env(exported)
    for guard in sizes.guards:
        frame = guard.sloc.framework_loc
        origin = f"{frame.filename}:{frame.name}" if hasattr(frame, "filename") else ""
        fixes = isinstance(guard.expr, sympy.Eq) and any(x.is_number for x in guard.expr.args)
        if (fixes or _DECOMPOSITION.search(origin)) and not _HARMLESS.search(origin):
            yield sizes.replace(guard.expr)


def _guards(exported: ExportedProgram) -> Iterator[str]:
    """Yield PyTorch's guards, with `x_size0` for its `L['x'].size()[0]`."""
    arguments, keywords = exported.example_inputs or ((), {})
    parameters = exported.module_call_graph[0].signature.forward_arg_names or ()
    paths = (path for path, _ in tree_leaves_with_path(dict(zip(parameters, arguments)) | keywords))
    sources: dict[str, str] = {}
    for position, argument in enumerate(user_inputs(exported)):
        path = next(paths, ())
        packed = re.sub(r"^\['(\w+)_(\d+)'\]", r"['\1'][\2]", keystr(path))  # one of `*args`
        aliases = f"['flat_args'][{position}]", *filter(None, (packed, keystr(path)))
        sources |= {f"L{source}": argument.name for source in aliases}
    for guard in itertools.filterfalse(_OF_MEMORY.search, exported._guards_code):
        for source in sorted(sources, key=len, reverse=True):
            guard = guard.replace(source, sources[source])
        yield _SIZE.sub(r"_size\1", guard)


def _require(condition: str, variables: Mapping[str, Value]) -> None:
    try:
        excess = _excess(ast.parse(condition, mode="eval").body, variables)
    except (KeyError, SyntaxError) as error:
        raise Error(f"the program holds only if {condition}, which cannot be tested") from error
    (size,) = sizes(op.maximum(excess, 0)) if None in entries(excess) else entries(excess)
    shown = re.sub(r"_size(\d+)\b", r".shape[\1]", condition)
    require_at_most(size, 0, f"the program was exported only for sizes with {shown}")


def _excess(condition: ast.expr, variables: Mapping[str, Value]) -> Value:
    """An integer that is positive just where the condition is false."""
    match condition:
        case ast.Constant(value=truth):
            return scalar(int(not truth))
        case ast.UnaryOp(op=ast.Not(), operand=opposite):
            return 1 - _excess(opposite, variables)
        case ast.BoolOp(op=kind, values=parts):
            combine = op.maximum if isinstance(kind, ast.And) else op.minimum
            return functools.reduce(combine, (_excess(part, variables) for part in parts))
        case ast.Compare(left=left, ops=kinds, comparators=others):
            pairs = itertools.pairwise(_number(side, variables) for side in (left, *others))
            excesses = (_COMPARISONS[type(k)](_sign(*pair)) for k, pair in zip(kinds, pairs))
            return functools.reduce(op.maximum, excesses)
    raise KeyError(ast.unparse(condition))


def _sign(a: Value, b: Value) -> Value:
    """An integer with the sign of `a - b`."""
    difference = _arithmetic("subtract", a, b)
    return difference if difference.dtype == "int64" else _whole(op.sign(difference))


def _number(expression: ast.expr, variables: Mapping[str, Value]) -> Value:
    match expression:
        case ast.Constant(value=number):
            return constant(number, "float64" if isinstance(number, float) else "int64")
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_number(operand, variables)
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(count))) if count > 0:
            return functools.reduce(op.multiply, [_number(left, variables)] * count)
        case ast.BinOp(left=left, op=kind, right=right):
            return _OPERATORS[type(kind)](_number(left, variables), _number(right, variables))
        case ast.Call(func=function, args=operands):
            return _FUNCTIONS[ast.unparse(function)](*(_number(x, variables) for x in operands))
    return variables[ast.unparse(expression)]


def _arithmetic(name: str, *operands: Value, dtype: str = "int64") -> Value:
    """Apply an op, in float64 once a float takes part, as Python's is."""
    dtype = "float64" if any(x.dtype == "float64" for x in operands) else dtype
    first, *others = (cast(x, dtype) for x in operands)
    return functools.reduce(functools.partial(emit, name), others, first)


def _real(x: Value) -> Value:
    return cast(x, "float64")


def _whole(x: Value) -> Value:
    return cast(x, "int64")


# The excess, from the difference of the two sides.
_COMPARISONS: dict[type, Callable[[Value], Value]] = {
    ast.Eq: lambda d: op.maximum(d, -d),
    ast.NotEq: lambda d: op.minimum(1 - d, 1 + d),
    ast.Lt: lambda d: d + 1,
    ast.LtE: lambda d: d,
    ast.Gt: lambda d: 1 - d,
    ast.GtE: lambda d: -d,
}
_OPERATORS: dict[type, Callable[..., Value]] = {
    ast.Add: functools.partial(_arithmetic, "add"),
    ast.Sub: functools.partial(_arithmetic, "subtract"),
    ast.Mult: functools.partial(_arithmetic, "multiply"),
    ast.FloorDiv: functools.partial(_arithmetic, "floor_divide"),
    ast.Mod: functools.partial(_arithmetic, "floor_mod"),
    ast.Div: functools.partial(_arithmetic, "divide", dtype="float64"),
    ast.Pow: functools.partial(_arithmetic, "power", dtype="float64"),
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": lambda x: op.maximum(x, -x),
    "max": functools.partial(_arithmetic, "maximum"),
    "min": functools.partial(_arithmetic, "minimum"),
    "round": lambda x: _whole(op.round(_real(x))),
    "math.ceil": lambda x: _whole(op.ceil(_real(x))),
    "math.floor": lambda x: _whole(op.floor(_real(x))),
    "math.trunc": _whole,
    "torch.sym_float": _real,
    "torch._sym_sqrt": lambda x: op.sqrt(_real(x)),
}
