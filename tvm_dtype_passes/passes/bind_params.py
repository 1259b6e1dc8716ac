"""Binds the weights that are kept beside a module as constants."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import Error, bad_option, listing
from ..feeds import arrange
from ..graph.builder import constant
from ..graph.input_names import named_inputs
from ..graph.plan import Plan
from ..graph.program import Graph, Program, Value, flatten
from ..tvm_ir.version import as_mapping
from ..tvm_ir.writing import parameters
from .converted_weights import Conversions
from .weights import name_of


def bind_params(program: Program, params: Any) -> Program:
    """Bind `{name: array}` as in Relay, or `{"main": [array, ...]}` as from Relax's
    `detach_params`. As in TVM, a weight that the function does not take is ignored."""
    if params is None:
        return program
    if not isinstance(params := as_mapping(params), Mapping):
        raise bad_option("params", f"is a dict of arrays by name, not a {type(params).__name__}")
    arrays: dict[Value, Any] = {}
    for entry, graph in zip(program.entries, program.entry_graphs()):
        arrays |= _by_input(params, entry, graph)
    conversions, bound = Conversions(program), {}
    made: dict[Any, Value] = {}  # entries that share a weight share its constant
    for value, data in arrays.items():
        (array,) = arrange([value], {value.name: conversions.as_taken(value, data)})
        note = conversions.notes.get(value)
        if (key := (value.name, id(data), value.dtype, note and note.stored)) not in made:
            made[key] = constant(array.copy(), name=value.name)
        bound[value] = made[key]
    return Plan(bound=bound).apply(program)


def _by_input(params: Mapping[Any, Any], entry: str, graph: Graph) -> dict[Value, Any]:
    keys, inputs = {name_of(key): key for key in params}, graph.inputs
    if entry in keys and all(value.name != entry for value in inputs):
        last = _listed(params[keys[entry]], entry)
        if len(last) > len(inputs):
            raise Error(f"{len(last)} params for a function of {len(inputs)} inputs")
        found = dict(zip(reversed(inputs), reversed(last)))
    else:
        found = {value: params[keys[name]] for value, name in named_inputs(keys, inputs).items()}
    for name, tree in parameters(graph):
        parts = flatten(tree)
        if isinstance(tree, tuple) and name in keys:
            if len(whole := _listed(params[keys[name]], name)) != len(parts):
                raise Error(f"{len(whole)} params for the {len(parts)} parts of {name!r}")
            found |= zip(parts, whole)
        # A part that is known only by its position would take the name of one before it.
        left = [part.name for part in parts if part not in found]
        if 0 < len(left) < len(parts) and not parts[0].packed_in:
            raise Error(f"params binds the tuple {name!r} only as a whole; add {listing(left)}")
    return found


def _listed(arrays: Any, key: str) -> Sequence[Any]:
    if not isinstance(arrays, Sequence):
        raise Error(f"params[{key!r}] is a list of arrays, not {type(arrays).__name__}")
    return arrays
