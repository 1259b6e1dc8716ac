"""A plan says what a pass changes, and `apply` builds the program that results."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..dtypes import convert
from ..gc_pause import gc_paused
from .builder import Builder, coming_from, repeat
from .casts import cast
from .program import Graph, Node, Program, Tree, Value, flatten, name_values, nest

Place = tuple[Any, int]  # of an output: its function's name or its branch, and its position


class Retyping(NamedTuple):
    operands: Sequence[str]
    results: Sequence[str]


class Rewrite(NamedTuple):
    """Another way to compute a tensor: what `emit` makes of some earlier tensors."""

    operands: Sequence[Value]
    emit: Callable[..., Value]


@dataclass
class Plan:
    """The changes that a pass makes to a program.

    rewritten: tensors that are computed in another way.
    retyped: nodes that compute in other dtypes. Casts go round them.
    replaced: nodes that give way to what a function of the node and its operands emits.
    stored: tensors whose dtype changes. Each consumer takes such a tensor straight from the
        dtype that it was computed in, so that no casts come in pairs.
    dissolved: casts that pass their last operand on as it is, for each consumer to convert.
    inputs: for an input of an entry, its new dtype, and the way from there to the old input.
    loaded: for a weight whose dtype changes, how to load its new values.
    attributes: for a function by name, attributes to set.
    bound: inputs of entries, and constants, that give way to other constants.
    outputs: for a function's name or a branch, and a position, what to return there. The function
        is given the way from any old value to its new one, in a dtype of its choice.
    keep_storage: widen a constant in the graph, and not at compile time.
    """

    rewritten: dict[Value, Rewrite] = field(default_factory=dict)
    retyped: dict[Node, Retyping] = field(default_factory=dict)
    replaced: dict[Node, Callable[..., Any]] = field(default_factory=dict)
    stored: dict[Value, str] = field(default_factory=dict)
    dissolved: set[Node] = field(default_factory=set)
    inputs: dict[Value, tuple[str, Callable[[Value], Value]]] = field(default_factory=dict)
    bound: dict[Value, Value] = field(default_factory=dict)
    loaded: dict[Value, Callable[[], Any]] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    outputs: dict[Place, Callable[[Callable[..., Value]], Value]] = field(default_factory=dict)
    keep_storage: bool = False

    def dtype_of(self, value: Value) -> str:
        return self.stored.get(value, value.dtype)

    def apply(self, program: Program) -> Program:
        """Return the new program, or the same object if there is nothing to do."""
        is_empty = self == Plan(keep_storage=self.keep_storage)
        return program if is_empty else self.rebuild(program)

    @gc_paused()
    def rebuild(self, program: Program) -> Program:
        """Return a new program, which shares no node with the old one."""
        rewriter = _Rewriter(self, program)
        functions = {name: rewriter.function(name, g) for name, g in program.functions.items()}
        return name_values(dataclasses.replace(program, functions=functions))


class _Rewriter:
    def __init__(self, plan: Plan, program: Program) -> None:
        self.plan, self.program = plan, program
        self.new = dict(plan.bound)  # in the dtype that its consumers start from
        self.computed: dict[Value, Value] = {}  # before any cast back

    def function(self, name: str, graph: Graph) -> Graph:
        with Builder() as builder:
            inputs = [self._input(value) for value in graph.inputs if value not in self.plan.bound]
            self._nodes(graph)
            outputs = self._outputs(name, graph)
        return builder.finish(
            inputs,
            outputs,
            input_layout=self._unbound(nest(graph.input_layout, graph.inputs)),
            output_layout=graph.output_layout,
            origin=graph.origin,
            is_public=graph.is_public,
            carried=graph.carried,
            attributes=graph.attributes | self.plan.attributes.get(name, {}),
        )

    def _outputs(self, key: str | Graph, graph: Graph, dtypes: Sequence[str] = ()) -> list[Value]:
        changed, wanted = self.plan.outputs, dict(enumerate(dtypes))
        return [
            changed[key, at](self._get) if (key, at) in changed else self._get(old, wanted.get(at))
            for at, old in enumerate(graph.outputs)
        ]

    def _unbound(self, trees: Sequence[Tree[Value]]) -> tuple[Tree[None], ...]:
        """The layout of the inputs that are left."""
        bound = self.plan.bound.keys()
        left = (tree for tree in trees if not flatten(tree) or not bound >= set(flatten(tree)))
        return tuple(self._unbound(tree) if isinstance(tree, tuple) else None for tree in left)

    def _input(self, old: Value) -> Value:
        dtype, restore = self.plan.inputs.get(old, (self.plan.dtype_of(old), lambda value: value))
        load = self.plan.loaded.get(old) or (old.load and (lambda: convert(old.array(), dtype)))
        parameter = dataclasses.replace(old, dtype=dtype, load=load)
        self.new[old] = restore(parameter)
        return parameter

    def _get(self, old: Value, dtype: str | None = None) -> Value:
        value, dtype = self.new.get(old, old), dtype or self.plan.dtype_of(old)
        if self.plan.keep_storage and value.constant is not None:
            value = cast(value, self.plan.stored.get(old) or self.plan.dtype_of(value))
        return cast(value, dtype, any_nan=old in self.plan.stored, fold=not self.plan.keep_storage)

    def _nodes(self, graph: Graph) -> None:
        for node in graph.nodes:
            with coming_from(node.source):
                for old, value in zip(node.outputs, self._node(node), strict=True):
                    if rewrite := self.plan.rewritten.get(old):
                        value = rewrite.emit(*map(self._get, rewrite.operands))
                    self.computed[old] = value
                    if old not in self.plan.stored and node not in self.plan.dissolved:
                        value = cast(value, old.dtype)
                    value.name = value.name or old.name
                    self.new[old] = value

    def _node(self, node: Node) -> Sequence[Value]:
        if node in self.plan.dissolved:
            old = node.inputs[-1]
            return [self.computed.get(old, self.new.get(old, old))]
        typing = self.plan.retyped.get(node) or self._usual_typing(node)
        operands = [self._get(old, dtype) for old, dtype in zip(node.inputs, typing.operands)]
        replacement = self.plan.replaced.get(node)
        if node.regions:
            node = copy.copy(node)
            dtypes = typing.results if node.op == "if" else ()
            node.regions = [self._region(region, dtypes) for region in node.regions]
        if replacement is None:
            return repeat(node, operands, typing.results)
        results = replacement(node, *operands)
        return [results] if isinstance(results, Value) else results

    def _usual_typing(self, node: Node) -> Retyping:
        if node.op == "call":
            callee = self.program.functions[node.attrs["function"]]
            sides = callee.inputs, callee.outputs
            return Retyping(*([self.plan.dtype_of(value) for value in side] for side in sides))
        results = [self.plan.dtype_of(v) if node.regions else v.dtype for v in node.outputs]
        return Retyping([value.dtype for value in node.inputs], results)

    def _region(self, region: Graph, dtypes: Sequence[str]) -> Graph:
        with Builder(branch=True) as builder:
            inputs = [self._input(value) for value in region.inputs]
            self._nodes(region)
            outputs = self._outputs(region, region, dtypes)
        return builder.finish(inputs, outputs, origin=region.origin)
