"""Runs a node that could not be imported in ONNX Runtime, so that samples pass through it."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from ... import dtypes
from ...errors import Error, require
from ...graph.program import OBJECT, Node
from ...reference.interpreter import Sizes
from .runtimes import session_for
from .tracing import Left
from .widening import widen


def run_left_node(node: Node, operands: list[np.ndarray], sizes: Sizes) -> Sequence[np.ndarray]:
    """A `run_opaque` for the interpreter. A random op gives the same numbers in every run."""
    left: Left = node.origin
    require(
        importlib.util.find_spec("onnxruntime"),
        f"the {left.cause}. The extra `check` installs ONNX Runtime, which can run it",
    )
    own = onnx.NodeProto()
    own.CopyFrom(left.node)
    is_random = (
        onnx.defs.has(own.op_type) and "seed" in onnx.defs.get_schema(own.op_type).attributes
    )
    if is_random and all(attribute.name != "seed" for attribute in own.attribute):
        own.attribute.append(helper.make_attribute("seed", 1 if own.op_type == "Dropout" else 1.0))
    given = iter(_as_fed(array, value.dtype) for array, value in zip(operands, node.inputs))
    feeds = {
        name: next(given) if count is None else [next(given) for _ in range(count)]
        for name, count in left.inputs.items()
    }
    inputs = [helper.make_value_info(name, _type_of(feed)) for name, feed in feeds.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in own.output if name]
    graph = helper.make_graph([own], "alone", inputs, outputs)
    model = ir.from_proto(
        helper.make_model(graph, opset_imports=left.opsets, functions=left.functions, ir_version=10)
    )
    widen(model)
    try:
        results = session_for(ir.to_proto(model).SerializeToString()).run(None, feeds)
    except Exception as error:  # ONNX Runtime's have no common base
        raise Error(f"the {left.cause}, and ONNX Runtime cannot run it either: {error}") from error
    return [result if isinstance(result, np.ndarray) else _boxed(result) for result in results]


def _boxed(item: Any) -> np.ndarray:
    """A sequence or a map, as the interpreter hands it on."""
    box = np.empty((), object)
    box[()] = item
    return box


def _as_fed(array: np.ndarray, dtype: str) -> Any:
    if dtype == OBJECT:
        return (
            array.item()
            if array.dtype == object and not array.ndim and not isinstance(array.item(), str)
            else array
        )
    return np.asarray(
        dtypes.convert(array, "float32" if dtype in dtypes.HALVES else dtype), order="C"
    )


def _type_of(feed: Any) -> onnx.TypeProto:
    if isinstance(feed, list):
        return helper.make_sequence_type_proto(
            _type_of(feed[0] if feed else np.zeros(0, "float32"))
        )
    code = (
        onnx.TensorProto.STRING
        if feed.dtype.kind in "OU"
        else helper.np_dtype_to_tensor_dtype(feed.dtype)
    )
    return helper.make_tensor_type_proto(code, None)
