"""Elementwise ops on vectors. Every float is a float32 here.

LLVM would call the C library for each element of exp, erf and tanh, so they are polynomials:
minimax fits, each within a few units in the last place over the whole range.
"""

import functools
import math
from collections.abc import Callable, Sequence

from ....tvm_ir.version import tir
from .code import Code, Expr, element_type, lanes_of, literal, reinterpret, type_of

# (exp(x) - 1 - x) / x**2, for |x| < ln(2) / 2
_EXP = (0.49999994, 0.166665211, 0.041668389, 0.00836873613, 0.0013814558)
_TANH = (-0.333332837, 0.133314908, -0.0537434965, 0.0206505787, -0.00571703678)  # |x| < 0.625
_ERF = (  # erf(x) / x - 1, in x * x, for |x| < 1
    *(0.128379166, -0.37612626, 0.112836003, -0.0268544443),
    *(0.00518953521, -0.000802084105, 7.8891193e-05),
)
_ROOT_OF_ERFC = (  # the fourth, in x - 1, up to where erf rounds to 1
    *(0.629769504, -0.415486306, 0.00433389843, 0.0507679619, -0.00363961258),
    *(-0.00559265446, 0.00138906925, 3.21766038e-06, -2.27824712e-05),
)
_ERF_IS_ONE = 3.95
_LN2_HIGH = 0.693359375  # has so few bits that its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_HEADROOM = 32  # bits by which a power of two is moved, so that it is a normal number


def _like(x: Expr, number: float) -> Expr:
    return literal(number, element_type(x), lanes_of(x))


def _horner(x: Expr, coefficients: Sequence[Expr]) -> Expr:
    return functools.reduce(lambda high, low: high * x + low, coefficients[::-1])


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return _horner(x, [_like(x, c) for c in coefficients])


def _estrin(code: Code, x: Expr, square: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial in pairs of terms, which halves the chain of dependent steps."""
    pairs = [coefficients[at : at + 2] for at in range(0, len(coefficients), 2)]
    return code.let(_horner(square, [code.let(_polynomial(x, pair)) for pair in pairs]))


def _scaled_exp(code: Code, x: Expr, shift: Expr, vanishes: Expr | None = None) -> Expr:
    """exp(x) * 2**shift, which must be a normal number. It is 2**n * exp(x - n * ln 2)."""
    rounder = code.let(shift + _like(x, _ROUNDER + 127))
    shifted = code.let(x * _like(x, 1 / math.log(2)) + rounder)
    n = code.let(shifted - rounder)
    high = code.let(n * _like(x, -_LN2_HIGH) + x)
    rest = code.let(n * _like(x, _LN2_HIGH - math.log(2)) + high)
    bits, square = reinterpret(shifted, "uint32"), code.let(rest * rest)
    power = reinterpret(bits << _like(bits, 23), "float32")
    power = code.let(power if vanishes is None else tir.Select(vanishes, _like(x, 0), power))
    return code.let(code.let(_estrin(code, rest, square, _EXP) * square + rest) * power + power)


def _at_most(code: Code, x: Expr, limit: float) -> Expr:
    return code.let(tir.Select(_like(x, limit) < x, _like(x, limit), x))


def _exp(code: Code, x: Expr) -> Expr:
    is_negative = x < _like(x, 0)
    shift, back = (
        code.let(tir.Select(is_negative, _like(x, below), _like(x, above)))
        for below, above in [(_HEADROOM, -_HEADROOM), (2.0**-_HEADROOM, 2.0**_HEADROOM)]
    )
    return _exp_with_headroom(code, _at_most(code, x, 89), shift, back)


def _exp_of_nonpositive(code: Code, x: Expr) -> Expr:
    return _exp_with_headroom(code, x, _like(x, _HEADROOM), _like(x, 2.0**-_HEADROOM))


def _exp_with_headroom(code: Code, x: Expr, shift: Expr, back: Expr) -> Expr:
    # What underflows is not computed: that takes some CPUs a hundred cycles, and masks are common.
    vanishes = x < _like(x, -104)
    return tir.Select(vanishes, _like(x, 0), _scaled_exp(code, x, shift, vanishes) * back)


def _odd(code: Code, x: Expr, limit: float, near: Expr, far: Callable[[Expr], Expr]) -> Expr:
    """An odd function: x + x * `near` for |x| below `limit`, and `far` of |x| from there on."""
    size = code.let(tir.abs(x))
    result = code.let(tir.Select(size < _like(x, limit), code.let(near) * size + size, far(size)))
    bits = reinterpret(x, "uint32")
    return reinterpret(reinterpret(result, "uint32") | (bits & _like(bits, 2**31)), "float32")


def _tanh(code: Code, x: Expr) -> Expr:
    def far(size: Expr) -> Expr:
        power = _scaled_exp(code, code.let(_at_most(code, size, 10) * _like(x, 2)), _like(x, 0))
        return _like(x, 1) - _like(x, 2) / (power + _like(x, 1))

    square = code.let(x * x)
    return _odd(code, x, 0.625, _polynomial(square, _TANH) * square, far)


def _erf(code: Code, x: Expr) -> Expr:
    def far(size: Expr) -> Expr:
        beyond = code.let(_at_most(code, size, _ERF_IS_ONE) - _like(x, 1))
        fourth_root = code.let(_polynomial(beyond, _ROOT_OF_ERFC))
        root = code.let(fourth_root * fourth_root)
        return _like(x, 1) - root * root

    return _odd(code, x, 1, _polynomial(code.let(x * x), _ERF), far)


def _sigmoid(code: Code, x: Expr) -> Expr:
    small = code.let(_exp_of_nonpositive(code, code.let(_negative(code, tir.abs(x)))))
    return tir.Select(x < _like(x, 0), small, _like(x, 1)) / (small + _like(x, 1))


def _round_bfloat16(code: Code, x: Expr) -> Expr:
    """Round to nearest even. A NaN is passed by, since its payload could carry into its sign."""
    bits = code.let(reinterpret(x, "uint32"))
    raised = bits + _like(bits, 0x7FFF) + ((bits >> _like(bits, 16)) & _like(bits, 1))
    return tir.Select(tir.isnan(x), x, reinterpret(raised & _like(bits, 0xFFFF0000), "float32"))


def _negative(code: Code, x: Expr) -> Expr:
    return x * _like(x, -1)


def _extreme(wins: Callable[[Expr, Expr], Expr]) -> Callable[[Code, Expr, Expr], Expr]:
    """Make a maximum or a minimum in which, as in NumPy, a NaN on either side wins."""

    def choose(code: Code, a: Expr, b: Expr) -> Expr:
        chosen = tir.Select(wins(b, a), b, a)
        return tir.Select(tir.isnan(b), b, chosen) if "float" in type_of(a) else chosen

    return choose


def _above(a: Expr, b: Expr) -> Expr:
    return tir.Select(tir.GT(a, b), a, b)


def _below(a: Expr, b: Expr) -> Expr:
    return tir.Select(tir.LT(a, b), a, b)


def _plain(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda code, *operands: function(*operands)


def across_lanes(code: Code, op: str, vector: Expr) -> Expr:
    """Reduce a vector to a scalar."""
    vector = code.let(vector)
    while half := lanes_of(vector) // 2:
        halves = (tir.Shuffle([vector], list(range(start, start + half))) for start in (0, half))
        vector = code.let(FUNCTIONS[op](code, *map(code.let, halves)))
    return vector


_maximum, _minimum = _extreme(tir.GT), _extreme(tir.LT)

FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "add": _plain(tir.Add),
    "subtract": _plain(tir.Sub),
    "multiply": _plain(tir.Mul),
    "divide": _plain(tir.Div),
    "negative": _negative,
    "maximum": _maximum,
    "minimum": _minimum,
    "relu": lambda code, x: tir.Select(x < _like(x, 0), _like(x, 0), x),
    "clip": lambda code, x, low, high: _minimum(code, code.let(_maximum(code, x, low)), high),
    "maximum_dropping_nan": _plain(_above),
    "minimum_dropping_nan": _plain(_below),
    "relu_dropping_nan": lambda code, x: _above(x, _like(x, 0)),
    "clip_dropping_nan": lambda code, x, low, high: _above(code.let(_below(x, high)), low),
    "where": _plain(tir.Select),
    "equal": _plain(tir.EQ),
    "not_equal": lambda code, a, b: tir.Not(code.let(tir.EQ(a, b))),  # TVM's own is false for NaN
    "less": _plain(tir.LT),
    "less_equal": _plain(tir.LE),
    "greater": _plain(tir.GT),
    "greater_equal": _plain(tir.GE),
    "logical_not": _plain(tir.Not),
    "logical_and": _plain(tir.And),
    "logical_or": _plain(tir.Or),
    "logical_xor": lambda code, a, b: tir.And(tir.Or(a, b), tir.Not(tir.And(a, b))),
    "isnan": _plain(tir.isnan),
    "isinf": lambda code, x: tir.EQ(tir.abs(x), _like(x, math.inf)),
    "isfinite": lambda code, x: tir.abs(x) < _like(x, math.inf),
    **{name: _plain(getattr(tir, name)) for name in ("abs", "floor", "ceil", "sqrt", "log")},
    "round": _plain(tir.nearbyint),
    "round_bfloat16": _round_bfloat16,
    "rsqrt": lambda code, x: _like(x, 1) / tir.sqrt(x),
    "exp": _exp,
    "exp_of_nonpositive": _exp_of_nonpositive,
    "erf": _erf,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
}
