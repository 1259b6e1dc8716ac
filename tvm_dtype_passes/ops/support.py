"""Which dtypes TVM computes each op in correctly, and what to do about the others."""

from .. import dtypes
from ..graph.graph import Node, Value
from .signatures import signature


def immediate(value: Value) -> float:
    assert value.constant is not None
    return dtypes.widen(value.constant).item()


def has_immediates(node: Node) -> bool:
    """Whether TVM can fold a node's fills and bounds into its code, as it insists on doing."""
    roles = signature(node.op).roles(len(node.inputs))
    return all(_is_immediate(v, node.op) for v, role in zip(node.inputs, roles) if role == "f")


def _is_immediate(value: Value, op: str) -> bool:
    if value.constant is None or value.rank:
        return False
    if dtypes.is_float(value.dtype):
        return op != "full" or abs(immediate(value)) < float("inf")
    return abs(immediate(value)) < 2**31 and value.dtype not in ("uint64", "bool")
