"""The adapter for Relay, in TVM 0.19."""

from .reader import read
from .rows import PINNED, ROWS
from .writer import write

__all__ = ["PINNED", "ROWS", "read", "write"]
