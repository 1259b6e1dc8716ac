"""Public models, as `benchmarks/export.py` leaves them in the folder that MODELS names."""

import functools
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from figures import (
    bfloat16_reference,
    error_of,
    feeds_in,
    in_onnx_runtime,
    on_a_device,
    pytorch_error,
    saved,
)
from modules import GPU_TARGETS, build_for, dtypes_in
from onnxruntime.transformers.float16 import convert_float_to_float16

import tvm_dtype_passes as dp
from tvm_dtype_passes import tvm_ir

FOLDER = Path(os.environ.get("MODELS", "build/models"))
# The least share of the activations that proofs make float16, for each source. T5's residual stream
# has no bound, and the float32 steps of its written-out norms count where the source is float32.
LEAST_SHARES = {
    ("minilm", "bf16"): 0.9,
    ("minilm", "fp32"): 0.9,
    ("minilm", "torch"): 0.9,
    ("t5", "bf16"): 0.75,
    ("t5", "fp32"): 0.58,
    ("t5", "torch"): 0.7,
}


@pytest.fixture(params=["minilm", "t5"])
def folder(request):
    return FOLDER / request.param


reference = functools.cache(bfloat16_reference)


@functools.lru_cache(1)
def legalized(folder):
    return dp.pipeline()(dp.from_onnx(folder / "bf16.onnx"))


def float16_products(module):
    """The share of the products whose operands are both float16."""
    products = (node for node in tvm_ir.read(module).walk() if node.kind == "product")
    return np.mean([{value.dtype for value in node.inputs} == {"float16"} for node in products])


def assert_right(model, folder, want, rename=dict):
    """The error is at most a third of that of PyTorch's own bfloat16."""
    tests = list(map(rename, feeds_in(folder, "test")))
    got = [output for feeds in tests for output in model.run(feeds).values()]
    assert error_of(got, want) <= pytorch_error(folder) / 3
    assert all(map(model.check, tests))
    assert "bfloat16" not in dtypes_in(model.module)
    assert model.report.weights.narrow_share >= 0.99


def assert_proved_and_cheap(report, least_share):
    assert {tensor.verdict for tensor in report.tensors if tensor.after == "float16"} == {"proved"}
    assert report.activations.narrow / report.activations.total >= least_share
    assert report.runtime_scales == ()
    assert {product.operands for product in report.products} == {"float16"}


@pytest.mark.filterwarnings("error::tvm_dtype_passes.RangeWarning")
def test_with_no_options(folder):
    model = dp.compile(folder / "bf16.onnx")
    assert_right(model, folder, reference(folder))
    assert_proved_and_cheap(model.report, LEAST_SHARES[folder.name, "bf16"])
    assert float16_products(model.module) == 1


@pytest.mark.filterwarnings("error::tvm_dtype_passes.RangeWarning")
def test_mixed_precision_with_no_samples(folder):
    path, tests = folder / "fp32.onnx", feeds_in(folder, "test")
    report = dp.explain(path, precision="mixed")
    module = dp.pipeline(precision="mixed")(dp.from_onnx(path))
    assert_proved_and_cheap(report, LEAST_SHARES[folder.name, "fp32"])
    assert float16_products(module) == 1
    assert report.weights.bytes_after <= 0.51 * report.weights.bytes_before
    assert report.outputs == {"output": "float32"}
    assert report.seeded_error < 0.01
    assert error_of(on_a_device(module, tests), in_onnx_runtime(path, tests)) < 0.003


@pytest.mark.parametrize("target", [name for name in GPU_TARGETS if name != "webgpu"])
def test_it_builds_for_a_gpu(folder, target):
    """WebGPU cannot take their token ids, which are int64."""
    assert build_for(legalized(folder), target) is not None


def test_trusting_the_samples(folder):
    model = dp.compile(folder / "bf16.onnx", samples=feeds_in(folder, "sample"), unproven="float16")
    assert_right(model, folder, reference(folder))
    assert float16_products(model.module) >= 0.9
    assert np.mean([tensor.after == "float16" for tensor in model.report.tensors]) >= 0.85


def test_the_check_finds_where_t5_overflows():
    """ONNX Runtime's converter renames each dtype, and `compile` with no options keeps that."""
    renamed = convert_float_to_float16(onnx.load(FOLDER / "t5/fp32.onnx"), keep_io_types=True)
    model = dp.compile(renamed)
    check = model.check(feeds_in(FOLDER / "t5", "test")[0])
    assert not check.ok
    assert check.first_divergence.cause == "overflow"


def test_through_torch_export(folder):
    import torch
    from export import Network

    network, samples = Network(folder.name, torch.bfloat16), feeds_in(folder, "sample")
    program = torch.export.export(network, network.arguments(samples[0]))

    def rename(feeds):
        return dict(zip(program.graph_signature.user_inputs, map(feeds.get, network.inputs)))

    model = dp.compile(program)
    assert_right(model, folder, saved(folder, "want"), rename)
    assert_proved_and_cheap(model.report, LEAST_SHARES[folder.name, "torch"])
