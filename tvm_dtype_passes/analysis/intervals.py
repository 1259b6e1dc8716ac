"""Bounds each op's result from bounds on its operands, in exact arithmetic.

An interval bounds the numbers of a tensor and says nothing of its NaNs. An op without a rule
may give anything that its dtype holds.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..graph import dims, product_axes
from ..graph.program import Node
from ..graph.signatures import SHUFFLES, Operand, Trait, ops_of, ops_with
from ..reference.kernels import KERNELS


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        """The largest magnitude."""
        return max(-self.low, self.high, 0)

    @property
    def floor(self) -> float:
        """The smallest magnitude."""
        return max(self.low, -self.high, 0)

    def within(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))


ANYTHING = Interval(-math.inf, math.inf)
NOTHING = Interval(math.inf, -math.inf)  # a tensor that is empty, or all NaN
ZERO, ONE = Interval(0, 0), Interval(1, 1)
Rule = Callable[..., Interval]


def around_zero(peak: float) -> Interval:
    return Interval(-peak, peak)


def hull(*intervals: Interval) -> Interval:
    return Interval(min(x.low for x in intervals), max(x.high for x in intervals))


def _spanning(numbers: Iterable[Any]) -> Interval:
    found = [float(number) for number in numbers]
    return ANYTHING if any(map(math.isnan, found)) else Interval(min(found), max(found))


def add(a: Interval, b: Interval) -> Interval:
    return _spanning([a.low + b.low, a.high + b.high])


def negative(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def multiply(a: Interval, b: Interval) -> Interval:
    return _spanning(x * y if x and y else 0 for x, y in itertools.product(a, b))


def divide(a: Interval, b: Interval) -> Interval:
    if not b.floor:  # even a zero at its edge may have either sign
        return ANYTHING
    return multiply(a, Interval(1 / b.high, 1 / b.low))


def square(x: Interval) -> Interval:
    return Interval(x.floor * x.floor, x.peak * x.peak)


def total(x: Interval, count: dims.Dim) -> Interval:
    """Bound a sum of `count` terms, with what float32 can lose on the way."""
    if not isinstance(count, int):
        return multiply(x, Interval(0, math.inf))
    error = count * 2.0**-24
    return multiply(x, Interval(count * max(1 - error, 0), count * (1 + error)))


def _monotone(node: Node, x: Interval) -> Interval:
    ends = np.clip(np.array(x, "float64"), *node.signature.domain)
    return _spanning(KERNELS[node.op](ends, **node.attrs))


def _gated(dip: float) -> Rule:
    """Make the rule for `x` times a gate between 0 and 1, which never goes below `dip`."""
    return lambda node, x: Interval(max(min(x.low, 0), dip), max(x.high, 0))


def _leaky(x: Interval, slope: Interval) -> Interval:
    below = Interval(min(x.low, 0), min(x.high, 0))
    return hull(multiply(below, slope), Interval(max(x.low, 0), max(x.high, 0)))


def _maximum(node: Node, a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), max(a.high, b.high))


def _minimum(node: Node, a: Interval, b: Interval) -> Interval:
    return Interval(min(a.low, b.low), min(a.high, b.high))


def _divide(node: Node, a: Interval, b: Interval) -> Interval:
    quotient = divide(a, b)
    rounds = node.op == "floor_divide" or "int" in node.output.dtype
    return Interval(np.floor(quotient.low), np.ceil(quotient.high)) if rounds else quotient


def _power(node: Node, base: Interval, exponent: Interval) -> Interval:
    if exponent.low < 0 and (not base.floor or "int" in node.output.dtype):
        return ANYTHING
    corners = itertools.product((base.floor, base.peak), exponent)
    magnitude = _spanning(np.power(np.float64(x), y) for x, y in corners)
    is_even = exponent.low == exponent.high and exponent.low % 2 == 0
    return magnitude if base.low >= 0 or is_even else around_zero(magnitude.high)


def _moved(node: Node, *operands: Interval) -> Interval:
    roles = node.signature.roles(len(operands))
    return hull(*(x for x, role in zip(operands, roles) if role is not Operand.INDEPENDENT))


def _shuffled(node: Node, x: Interval, *_: Interval) -> Interval:
    # A layout may pad its blocks.
    return ANYTHING if node.attrs.get("pad_value") is not None else hull(x, ZERO)


def count_of(node: Node) -> dims.Dim:
    """How many elements a reduction combines."""
    shape, attrs = node.inputs[0].shape, node.attrs
    axes = attrs.get("axes", range(len(shape)) if attrs.get("axis") is None else [attrs["axis"]])
    return dims.size(shape[axis] for axis in axes)


def _product_of_elements(node: Node, x: Interval) -> Interval:
    count = count_of(node)
    if not isinstance(count, int):
        return ANYTHING
    # The factors may come in any order, and float32 may lose a little with each.
    peak = float(np.float64(max(x.peak, 1) * (1 + 2.0**-23)) ** count)
    return Interval(0 if x.low >= 0 else -peak, peak)


def _position(node: Node, *_: Interval) -> Interval:
    return total(hull(ZERO, ONE), count_of(node))


def _extreme(node: Node, x: Interval) -> Interval:
    return ANYTHING if count_of(node) == 0 else x


def _max_pool(node: Node, x: Interval) -> Interval:
    # A window that sees only padding gives the lowest value.
    attrs = node.attrs
    reaches = any(max(pads) >= size for pads, size in zip(attrs["padding"], attrs["window"]))
    exotic = max(attrs["dilation"]) > 1 or attrs["overhang"]
    return Interval(-math.inf, x.high) if reaches or exotic else x


def _variance(node: Node, x: Interval, mean: Interval | None = None) -> Interval:
    count, correction = count_of(node), node.attrs["correction"]
    if correction and not (isinstance(count, int) and count > correction):
        return Interval(0, math.inf)
    spread = square(add(x, negative(mean or x))).high * (2 if correction else 1)
    return Interval(0, math.sqrt(spread) if node.op == "std" else spread)


def _log_softmax(node: Node, x: Interval) -> Interval:
    count = count_of(node)
    crowd = math.log(max(count, 1) if isinstance(count, int) else 2**63)
    return _spanning([x.low - x.high - crowd, 0])


def _affine(node: Node, x: Interval, gamma: Interval, beta: Interval | None) -> Interval:
    x = multiply(x, gamma) if node.attrs["scale"] else x
    return add(x, beta) if beta and node.attrs["center"] else x


def normalized_length(node: Node) -> float:
    """Bound the root of the sum of squares, over the elements of one norm."""
    count, groups = count_of(node), node.attrs["groups"]
    if groups:
        count = dims.normal(count * node.inputs[0].shape[node.attrs["along"][0]] // groups)
    is_bounded = isinstance(count, int) and node.attrs["epsilon"] >= 0
    return math.sqrt(count) * node.attrs.get("factor", 1) if is_bounded else math.inf


def _norm(node: Node, x: Interval, gamma: Interval, beta: Interval | None = None) -> Interval:
    return _affine(node, around_zero(normalized_length(node)), gamma, beta)


def _product(node: Node, a: Interval, b: Interval) -> Interval:
    return total(hull(multiply(a, b), ZERO), product_axes.term_count(node))


def _scatter(node: Node, x: Interval, _indices: Interval, updates: Interval) -> Interval:
    if node.attrs["reduction"] == "add":
        return add(x, total(hull(updates, ZERO), node.inputs[2].shape[node.attrs["axis"]]))
    return ANYTHING if node.attrs["reduction"] in ("mul", "mean") else hull(x, updates)


def _arange(node: Node) -> Interval:
    start, step, count = (node.attrs[key] for key in ("start", "step", "count"))
    if dims.symbols_in([start, step]):
        return ANYTHING
    steps = Interval(0, count if isinstance(count, int) else math.inf)
    return add(Interval(start, start), multiply(steps, Interval(step, step)))


def _resize(node: Node, x: Interval, *_: Interval) -> Interval:
    # A cubic's weights add up to less than 2 in magnitude, along each of three axes.
    return around_zero(8 * x.peak) if "cubic" in node.attrs["method"] else x


def _interpolate(node: Node, x: Interval, *taps: Interval) -> Interval:
    # Linear weights add up to 1, and none is negative.
    for weights, value in zip(taps[1::2], node.inputs[2::2]):
        x = x if node.attrs["method"] == "linear" else total(multiply(x, weights), value.shape[1])
    return x


RULES: dict[str, Rule] = {
    **dict.fromkeys([*ops_of("move"), "full", "one_hot", "sort"], _moved),
    **dict.fromkeys(SHUFFLES, _shuffled),
    **dict.fromkeys(["adaptive_max_pool", "adaptive_avg_pool"], _moved),
    **dict.fromkeys(ops_with(Trait.MONOTONE), _monotone),
    **dict.fromkeys(["sin", "cos"], lambda node, x: around_zero(1)),
    **dict.fromkeys(["softmax", "eye"], lambda node, *_: Interval(0, 1)),
    **dict.fromkeys(["gelu", "gelu_tanh"], _gated(-0.171)),
    **dict.fromkeys(["add", "bias_add"], lambda node, a, b: add(a, b)),
    **dict.fromkeys(["divide", "floor_divide"], _divide),
    **dict.fromkeys(["mod", "floor_mod"], lambda node, a, b: around_zero(b.peak)),
    **dict.fromkeys(["max", "min"], _extreme),
    **dict.fromkeys(["variance", "std"], _variance),
    **dict.fromkeys(["argmax", "argmin", "argsort"], _position),
    **dict.fromkeys(ops_of("product"), _product),
    **dict.fromkeys(ops_with(Trait.NORM), _norm),
    "cosh": lambda node, x: Interval(1, float(np.cosh(x.peak))),
    "silu": _gated(-0.279),
    "abs": lambda node, x: Interval(x.floor, x.peak),
    "negative": lambda node, x: negative(x),
    "square": lambda node, x: square(x),
    "subtract": lambda node, a, b: add(a, negative(b)),
    "multiply": lambda node, a, b: multiply(a, b),
    "power": _power,
    "maximum": _maximum,
    "minimum": _minimum,
    "clip": lambda node, x, low, high: _minimum(node, _maximum(node, x, low), high),
    "leaky_relu": lambda node, x: _leaky(x, Interval(node.attrs["alpha"], node.attrs["alpha"])),
    "prelu": lambda node, x, slope: _leaky(x, slope),
    "cast": lambda node, x: x,
    "dequantize": lambda node, x, scale, zero: multiply(add(x, negative(zero)), scale),
    "trilu": lambda node, x, *_: hull(x, ZERO),
    "scatter_elements": _scatter,
    "sum": lambda node, x: total(x, count_of(node)),
    "cumsum": lambda node, x: total(hull(x, ZERO), count_of(node)),
    **dict.fromkeys(["prod", "cumprod"], _product_of_elements),
    "mean": lambda node, x: x,
    "log_softmax": _log_softmax,
    "max_pool": _max_pool,
    "avg_pool": lambda node, x: hull(x, ZERO),
    "resize": _resize,
    "interpolate": _interpolate,
    "arange": _arange,
}


def _batch_norm(node: Node, x: Interval, *statistics: Interval) -> list[Interval]:
    gamma, beta, mean, variance = statistics
    if node.attrs["momentum"] is not None:
        return [ANYTHING] * 3
    ends = (math.sqrt(max(end + node.attrs["epsilon"], 0)) for end in variance)
    normalized = divide(add(x, negative(mean)), Interval(*ends))
    return [_affine(node, normalized, gamma, beta), mean, variance]


def bounds(node: Node, operands: list[Interval]) -> list[Interval]:
    """Give an interval for each of the node's results."""
    if node.has(Trait.FRACTIONAL) and "float" not in node.output.dtype:
        return [ANYTHING] * len(node.outputs)  # as an integer, NaN may be any number
    if node.op == "batch_norm":
        return _batch_norm(node, *operands)
    if node.op == "topk":
        return [operands[0], _position(node, *operands)]
    with np.errstate(all="ignore"):
        found = RULES[node.op](node, *operands) if node.op in RULES else ANYTHING
    return [found] * len(node.outputs)


def is_unknown(node: Node) -> bool:
    """Whether it is opaque, and `register_op` has given it no bounds either."""
    return node.kind == "opaque" and not RULES.get(node.op)
