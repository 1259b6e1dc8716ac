"""Opens an ONNX model for editing, imports it as it stands, checks it, and saves it."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from .. import dtypes
from ..errors import require
from ..files import replacing
from ..frontends.onnx.files import deserialized, load_model, load_tensor
from ..frontends.onnx.graphs import code_of, from_proto, graphs_of, to_proto, values_of
from ..frontends.onnx.importer import import_model
from ..frontends.onnx.opsets import with_opset
from ..frontends.onnx.tracing import Trace
from ..graph import dims
from ..graph.builder import constant
from ..graph.program import OBJECT, Names, Program
from .reader import opset_of

_SMALL = 1024  # elements of a constant whose numbers ONNX's shape inference may need
_MOST_BYTES = 2_000_000_000  # of the tensors in one protobuf, which ends at 2**31
_ONNX_ERRORS = (ValidationError, InferenceError, RuntimeError, ValueError)


@dataclasses.dataclass
class Document:
    """A model in which no two tensors have one name. It shares nothing that it may change."""

    model: ir.Model

    @classmethod
    def open(cls, source: Path | onnx.ModelProto) -> "Document":
        path = source if isinstance(source, Path) else None
        proto = load_model(source) if isinstance(source, Path) else copy.deepcopy(source)
        require(proto.graph.output, "the model has no graph with outputs")
        model = deserialized(proto)
        for graph in graphs_of(model):
            for value in graph.initializers.values():
                value.const_value = _loaded(value.const_value, path)
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        node.attributes[name] = ir.AttrTensor(name, _loaded(attribute.value, path))
        # An input with an initializer is a constant here, as it is in the importer.
        fed = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(fed)
        model.ir_version = max(model.ir_version, 4)
        _name_apart(model)
        return cls(model)

    @property
    def opset(self) -> int:
        return opset_of(self.model)

    def bind(self, tensors: Mapping[str, Any]) -> None:
        """Make constants of some inputs, from arrays or ONNX tensors."""
        graph = self.model.graph
        for value in [value for value in graph.inputs if value.name in tensors]:
            graph.inputs.remove(value)
            value.const_value = ir.tensor(tensors[value.name], name=value.name)
            value.shape = value.const_value.shape
            graph.register_initializer(value)

    def declare(self, program: Program, with_sizes: bool) -> None:
        """Give the inputs and outputs the program's types: where they have none, or everywhere."""
        graph, main = self.model.graph, program.main
        known = {value.name: value for value in main.inputs}
        known |= dict(zip(program.output_names, main.outputs))
        for value in (*graph.inputs, *graph.outputs):
            if (own := known.get(value.name)) is None or own.dtype == OBJECT:
                continue
            value.type = value.type or ir.TensorType(code_of(own.dtype))
            if (value.shape is None or with_sizes) and isinstance(value.type, ir.TensorType):
                value.shape = ir.Shape([_dimension(dim) for dim in own.shape])

    def imported(self, shapes: Any = None) -> tuple[Program, Trace]:
        inferred = self._outline(as_inputs=True)
        with contextlib.suppress(*_ONNX_ERRORS):  # the import says more of what is wrong
            inferred = onnx.shape_inference.infer_shapes(inferred)
        graphs = graphs_of(from_proto(inferred))
        typed = (value for graph in graphs for value in values_of(graph) if value.type)
        trace = Trace({value.name: ir.to_proto(value) for value in typed})
        weights = [constant(v.const_value.numpy(), name=v.name) for v in self._weights()]
        return import_model(self._outline(as_inputs=False), None, shapes, weights, trace), trace

    def _weights(self) -> list[Any]:
        large = (v for v in self.model.graph.initializers.values() if v.const_value.size > _SMALL)
        return [value for value in large if value.dtype in map(code_of, dtypes.ALL)]

    def _outline(self, as_inputs: bool) -> onnx.ModelProto:
        """Serialize the model without its large weights, or with inputs in their place."""
        weights = self._weights()
        tensors = [value.const_value for value in weights]
        try:
            for value in weights:
                value.const_value = ir.tensor(np.zeros(0, value.dtype.numpy()))
            proto = to_proto(self.model)
        finally:
            for value, tensor in zip(weights, tensors):
                value.const_value = tensor
        names = {value.name for value in weights}
        for field in proto.graph.initializer, proto.graph.value_info:
            for position in reversed([at for at, x in enumerate(field) if x.name in names]):
                del field[position]
        for value, tensor in zip(weights, tensors) if as_inputs else ():
            info = helper.make_tensor_value_info(value.name, tensor.dtype, tensor.shape.numpy())
            proto.graph.input.append(info)
        return proto

    def raise_opset(self, opset: int) -> None:
        old, weights = self.model, {value.name: value.const_value for value in self._weights()}
        self.model = from_proto(with_opset(self._outline(as_inputs=True), opset))
        self.bind(weights)
        self.model.metadata_props.update(old.metadata_props)
        least = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
        self.model.ir_version = max(old.ir_version, least)
        _name_apart(self.model)

    def faults(self) -> str:
        """Say what ONNX's checker finds wrong. Runtimes take many a file that it refuses."""
        try:
            onnx.checker.check_model(self._outline(as_inputs=True), full_check=True)
        except _ONNX_ERRORS as error:
            return " ".join(str(error).split())
        return ""

    def save(self, path: Path | None) -> onnx.ModelProto:
        """Serialize the model, and save it. Over 2 GB, its tensors go into `data_file(path)`."""
        tensors = (v.const_value for g in graphs_of(self.model) for v in g.initializers.values())
        if path is None or sum(tensor.nbytes for tensor in tensors) < _MOST_BYTES:
            proto = to_proto(self.model)
            if path:
                with replacing(path) as draft:
                    draft.write_bytes(proto.SerializeToString())
            return proto
        data = data_file(path)
        with replacing(path) as draft:
            ir.save(self.model, draft, "protobuf", data.name, _SMALL, max_workers=1)
            os.replace(draft.with_name(data.name), data)
        return load_model(path)


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _loaded(tensor: Any, path: Path | None) -> Any:
    """Load a tensor with our reader, which trusts neither its header nor the place of its data."""
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    raw = getattr(tensor, "raw", None)
    proto = raw if isinstance(raw, onnx.TensorProto) else ir.to_proto(tensor)
    return ir.tensor(load_tensor(proto, path), name=tensor.name, doc_string=tensor.doc_string)


def _name_apart(model: Any) -> None:
    values = [value for graph in graphs_of(model) for value in values_of(graph) if value.name]
    names, seen = Names(value.name for value in values), set()
    for value in values:
        value.name = names.free(value.name) if value.name in seen else value.name
        seen.add(value.name)


def _dimension(dim: dims.Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    return dim.name if dims.is_symbol(dim) and dims.is_named(dim) else None
