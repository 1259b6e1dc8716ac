"""What converters do with their operands: read them as numbers or sizes, and widen them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .... import dtypes
from ....errors import Error, option_text, require
from ....graph import dims
from ....graph.builder import constant, op, require_at_most
from ....graph.casts import cast
from ....graph.dims import Dim
from ....graph.indexing import bind_sizes, from_start, permute, reshape, scalar, slice_axis
from ....graph.program import Value
from ....reference.size_arithmetic import is_nonnegative
from ..folding import elements, known

# An input, or the attribute that stood in its place in an older opset.
Ints: TypeAlias = Value | Sequence[int] | int


def choice(name: str, value: Any, choices: Mapping[Any, Any]) -> Any:
    require(value in choices, f"{name}={value!r} is not one of {', '.join(map(str, choices))}")
    return choices[value]


def optional(operands: Sequence[Any], count: int) -> list[Any]:
    """Pad to `count` operands, with None for those that are left out, or empty to say the same."""
    given = [None if x is None or 0 in x.shape else x for x in operands]
    return given + [None] * (count - len(given))


def tensor(x: Any, dtype: str = "int64") -> Value:
    return cast(x, dtype) if isinstance(x, Value) else constant(x, dtype)


def flat(x: Value) -> Value:
    return reshape(x, [dims.size(x.shape)])


def single(x: Value) -> Value:
    """A value of one element, as a scalar."""
    return reshape(x, ())


def numbers(x: Any, what: str) -> list[Any]:
    """The elements of an operand that has to be known before the model runs."""
    if not isinstance(x, Value):
        return list(x) if isinstance(x, Sequence) else [x]
    if 0 in x.shape:
        return []
    array = known(x)
    if array is None:
        raise Error(f"{what} must be constant, but {x} is known only at run time")
    return array.ravel().tolist()


def number(x: Any, what: str) -> Any:
    found = numbers(x, what)
    require(len(found) == 1, f"{what} must be one number, not {len(found)}")
    return found[0]


def static(dim: Dim, what: str) -> int:
    problem = f"{what} must be static, not {dim}; fix it with {option_text('shapes=')}"
    require(isinstance(dim, int), problem, "shapes")
    return dim


def axis_of(axis: Ints, rank: int) -> int:
    (found,) = axes_of([number(axis, "the axis")], rank)
    return found


def axes_of(axes: Ints, rank: int) -> tuple[int, ...]:
    given = numbers(axes, "the axes")
    require(all(-rank <= axis < rank for axis in given), f"rank {rank} has no axes {given}")
    found = tuple(axis % rank for axis in given)
    require(len(set(found)) == len(found), f"the axes {given} repeat")
    return found


def entries(x: Ints) -> list[Dim | None]:
    """A short integer vector as dimensions, with None for what is known only at run time."""
    x = flat(tensor(x))
    require(static(x.shape[0], f"the length of {x}") <= 2**16, f"{x} is too long for sizes")
    return list(elements(x))


def sizes(x: Ints) -> list[Dim]:
    """A short vector of sizes as dimensions, measured at run time where they are not known."""
    found = entries(x)
    for size in (size for size in found if size is not None):
        require_at_most(0, size, "{} are no sizes", tuple(found))
    measured = bind_sizes(flat(tensor(x))) if None in found else found
    return [
        other if size is None else size if is_nonnegative(size) else dims.maximum(size, 0)
        for size, other in zip(found, measured)
    ]


def range_length(start: Value, stop: Value, step: Value) -> Dim:
    """Count the elements of `range(start, stop, step)`."""
    span, stride = op.maximum((stop - start) * op.sign(step), 0), op.maximum(op.abs(step), 1)
    return sizes((span + (stride - 1)) // stride)[0]


def vector(shape: Iterable[Dim]) -> Value:
    """Dimensions as an int64 vector."""
    shape = tuple(map(dims.normal, shape))
    if dims.is_static(shape):
        return constant(shape, "int64")
    return concat([reshape(scalar(dim), [1]) for dim in shape], 0)


def wide(x: Value) -> Value:
    return cast(x, dtypes.accumulator(x.dtype))


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else op.concat(*parts, axis=axis % parts[0].rank)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def unsqueeze(x: Value, axis: int) -> Value:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def pick(x: Value, axis: int, index: Dim) -> Value:
    """The slice at `index`, without its axis."""
    axis %= x.rank
    return reshape(slice_axis(x, axis, index, 1), (*x.shape[:axis], *x.shape[axis + 1 :]))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return permute(x, order)


def flip(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def in_range(indices: Value, size: Dim) -> Value:
    """Make negative indices count from the start, as int64. One outside `size` is an error."""
    array = known(indices)
    if array is None or not isinstance(size, int):
        return from_start(indices, size)
    inside = (array >= -size) & (array < size)
    require(inside.all(), f"the index {array[~inside][:1]} lies outside a size of {size}")
    return constant(array.astype("int64") % max(size, 1))
