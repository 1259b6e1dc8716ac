"""The adapter for Relay, in TVM 0.19."""

from .reader import read
from .rows import PINNED, ROWS
from .variants import write_alone, write_with_sizes
from .writer import write

__all__ = ["PINNED", "ROWS", "read", "write", "write_alone", "write_with_sizes"]
