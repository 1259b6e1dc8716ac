"""A model as the package holds it: values, the nodes that compute them, graphs and programs."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from .. import dtypes
from . import dims, verifier
from .dims import Shape
from .signatures import Operand, Signature, Trait, signature

# The attributes that we give an entry.
OUTPUT_NAMES, CONVERTED_WEIGHTS, PRECISION = "output_names", "converted_weights", "dtype_precision"
INPUT_RANGES, NARROWED = "input_ranges", "dtype_narrowed"
OBJECT = "object"  # the dtype of a value that is no tensor, or whose type is unknown

Leaf = TypeVar("Leaf")
Tree: TypeAlias = Leaf | tuple["Tree[Leaf]", ...]

BUILDING: ContextVar[Any] = ContextVar("builder")  # the `Builder` that takes new nodes


def flatten(tree: Tree[object]) -> list[Any]:
    return [leaf for part in tree for leaf in flatten(part)] if isinstance(tree, tuple) else [tree]


def nest(tree: Tree[object], leaves: Iterable[Any], group: Callable[[Any], Any] = tuple) -> Any:
    """Arrange `leaves` as the leaves of `tree` are."""
    leaves = iter(leaves)
    if isinstance(tree, tuple):
        return group([nest(part, leaves, group) for part in tree])
    return next(leaves)


def _operator(name: str, reflected: bool = False) -> Callable[..., Value]:
    def apply(*operands: Any) -> Value:
        return BUILDING.get().emit(name, *(operands[::-1] if reflected else operands))

    return apply


@dataclass(eq=False, repr=False)
class Value:
    """A tensor. Arithmetic on values adds nodes to the current `Builder`."""

    dtype: str
    shape: Shape
    name: str = ""
    constant: np.ndarray | None = None
    producer: Node | None = None
    origin: Any = None  # TVM's tensor for a constant, and its variable for a parameter
    # Of an input: whether it is a weight, how to load its values if those are known, and the name
    # of the tuple that it is a part of, if its own name does not say that.
    is_weight: bool = False
    load: Callable[[], np.ndarray] | None = None
    packed_in: str = ""

    @property
    def is_known(self) -> bool:
        """Whether it is a constant, or a weight whose values we were given."""
        return self.constant is not None or self.load is not None

    def array(self) -> np.ndarray:
        assert self.is_known, f"{self} is known only at run time"
        return self.load() if self.load else self.constant  # type: ignore[return-value]

    @property
    def number(self) -> float | None:
        """Its one element, if it is a constant of that size."""
        is_scalar = self.constant is not None and self.constant.size == 1
        return float(dtypes.widen(self.array()).item()) if is_scalar else None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_large(self) -> bool:
        """Whether it has so many elements that its size in memory matters."""
        return dims.is_static(self.shape) and dims.size(self.shape) > 4096

    @property
    def is_float(self) -> bool:
        return dtypes.is_float(self.dtype)

    def made_by(self, *ops: str) -> Node | None:
        """The producer, if it is one of these ops."""
        return self.producer if self.producer and self.producer.op in ops else None

    def traced_back(self, through: Callable[[Node], object]) -> Value:
        """Follow first operands back through the producers that pass a test."""
        value = self
        while value.producer and through(value.producer):
            value = value.producer.inputs[0]
        return value

    def __repr__(self) -> str:
        return f"{self.name!r} ({self.dtype}[{', '.join(map(str, self.shape))}])"

    __array_ufunc__ = None  # NumPy leaves `array * value` to us
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("floor_mod")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __neg__, __invert__ = _operator("negative"), _operator("logical_not")
    __matmul__ = _operator("matmul")

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth at compile time")


class Role(enum.Enum):
    """Why a node is in the graph."""

    MODEL = enum.auto()  # it is part of what the model means
    CONVERSION = enum.auto()  # a cast of ours, or a step of one, which a later pass may undo
    LEGALIZED = enum.auto()  # an op that TVM gets wrong, with what makes it right already around it
    GUARD = enum.auto()  # a `where` that corrects its last operand, the result of a legalized op
    ZERO_POINT = enum.auto()  # adds a quantization's zero point
    RUNTIME_SCALE = enum.auto()  # finds or applies a run-time scale
    BLOCKER = enum.auto()  # a copy that keeps a faulty rewrite of Relay's away


class Source(NamedTuple):
    """The ONNX node, or the call in a TVM module, that a node comes from."""

    op: str
    name: str


@dataclass(eq=False, repr=False)
class Node:
    """One op. Its name is a key of `SIGNATURES`, or else it is opaque."""

    op: str
    inputs: list[Value]
    outputs: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    regions: list[Graph] = field(default_factory=list)  # the branches of an "if"
    origin: Any = None  # how to write this node again as the user wrote it
    source: Source | None = None
    role: Role = Role.MODEL
    pinned: bool = False  # its operands' dtypes cannot change, as those of a call_tir cannot
    pure: bool = True
    drops_nan: bool = False  # it was built by hand, and loses a NaN just as TVM's op does
    has_rounded_operands: bool = False  # of a product, which a kernel may then round as much again

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.producer = self

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def tensors(self) -> list[Value]:
        return [*self.inputs, *self.outputs]

    @property
    def signature(self) -> Signature:
        return signature(self.op)

    @property
    def kind(self) -> str:
        return self.signature.kind

    @property
    def data(self) -> list[Value]:
        """The operands whose numbers it works on, without indices and conditions."""
        roles = self.signature.roles(len(self.inputs))
        return [value for value, role in zip(self.inputs, roles) if role is not Operand.INDEPENDENT]

    @property
    def is_foreign(self) -> bool:
        """Whether it was written for its dtypes, and so keeps them."""
        return self.pinned and not self.has(Trait.CACHE)

    @property
    def is_our_cast(self) -> bool:
        return self.op == "cast" and self.role is Role.CONVERSION

    @property
    def described(self) -> str:
        """Name the node as the user knows it."""
        return "{} {!r}".format(*self.source) if self.source and self.source.name else repr(self)

    def has(self, traits: Trait) -> bool:
        """Whether its op has any of these traits."""
        return bool(self.signature.traits & traits)

    def __repr__(self) -> str:
        return f"{self.op} {self.output.name!r}" if self.outputs else self.op

    def uses(self) -> list[Value]:
        """The inputs, and all that the regions read."""
        inner = [v for r in self.regions for n in r.nodes for v in n.uses()]
        return [*self.inputs, *inner, *(v for region in self.regions for v in region.outputs)]


Consumers: TypeAlias = Mapping[Value, list[Node]]


@dataclass(eq=False, repr=False)
class Graph:
    """A function or a branch. Nodes stand in order, and a branch may read its parents' values.

    Tuples exist only at the boundary: `inputs` and `outputs` are flat, and the layouts, which
    have None for each tensor, say how they nest. A symbol is defined by the first value that
    has it as a whole dimension, or by a "bind" node.
    """

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    input_layout: tuple[Tree[None], ...] = ()
    output_layout: Tree[None] = None
    origin: Any = None  # the function that this was read from
    is_public: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)  # those of the function that are ours
    # Of a function that a counted loop became, as `converters/loops.py` writes one: how many
    # tensors it carries from one step to the next.
    carried: int | None = None

    @property
    def fed(self) -> list[Value]:
        """The inputs whose values we do not know."""
        return [value for value in self.inputs if not value.load]

    @property
    def takes_tuples(self) -> bool:
        return any(part is not None for part in self.input_layout)

    def __post_init__(self) -> None:
        if not self.input_layout:
            self.input_layout = (None,) * len(self.inputs)
        if self.output_layout is None and len(self.outputs) != 1:
            self.output_layout = (None,) * len(self.outputs)

    def walk(self) -> Iterator[Node]:
        """Every node, with those of a region before the node that holds it."""
        for node in self.nodes:
            for region in node.regions:
                yield from region.walk()
            yield node

    def values(self) -> list[Value]:
        """Every value once, each before those that are computed from it."""
        found = dict.fromkeys(self.inputs)
        for node in self.walk():
            boundary = (v for region in node.regions for v in (*region.inputs, *region.outputs))
            found.update(dict.fromkeys([*node.inputs, *boundary, *node.outputs]))
        return list(found | dict.fromkeys(self.outputs))

    def lines(self, indent: str) -> Iterator[str]:
        for node in self.nodes:
            attrs = (f"{key}={attr!r}" for key, attr in node.attrs.items())
            call = f"{node.op}({', '.join([*(repr(v.name) for v in node.inputs), *attrs])})"
            role = "" if node.role is Role.MODEL else f" [{node.role.name.lower()}]"
            role += " [drops NaN]" * node.drops_nan
            source = f"  # {node.described}" if node.source else ""
            yield f"{indent}{', '.join(map(repr, node.outputs)) or '_'} = {call}{role}{source}"
            for region in node.regions:
                yield from region.lines(indent + "    ")
        yield f"{indent}return {', '.join(repr(value.name) for value in self.outputs)}"


class Runtime(NamedTuple):
    """Another implementation of a model, which computes its 16-bit floats in float32.

    run: takes arrays by input name, and the casts that are not to round. Returns the outputs.
    """

    name: str
    run: Callable[[dict[str, np.ndarray], list[Node]], list[np.ndarray]]


@dataclass(eq=False, repr=False)
class Program:
    """A module's functions by name. A "call" node names its callee in `attrs["function"]`."""

    functions: dict[str, Graph]
    output_names: list[str]  # of `main`
    origin: Any = None  # the module that this was read from
    runtimes: tuple[Runtime, ...] = ()  # that can run the file or the network that it came from

    @property
    def entry(self) -> str:
        """The function that a model runs: "main", or else the first of the entries."""
        return "main" if "main" in self.functions else self.entries[0]

    @functools.cached_property
    def entries(self) -> list[str]:
        """The functions that users call. One that only makes a cache is not among them."""

        def is_entry(graph: Graph) -> bool:
            boundary = (*graph.inputs, *graph.outputs)
            return graph.is_public and any(value.dtype != OBJECT for value in boundary)

        main = ["main"] if "main" in self.functions else []
        found = [name for name in self.uncalled() if is_entry(self.functions[name])]
        return list(dict.fromkeys(main + found)) or self.uncalled()[:1]

    def entry_graphs(self) -> list[Graph]:
        return [self.functions[name] for name in self.entries]

    def inputs(self) -> list[Value]:
        """List the inputs of all entries."""
        return [value for graph in self.entry_graphs() for value in graph.inputs]

    def only(self, entry: str) -> Program:
        """Keep only one entry, and the functions that it calls."""
        names = [entry]
        for name in names:
            calls = (node for node in self.functions[name].walk() if node.op == "call")
            names += {node.attrs["function"]: None for node in calls}.keys() - names
        functions = {name: graph for name, graph in self.functions.items() if name in names}
        return Program(functions, self.names_of_outputs(entry), self.origin, self.runtimes)

    def names_of_outputs(self, entry: str) -> list[str]:
        graph = self.functions[entry]
        return self.output_names if entry == self.entry else output_names(graph)

    @property
    def main(self) -> Graph:
        return self.functions[self.entry]

    def __str__(self) -> str:
        return "\n".join(
            line
            for name, graph in self.functions.items()
            for line in (f"{name}({', '.join(map(repr, graph.inputs))}):", *graph.lines("    "))
        )

    def verify(self) -> None:
        fault = next(verifier.faults(self), None)
        assert fault is None, f"{fault}\n{self}"

    def returned(self) -> set[Value]:
        """The values that a function or a branch hands back."""
        graphs = [*self.functions.values(), *(r for node in self.walk() for r in node.regions)]
        return {value for graph in graphs for value in graph.outputs}

    def uncalled(self) -> list[str]:
        called = {
            node.attrs["function"]
            for name, graph in self.functions.items()
            for node in graph.walk()
            if node.op == "call" and node.attrs["function"] != name
        }
        return [name for name in self.functions if name not in called] or list(self.functions)

    def walk(self) -> Iterator[Node]:
        return (node for graph in self.functions.values() for node in graph.walk())

    def values(self) -> list[Value]:
        return list({v: None for graph in self.functions.values() for v in graph.values()})

    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {value: [] for value in self.values()}
        for node in self.walk():
            for value in node.inputs:
                found[value].append(node)
        return found

    def flows(self) -> Iterator[tuple[Value, Value]]:
        """Each value with one that is computed from it, through branches and calls too."""
        for node in self.walk():
            if node.op == "call":
                callee = self.functions[node.attrs["function"]]
                yield from zip(node.inputs, callee.inputs)
                yield from zip(callee.outputs, node.outputs)
            elif node.op == "if":
                for region in node.regions:
                    yield from zip(region.outputs, node.outputs)
            else:
                yield from itertools.product(node.inputs, node.outputs)

    def with_main(self, **changes: Any) -> Program:
        main = dataclasses.replace(self.main, **changes)
        return dataclasses.replace(self, functions={**self.functions, self.entry: main})


def output_names(graph: Graph) -> list[str]:
    """The names that a function gives its outputs, unless some pass has changed their number."""
    names = graph.attributes.get(OUTPUT_NAMES, ())
    is_right = len(names) == len(graph.outputs)
    return list(names) if is_right else [f"output_{index}" for index in range(len(graph.outputs))]


def edges(nodes: Iterable[Node]) -> Iterator[tuple[Value, Value]]:
    """Pair each operand of these nodes with each of its node's results."""
    return ((old, new) for node in nodes for old in node.inputs for new in node.outputs)


def back_edges(nodes: Iterable[Node]) -> Iterator[tuple[Value, Value]]:
    return ((new, old) for old, new in edges(nodes))


def reachable(start: Iterable[Value], steps: Iterable[tuple[Value, Value]]) -> dict[Value, Value]:
    """Every value that the steps lead to, with the nearest start."""
    onward: dict[Value, list[Value]] = {}
    for source, target in steps:
        onward.setdefault(source, []).append(target)
    reached = {value: value for value in start}
    pending = list(reached)
    for source in pending:
        for target in onward.get(source, ()):
            if target not in reached:
                reached[target] = reached[source]
                pending.append(target)
    return reached


def defined_symbols(node: Node) -> list[dims.Symbol]:
    """The symbols that a node defines, unless an earlier one did."""
    whole = [dim for value in node.outputs for dim in value.shape if dims.is_symbol(dim)]
    return [*node.attrs["symbols"], *whole] if node.op == "bind" else whole


class Names:
    """Gives out names that are not taken."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._counts = dict.fromkeys(taken, 0)

    def reserve(self, name: str) -> None:
        self._counts.setdefault(name, 0)

    def free(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


def name_values(program: Program) -> Program:
    """Give every value a name of its own: one without is named after what it helps to compute."""
    values, names = program.values(), Names()

    owners = {value: value.name for value in values if value.name}
    for node in reversed(list(program.walk())):
        if node.outputs and node.output in owners:
            for value in node.inputs:
                owners.setdefault(value, owners[node.output])
    # The model's own names go first, so that none of them has to give way.
    inputs = set(program.main.inputs)
    # Entries may share the names of their parameters.
    kept = {value for value in program.inputs() if value.name} - inputs
    for value in sorted(values, key=lambda v: (not v.name, v not in inputs, v not in kept)):
        if value in kept:
            names.reserve(value.name)
            continue
        op = value.producer.op if value.producer else "constant"
        value.name = names.free(value.name or (f"{owners[value]}/{op}" if value in owners else op))
    return program
