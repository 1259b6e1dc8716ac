"""The three passes that narrow floats. Each runs the planner, with options of its own."""

from collections.abc import Iterable, Mapping
from typing import Any

from .. import dtypes
from ..errors import require
from ..graph.program import Program
from .bind_params import bind_params
from .narrowing import narrow_a_module
from .options import Options
from .tvm_pass import Pass, tvm_pass
from .weights import attach_values


def LegalizeBF16(
    samples: Iterable[Mapping[str, Any]] | None = None,
    input_ranges: Mapping[str, tuple[float, float]] | None = None,
    unproven: str = "float32",
    keep_float32: Iterable[str] = (),
    keep_io: bool = False,
    params: Mapping[str, Any] | None = None,
    weights: Mapping[str, Any] | None = None,
) -> Pass:
    """Turn bfloat16 into float16 where that is safe, and else into float32.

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
    return _narrowing_pass("LegalizeBF16", options)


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
    """Narrow a model to `dtype` where that is safe, and repair one that overflows.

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
    return _narrowing_pass("ToMixedPrecision", options)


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
    return _narrowing_pass("ToFloat16", options)


def _narrowing_pass(name: str, options: Options) -> Pass:
    def step(program: Program) -> Program:
        program = attach_values(bind_params(program, options.params), options.weights)
        return narrow_a_module(program, options)

    return tvm_pass(name, step)
