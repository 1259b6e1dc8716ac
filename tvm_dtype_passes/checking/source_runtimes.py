"""Gets a model's outputs from the runtime that it was made for, on the feeds that we were given."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..backends.opaque import OpaqueRunner
from ..graph.builder import Builder
from ..graph.program import Program, Runtime
from ..graph.signatures import ROUND_TRIPS
from ..passes.pipeline import Outcome, prepare
from ..reference.interpreter import Interpreter


class RuntimeResult(NamedTuple):
    runtime: str
    outputs: list[np.ndarray]  # empty if it could not run the model
    failure: str = ""


def run_in_source_runtimes(
    outcome: Outcome, reference: Interpreter, inputs: Sequence[np.ndarray]
) -> Iterator[RuntimeResult]:
    """From one runtime after another, as they are asked for."""
    source = outcome.source
    feeds = _as_the_source_takes(outcome, inputs) if source.runtimes else {}
    casts = (node for node in outcome.prepared.walk() if node.op == "cast")
    unrounded = [
        node
        for node in casts
        if node.output.dtype in reference.unrounded
        and not (node.inputs[0].producer and node.inputs[0].producer.op in ROUND_TRIPS.values())
    ]

    def ask(runtime: Runtime) -> RuntimeResult:
        try:
            outputs = [np.asarray(array) for array in runtime.run(feeds, unrounded)]
            return RuntimeResult(runtime.name, _as_we_return(outcome, reference, inputs, outputs))
        except Exception as error:  # each runtime has exceptions of its own
            return RuntimeResult(runtime.name, [], str(error).strip().partition("\n")[0][:200])

    return map(ask, source.runtimes)


def _as_the_source_takes(outcome: Outcome, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Its inputs, after `params`, `weights` and the casts of `inputs` have done their part."""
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
    return {
        value.name: dtypes.convert(x, "float32" if value.dtype in dtypes.HALVES else value.dtype)
        for value, x in zip(main.inputs, arrays)
    }


def _as_we_return(
    outcome: Outcome,
    reference: Interpreter,
    inputs: Sequence[np.ndarray],
    outputs: list[np.ndarray],
) -> list[np.ndarray]:
    """The source's outputs, after the casts of `outputs`."""
    pairs = list(zip(outcome.prepared.main.outputs, outputs, strict=True))
    asked = outcome.reference.main.outputs
    are_floats = all(dtypes.is_float(v.dtype) for v in (*asked, *outcome.prepared.main.outputs))
    if outcome.options.outputs is None or are_floats:
        return outputs
    given = {value.name: dtypes.widen(array) for value, array in pairs}
    return dataclasses.replace(reference, observe=lambda v, _: given.get(v.name)).run(inputs)
