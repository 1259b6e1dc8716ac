"""Holds a compiled model against NumPy's result for its source."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .comparison import Comparison, compare, rounding, tolerances
from .display import Block, Displayed, Table
from .divergence import Divergence, first_divergence
from .errors import Error, listing
from .graph.graph import Program, Value
from .interpreter import Interpreter
from .opaque import is_opaque


@dataclass(frozen=True, repr=False)
class Check(Displayed):
    """True if every output is right.

    outputs: by name, the `error`, the `tolerance`, and whether it is `ok`.
    first_divergence: on failure, the first tensor that goes wrong, why, and what mends it.
    unchecked: the ops that have no NumPy kernel, and ran through TVM in the reference too.
    """

    outputs: dict[str, Comparison]
    first_divergence: Divergence | None
    unchecked: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs.values())

    def __bool__(self) -> bool:
        return self.ok

    def _data(self) -> dict[str, Any]:
        return {"ok": self.ok, **vars(self)}

    def _blocks(self) -> list[Block]:
        rows = [
            (name, f"{output.error:.2g}", f"{output.tolerance:.2g}", "ok" if output.ok else "WRONG")
            for name, output in self.outputs.items()
        ]
        blocks: list[Block] = [
            "The check against NumPy passed." if self.ok else "The check against NumPy FAILED.",
            Table(("output", "error", "tolerance", "result"), rows),
        ]
        if self.first_divergence:
            blocks.append(str(self.first_divergence))
        if self.unchecked:
            blocks.append(
                f"Run through TVM, not NumPy, and so not checked: {listing(self.unchecked)}."
            )
        return blocks


def check(
    reference: Interpreter,
    inputs: Sequence[np.ndarray],
    compiled: Program,
    outputs: Sequence[np.ndarray],
    run: Callable[[Program], list[np.ndarray]],
    rtol: float | None,
    atol: float | None,
) -> Check:
    """`compiled` gave `outputs`, and `run` builds a variant of it and runs that likewise."""
    for name, tolerance in ("rtol", rtol), ("atol", atol):
        is_number = isinstance(tolerance, int | float | np.number)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise Error(f"{name} must be a finite number and not negative, not {tolerance!r}")
    allowed = tolerances(compiled)

    def judge(value: Value, got: np.ndarray, want: np.ndarray) -> Comparison:
        usual = max(allowed[value], rounding(got.dtype.name))
        return compare(got, want, usual if rtol is None else rtol, atol)

    results = map(judge, compiled.main.outputs, outputs, reference.run(inputs))
    found = dict(zip(reference.program.output_names, results))
    wrong = [position for position, output in enumerate(found.values()) if not output.ok]
    divergence = None
    if wrong:
        divergence = first_divergence(reference, inputs, compiled, run, judge, wrong)
    opaque = (node for node in reference.program.walk() if is_opaque(node))
    unchecked = {node.attrs.get("kernel", node.op): None for node in opaque}
    return Check(found, divergence, tuple(unchecked))
