"""Matches the layer, RMS and L2 norms that an exporter wrote out in small ops."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..graph import dims
from ..graph.casts import uncast
from ..graph.program import Node, Value

_NO_CEILING = 6e4  # exporters write their dtype's largest number for none


class Norm(NamedTuple):
    """A match: `result` is the RMS norm of `x` over `axes`, or its layer norm if it is centred.

    floor: a number that keeps the divisor from zero in another way than an epsilon does. The norm
        is then no larger than the one with `epsilon`, and the same for rows far above that number.
    factor: what that is multiplied by, as an L2 norm is by one over the root of its length.
    gamma, beta: what it is then multiplied by, and what is added.
    """

    result: Value
    x: Value
    axes: tuple[int, ...]
    epsilon: float
    is_centred: bool
    factor: float = 1
    gamma: Value | None = None
    beta: Value | None = None
    floor: float = 0

    def takes(self, vector: Value | None) -> bool:
        """Whether a tensor has the shape of this norm's own weight or bias."""
        sizes = tuple(size if axis in self.axes else 1 for axis, size in enumerate(self.x.shape))
        return vector is not None and (1,) * (len(sizes) - vector.rank) + vector.shape == sizes


def norm_ending_at(node: Node) -> Norm | None:
    if node.op not in ("divide", "multiply", "add") or not node.output.is_float:
        return None
    return _as_tensorflow_writes_it(node) if node.op == "add" else _as_a_ratio(node)


def _plain(value: Value) -> Value:
    """Look through the steps that only make a tensor ready to be broadcast."""
    while node := uncast(value).made_by("broadcast_to"):
        value = node.inputs[0]
    return uncast(value)


def _operands(value: Value, *ops: str) -> Iterator[tuple[Value, ...]]:
    """Give the operands of the node that gave `value`, if it is one of `ops`, in each order."""
    if node := _plain(value).made_by(*ops):
        yield (operands := tuple(map(_plain, node.inputs)))
        if node.op in ("add", "multiply", "maximum"):
            yield operands[::-1]


def _base(value: Value, power: float) -> Value | None:
    """Find the x of `x ** power`."""
    named = {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(power, "")
    found = [x for (x,) in _operands(value, named)]
    found += [x for x, p in _operands(value, "power") if p.number == power]
    if power == 2:
        found += [x for x, y in _operands(value, "multiply") if x is y]
        return next((x for y in found for (x,) in _operands(y, "abs")), found[0] if found else None)
    if power == -1:
        found += [x for one, x in _operands(value, "divide") if one.number == 1]
    if power == -0.5 and (root := _base(value, -1)) is not None:
        return _base(root, 0.5)
    return found[0] if found else None


class _Reduced(NamedTuple):
    """`weight` times the mean of `x` over `axes`, in a shape that broadcasts back."""

    x: Value
    axes: tuple[int, ...]
    weight: float
    op: str


def _reduced(value: Value) -> _Reduced | None:
    for op, apply in ("multiply", operator.mul), ("divide", operator.truediv):
        for total, other in _operands(value, op):
            if (number := other.number) and (found := _reduced(total)):
                return found._replace(weight=apply(found.weight, number))
    kept = value = _plain(value)
    while node := value.made_by("reshape", "expand_dims"):
        value = uncast(node.inputs[0])
    if not (node := value.made_by("mean", "sum", "variance")) or node.attrs.get("correction"):
        return None
    x, axes = uncast(node.inputs[0]), node.attrs["axes"]
    count = dims.size(x.shape[axis] for axis in axes)
    is_aligned = _are_alike(kept.shape, [1 if at in axes else n for at, n in enumerate(x.shape)])
    if not is_aligned or (node.op == "sum" and not isinstance(count, int)):
        return None
    return _Reduced(x, axes, count if node.op == "sum" else 1, node.op)


def _are_alike(a: Sequence[dims.Dim], b: Sequence[dims.Dim]) -> bool:
    """Compare only the fixed sizes, since Relay does not say which symbolic ones are equal."""
    fixed = [[size if isinstance(size, int) else None for size in shape] for shape in (a, b)]
    return fixed[0] == fixed[1]


def _uncentred(value: Value, axes: tuple[int, ...]) -> Value | None:
    """Find the x of `x - mean(x)`."""
    return next((x for x, mean in _operands(value, "subtract") if _is_mean(mean, x, axes)), None)


def _is_mean(value: Value, x: Value, axes: tuple[int, ...]) -> bool:
    found = _reduced(value)
    if not found or found.op == "variance":
        return False
    return found[:2] == (x, axes) and abs(found.weight - 1) < 1e-6


def _spread(value: Value, power: float) -> Norm | None:
    """Match a norm by its divisor, or by the inverse of that. Its result is not known yet."""
    floor = 0.0
    if power < 0 and _base(value, power) is None and (root := _base(value, -1)) is not None:
        value, power = root, 0.5
    if power > 0:
        value, floor = _less_a_number(value, "maximum", "clip", "add")
    if (squares := _base(value, power)) is None:
        return None
    squares, epsilon = _less_a_number(squares, "add")
    squares, least = _less_a_number(squares, "maximum", "clip")
    floor = max(floor, least**0.5)
    if not (mean := _reduced(squares)) or mean.weight <= 0:
        return None
    if mean.op == "variance":
        x, is_centred = mean.x, True
    elif (base := _base(mean.x, 2)) is None:
        return None
    else:
        whole = _uncentred(base, mean.axes)
        x, is_centred = (base, False) if whole is None else (whole, True)
    epsilon = (epsilon + floor**2) / mean.weight
    return Norm(x, x, mean.axes, epsilon, is_centred, mean.weight**-0.5, floor=floor)


def _less_a_number(value: Value, *ops: str) -> tuple[Value, float]:
    """Split `x + c` or `max(x, c)`, where `c` is not negative. Else give `value` and 0."""
    for x, other, *ceiling in _operands(value, *ops):
        is_open = all((limit.number or 0) >= _NO_CEILING for limit in ceiling)
        if (number := other.number) is not None and number >= 0 and is_open:
            return x, number
    return value, 0


def _as_a_ratio(node: Node) -> Norm | None:
    for x, other in _operands(node.output, node.op):
        norm = _spread(other, 0.5 if node.op == "divide" else -0.5)
        is_its_own = norm and norm.x is (_uncentred(x, norm.axes) if norm.is_centred else x)
        if norm and is_its_own and _are_alike(node.output.shape, norm.x.shape):
            return norm._replace(result=node.output)
    return None


def _as_tensorflow_writes_it(node: Node) -> Norm | None:
    """Match x * k + (beta - mean * k), where k is one over the divisor, perhaps times gamma."""
    for scaled, shift in _operands(node.output, "add"):
        for x, k in _operands(scaled, "multiply"):
            for beta, offset in _operands(shift, "subtract"):
                means = [mean for mean, same in _operands(offset, "multiply") if same is k]
                splits: list[tuple[Any, ...]] = [(k, None), *_operands(k, "multiply")]
                for inverse, gamma in splits if means else ():
                    norm = _spread(inverse, -0.5)
                    is_its_own = norm and norm.is_centred and norm.x is x
                    if is_its_own and norm and _is_mean(means[0], x, norm.axes):
                        return norm._replace(result=node.output, gamma=gamma, beta=beta)
    return None
