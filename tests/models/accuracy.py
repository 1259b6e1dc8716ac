"""How near legalized models come to float32 arithmetic: the table of docs/bfloat16.md.

    python tests/models/accuracy.py FOLDER [NAME ...]

FOLDER is what `export.py` wrote.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tvm_dtype_passes as dp
from tvm_dtype_passes import ir
from tvm_dtype_passes.ops.signatures import signature


class Accuracy(NamedTuple):
    error: float  # the norm of the difference from float32 arithmetic, over the norm of that
    of_pytorch: float  # as a share of the error of PyTorch's own bfloat16
    tensors: float  # this and the rest are the shares that are float16
    weights: float
    products: float


def feeds_in(folder, purpose):
    return [dict(np.load(path)) for path in sorted(folder.glob(f"{purpose}_*.npz"))]


def measure(model, folder, rename=dict):
    want, theirs = (
        np.array([np.load(path) for path in sorted(folder.glob(f"{stem}_*.npy"))], "float64")
        for stem in ("want", "torch")
    )
    ours = [y for feeds in feeds_in(folder, "test") for y in model.run(rename(feeds)).values()]
    error = np.linalg.norm(np.array(ours) - want)
    program = ir.read(model.module)
    weights = [
        v.constant for v in program.values() if v.constant is not None and "float" in v.dtype
    ]
    products = [node for node in program.walk() if signature(node.op).kind == "product"]
    return Accuracy(
        error / np.linalg.norm(want),
        error / np.linalg.norm(theirs - want),
        np.mean([tensor.after == "float16" for tensor in model.report.tensors]),
        np.average([w.dtype == "float16" for w in weights], weights=[w.size for w in weights]),
        np.mean([{value.dtype for value in node.inputs} == {"float16"} for node in products]),
    )


def main(root, *names):
    for name in names or sorted(path.parent.name for path in Path(root).glob("*/bf16.onnx")):
        folder = Path(root, name)
        ways = {
            "samples": {"samples": feeds_in(folder, "sample")},
            "proofs": {"unproven": "float32"},
        }
        for way, options in ways.items():
            error, of_pytorch, *shares = measure(
                dp.compile(folder / "bf16.onnx", **options), folder
            )
            cells = [name, way, f"{error:.1e}", f"{of_pytorch:.2f}", *map("{:.0%}".format, shares)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
