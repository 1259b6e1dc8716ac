"""FixDtypes: an op's scalars and its result follow the dtype of its data.

- A pad value, a clip bound or a fill gets the data's dtype. One that does not fit saturates,
  with a warning. An infinity stays on floats, and becomes the limit on integers.
- A constant in arithmetic or a comparison gets the data's dtype if that holds it. If not, the op
  computes in a dtype that does, and its result is cast back.
- An op that would compute another dtype than it declares computes the declared one.
"""

import numpy as np

from .. import dtypes
from ..errors import warn
from ..graph.builder import constant, repeat
from ..graph.casts import cast
from ..graph.plan import Plan
from ..graph.program import Node, Program, Value
from ..graph.signatures import Operand
from ..lowering.legalize import legalize
from ..lowering.saturating_casts import convert
from ..lowering.working_dtypes import needs_definition
from ..reference.constants import Constants
from .tvm_pass import Pass, tvm_pass


def FixDtypes() -> Pass:
    """Make pad values, clip bounds, fills and other constants follow their data's dtype."""
    return tvm_pass("FixDtypes", fix_dtypes)


def fix_dtypes(program: Program) -> Program:
    constants = Constants(program)

    def follow(node: Node, *operands: Value) -> list[Value]:
        return _follow_data(node, operands, constants)

    mismatched = [node for node in program.walk() if _is_mismatched(node)]
    program = Plan(replaced=dict.fromkeys(mismatched, follow)).apply(program)
    return legalize(program, only=_misdeclares)


def _is_mismatched(node: Node) -> bool:
    found = {value.dtype for value in node.data}
    if node.kind == "product" and found <= set(dtypes.INTEGERS):
        return False  # uint8 times int8 is what a quantized model means
    has_a_fill = Operand.FILL in node.signature.operands
    return len(found | {node.output.dtype} if has_a_fill else found) > 1


def _misdeclares(node: Node) -> bool:
    """Whether TVM refuses the node's scalars, or computes another dtype than the node declares."""
    if node.op in ("mean", "variance", "std", "avg_pool", "adaptive_avg_pool"):
        return not node.output.is_float
    if node.op == "resize":
        return node.inputs[0].dtype != node.output.dtype
    if node.op in ("pad", "clip", "full"):
        return needs_definition(node)
    return node.op in ("batch_norm", "one_hot", "eye")


def _follow_data(node: Node, operands: tuple[Value, ...], constants: Constants) -> list[Value]:
    sign, roles = node.signature, node.signature.roles(len(operands))
    data = [value for value, role in zip(node.inputs, roles) if role is Operand.DATA]
    dtype = _common_dtype(data, constants) if data else node.output.dtype

    def follow(old: Value, new: Value, role: Operand) -> Value:
        if role is Operand.INDEPENDENT or old.dtype == dtype:
            return new
        if old not in constants:
            return convert(new, dtype, rounding=False) if role is Operand.FILL else cast(new, dtype)
        array = _saturate(constants[old], dtype, node) if role is Operand.FILL else constants[old]
        return constant(array, dtype, old.name)

    inputs = list(map(follow, node.inputs, operands, roles))
    declared = node.outputs[-1].dtype
    if sign.kind == "product":
        declared = dtypes.promote(dtype, declared)
    return repeat(node, inputs, sign.result_dtypes(dtype, declared))


def _common_dtype(data: list[Value], constants: Constants) -> str:
    variables = [value for value in data if value not in constants] or data[:1]
    dtype = dtypes.promote(*(value.dtype for value in variables))
    others = (value for value in data if value.dtype != dtype and value not in variables)
    too_large = (v.dtype for v in others if not dtypes.holds(dtype, constants[v]))
    return dtypes.promote(dtype, *too_large)


def _saturate(array: np.ndarray, dtype: str, node: Node) -> np.ndarray:
    array = dtypes.widen(array)
    result = dtypes.saturate(array, dtype)
    lost = dtypes.overflows(array, dtype) & ~np.isinf(array)
    if dtypes.is_float(dtype):
        lost |= (array != 0) & (result == 0)
    if lost.any():
        before, after = array[lost][0].item(), dtypes.widen(result)[lost][0].item()
        warn(f"{node}: {before} does not fit {dtype}, and becomes {after}")
    return result
