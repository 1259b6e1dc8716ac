"""What `Model.check` returns, and how it is shown."""

from dataclasses import dataclass
from typing import Any

from ..errors import listing
from ..reporting.display import Block, Displayed, Table
from .comparison import Comparison
from .divergence import Divergence


@dataclass(frozen=True, repr=False)
class Check(Displayed):
    """True if every output is right.

    outputs: by name, the largest `error`, its `tolerance`, the `rms_error`, and whether it is `ok`.
    first_divergence: on failure, the first tensor that goes wrong, why, and what fixes it.
    references: what the outputs were held against.
    unavailable: the runtimes that could not run the source, each with the reason.
    unchecked: the ops that have no NumPy kernel, and ran through TVM in the reference too.
    """

    outputs: dict[str, Comparison]
    first_divergence: Divergence | None
    references: tuple[str, ...]
    unavailable: dict[str, str]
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
            (name, f"{error:.2g}", f"{tolerance:.2g}", f"{rms_error:.2g}", "ok" if ok else "WRONG")
            for name, (error, tolerance, ok, rms_error) in self.outputs.items()
        ]
        against = " and ".join(self.references)
        blocks: list[Block] = [
            f"The check against {against} {'passed' if self.ok else 'FAILED'}.",
            Table(("output", "error", "tolerance", "rms error", "result"), rows),
        ]
        if self.first_divergence:
            blocks.append(str(self.first_divergence))
        blocks += [f"{name} did not run: {why}" for name, why in self.unavailable.items()]
        if self.unchecked:
            ops = listing(self.unchecked)
            blocks.append(f"Run through TVM, not NumPy, and so not checked: {ops}.")
        return blocks
