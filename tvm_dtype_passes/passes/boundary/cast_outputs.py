"""CastOutputs: the function returns the dtypes asked for.

- A quantized output that is asked for as a float is dequantized.
- A float becomes an integer by rounding to the nearest and saturating, and NaN gives 0.
- Where a narrowing cast of ours came last, the output is made from the wide value.
"""

import functools

from ... import dtypes
from ...graph.casts import before_our_casts
from ...graph.plan import Place, Plan
from ...graph.program import OBJECT, Program, Value
from ...lowering.saturating_casts import convert, dequantize
from ..tvm_pass import Pass, tvm_pass
from .output_scales import Get, output_scale
from .specs import Entry, Quantized, Spec, SpecLike, convert_quantized, dtype_of, require_boundary


def CastOutputs(spec: SpecLike) -> Pass:
    """Convert outputs inside the graph.

    spec: one dtype for all, a list by position, or a dict by name, position or `fnmatch` pattern.
    """
    return tvm_pass("CastOutputs", functools.partial(cast_outputs, spec=Spec(spec, "output")))


def asked_of_outputs(program: Program, spec: Spec) -> dict[Place, Entry]:
    asked = spec.resolve({name: program.names_of_outputs(name) for name in program.entries})
    # One dtype for all is not meant for an object, such as a cache.
    objects = [place for place in asked if spec.for_all and _at(program, place).dtype == OBJECT]
    return {place: entry for place, entry in asked.items() if place not in objects}


def only_floats(program: Program, spec: Spec) -> bool:
    """Whether the spec leaves each output in its own unit, as no quantization does."""
    asked = asked_of_outputs(program, spec).items()
    return all(_at(program, at).is_float and dtypes.is_float(dtype_of(to)) for at, to in asked)


def cast_outputs(program: Program, spec: Spec) -> Program:
    outputs = {
        place: functools.partial(convert_output, program, place, entry)
        for place, entry in asked_of_outputs(program, spec).items()
        if dtype_of(entry) != _at(program, place).dtype
    }
    require_boundary(program, [_at(program, place) for place in outputs])
    return Plan(outputs=dict(outputs)).apply(program)


def _at(program: Program, place: Place) -> Value:
    return program.functions[place[0]].outputs[place[1]]


def convert_output(program: Program, place: Place, entry: Entry, get: Get) -> Value:
    output = _at(program, place)
    x = get(before_our_casts(output))
    if isinstance(entry, Quantized):
        name = program.names_of_outputs(place[0])[place[1]]
        return convert_quantized(x, entry.dtype, entry, name)
    may_be_quantized = output.dtype in dtypes.INTEGERS and dtypes.is_float(entry)
    if may_be_quantized and (parameters := output_scale(program, output, get)):
        return dequantize(x, parameters.scale, parameters.zero_point, entry)
    return convert(x, entry)
