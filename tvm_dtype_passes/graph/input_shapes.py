"""Checks the option `shapes=`, and finds what it makes of the symbolic sizes of the inputs."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from ..errors import Error, bad_option, listing
from . import dims
from .dims import Dim, Shape
from .program import Value

Shapes: TypeAlias = Mapping[str, Sequence[int | str] | int]
Sizes: TypeAlias = dict[dims.Symbol, Dim]


def wanted_shapes(
    shapes: Shapes | None, inputs: Collection[tuple[str, Shape]]
) -> tuple[dict[str, Shape], Sizes]:
    """The shapes that `shapes` gives for inputs, and the sizes that it gives for dimensions."""
    shapes = {} if shapes is None else shapes
    if not isinstance(shapes, Mapping):
        raise bad_option("shapes", f"must be a dict of shapes by input name, not {shapes!r}")
    names = {name: None for name, _ in inputs}
    symbols = dims.symbols_in([shape for _, shape in inputs])
    named = {symbol.name: symbol for symbol in sorted(filter(dims.is_named, symbols), key=str)}
    wanted, sizes = {}, {}
    for name, given in shapes.items():
        if name in named and not (name in names and isinstance(given, tuple | list)):
            sizes[named[name]] = _size(name, given)
        elif name not in names:
            dimensions = f", and their dimensions {listing(named)}" if named else ""
            problem = f"names {name!r}, but the inputs are {listing(names)}{dimensions}"
            raise bad_option("shapes", problem)
        else:
            wanted[name] = _shape(name, given)
    return wanted, sizes


def _is_size(dim: object) -> bool:
    return isinstance(dim, Integral) and int(dim) >= 0


def _size(name: str, given: Any) -> int:
    """Check one size. The command line can't tell that from a shape, and gives a list of one."""
    size = given[0] if isinstance(given, tuple | list) and len(given) == 1 else given
    if not _is_size(size):
        raise Error(f"the dimension {name!r} takes one size, not {given!r}")
    return int(size)


def _shape(name: str, given: Any) -> Shape:
    is_list = isinstance(given, tuple | list)
    if not is_list or not all(_is_size(dim) or (isinstance(dim, str) and dim) for dim in given):
        raise Error(f"the shape of {name!r} must be a list of sizes and names, not {given!r}")
    return tuple(dims.symbol(dim) if isinstance(dim, str) else int(dim) for dim in given)


def fixed_sizes(inputs: Sequence[Value], wanted: Mapping[str, Shape], named: Sizes) -> Sizes:
    """What each symbol must be for the inputs to have the shapes wanted."""
    fixed = dict(named)
    for value in (value for value in inputs if value.name in wanted):
        for dim, size in zip(value.shape, wanted[value.name]):
            if dims.is_symbol(dim):
                fixed.setdefault(dim, size)
        if (shape := dims.substitute(value.shape, fixed)) != wanted[value.name]:
            found = Value(value.dtype, shape, value.name)
            raise bad_option("shapes", f"gives {wanted[value.name]} for the input {found}")
    return {symbol: size for symbol, size in fixed.items() if symbol != size}
