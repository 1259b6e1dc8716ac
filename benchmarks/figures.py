"""Runs the models that `export.py` wrote, measures their errors, and prints tables."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error

Feeds = dict[str, np.ndarray]


def feeds_in(folder: Path, purpose: str) -> list[Feeds]:
    return [dict(np.load(path)) for path in sorted(folder.glob(f"{purpose}_*.npz"))]


def saved(folder: Path, stem: str) -> list[np.ndarray]:
    return [np.load(path) for path in sorted(folder.glob(f"{stem}_*.npy"))]


def in_onnx_runtime(model: Path | bytes, all_feeds: Iterable[Feeds]) -> list[np.ndarray]:
    """Gives the first output for each set of feeds."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return [session.run(None, feeds)[0] for feeds in all_feeds]


def on_a_device(model: Any, all_feeds: Iterable[Feeds]) -> list[np.ndarray]:
    """Gives the same from NumPy, with each tensor rounded to its dtype. CPU runtimes skip some."""
    return [next(iter(dp.evaluate(model, feeds, rounded=True).values())) for feeds in all_feeds]


def bfloat16_reference(folder: Path) -> list[np.ndarray]:
    """Runs bf16.onnx with float32 throughout. PyTorch's outputs differ, since its exporter folds
    constants such as a batch norm's, and rounds them."""
    model = onnx.load(folder / "bf16.onnx")
    narrow, wide = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
    tensors = list(model.graph.initializer)
    for node in model.graph.node:
        for attribute in node.attribute:
            tensors.append(attribute.t)
            if node.op_type == "Cast" and attribute.i == narrow:
                attribute.i = wide
    for tensor in (tensor for tensor in tensors if tensor.data_type == narrow):
        tensor.raw_data = onnx.numpy_helper.to_array(tensor).astype("float32").tobytes()
        tensor.data_type = wide
    del model.graph.value_info[:]
    for info in *model.graph.input, *model.graph.output:
        if info.type.tensor_type.elem_type == narrow:
            info.type.tensor_type.elem_type = wide
    return in_onnx_runtime(model.SerializeToString(), feeds_in(folder, "test"))


def error_of(got: Iterable[np.ndarray], want: Iterable[np.ndarray]) -> float:
    return relative_error(*(np.concatenate([x.ravel() for x in xs]) for xs in (got, want)))


def pytorch_error(folder: Path) -> float:
    """Measures PyTorch's bfloat16 against its float32 arithmetic on the same weights."""
    return error_of(saved(folder, "torch"), saved(folder, "want"))


def print_row(*cells: Any) -> None:
    def text(cell: Any) -> str:
        if not isinstance(cell, float):
            return str(cell)
        return f"{cell:.1e}" if np.isfinite(cell) else "not finite"

    print(f"| {' | '.join(map(text, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
