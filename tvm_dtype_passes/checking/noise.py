"""Measures how far the intended roundings move each element of a model's outputs.

The source runs in NumPy again and again. Each run rounds every tensor as the plan does, but to two
bits fewer, on a grid that is shifted at random, and with no limit to its range. An element's
tolerance is the farthest that any of the runs takes it.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from .. import dtypes
from ..analysis import intervals
from ..analysis.simulation import Storage
from ..backends.cpu.fusion import block_scales
from ..errors import Error
from ..formats import FLOAT32, FORMATS, with_bits
from ..graph import product_axes
from ..graph.program import Node, Value
from ..graph.signatures import Trait
from ..reference.interpreter import Interpreter

RUNS = 32
_MARGIN = 2  # bits
_LIBRARY_ERROR = 2  # bits, for a function such as `exp` that is a few steps off
_USUAL_COUNT = 4096  # of the terms of a sum whose length is symbolic
_MOST_STEPS = 4  # times those of the exact run: noise may keep a loop from converging


def noisy_runs(
    reference: Interpreter, inputs: Sequence[np.ndarray], storage: Storage, steps: int
) -> Iterator[list[np.ndarray]]:
    """The outputs of each run that ends. `steps` is how many tensors an exact run computes."""
    for seed in range(RUNS):
        noise = _Noise(storage, np.random.default_rng(seed), _MOST_STEPS * steps + 1000)
        hooks = {"observe": noise.result, "adjust": noise.operands, "read_constant": noise.constant}
        try:
            yield dataclasses.replace(reference, **hooks).run(inputs)  # type: ignore[arg-type]
        except Error:  # noise took an index out of its range
            continue


class _Noise:
    def __init__(self, storage: Storage, rng: np.random.Generator, steps: int) -> None:
        self.storage, self.rng, self.steps = storage, rng, steps
        self.shifts: dict[Value, float] = {}

    def constant(self, value: Value) -> np.ndarray:
        array, bits = value.array(), self._bits(value)
        is_narrowed = bits < FORMATS.get(value.dtype, FLOAT32).bits
        return self._rounded(value, array, bits) if is_narrowed else array

    def result(self, value: Value, array: np.ndarray) -> np.ndarray:
        self.steps -= 1
        if self.steps < 0:
            raise Error("the model does not end")
        node, bits = value.producer, self._bits(value)
        if value.dtype not in FORMATS or (node and self._only_copies(node, bits)):
            return array
        if node and bits >= FLOAT32.bits and _has_steps(node):
            return self._shifted(value, array, bits - _lost_bits(node))
        return self._rounded(value, array, bits)

    def operands(self, node: Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
        if dtype := self.storage.operands_of(node):
            bits = FORMATS[dtype].bits
            arrays = [
                self._rounded(value, array, bits) if self._bits(value) > bits else array
                for value, array in zip(node.inputs, arrays)
            ]
        if node.kind == "product" and self._is_narrow(node):
            arrays = [self._in_blocks(node, dtypes.widen(arrays[0])), *arrays[1:]]
        if not (_has_steps(node) and arrays and node.inputs[0].dtype in FORMATS):
            return arrays
        # The roundings inside an op are as if its operand were a little off. Terms may cancel.
        at = int(node.kind == "product" and arrays[1].size < arrays[0].size)
        bits = max(self._bits(node.inputs[at]), FLOAT32.bits) - _lost_bits(node) - _MARGIN
        errors = (self.rng.random(arrays[at].shape, "float32") - 0.5) * 2.0 ** (1 - bits)
        x = dtypes.widen(arrays[at])
        return [*arrays[:at], np.where(np.isfinite(x), x + x * errors, x), *arrays[at + 1 :]]

    def _is_narrow(self, product: Node) -> bool:
        """Whether a plan leaves its weights in 16 bits, whatever its other operand has."""
        held = self.storage.operands_of(product), self.storage.dtype_of(product.inputs[1])
        return bool(self.storage.dtypes) and any(dtype in dtypes.HALVES for dtype in held)

    def _in_blocks(self, product: Node, x: np.ndarray) -> np.ndarray:
        """Add the error of kernels that round each row to integers. The weights' error is less."""
        depth = product_axes.term_count(product)
        if not isinstance(depth, int):
            return x
        step = block_scales.rounding_of(x, product_axes.inner_axis(product, 0), depth)
        return x + step * (self.rng.random(x.shape, "float32") - 0.5) * 2**_MARGIN

    def _bits(self, value: Value) -> int:
        return FORMATS.get(self.storage.dtype_of(value), FORMATS["float64"]).bits

    def _only_copies(self, node: Node, bits: int) -> bool:
        copies = node.has(Trait.EXACT) or node.op == "cast" or node.kind == "control"
        data = node.inputs if node.op == "cast" else node.data
        return copies and all(self._bits(value) <= bits for value in data)

    def _rounded(self, value: Value, array: np.ndarray, bits: int) -> np.ndarray:
        """Round with noise. A number that so many bits hold stays as it is, as in the model."""
        array = dtypes.widen(np.asarray(array))
        if array.dtype != "float64" or value.dtype not in FORMATS:
            return array
        is_held = (array.view("int64") & (2 ** (53 - bits) - 1)) == 0
        is_held = is_held if bits < 53 else array == np.rint(array)
        return np.where(is_held, array, self._shifted(value, array, bits))

    def _shifted(self, value: Value, array: np.ndarray, bits: int) -> np.ndarray:
        """Round on a shifted grid. Order is kept, and equal errors add up as real ones do."""
        shift = self.shifts.setdefault(value, self.rng.uniform(0.5, 1))
        return np.asarray(with_bits(dtypes.widen(array) * shift, bits - _MARGIN) / shift)


def _has_steps(node: Node) -> bool:
    """Whether compiled code rounds several times on the way to its result."""
    if node.has(Trait.EXACT | Trait.ROUNDS_ONCE | Trait.STEP | Trait.SORT | Trait.POSITION):
        return False
    is_arithmetic = node.kind in ("elementwise", "reduce", "product") and node.op != "cast"
    return is_arithmetic and node.output.dtype in FORMATS and not node.has(Trait.DIVISION)


def _lost_bits(node: Node) -> int:
    """Estimate the bits that an op loses. The error of a sum grows as the root of its length."""
    count = 1
    if node.kind == "product":
        count = product_axes.term_count(node)
    elif node.kind == "reduce" and node.attrs.keys() & {"axes", "axis"}:
        count = intervals.count_of(node)
    count = min(count, _USUAL_COUNT) if isinstance(count, int) else _USUAL_COUNT
    return max(int(math.log2(max(count, 1)) / 2), _LIBRARY_ERROR)
