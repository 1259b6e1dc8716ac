"""The adapter for Relax, in TVM 0.26 and 0.27."""

from .reader import read
from .rows import PINNED, ROWS
from .variants import write_alone, write_with_sizes
from .writer import write

__all__ = ["PINNED", "ROWS", "read", "write", "write_alone", "write_with_sizes"]
