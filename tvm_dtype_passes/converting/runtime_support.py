"""Says which operands of an ONNX node may be 16 bits wide, by its schema and the main runtimes."""

from typing import NamedTuple

import onnx_ir as ir

from ..errors import Error
from ..frontends.onnx.graphs import DTYPE_ATTRIBUTES, graphs_of
from ..frontends.onnx.schemas import NEWEST_OPSET, find_schema, formals

# ONNX Runtime's own ops whose floats may all be float16.
_MICROSOFT = """Attention BiasAdd BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu Gelu
    FusedMatMul GatherBlockQuantized GroupNorm GroupQueryAttention MatMulNBits MultiHeadAttention
    QuickGelu RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization"""
_ALWAYS_WIDE = ("roi", "scales")  # of Resize
IMPLY_FLOAT32 = ("SequenceEmpty", "RandomNormal", "RandomUniform")  # unless `dtype` is given
# ONNX Runtime has no kernel for these from opset 22 on.
_UP_TO_21 = ("Random", "Multinomial", "RoiAlign", "MaxRoiPool", "GlobalLpPool")


class Kernel(NamedTuple):
    """How a node may be narrow.

    opset: the first, from the model's on, that allows it.
    wide_operands: the positions among its inputs that are float32 even then.
    """

    opset: int
    wide_operands: tuple[int, ...] = ()


def last_opset(model: ir.Model) -> int:
    """Give the last opset in which ONNX Runtime still runs every node."""
    nodes = (node for graph in graphs_of(model) for node in graph)
    return 21 if any(node.op_type.startswith(_UP_TO_21) for node in nodes) else NEWEST_OPSET


def narrow_kernel(node: ir.Node, floats: set[ir.Value], opset: int, dtype: str) -> Kernel | None:
    """Say how a node may take and give its `floats` in `dtype`. None says that it may not."""
    if node.domain not in ("", "ai.onnx"):
        is_known = node.domain == "com.microsoft" and node.op_type in _MICROSOFT.split()
        return Kernel(opset) if is_known and dtype == "float16" else None
    reduction = node.attributes.get("reduction")
    if node.op_type.startswith("Scatter") and reduction and reduction.value != "none":
        return None  # ONNX Runtime has no such kernel
    if any(x.is_ref() and x.name in (*DTYPE_ATTRIBUTES, "value") for x in node.attributes.values()):
        return None
    is_declared = node.op_type in (*IMPLY_FLOAT32, "ConstantOfShape", "EyeLike", "CastLike")
    is_declared |= "Sequence" in node.op_type
    is_declared |= any(name in DTYPE_ATTRIBUTES for name in node.attributes)
    for version in range(opset, NEWEST_OPSET + 1):
        try:
            schema = find_schema(node.op_type, version)
        except Error:
            return None
        inputs = formals(schema.inputs, len(node.inputs)) if schema.inputs else []
        taken = {at: formal for at, formal in enumerate(inputs) if node.inputs[at] in floats}
        outputs = zip(formals(schema.outputs, len(node.outputs)), node.outputs)
        given = [formal for formal, value in outputs if value in floats]
        wide = tuple(at for at, formal in taken.items() if formal.name in _ALWAYS_WIDE)
        narrow = [formal for at, formal in taken.items() if at not in wide]
        follows = is_declared or {f.type_str for f in given} <= {f.type_str for f in narrow}
        allows = (any(f"tensor({dtype})" in name for name in f.types) for f in (*narrow, *given))
        if follows and all(allows):
            return Kernel(version, wide)
    return None
