"""Refuses a tensor that could never be allocated, from its shape alone."""

import math
import os
from collections.abc import Iterable

import numpy as np

from .. import dtypes
from ..errors import Error
from .program import Node, Value

_MOST_BYTES = 2**50  # far from where a size would wrap round


def require_fits_memory(value: Value, *, stored: bool = True) -> None:
    """Refuse a huge tensor. Symbolic sizes count as 1, as does 0: the rest are still multiplied."""
    if value.dtype not in dtypes.ALL:
        return
    elements = math.prod(dim for dim in value.shape if isinstance(dim, int) and dim)
    size = elements * np.dtype(value.dtype).itemsize
    if size > (_available_bytes() if stored and 0 not in value.shape else _MOST_BYTES):
        tensor = value if value.name else f"a tensor of the shape {value.shape}"
        raise Error(
            f"no memory holds {tensor} here: it takes {size // 10**9:,} GB, "
            f"and this process may have {_available_bytes() / 1e9:.1f} GB"
        )


def require_results_fit_memory(nodes: Iterable[Node]) -> None:
    """Refuse huge results. Those of constants are stored, and any other may be fused away."""
    for node in nodes:
        for value in node.outputs:
            require_fits_memory(value, stored=all(x.constant is not None for x in node.inputs))


def _available_bytes() -> int:
    try:
        import resource
    except ImportError:  # on Windows, which itself refuses an allocation that it can't back
        return _MOST_BYTES
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return memory if cap == resource.RLIM_INFINITY else min(cap, memory)
