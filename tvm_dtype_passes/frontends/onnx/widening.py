"""Makes each 16-bit float of an ONNX model float32, for a runtime that is to be a reference."""

from collections.abc import Collection

import onnx_ir as ir

from ... import dtypes
from ...graph.program import Names
from .graphs import DTYPE_ATTRIBUTES, code_of, graphs_of, values_of, with_elements
from .tracing import first_result

_HALVES = list(map(code_of, dtypes.HALVES))
_DTYPES = (*DTYPE_ATTRIBUTES, "stash_type", "precision")  # those of inner steps too


def widen(model: ir.Model, unrounded: Collection[str] | None = None) -> None:
    """Widen in place. A cast still rounds, if `unrounded` is given and lacks its node's name."""
    graphs = graphs_of(model)
    names = Names(value.name for graph in graphs for value in values_of(graph))
    for graph in graphs:
        for value in values_of(graph):
            if value.is_initializer() and value.const_value.dtype in _HALVES:
                value.const_value = _widened(value.const_value)
            if value.dtype in _HALVES:
                value.type = with_elements(value.type, "float32")
            if value.producer() and not value.is_graph_output():
                value.type = value.shape = None  # converters leave stale ones
        for node in list(graph):
            key = node.name or first_result(value.name for value in node.outputs)
            to = node.attributes["to"].value if node.op_type == "Cast" else None
            _widen_attributes(node)
            if to in _HALVES and unrounded is not None and key not in unrounded:
                rounded = ir.val(names.free(f"{key}/rounded"))
                cast = ir.node("Cast", node.inputs, {"to": to}, outputs=[rounded])
                graph.insert_before(node, cast)
                node.replace_input_with(0, rounded)
    for function in model.functions.values():
        _widen_attributes(function)


def _widen_attributes(owner: ir.Node | ir.Function) -> None:
    for name, attribute in list(owner.attributes.items()):
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _HALVES:
            owner.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
        elif name in _DTYPES and attribute.value in _HALVES:
            owner.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Make a float32 copy, which takes no memory until it is read."""

    def load() -> ir.TensorProtocol:
        return ir.tensor(dtypes.convert(tensor.numpy(), "float32"))

    return ir.LazyTensor(load, ir.DataType.FLOAT, tensor.shape, name=tensor.name)
