"""The calls that take a whole model: compile it, explain it, or evaluate it in NumPy."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from .backends import cpu
from .backends.opaque import OpaqueRunner
from .feeds import arrange
from .frontends import sources
from .graph.spilling import spill
from .interrupts import interrupts_kept
from .model import Model
from .passes.converted_weights import Conversions
from .passes.options import CompileOptions, Options, takes_options
from .passes.pipeline import Outcome, chosen_entry, run_passes
from .passes.weights import less_weights
from .reference.interpreter import Interpreter
from .reporting.report import Report, report_of


@takes_options
@interrupts_kept()
def compile(source: sources.Source, **options: Unpack[CompileOptions]) -> Model:
    """Apply the dtype passes to a model, and build it for a CPU.

    source: an ONNX path or ModelProto, an IRModule, or a `torch.export` program.
    """
    return Model(*_planned(source, Options(**options)))


@takes_options
@interrupts_kept()
def explain(source: sources.Source, **options: Unpack[CompileOptions]) -> Report:
    """Report what `compile` would decide with these options, without building anything."""
    return report_of(_planned(source, Options(**options))[0])


def _planned(source: sources.Source, options: Options) -> tuple[Outcome, Any]:
    target = cpu.parse_target(options.target)
    spill(program := sources.read(source, options.shapes, options.entry))
    return run_passes(program, options), target


@interrupts_kept()
def evaluate(
    module: sources.Source,
    feeds: Mapping[str, Any],
    *,
    rounded: bool = False,
    entry: str | None = None,
) -> dict[str, np.ndarray]:
    """The outputs by name, from the NumPy interpreter. `module` is any source that `compile` takes.

    Floats are computed in float64 and returned so, and only the model's own casts round them.
    rounded: round every result to its declared dtype instead.
    entry: as for `compile`.
    """
    program = sources.read(module)
    program = program.only(chosen_entry(program, entry))
    interpreter = Interpreter(program, OpaqueRunner(program), rounded=rounded)
    results = interpreter.run(arrange(program.main.fed, less_weights(feeds, Conversions(program))))
    return {name: np.array(result) for name, result in zip(program.output_names, results)}
