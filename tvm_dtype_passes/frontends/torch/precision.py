"""Makes each op compute in the dtype that PyTorch's kernel does.

The exporter computes in the operands' dtype. So it would round a Python number and each step of a
formula to 16 bits, and let the product of small integers wrap round.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

_CAST = torch.ops.prims.convert_element_type.default  # a model's own casts are `_to_copy`
OUR_CAST = "convert_element_type"  # what its results are called
_SCALAR = torch.ops.aten.scalar_tensor.default

HALVES = torch.float16, torch.bfloat16
_REDUCTIONS = ("cumprod", "cumsum", "mean", "prod", "sum")
# Apart from the elementwise ops and the reductions, these take several steps.
_FORMULAS = ("_log_softmax", "_softmax", "addmv", "var")
# These select an operand, so 16 bits lose nothing.
_SELECTIONS = ("abs", "clamp", "clone", "hardtanh", "maximum", "minimum", "neg", "relu", "where")


def calls(program: ExportedProgram) -> Iterator[Node]:
    """The calls of PyTorch's ops, also those in branches and loops."""
    for module in program.graph_module.modules():
        yield from [x for x in module.graph.nodes if isinstance(x.target, torch._ops.OpOverload)]


def compute_as_pytorch(program: ExportedProgram) -> None:
    """Put casts round the ops that need them, in place."""
    for node in calls(program):
        dtype = _working_dtype(node)
        if torch.Tag.pointwise in node.target.tags and any(map(_is_symbolic_float, node.args)):
            _make_tensors_of_floats(node)
        if dtype:
            _compute_in(node, dtype, program)
    for module in program.graph_module.modules():
        module.recompile()


def _working_dtype(node: Node) -> torch.dtype | None:
    name, result = node.target.overloadpacket.__name__, _dtype_of(node)
    is_exact = name in (*_SELECTIONS, OUR_CAST)
    is_elementwise = torch.Tag.pointwise in node.target.tags and not is_exact
    if result in HALVES and (is_elementwise or name in (*_REDUCTIONS, *_FORMULAS)):
        return torch.float32
    return result if name in ("cat", *_REDUCTIONS) else None


def _compute_in(node: Node, dtype: torch.dtype, program: ExportedProgram) -> None:
    def converted(x: Node, to: torch.dtype = dtype) -> Node:
        if _dtype_of(x) in (None, to):
            return x
        cast = node.graph.call_function(_CAST, (x, to))
        cast.meta["val"] = x.meta["val"].to(to)
        return cast

    with node.graph.inserting_before(node):
        node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), converted)
    if (declared := _dtype_of(node)) == dtype:
        return
    if "dtype" in node.kwargs:
        node.update_kwarg("dtype", dtype)
    node.meta["val"] = node.meta["val"].to(dtype)
    with node.graph.inserting_after(node):
        result = converted(node, declared)
    node.replace_all_uses_with(result, lambda user: user is not result)
    if node.graph is program.graph:
        program.graph_signature.replace_all_uses(node.name, result.name)


def _make_tensors_of_floats(node: Node) -> None:
    """Convert the float64 numbers that follow from sizes, which the exporter would not do."""
    is_double = torch.float64 in map(_dtype_of, node.args)
    options = {"dtype": torch.float64 if is_double else torch.float32}
    with node.graph.inserting_before(node):
        node.args = tuple(
            node.graph.call_function(_SCALAR, (x,), options) if _is_symbolic_float(x) else x
            for x in node.args
        )
    node.target = node.target.overloadpacket  # it now needs the overload for tensors


def _is_symbolic_float(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.SymFloat)


def _dtype_of(argument: Any) -> torch.dtype | None:
    declared = argument.meta.get("val") if isinstance(argument, Node) else None
    return declared.dtype if isinstance(declared, torch.Tensor) else None
