"""ToMixedPrecision: each float32, bfloat16 or float16 tensor is 16 bits wide, or else float32."""

from collections.abc import Iterable, Mapping
from typing import Any

from .. import dtypes
from ..errors import require
from .narrowing import narrowing_pass
from .options import Options
from .tvm_pass import Pass


def ToMixedPrecision(
    samples: Iterable[Mapping[str, Any]] | None = None,
    *,
    dtype: str = "float16",
    max_error: float | None = None,
    input_ranges: Mapping[str, tuple[float, float]] | None = None,
    unproven: str = "float32",
    keep_float32: Iterable[str] = (),
    keep_io: bool = False,
    params: Mapping[str, Any] | None = None,
    weights: Mapping[str, Any] | None = None,
) -> Pass:
    """Narrow a model to `dtype` where that is right on every input, and repair one that overflows.

    dtype: "float16", or "bfloat16" for hardware that has bfloat16 products.
    The other options are those of `compile`.
    """
    require(
        dtypes.is_one_of(dtype, *dtypes.HALVES), f'dtype is "float16" or "bfloat16", not {dtype!r}'
    )
    options = Options(
        precision="mixed" if dtypes.is_one_of(dtype, "float16") else "bfloat16",
        samples=samples,
        max_error=max_error,
        input_ranges=input_ranges,
        unproven=unproven,
        keep_float32=keep_float32,
        keep_io=keep_io,
        params=params,
        weights=weights,
    )
    return narrowing_pass("ToMixedPrecision", options)
