"""Prints what each plan costs in TVM's stock build: kernels, bytes, and time if there is a GPU."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import export
import numpy as np
import torch
import tvm
from accuracy import TITLES, passes_by_title
from costs import cost_of_module
from figures import Feeds, print_header, print_row

import tvm_dtype_passes as dp

SIZES = {"minilm": (32, 128), "t5": (16, 256), "resnet50": (16, None)}  # the batch, and its tokens


def batch_of(name: str) -> Feeds:
    count, length = SIZES[name]
    if length is None:
        images = [export.image(seed)["pixel_values"] for seed in range(count)]
        return {"pixel_values": np.concatenate(images)}
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(export.SENTENCES["sample"], length)) for _ in range(count)]
    options = {"truncation": True, "max_length": length, "return_token_type_ids": False}
    return dict(export.tokenizer_of(name)(texts, return_tensors="np", **options))


def milliseconds(module: Any, feeds: Feeds, device: Any) -> float:
    with tvm.target.Target.from_device(device) as target:
        lowering = tvm.relax.get_default_pipeline(target)
        executable = tvm.compile(module, target, relax_pipeline=lowering)
    arrays = (x.astype(str(p.ty.dtype)) for x, p in zip(feeds.values(), module["main"].params))
    timer = tvm.relax.VirtualMachine(executable, device).time_evaluator("main", device, 1, 15)
    return timer(*(tvm.runtime.tensor(array, device) for array in arrays)).median * 1e3


def rows(name: str, device: Any) -> Iterator[tuple[Any, ...]]:
    feeds = batch_of(name)
    with tempfile.TemporaryDirectory() as folder:
        export.save(export.Network(name, torch.float32), feeds, path := Path(folder, "model.onnx"))
        source = dp.from_onnx(path)
    for title, apply in passes_by_title([feeds]).items():
        kernels, written = cost_of_module(module := apply(source))
        times = [f"{milliseconds(module, feeds, device):.1f}"] if device.exist else []
        yield title, kernels, round(written / 1e6), *times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--device", type=tvm.device, default="cuda")
    options = parser.parse_args()
    print_header("Model", "Pass", "Kernels", "MB written", *["ms"] * options.device.exist)
    for name in options.names:
        for row in rows(name, options.device):
            print_row(TITLES[name], *row)


if __name__ == "__main__":
    main()
