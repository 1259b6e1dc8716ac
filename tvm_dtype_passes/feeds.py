"""Checks what a user feeds a model, and converts it by value to arrays for the inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from . import dtypes
from .analysis.intervals import Interval
from .analysis.magnitudes import measure
from .errors import Error, listing, option_text
from .graph import dims
from .graph.program import Value
from .tvm_ir.version import from_dlpack


def arrange(
    inputs: Sequence[Value],
    feeds: Any,
    *,
    rounded: bool = True,
    legalized: Collection[str] = (),
    ranges: Mapping[str, Interval] | None = None,
) -> list[np.ndarray]:
    """An array for each input, of its shape and its dtype.

    rounded: if false, a float keeps the precision that it came with.
    legalized: the names of the inputs that were bfloat16.
    ranges: by name, those that the feeds must keep to.
    """
    names = [value.name for value in inputs]
    if not isinstance(feeds, Mapping):
        kind = type(feeds).__name__
        raise Error(f"feeds are a dict with the keys {listing(names)}, not a {kind}")
    if unknown := [name for name in feeds if name not in names]:
        raise Error(f"there is no input {listing(unknown)}; the inputs are {listing(names)}")
    if missing := [name for name in names if name not in feeds]:
        raise Error(f"the input {listing(missing)} is missing; the inputs are {listing(names)}")
    arrays = [as_array(feeds[value.name], value) for value in inputs]
    for value, array in zip(inputs, arrays):
        if (value.dtype == "bfloat16" or value.name in legalized) and _may_be_bits(array):
            raise Error(
                f"{value.name!r} is bfloat16 in the model, and {array.dtype} may be its bits or "
                "its numbers: pass `array.view(ml_dtypes.bfloat16)` or `array.astype('float32')`"
            )
        if ranges and value.name in ranges:
            _require_within(value.name, array, ranges[value.name])
    arrays = [
        _fit(array, v, rounded, v.name in legalized and v.dtype == "float16")
        for array, v in zip(arrays, inputs)
    ]
    # A runtime lets the unused cache of a first step be empty, whatever its size is named.
    alone = [at for at, array in enumerate(arrays) if not rounded and not array.size]
    for group in *([at] for at in alone), [at for at in range(len(arrays)) if at not in alone]:
        _check_shapes([inputs[at] for at in group], [arrays[at] for at in group])
    return arrays


class Shortcut:
    """Spares a small model `arrange`, where that would take the feeds just as they are."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._inputs, self._names = inputs, [value.name for value in inputs]
        self._dtypes = [np.dtype(value.dtype) for value in inputs]
        self._last_shapes: list[Any] | None = None

    def arrays(self, feeds: Any) -> list[np.ndarray] | None:
        if type(feeds) is not dict or len(feeds) != len(self._names):
            return None
        arrays, shapes = [], []
        for name, dtype in zip(self._names, self._dtypes):
            array = feeds.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype:
                return None
            arrays.append(array)
            shapes.append(array.shape)
        if shapes != self._last_shapes:
            _check_shapes(self._inputs, arrays)
            self._last_shapes = shapes
        return arrays


def _fit(array: np.ndarray, value: Value, rounded: bool, was_bfloat16: bool) -> np.ndarray:
    """The array in the dtype of `value`, unless an element would not survive that."""
    if array.dtype == value.dtype:
        return array
    converted, to_float = dtypes.convert(array, value.dtype), dtypes.is_float(value.dtype)
    if not (to_float and dtypes.all_finite(converted)):
        unfit = dtypes.overflows(array, value.dtype)
        if not to_float and dtypes.is_float(array.dtype):
            unfit |= np.trunc(array) != array
        if unfit.any():
            hint = "; it was bfloat16, and stays wide if samples show such values" * was_bfloat16
            first = array[unfit][0]
            raise Error(f"{value.name!r} is {value.dtype}, which cannot hold {first}{hint}")
    return array if to_float and dtypes.is_float(array.dtype) and not rounded else converted


def _require_within(name: str, array: np.ndarray, stated: Interval) -> None:
    """Refuse a feed that lies outside the range which the proofs start from."""
    found = measure(array).extent
    if found.within(stated) != found:
        raise Error(
            f"{name!r} reaches from {found.low:g} to {found.high:g}, outside its "
            f"{option_text('input_ranges')} entry of {stated.low:.3g} to {stated.high:.3g}",
            "input_ranges",
        )


def _may_be_bits(array: np.ndarray) -> bool:
    """Whether 16-bit integers may be the bits of bfloat16, which NumPy itself lacks."""
    if array.dtype == "int16":  # so is audio, whose quiet samples would be the bits of 1e-40 or NaN
        sizes = np.abs(array[array & 0x7FFF != 0].view("bfloat16"))
        return bool(sizes.size and (sizes > 1e-30).all())
    return array.dtype == "uint16"


def as_array(data: Any, value: Value) -> np.ndarray:
    try:
        if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
            return from_dlpack(data)
        array = np.asarray(data)
        if isinstance(data, list | tuple) and value.dtype == "uint64" and array.dtype.kind == "f":
            exact = np.array(data, object)  # NumPy reads [1, 2**63] as floats
            array = exact.astype("uint64") if all(type(x) is int for x in exact.flat) else array
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{value.name!r} is not an array: {error}") from error
    if array.dtype == "V2":  # how NumPy saves bfloat16
        return array.view("bfloat16")
    if not (array.dtype.kind in "biu" or dtypes.is_float(array.dtype)):
        raise Error(f"{value.name!r} is {value.dtype}, and cannot take data of {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.name)


def _check_shapes(inputs: Sequence[Value], arrays: Sequence[np.ndarray]) -> None:
    sizes: dict[dims.Symbol, int] = {}
    for value, array in zip(inputs, arrays):
        for dim, size in zip(value.shape, array.shape):
            if dims.is_symbol(dim):
                sizes.setdefault(dim, size)
    for value, array in zip(inputs, arrays):
        if array.shape == tuple(sizes.get(dim, dim) for dim in value.shape):
            continue  # without the cost of SymPy
        expected = dims.substitute(value.shape, sizes)
        differs = (isinstance(dim, int) and dim != size for dim, size in zip(expected, array.shape))
        if array.ndim != value.rank or any(differs):
            here = "" if expected == value.shape else f", which is {expected} here"
            raise Error(f"{value.name!r} takes the shape {value.shape}{here}, not {array.shape}")
