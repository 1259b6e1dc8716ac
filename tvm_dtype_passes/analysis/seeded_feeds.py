"""Makes random feeds for a check, or a measurement, that was given none."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from .. import dtypes
from ..graph import dims, product_axes
from ..graph.memory_limit import require_fits_memory
from ..graph.program import Program, Value
from ..graph.signatures import Trait
from ..reference.kernels import KERNELS

_BATCH, _LENGTH = 1, 32
_MOST_WORK = 2**33  # multiplications in products, which take NumPy a few seconds
_PER_ELEMENT = 16  # as many of those as reading one element of a tensor costs


def is_quick_to_run(program: Program) -> bool:
    """Whether NumPy alone runs the program on a seeded feed, within a fixed amount of work."""
    nodes, sizes = list(program.walk()), _sizes(program.inputs())

    def count(shape: dims.Shape) -> int:
        found = dims.substitute(shape, sizes)
        return math.prod(size if isinstance(size, int) else _LENGTH for size in found)

    if any(node.op not in KERNELS and node.op not in ("if", "bind") for node in nodes):
        return False
    if any(value.dtype not in dtypes.ALL for value in program.inputs()):
        return False
    work = _PER_ELEMENT * sum(count(value.shape) for value in program.values())
    products = (node for node in nodes if node.kind == "product")
    terms = (count((*node.output.shape, product_axes.term_count(node))) for node in products)
    return work + sum(terms) <= _MOST_WORK


def _sizes(inputs: list[Value]) -> dict[dims.Symbol, int]:
    sizes = {dim: _LENGTH for value in inputs for dim in value.shape if dims.is_symbol(dim)}
    return sizes | {v.shape[0]: _BATCH for v in inputs if v.rank > 1 and v.shape[0] in sizes}


def seeded_feeds(
    program: Program, ranges: Mapping[str, tuple[float, float]], caches: Collection[Value] = ()
) -> dict[str, np.ndarray]:
    """Draw feeds within the ranges. Without one, floats are about ±1, and indices are valid.

    caches: they are empty or zero, since random numbers are none that the model could have made.
    """
    inputs, rows = program.main.fed, _tables_indexed(program)
    rng, sizes = np.random.default_rng(0), _sizes(inputs)
    shared = {size for value in inputs if value not in caches for size in value.shape}
    lengths = {size for value in caches for size in value.shape[1:]} - shared
    sizes |= dict.fromkeys(lengths & sizes.keys(), 0)

    def draw(value: Value) -> np.ndarray:
        shape, stated = dims.substitute(value.shape, sizes), ranges.get(value.name)
        require_fits_memory(Value("float64", shape, value.name))  # as it is drawn
        if value in caches:
            return np.zeros(shape)
        if value.is_float:
            low, high = stated or (-np.inf, np.inf)
            if np.isfinite(high - low):
                return rng.uniform(low, high, shape)
            return np.clip(rng.normal(size=shape), low, high)
        # A wide integer that indexes nothing is most likely a mask.
        usual = dtypes.limits(value.dtype) if value.dtype in ("int8", "uint8") else (0, 1)
        usual = (0, rows[value.name] - 1) if value.name in rows else usual
        low, high = np.clip(stated or usual, -(2**31), 2**31 - 1)
        return rng.integers(low, high, shape, endpoint=True)

    return {value.name: dtypes.convert(draw(value), value.dtype) for value in inputs}


def _tables_indexed(program: Program) -> dict[str, int]:
    """Count the rows that each input may name, if it indexes a table as token ids do."""
    rows: dict[str, int] = {}
    for node in program.main.nodes:
        if node.op == "take" and node.attrs["mode"] == "raise" and node.attrs["axis"] is not None:
            size = node.inputs[0].shape[node.attrs["axis"]]
            indices = node.inputs[1].traced_back(
                lambda move: move.has(Trait.RESHAPE) or move.op in ("cast", "transpose")
            )
            if indices in program.main.inputs and isinstance(size, int):
                rows[indices.name] = min(size, rows.get(indices.name, size))
    return rows
