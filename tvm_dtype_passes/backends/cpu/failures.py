"""Turns TVM's exceptions, which have many classes and many lines, into our one Error."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import Error


def last_line(error: Exception) -> str:
    """The cause of an error, which TVM puts after a stack trace."""
    lines = str(error).strip().splitlines()
    return lines[-1].strip() if lines else type(error).__name__


def as_error(what_failed: str, error: Exception) -> Error:
    is_full = isinstance(error, MemoryError) or "bad_alloc" in str(error)
    return Error(f"{what_failed}: {'there is not enough memory' if is_full else last_line(error)}")


@contextmanager
def tvm_errors(what_failed: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise as_error(what_failed, error) from error
