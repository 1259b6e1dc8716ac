"""The nodes that our kernels can compute, and for each its result as a term."""

from collections.abc import Callable

from .... import dtypes
from ....graph import dims
from ....graph.builder import constant
from ....graph.dims import Shape
from ....graph.program import Node, Value
from ....graph.signatures import Trait, ops_with
from . import lazy, product_terms, terms
from .lazy import Lazy, Lookup, MustStore
from .terms import Apply, Gather, Index, Load, Reduce, Scalar, Term, cast, coordinate
from .tiles import Cpu

FLOATS = ("float16", "float32")
_INTEGERS = ("int8", "uint8", "int16", "int32")
DTYPES = (*FLOATS, "bool", *_INTEGERS)
_ON_NUMBERS = (
    *("add", "subtract", "multiply", "maximum", "minimum", "clip", "relu"),
    *ops_with(Trait.COMPARISON),
)
_ON_FLOATS = (
    *("divide", "negative", "abs", "floor", "ceil", "round", "sqrt", "rsqrt"),
    *("exp", "log", "erf", "tanh", "sigmoid", "round_bfloat16", *ops_with(Trait.TEST)),
)
# The dtypes of the data that each elementwise op takes.
_ELEMENTWISE = {
    **dict.fromkeys(_ON_NUMBERS, (*FLOATS, *_INTEGERS)),
    **dict.fromkeys(_ON_FLOATS, FLOATS),
    **dict.fromkeys(["logical_not", "logical_and", "logical_or", "logical_xor"], ("bool",)),
    **dict.fromkeys(["cast", "where"], DTYPES),
}
_REDUCTIONS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}
_RESHAPES = ("reshape", "squeeze", "expand_dims")
_Part = tuple[Term, Shape, Shape]  # with its sizes and its corner
MOST_PARTS = 32  # of a concatenation, which has a loop nest for each


def has_rule(node: Node) -> bool:
    values = node.tensors
    if node.op == "take":
        return _is_fixed_take(node)
    if widens_a_constant(node):
        return True
    if node.op not in RULES or any(v.dtype not in DTYPES or 0 in v.shape for v in values):
        return False
    data, result, attrs = node.inputs[0], node.output, node.attrs
    if node.op in _ELEMENTWISE:
        found = {value.dtype for value in node.inputs[node.op == "where" :]}
        return len(found) == 1 and found.issubset(_ELEMENTWISE[node.op])
    match node.op:
        case "matmul" | "conv":
            floats = all(value.dtype in FLOATS for value in values)
            integers = all(v.dtype in dtypes.INTEGERS for v in values) and result.dtype == "int32"
            is_known = node.op == "matmul" or dims.is_static(node.inputs[1].shape)
            return (floats or integers) and is_known
        case "max_pool" | "avg_pool":
            varies = node.op == "avg_pool" and product_terms.counts_vary(node)
            spatial = (attrs["layout"] or range(data.rank))[2:]
            static = dims.is_static(data.shape[axis] for axis in spatial)
            return data.dtype in FLOATS and (static or not varies)
        case "pad":
            widths = [width for pair in attrs["widths"] for width in pair]
            grows = dims.is_static(widths) and min(widths, default=0) >= 0
            has_fill = (node.inputs[1].dtype, node.inputs[1].rank) == (data.dtype, 0)
            return attrs["mode"] == "constant" and grows and has_fill
        case "concat":
            axis = attrs["axis"]
            others = {(*v.shape[:axis], *v.shape[axis + 1 :]) for v in values}
            return len(node.inputs) <= MOST_PARTS and len(others) == 1
        case "reshape" | "squeeze" | "expand_dims":
            return dims.size(data.shape) == dims.size(result.shape)
    return node.op not in _REDUCTIONS or (data.dtype in FLOATS and bool(attrs["axes"]))


def widens_a_constant(node: Node) -> bool:
    """Whether it widens a bfloat16 constant, which kernels can take as bits."""
    if node.op != "cast" or (node.inputs[0].dtype, node.output.dtype) != ("bfloat16", "float32"):
        return False
    return node.inputs[0].constant is not None and node.inputs[0].constant.size > 1


def _is_fixed_take(node: Node) -> bool:
    """Whether it takes at constant indices, as a resize does."""
    (x, indices), axis = node.inputs, node.attrs["axis"]
    is_fixed = axis is not None and isinstance(x.shape[axis], int) and x.shape[axis] < 2**31
    suits = x.dtype in DTYPES and 0 not in (*x.shape, *indices.shape)
    return suits and is_fixed and indices.constant is not None


def _elementwise(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    shape = node.output.shape
    anchored = [value for value in node.inputs if lookup(value).anchor is not None]
    space, anchor = shape, None
    if anchored:
        last = lookup(anchored[-1])
        space, anchor = last.space if anchored[-1].shape == shape else shape, last.anchor

    def operand(value: Value) -> Term:
        if value not in anchored:
            term = lazy.reshape(lazy.broadcast(lookup, value, shape), shape, space)
            if term is None:
                raise MustStore(anchored[-1])
            return term
        found = lookup(value)
        fits = (value.shape, found.space) == (shape, space)
        stretches = space == shape and _stretches_along_its_reduction(value, found, shape)
        if found.anchor != anchor or not (fits or stretches):
            raise MustStore(value)
        return found.term

    operands = tuple(map(operand, node.inputs))
    if node.op == "cast":
        return Lazy(space, cast(operands[0], node.output.dtype), anchor)
    name = f"{node.op}_dropping_nan" if node.drops_nan else node.op
    if name == "exp" and _is_less_its_maximum(*operands):
        name = "exp_of_nonpositive"
    return Lazy(space, Apply(node.output.dtype, name, operands=operands), anchor)


def _is_less_its_maximum(term: Term) -> bool:
    match term:
        case Apply(op="subtract", operands=(x, Reduce(op=reduction, operands=(among,)))):
            return x is among and reduction.startswith("maximum")
    return False


def _stretches_along_its_reduction(value: Value, found: Lazy, shape: Shape) -> bool:
    """Whether it is broadcast only along the axes that it reduced, as a row's mean is."""
    reduced = found.anchor
    if not isinstance(reduced, tuple) or found.space != value.shape or value.rank != len(shape):
        return False
    return all(pair in reduced for pair in enumerate(shape) if pair[1] != value.shape[pair[0]])


def _reduction(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    (value,) = node.inputs
    x = lookup(value)
    axes = tuple((axis, value.shape[axis]) for axis in sorted(set(node.attrs["axes"])))
    if x.anchor not in (None, axes) or x.space != value.shape:
        raise MustStore(value)
    name = _REDUCTIONS[node.op] + "_dropping_nan" * node.drops_nan
    result: Term = Reduce("float32", name, axes, operands=(cast(x.term, "float32"),))
    if node.op == "mean":
        result = terms.apply("divide", result, Scalar("float32", terms.volume(axes)))
    space = tuple(1 if pair in axes else pair[1] for pair in enumerate(value.shape))
    return Lazy(space, cast(result, node.output.dtype), axes)


def _reshape(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    x = lookup(node.inputs[0])
    if x.anchor is not None:
        return x
    term = lazy.reshape(x.term, x.space, node.output.shape)
    if term is None:
        raise MustStore(node.inputs[0], row_major=True)
    return Lazy(node.output.shape, term)


def _transpose(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    axes = node.attrs["axes"]
    term = lazy.unanchored(lookup, node.inputs[0])
    return Lazy(node.output.shape, lazy.rename(term, [axes.index(a) for a in range(len(axes))]))


def _slice(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    shape, cuts = node.output.shape, zip(*(node.attrs[key] for key in ("axes", "starts", "steps")))
    places = {axis: coordinate(axis, shape[axis], step, start) for axis, start, step in cuts}
    return Lazy(shape, terms.substitute(lazy.unanchored(lookup, node.inputs[0]), places))


def _take(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    (value, indices), axis, shape = node.inputs, node.attrs["axis"], node.output.shape
    x, size = lazy.unanchored(lookup, value), value.shape[axis]
    if not isinstance(x, Load):
        raise MustStore(value)
    wanted = dtypes.convert(indices.constant, "int64")
    is_clipped = node.attrs["mode"] == "clip"
    rows = constant(wanted.clip(0, size - 1) if is_clipped else wanted % size, "int32")
    # What each axis of the operand becomes.
    new = [[a + (indices.rank - 1) * (a > axis)] for a in range(value.rank)]
    new[axis] = list(range(axis, axis + indices.rank))
    places = {a: coordinate(new[a][0], n) for a, n in enumerate(value.shape) if a != axis}
    places[axis] = Index()
    operands = terms.substitute(x, places), lazy.rename(lazy.row_major(rows).term, new[axis])
    term = Gather(x.dtype, x.index.step(axis), operands=operands)
    order = [a for old, _ in terms.memory_order(x, tuple(enumerate(value.shape))) for a in new[old]]
    return Lazy(shape, lazy.assemble(shape, order, [(term, shape, (0,) * len(shape))]))


def _broadcast_to(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    return Lazy(node.output.shape, lazy.broadcast(lookup, node.inputs[0], node.output.shape))


def _concat(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    parts, corner = [], [0] * node.output.rank
    for value in node.inputs:
        parts.append((lazy.unanchored(lookup, value), value.shape, tuple(corner)))
        corner[node.attrs["axis"]] += value.shape[node.attrs["axis"]]
    grows = not isinstance(node.inputs[0].shape[node.attrs["axis"]], int)  # as a cache does
    return _assembled(node.output.shape, parts, like=parts[0] if grows else parts[-1])


def _pad(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    x, fill = (lazy.unanchored(lookup, value) for value in node.inputs)
    shape, corner = node.output.shape, tuple(before for before, _ in node.attrs["widths"])
    inside = x, node.inputs[0].shape, corner
    return _assembled(shape, [(fill, shape, (0,) * len(shape)), inside], like=inside)


def _assembled(shape: Shape, parts: list[_Part], like: _Part) -> Lazy:
    """Assemble the parts in the memory order of `like`, if that has every axis that matters."""
    term, sizes, _ = like
    axes = tuple(enumerate(sizes))
    if all(size != 1 or full == 1 for size, full in zip(sizes, shape)):
        axes = terms.memory_order(term, axes)
    return Lazy(shape, lazy.assemble(shape, [axis for axis, _ in axes], parts))


RULES: dict[str, Callable[[Node, Lookup, Cpu], Lazy]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(_RESHAPES, _reshape),
    "transpose": _transpose,
    "slice": _slice,
    "take": _take,
    "broadcast_to": _broadcast_to,
    "concat": _concat,
    "pad": _pad,
    "matmul": product_terms.matmul,
    "quantized_matmul": product_terms.quantized_matmul,
    "conv": product_terms.conv,
    "max_pool": product_terms.pool,
    "avg_pool": product_terms.pool,
}
