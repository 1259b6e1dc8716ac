"""Draws each tensor's range along the graph, against float16's limits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import Error, printable
from ..formats import FLOAT16
from .tensors import Tensor

_EDGE = 1e7  # a mask's -3e38 is drawn this far, so that it does not flatten the rest
# Cool for float16 and warm for float32.
_COLOURS = {
    ("float16", "proved"): "#7fbf9f",
    ("bfloat16", "proved"): "#7fbf9f",
    ("float16", "observed"): "#6fa8dc",
    ("float16", "assumed"): "#b3b3b3",
    ("float32", "kept"): "#7b3294",
    ("float32", "unproven"): "#8c613c",
    ("float32", "proved"): "#e377c2",
    ("float32", "guarded"): "#f2a900",
    ("float32", "observed"): "#d7191c",
}


def plot(tensors: Sequence[Tensor]) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise Error("plots need matplotlib, which the extra `plot` installs") from error
    figure, axes = pyplot.subplots(figsize=(11, 4.5), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice
    axes.set_yscale("symlog", linthresh=1)
    axes.set(xlim=(-1, len(tensors)), ylim=(-2 * _EDGE, 2 * _EDGE))
    axes.set(xlabel="tensors, in the order of the graph", ylabel=f"range, cut off at ±{_EDGE:.0e}")
    axes.set_yticks([0, *(sign * size for size in (1e2, 1e4, 1e6) for sign in (1, -1))])
    for sign in 1, -1:
        limit = sign * FLOAT16.largest
        axes.axhspan(limit, sign * 2 * _EDGE, color="#d7191c", alpha=0.07)
        label = f"float16's limit, ±{FLOAT16.largest:.0f}" if sign > 0 else None
        axes.axhline(limit, color="black", linewidth=1, linestyle="--", label=label)

    width = np.clip(500 / max(len(tensors), 1), 0.5, 8)
    for kind, colour in _COLOURS.items():
        if places := [i for i, t in enumerate(tensors) if (t.after, t.verdict) == kind]:
            low, high = np.clip([tensors[i].range for i in places], -_EDGE, _EDGE).T
            style = {"linewidth": width if kind[0] != "float32" else max(width, 1.5)}
            label = f"{', '.join(kind)} ({len(places)})"
            axes.vlines(places, low, high, colour, label=label, capstyle="round", **style)
    if places := [i for i, t in enumerate(tensors) if t.scale != 1]:
        peaks = [min(tensors[i].range.peak / tensors[i].scale, _EDGE) for i in places]
        label = f"as held, under a scale ({len(places)})"
        axes.plot(places, peaks, ".", color="black", label=label)
    _name_first_overflow(axes, tensors)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _name_first_overflow(axes: Any, tensors: Sequence[Tensor]) -> None:
    for place, tensor in enumerate(tensors):
        if tensor.verdict == "observed" and FLOAT16.largest < tensor.range.peak < _EDGE:
            end = max(tensor.range, key=abs)
            axes.annotate(
                f"{printable(tensor.name)[-40:]} reaches {end:.3g}",
                (place, end),
                (place, np.copysign(_EDGE / 2, end)),
                ha="center",
                va="center",
                arrowprops={"arrowstyle": "->"},
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
                parse_math=False,
            )
            return
