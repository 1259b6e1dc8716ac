"""How to write each of our ops as a Relay call. A symbolic size arrives as an int64 scalar."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relay

from ... import dtypes
from ...graph import dims
from ...graph.program import Node, Role, Value
from ...lowering.working_dtypes import immediate
from .. import common_writers as common
from .. import version
from ..common_writers import OpWriter, by_name
from ..spans import span
from ..writing import Expr


def can_write(node: Node) -> bool:
    if node.op not in WRITERS or not common.can_write(node):
        return False
    attrs = node.attrs
    match node.op:
        case "pad":
            return attrs["mode"] == "constant" and all(map(dims.is_static, attrs["widths"]))
        case "slice":
            sizes = [node.inputs[0].shape[axis] for axis in attrs["axes"]]
            return dims.is_static([*sizes, *attrs["starts"], *attrs["counts"]])
        case "matmul":
            a, b = (value.shape for value in node.inputs)
            return len(a) == len(b) and (len(a) == 2 or (len(a) == 3 and a[0] == b[0]))
        case "floor_mod" | "floor_divide":  # as vectors, these fail a recent LLVM's verifier
            return node.output.dtype not in dtypes.SIGNED or dims.size(node.output.shape) == 1
        case "full" | "conv_transpose" | "bitwise_not" | "isnan":
            # Stock Relay has no shape function for isnan, and a wrong one for bitwise_not.
            return dims.is_static(node.output.shape)
        case "conv":
            return node.output.rank == 4 or attrs["groups"] == 1
        case "layer_norm":
            return len(attrs["axes"]) == 1
    return True


def int64(number: Any) -> Expr:
    return relay.const(np.array(number, "int64"), "int64")


def _vector(sizes: Sequence[Any]) -> Expr:
    parts = [int64([x]) if isinstance(x, int) else relay.reshape(x, [1]) for x in sizes]
    return relay.concatenate(parts, 0)


def restated(x: Expr, shape: dims.Shape) -> Expr:
    """Restore the static sizes, which an op that takes its shape as a tensor forgets."""
    if not any(isinstance(dim, int) and dim for dim in shape):
        return x
    return relay.reshape(x, [dim if isinstance(dim, int) else 0 for dim in shape])


def _reshape(node: Node, x: Expr, shape: Any) -> Expr:
    before, after = node.inputs[0].shape, node.output.shape
    if dims.is_static(after):
        return relay.reshape(x, after, allowzero=0 in after)
    # 0 copies a size, and one -1 stands for what remains.
    codes = [n if isinstance(n, int) else -(before[i : i + 1] != (n,)) for i, n in enumerate(after)]
    divides_by_a_symbol = -1 in codes and 0 in codes  # which ends the process if it is 0
    if codes.count(-1) <= 1 and 0 not in after and not divides_by_a_symbol:
        return relay.reshape(x, codes)
    if [n for n in before if n != 1] == [n for n in after if n != 1]:
        x = relay.squeeze(x, [i for i, n in enumerate(before) if n == 1]) if 1 in before else x
        for axis in (i for i, n in enumerate(after) if n == 1):
            x = relay.expand_dims(x, axis)
        return x
    return restated(relay.reshape(x, _vector(shape), allowzero=True), after)


def _broadcast_to(node: Node, x: Expr, shape: Any) -> Expr:
    if dims.is_static(node.output.shape):
        return relay.broadcast_to(x, shape)
    return restated(relay.broadcast_to(x, _vector(shape)), node.output.shape)


def _slice(node: Node, x: Expr, axes: Any, starts: Any, counts: Any, steps: Any) -> Expr:
    stops = [start + count * step for start, count, step in zip(starts, counts, steps)]
    return relay.strided_slice(x, list(starts), stops, list(steps), list(axes))


# So that weights which several products share stay shared.
_transposed: weakref.WeakKeyDictionary[Value, Expr] = weakref.WeakKeyDictionary()


def _matmul(node: Node, a: Expr, b: Expr, transpose_a: bool, transpose_b: bool) -> Expr:
    """Multiply with the second operand transposed, as Relay's schedules want it."""
    value = node.inputs[1]
    if value.constant is not None:
        if value not in _transposed:
            _transposed[value] = relay.Constant(version.to_tensor(value.constant.mT), span(value))
        b = _transposed[value]
    else:
        b = relay.transpose(b, [0, 2, 1] if value.rank == 3 else [1, 0])
    product = relay.nn.batch_matmul if value.rank == 3 else relay.nn.dense
    return product(a, b, out_dtype=node.output.dtype)


def _arg_extreme(node: Node, x: Expr, axes: tuple[int], keepdims: bool, last: bool) -> Expr:
    return relay.cast(getattr(relay, node.op)(x, list(axes), keepdims), node.output.dtype)


def _topk(node: Node, x: Expr, k: int, axis: int, largest: bool) -> Expr:
    return relay.topk(x, k, axis, "both", not largest, node.outputs[1].dtype).astuple()


def _layer_norm(node: Node, *operands: Expr, axes: tuple[int], **attrs: Any) -> Expr:
    options = {key: attrs[key] for key in ("epsilon", "center", "scale")}
    return relay.nn.layer_norm(*operands, axes[0], **options)


WRITERS: dict[str, OpWriter] = {
    **common.writers(relay),
    **by_name(relay, ["log2", "log10", "all", "any"]),
    **by_name(relay.nn, ["leaky_relu"]),
    **dict.fromkeys(["argmax", "argmin"], _arg_extreme),
    "bind": lambda node, x, symbols: x,
    "identity": lambda node, x: relay.copy(x) if node.role is Role.BLOCKER else x,
    "arange": lambda node, count, start, step: relay.arange(
        int64(0), int64(count) if isinstance(count, int) else count, int64(1), "int64"
    ),
    "argsort": lambda node, x, axis, descending: relay.argsort(
        x, axis, not descending, node.output.dtype
    ),
    "barrier": lambda node, x: relay.annotation.stop_fusion(x),
    "broadcast_to": _broadcast_to,
    "cast": lambda node, x: relay.cast(x, node.output.dtype),
    "clip": lambda node, x, *_: relay.clip(x, *(float(immediate(v)) for v in node.inputs[1:])),
    "concat": lambda node, *parts, axis: relay.concatenate(parts, axis),
    "full": lambda node, value, shape: relay.full(value, shape, node.output.dtype),
    "gather_elements": lambda node, x, indices, axis: relay.gather(x, axis, indices),
    **dict.fromkeys(["kernel", "size_check"], lambda node, *inputs, stand_in: stand_in(*inputs)),
    "shape_of": lambda node, x: relay.shape_of(x, node.output.dtype),
    "layer_norm": _layer_norm,
    "matmul": _matmul,
    "pad": lambda node, x, value, widths, mode: relay.nn.pad(x, widths, value),
    "reshape": _reshape,
    "round_away": lambda node, x: relay.round(x),
    "size": lambda node, dim: dim,
    "slice": _slice,
    "sort": lambda node, x, axis, descending: relay.sort(x, axis, not descending),
    "topk": _topk,
    "transpose": lambda node, x, axes: relay.transpose(x, axes),
}
