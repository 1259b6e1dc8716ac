"""Plans a global function for each local one, which takes what it captures as parameters.

TVM's `LambdaLift` makes closures of them, which are objects that no pass could see into.
"""

from typing import Any, NamedTuple

import tvm
from tvm import relax

from ...graph import dims
from ...graph.program import Names, Value, flatten
from ..reading import Argument, Literal, is_ordinary
from .sizes import Sizes


class Lifted(NamedTuple):
    name: str
    function: Any
    captured: list[Any]  # the variables that become its last parameters


class LocalFunctions(dict[Any, Lifted]):
    """The local functions, by the variable that each is bound to."""

    def __init__(self, module: tvm.IRModule, sizes: Sizes) -> None:
        self._names = Names(variable.name_hint for variable in module.get_global_vars())
        self._sizes = sizes

    def define(self, binding: Any, bound: dict[Any, Argument]) -> bool:
        """Note the function that `binding` names, if it does. `bound` has the variables so far."""
        variable, function = binding.var, binding.value
        if function in self:
            self[variable] = self[function]
        elif is_ordinary(relax, function):
            name = self._names.free(str(variable.name))
            captured = self._captures(function, bound)
            self[variable] = Lifted(name, function.without_attr("global_symbol"), captured)
        return variable in self

    def _captures(self, function: Any, bound: dict[Any, Argument]) -> list[Any]:
        free: dict[Any, None] = {}
        for found in relax.analysis.free_vars(function):
            if found in self:
                free |= dict.fromkeys(self[found].captured)
            elif found in bound:  # and so is neither the function itself nor a size
                free[found] = None
        leaves = flatten(tuple(bound[found] for found in free))
        symbols = dims.symbols_in([x.shape if isinstance(x, Value) else x.meaning for x in leaves])
        symbols.update(map(self._sizes.read, relax.analysis.free_symbolic_vars(function)))
        captured = [found for found in free if not _is_fixed(bound[found])]
        if symbols:  # a shape carries them in
            sizes = tuple(sorted(symbols, key=str))
            shape = relax.ShapeExpr(list(map(self._sizes.write, sizes)))
            captured.append(relax.Var("sizes", shape.ty))
            bound[captured[-1]] = Literal(shape, sizes)
        return captured


def _is_fixed(tree: Argument) -> bool:
    """Whether any function can use it without being passed it."""
    return all(isinstance(leaf, Literal) or leaf.constant is not None for leaf in flatten(tree))
