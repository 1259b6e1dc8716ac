"""Says whose dtype an op takes, where its constants have another dtype than its data."""

from collections.abc import Container, Sequence

from .. import dtypes
from ..graph.program import Value
from ..graph.signatures import Operand, signature


def leading_operands(
    op: str, operands: Sequence[Value], constants: Container[Value]
) -> tuple[list[Value], list[Value]]:
    """The operands that must share a dtype, and those among them that the others follow."""
    row, floats = signature(op), [value for value in operands if dtypes.is_float(value.dtype)]
    data = [
        value
        for value, role in zip(operands, row.roles(len(operands)))
        if role is not Operand.INDEPENDENT
    ]
    data = floats if row.kind == "opaque" else data
    # Among constants a float leads, or 0.5 would be 0. A pad's value never leads.
    fallback = [value for value in data if value in floats and op != "pad"]
    return data, [value for value in data if value not in constants] or (fallback or data)[:1]
