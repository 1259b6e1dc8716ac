"""A CPU's vector unit, and the tile of a product that keeps it busiest."""

from dataclasses import dataclass

from ....graph.dims import Dim
from .terms import Dot, estimate

_SUMS_IN_FLIGHT = 8  # two multiply-add units, each four cycles deep
FEW_ROWS = 2  # with no more, a product waits for memory and not for arithmetic
_TALLEST = 12  # each row needs an address of its own


@dataclass(frozen=True)
class Cpu:
    lanes: int  # 32-bit elements in a vector register
    registers: int
    dots: tuple[Dot, ...] = ()  # the quickest first
    may_lack_atomics: bool = False  # LLVM would then call a library that nothing links

    @property
    def reads_in_streams(self) -> bool:
        """Whether memory is best read at several places at once, or at one with prefetches.

        The first is a fifth faster than plain reading on an EPYC with AVX2, and the second is
        nearly twice as fast as the first on one with AVX-512.
        """
        return self.lanes < 16

    @property
    def stride(self) -> int:
        """The elements that a loop takes at a time: several vectors, whose latencies overlap."""
        return max(2 * self.lanes, 16)

    def plan_for(self, rows: Dim) -> int:
        """The rows to tile for. Symbolic ones count as few, whose best tile nearly suits many."""
        return rows if isinstance(rows, int) else max(estimate(rows, guess=1), self.registers // 2)

    def tile(self, rows: int, columns: int, spare: int = 0) -> tuple[int, int]:
        """The rows and columns of a product's result to hold in registers at a time.

        spare: the registers that a step needs on its way from the operands to a sum.
        """
        rows = max(rows, 1)

        def height(vectors: int) -> int:
            # Beside the sums, there is a row of the second operand and an element of the first.
            most = min((self.registers - vectors - 1 - spare) // vectors, _TALLEST)
            return _ceil_divide(rows, _ceil_divide(rows, most))

        def step_cost(height: int, vectors: int) -> float:
            sums, loads = height * vectors, height + vectors
            widening = vectors / 2  # which on some CPUs takes a multiplication's turn
            return max(sums + widening + loads / 4, loads, _SUMS_IN_FLIGHT) if height else 0

        def cost(vectors: int) -> float:
            whole, rest = divmod(rows, height(vectors))
            panel = whole * step_cost(height(vectors), vectors) + step_cost(rest, vectors)
            return panel * _ceil_divide(columns, vectors * self.lanes)

        # Where memory is the limit, wider panels would only be harder to share among threads.
        widest = min(32 // self.lanes, 4) if rows <= FEW_ROWS else 4
        vectors = min(range(widest, 0, -1), key=cost)
        return height(vectors), vectors * self.lanes


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)
