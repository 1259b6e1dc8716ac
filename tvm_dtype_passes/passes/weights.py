"""Weights that stay parameters: their values for the proofs, and their conversion afterwards."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm

from .. import dtypes, tvm_ir
from ..analysis.factors import Factors
from ..errors import Error, listing, require
from ..feeds import as_array
from ..graph.input_names import named_inputs
from ..graph.plan import Plan
from ..graph.program import CONVERTED_WEIGHTS, Program, Value
from ..tvm_ir.version import as_mapping
from .converted_weights import Conversions, Fingerprint, Note, require_shape, unknown_conversion


def convert_weights(module: tvm.IRModule, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Give the weights as `module` now takes them, in the order of its parameters.

    Each is converted by value, and rescaled if the passes rescaled it.
    """
    require(isinstance(module, tvm.IRModule), f"expected an IRModule, not {type(module).__name__}")
    program, weights = tvm_ir.read(module), as_mapping(weights)
    conversions, converted = Conversions(program), {}
    notes = conversions.notes
    first: dict[str, Value] = {}
    for value, key in _keys_of(program, weights).items():
        other = first.setdefault(name := name_of(key), value)
        if other is value:
            converted[name] = _converted(weights[key], value, conversions)
        elif other.dtype != value.dtype or notes.get(other) != notes.get(value):
            raise Error(
                f"the entries take the weight {name!r} in different forms; run the passes on all "
                "of them together, or convert for each module before you join them"
            )
    return converted


def _keys_of(program: Program, weights: Any) -> dict[Value, Any]:
    """Find the key of each input that `weights` names."""
    if not isinstance(weights, Mapping):
        raise Error(f"weights is a mapping of arrays by name, not a {type(weights).__name__}")
    keys = {name_of(key): key for key in weights}
    entries = [(named_inputs(keys, g.inputs), g.inputs) for g in program.entry_graphs()]
    # The entry that takes most of them gives the order. Of equals, one that only transforms them.
    entries.sort(key=lambda entry: (-len(entry[0]), len(entry[1])))
    found = {value: name for named, _ in entries for value, name in named.items()}
    if unknown := keys.keys() - found.values():
        known = listing(dict.fromkeys(value.name for value in program.inputs()))
        raise Error(f"weights: there is no parameter {listing(sorted(unknown))}; there are {known}")
    return {value: keys[name] for value, name in found.items()}


def name_of(key: Any) -> str:
    return str(getattr(key, "name_hint", key))


def attach_values(program: Program, weights: Mapping[str, Any] | None = None) -> Program:
    """Let the inputs that are weights load their values. Only the last one loaded is held."""
    called = {node.attrs["function"] for node in program.walk() if node.op == "call"}
    if weights and (recursive := called.intersection(program.entries)):
        raise Error(f"weights: {listing(recursive)} calls itself, so its parameters may change")
    conversions = Conversions(program)
    for value in conversions.notes:
        value.is_weight = True
    if weights is None:
        return program
    given = as_mapping(weights)
    fetch = functools.lru_cache(1)(lambda key: given[key])

    def load(value: Value, key: Any) -> np.ndarray:
        if value in conversions.notes:
            return _converted(fetch(key), value, conversions)
        return _checked(conversions.as_taken(value, fetch(key)), value, value.dtype)

    for value, key in _keys_of(program, given).items():
        value.is_weight, value.load = True, functools.partial(load, value, key)
    return program


def add_conversions(plan: Plan, program: Program, rescaled: Mapping[str, Factors]) -> None:
    """Make each weight whose dtype the plan changes load its new values, and note how."""
    notes: dict[str, tuple[str, Note]] = {}  # with the first entry that has the weight
    earlier = Conversions(program).notes
    for entry, graph in zip(program.entries, program.entry_graphs()):
        texts = {}
        changed = (v for v in graph.inputs if plan.dtype_of(v) != v.dtype or v.name in rescaled)
        for value in (value for value in changed if value.load):
            if value in earlier:
                raise Error(
                    f"the weight {value.name!r} was converted once already, and has since become "
                    f"{value.dtype}; run the passes on the original module"
                )
            if value.name not in notes:
                factors = rescaled.get(value.name)
                notes[value.name] = entry, Note.of(value.array(), plan.dtype_of(value), factors)
            first, note = notes[value.name]
            if first != entry and not note.original.matches(value.array()):
                raise Error(
                    f"{first!r} and {entry!r} have different values for {value.name!r}, and "
                    "parameters of one name are one weight: rename one, or bind them with params="
                )
            plan.loaded[value] = functools.partial(_reloaded, value, note)
            texts[value.name] = note.text()
        if texts:
            before = graph.attributes.get(CONVERTED_WEIGHTS, {})
            plan.attributes[entry] = {CONVERTED_WEIGHTS: before | texts}


def _reloaded(old: Value, note: Note) -> np.ndarray:
    array = old.array()
    parameter = Value(note.stored.dtype, old.shape, old.name)
    return _held(array, note.convert(array, old.name), parameter)


def _converted(data: Any, parameter: Value, conversions: Conversions) -> np.ndarray:
    if note := conversions.notes.get(parameter):
        array = _checked(data, parameter, note.original.dtype)
        return _held(array, note.convert(array, parameter.name), parameter)
    array = _checked(conversions.as_taken(parameter, data), parameter, None)
    if parameter.dtype == "float16" != array.dtype:
        raise unknown_conversion(parameter)
    return _held(array, array, parameter)


def _held(original: np.ndarray, stored: np.ndarray, parameter: Value) -> np.ndarray:
    """Convert `stored` to the parameter's dtype, unless an element has overflowed on the way."""
    converted = dtypes.convert(stored, parameter.dtype)
    if parameter.is_float and not dtypes.all_finite(converted):
        problem = f"the weight {parameter} cannot hold these values; pass them in weights="
        require(not (np.isfinite(original) & ~np.isfinite(converted)).any(), problem)
    return converted


def _checked(data: Any, parameter: Value, dtype: str | None) -> np.ndarray:
    """Check an array's shape and its `dtype`. Without one, any float will do for a float."""
    array, wanted = as_array(data, parameter), dtype or parameter.dtype
    are_floats = dtypes.is_float(array.dtype) and parameter.is_float
    if array.dtype != wanted and (dtype or not are_floats):
        raise Error(f"the weight {parameter.name!r} is {wanted}, not {array.dtype}")
    require_shape(array, parameter)
    return array


def less_weights(feeds: Any, conversions: Conversions) -> Any:
    """Convert feeds for the entries, and drop repeated weights, whose values must match."""
    if not isinstance(feeds := as_mapping(feeds), Mapping):
        return feeds
    keys, rest = {str(key): key for key in feeds}, dict(feeds)
    for graph in conversions.entries:
        for value, name in named_inputs(keys, graph.inputs).items():
            data = conversions.as_taken(value, feeds[keys[name]])
            if value.load:
                if not Fingerprint.of(value.array()).matches(as_array(data, value)):
                    raise Error(f"{name!r} has other values than it was given in weights=")
                rest.pop(keys[name], None)
            elif value in conversions.notes:
                rest.pop(keys[name], None)
                rest[value.name] = data
    return rest
