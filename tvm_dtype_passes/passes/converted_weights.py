"""How each weight was converted, and what a module therefore takes for an array it is given."""

import base64
import functools
import json
import zlib
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..analysis.factors import Factors
from ..errors import Error
from ..feeds import as_array
from ..graph.input_names import named_inputs
from ..graph.program import CONVERTED_WEIGHTS, Node, Program, Value, reachable
from ..graph.signatures import Trait
from ..reference.constants import Constants


class Fingerprint(NamedTuple):
    dtype: str
    size: int
    crc32: int

    @classmethod
    def of(cls, array: np.ndarray) -> "Fingerprint":
        data = np.ascontiguousarray(array).reshape(-1).view("uint8").data
        return cls(array.dtype.name, array.size, zlib.crc32(data))

    def matches(self, array: np.ndarray) -> bool:
        """Compare by value, whatever the array's dtype."""
        return array.size == self.size and self.of(dtypes.convert(array, self.dtype)) == self


class Note(NamedTuple):
    """A weight before and after the passes. `exponents` are those of its `Factors`, if any."""

    original: Fingerprint
    stored: Fingerprint
    exponents: list[Any]

    @classmethod
    def of(cls, array: np.ndarray, dtype: str, factors: Factors | None) -> "Note":
        exponents = [np.log2(side).astype(int).tolist() for side in factors or ()]
        stored = _stored(array, dtype, exponents)
        return cls(Fingerprint.of(array), Fingerprint.of(stored), exponents)

    @classmethod
    def parse(cls, text: str) -> "Note":
        try:
            original, stored, exponents = json.loads(zlib.decompress(base64.b32decode(text)))
            return cls(Fingerprint(*original), Fingerprint(*stored), exponents)
        except (TypeError, ValueError, zlib.error):
            raise Error(f"the attribute {CONVERTED_WEIGHTS} is not as the passes left it") from None

    def text(self) -> str:
        return base64.b32encode(zlib.compress(json.dumps(self).encode())).decode()

    def convert(self, array: np.ndarray, name: str) -> np.ndarray:
        if not self.original.matches(array):
            raise Error(
                f"the weight {name!r} has other values than the passes were given, and their "
                "proofs rest on those; run the passes again with these"
            )
        original = dtypes.convert(array, self.original.dtype)
        return _stored(original, self.stored.dtype, self.exponents)


def _stored(array: np.ndarray, dtype: str, exponents: list[Any]) -> np.ndarray:
    if exponents:
        outer, inner = (np.ldexp(np.float32(1), powers) for powers in exponents)
        array = Factors(outer, inner).stored(array)
    return dtypes.convert(array, dtype)


class Conversions:
    """Reads the `notes` that say how an earlier pass converted each input."""

    def __init__(self, program: Program) -> None:
        self.entries, self._program = program.entry_graphs(), program
        self.notes: dict[Value, Note] = {}
        # Another pass may rename a parameter, or put one that is computed from it in its place.
        self._strays: dict[Value, list[Note]] = {}
        for graph in self.entries:
            texts = graph.attributes.get(CONVERTED_WEIGHTS, {})
            notes = {name: Note.parse(text) for name, text in texts.items()}
            names = named_inputs(notes, graph.inputs)
            self.notes |= {value: notes[name] for value, name in names.items()}
            strays = [notes[x] for x in notes.keys() - names.values() if notes[x].exponents]
            self._strays |= {value: strays for value in graph.inputs if strays}

    def as_taken(self, value: Value, data: Any) -> Any:
        """Convert `data` for an input. It is the model's weight or the converted one."""
        if note := self.notes.get(value):
            array = as_array(data, value)
            require_shape(array, value)
            if note.stored.matches(array):
                return dtypes.convert(array, note.stored.dtype)
            return note.convert(array, value.name)
        strays = self._strays.get(value, ())
        if any(note.original.matches(as_array(data, value)) for note in strays):
            raise Error(
                f"{value.name!r} is given a weight that the passes stored under powers of two, "
                "for a parameter that has since been renamed or replaced; call convert_weights "
                "on the module as the passes returned it"
            )
        is_rounded = value.dtype == "float16" != as_array(data, value).dtype
        if is_rounded and value in self._maybe_rescaled:
            raise unknown_conversion(value)
        return data

    @functools.cached_property
    def _maybe_rescaled(self) -> set[Value]:
        """Find the float16 parameters that are used as a weight under powers of two is.

        A module that goes through text and then into a new function loses its notes.
        """
        nodes, constants = list(self._program.walk()), Constants(self._program)
        copies = [(x.inputs[0], x.output) for x in nodes if x.has(Trait.VIEW) or x.op == "cast"]
        rescalings = list(filter(_applies_powers_of_two, nodes))
        widened = [(x.inputs[0], x.output) for x in rescalings if x.output.dtype == "float32"]
        given = (value for graph in self.entries if graph.origin for value in graph.inputs)
        parameters = reachable((v for v in given if v.dtype == "float16"), copies + widened)
        scaled = (value for node in rescalings for value in node.inputs)
        before_scales = reachable(scaled, ((copy, source) for source, copy in copies))
        weights = []
        for node in (node for node in nodes if node.kind == "product" or node.op == "take"):
            if node.output.dtype == "float32" or node.output in before_scales:
                first, second = node.inputs[:2]
                is_first = node.op == "take" or (node.op == "matmul" and second not in parameters)
                weight, data = (first, second) if is_first else (second, first)
                weights += [weight] * (node.op == "take" or data not in constants)
        return {parameters[weight] for weight in weights if weight in parameters}


def _applies_powers_of_two(node: Node) -> bool:
    known = (x.constant for x in node.inputs if x.constant is not None)
    if node.op not in ("multiply", "divide"):
        return False
    with np.errstate(all="ignore"):
        exponents = [np.log2(dtypes.widen(array)) for array in known]
    return any(np.allclose(x, x.round(), 0, 1e-4) for x in exponents)  # Relay's text has six digits


def unknown_conversion(weight: Value) -> Error:
    return Error(
        f"the module does not say how {weight.name!r} became float16, and it may need powers of "
        "two: give it to the passes in weights=, and convert with the module that they return. "
        "If it was always float16, pass a float16 array"
    )


def require_shape(array: np.ndarray, weight: Value) -> None:
    differs = (isinstance(m, int) and m != n for m, n in zip(weight.shape, array.shape))
    if array.ndim != weight.rank or any(differs):
        raise Error(f"the weight {weight.name!r} has the shape {weight.shape}, not {array.shape}")
