"""Translates symbolic sizes from Relax's variables to our symbols, and back."""

import operator
from typing import Any

from tvm import relax, tirx

from ...graph import dims
from ...graph.dims import Dim, Shape
from ..writing import size_in_tir

_FROM_TVM = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": dims.minimum,
    "Max": dims.maximum,
}


class Sizes:
    """The variable for each symbol, and the symbol for each variable."""

    def __init__(self, known: "Sizes | None" = None) -> None:
        self.variables: dict[dims.Symbol, Any] = dict(known.variables) if known else {}
        self.symbols: dict[Any, dims.Symbol] = dict(known.symbols) if known else {}

    def read(self, expr: Any) -> Dim | None:
        """Translate an expression, or give None if we have no form for it."""
        if isinstance(expr, tirx.IntImm):
            return expr.value
        if isinstance(expr, tirx.Var):
            if expr not in self.symbols:
                named = dims.symbol(str(expr.name))
                self._pair(dims.fresh(named.name) if named in self.variables else named, expr)
            return self.symbols[expr]
        if combine := _FROM_TVM.get(type(expr).__name__):
            a, b = self.read(expr.a), self.read(expr.b)
            return None if a is None or b is None else dims.normal(combine(a, b))
        return None

    def write(self, dim: Dim) -> Any:
        return size_in_tir(dim, self._variable)

    def tensor_type(self, dtype: str, shape: Shape, device: Any = None) -> Any:
        return relax.TensorType(list(map(self.write, shape)), dtype, device)

    def _variable(self, dim: dims.Symbol) -> Any:
        if dim not in self.variables:
            self._pair(dim, tirx.Var(dim.name, "int64"))
        return self.variables[dim]

    def _pair(self, symbol: dims.Symbol, variable: Any) -> None:
        self.variables[symbol], self.symbols[variable] = variable, symbol
