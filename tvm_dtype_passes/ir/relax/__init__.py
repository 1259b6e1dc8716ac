"""The adapter for Relax, in TVM 0.26 and 0.27."""

from .reader import read
from .rows import PINNED, ROWS
from .writer import write

__all__ = ["PINNED", "ROWS", "read", "write"]
