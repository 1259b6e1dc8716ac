"""The adapters: `read` a module of the installed TVM into a program, and `write` one back."""

import importlib

from ..garbage import uncollected
from .version import IR

_adapter = importlib.import_module(f".{IR}", __name__)
read = uncollected()(_adapter.read)
write = uncollected()(_adapter.write)
write_alone = _adapter.write_alone
write_with_sizes = _adapter.write_with_sizes
ROWS = _adapter.ROWS
PINNED = _adapter.PINNED
