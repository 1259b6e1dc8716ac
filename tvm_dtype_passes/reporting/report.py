"""What became of each tensor, and why."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich.filesize import decimal

from .. import dtypes
from ..errors import listing, option_text
from ..graph.casts import op_of
from ..graph.program import Program, Value
from ..passes.advice import overflow_advice
from ..passes.narrowing import Narrowed, Product
from ..passes.pipeline import Outcome
from .display import Block, Displayed, Table
from .plot import plot
from .tensors import Tensor

_MOST_REASONS, _MOST_NAMES = 10, 3
_NAME_OR_NUMBER = re.compile(r"(?<!\w)(['\"]).*\1|\b\d[\d.e+-]*")


class Weights(NamedTuple):
    """The model's constants and weights, of every dtype."""

    bytes_before: int
    bytes_after: int
    narrow_share: float  # of the floats among them, how many have 16 bits now


class Activations(NamedTuple):
    """How many tensors were decided on that are no weights, and how many of them have 16 bits."""

    total: int
    narrow: int


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """What the passes gained, what they risk, and why each tensor has its dtype.

    tensors: each tensor that was decided on, in the order in which the model computes them.
    inputs, outputs: the dtypes that the compiled model takes and returns, by name.
    products: each matrix product and convolution whose operands were decided on.
    narrowable: with samples, how many more tensors `unproven="float16"` would make float16.
    error: with samples, the worst output's relative error on them, with every stated rounding.
    overflows: with samples, the model's own float16 tensors that overflow, and were left alone.
    weights, activations: their sizes, and how much of them has 16 bits.
    runtime_scales: for each scale that a run finds, the tensor that it measures.
    seeded_error: without samples, the error on the seeded random feed that stood in, if one did.
    notes: what else is to be known of a converted file, such as the nodes that were left alone.
    """

    tensors: tuple[Tensor, ...]
    inputs: dict[str, str]
    outputs: dict[str, str]
    products: tuple[Product, ...]
    narrowable: int | None
    error: float | None
    overflows: tuple[str, ...]
    weights: Weights
    activations: Activations
    runtime_scales: tuple[str, ...]
    seeded_error: float | None
    notes: tuple[str, ...] = ()

    def plot(self) -> Any:
        """A matplotlib figure of each tensor's range along the graph, against float16's limits."""
        return plot(self.tensors)

    def _blocks(self) -> list[Block]:
        ending = [
            *([overflow_advice(self.overflows)] if self.overflows else []),
            *self.notes,
            f"Takes {_by_dtype(self.inputs)}. Returns {_by_dtype(self.outputs)}.",
        ]
        if not self.tensors:
            mixed = option_text("precision", "mixed")
            return [f"No bfloat16 was legalized. {mixed} narrows other floats.", *ending]
        return [*self._gains(), *self._risks(), *self._wide_tensors(), *ending]

    def _gains(self) -> list[str]:
        (before, after, share), (total, narrow) = self.weights, self.activations
        lines = []
        if before or after:
            sizes = f"The weights go from {decimal(before)} to {decimal(after)}"
            lines.append(f"{sizes}, and {_percent(share)} of their floats have 16 bits.")
        if total:
            percent = _percent(narrow / total)
            lines.append(f"Of {total} activations, {narrow} have 16 bits ({percent}).")
        if self.products:
            fed = [product.operands for product in self.products if product.operands != "float32"]
            dtype = fed[0] if fed else "16-bit"
            lines.append(f"Of {len(self.products)} products, {len(fed)} take {dtype} operands.")
        fixed = sum(tensor.scale != 1 for tensor in self.tensors)
        scales = f"Scales found at run time: {len(self.runtime_scales) or 'none'}."
        return [*lines, scales + f" Tensors under a fixed power of two: {fixed}." * bool(fixed)]

    def _risks(self) -> list[str]:
        hint = f"Pass {option_text('samples=')} to measure it on real data."
        if self.error is not None:
            lines = [f"The error is {self.error:.2g}, measured on the samples."]
        elif self.seeded_error is not None:
            lines = [f"The error is {self.seeded_error:.2g} on one seeded random feed. {hint}"]
        else:
            lines = [f"The error was not measured. {hint}"]
        counts = Counter(tensor.verdict for tensor in self.tensors if tensor.after != "float32")
        if unproved := counts["observed"] + counts["assumed"]:
            lines.append(
                f"{unproved} narrow tensors have no proof, and may overflow on other inputs: "
                f"{counts['observed']} fit on the samples, and {counts['assumed']} are assumed to."
            )
        if self.narrowable:
            lines.append(
                f"On these samples {option_text('unproven', 'float16')} would narrow "
                f"{self.narrowable} more tensors, at the risk of a wrong result on other inputs."
            )
        return lines

    def _wide_tensors(self) -> list[Block]:
        """Group the float32 tensors by reason, the commonest first, whatever figures it quotes."""
        groups: dict[str, list[Tensor]] = {}
        for tensor in (tensor for tensor in self.tensors if tensor.after == "float32"):
            groups.setdefault(_NAME_OR_NUMBER.sub("", tensor.reason), []).append(tensor)
        ranked = sorted(groups.values(), key=len, reverse=True)
        shown = ranked[:_MOST_REASONS]
        rows = [(str(len(group)), group[0].reason, _first_names(group)) for group in shown]
        blocks: list[Block] = [Table(("in float32", "why (for the first)", "tensors"), rows)]
        if rest := sum(map(len, ranked[_MOST_REASONS:])):
            blocks.append(f"{rest} more have other reasons. The JSON lists every tensor.")
        return blocks if rows else []


def report_of(outcome: Outcome) -> Report:
    main, names = outcome.final.main, outcome.final.output_names
    inputs = {value.name: value.dtype for value in main.inputs}
    outputs = {name: value.dtype for name, value in zip(names, main.outputs)}
    return report_on(outcome.narrowed, outcome.prepared, outcome.final, inputs, outputs)


def report_on(
    narrowed: Narrowed,
    before: Program,
    after: Program,
    inputs: dict[str, str],
    outputs: dict[str, str],
    notes: Iterable[str] = (),
) -> Report:
    decisions = narrowed.decisions.items()
    tensors = tuple(
        Tensor(v.name, op_of(v), v.dtype, d.dtype, d.range, d.verdict, d.reason, d.scale)
        for v, d in decisions
    )
    computed = [found.dtype != "float32" for value, found in decisions if not _is_weight(value)]
    found = narrowed.products, narrowed.narrowable, narrowed.error, narrowed.overflows
    gains = _weights(before, after), Activations(len(computed), sum(computed))
    risks = narrowed.runtime_scales, narrowed.seeded_error
    return Report(tensors, inputs, outputs, *found, *gains, *risks, tuple(notes))


def _is_weight(value: Value) -> bool:
    return value.is_known or value.is_weight


def _weights(before: Program, after: Program) -> Weights:
    old, new = _elements_by_dtype(before), _elements_by_dtype(after)
    floats = sum(count for dtype, count in new.items() if dtypes.is_float(dtype))
    sizes = (sum(np.dtype(dtype).itemsize * n for dtype, n in x.items()) for x in (old, new))
    return Weights(next(sizes), next(sizes), sum(new[x] for x in dtypes.HALVES) / (floats or 1))


def _elements_by_dtype(program: Program) -> Counter[str]:
    counts: Counter[str] = Counter()
    for value in filter(_is_weight, program.values()):
        if value.dtype in dtypes.ALL and isinstance(size := math.prod(value.shape), int):
            counts[value.dtype] += size
    return counts


def table(tensors: Iterable[Tensor]) -> Table:
    def dtype(t: Tensor) -> str:
        return t.after if t.scale == 1 else f"{t.after} times 2^{math.log2(t.scale):.0f}"

    rows = [
        (t.name, t.op, dtype(t), f"{t.range.low:.3g} to {t.range.high:.3g}", t.verdict, t.reason)
        for t in tensors
    ]
    return Table(("tensor", "op", "dtype", "range", "verdict", "reason"), rows)


def _percent(share: float) -> str:
    """Round down, so that 100% means all."""
    return f"{math.floor(1000 * share) / 10:g}%"


def _first_names(tensors: Sequence[Tensor]) -> str:
    names = [tensor.name for tensor in tensors[:_MOST_NAMES]]
    return ", ".join(names) + ", ..." * (len(tensors) > _MOST_NAMES)


def _by_dtype(boundary: dict[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, dtype in boundary.items():
        groups.setdefault(dtype, []).append(name)
    parts = (f"{listing(names, _MOST_NAMES)} as {dtype}" for dtype, names in groups.items())
    return "; ".join(parts) or "nothing"
