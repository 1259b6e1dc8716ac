"""Reads feeds from .npz and .npy files, and from ONNX's test_data_set folders. Never a pickle."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..errors import Error, listing, require

Feeds = dict[str, np.ndarray]


def read(words: Sequence[str], inputs: Sequence[str]) -> Iterator[Feeds]:
    """One set of feeds at a time. .npy files make a set each time that they cover the inputs."""
    loose: Feeds = {}
    for word in words:
        name = next((name for name in inputs if word.startswith(f"{name}=")), None)
        path = Path(word[len(name) + 1 :] if name else word).expanduser()
        if path.is_dir():
            yield from _read_folder(path, inputs)
        elif not name and path.suffix.lower() != ".npy":
            yield read_npz(path)
        else:
            array, name = _read_npy(path), name or _input_of(path, inputs)
            if name in loose:
                raise Error(f"{path}: {name!r} comes again before all of {listing(inputs)} have")
            loose[name] = array
            if len(loose) == len(inputs):
                yield loose
                loose = {}
    if loose:
        yield loose


def require_present(words: Sequence[str]) -> None:
    """Refuse a missing file now. Samples are read late, or not at all without bfloat16."""
    for word in words:
        paths = _paths_meant(word)
        if not any(path.exists() for path in paths):
            raise Error(f"can't read {paths[-1]}: there is no such file")


def files_in(words: Sequence[str]) -> Iterator[Path]:
    """The files that `read` may open."""
    for path in (path for word in words for path in _paths_meant(word)):
        patterns = ("*.npz", "*.npy", "*.pb", "test_data_set_*/*") if path.is_dir() else ()
        for file in (path, *(file for pattern in patterns for file in path.glob(pattern))):
            yield file
            if file.match("input_*.pb"):
                with contextlib.suppress(OSError, DecodeError):  # reading it says what is wrong
                    entries = onnx.load_tensor(file).external_data
                    yield from (file.parent / x.value for x in entries if x.key == "location")


def _paths_meant(word: str) -> list[Path]:
    """List the paths that `NAME=PATH` may mean, whatever the inputs are called."""
    parts = word.split("=")
    return [Path("=".join(parts[start:])).expanduser() for start in range(len(parts))]


def read_npz(path: Path) -> Feeds:
    with _reading(path, "an .npz file of numbers"), path.open("rb") as file:
        arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("it holds other files; save tensors with np.savez")
        return arrays


def _read_npy(path: Path) -> np.ndarray:
    with _reading(path, "an .npy file of numbers"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _input_of(path: Path, inputs: Sequence[str]) -> str:
    if len(inputs) != 1 and path.stem not in inputs:
        raise Error(f"say which input {path} is, as NAME={path}; the inputs are {listing(inputs)}")
    return path.stem if path.stem in inputs else inputs[0]


def _read_folder(folder: Path, inputs: Sequence[str]) -> Iterator[Feeds]:
    """Read a test_data_set folder, one that holds several, or else one of .npz or .npy files."""
    firsts = [*folder.glob("test_data_set_*/input_0.pb")] or [*folder.glob("input_0.pb")]
    if not firsts:
        files = sorted(folder.glob("*.npz")) or sorted(folder.glob("*.npy"))
        require(files, f"the folder {folder} holds no .npz, .npy or input_0.pb file")
        yield from read([str(file) for file in files], inputs)
    for data_set in sorted(path.parent for path in firsts):
        feeds = {}
        for position, name in enumerate(inputs):
            path = data_set / f"input_{position}.pb"
            with _reading(path, "an ONNX tensor"):
                tensor = onnx.load_tensor(path)
                array = onnx.numpy_helper.to_array(tensor, str(data_set))
            feeds[tensor.name if tensor.name in inputs else name] = array
        yield feeds


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    damaged = (ValueError, TypeError, KeyError, EOFError, MemoryError, TokenError, DecodeError)
    try:
        yield
    except OSError as error:
        raise Error(f"can't read {path}: {error.strerror or error}") from error
    except (*damaged, zipfile.BadZipFile, zlib.error, onnx.checker.ValidationError) as error:
        raise Error(f"{path} is not {kind}: {error}") from error
