"""Fixes what float16 converters leave behind: float32 beside 16-bit floats, in ops that take one.

Such an op computes in float32, so no operand loses a bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

from onnx.defs import OpSchema

from ... import dtypes
from ...graph.casts import cast
from ...graph.program import Value
from .folding import known
from .schemas import formals

# Their converters take parameters of any float dtype, and keep the data's.
_MIX_BY_THEMSELVES = ("Clip", "Pad", "Pow", "QuantizeLinear", "Normalization")


def is_half_and_float32(*names: str) -> bool:
    return any(set(names) == {half, "float32"} for half in dtypes.HALVES)


def convert_mixed(
    schema: OpSchema, operands: Sequence[Any], convert: Callable[[list[Any]], Sequence[Any]]
) -> Sequence[Any]:
    """The results of `convert`, given operands that agree wherever the schema says they must."""
    groups: dict[str, list[Value]] = {}
    for formal, x in zip(formals(schema.inputs, len(operands)), operands):
        if isinstance(x, Value) and formal.is_homogeneous:
            groups.setdefault(formal.type_str, []).append(x)
    mixed = {name: xs for name, xs in groups.items() if is_half_and_float32(*(x.dtype for x in xs))}
    if not mixed or schema.name.endswith(_MIX_BY_THEMSELVES):
        return convert(list(operands))
    widened = {x: cast(x, "float32", fold=False) for group in mixed.values() for x in group}
    results = convert([widened.get(x, x) if isinstance(x, Value) else x for x in operands])
    return [
        cast(y, _result_dtype(mixed[formal.type_str]))
        if isinstance(y, Value) and formal.type_str in mixed
        else y
        for formal, y in zip(formals(schema.outputs, len(results)), results)
    ]


def _result_dtype(group: Sequence[Value]) -> str:
    """The 16-bit dtype, if the others are constants that it can stand for; else float32."""
    halves = [x for x in group if x.dtype != "float32"]
    half = halves[0].dtype

    def follows(x: Value) -> bool:
        array = known(x)
        if array is None:
            return False
        # An epsilon must not vanish, but the smallest of many weights may.
        if array.size == 1:
            return dtypes.holds(half, array)
        return not dtypes.overflows(array, half).any()

    has_half_data = any(known(x) is None for x in halves)
    wide = (x for x in group if x.dtype == "float32")
    return half if has_half_data and all(map(follows, wide)) else "float32"
