"""Counts the work that one run of a model gives a device, which needs no device to count."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from tvm import relax

_VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class Cost(NamedTuple):
    launches: int  # of ops or kernels
    bytes_written: int  # by their float results


def _float_bytes(dtype: str, shape: Iterable[Any]) -> int:
    return np.dtype(dtype).itemsize * math.prod(map(int, shape)) if "float" in dtype else 0


def cost_of_file(model: onnx.ModelProto) -> Cost:
    """Counts the nodes that follow from an input and do more than reshape. Sizes must be static."""
    ordered = ir.from_proto(model)
    ordered.graph.sort()  # ONNX Runtime's converter puts its casts last
    bare = ir.to_proto(ordered)
    del bare.graph.value_info[:]  # which a converter may have left stale
    graph = onnx.shape_inference.infer_shapes(bare, strict_mode=True, data_prop=True).graph
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}

    def bytes_of(name: str) -> int:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(types[name].elem_type).name
        return _float_bytes(dtype, (dim.dim_value for dim in types[name].shape.dim))

    varying, written = {value.name for value in graph.input}, []
    for node in graph.node:
        if varying.intersection(node.input):
            varying.update(node.output)
            if node.op_type not in _VIEWS:
                written.append(sum(map(bytes_of, node.output)))
    return Cost(len(written), sum(written))


def cost_of_module(module: Any) -> Cost:
    """Counts the kernels that Relax's own fusion makes. A lone reshape is none."""
    steps = relax.transform
    fused = relax.get_pipeline("zero")(steps.DecomposeOpsForInference()(module))
    written = []

    def count(expr: Any) -> None:
        if isinstance(expr, relax.Call) and getattr(expr.op, "name", None) == "relax.call_tir":
            results = getattr(expr.ty, "fields", [expr.ty])
            written.append(sum(_float_bytes(str(x.dtype), x.shape.values) for x in results))

    relax.analysis.post_order_visit(steps.RewriteDataflowReshape()(fused)["main"], count)
    return Cost(len(written), sum(written))
