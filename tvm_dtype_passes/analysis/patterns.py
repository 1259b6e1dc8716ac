"""Finds the norms and activations that are written out in small ops, so that each counts as one op.

Nothing is rewritten. The analyses see each pattern as one node, and the planner gives the tensors
inside it one dtype, so that runtimes still fuse it.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..graph.builder import constant
from ..graph.casts import is_copy
from ..graph.program import Consumers, Graph, Node, Program, Value
from ..graph.signatures import Scaling
from ..reference.interpreter import compute
from ..reference.kernels import KERNELS
from .norm_patterns import Norm, norm_ending_at

_PROBES = np.concatenate([np.linspace(-8, 8, 33), [-1e9, -1e4, -100, -0.1, 0.1, 100, 1e4, 1e9]])
_GATED = {name: KERNELS[name](_PROBES.clip(-500)) for name in ("gelu", "silu")}
_MOST_STEPS = 24  # of an activation, with the casts between them


class Pattern(NamedTuple):
    """Nodes that together compute what `node` does. It has their operands and their result."""

    node: Node
    norm: Norm | None = None

    @property
    def described(self) -> str:
        return f"the {self.node.op} {self.node.output.name!r}"


def find_patterns(program: Program) -> list[Pattern]:
    consumers, returned = program.consumers(), program.returned()
    found: dict[Value, Pattern] = {}
    for node in program.walk():
        if node.signature.scaling == (Scaling.SATURATES,):
            if pattern := _activation_around(node, consumers):
                found[pattern.node.output] = pattern
        elif norm := norm_ending_at(node):
            norm = _with_its_parameters(norm, consumers, returned)
            found[norm.result] = Pattern(_as_one_node(norm), norm)
    return list(found.values())


def collapsed(program: Program, patterns: list[Pattern]) -> tuple[Program, dict[Value, Pattern]]:
    """Make a view in which each pattern is one node. Gives each hidden tensor's pattern too.

    The view shares its values with the program, and their `producer` stays the program's node.
    """
    ending = {pattern.node.output: pattern for pattern in patterns}
    hidden: dict[Value, Pattern] = {}
    used = program.returned()

    def mark(graph: Graph) -> None:
        for node in reversed(graph.nodes):
            pattern = ending.get(node.output) if node.outputs else None
            if node.outputs and all(v in hidden and v not in used for v in node.outputs):
                hidden.update(dict.fromkeys(node.inputs, hidden[node.output]))
                continue
            if pattern:
                hidden.update(dict.fromkeys(node.inputs, pattern))
            for region in node.regions:
                mark(region)
            used.update((pattern.node if pattern else node).inputs)

    def view_of(node: Node) -> Node:
        if node.regions:
            regions = list(map(viewed, node.regions))
            return _standing_for(node.outputs, Node(node.op, node.inputs, [], regions=regions))
        return ending[node.output].node if node.outputs and node.output in ending else node

    def viewed(graph: Graph) -> Graph:
        kept = (n for n in graph.nodes if not n.outputs or not all(v in inner for v in n.outputs))
        return dataclasses.replace(graph, nodes=list(map(view_of, kept)))

    for graph in program.functions.values():
        mark(graph)
    inner = {value: pattern for value, pattern in hidden.items() if value not in used}
    functions = {name: viewed(graph) for name, graph in program.functions.items()}
    return dataclasses.replace(program, functions=functions), inner


def _standing_for(outputs: list[Value], node: Node) -> Node:
    node.outputs = outputs  # the constructor would make it their producer
    return node


def _with_its_parameters(norm: Norm, consumers: Consumers, returned: set[Value]) -> Norm:
    """Extends a norm by the weight that it is multiplied by, and the bias that is then added."""
    for op, field in ("multiply", "gamma"), ("add", "beta"):
        value = norm.result
        is_open = norm.beta is None and getattr(norm, field) is None  # a bias comes last
        while is_open and len(consumers[value]) == 1 and value not in returned:
            (user,) = consumers[value]
            if is_copy(user):
                value = user.output
                continue
            vector = next((v for v in user.inputs if v is not value and v.is_known), None)
            if user.op == op and norm.takes(vector):
                gamma, beta = (vector, norm.beta) if field == "gamma" else (norm.gamma, vector)
                norm = norm._replace(result=user.output, gamma=gamma, beta=beta)
            break
    return norm


def _as_one_node(norm: Norm) -> Node:
    """Make the node that the analyses see in the place of a written-out norm."""
    gamma = constant(np.float32(1)) if norm.gamma is None else norm.gamma
    inputs = [norm.x, gamma, *([] if norm.beta is None else [norm.beta])]
    attrs = {"axes": norm.axes, "along": norm.axes, "epsilon": norm.epsilon, "groups": None}
    attrs |= {"center": True, "scale": True, "factor": norm.factor}
    op = "layer_norm" if norm.is_centred else "rms_norm"
    return _standing_for([norm.result], Node(op, inputs, [], attrs))


def _activation_around(gate: Node, consumers: Consumers) -> Pattern | None:
    """Match a GELU or a SiLU by its values, since exporters order its steps in many ways."""
    x = gate.inputs[0]
    for _ in range(_MOST_STEPS):
        if pattern := _activation_of(x, consumers):
            return pattern
        variables = [v for v in x.producer.inputs if v.constant is None] if x.producer else []
        if not (variables and x.producer and _is_scalar_step(x.producer)):
            break
        x = variables[0]
    return None


def _activation_of(x: Value, consumers: Consumers) -> Pattern | None:
    values, pending = {x: _PROBES}, [x]
    for value in pending:
        for node in consumers[value] if len(pending) < _MOST_STEPS else ():
            operands = [values.get(value, value.constant) for value in node.inputs]
            arrays = [np.ravel(array) for array in operands if array is not None]
            if not _is_scalar_step(node) or node.output in values or len(arrays) < len(operands):
                continue
            with np.errstate(all="ignore"):
                (values[node.output],) = compute(node, arrays, {})
            pending.append(node.output)
            for op, wanted in _GATED.items() if node.op in ("multiply", "divide") else ():
                # This is near enough for the bounds, and takes in the approximations of GELU.
                if np.allclose(values[node.output], wanted, 2.0**-9, 0.03):
                    return Pattern(_standing_for([node.output], Node(op, [x], [])))
    return None


def _is_scalar_step(node: Node) -> bool:
    """Whether it is elementwise on floats, with only single numbers for constants."""
    are_numbers = all(v.constant is None or v.constant.size == 1 for v in node.inputs)
    is_plain = node.kind == "elementwise" and node.op in KERNELS and not node.attrs
    return is_plain and are_numbers and all(v.is_float for v in node.outputs)
