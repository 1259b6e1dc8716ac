"""What the command says on stderr, so that stdout holds the result alone."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from ..errors import printable

_PATIENCE = 2  # seconds


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def announced(work: str) -> Iterator[None]:
    """Names the work, if it turns out to be long."""
    timer = threading.Timer(_PATIENCE, say, [f"{work} ..."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
