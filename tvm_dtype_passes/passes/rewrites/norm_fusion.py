"""Makes one op of each written-out norm, since no scale holds a tensor and its square."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ...analysis.norm_patterns import Norm
from ...analysis.patterns import find_patterns
from ...graph import dims
from ...graph.builder import constant, emit, op
from ...graph.casts import cast
from ...graph.indexing import along, permute, reshape, slice_axis
from ...graph.plan import Plan, Rewrite
from ...graph.program import Node, Program, Value
from ...graph.signatures import Trait

_TINY = 1e-6  # a floor up to this only keeps a row of zeros from NaN, as an epsilon does


def whole_norms(program: Program) -> dict[Value, Rewrite]:
    norms = (pattern.norm for pattern in find_patterns(program) if pattern.norm)
    found = {}
    for norm in (x for x in norms if x.result.dtype == "float32" and x.floor <= _TINY):
        operands = [value for value in (norm.x, norm.gamma, norm.beta) if value is not None]
        found[norm.result] = Rewrite(operands, functools.partial(_norm, norm))
    return found


def _norm(norm: Norm, x: Value, *rest: Value) -> Value:
    """Emit a norm with its weight and its bias, which runtimes expect it to have."""
    x, *vectors = (cast(value, "float32") for value in (x, *rest))
    gamma = None if norm.gamma is None else vectors.pop(0)
    beta = None if norm.beta is None else vectors.pop(0)
    has_gamma = norm.takes(gamma) and norm.factor == 1
    has_beta = norm.takes(beta) and norm.is_centred and (has_gamma or gamma is None)
    parameters = [gamma if has_gamma else norm.factor, *[beta if has_beta else 0] * norm.is_centred]
    y = _along_one_axis(x, norm.axes, norm.epsilon, *parameters)  # type: ignore[arg-type]
    y = y if gamma is None or has_gamma else y * gamma
    return y if beta is None or has_beta else y + beta


def _along_one_axis(
    x: Value, axes: Sequence[int], epsilon: float, *parameters: Value | float
) -> Value:
    """Emit an RMS norm with one parameter, or a layer norm with two."""
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    transposed, last = permute(x, order), x.rank - len(axes)
    lines = reshape(transposed, (*transposed.shape[:last], dims.size(transposed.shape[last:])))
    vectors = (_as_a_vector(parameter, lines.shape[-1], x.dtype) for parameter in parameters)
    name = "layer_norm" if parameters[1:] else "rms_norm"
    y = emit(name, lines, *vectors, axes=(last,), along=(last,), epsilon=epsilon)
    return permute(reshape(y, transposed.shape), map(int, np.argsort(order)))


def _as_a_vector(parameter: Value | float, size: dims.Dim, dtype: str) -> Value:
    if isinstance(parameter, Value):
        return reshape(parameter, [size])
    if isinstance(size, int):
        return constant(np.full(size, parameter), dtype)
    return op.broadcast_to(constant(parameter, dtype), shape=(size,))


def with_layer_norms(program: Program, can_write: Callable[[Node], bool]) -> Program:
    """Writes each norm that an IR lacks as the one that all have, so that it stays one op."""
    norms = (node for node in program.walk() if node.has(Trait.NORM) and not node.origin)
    return Plan(replaced={n: _as_a_layer_norm for n in norms if not can_write(n)}).apply(program)


def _as_a_layer_norm(node: Node, x: Value, gamma: Value, beta: Value | None = None) -> Value:
    axes, groups, scaled, epsilon = (node.attrs[x] for x in ("axes", "groups", "along", "epsilon"))
    y = x
    if groups:
        (at,) = scaled
        y = reshape(x, (*x.shape[:at], groups, x.shape[at] // groups, *x.shape[at + 1 :]))
        axes = (at + 1, *(axis + (axis > at) for axis in axes))
    if beta is None:  # `y` beside `-y` has the mean 0, and the squares of `y`
        both = _along_one_axis(op.concat(y, -y, axis=axes[-1]), axes, epsilon, 1, 0)
        y = slice_axis(both, axes[-1], 0, y.shape[axes[-1]])
    else:
        y = _along_one_axis(y, axes, epsilon, 1, 0)
    y = reshape(y, x.shape)
    y = y * along(gamma, scaled, x.rank) if node.attrs["scale"] else y
    return y + along(beta, scaled, x.rank) if beta is not None and node.attrs["center"] else y
