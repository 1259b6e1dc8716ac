"""Runs a program in NumPy: the reference for `check`, and the source of observed ranges."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from .. import dtypes
from ..errors import Error
from ..graph import dims
from ..graph.program import OBJECT, Graph, Node, Program, Value
from ..graph.signatures import Trait
from .kernels import DROPPING_NAN, KERNELS

Sizes: TypeAlias = dict[dims.Symbol, int]
RunOpaque: TypeAlias = Callable[[Node, list[np.ndarray], Sizes], Sequence[np.ndarray]]
# A function that is running. It yields each call that it makes, so recursion needs no C stack.
_Frame: TypeAlias = Generator[Any, Any, list[np.ndarray]]
_NO_LOGIC = ("negative", "sign", "subtract")  # NumPy refuses them on bool


@dataclass
class Interpreter:
    """Runs a program. Floats are computed in float64, and only the model's own casts round them.

    run_opaque: computes a node that has no kernel, given its operands and the symbols' sizes.
    observe: sees each input and result, and may return an array to go on with in its place.
    adjust: sees a node's operands, and returns those that it is to work on.
    read_constant: gives a constant's array, each time that it is used.
    rounded: round every result to its dtype, as compiled code does.
    unrounded: dtypes that not even a cast rounds to.
    entry: the function to run, if not the program's first.
    """

    program: Program
    run_opaque: RunOpaque | None = None
    observe: Callable[[Value, np.ndarray], np.ndarray | None] | None = None
    adjust: Callable[[Node, list[np.ndarray]], list[np.ndarray]] | None = None
    read_constant: Callable[[Value], Any] = Value.array
    rounded: bool = False
    unrounded: tuple[str, ...] = ()
    entry: str | None = None
    _expiring: dict[Graph, dict[Node, list[Value]]] = field(default_factory=dict, init=False)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(dtypes.widen, self.run_unwidened(inputs)))

    def run_unwidened(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run, but let a result that was only moved keep its dtype. It may be a view."""
        frames = [self._call(self.program.functions[self.entry or self.program.entry], inputs)]
        results: Any = None
        with np.errstate(all="ignore"):
            while frames:
                try:
                    frames.append(self._call(*frames[-1].send(results)))
                    results = None
                except StopIteration as returned:
                    frames.pop()
                    results = returned.value
        return results

    def _call(self, graph: Graph, inputs: Sequence[np.ndarray]) -> _Frame:
        arrays: dict[Value, np.ndarray] = {}
        sizes: Sizes = {}
        # An empty input, such as a first step's unused cache, need not agree with the others.
        fed = sorted(zip(graph.fed, inputs, strict=True), key=lambda pair: not pair[1].size)
        self._store([value for value, _ in fed], [array for _, array in fed], arrays, sizes)
        return (yield from self._run(graph, arrays, sizes))

    def _run(self, graph: Graph, arrays: dict[Value, np.ndarray], sizes: Sizes) -> _Frame:
        def load(values: list[Value]) -> list[np.ndarray]:
            return [self.read_constant(v) if v.is_known else arrays[v] for v in values]

        if graph not in self._expiring:
            self._expiring[graph] = _last_uses(graph)
        for node in graph.nodes:
            operands = load(node.inputs)
            if node.op == "if":
                taken = node.regions[0 if operands[0] else 1]
                results = yield from self._run(taken, arrays, dict(sizes))
            elif node.op == "call":
                results = yield self.program.functions[node.attrs["function"]], operands
            elif node.op == "bind":
                sizes.update(zip(node.attrs["symbols"], map(int, operands[0])))
                results = operands
            else:
                results = self._compute(node, operands, sizes)
            self._store(node.outputs, results, arrays, sizes)
            for value in self._expiring[graph].get(node, ()):
                del arrays[value]
        return load(graph.outputs)

    def _compute(self, node: Node, operands: list[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
        if self.adjust:
            operands = self.adjust(node, operands)
        if _is_a_step(node):
            operands = list(map(_as_float32_holds_it, operands, node.inputs))
        elif node.has(Trait.SOFTMAX) and node.output.dtype != "float64":
            operands = list(map(_with_scores_absorbed, operands))
        if node.op in KERNELS:
            results = compute(node, operands, sizes)
        elif self.run_opaque:
            results = list(self.run_opaque(node, operands, sizes))
        else:
            raise Error(f"{node} has no NumPy kernel")
        is_explicit_cast = node.op == "cast" and not node.is_our_cast
        if self.rounded or (is_explicit_cast and node.output.dtype not in self.unrounded):
            typed = zip(results, node.outputs)
            return [x if v.dtype == OBJECT else dtypes.convert(x, v.dtype) for x, v in typed]
        return results

    def _store(
        self, values: list[Value], results: Any, arrays: dict[Value, np.ndarray], sizes: Sizes
    ) -> None:
        for value, array in zip(values, results, strict=True):
            for dim, size in zip(value.shape, array.shape):
                if dims.is_symbol(dim):
                    sizes.setdefault(dim, size)
            replacement = self.observe(value, array) if self.observe else None
            arrays[value] = array if replacement is None else replacement


def compute(node: Node, operands: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
    """One node's results: integers in their dtype, and floats unrounded."""
    if node.has(Trait.ACCUMULATES):
        dtype = "float64" if dtypes.is_float(node.output.dtype) else node.output.dtype
        operands = [dtypes.convert(operand, dtype) for operand in operands]
    elif node.has(Trait.POOL) and node.output.dtype in dtypes.INTEGERS:
        pass  # float64 does not hold them all
    elif node.has(Trait.FRACTIONAL) or (node.op in _NO_LOGIC and node.output.dtype == "bool"):
        operands = [dtypes.convert(operand, "float64") for operand in operands]
    elif node.op != "take" and not node.has(Trait.VIEW):  # no wide copy of a whole table
        operands = [dtypes.widen(operand) for operand in operands]
    attrs = dims.substitute(node.attrs, sizes)
    try:
        results = (DROPPING_NAN if node.drops_nan else KERNELS)[node.op](*operands, **attrs)
    except (Error, IndexError, TypeError, ValueError) as error:
        raise Error(f"{node.described}: {error}") from error
    arrays = map(np.asarray, results if isinstance(results, tuple) else [results])
    return [_as_kind_of(array, value.dtype) for array, value in zip(arrays, node.outputs)]


def _is_a_step(node: Node) -> bool:
    """Whether the last bit of an operand can make a whole unit of difference."""
    to_integer = node.op == "cast" and node.output.dtype in dtypes.INTEGERS
    return to_integer or node.has(Trait.STEP)


def _as_float32_holds_it(array: np.ndarray, value: Value) -> np.ndarray:
    """Round to float32, so that T5's int(log(2) / log(16) * 8) is 2, as there, and not 1."""
    return dtypes.convert(array, "float32") if value.dtype == "float32" else array


def _with_scores_absorbed(array: np.ndarray) -> np.ndarray:
    """Let a mask's -1e9 swallow the score that is added to it, as in every float but float64."""
    return np.where(array < -1e6, dtypes.convert(array, "float32"), array)


def _as_kind_of(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtypes.is_float(dtype):
        return array if dtypes.is_float(array.dtype) else dtypes.convert(array, "float64")
    return array if dtype == OBJECT else dtypes.convert(array, dtype)


def _last_uses(graph: Graph) -> dict[Node, list[Value]]:
    """Find, for each node, the graph's own values that nothing after it needs."""
    last = {value: node for node in graph.nodes for value in node.outputs}
    own = {*last, *graph.fed}
    last.update((value, node) for node in graph.nodes for value in node.uses() if value in own)
    expiring: dict[Node, list[Value]] = {}
    for value in last.keys() - set(graph.outputs):
        expiring.setdefault(last[value], []).append(value)
    return expiring
