"""The table of ops: one row says what an op takes, what it gives, and which traits it has.

Ops mean what NumPy's of the same name do, and `reference/kernels.py` defines each. Axes are never
negative, and attributes that hold several numbers are tuples.
"""

import enum
import math
from dataclasses import dataclass, field, replace
from typing import Any


class Trait(enum.Flag):
    """Something that is true of an op, and that a pass or a proof may rely on."""

    NONE = 0
    EXACT = enum.auto()  # it chooses among its operands' numbers, or changes only a sign
    ROUNDS_ONCE = enum.auto()  # in float16, one rounding is all the error that it has
    FRACTIONAL = enum.auto()  # on integers it computes in float64, and truncates
    MONOTONE = enum.auto()  # it never rises, or never falls
    STEP = enum.auto()  # an operand's last bit can make a whole unit of difference
    WHOLE = enum.auto()  # its results are whole numbers
    EXPONENTIAL = enum.auto()  # a small error in its operand is that share of its result
    PROBABILITY = enum.auto()  # its results may be tiny, and callers take their logarithm
    ACCUMULATES = enum.auto()  # it computes in the dtype of its result
    SAME_SHAPE = enum.auto()  # it is not elementwise, yet its result has its operand's shape
    KEEPS_QUANTIZATION = enum.auto()  # on quantized integers, its result has its operand's scale
    VIEW = enum.auto()  # it rearranges one operand, or a part of it, and repeats nothing
    RESHAPE = enum.auto()  # it keeps every element, in order
    INDEXED = enum.auto()  # its second operand holds indices
    POSITION = enum.auto()  # its last result holds positions
    ASSERTION = enum.auto()  # it may stop the model, so it stays though nothing uses its result
    CACHE = enum.auto()  # it works on a cache that takes any dtype, but only one
    LOSES_NAN = enum.auto()  # TVM's op of this name may turn a NaN into a number
    PERIODIC = enum.auto()  # its result hangs on the last bits of a large operand
    QUANTIZES = enum.auto()  # it goes between real numbers and the integers that stand for them
    ADDS_UP = enum.auto()  # a result holds the sum of many elements of its operand
    # Families, whose members take their operands alike.
    SUM = enum.auto()
    ACTIVATION = enum.auto()
    DIVISION = enum.auto()
    COMPARISON = enum.auto()
    LIMIT = enum.auto()
    TEST = enum.auto()
    LOGIC = enum.auto()
    BITS = enum.auto()
    SORT = enum.auto()
    SOFTMAX = enum.auto()
    NORM = enum.auto()
    POOL = enum.auto()


class Operand(enum.Enum):
    """The role of an operand."""

    DATA = enum.auto()  # all data has one dtype
    FILL = enum.auto()  # a fill value or a bound, which has the data's dtype and saturates to it
    INDEPENDENT = enum.auto()  # its dtype is its own, as that of an index or a condition is


class Scaling(enum.Enum):
    """What an op does with an operand that is stored divided by a power of two."""

    NONE = enum.auto()  # it needs the operand at its true size
    SATURATES = enum.auto()  # the same, but an operand that overflows gives the right result
    ANY = enum.auto()  # the result is the same under any power
    LOGARITHM = enum.auto()  # any power will do, and the result lacks its logarithm
    SHARED = enum.auto()  # the operand has the result's power
    FACTOR = enum.auto()  # the result's power is multiplied by the operand's
    DIVISOR = enum.auto()  # the result's power is divided by the operand's
    BASE = enum.auto()  # the result's power is the operand's, raised to `Signature.degree`


@dataclass(frozen=True)
class Signature:
    """One row of the table.

    kind: "elementwise"; "move", whose result consists of its data operands' elements;
        "reduce", which combines many elements; "product"; "create"; or "control".
    operands: the role of each, of which the last repeats.
    results: for each, "data", a dtype, or "declared" where the node says which.
    defaults: of its attributes.
    gain: the most by which it can magnify an error in an operand, if that is a constant.
    domain: outside these numbers it gives NaN.
    pole: the operand in which its slope is infinite somewhere, as that of a root is at zero.
    scaling: for each operand, of which the last repeats, what the op does with its power of two.
    """

    kind: str
    traits: Trait = Trait.NONE
    operands: tuple[Operand, ...] = (Operand.DATA,)
    results: tuple[str, ...] = ("data",)
    defaults: dict[str, Any] = field(default_factory=dict)
    gain: float = math.inf
    domain: tuple[float, float] = (-math.inf, math.inf)
    pole: int | None = None
    scaling: tuple[Scaling, ...] = (Scaling.NONE,)
    degree: float = 1

    def roles(self, count: int) -> tuple[Operand, ...]:
        return (self.operands + self.operands[-1:] * count)[:count]

    def result_dtypes(self, data: str, declared: str | None) -> list[str]:
        named = {"data": data, "declared": declared or data}
        return [named.get(result, result) for result in self.results]


SIGNATURES: dict[str, Signature] = {}


def _row(names: str, kind: str, traits: Trait = Trait.NONE, *rest: Any, **fields: Any) -> None:
    """Add ops to the table. Keywords that are no field are the defaults of attributes."""
    known = {key: fields.pop(key) for key in ("gain", "domain", "pole") if key in fields}
    row = Signature(kind, traits, *rest, defaults=fields, **known)  # type: ignore[misc]
    SIGNATURES.update(dict.fromkeys(names.split(), row))


T = Trait
_DATA, _FILL, _INDEPENDENT = (Operand.DATA,), (Operand.FILL,), (Operand.INDEPENDENT,)
_BOOL, _DECLARED, _POSITIVE = ("bool",), ("declared",), (0, math.inf)
_RISING, _PICKS = T.FRACTIONAL | T.MONOTONE, T.EXACT | T.ROUNDS_ONCE
_MOVES, _ROUNDS = _PICKS | T.KEEPS_QUANTIZATION, T.MONOTONE | T.STEP | T.WHOLE

_row("tanh", "elementwise", _RISING | T.ACTIVATION, gain=1)
_row("atan asinh", "elementwise", _RISING, gain=1)
_row("erf", "elementwise", _RISING, gain=1.13)
_row("sinh", "elementwise", _RISING)
_row("exp", "elementwise", _RISING | T.EXPONENTIAL | T.PROBABILITY)
_row("sigmoid", "elementwise", _RISING | T.EXPONENTIAL | T.PROBABILITY | T.ACTIVATION)
_row("softplus", "elementwise", _RISING | T.EXPONENTIAL | T.PROBABILITY, beta=1.0, threshold=20.0)
_row("log log2 log10 rsqrt", "elementwise", _RISING, domain=_POSITIVE, pole=0)
_row("sqrt", "elementwise", _RISING | T.ROUNDS_ONCE, domain=_POSITIVE, pole=0)
_row("asin acos atanh", "elementwise", _RISING, domain=(-1, 1), pole=0)
_row("acosh", "elementwise", _RISING, domain=(1, math.inf), pole=0)
_row("sin cos", "elementwise", T.FRACTIONAL | T.PERIODIC, gain=1)
_row("gelu gelu_tanh silu", "elementwise", T.FRACTIONAL | T.ACTIVATION, gain=1.13)
_row("tan", "elementwise", T.FRACTIONAL | T.PERIODIC, pole=0)
_row("cosh", "elementwise", T.FRACTIONAL)
_row("leaky_relu", "elementwise", T.FRACTIONAL | T.ACTIVATION)
_row("floor ceil trunc", "elementwise", _ROUNDS | T.ROUNDS_ONCE)
_row("round round_away", "elementwise", _ROUNDS)
ROUND_TRIPS = {"bfloat16": "round_bfloat16", "float16": "round_float16"}  # a cast there and back
_row(" ".join(ROUND_TRIPS.values()), "elementwise", T.MONOTONE | T.STEP)
_row("sign", "elementwise", T.MONOTONE | T.WHOLE | T.ROUNDS_ONCE | T.LOSES_NAN)
_row("negative abs", "elementwise", _PICKS, gain=1)
_row("relu", "elementwise", _MOVES | T.MONOTONE | T.LOSES_NAN | T.ACTIVATION, gain=1)
_row("maximum minimum", "elementwise", _MOVES | T.LIMIT | T.LOSES_NAN, gain=1)
_row("clip", "elementwise", _MOVES | T.LIMIT | T.LOSES_NAN | T.ACTIVATION, _DATA + _FILL, gain=1)
_row("add", "elementwise", T.SUM | T.ROUNDS_ONCE, gain=1)
_row("subtract", "elementwise", T.SUM | T.ROUNDS_ONCE, gain=1)
_row("bias_add", "elementwise", T.SUM | T.ROUNDS_ONCE | T.KEEPS_QUANTIZATION, gain=1)
_row("multiply square prelu", "elementwise", T.ROUNDS_ONCE)
_row("divide", "elementwise", T.DIVISION | T.ROUNDS_ONCE, pole=1)
_row("floor_divide mod floor_mod", "elementwise", T.DIVISION | T.PERIODIC, pole=1)
_row("power", "elementwise", pole=0)
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"
_row(_COMPARISONS, "elementwise", T.COMPARISON | T.STEP | T.ROUNDS_ONCE, _DATA, _BOOL)
_row("isnan isinf isfinite", "elementwise", T.TEST | T.ROUNDS_ONCE, _DATA, _BOOL)
_row("logical_not logical_and logical_or logical_xor", "elementwise", T.LOGIC)
_row("bitwise_not bitwise_and bitwise_or bitwise_xor left_shift right_shift", "elementwise", T.BITS)
_row("cast", "elementwise", T.KEEPS_QUANTIZATION, _INDEPENDENT, _DECLARED, gain=1)
# Without an axis, the scale and the zero point broadcast.
_row("quantize", "elementwise", T.QUANTIZES, _INDEPENDENT, _DECLARED, axis=None, division="float32")
_row("dequantize", "elementwise", T.QUANTIZES, _INDEPENDENT, _DECLARED, axis=None)
_row("batch_norm", "elementwise", T.FRACTIONAL, _DATA, ("data",) * 3, pole=4)

# A barrier is an identity that TVM does not fuse across.
_row("identity barrier reshape squeeze expand_dims", "move", _MOVES | T.VIEW | T.RESHAPE, gain=1)
_row("transpose slice split flip", "move", _MOVES | T.VIEW, gain=1)
_row("broadcast_to concat stack tile repeat", "move", _MOVES, gain=1)
_row("reshape_to broadcast_to_shape index trilu", "move", _MOVES, _DATA + _INDEPENDENT, gain=1)
_row("gather_elements gather_nd", "move", _MOVES | T.INDEXED, _DATA + _INDEPENDENT, gain=1)
_row("take", "move", _MOVES | T.INDEXED, _DATA + _INDEPENDENT, gain=1, mode="raise")
_row("where", "move", _MOVES, _INDEPENDENT + _FILL, gain=1)
_row("pad", "move", _MOVES, _DATA + _FILL, gain=1, mode="constant")

_SCATTERS = T.INDEXED | T.SAME_SHAPE
_row("scatter_elements", "reduce", _SCATTERS, _DATA + _INDEPENDENT + _DATA, reduction="update")
_row("sum", "reduce", T.ADDS_UP, keepdims=False)
_row("prod", "reduce", keepdims=False)
_row("mean", "reduce", T.ADDS_UP, gain=1, keepdims=False)
_row("max min", "reduce", T.EXACT | T.POOL, gain=1, keepdims=False)
_row("all any", "reduce", T.LOGIC, keepdims=False)
# A scale of at least `least` that brings the largest element along some axes to between `top` and
# twice that. Without `signed`, no element is negative.
_row("scale_of", "reduce", keepdims=True, signed=True)
_row("variance std", "reduce", T.FRACTIONAL | T.ADDS_UP, keepdims=False, correction=0)
_row("argmax argmin", "reduce", T.POSITION, _DATA, _DECLARED, keepdims=False, last=False)
_SCANS = T.ACCUMULATES | T.SAME_SHAPE
_row("cumsum", "reduce", _SCANS | T.ADDS_UP, _DATA, _DECLARED, exclusive=False)
_row("cumprod", "reduce", _SCANS, _DATA, _DECLARED, exclusive=False)
_row("sort", "reduce", T.SORT | T.SAME_SHAPE, gain=1, descending=False)
_row("argsort", "reduce", T.SORT | T.POSITION | T.SAME_SHAPE, _DATA, _DECLARED, descending=False)
_row("topk", "reduce", T.SORT | T.POSITION, _DATA, ("data", "declared"), largest=True)
_SOFTMAX = T.SOFTMAX | T.FRACTIONAL | T.EXPONENTIAL | T.SAME_SHAPE | T.ADDS_UP
_row("softmax", "reduce", _SOFTMAX | T.PROBABILITY)
_row("log_softmax", "reduce", _SOFTMAX)
_NORM = T.NORM | T.FRACTIONAL | T.SAME_SHAPE | T.ADDS_UP
_row("layer_norm rms_norm", "reduce", _NORM, groups=None, center=True, scale=True)
_row("instance_norm group_norm", "reduce", _NORM, groups=None, center=True, scale=True)
_AVERAGES = T.POOL | T.FRACTIONAL | T.ADDS_UP
_row("max_pool", "reduce", T.POOL | T.EXACT, gain=1, layout=None, overhang=None)
_row("avg_pool", "reduce", _AVERAGES, gain=1, layout=None, overhang=None, count_padding=False)
_row("adaptive_max_pool", "reduce", T.POOL | T.EXACT, gain=1)
_row("adaptive_avg_pool", "reduce", _AVERAGES, gain=1)
_row("resize", "reduce", T.POOL, _DATA + _INDEPENDENT, _DECLARED)  # TVM's own
_row("interpolate", "reduce", T.POOL, _DATA + _INDEPENDENT)  # by indices and weights for each axis

_row("matmul", "product", T.ACCUMULATES, _DATA, _DECLARED, transpose_a=False, transpose_b=False)
_row("conv conv_transpose", "product", T.ACCUMULATES, _DATA, _DECLARED, groups=1, layouts=None)

_row("full", "create", _PICKS, _FILL, _DECLARED, gain=1)
_row("one_hot", "create", T.NONE, _INDEPENDENT + _FILL, _DECLARED)
_row("arange", "create", T.NONE, _INDEPENDENT, _DECLARED, start=0, step=1)
_row("eye", "create", T.WHOLE, _INDEPENDENT, _DECLARED)
_row("size shape_of", "create", T.NONE, _INDEPENDENT, _DECLARED)
# "require" tests one of `shape_constraints.py`, and "size_check" is the kernel that tests several.
_row("require", "control", T.ASSERTION, _INDEPENDENT, ())
_row("size_check", "control", T.ASSERTION, _INDEPENDENT, _BOOL)
# It tests indices against a size, and counts them from the start.
_row("require_indices", "elementwise", T.NONE)
# It hands on an input whose numbers lie from `low` to `high`. Only the back end has it.
_row("require_range", "elementwise", T.NONE)
# "bind" makes the elements of an int64 vector the values of symbols.
_row("bind if call", "control", T.NONE, _INDEPENDENT)

# TVM runs these, and all that we know is that they move the elements of their first operand.
_SHUFFLES = """layout_transform reshape_like slice_like broadcast_to_like contrib_reverse_reshape
    reverse_sequence nn.mirror_pad nn.depth_to_space nn.space_to_depth nn.batch_to_space_nd
    nn.pixel_shuffle dynamic_strided_slice dyn.strided_slice dyn.squeeze dyn.expand_dims dyn.tile
    strided_slice sliding_window device_copy on_device to_vdevice hint_on_device wrap_param
    builtin.stop_lift_params annotation.compiler_begin annotation.compiler_end reshape squeeze"""
SHUFFLES = [f"{ir}.{name}" for ir in ("relay", "relax") for name in _SHUFFLES.split()]
_row(" ".join(SHUFFLES), "move", _MOVES, _DATA + _INDEPENDENT, gain=1)
_row("kv_cache_create kv_cache_append kv_cache_view", "opaque", T.CACHE, _INDEPENDENT, _DECLARED)


def _scaling(names: str, *scaling: Scaling, degree: float = 1) -> None:
    for name in names.split():
        SIGNATURES[name] = replace(SIGNATURES[name], scaling=scaling, degree=degree)


S = Scaling
_scaling(" ".join(name for name, row in SIGNATURES.items() if row.kind == "move"), S.SHARED)
_scaling("add subtract bias_add negative abs relu leaky_relu maximum minimum clip cast", S.SHARED)
_scaling(f"{_COMPARISONS} full one_hot", S.SHARED)
_scaling("sum mean max min std cumsum sort topk scatter_elements", S.SHARED)
_scaling("max_pool avg_pool adaptive_max_pool adaptive_avg_pool", S.SHARED)
_scaling("prelu resize interpolate", S.SHARED, S.NONE)
_scaling("multiply", S.FACTOR)
_scaling("matmul conv conv_transpose", S.FACTOR, S.FACTOR, S.SHARED)  # ONNX's take a bias
_scaling("divide", S.FACTOR, S.DIVISOR)
_scaling("square variance", S.BASE, degree=2)
_scaling("sqrt", S.BASE, degree=0.5)
_scaling("rsqrt", S.BASE, degree=-0.5)
_scaling("layer_norm rms_norm instance_norm group_norm", S.ANY, S.SHARED)  # epsilon is rescaled
_scaling("argmax argmin argsort isnan isinf isfinite sign shape_of", S.ANY)
_scaling("log", S.LOGARITHM)
_scaling("tanh sigmoid erf", S.SATURATES)

_OPAQUE = Signature("opaque", T.NONE, _INDEPENDENT, _DECLARED)


def signature(op: str) -> Signature:
    return SIGNATURES.get(op, _OPAQUE)


def ops_with(traits: Trait) -> tuple[str, ...]:
    """The names of the ops that have any of these traits."""
    return tuple(name for name, row in SIGNATURES.items() if row.traits & traits)


def ops_of(kind: str) -> tuple[str, ...]:
    return tuple(name for name, row in SIGNATURES.items() if row.kind == kind)
