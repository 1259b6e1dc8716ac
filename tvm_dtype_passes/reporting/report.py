"""What became of each tensor, and why."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..graph.casts import op_of
from ..passes.advice import overflow_advice
from ..passes.narrowing import Narrowed, Product
from ..passes.pipeline import Outcome
from .display import Block, Displayed, Table
from .plot import plot
from .tensors import Tensor

_MOST_EXCEPTIONS = 12


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """
    tensors: each tensor that was decided on, in the order in which the model computes them.
    inputs, outputs: the dtypes that the compiled model takes and returns, by name.
    products: each matrix product and convolution whose operands were decided on.
    narrowable: with samples, how many more tensors `unproven="float16"` would make float16.
    error: with samples, the worst output's relative error on them, with every stated rounding.
    overflows: with samples, the model's own float16 tensors that overflow, and were left alone.
    notes: what else is to be known of a converted file, such as the nodes that were left alone.
    """

    tensors: tuple[Tensor, ...]
    inputs: dict[str, str]
    outputs: dict[str, str]
    products: tuple[Product, ...]
    narrowable: int | None
    error: float | None
    overflows: tuple[str, ...]
    notes: tuple[str, ...] = ()

    def plot(self) -> Any:
        """A matplotlib figure of each tensor's range along the graph, against float16's limits."""
        return plot(self.tensors)

    def _data(self) -> dict[str, Any]:
        return vars(self)

    def _blocks(self) -> list[Block]:
        boundary = f"Takes {_typed(self.inputs)}. Returns {_typed(self.outputs)}."
        ending = [
            *([overflow_advice(self.overflows)] if self.overflows else []),
            *self.notes,
            boundary,
        ]
        if not self.tensors:
            return ['No bfloat16 was legalized. precision="mixed" narrows other floats.', *ending]
        wide = [tensor for tensor in self.tensors if tensor.after == "float32"]
        narrow = [tensor for tensor in self.tensors if tensor.after != "float32"]
        sources = " and ".join(sorted({tensor.before for tensor in self.tensors}))
        halves = [
            *(tensor.after for tensor in narrow),
            *(product.operands for product in self.products),
        ]
        target = "bfloat16" if "bfloat16" in halves else "float16"
        blocks: list[Block] = [
            f"Of {len(self.tensors)} {sources} tensors, {len(wide)} became "
            f"float32{_verdicts(wide)} and {len(narrow)} {target}{_verdicts(narrow)}."
        ]
        if self.products:
            fed = [product for product in self.products if product.operands != "float32"]
            blocks.append(
                f"Of {len(self.products)} products, {len(fed)} take {target} operands, "
                f"{sum(product.scaled for product in fed)} of them under a run-time scale."
            )
        if self.error is not None:
            blocks.append(f"The predicted error, as measured on the samples, is {self.error:.2g}.")
        if self.narrowable:
            blocks.append(
                f'On these samples unproven="float16" would narrow {self.narrowable} more tensors, '
                "at the risk of a wrong result on other inputs."
            )
        exceptions = wide + [
            tensor for tensor in narrow if tensor.verdict == "assumed" or tensor.scale != 1
        ]
        if exceptions:
            blocks.append(table(_of_each_reason(exceptions)))
        if len(exceptions) > _MOST_EXCEPTIONS:
            blocks.append(
                f"{len(exceptions) - _MOST_EXCEPTIONS} more are in .tensors and the JSON."
            )
        return [*blocks, *ending]


def report_of(outcome: Outcome) -> Report:
    main, names = outcome.final.main, outcome.final.output_names
    inputs = {value.name: value.dtype for value in main.inputs}
    outputs = {name: value.dtype for name, value in zip(names, main.outputs)}
    return report_on(outcome.narrowed, inputs, outputs)


def report_on(
    narrowed: Narrowed, inputs: dict[str, str], outputs: dict[str, str], notes: Iterable[str] = ()
) -> Report:
    tensors = tuple(
        Tensor(v.name, op_of(v), v.dtype, d.dtype, d.range, d.verdict, d.reason, d.scale)
        for v, d in narrowed.decisions.items()
    )
    found = narrowed.products, narrowed.narrowable, narrowed.error, narrowed.overflows
    return Report(tensors, inputs, outputs, *found, tuple(notes))


def table(tensors: Iterable[Tensor]) -> Table:
    def dtype(t: Tensor) -> str:
        return t.after if t.scale == 1 else f"{t.after} times 2^{math.log2(t.scale):.0f}"

    rows = [
        (t.name, t.op, dtype(t), f"{t.range.low:.3g} to {t.range.high:.3g}", t.verdict, t.reason)
        for t in tensors
    ]
    return Table(("tensor", "op", "dtype", "range", "verdict", "reason"), rows)


def _of_each_reason(tensors: list[Tensor]) -> list[Tensor]:
    """The first few, with every reason taking its turn, in the model's order."""
    counts: Counter[str] = Counter()
    turns = []
    for position, tensor in enumerate(tensors):
        kind = tensor.reason.partition(" '")[0]  # less the name that it may end in
        counts[kind] += 1
        turns.append((counts[kind], position))
    return [tensors[i] for i in sorted(i for _, i in sorted(turns)[:_MOST_EXCEPTIONS])]


def _verdicts(tensors: list[Tensor]) -> str:
    counts = Counter(tensor.verdict for tensor in tensors).most_common()
    return f" ({', '.join(f'{count} {verdict}' for verdict, count in counts)})" if counts else ""


def _typed(dtypes: dict[str, str]) -> str:
    return ", ".join(f"{name!r} as {dtype}" for name, dtype in dtypes.items()) or "nothing"
