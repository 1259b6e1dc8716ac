"""How to write each of our ops as a Relax call. Symbolic sizes arrive as Relax's own."""

from typing import Any

from tvm import relax
from tvm.relax import op

from ...graph import dims
from ...graph.program import Node
from ...lowering.working_dtypes import immediate
from .. import common_writers as common
from ..common_writers import OpWriter, by_name
from ..writing import Expr

_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def can_write(node: Node) -> bool:
    if node.op not in WRITERS or not common.can_write(node):
        return False
    attrs = node.attrs
    match node.op:
        case "pad":
            sides = zip(attrs["widths"], node.inputs[0].shape)
            # TVM reflects and wraps only once.
            is_once = (isinstance(size, int) and max(pair) < size for pair, size in sides)
            is_static = all(map(dims.is_static, attrs["widths"]))
            return is_static and (attrs["mode"] == "constant" or all(is_once))
        case "argmax" | "argmin":
            return node.output.dtype == "int64"
        case "rms_norm":  # in float16, where a device must see it as one op
            is_usual = attrs["scale"] and attrs["along"] == attrs["axes"]
            return is_usual and node.output.dtype == "float16"
        case "layer_norm":
            return attrs["center"] and attrs["scale"]
    return True


def _pad(node: Node, x: Expr, value: Expr, widths: Any, mode: str) -> Expr:
    flat = [width for pair in widths for width in pair]
    return op.nn.pad(x, flat, _PAD_MODES[mode], float(immediate(node.inputs[1])))


def _slice(node: Node, x: Expr, axes: Any, starts: Any, counts: Any, steps: Any) -> Expr:
    stops = [start + count * step for start, count, step in zip(starts, counts, steps)]
    inbound = not dims.is_static([*starts, *counts, *(node.inputs[0].shape[a] for a in axes)])
    return op.strided_slice(x, list(axes), list(starts), stops, list(steps), inbound)


def _arg_extreme(node: Node, x: Expr, axes: tuple[int], keepdims: bool, last: bool) -> Expr:
    return getattr(op, node.op)(x, axes[0], keepdims)


def _matmul(node: Node, a: Expr, b: Expr, transpose_a: bool, transpose_b: bool) -> Expr:
    widens = node.output.dtype != node.inputs[0].dtype
    return op.matmul(a, b, node.output.dtype if widens else None)


def _clip(node: Node, x: Expr, *bounds: Expr) -> Expr:
    number = float if node.output.is_float else int
    return op.clip(x, *(number(immediate(bound)) for bound in node.inputs[1:]))


def _kernel(node: Node, *operands: Expr, name: str, shape: Any) -> Expr:
    result = relax.TensorType(shape, node.output.dtype)
    return op.call_dps_packed(name, relax.Tuple(operands), result)


def _norm(node: Node, *operands: Expr, axes: Any, epsilon: float, **_: Any) -> Expr:
    return getattr(op.nn, node.op)(*operands, list(axes), epsilon)


WRITERS: dict[str, OpWriter] = {
    **common.writers(op),
    **by_name(op, ["round", "square", "sort", "reshape", "broadcast_to", "gather_elements"]),
    **by_name(op.nn, ["gelu", "gelu_tanh", "silu"]),
    **dict.fromkeys(["layer_norm", "rms_norm"], _norm),
    **dict.fromkeys(["argmax", "argmin"], _arg_extreme),
    **dict.fromkeys(["identity", "barrier"], lambda node, x: x),
    **dict.fromkeys(["kernel", "size_check"], _kernel),
    "arange": lambda node, count, start, step: op.arange(0, count, 1, "int64"),
    "argsort": lambda node, x, **attrs: op.argsort(x, **attrs, dtype=node.output.dtype),
    "cast": lambda node, x: op.astype(x, node.output.dtype),
    "clip": _clip,
    "concat": lambda node, *parts, axis: op.concat(list(parts), axis),
    "full": lambda node, value, shape: op.full(shape, value, node.output.dtype),
    "leaky_relu": lambda node, x, alpha: op.nn.leakyrelu(x, alpha),
    "matmul": _matmul,
    "pad": _pad,
    "size": lambda node, dim: op.reshape(op.shape_to_tensor(relax.ShapeExpr([dim])), ()),
    "slice": _slice,
    "topk": lambda node, x, k, axis, largest: op.topk(
        x, k, axis, "both", largest, node.outputs[1].dtype
    ),
    "transpose": lambda node, x, axes: op.permute_dims(x, list(axes)),
}
