"""Finds the tensor whose overflow or underflow spoils an output, and says what fixes it."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from .. import dtypes
from ..analysis.simulation import Storage, within_limits
from ..errors import Error, option_text
from ..graph.casts import op_of
from ..graph.program import Program, Value
from ..reference.interpreter import Interpreter

AreRight: TypeAlias = Callable[[Sequence[np.ndarray]], bool]


class Divergence(NamedTuple):
    name: str
    op: str
    cause: str  # a dtype's "overflow", "underflow" or "rounding"; a "fault" of ours; or the "feeds"
    remedy: str

    def __str__(self) -> str:
        finding = {
            "fault": "The output {!r} ({}) is wrong, and no dtype explains that",
            "feeds": "Nothing was compared, since {!r} ({}) is empty or holds no finite number",
        }.get(self.cause, f"The first tensor to go wrong is {{!r}} ({{}}), by {self.cause}")
        return f"{finding.format(self.name, self.op)}. {self.remedy}."


def first_loss(
    interpreter: Interpreter, inputs: Sequence[np.ndarray], storage: Storage, are_right: AreRight
) -> tuple[Value, str] | None:
    """The first tensor whose dtype's limits matter, and whether by "overflow" or "underflow".

    Nearly every large tensor has a few elements that underflow, so this bisects for the harm.
    """
    values = (value for value in interpreter.program.values() if value.dtype in dtypes.FLOATS)
    stored = {v: storage.dtype_of(v) for v in values if v.name not in storage.runtime_scaled}
    losses: dict[Value, str] = {}

    def harms(limited: Sequence[Value]) -> bool:
        own = {value: stored[value] for value in limited}
        try:
            run = within_limits(interpreter, own, True, losses.setdefault, storage.scales).run
            return not are_right(run(inputs))
        except Error:  # an infinity became an index
            return True

    if not harms(list(stored)) or not losses:
        return None
    overflowed = [value for value, loss in losses.items() if loss == "overflow"]
    suspects = overflowed if overflowed and harms(overflowed) else list(losses)
    places = range(len(suspects) - 1)
    culprit = suspects[bisect.bisect(places, False, key=lambda at: harms(suspects[: at + 1]))]
    return culprit, losses[culprit]


def by_dtype(value: Value, cause: str, storage: Storage, source: Program) -> Divergence:
    return Divergence(value.name, op_of(value), cause, _remedy(value, cause, storage, source))


def _remedy(value: Value, cause: str, storage: Storage, source: Program) -> str:
    dtype, is_decided = storage.dtype_of(value), value.name in storage.dtypes
    is_cast = value.producer is not None and value.producer.op == "cast"
    if not dtypes.is_float(dtype):
        atol = option_text("atol=")
        return f"It comes from a float near a step: pass {atol} if that is acceptable"
    if value in source.main.outputs and is_cast and not is_decided and dtype in dtypes.HALVES:
        return f"Ask for a wider dtype with {option_text('outputs=')}"
    if cause == "rounding" and storage.dtypes:
        samples, budget, kept = map(option_text, ("samples=", "max_error=", "keep_float32="))
        return f"Pass {samples} with {budget}, or {kept} for the tensors that lead to it"
    if is_decided and dtype in dtypes.HALVES:
        kept = option_text("keep_float32", [value.name])
        otherwise = "" if storage.is_strict else f", or pass {kept}"
        return f"Add these feeds to {option_text('samples=')}{otherwise}"
    if dtype == "bfloat16":
        ways = " or ".join(option_text("bf16", wider) for wider in ("float16", "float32"))
        return f"Pass {ways}, which round less"
    if dtype == "float16" and cause != "rounding":
        mixed = option_text("precision", "mixed")
        return f"The source itself has float16 here, and {mixed} repairs that"
    otherwise = f", or pass a larger {option_text('rtol=')}" if cause == "rounding" else ""
    return f"The source itself has {value.dtype} here: make it wider there{otherwise}"
