"""A kernel: the code that fills a buffer, apart from the arrays that it is called on."""

from collections.abc import Sequence
from typing import NamedTuple

from ....graph import dims
from ....graph.dims import Dim, Shape
from ....graph.program import Value
from .terms import Blockwise, Buffer, Product, Reduce, Scalar, Term, volume, walk

_KINDS = {Blockwise: "attention", Product: "product", Reduce: "reduce"}


class Kernel:
    """A buffer's code. Equal kernels, such as those of a model's layers, are compiled once.

    arrays: the dtype and shape of each of the buffer's sources, and then of the result.
    symbols: those that no array has as a dimension, and that so come as a vector of their own.
    """

    def __init__(self, buffer: Buffer, inputs: Sequence[Value], shape: Shape) -> None:
        self.buffer = buffer
        self.arrays = (*((value.dtype, value.shape) for value in inputs), (buffer.dtype, shape))
        terms = buffer.terms()
        numbers = {part: n for n, part in enumerate([*buffer.sources(), *terms])}

        def describe(term: Term) -> tuple[object, ...]:
            fields = dict(vars(term))
            fields["operands"] = tuple(numbers[x] for x in term.operands)
            if "source" in fields:
                fields["source"] = numbers[fields["source"]]
            if isinstance(term, Scalar):
                fields["text"] = str(term.number)  # tells -0.0 from 0.0
            return type(term), *fields.values()

        pieces = tuple((axes, numbers[term], target) for axes, term, target in buffer.pieces)
        self.key = (self.arrays, pieces, tuple(map(describe, terms)))
        whole = {dim for _, shape in self.arrays for dim in shape}
        self.symbols = tuple(sorted(dims.symbols_in(self.key) - whole, key=str))
        kinds = {type(term) for term in terms}
        self.kind = next((name for kind, name in _KINDS.items() if kind in kinds), "map")

    @property
    def work(self) -> Dim:
        """About how many multiplications it takes, or steps that take as long."""
        total = 0
        for piece in self.buffer.pieces:
            parts = walk(piece.term)
            sums = (volume(x.depth) for x in parts if isinstance(x, Product))
            total += volume(piece.axes) * (len(parts) + sum(sums))
        return dims.normal(total)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Launch(NamedTuple):
    """A call of a kernel."""

    kernel: Kernel
    inputs: Sequence[Value]
    result: Value

    @property
    def arrays(self) -> dict[object, Value]:
        """The input for each source of the kernel's loads."""
        return dict(zip(self.kernel.buffer.sources(), self.inputs))

    def uses(self) -> Sequence[Value]:
        return self.inputs
