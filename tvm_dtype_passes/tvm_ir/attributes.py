"""Reads and writes the attributes that we give a function.

The note on each converted weight is kept twice. An attribute survives the text form, and a
parameter's span survives in a function that is built anew around the body.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from ..graph import program as ours
from ..graph.input_names import named_inputs
from ..graph.program import CONVERTED_WEIGHTS, OUTPUT_NAMES, Graph, Program, flatten, nest
from .reading import plain
from .spans import name_in, span_named

_PREFIX = f"{CONVERTED_WEIGHTS} "
_PLAIN = (OUTPUT_NAMES, ours.PRECISION, ours.INPUT_RANGES, ours.NARROWED)


def read_attributes(function: Any) -> dict[str, Any]:
    found = {key: plain(function.attrs[key]) for key in _PLAIN if key in (function.attrs or ())}
    notes = _read_notes(function)
    return found | {CONVERTED_WEIGHTS: notes} if notes else found


def give_names(program: Program) -> None:
    """Name the outputs of a program that was just read as its attributes say, and its values."""
    if program.functions:
        program.output_names = ours.output_names(program.main)
        ours.name_values(program)


def with_attributes(function: Any, program: Program, name: str) -> Any:
    graph = program.functions[name]
    attributes = dict(graph.attributes)
    if name == program.entry and program.output_names != ours.output_names(graph):
        attributes[OUTPUT_NAMES] = program.output_names
    if CONVERTED_WEIGHTS in attributes:
        attributes[CONVERTED_WEIGHTS] = _as_text(attributes[CONVERTED_WEIGHTS])
    for key, attribute in attributes.items():
        function = function.with_attr(key, attribute)
    return function


def _as_text(notes: Mapping[str, str]) -> str:
    """Escape the names, since Relay cannot parse a quote inside a string."""
    return " ".join(f"{quote(name, safe='')}={note}" for name, note in notes.items())


def _read_notes(function: Any) -> dict[str, str]:
    names = map(name_in, function.params)
    texts = [name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)]
    if CONVERTED_WEIGHTS in (function.attrs or ()):
        texts.append(str(function.attrs[CONVERTED_WEIGHTS]))
    items = (item.partition("=") for text in texts for item in text.split())
    return {unquote(name): note for name, _, note in items}


def parameter_spans(graph: Graph) -> list[Any]:
    parameters = nest(graph.input_layout, graph.inputs)
    notes = graph.attributes.get(CONVERTED_WEIGHTS, {})
    names = named_inputs(notes, graph.inputs)
    own = ({names[v]: notes[names[v]] for v in flatten(tree) if v in names} for tree in parameters)
    return [span_named(_PREFIX + _as_text(found)) if found else None for found in own]
