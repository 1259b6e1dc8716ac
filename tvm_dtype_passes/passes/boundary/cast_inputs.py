"""CastInputs: the function takes the dtypes asked for.

- One float dtype for all inputs leaves the others, such as token ids, alone. So it does weights.
- A float is quantized for an input that the graph dequantizes.
- Otherwise a float becomes an integer by rounding to the nearest and saturating.
"""

import functools

from ... import dtypes
from ...graph.builder import constant
from ...graph.plan import Plan
from ...graph.program import OBJECT, Program, Value
from ...lowering.saturating_casts import convert, quantize
from ..tvm_pass import Pass, tvm_pass
from ..weights import attach_values
from .input_scales import input_scale
from .specs import Entry, Quantized, Spec, SpecLike, convert_quantized, dtype_of, require_boundary


def CastInputs(spec: SpecLike) -> Pass:
    """Convert inputs inside the graph.

    spec: one dtype for all, a list by position, or a dict by name, position or `fnmatch` pattern.
    """
    checked = Spec(spec, "input")
    return tvm_pass("CastInputs", lambda program: cast_inputs(attach_values(program), checked))


def asked_of_inputs(program: Program, spec: Spec) -> dict[Value, Entry]:
    def is_meant(value: Value) -> bool:
        if spec.for_all and (value.is_weight or value.dtype == OBJECT):
            return False
        return value.is_float or spec.for_all not in dtypes.FLOATS

    inputs = {name: program.functions[name].inputs for name in program.entries}
    asked = spec.resolve({name: [v.name for v in values] for name, values in inputs.items()})
    pairs = ((inputs[name][position], entry) for (name, position), entry in asked.items())
    return {value: entry for value, entry in pairs if is_meant(value)}


def cast_inputs(program: Program, spec: Spec) -> Program:
    plan = Plan()
    for value, entry in asked_of_inputs(program, spec).items():
        if dtype_of(entry) != value.dtype:
            restore = functools.partial(restore_input, program, value, entry)
            plan.inputs[value] = dtype_of(entry), restore
    require_boundary(program, plan.inputs)
    return plan.apply(program)


def restore_input(program: Program, old: Value, entry: Entry, x: Value) -> Value:
    """Emit what the model expects, from what it is now given."""
    if isinstance(entry, Quantized):
        return convert_quantized(x, old.dtype, entry, old.name)
    may_be_quantized = old.dtype in dtypes.INTEGERS and dtypes.is_float(entry)
    if may_be_quantized and (parameters := input_scale(program, old)):
        return quantize(x, constant(parameters[0]), constant(parameters[1]), old.dtype)
    return convert(x, old.dtype)
