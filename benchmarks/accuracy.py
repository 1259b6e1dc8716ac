"""Prints the error and the cost of each precision, beside those of other converters."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import tvm
from costs import cost_of_file
from figures import (
    Feeds,
    bfloat16_reference,
    error_of,
    feeds_in,
    in_onnx_runtime,
    on_a_device,
    print_header,
    print_row,
    pytorch_error,
)
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model

import tvm_dtype_passes as dp

Rows = Iterator[tuple[Any, ...]]
TITLES = {"minilm": "MiniLM", "t5": "flan-t5-small", "resnet50": "ResNet-50"}


def by_onnx_runtime(path: Path) -> onnx.ModelProto:
    return convert_float_to_float16(onnx.load(path), keep_io_types=True)


def by_autocast(folder: Path) -> onnx.ModelProto:
    from modelopt.onnx.autocast import configure_logging, convert_to_mixed_precision

    configure_logging("ERROR")
    with tempfile.TemporaryDirectory() as samples:
        for path in folder.glob("sample_*.npz"):
            shutil.copy(path, samples)
        return convert_to_mixed_precision(
            str(folder / "fp32.onnx"), keep_io_types=True, calibration_data=samples
        )


def our_options(samples: list[Feeds]) -> dict[str, dict[str, Any]]:
    return {
        '`"mixed"`': {"precision": "mixed"},
        '`"float16"`': {"precision": "float16", "samples": samples},
    }


def converted_files(path: Path, samples: list[Feeds]) -> Iterator[tuple[str, onnx.ModelProto]]:
    for title, options in our_options(samples).items():
        yield title, dp.to_onnx(path, **options)
    yield "ONNX Runtime", by_onnx_runtime(path)


def error_against_float32(model: Any, folder: Path) -> float:
    tests = feeds_in(folder, "test")
    return error_of(on_a_device(model, tests), in_onnx_runtime(folder / "fp32.onnx", tests))


def files(folder: Path) -> Rows:
    source = onnx.load(path := folder / "fp32.onnx")
    before = source.ByteSize(), *cost_of_file(source)
    converted = converted_files(path, feeds_in(folder, "sample"))
    for title, model in *converted, ("AutoCast", by_autocast(folder)):
        after = model.ByteSize(), *cost_of_file(model)
        ratios = (f"{new / old:.2f}" for new, old in zip(after, before))
        yield title, error_against_float32(model, folder), *ratios


def passes_by_title(samples: list[Feeds]) -> dict[str, Any]:
    stock = tvm.relax.transform
    return {
        "float32": tvm.transform.Sequential([]),
        "TVM's": tvm.transform.Sequential(
            [stock.DecomposeOpsForInference(), stock.ToMixedPrecision(out_dtype="float32")]
        ),
        **{title: dp.pipeline(**options) for title, options in our_options(samples).items()},
    }


def modules(folder: Path) -> Rows:
    source = dp.from_onnx(folder / "fp32.onnx")
    passes = passes_by_title(feeds_in(folder, "sample")).values()
    yield tuple(error_against_float32(apply(source), folder) for apply in passes)


def sources(folder: Path) -> Rows:
    legalized = dp.pipeline()(dp.from_onnx(folder / "bf16.onnx"))
    repaired = dp.to_onnx(by_onnx_runtime(folder / "fp32.onnx"), precision="mixed")
    yield (
        error_of(on_a_device(legalized, feeds_in(folder, "test")), bfloat16_reference(folder)),
        pytorch_error(folder),
        error_against_float32(repaired, folder),
    )


def fusions(folder: Path) -> Rows:
    """Counts the nodes that ONNX Runtime's transformer optimizer leaves of each MiniLM.

    It fuses little of what `export.py` writes, so the source is a published file.
    """
    if folder.name != "minilm":
        return
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    samples = [x | {"token_type_ids": 0 * x["input_ids"]} for x in feeds_in(folder, "sample")]
    for title, model in ("none", onnx.load(path)), *converted_files(path, samples):
        before = len(model.graph.node)
        optimized = optimize_model(model, "bert", num_heads=12, hidden_size=384, opt_level=0)
        yield title, before, len(optimized.model.graph.node)


TABLES = {
    "files": (files, "Converter", "Error", "Size", "Ops", "Bytes"),
    "modules": (modules, "float32", "TVM's", '`"mixed"`', '`"float16"`'),
    "sources": (sources, "From bfloat16", "PyTorch's bfloat16", "ONNX Runtime's file, repaired"),
    "fusions": (fusions, "Converter", "Nodes", "After ONNX Runtime's optimizer"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder that export.py filled")
    parser.add_argument("--names", nargs="+", default=TITLES)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args()
    for rows_of, *header in map(TABLES.get, options.tables):
        print_header("Model", *header)
        for name in options.names:
            for row in rows_of(options.models / name):
                print_row(TITLES.get(name, name), *row)


if __name__ == "__main__":
    main()
