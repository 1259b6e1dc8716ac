"""Runs an ONNX model without our importer, so that `check` can see that importer's faults."""

import functools
import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ...errors import require
from ...graph.program import Node, Runtime
from .files import deserialized, load_model
from .widening import widen

Feeds = dict[str, np.ndarray]


def runtimes_of(source: Path | onnx.ModelProto) -> tuple[Runtime, ...]:
    """List ONNX Runtime, and the slower reference that overrules it where it breaks the spec."""
    source = source.absolute() if isinstance(source, Path) else source
    stamp = _stamp(source)

    def run(execute: Callable[[Path, Feeds], Any], feeds: Feeds, unrounded: list[Node]) -> Any:
        require(_stamp(source) == stamp, "the file has changed since it was compiled")
        model = deserialized(load_model(source) if isinstance(source, Path) else source)
        if isinstance(source, Path):
            ir.external_data.set_base_dir(model.graph, source.parent)
        widen(model, {node.source.name for node in unrounded if node.source})
        for node in model.graph.all_nodes():
            node.attributes.pop("accuracy_level", None)  # it lets MatMulNBits round to 8 bits
            is_sliding = node.attributes.get_int("sliding_window_cache")
            require(not is_sliding, "it leaves the unused rows of a sliding cache uninitialized")
        with tempfile.TemporaryDirectory() as folder:  # a protobuf ends at 2 GB
            ir.save(model, Path(folder, "wide.onnx"), external_data="wide.data")
            return execute(Path(folder, "wide.onnx"), feeds)

    engines = {"ONNX Runtime": _onnx_runtime, "onnx.reference": _onnx_reference}
    return tuple(Runtime(name, functools.partial(run, engine)) for name, engine in engines.items())


def _stamp(source: Path | onnx.ModelProto) -> int | None:
    return source.stat().st_mtime_ns if isinstance(source, Path) else None


def _onnx_runtime(path: Path, feeds: Feeds) -> Any:
    require(importlib.util.find_spec("onnxruntime"), "the extra `check` installs it")
    return session_for(path).run(None, feeds)


def session_for(model: Path | bytes) -> Any:
    """ONNX Runtime on the CPU, with the graph as it is written."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _onnx_reference(path: Path, feeds: Feeds) -> Any:
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.load(path)).run(None, feeds)
