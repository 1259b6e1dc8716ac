"""Converts an ONNX model's inputs and outputs inside its graph, as the boundary passes do."""

import functools
from collections.abc import Callable

from ..errors import require
from ..graph.casts import before_our_casts
from ..graph.plan import Place, Plan
from ..graph.program import Program, Value
from ..passes.boundary.cast_inputs import asked_of_inputs, restore_input
from ..passes.boundary.cast_outputs import asked_of_outputs, convert_output
from ..passes.boundary.specs import Entry, dtype_of, require_boundary
from ..passes.options import Options
from .onnx_subject import FileSubject


def with_boundary(subject: FileSubject, options: Options) -> Program:
    """Cast the inputs and outputs. The import, which has our ops, shows a quantized one's scale."""
    program, meaning, plan = subject.program, subject.meaning, Plan()
    inputs = {value.name: value for value in meaning.main.inputs}
    for value, entry in asked_of_inputs(program, options.input_spec).items():
        if dtype_of(entry) != value.dtype:
            _require_one_side(program, value)
            restore = functools.partial(restore_input, meaning, inputs[value.name], entry)
            plan.inputs[value] = dtype_of(entry), restore
    for (_, at), entry in asked_of_outputs(program, options.output_spec).items():
        if dtype_of(entry) != (value := program.main.outputs[at]).dtype:
            _require_one_side(program, value)
            place = "main", meaning.output_names.index(program.output_names[at])
            plan.outputs["main", at] = functools.partial(_output, subject, place, entry, value)
    return plan.apply(program)


def _require_one_side(program: Program, value: Value) -> None:
    require_boundary(program, [value])
    is_both = value in program.main.inputs and value in program.main.outputs
    require(not is_both, f"{value.name!r} is an input and an output, so its dtype cannot change")


def _output(
    subject: FileSubject, place: Place, entry: Entry, output: Value, get: Callable[..., Value]
) -> Value:
    meaning = subject.meaning
    pairs = ((own, value) for value in subject.program.values() for own in subject.values_of(value))
    tensors = {own: value for own, value in pairs if own.constant is None}
    tensors[before_our_casts(meaning.main.outputs[place[1]])] = output

    def in_the_file(own: Value, dtype: str | None = None) -> Value:
        is_there = own in tensors or own.constant is not None
        require(is_there, f"it needs {own.name!r}, which is no tensor of the file")
        return get(tensors.get(own, own), dtype)

    return convert_output(meaning, place, entry, in_the_file)
