"""Reading a model's file and its tensors, neither of which is trusted."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from ... import dtypes
from ...errors import Error, require
from .graphs import from_proto

_LFS_POINTER = b"version https://git-lfs"
_ZIP_ARCHIVE = b"PK\x03\x04"


def load_model(path: Path) -> onnx.ModelProto:
    require(path.exists(), "there is no such file")
    require(path.is_file(), "this is not a file")
    if path.stat().st_size >= 2**31:
        raise Error("the file is over 2 GB, which no ONNX file is; is it a model's external data?")
    content = path.read_bytes()
    require(content, "the file is empty")
    if content.startswith(_LFS_POINTER):
        raise Error("this is a Git LFS pointer and not the model; fetch it with `git lfs pull`")
    if content.startswith(_ZIP_ARCHIVE):
        raise Error(
            "this is a zip archive, as PyTorch saves, and not ONNX: export the model to ONNX, or "
            "in Python pass what torch.export.load returns"
        )
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError as error:
        causes = "truncated, damaged, nested too deeply or not an ONNX model"
        raise Error(f"the file is {causes} ({error})") from error


def deserialized(proto: onnx.ModelProto) -> Any:
    """The model in onnx-ir, with its nodes in order. What it can't write back is refused."""
    for message in _messages(proto):
        _require_intact(message)
    try:
        model = from_proto(proto)
        for graph in model.graph, *model.functions.values():
            graph.sort()
        model.clone()  # fails on a tensor that nothing defines
    except (RuntimeError, TypeError, ValueError) as error:  # onnx-ir wraps the cause many times
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise Error(f"the model is damaged: {str(cause)[:200]}") from error
    return model


def _require_intact(message: Any) -> None:
    for field in (x for x in message.DESCRIPTOR.fields if x.type == x.TYPE_STRING):
        content = getattr(message, field.name)
        for text in [content] if isinstance(content, str | bytes) else content:
            require(isinstance(text, str), f"the model is damaged: {text[:80]!r} is not UTF-8")
    if isinstance(message, TensorProto) and message.data_type != TensorProto.STRING:
        _numpy_dtype(message.data_type, f"the tensor {message.name!r}")
    if isinstance(message, onnx.AttributeProto):
        require(message.type, f"the model is damaged: the attribute {message.name!r} has no type")


def _messages(model: onnx.ModelProto) -> Iterator[Any]:
    """The model and all its parts. No tensor's data is copied."""
    found: list[Any] = [model]
    for message in found:
        yield message
        for field in (field for field in message.DESCRIPTOR.fields if field.message_type):
            content = getattr(message, field.name)
            if not isinstance(content, Message):
                found += content
            elif message.HasField(field.name):
                found.append(content)


def external_files(path: Path) -> set[Path]:
    """The files that hold a model's external data."""
    tensors = (x for x in _messages(load_model(path)) if isinstance(x, TensorProto))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {path.parent / os.fsdecode(e.value) for e in entries if e.key == "location"}


def fed_names(path: Path) -> list[str]:
    """The names of a model's inputs, without importing it."""
    graph = load_model(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    return [info.name for info in graph.input if info.name not in constants]


def element_type(code: int, owner: str) -> str:
    """The dtype of an ONNX element type, if TVM can hold it."""
    return check_dtype(_numpy_dtype(code, owner).name, owner)


def check_dtype(dtype: str, owner: str) -> str:
    require(dtype in dtypes.ALL, f"{owner} has the type {dtype}, which TVM cannot hold")
    return dtype


def _numpy_dtype(code: int, owner: str) -> np.dtype:
    require(code in helper.get_all_tensor_dtypes(), f"{owner} has the unknown element type {code}")
    require(code != TensorProto.STRING, f"{owner} has the type string, which TVM cannot hold")
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def load_tensor(tensor: TensorProto, model_path: Path | None) -> np.ndarray:
    """A tensor's exact contents. Nothing is allocated on the word of its header alone."""
    owner = f"the tensor {tensor.name!r}"
    dtype, shape = _numpy_dtype(tensor.data_type, owner), tuple(tensor.dims)
    require(min(shape, default=0) >= 0, f"{owner} has the shape {shape}")
    external = tensor.data_location == TensorProto.EXTERNAL
    try:
        data = _external_data(tensor, dtype, model_path) if external else tensor.raw_data
        if dtype.name in dtypes.ALL and data:
            array = np.frombuffer(data, dtype).reshape(shape)
            return array.view("uint8") != 0 if dtype.name == "bool" else array
        if external:  # ONNX unpacks the types that are narrower than a byte
            tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data)
        if math.prod(shape) > 8 * tensor.ByteSize():
            raise ValueError("there is too little of it")
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise Error(f"the data of {owner} does not make {dtype}{list(shape)}: {error}") from error


def _external_data(tensor: TensorProto, dtype: np.dtype, model_path: Path | None) -> bytes:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    subject = f"the external data of {tensor.name!r}, {location!r},"
    if model_path is None:
        raise Error(f"{subject} is not loaded; pass the model's path, so that it can be found")
    path = (model_path.parent / location).resolve()
    # In a Hugging Face cache, the model and its data are both links into one other folder.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    require(any(map(path.is_relative_to, folders)), f"{subject} lies outside the model's folder")
    require(path.is_file(), f"{subject} is missing")
    offset, size = int(fields.get("offset", 0)), path.stat().st_size
    whole = math.prod(tensor.dims) * dtype.itemsize if dtype.name in dtypes.ALL else size - offset
    length = int(fields.get("length", whole))
    problem = f"{subject} is too short: it has {size} bytes, and {offset + length} are needed"
    require(0 <= offset <= offset + length <= size, problem)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
