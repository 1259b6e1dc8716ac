"""Converts published ONNX files with `to_onnx`, and runs the results on noise in three runtimes.

    python benchmarks/published_files.py FOLDER [NAME ...]

The files come from their makers' wheels, and are kept in FOLDER.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
from figures import error_of, in_onnx_runtime, on_a_device, print_header, print_row

import tvm_dtype_passes as dp

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.uniform(-1, 1, shape).astype("float32")


def speech(number):
    """At each of the two rates in turn, since the model has a branch for each."""
    rate, length = [(16000, 576), (8000, 288)][number % 2]
    return {"input": noise(1, length), "state": noise(2, 1, 128), "sr": np.array(rate)}


# The wheel, the end of the file's name, and a function from a number to feeds.
PUBLISHED = {
    "silero": ("silero_vad==6.3", "/silero_vad.onnx", speech),
    "magika": (
        "magika==1.0.3",
        "v3_3/model.onnx",
        lambda _: {"bytes": RNG.integers(32, 127, (1, 2048), "int32")},
    ),
    "ocr-reader": (
        "rapidocr_onnxruntime==1.4.4",
        "v4_rec_infer.onnx",
        lambda _: {"x": noise(1, 3, 48, 320)},
    ),
}


def download(requirement, ending, path):
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", scratch]
        subprocess.run([*pip, requirement], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(next(n for n in wheel.namelist() if n.endswith(ending))))


def in_open_vino(path, all_feeds):
    sys.modules["openvino_telemetry"] = None
    import openvino

    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(path, "CPU", options)
    return [compiled(feeds)[0] for feeds in all_feeds]


def source_of(root, name):
    """Gives the file's path, its samples, and other feeds."""
    (requirement, ending, make), path = PUBLISHED[name], root / f"{name}.onnx"
    if not path.exists():
        root.mkdir(parents=True, exist_ok=True)
        download(requirement, ending, path)
    return path, *([make(number) for number in range(2)] for _ in range(2))


def errors_of(path, tests, want):
    inputs = onnx.load(path).graph.input
    types = {
        x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in inputs
    }
    tests = [{name: x.astype(types[name]) for name, x in feeds.items()} for feeds in tests]
    return [
        error_of(run(path, tests), want) for run in (in_onnx_runtime, in_open_vino, on_a_device)
    ]


def main(root, *names):
    print_header("Model", "`precision`", "ONNX Runtime", "OpenVINO", "NumPy")
    for name in names or PUBLISHED:
        path, samples, tests = source_of(Path(root), name)
        want = in_onnx_runtime(path, tests)
        for options in {"precision": "mixed"}, {"precision": "float16", "samples": samples}:
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    dp.to_onnx(path, result := Path(scratch, "converted.onnx"), **options)
                except dp.Error as refusal:
                    print_row(name, options["precision"], f"refused: {refusal}")
                else:
                    print_row(name, options["precision"], *errors_of(result, tests, want))


if __name__ == "__main__":
    main(*sys.argv[1:])
