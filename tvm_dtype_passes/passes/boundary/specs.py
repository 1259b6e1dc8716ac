"""What users ask of the inputs and the outputs: one dtype, a list, or a dict."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from ... import dtypes
from ...errors import Error, listing, require
from ...graph.builder import constant
from ...graph.indexing import along
from ...graph.plan import Place
from ...graph.program import Program, Value
from ...lowering.saturating_casts import dequantize, quantize


@dataclass(frozen=True)
class Quantized:
    """A dtype to ask for, with the relation `real = (integer - zero_point) * scale`.

    One of `dtype` and the model's own dtype is the integer, and the other the real number.
    With `axis`, `scale` and `zero_point` may have an element for each position along it.
    """

    dtype: Any
    scale: Any
    zero_point: Any = 0
    axis: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtypes.parse(self.dtype))
        try:
            scale, zero_point = self._arrays()
        except (TypeError, ValueError) as error:
            raise Error(f"{self}: scale and zero_point must be numbers that pair up") from error
        if not (np.isfinite(scale) & (scale > 0)).all():
            raise Error(f"{self}: a scale must be positive and finite")
        if (zero_point % 1 != 0).any():
            raise Error(f"{self}: a zero point must be an integer")
        if scale.size != 1 and (scale.ndim != 1 or not isinstance(self.axis, Integral)):
            raise Error(f"{self}: several scales or zero points need an axis, and a flat list")

    def _arrays(self) -> Sequence[np.ndarray]:
        return np.broadcast_arrays(*(np.array(x, "float64") for x in (self.scale, self.zero_point)))


def convert_quantized(x: Value, dtype: str, relation: Quantized, name: str) -> Value:
    """Quantize or dequantize `x`, which is the input or output `name`, whichever gives `dtype`."""
    integers = [side for side in (x.dtype, dtype) if side in dtypes.INTEGERS]
    if len(integers) != 1 or "bool" in (x.dtype, dtype):
        raise Error(f"{name!r}: Quantized needs a float and an integer, not {x.dtype} and {dtype}")
    scale, zero_point = relation._arrays()
    if dtypes.overflows(zero_point, integers[0]).any():
        raise Error(f"{name!r}: the zero point {relation.zero_point} is no {integers[0]}")
    axes = []
    if scale.size != 1:
        axis = int(relation.axis or 0)
        if not -x.rank <= axis < x.rank or x.shape[axis] != scale.size:
            raise Error(f"{name!r} of shape {x.shape} has no {scale.size} positions on axis {axis}")
        axes = [axis % x.rank]
    scales, zeros = (along(constant(array.ravel()), axes, x.rank) for array in (scale, zero_point))
    return (quantize if dtype in integers else dequantize)(x, scales, zeros, dtype)


Entry: TypeAlias = str | Quantized
SpecLike: TypeAlias = Entry | np.dtype | type | Sequence[Any] | Mapping[Any, Any] | None


def dtype_of(entry: Entry) -> str:
    return entry.dtype if isinstance(entry, Quantized) else entry


class Spec:
    """A spec whose dtypes are known to exist. `side` is "input" or "output"."""

    def __init__(self, spec: SpecLike, side: str) -> None:
        self.side = side
        self.for_all: Entry | None = None
        self._entries: dict[Any, Entry | None] = {}
        self._is_list = isinstance(spec, list | tuple)
        if self._is_list:
            spec = dict(enumerate(_flat(spec)))
        if isinstance(spec, Mapping):
            self._entries = {key: x if x is None else self._entry(x) for key, x in spec.items()}
        elif spec is not None:
            self.for_all = self._entry(spec)

    def _entry(self, entry: Any) -> Entry:
        if hasattr(entry, "__dlpack__"):
            problem = f"a dtype is expected for an {self.side}, not an array"
            raise Error(f"{problem}; data goes in samples")
        if isinstance(entry, str):
            key, _, value = entry.partition("=")
            entry = value if key.strip().lower() == f"{self.side}type" else entry
        return entry if isinstance(entry, Quantized) else dtypes.parse(entry)

    def resolve(self, names_by_function: Mapping[str, Sequence[str]]) -> dict[Place, Entry]:
        """Find what is asked of each position. A key serves each function that has it.

        A name or a position wins over an `fnmatch` pattern.
        """
        side, option = self.side, f"{self.side}s"
        items = names_by_function.items()
        places = {(key, at): name for key, names in items for at, name in enumerate(names)}
        if self.for_all:
            return dict.fromkeys(places, self.for_all)
        known = f"the {side}s are {listing(dict.fromkeys(places.values()))}"
        if self._is_list:
            counts, length = {key: len(names) for key, names in items}, len(self._entries)
            if length not in counts.values():
                had = " or ".join(map(str, sorted(set(counts.values()))))
                raise Error(f"a list of {length} dtypes for {had} {side}s; {known}", option)
            places = {at: name for at, name in places.items() if counts[at[0]] == length}
        exact: dict[Place, list[Entry | None]] = {}
        matched: dict[Place, list[Entry | None]] = {}
        for key, entry in self._entries.items():
            # A command line gives a position as text.
            number = int(key) if isinstance(key, str) and key.isdecimal() else key
            named = [place for place, name in places.items() if name == key]
            if not named and isinstance(number, Integral):
                named = [place for place in places if place[1] == number]
            matches = named
            if not named and isinstance(number, str):
                matches = [at for at, name in places.items() if fnmatch.fnmatchcase(name, key)]
            require(matches, f"there is no {side} {key!r}; {known}", option)
            for place in matches:
                (exact if named else matched).setdefault(place, []).append(entry)
        found = matched | exact
        for place, (entry, *others) in found.items():
            if any(other != entry for other in others):
                raise Error(f"two dtypes are asked for the {side} {places[place]!r}", option)
        return {place: entry for place, (entry, *_) in found.items() if entry}


def require_boundary(program: Program, values: Iterable[Value]) -> None:
    """Refuse inputs and outputs whose dtype cannot be changed."""
    for value in values:
        if value.dtype not in dtypes.ALL:
            raise Error(f"{value} is no tensor of a dtype that can be converted")
        if value.load:
            raise Error(f"{value} is a weight whose values are known; the passes choose its dtype")
        for name in {node.attrs["function"] for node in program.walk() if node.op == "call"}:
            if value in (*program.functions[name].inputs, *program.functions[name].outputs):
                raise Error(f"{name!r} is called inside the module, so {value} must stay")


def _flat(entries: Any) -> list[Any]:
    nested = isinstance(entries, list | tuple)
    return [leaf for part in entries for leaf in _flat(part)] if nested else [entries]
