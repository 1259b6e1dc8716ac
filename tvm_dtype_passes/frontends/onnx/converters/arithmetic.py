"""Elementwise ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .... import dtypes
from ....errors import Error, require
from ....graph.builder import constant, emit, op
from ....graph.casts import cast, in_float32
from ....graph.indexing import along, broadcast
from ....graph.program import Value
from ....reference.size_arithmetic import is_nonnegative
from ..files import element_type
from ..folding import elements, known
from .operands import axis_of, choice, number, single, tensor
from .table import CONVERTERS, Converter, converts

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Floor IsNaN Log Relu Round"
_SAME_NAME += " Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
_UNARY = {name: name.lower() for name in _SAME_NAME.split()} | {
    "BitwiseNot": "bitwise_not",
    "Neg": "negative",
    "Not": "logical_not",
}
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}


def _broadcasting(function: Callable[[Value, Value], Value]) -> Converter:
    """Wrap a binary op. Before opset 7, `axis` says where the second operand's axes begin."""

    def convert(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        if broadcast and axis is not None:
            first = axis_of(axis, a.rank)
            b = along(b, range(first, first + b.rank), a.rank)
        return function(a, b)

    return convert


CONVERTERS.update({name: getattr(op, neutral) for name, neutral in _UNARY.items()})
CONVERTERS.update({name: _broadcasting(getattr(op, neutral)) for name, neutral in _BINARY.items()})
CONVERTERS.update(
    Where=op.where,
    Mean=in_float32(lambda *terms: _total(*terms) / len(terms)),
    Sum=lambda *terms: _total(*terms) if len(terms) <= 2 else in_float32(_total)(*terms),
    LeakyRelu=op.leaky_relu,
    Reciprocal=lambda x: 1 / x,
    Max=lambda *terms: functools.reduce(op.maximum, terms),
    Min=lambda *terms: functools.reduce(op.minimum, terms),
    Softplus=lambda x: op.softplus(x, threshold=40.0),  # from where it is x in float64 too
    ThresholdedRelu=in_float32(lambda x, *, alpha: op.where(x > alpha, x, 0)),
)


def convert(x: Value, dtype: str) -> Value:
    """A cast that the model asks for, so that the reference rounds at it too."""
    if x.constant is not None and x.dtype not in dtypes.ALL:
        require("complex" not in x.dtype, f"{x} has a type that TVM cannot hold")
        return constant(x.constant.astype("float32"), dtype)
    return x if x.dtype == dtype else op.cast(x, dtype=dtype)


# `saturate` and `round_mode` are about casts to float8, which are refused.
CONVERTERS["Cast"] = lambda x, *, to, **_: convert(x, element_type(to, "the result"))
CONVERTERS["CastLike"] = lambda x, like, **_: convert(x, like.dtype)


@converts("Dropout")
def _dropout(
    x: Value, ratio: Any = 0.5, training: Any = False, *, seed: int = 0, is_test: int = 1
) -> tuple[Value, Value]:
    if training is not None and number(training, "training_mode"):
        require(ratio is not None and number(ratio, "the ratio") == 0, "training is random")
    return x, op.full(True, shape=x.shape, dtype="bool")


def _total(*terms: Value) -> Value:
    return functools.reduce(op.add, terms)


@converts("Div")
@_broadcasting
def _divide(a: Value, b: Value) -> Value:
    is_size = not dtypes.is_float(b.dtype) and known(b) is None and b.shape in ((), (1,))
    if is_size and is_nonnegative(elements(b).item()):
        return a * op.minimum(b, 1) / op.maximum(b, 1)  # this can be followed as a dimension
    return a / b


@converts("Mod")
def _mod(a: Value, b: Value, *, fmod: int) -> Value:
    return emit(choice("fmod", fmod, {0: "floor_mod", 1: "mod"}), a, b)


@converts("Pow")
@_broadcasting
def _power(base: Value, exponent: Value) -> Value:
    array = known(exponent)
    if array is not None:
        if array.size == 1 and array.ndim <= base.rank and array.item() == 2:
            return base * base
        exact = dtypes.widen(dtypes.convert(array, base.dtype)) == dtypes.widen(array)
        if exact.all():
            exponent = cast(exponent, base.dtype)
    pair = {base.dtype, exponent.dtype}
    if len(pair) == 1:
        return op.power(base, exponent)
    floats = "float32" if pair <= {*dtypes.HALVES, "float32"} else "float64"
    common = "int64" if pair <= set(dtypes.INTEGERS) else floats
    return cast(op.power(cast(base, common), cast(exponent, common)), base.dtype)


@converts("BitShift")
def _bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    name = choice("direction", direction, {"LEFT": "left_shift", "RIGHT": "right_shift"})
    last = np.iinfo(x.dtype).bits - 1
    in_range = (amount >= 0) & (amount <= last)  # LLVM leaves other shifts undefined
    shifted = emit(name, x, op.where(in_range, amount, last))
    keeps_sign = direction == "RIGHT" and x.dtype in dtypes.SIGNED
    return shifted if keeps_sign else op.where(in_range, shifted, 0)


@converts("BitCast")
def _bit_cast(x: Value, *, to: int) -> Value:
    dtype = element_type(to, "the result")
    require(np.dtype(dtype).itemsize == np.dtype(x.dtype).itemsize, f"{dtype} has another width")
    if (array := known(x)) is not None:
        return constant(array.view(dtype))
    if dtype != x.dtype and (dtypes.is_float(dtype) or dtypes.is_float(x.dtype)):
        raise Error("the bits of a float cannot be reached at run time")
    return convert(x, dtype)


@converts("Clip")
def _clip(x: Value, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        return x
    lowest, highest = dtypes.extremes(x.dtype)
    bounds = lowest if min is None else min, highest if max is None else max
    return op.clip(x, *(single(tensor(bound, x.dtype)) for bound in bounds))


@converts("IsInf")
def _is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    if detect_negative and detect_positive:
        return op.isinf(x)
    if detect_negative or detect_positive:
        return op.equal(x, math.inf if detect_positive else -math.inf)
    return broadcast(constant(False), x.shape)


@converts("Erf")
def _erf(x: Value) -> Value:
    return op.erf(x) if dtypes.is_float(x.dtype) else cast(op.erf(cast(x, "float64")), x.dtype)


@converts("Gelu")
def _gelu(x: Value, *, approximate: str) -> Value:
    return emit(choice("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"}), x)


@converts("PRelu")
def _prelu(x: Value, slope: Value, *, opset: int) -> Value:
    if opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = along(slope, [1], x.rank)
    return op.where(x < 0, x * slope, x)


@converts("Shrink")
def _shrink(x: Value, *, bias: float, lambd: float) -> Value:
    real = cast(x, "float32" if x.dtype in (*dtypes.HALVES, "float32") else "float64")
    shrunk = op.where(real < -lambd, real + bias, op.where(real > lambd, real - bias, 0))
    return cast(shrunk, x.dtype)


def expm1(x: Value) -> Value:
    """Compute `exp(x) - 1`, without its cancellation near zero."""
    return op.where(op.abs(x) < 1, op.tanh(x * 0.5) * (op.exp(x) + 1), op.exp(x) - 1)


def _log1p(x: Value) -> Value:
    return op.where(op.abs(x) < 0.5, op.atanh(x / (x + 2)) * 2, op.log(x + 1))


def elu(x: Value, alpha: float) -> Value:
    return op.where(x < 0, expm1(op.minimum(x, 0)) * alpha, x)


def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return op.clip(x * alpha + beta, 0, 1)


_FORMULAS: dict[str, Converter] = {
    "Celu": lambda x, alpha: op.where(x < 0, expm1(op.minimum(x, 0) / alpha) * alpha, x),
    "Elu": elu,
    "Expm1": expm1,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6, 0.5),
    "Log1p": _log1p,
    "Mish": lambda x: x * op.tanh(CONVERTERS["Softplus"](x)),
    "Selu": lambda x, alpha, gamma: elu(x, alpha) * gamma,
    "Softsign": lambda x: x / (op.abs(x) + 1),
    "Swish": lambda x, alpha: x * op.sigmoid(x * alpha),
}
CONVERTERS.update({name: in_float32(formula) for name, formula in _FORMULAS.items()})
