"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ....dtypes import accumulator
from ....errors import require
from ....graph.builder import op
from ....graph.casts import cast
from ....graph.indexing import permute, reshape, scalar
from ....graph.program import Value
from .arithmetic import elu, hard_sigmoid
from .gathering import reverse_sequence
from .layout import split_up
from .loops import always, repeat
from .operands import choice, flip, move_axis, pick, stack, unsqueeze, wide
from .table import CONVERTERS

Activation: TypeAlias = Callable[[Value], Value]

# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "elu": (elu, (1,)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (op.leaky_relu, (0.01,)),
    "relu": (op.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: op.tanh(x * beta) * alpha, (1, 1)),
    "sigmoid": (op.sigmoid, ()),
    "softplus": (CONVERTERS["Softplus"], ()),
    "softsign": (CONVERTERS["Softsign"], ()),
    "tanh": (op.tanh, ()),
    "thresholdedrelu": (CONVERTERS["ThresholdedRelu"], (1,)),
}


@dataclass
class _Cell:
    """One direction's parameters. A step takes the input's share of the gates, and the state."""

    weights: Value
    bias: Value
    peepholes: Value | None
    activations: Sequence[Activation]
    clip: float | None
    linear_before_reset: int = 0
    input_forget: int = 0

    def activate(self, which: int, x: Value) -> Value:
        clipped = x if self.clip is None else op.clip(x, -self.clip, self.clip)
        return self.activations[which](clipped)

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self.activate(0, x + h @ self.weights + self.bias)]

    def gru(self, x: Value, h: Value) -> list[Value]:
        (xz, xr, xn), (hz, hr, hn) = _gates(x, 3), _gates(h @ self.weights + self.bias, 3)
        update, reset = self.activate(0, xz + hz), self.activate(0, xr + hr)
        if self.linear_before_reset:
            recalled = reset * hn
        else:
            recalled = (reset * h) @ _gates(self.weights, 3)[2] + _gates(self.bias, 3)[2]
        return [(1 - update) * self.activate(1, xn + recalled) + update * h]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        def gate(total: Value, peephole: int, memory: Value) -> Value:
            if self.peepholes is not None:
                total = total + _gates(self.peepholes, 3)[peephole] * memory
            return self.activate(0, total)

        i, o, f, candidate = _gates(x + h @ self.weights + self.bias, 4)
        admit = gate(i, 0, c)
        keep = 1 - admit if self.input_forget else gate(f, 2, c)
        c = keep * c + admit * self.activate(1, candidate)
        return [gate(o, 1, c) * self.activations[2](c), c]


def _gates(x: Value, count: int) -> tuple[Value, ...]:
    return split_up(x, outputs=count, axis=-1)


def _bind_activations(names: Sequence[str], *supplies: Sequence[float]) -> list[Activation]:
    """Hand the alphas and the betas, in order, to the activations that take one."""
    remaining = [iter(supply) for supply in supplies]
    bound: list[Activation] = []
    for name in names:
        function, defaults = choice("activation", name.lower(), _ACTIVATIONS)
        numbers = [next(supply, default) for supply, default in zip(remaining, defaults)]
        bound.append(functools.partial(function, **dict(zip(["alpha", "beta"], numbers))))
    return bound


def _run(
    advance: Callable[..., list[Value]],
    x: Value,
    state: list[Value],
    lengths: Value | None,
    backwards: bool,
) -> list[Value]:
    """One direction's output at every time, and then its final state."""

    def oriented(y: Value) -> Value:
        if backwards and lengths is not None:
            return reverse_sequence(y, lengths, batch_axis=1, time_axis=0)
        return flip(y, 0) if backwards else y

    def step(time: Value, old: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        new = advance(op.take(inputs, time, axis=0), *old)
        if lengths is None:
            return always(), new, new[:1]
        active = unsqueeze(time < cast(lengths, "int64"), 1)
        kept = [op.where(active, a, b) for a, b in zip(new, old)]
        return always(), kept, [op.where(active, new[0], 0)]

    inputs = oriented(x)
    final, (y,) = repeat(step, scalar(x.shape[0]), state)
    return [oriented(y), *final]


def _recurrent(
    kind: Callable[..., list[Value]],
    usual_activations: list[str],
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
    **variant: int,
) -> tuple[Value, ...]:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = choice("direction", direction, ways)
    suits = r.shape[0] == len(directions) and hidden_size in (None, r.shape[2])
    require(suits, f"the weights {r} do not suit direction and hidden_size")
    names = activations or usual_activations * len(directions)
    bound = _bind_activations(names, activation_alpha, activation_beta)
    dtype = accumulator(x.dtype)
    x = move_axis(x, layout, 0)
    state_shape = x.shape[1], r.shape[2]

    results = []
    for index, backwards in enumerate(directions):
        zeros = op.full(0, shape=(2 * r.shape[1],), dtype=dtype)
        input_bias, bias = _gates(zeros if b is None else wide(pick(b, 0, index)), 2)
        cell = _Cell(
            wide(permute(pick(r, 0, index), (1, 0))),
            bias,
            None if peepholes is None else wide(pick(peepholes, 0, index)),
            bound[index * len(usual_activations) :],
            clip,
            **variant,
        )
        state = [
            op.full(0, shape=state_shape, dtype=dtype)
            if initial is None
            else reshape(wide(pick(initial, layout, index)), state_shape)
            for initial in ([initial_h, initial_c] if kind is _Cell.lstm else [initial_h])
        ]
        inputs = op.matmul(x, permute(pick(w, 0, index), (1, 0)), dtype=dtype) + input_bias
        advance = functools.partial(kind, cell)
        results.append(_run(advance, inputs, state, lengths, backwards))
    outputs, *finals = zip(*results)
    y = move_axis(stack(outputs, 1), 2, 0) if layout else stack(outputs, 1)
    return tuple(cast(z, x.dtype) for z in (y, *(stack(final, layout) for final in finals)))


CONVERTERS.update(
    RNN=functools.partial(_recurrent, _Cell.rnn, ["Tanh"]),
    GRU=functools.partial(_recurrent, _Cell.gru, ["Sigmoid", "Tanh"]),
    LSTM=functools.partial(_recurrent, _Cell.lstm, ["Sigmoid", "Tanh", "Tanh"]),
)
