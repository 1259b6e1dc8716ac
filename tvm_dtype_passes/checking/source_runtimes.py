"""Gets a model's outputs from the runtime that it was made for, on the feeds that we were given."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..backends.opaque import OpaqueRunner
from ..graph.builder import Builder
from ..graph.program import Program, Runtime
from ..graph.signatures import ROUND_TRIPS
from ..passes.pipeline import Outcome, prepare
from ..reference.interpreter import Interpreter
from .hard_failures import Arrays


class RuntimeResult(NamedTuple):
    runtime: str
    outputs: list[np.ndarray]  # empty if it could not run the model
    failure: str = ""


def run_in_source_runtimes(
    outcome: Outcome, reference: Interpreter, inputs: Arrays
) -> Iterator[RuntimeResult]:
    """Run the source in one runtime after another, as their results are asked for."""
    source = outcome.source
    feeds = _as_the_source_takes(outcome, inputs) if source.runtimes else {}
    casts = (node for node in outcome.prepared.walk() if node.op == "cast")
    narrowing = (node for node in casts if node.output.dtype in reference.unrounded)
    round_trips = {n.output for n in outcome.prepared.walk() if n.op in ROUND_TRIPS.values()}
    unrounded = [node for node in narrowing if node.inputs[0] not in round_trips]

    def ask(runtime: Runtime) -> RuntimeResult:
        try:
            outputs = [np.asarray(array) for array in runtime.run(feeds, unrounded)]
            return RuntimeResult(runtime.name, _as_we_return(outcome, reference, inputs, outputs))
        except Exception as error:  # each runtime has exceptions of its own
            return RuntimeResult(runtime.name, [], str(error).strip().partition("\n")[0][:200])

    return map(ask, source.runtimes)


def _as_the_source_takes(outcome: Outcome, inputs: Arrays) -> dict[str, np.ndarray]:
    """Compute the source's inputs, after `params`, `weights` and the casts of `inputs`."""
    main = outcome.source.main
    both = [*main.outputs, *main.inputs]
    tapped = outcome.source.with_main(outputs=both, output_layout=(None,) * len(both))
    tapped.output_names = [f"output_{position}" for position in range(len(both))]
    prepared = prepare(tapped, outcome.options)
    with Builder() as builder:
        builder.nodes = [node for node in prepared.main.nodes if node.outputs]
        graph = builder.finish(prepared.main.inputs, prepared.main.outputs[len(main.outputs) :])
    start = Program({"main": graph}, [])
    arrays = Interpreter(start, OpaqueRunner(start)).run(inputs)
    pairs = zip(main.inputs, arrays)
    return {value.name: dtypes.convert(x, dtypes.accumulator(value.dtype)) for value, x in pairs}


def _as_we_return(
    outcome: Outcome, reference: Interpreter, inputs: Arrays, outputs: list[np.ndarray]
) -> list[np.ndarray]:
    """The source's outputs, after the casts of `outputs`."""
    pairs = list(zip(outcome.prepared.main.outputs, outputs, strict=True))
    asked = outcome.reference.main.outputs
    are_floats = all(dtypes.is_float(v.dtype) for v in (*asked, *outcome.prepared.main.outputs))
    if outcome.options.outputs is None or are_floats:
        return outputs
    given = {value.name: dtypes.widen(array) for value, array in pairs}
    return dataclasses.replace(reference, observe=lambda v, _: given.get(v.name)).run(inputs)
