"""Groups the bindings of a Relax function into dataflow blocks and ordinary ones."""

import itertools
import re
from typing import Any

from tvm import relax, tirx

from ...graph.program import Graph, Node, Value
from ..version import KEEPS_MATCHED_TENSORS
from ..writing import Expr


def is_dataflow(node: Node) -> bool:
    """Whether it goes into a dataflow block. TVM fuses only there, so a barrier lies outside."""
    return node.pure and node.kind != "control" and node.op != "barrier"


def escaping(graph: Graph) -> set[Value]:
    """The values that are used outside the block that defines them."""
    found = set(graph.outputs)
    for in_dataflow, run in itertools.groupby(graph.nodes, is_dataflow):
        nodes = list(run)
        local = {value for node in nodes for value in node.outputs} if in_dataflow else set()
        found.update(value for node in nodes for value in node.inputs if value not in local)
        found.update(*(escaping(region) for node in nodes for region in node.regions))
    return found


def has_shape(ty: Any) -> bool:
    return isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr)


def _equates_a_symbol(wanted: Any, found: Any) -> bool:
    """Whether it matches `n` with, say, `min(n, 512)`, which TVM substitutes until it crashes."""
    pairs = zip(wanted.shape.values, found.shape.values)
    return any(isinstance(a, tirx.Var) and not a.same_as(b) for a, b in pairs)


class Blocks:
    """The bindings of a function or a branch. TVM's builder only infers their types."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self.in_dataflow = False  # where the next binding goes
        self._bindings: list[tuple[bool, Any]] = []

    def normalize(self, expr: Expr) -> Expr:
        """Infer an expression's type, with a variable in the place of each call inside it."""
        if isinstance(expr, relax.Call) and any(isinstance(x, relax.Call) for x in expr.args):
            operands = [self.bind(x) if isinstance(x, relax.Call) else x for x in expr.args]
            expr = relax.Call(expr.op, operands, expr.attrs, expr.ty_args, expr.span)
        return self.builder.normalize(expr)

    def bind(self, expr: Expr, name: str = "lv", ty: Any = None, escapes: bool = False) -> Expr:
        """A variable for `expr`. If a type is given, it is checked at run time."""
        expr = self.normalize(expr)
        has_shapes = has_shape(ty) and has_shape(expr.ty)
        if has_shapes and _equates_a_symbol(ty, expr.ty):
            expr = self.bind(expr, name, relax.TensorType(None, ty.dtype, ty.vdevice, ty.ndim))
        kind = relax.DataflowVar if self.in_dataflow and not escapes else relax.Var
        var = kind(re.sub(r"\W", "_", name), expr.ty if ty is None else ty)
        binding = relax.VarBinding(var, expr) if ty is None else relax.MatchCast(var, expr, ty)
        self._bindings.append((self.in_dataflow, binding))
        # The memory planner of 0.26 misses the uses of a match_cast's result, and overwrites it.
        if not KEEPS_MATCHED_TENSORS and has_shapes:
            return self.bind(relax.op.reshape(expr, ty.shape), name, escapes=escapes)
        return var

    def finish(self, result: Expr) -> Expr:
        blocks = [
            (relax.DataflowBlock if in_dataflow else relax.BindingBlock)([b for _, b in run])
            for in_dataflow, run in itertools.groupby(self._bindings, key=lambda pair: pair[0])
        ]
        return self.builder.normalize(relax.SeqExpr(blocks, result))
