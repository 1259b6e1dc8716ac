"""The passes in their order, from the options that `compile` and `explain` take too."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Unpack

import tvm

from ..errors import Error, listing, option_text, warn
from ..formats import FLOAT16
from ..graph.program import Program
from .bind_params import bind_params
from .boundary.cast_inputs import cast_inputs
from .boundary.cast_outputs import cast_outputs
from .fix_dtypes import fix_dtypes
from .fix_shapes import fix_shapes
from .narrowing import Narrowed, narrow, narrow_a_module
from .options import Options, PipelineOptions, takes_options
from .round_trips import keep_round_trips
from .subject import Subject
from .tvm_pass import Pass, Step, tvm_passes
from .weights import attach_values
from .widen_ops import widen_for_any_build, widen_ops

_NARROWING = {None: "LegalizeBF16", "float16": "ToFloat16"}


@takes_options
def pipeline(**options: Unpack[PipelineOptions]) -> Pass:
    """Chain FixDtypes, CastInputs, a narrowing pass, CastOutputs and WidenOps, like `compile`."""
    given = Options(**options)
    narrowing = _NARROWING.get(given.precision, "ToMixedPrecision")

    def weighed(program: Program) -> Program:
        return attach_values(program, given.weights)

    passes: dict[str, Step] = {
        "FixDtypes": lambda p: fix_dtypes(bind_params(fix_shapes(p, given.shapes), given.params)),
        "CastInputs": lambda program: cast_inputs(weighed(program), given.input_spec),
        narrowing: lambda program: narrow_a_module(weighed(program), given),
        "CastOutputs": lambda program: cast_outputs(program, given.output_spec),
        "WidenOps": widen_for_any_build,
    }
    return tvm.transform.Sequential(tvm_passes(passes), name="Dtypes")


class Outcome(NamedTuple):
    """One entry of a program, at each stage of the passes."""

    source: Program
    prepared: Program  # after FixDtypes and the casts of inputs
    reference: Program  # after the casts of outputs too
    final: Program  # what is compiled
    stated: Callable[[], Program]  # builds it with every rounding that another target makes
    narrowed: Narrowed
    options: Options


def run_passes(program: Program, options: Options) -> Outcome:
    """Run the same passes for `compile`, which also needs their decisions and a reference."""
    entry, prepared = chosen_entry(program, options.entry), prepare(program, options)
    if options.params and len(prepared.inputs()) == len(program.inputs()):
        names = listing(value.name for value in program.inputs())
        problem = f"has no effect: it names none of the inputs {names}"
        warn(f"{option_text('params')} {problem}", UserWarning)
    prepared = keep_round_trips(prepared, options.narrowing) if options.narrowing else prepared
    reference = cast_outputs(prepared, options.output_spec).only(entry)
    narrowed = narrow(Subject(prepared), options, measures=True)

    def finished(build: Callable[[], Program]) -> Program:
        return widen_ops(cast_outputs(build(), options.output_spec)).only(entry)

    stated = functools.cache(functools.partial(finished, narrowed.stated))
    final = finished(narrowed.for_our_kernels) if narrowed.for_our_kernels else stated()
    prepared = prepared.only(entry)
    for name, old, new in zip(final.output_names, prepared.main.outputs, final.main.outputs):
        found = narrowed.decisions.get(old)
        peak = found.range.peak if found and found.scale == 1 else 0
        if new.dtype == "float16" and FLOAT16.largest < peak < math.inf:
            warn(f"The output {name!r} may reach {peak:.3g}, past float16's limit")
    source, narrowed = program.only(entry), narrowed.only(prepared)
    return Outcome(source, prepared, reference, final, stated, narrowed, options)


def chosen_entry(program: Program, entry: str | None) -> str:
    """Check the name of an entry. The default is "main", or the only one."""
    if entry is None and ("main" in program.entries or len(program.entries) == 1):
        return program.entry
    if entry not in program.entries:
        cause = "choose one with entry=" if entry is None else f"there is no {entry!r}"
        raise Error(f"the module's entries are {listing(program.entries)}: {cause}", "entry")
    return entry


def prepare(program: Program, options: Options) -> Program:
    """Make the program whose inputs samples, ranges and feeds describe."""
    program = attach_values(fix_dtypes(bind_params(program, options.params)), options.weights)
    return cast_inputs(program, options.input_spec)
