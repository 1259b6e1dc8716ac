"""Writes the ops that the passes add as ONNX nodes, in forms that the main runtimes support."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..errors import require
from ..frontends.onnx.graphs import code_of
from ..frontends.onnx.schemas import find_schema
from ..graph import dims
from ..graph.program import Node

if TYPE_CHECKING:
    from .writer import Writer

Operand: TypeAlias = ir.Value | np.ndarray

_PLAIN = {
    **{
        name.lower(): name
        for name in [
            "Abs",
            "Equal",
            "Floor",
            "Greater",
            "IsNaN",
            "Less",
            "Log",
            "Round",
            "Sign",
            "Where",
            "Add",
        ]
    },
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg"},
    **{"minimum": "Min"},
    **{"logical_or": "Or", "logical_and": "And", "logical_not": "Not"},
    **{"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual"},
}


def _plain(writer: Writer, node: Node, *operands: Operand) -> ir.Value:
    return writer.emit(_PLAIN[node.op], *operands, dtypes=[value.dtype for value in node.inputs])


def _maximum(writer: Writer, node: Node, x: ir.Value, y: Operand) -> ir.Value:
    """ONNX's takes any number of operands, so one that we have just written takes this one too."""
    return writer.emit(
        "Max", *writer.taken_back(node.inputs[0], "Max"), y, dtypes=[node.output.dtype]
    )


def _reduced(writer: Writer, op_type: str, x: Operand, axes: tuple[int, ...]) -> ir.Value:
    if "axes" in find_schema(op_type, writer.opset).attributes:
        return writer.emit(op_type, x, axes=list(axes))
    return writer.emit(op_type, x, np.array(axes, "int64"))


def _scale_of(
    writer: Writer,
    node: Node,
    x: Operand,
    axes: tuple[int, ...],
    top: float,
    least: float,
    signed: bool,
    **_: Any,
) -> ir.Value:
    """Core ML has no Abs, Log or Floor, so this is no power of two. An infinity stays one."""
    peaks: list[Operand] = [
        _reduced(writer, "ReduceMax", x, axes),
        np.array(2 * least * top, "float32"),
    ]
    if signed:
        peaks.append(
            writer.emit("Mul", _reduced(writer, "ReduceMin", x, axes), np.array(-1, "float32"))
        )
    peak = writer.emit(
        "Min", writer.emit("Max", *peaks), np.array(dtypes.limits("float32")[1], "float32")
    )
    return writer.emit("Mul", peak, np.array(1 / (2 * top), "float32"))


def _reshape(writer: Writer, node: Node, x: Operand, shape: dims.Shape) -> ir.Value:
    before = node.inputs[0].shape
    copied = (
        0 if not isinstance(size, int) and before[at : at + 1] == (size,) else size
        for at, size in enumerate(shape)
    )
    return writer.emit("Reshape", x, writer.sizes(tuple(copied)))


def _slice(
    writer: Writer, node: Node, x: Operand, axes: Any, starts: Any, counts: Any, steps: Any
) -> ir.Value:
    require(set(steps) == {1}, "a slice with steps is not written to ONNX")
    ends = writer.sizes(tuple(start + count for start, count in zip(starts, counts)))
    return writer.emit("Slice", x, writer.sizes(starts), ends, np.array(axes, "int64"))


def _norm(
    writer: Writer, node: Node, *operands: Operand, axes: Any, epsilon: float, **_: Any
) -> ir.Value:
    op_type = "LayerNormalization" if node.op == "layer_norm" else "RMSNormalization"
    return writer.emit(op_type, *operands, axis=-len(axes), epsilon=float(epsilon))


def _cast(writer: Writer, x: Operand, dtype: str) -> ir.Value:
    return writer.emit("Cast", x, dtypes=[dtype], to=code_of(dtype))


WRITERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(["barrier", "identity"], lambda writer, node, x: x),
    **dict.fromkeys(["layer_norm", "rms_norm"], _norm),
    "require": lambda *_, **__: None,
    "cast": lambda writer, node, x: _cast(writer, x, node.output.dtype),
    "round_float16": lambda writer, node, x: _cast(
        writer, _cast(writer, x, "float16"), node.output.dtype
    ),
    "not_equal": lambda writer, node, *operands: writer.emit(
        "Not", writer.emit("Equal", *operands, dtypes=[node.inputs[0].dtype])
    ),
    "max": lambda writer, node, x, axes, keepdims: _reduced(writer, "ReduceMax", x, axes),
    "maximum": _maximum,
    "scale_of": _scale_of,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": lambda writer, node, x, axes: writer.emit("Transpose", x, perm=list(axes)),
    "concat": lambda writer, node, *parts, axis: writer.emit("Concat", *parts, axis=axis),
    "broadcast_to": lambda writer, node, x, shape: writer.emit("Expand", x, writer.sizes(shape)),
    "take": lambda writer, node, x, indices, axis, mode: writer.emit(
        "Gather", x, indices, axis=axis
    ),
}
