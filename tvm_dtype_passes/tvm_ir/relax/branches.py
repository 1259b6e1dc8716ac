"""Gives a branch a function of its own, and so memory of its own.

TVM plans a function's memory as if all its branches ran. What one of them has allocated is used
again in the other and after both, which crashes whenever that one was not taken.
"""

from typing import Any

import tvm
from tvm import relax

from ...graph.program import Graph
from ..writing import Expr


def has_intermediates(region: Graph) -> bool:
    without_memory = ("if", "call", "identity", "bind", "size", "require")
    return sum(node.op not in without_memory for node in region.nodes) > 1


def outline(body: Expr, pure: bool, name: str, module: Any) -> Expr:
    """Add `body` to the module as a private function, and return the call that stands for it."""
    parameters = [x for x in relax.analysis.free_vars(body) if not _is_size(x)]
    arguments = list(parameters)
    if sizes := relax.analysis.free_symbolic_vars(relax.Function(parameters, body, None, pure)):
        parameters.insert(0, relax.Var("sizes", relax.ShapeType(sizes)))
        arguments.insert(0, relax.ShapeExpr(sizes))
    function = relax.utils.copy_with_new_vars(relax.Function(parameters, body, None, pure))
    variable = tvm.ir.GlobalVar(name)
    relax.expr._update_type(variable, function.ty)
    module[variable] = function
    return variable(*arguments)


def _is_size(variable: Any) -> bool:
    return isinstance(variable.ty, tvm.ir.PrimType)
