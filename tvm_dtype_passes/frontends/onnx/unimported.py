"""Runs a node that could not be imported in ONNX Runtime, so that samples pass through it."""

import copy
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
from .tracing import Unimported
from .widening import widen


def run_unimported(node: Node, operands: list[np.ndarray], sizes: Sizes) -> Sequence[np.ndarray]:
    """Run an opaque node for the interpreter. A random op gives the same numbers in every run."""
    left: Unimported = node.origin
    problem = f"the {left.cause}. The extra `check` installs ONNX Runtime, which can run it"
    require(importlib.util.find_spec("onnxruntime"), problem)
    own = copy.deepcopy(left.node)
    is_standard = onnx.defs.has(own.op_type)
    is_random = is_standard and "seed" in onnx.defs.get_schema(own.op_type).attributes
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
    context = {"opset_imports": left.opsets, "functions": left.functions}
    model = ir.from_proto(helper.make_model(graph, ir_version=10, **context))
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
        is_boxed = array.dtype == object and not array.ndim and not isinstance(array.item(), str)
        return array.item() if is_boxed else array
    return np.asarray(dtypes.convert(array, dtypes.accumulator(dtype)), order="C")


def _type_of(feed: Any) -> onnx.TypeProto:
    if isinstance(feed, list):
        first = feed[0] if feed else np.zeros(0, "float32")
        return helper.make_sequence_type_proto(_type_of(first))
    is_text = feed.dtype.kind in "OU"
    code = onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(feed.dtype)
    return helper.make_tensor_type_proto(code, None)
