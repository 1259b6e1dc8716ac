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

_TYPED_ATTRIBUTES = (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH)


class Origin(NamedTuple):
    """An ONNX node, and the position in it of each input and output of our node."""

    node: ir.Node
    inputs: list[int]
    outputs: list[int]


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 1)


def function_name(identifier: tuple[str, ...]) -> str:
    return ":".join(identifier)


class Reader:
    """Reads a model, whose nodes may be narrowed to the dtype `target`, into `program`.

    scopes: for each value, the function that it belongs to.
    containers: the values that are sequences or optionals, and have their elements' dtype.
    """

    @gc_paused()
    def __init__(self, model: ir.Model, trace: Trace, target: str) -> None:
        self.trace, self.target, self.opset = trace, target, opset_of(model)
        self.scopes: dict[Value, str] = {}
        self.containers: set[Value] = set()
        self.called: list[str] = []
        self.values = {v: self._value(v) for g in graphs_of(model) for v in values_of(g) if v.name}
        self.floats = {own for own, value in self.values.items() if value.dtype in dtypes.FLOATS}
        functions = (f for f in model.functions.values() if self._is_typed(f))
        self.functions = {function_name(f.identifier()): f for f in functions}
        graphs = {"main": self._graph(model.graph, "main")}
        graphs["main"].is_public = True
        for name in self.called:  # it grows as functions call others
            graphs[name] = self._graph(self.functions[name].graph, name)
        self.program = Program(graphs, [value.name for value in model.graph.outputs], model)

    def _is_typed(self, function: ir.Function) -> bool:
        """Whether each of its calls has the same dtypes, so that its body can be given others."""
        boundary = (self.values[value] for value in (*function.inputs, *function.outputs))
        given = (x for node in function.all_nodes() for x in node.attributes.values() if x.is_ref())
        if any(x.type in _TYPED_ATTRIBUTES or x.name in ("to", "dtype") for x in given):
            return False
        return all(value.dtype != OBJECT and value not in self.containers for value in boundary)

    def _value(self, own: ir.Value) -> Value:
        is_stored = (producer := own.producer()) is None
        if producer is not None and producer.op_type == "Constant":
            is_stored = not any(x.is_ref() for x in producer.attributes.values())
        if is_stored and (tensor := ir.convenience.get_const_tensor(own)) is not None:
            if tensor.dtype != ir.DataType.STRING and tensor.dtype.numpy().name in dtypes.ALL:
                return constant(tensor.numpy(), name=own.name)
            return Value(OBJECT, (), own.name, np.empty(0), origin=tensor)
        traced, declared = self.trace.tensors.get(own.name), self.trace.declared.get(own.name)
        kind = declared.type.WhichOneof("value") if declared else None
        found = {value.dtype for value in traced.values} if traced else set()
        if declared and found <= {OBJECT}:
            found = {_declared_dtype(ir.from_proto(declared.type).type)}
        dtype = found.pop() if len(found) == 1 and found <= set(dtypes.ALL) else OBJECT
        shapes = {value.shape for value in traced.values} if traced else {()}
        rank = max(map(len, shapes), default=0)
        shape = shapes.pop() if len(shapes) == 1 else tuple(dims.fresh() for _ in range(rank))
        value = Value(dtype, shape, own.name, origin=None if producer else own)
        if (traced and traced.is_container) or kind in ("sequence_type", "optional_type"):
            self.containers.add(value)
        return value

    def _graph(self, graph: ir.Graph, scope: str) -> Graph:
        own = [self.values[value] for value in values_of(graph) if value.name]
        self.scopes.update(dict.fromkeys(own, scope))
        nodes = [self._node(node, scope) for node in graph if not self._is_a_constant(node)]
        inputs, outputs = ([self.values[v] for v in x] for x in (graph.inputs, graph.outputs))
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
        regions = [self._graph(body, scope) for body in subgraphs_of(node).values()]
        op, attrs = label_of(node, self.trace.imported.get(key))
        if op == "cast" and outputs[0].dtype != OBJECT:
            inputs = inputs[:1]
        elif op == "full":  # its number is an operand, as in our own op
            fill = node.attributes.get("value")
            is_zero = fill is None or fill.is_ref()
            inputs.append(constant(np.zeros(1, "float32") if is_zero else fill.value.numpy()))
        is_pinned = any(value.dtype == OBJECT for value in (*inputs, *outputs)) and not regions
        callee = self.functions.get(name := function_name(node.op_identifier()))
        counts = None if callee is None else (len(callee.inputs), len(callee.outputs))
        if counts == (len(inputs), len(outputs)) and len(inputs) == len(node.inputs):
            op, attrs = "call", {"function": name}
            self.called += [name] * (name not in self.called)
        elif regions:
            op, attrs = "if" if node.op_type == "If" else f"onnx.{node.op_type}", {}
        elif kernel := narrow_kernel(node, self.floats, self.opset, self.target):
            attrs["wide_operands"] = [origin.inputs.index(at) for at in kernel.wide_operands]
            if kernel.opset > self.opset:
                attrs |= {"is_wide_only": True, "narrow_from": kernel.opset}
        else:
            attrs["is_wide_only"] = True
            is_pinned |= node.domain not in ("", "ai.onnx") and key not in self.trace.imported
        is_container = not self.containers.isdisjoint((*inputs, *outputs))
        attrs |= {"is_onnx": True, "is_container": is_container}
        source = Source(node.op_type, node.name or key)
        return Node(op, inputs, outputs, attrs, regions, origin, source, pinned=is_pinned)


def _declared_dtype(declared: ir.TypeProtocol | None) -> str:
    if declared is None or declared.dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING):
        return OBJECT
    return declared.dtype.numpy().name
