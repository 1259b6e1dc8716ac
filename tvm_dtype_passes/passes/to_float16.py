"""ToFloat16: no float32 or bfloat16 is left, and the outputs mean what they did."""

from collections.abc import Iterable, Mapping
from typing import Any

from .narrowing import narrowing_pass
from .options import Options
from .tvm_pass import Pass


def ToFloat16(
    samples: Iterable[Mapping[str, Any]] | None = None,
    *,
    input_ranges: Mapping[str, tuple[float, float]] | None = None,
    keep_io: bool = False,
    params: Mapping[str, Any] | None = None,
    weights: Mapping[str, Any] | None = None,
) -> Pass:
    """Make every float float16, and rescale what does not fit, for a device that has nothing else.

    The options are those of `compile`. Where no scale works, an `Error` says why.
    """
    options = Options(
        precision="float16",
        samples=samples,
        input_ranges=input_ranges,
        keep_io=keep_io,
        params=params,
        weights=weights,
    )
    return narrowing_pass("ToFloat16", options)
