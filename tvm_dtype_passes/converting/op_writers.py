"""Writes the ops that the passes add as ONNX nodes, in forms that the main runtimes support."""

from __future__ import annotations

import functools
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
    **{name.lower(): name for name in ("Abs", "Add", "Floor", "Log", "Round", "Sign")},
    **{name.lower(): name for name in ("Equal", "Greater", "IsNaN", "Less", "Where")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg"},
    **{"minimum": "Min", "logical_or": "Or", "logical_and": "And", "logical_not": "Not"},
    **{"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual"},
}


def _plain(writer: Writer, node: Node, *operands: Operand) -> ir.Value:
    return writer.emit(_PLAIN[node.op], *operands, dtypes=[value.dtype for value in node.inputs])


def _maximum(writer: Writer, node: Node, x: ir.Value, y: Operand) -> ir.Value:
    # ONNX's takes any number of operands, so one that we have just written takes this one too.
    operands = writer.taken_back(node.inputs[0], "Max")
    return writer.emit("Max", *operands, y, dtypes=[node.output.dtype])


def _reduced(writer: Writer, op_type: str, x: Operand, axes: tuple[int, ...]) -> ir.Value:
    if "axes" in find_schema(op_type, writer.opset).attributes:
        return writer.emit(op_type, x, axes=list(axes))
    return writer.emit(op_type, x, np.array(axes, "int64"))


def _scale_of(writer: Writer, node: Node, x: Operand, axes: tuple[int, ...], **_: Any) -> ir.Value:
    # Core ML has no Abs, Log or Floor, so this is no power of two. An infinity stays one.
    top, number = node.attrs["top"], functools.partial(np.array, dtype="float32")
    peaks = [_reduced(writer, "ReduceMax", x, axes), number(2 * node.attrs["least"] * top)]
    if node.attrs["signed"]:
        peaks.append(writer.emit("Mul", _reduced(writer, "ReduceMin", x, axes), number(-1)))
    peak = writer.emit("Min", writer.emit("Max", *peaks), number(dtypes.limits("float32")[1]))
    return writer.emit("Mul", peak, number(1 / (2 * top)))


def _reshape(writer: Writer, node: Node, x: Operand, shape: dims.Shape) -> ir.Value:
    kept = {at for at, (old, new) in enumerate(zip(node.inputs[0].shape, shape)) if old == new}
    sizes = (0 if at in kept and not isinstance(n, int) else n for at, n in enumerate(shape))
    return writer.emit("Reshape", x, writer.sizes(tuple(sizes)))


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
    "round_float16": lambda w, node, x: _cast(w, _cast(w, x, "float16"), node.output.dtype),
    "not_equal": lambda w, n, *x: w.emit("Not", w.emit("Equal", *x, dtypes=[n.inputs[0].dtype])),
    "max": lambda writer, node, x, axes, keepdims: _reduced(writer, "ReduceMax", x, axes),
    "maximum": _maximum,
    "scale_of": _scale_of,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": lambda writer, node, x, axes: writer.emit("Transpose", x, perm=list(axes)),
    "concat": lambda writer, node, *parts, axis: writer.emit("Concat", *parts, axis=axis),
    "broadcast_to": lambda writer, node, x, shape: writer.emit("Expand", x, writer.sizes(shape)),
    "take": lambda writer, node, x, at, axis, mode: writer.emit("Gather", x, at, axis=axis),
}
