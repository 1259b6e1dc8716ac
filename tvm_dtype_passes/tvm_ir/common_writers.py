"""How to write each op that Relay and Relax take alike."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..graph.program import Node
from ..lowering.working_dtypes import has_immediates
from .common_readers import PLAIN
from .version import INFERS_CONV_SIZES
from .writing import Expr

# Given the node, its operands and, as keywords, its attributes; returns its results.
OpWriter: TypeAlias = Callable[..., Expr]


def can_write(node: Node) -> bool:
    """Whether a node keeps to the limits that the writers of both IRs have."""
    attrs = node.attrs
    match node.op:
        case "pad" | "clip" | "full":
            return has_immediates(node)
        case "slice":
            return all(step > 0 for step in attrs["steps"])
        case "matmul":
            return not (attrs["transpose_a"] or attrs["transpose_b"])
        case "conv_transpose":  # TVM lowers no other kind in every rank
            return attrs["groups"] == 1 and set(attrs["dilation"]) == {1}
        case "arange":
            return node.output.dtype == "int64" and (attrs["start"], attrs["step"]) == (0, 1)
        case "argmax" | "argmin":
            return len(attrs["axes"]) == 1 and not attrs["last"]
        case "topk":
            return isinstance(attrs["k"], int) and attrs["k"] > 0
    return True


def by_name(namespace: Any, names: Sequence[str]) -> dict[str, OpWriter]:
    """Writers for ops that take the neutral operands and attributes as they are."""

    def write(node: Node, *operands: Expr, **attrs: Any) -> Expr:
        if "axes" in attrs:
            attrs["axis"] = list(attrs.pop("axes"))
        return getattr(namespace, node.op)(*operands, **attrs)

    return dict.fromkeys(names, write)


def _flat(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Order a padding as TVM's windows do: all that comes before, then all that comes after."""
    return list(itertools.chain(*zip(*padding)))


def writers(op: Any) -> dict[str, OpWriter]:
    """The shared writers, given an IR's module of ops."""

    def conv(node: Node, x: Expr, weight: Expr, padding: Any, layouts: None, **attrs: Any) -> Expr:
        spatial = "DHW"[5 - node.output.rank :]
        attrs["kernel_layout"] = ("OI" if node.op == "conv" else "IO") + spatial
        if not INFERS_CONV_SIZES:  # Relay's layout passes need them
            attrs |= {"channels": node.output.shape[1], "kernel_size": node.inputs[1].shape[2:]}
        function = getattr(op.nn, node.op.replace("conv", f"conv{len(spatial)}d"))
        return function(x, weight, padding=_flat(padding), out_dtype=node.output.dtype, **attrs)

    def pool(node: Node, x: Expr, window: Any, padding: Any, **attrs: Any) -> Expr:
        options = {key: attrs[key] for key in ("strides", "dilation")}
        if node.op == "avg_pool":
            options["count_include_pad"] = attrs["count_padding"]
        function = getattr(op.nn, f"{node.op}{len(window)}d")
        return function(x, pool_size=window, padding=_flat(padding), **options)

    def cumulative(node: Node, x: Expr, axis: int, exclusive: bool) -> Expr:
        return getattr(op, node.op)(x, axis, node.output.dtype, exclusive)

    def take(node: Node, x: Expr, indices: Expr, axis: int, mode: str) -> Expr:
        # Wrapping reads negative indices as NumPy does, and never outside the tensor.
        return op.take(x, indices, axis, mode=mode.replace("raise", "wrap"))

    return {
        **by_name(op, [*PLAIN, "sum", "prod", "mean", "max", "min", "scatter_elements"]),
        **by_name(op.nn, ["relu", "softmax", "log_softmax"]),
        **dict.fromkeys(["conv", "conv_transpose"], conv),
        **dict.fromkeys(["max_pool", "avg_pool"], pool),
        **dict.fromkeys(["cumsum", "cumprod"], cumulative),
        **dict.fromkeys(["take"], take),
    }
