"""Which dtypes TVM computes each op in correctly, and what to do about the others."""

import functools
import itertools
from collections.abc import Iterable

from .. import dtypes
from ..dtypes import FLOATS, HALVES, INTEGERS
from ..errors import Error
from ..graph.program import Node, Role, Value
from ..graph.signatures import SIGNATURES, Operand, Trait, ops_of, ops_with

DEFINED = "defined"  # by simpler ops, in `definitions.py`
REFUSED = "refused"

_NARROW = ("bool", "int8", "int16", "uint8", "uint16")
_COPIES = (*ops_with(Trait.VIEW), "cast", "reshape_to", "broadcast_to", "take", "shape_of")
_SORTS = ops_with(Trait.SORT)

# Ops, dtypes, and the remedy: a dtype to compute in, DEFINED or REFUSED. None says that
# TVM is right. The first row that matches holds.
_REMEDIES: list[tuple[Iterable[str], Iterable[str], str | None]] = [
    (_COPIES, dtypes.ALL, None),
    (("max", "min", "argmax", "argmin"), FLOATS, DEFINED),  # TVM misses infinities and NaN
    (("index",), dtypes.ALL, DEFINED),
    (("softplus",), FLOATS, DEFINED),
    (("trilu",), HALVES, DEFINED),  # Relay cannot fuse it with a cast
    (("floor_mod",), FLOATS, DEFINED),
    (ops_with(Trait.DIVISION), INTEGERS, DEFINED),
    (ops_with(Trait.BITS), FLOATS, REFUSED),
    (ops_with(Trait.LOGIC), (*FLOATS, *INTEGERS), "bool"),
    (ops_with(Trait.ROUNDS_ONCE), ("float16",), None),
    (SIGNATURES, HALVES, "float32"),
    ((*ops_with(Trait.NORM), "erf", "gelu"), ("float64",), DEFINED),
    (("max_pool", "adaptive_max_pool"), FLOATS, DEFINED),  # as with `max`
    (("tanh", "sinh", "cosh", "atanh"), FLOATS, DEFINED),  # TVM's fail near 0, or overflow early
    (("log_softmax",), FLOATS, DEFINED),  # TVM's is 0 for a probability near 1
    (("avg_pool", "adaptive_avg_pool"), ("int64", "uint64"), DEFINED),
    (("mean", "power"), INTEGERS, DEFINED),
    (("sign", "negative"), dtypes.UNSIGNED, DEFINED),  # TVM needs a -1 for them
    (ops_with(Trait.FRACTIONAL), (*INTEGERS, "bool"), "float64"),
    (_SORTS, _NARROW, "int32"),
    (_SORTS, ("uint32",), "int64"),
    (_SORTS, ("uint64",), DEFINED),
    ((*ops_of("move"), *ops_with(Trait.LOGIC), "bitwise_not", "full"), ("bool",), None),
    (SIGNATURES, ("bool",), "int32"),
]


@functools.cache
def remedy(op: str, dtype: str) -> str | None:
    """What it takes to get `op` right on data of `dtype`."""
    if op not in SIGNATURES:
        return "float32" if dtype in HALVES else None
    return next((found for ops, types, found in _REMEDIES if op in ops and dtype in types), None)


def data_dtype(node: Node) -> str:
    """The dtype that a node works on."""
    data = [value.dtype for value in node.data]
    return node.output.dtype if node.kind == "create" or not data else dtypes.promote(*data)


def needs_definition(node: Node) -> bool:
    if node.role is Role.LEGALIZED:  # a definition may use the op that it fixes
        return False
    if node.op in ("pad", "clip", "full"):
        return not has_immediates(node)
    if node.op in ("one_hot", "eye"):  # Relax computes these in float32 whatever they declare
        return node.output.dtype != "float32"
    if node.op == "resize":  # TVM resizes in float32
        exact = data_dtype(node) in (*_NARROW, *HALVES, "float32")
        return node.attrs["method"] == "nearest_neighbor" and not exact
    if node.op in ("divide", "mod") and (divisor := node.inputs[1].constant) is not None:
        return node.output.dtype in INTEGERS and bool((divisor <= 0).any())
    return remedy(node.op, data_dtype(node)) == DEFINED


def working_dtypes(node: Node) -> tuple[list[str], list[str]]:
    """Dtypes for a node's operands and results in which TVM gets it right."""
    sign, data = node.signature, data_dtype(node)
    if node.op == "resize":  # Relax ignores its out_dtype
        data = dtypes.promote(data, node.output.dtype)

    def working(dtype: str) -> str:
        found = remedy(node.op, dtype)
        if found == REFUSED:
            raise Error(f"{node} has no meaning on {dtype}")
        return found if found and found != DEFINED else dtype

    def operand(dtype: str, role: Operand) -> str:
        if role is Operand.INDEPENDENT and node.has(Trait.INDEXED) and dtype in INTEGERS:
            return dtype if dtype == "int32" else "int64"  # TVM finds an address in this dtype
        if role is Operand.INDEPENDENT:
            return working(dtype) if dtype in HALVES else dtype
        if sign.kind == "product" and data in ("float16", *INTEGERS):
            return dtype  # it accumulates in the dtype of its result
        return working(data)

    def result(dtype: str, kind: str | None) -> str:
        if kind == "data" or node.op == "resize":
            return working(data)
        return working(dtype) if dtype in HALVES or node.has(Trait.ACCUMULATES) else dtype

    roles, kinds = sign.roles(len(node.inputs)), itertools.cycle(sign.results)
    return (
        [operand(value.dtype, role) for value, role in zip(node.inputs, roles)],
        [result(value.dtype, kind) for value, kind in zip(node.outputs, kinds)],
    )


def immediate(value: Value) -> float:
    assert value.constant is not None
    return dtypes.widen(value.constant).item()


def has_immediates(node: Node) -> bool:
    """Whether TVM can fold a node's fills and bounds into its code, as it insists on doing."""
    roles = node.signature.roles(len(node.inputs))
    fills = [value for value, role in zip(node.inputs, roles) if role is Operand.FILL]
    if not all(_is_immediate(value, node.op) for value in fills):
        return False
    return node.op != "clip" or immediate(fills[0]) <= immediate(fills[1])  # else its lower wins


def _is_immediate(value: Value, op: str) -> bool:
    if value.constant is None or value.rank:
        return False
    if value.is_float and op == "clip":  # Relay drops it, though it stops infinities
        return abs(immediate(value)) != dtypes.limits(value.dtype)[1]
    if value.is_float:
        return op != "full" or abs(immediate(value)) < float("inf")
    return abs(immediate(value)) < 2**31 and value.dtype not in ("uint64", "bool")
