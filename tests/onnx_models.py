"""Small ONNX models for tests, from ONNX's text syntax or from one node."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def parse(text, opset=21, **constants):
    """A model from `(float[n] x) => (y) { y = Add(x, w) }`, with arrays as its initializers.

    Outputs need no types. Functions of the domain "local" may follow the graph.
    """
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph '
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    )
    return model


def tensor_info(name, array):
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


def one_node(
    op_type, feeds, constants=None, *, inputs=None, outputs=("y",), opset=21, **attributes
):
    """A model of one node, whose inputs are the feeds and then the constants, or else `inputs`."""
    constants = constants or {}
    node = helper.make_node(op_type, inputs or [*feeds, *constants], outputs, **attributes)
    graph = helper.make_graph(
        [node],
        op_type,
        [tensor_info(name, np.asarray(array)) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
