"""The three passes that narrow floats. Each runs the planner, with options of its own."""

from collections.abc import Iterable, Mapping
from typing import Any

from .. import dtypes
from ..errors import Error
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
    return _narrowing_pass("LegalizeBF16", Options(**locals()))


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
    options = dict(locals())
    is_float16 = dtypes.is_one_of(options.pop("dtype"), "float16")
    if not (is_float16 or dtypes.is_one_of(dtype, "bfloat16")):
        raise Error(f'dtype is "float16" or "bfloat16", not {dtype!r}')
    precision = "mixed" if is_float16 else "bfloat16"
    return _narrowing_pass("ToMixedPrecision", Options(precision=precision, **options))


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
    return _narrowing_pass("ToFloat16", Options(precision="float16", **locals()))


def _narrowing_pass(name: str, options: Options) -> Pass:
    def step(program: Program) -> Program:
        program = attach_values(bind_params(program, options.params), options.weights)
        return narrow_a_module(program, options)

    return tvm_pass(name, step)
