"""Reads an ONNX model as a program with one node for each of its own, for a pass to change.

A node's `origin` is the ONNX node, and its op the row that it behaves as. Tensors have the dtypes
and shapes that the import found. One of which nothing is known is an object, and its nodes stay as
they are.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..frontends.onnx.graphs import graphs_of, subgraphs_of, values_of
from ..frontends.onnx.tracing import Trace, first_result
from ..gc_pause import gc_paused
from ..graph import dims
from ..graph.builder import constant
from ..graph.program import OBJECT, Graph, Node, Program, Source, Value
from .labels import label_of
from .runtime_support import narrow_kernel


class Origin(NamedTuple):
    """inputs, outputs: for each tensor of our node, its position in the ONNX node."""

    node: ir.Node
    inputs: list[int]
    outputs: list[int]


class Read(NamedTuple):
    """scopes: for each value, the function that it belongs to.

    containers: the values that are sequences or optionals, and have their elements' dtype.
    composites: the nodes with steps inside that the file does not show.
    """

    program: Program
    scopes: dict[Value, str]
    containers: set[Value]
    composites: list[Node]


@gc_paused()
def read(model: ir.Model, trace: Trace, target: str) -> Read:
    """target: the dtype that nodes may be narrowed to."""
    reader = _Reader(model, trace, target)
    functions = {"main": reader.graph(model.graph, "main")}
    functions["main"].is_public = True
    for name in reader.called:  # it grows as functions call others
        functions[name] = reader.graph(reader.functions[name].graph, name)
    program = Program(functions, [value.name for value in model.graph.outputs], model)
    return Read(program, reader.scopes, reader.containers, reader.composites)


def function_name(identifier: tuple[str, ...]) -> str:
    return ":".join(identifier)


class _Reader:
    def __init__(self, model: ir.Model, trace: Trace, target: str) -> None:
        self.trace, self.target = trace, target
        self.opset = model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 1)
        self.scopes: dict[Value, str] = {}
        self.containers: set[Value] = set()
        self.composites: list[Node] = []
        self.called: list[str] = []
        self.values = {
            v: self._value(v) for graph in graphs_of(model) for v in values_of(graph) if v.name
        }
        self.floats = {own for own, value in self.values.items() if value.dtype in dtypes.FLOATS}
        functions = (f for f in model.functions.values() if self._is_typed(f))
        self.functions = {function_name(f.identifier()): f for f in functions}

    def _is_typed(self, function: ir.Function) -> bool:
        """Whether each of its calls has the same dtypes, so that its body can be given others."""
        boundary = (self.values[value] for value in (*function.inputs, *function.outputs))
        declares = (
            x for node in function.all_nodes() for x in node.attributes.values() if x.is_ref()
        )
        has_open_types = any(
            x.type in (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH) or x.name in ("to", "dtype")
            for x in declares
        )
        return not has_open_types and all(
            v.dtype != OBJECT and v not in self.containers for v in boundary
        )

    def _value(self, own: ir.Value) -> Value:
        producer = own.producer()
        is_stored = producer is None or (
            producer.op_type == "Constant"
            and not any(x.is_ref() for x in producer.attributes.values())
        )
        if is_stored and (tensor := ir.convenience.get_const_tensor(own)) is not None:
            if tensor.dtype != ir.DataType.STRING and tensor.dtype.numpy().name in dtypes.ALL:
                return constant(tensor.numpy(), name=own.name)
            return Value(OBJECT, (), own.name, np.empty(0), origin=tensor)
        traced, declared = self.trace.tensors.get(own.name), self.trace.declared.get(own.name)
        kind = declared.type.WhichOneof("value") if declared else None
        found = {value.dtype for value in traced.values} if traced else set()
        if declared and found <= {OBJECT}:
            found = {_declared_dtype(ir.from_proto(declared.type).type)}
        dtype = found.pop() if len(found) == 1 else OBJECT
        shapes = {value.shape for value in traced.values} if traced else {()}
        ranks = set(map(len, shapes))
        shape = (
            shapes.pop()
            if len(shapes) == 1
            else tuple(dims.fresh() for _ in range(max(ranks, default=0)))
        )
        value = Value(
            dtype if dtype in dtypes.ALL else OBJECT,
            shape,
            own.name,
            origin=None if producer else own,
        )
        if (traced and traced.is_container) or kind in ("sequence_type", "optional_type"):
            self.containers.add(value)
        return value

    def graph(self, graph: ir.Graph, scope: str) -> Graph:
        own = [self.values[value] for value in values_of(graph) if value.name]
        self.scopes.update(dict.fromkeys(own, scope))
        nodes = [self._node(node, scope) for node in graph if not self._is_a_constant(node)]
        inputs, outputs = (
            [self.values[value] for value in side] for side in (graph.inputs, graph.outputs)
        )
        return Graph(inputs, nodes, outputs, origin=graph)

    def _is_a_constant(self, node: ir.Node) -> bool:
        return node.op_type == "Constant" and self.values[node.outputs[0]].constant is not None

    def _node(self, node: ir.Node, scope: str) -> Node:
        places = (
            [at for at, value in enumerate(side) if value is not None and value.name]
            for side in (node.inputs, node.outputs)
        )
        origin, key = Origin(node, *places), first_result(value.name for value in node.outputs)
        inputs = [self.values[node.inputs[at]] for at in origin.inputs]
        outputs = [self.values[node.outputs[at]] for at in origin.outputs]
        regions = [self.graph(body, scope) for body in subgraphs_of(node).values()]
        op, attrs, is_composite = label_of(node, self.trace.imported.get(key))
        if op == "cast" and outputs[0].dtype != OBJECT:
            inputs = inputs[:1]
        elif op == "full":  # its number is an operand, as in our own op
            fill = node.attributes.get("value")
            inputs.append(
                constant(
                    np.zeros(1, "float32") if fill is None or fill.is_ref() else fill.value.numpy()
                )
            )
        is_pinned = any(value.dtype == OBJECT for value in (*inputs, *outputs)) and not regions
        if (
            (name := function_name(node.op_identifier())) in self.functions
            and len(inputs) == len(self.functions[name].inputs) == len(node.inputs)
            and len(outputs) == len(self.functions[name].outputs)
        ):
            op, attrs = "call", {"function": name}
            self.called += [name] * (name not in self.called)
        elif regions:
            op, attrs = "if" if node.op_type == "If" else f"onnx.{node.op_type}", {}
        elif kernel := narrow_kernel(node, self.floats, self.opset, self.target):
            attrs["wide_operands"] = [origin.inputs.index(at) for at in kernel.wide_operands]
            attrs |= (
                {"is_wide_only": True, "narrow_from": kernel.opset}
                if kernel.opset > self.opset
                else {}
            )
        else:
            attrs["is_wide_only"] = True
            is_pinned |= node.domain not in ("", "ai.onnx") and key not in self.trace.imported
        attrs |= {
            "is_onnx": True,
            "is_container": not self.containers.isdisjoint((*inputs, *outputs)),
        }
        found = Node(
            op,
            inputs,
            outputs,
            attrs,
            regions,
            origin,
            Source(node.op_type, node.name or key),
            pinned=is_pinned,
        )
        self.composites += [found] * is_composite
        return found


def _declared_dtype(declared: ir.TypeProtocol | None) -> str:
    is_plain = declared is not None and declared.dtype not in (
        ir.DataType.UNDEFINED,
        ir.DataType.STRING,
    )
    return declared.dtype.numpy().name if declared and is_plain else OBJECT
