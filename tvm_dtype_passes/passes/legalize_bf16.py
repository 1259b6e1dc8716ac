"""LegalizeBF16: no bfloat16 is left. A tensor is float16 where that is safe, else float32."""

from collections.abc import Iterable, Mapping
from typing import Any

from .narrowing import narrowing_pass
from .options import Options
from .tvm_pass import Pass


def LegalizeBF16(
    samples: Iterable[Mapping[str, Any]] | None = None,
    input_ranges: Mapping[str, tuple[float, float]] | None = None,
    unproven: str = "float32",
    keep_float32: Iterable[str] = (),
    keep_io: bool = False,
    params: Mapping[str, Any] | None = None,
    weights: Mapping[str, Any] | None = None,
) -> Pass:
    """Turn bfloat16 into float16 where that is right on every input, and else into float32.

    The options are those of `compile`.
    """
    options = Options(
        samples=samples,
        input_ranges=input_ranges,
        unproven=unproven,
        keep_float32=keep_float32,
        keep_io=keep_io,
        params=params,
        weights=weights,
    )
    return narrowing_pass("LegalizeBF16", options)
