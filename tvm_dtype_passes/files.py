"""Writing a file whole, or not at all."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .errors import Error


def require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise Error(f"can't write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise Error(f"can't write {path}: it is a folder or a device")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` if nothing goes wrong."""
    require_folder(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)


def require_unread(path: Path, read: Iterable[Path], why: str) -> None:
    """Refuse to write over one of the files that are read."""
    if path.exists() and any(file.exists() and path.samefile(file) for file in read):
        raise Error(f"can't write {path}: {why}")
