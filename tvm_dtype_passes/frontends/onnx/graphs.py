"""Converts a model to and from onnx-ir, and walks its graphs."""

import copy
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

# The attributes by which an op declares the dtype of a result.
DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_MAP_TYPE = "map_type"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Sets the types of maps aside, since onnx-ir has none. `to_proto` puts them back."""
    maps = {}
    boundary = (*proto.graph.input, *proto.graph.output, *proto.graph.value_info)
    if any(map(_has_a_map, boundary)):
        proto = copy.deepcopy(proto)
    for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if _has_a_map(info):
            maps[info.name] = info.type.SerializeToString()
            info.ClearField("type")
    model = ir.from_proto(proto)
    for value in (value for value in values_of(model.graph) if value.name in maps):
        value.meta[_MAP_TYPE] = maps[value.name]
    return model


def _has_a_map(info: onnx.ValueInfoProto) -> bool:
    return info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type")


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    boundary = (*model.graph.inputs, *model.graph.outputs)
    for info, value in zip((*proto.graph.input, *proto.graph.output), boundary):
        if _MAP_TYPE in value.meta:
            info.type.ParseFromString(value.meta[_MAP_TYPE])
    return proto


def graphs_of(model: ir.Model) -> list[ir.Graph]:
    """The main graph, the functions, and every subgraph of those."""
    functions = model.functions.values()
    return [*model.graphs(), *(g for f in functions for g in (f.graph, *f.subgraphs()))]


def subgraphs_of(node: ir.Node) -> dict[str, ir.Graph]:
    """Find a node's subgraphs by attribute, but none that only refers to its function's."""
    own = (x for x in node.attributes.values() if not x.is_ref())
    return {x.name: x.value for x in own if x.type == ir.AttributeType.GRAPH}


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
    yield from (value for node in graph for value in node.outputs)


def code_of(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def with_elements(declared: ir.TypeProtocol | None, dtype: str) -> ir.TypeProtocol:
    """A tensor's type, or that of a sequence of tensors, with another dtype."""
    if declared is None or isinstance(declared, ir.TensorType):
        return ir.TensorType(code_of(dtype))
    return type(declared)(with_elements(declared.elem_type, dtype))
