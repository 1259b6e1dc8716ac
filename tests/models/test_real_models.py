"""Public bfloat16 models, as `export.py` leaves them in the folder that MODELS names."""

import os
from pathlib import Path

import numpy as np
import pytest
from modules import dtypes_in

import tvm_dtype_passes as dp

FOLDER = Path(os.environ.get("MODELS", "build/models"))


def feeds_of(name, purpose):
    return [dict(np.load(path)) for path in sorted(FOLDER.glob(f"{name}/{purpose}_*.npz"))]


def assert_beats_pytorch(model, name, rename=dict):
    """At most a third of the error of PyTorch's own bfloat16, and the check agrees."""
    want, theirs = (
        np.array([np.load(path) for path in sorted(FOLDER.glob(f"{name}/{stem}_*.npy"))])
        for stem in ("want", "torch")
    )
    tests = list(map(rename, feeds_of(name, "test")))
    ours = np.array([output for feeds in tests for output in model.run(feeds).values()], "float64")
    assert np.linalg.norm(ours - want) <= np.linalg.norm(theirs - want) / 3
    assert "bfloat16" not in dtypes_in(model.module)
    assert model.check(tests[0]).ok


def float16_share(model):
    return np.mean([tensor.after == "float16" for tensor in model.report.tensors])


@pytest.mark.parametrize("name", ["minilm", "t5"])
def test_with_samples(name):
    model = dp.compile(FOLDER / name / "bf16.onnx", samples=feeds_of(name, "sample"))
    assert_beats_pytorch(model, name)
    assert float16_share(model) > 0.9


@pytest.mark.parametrize("name", ["minilm", "t5"])
def test_with_proofs_alone(name):
    model = dp.compile(FOLDER / name / "bf16.onnx", unproven="float32")
    assert_beats_pytorch(model, name)
    assert {t.verdict for t in model.report.tensors if t.after == "float16"} == {"proved"}


def test_the_check_finds_where_t5_overflows():
    with pytest.warns(dp.RangeWarning, match="assumed to fit"):
        model = dp.compile(FOLDER / "t5/bf16.onnx")
    check = model.check(feeds_of("t5", "test")[0])
    assert not check.ok
    assert check.first_divergence.cause == "overflow"


@pytest.mark.relax
@pytest.mark.parametrize("name", ["minilm", "t5"])
def test_through_torch_export(name):
    import torch
    from export import Network

    network, samples = Network(name, torch.bfloat16), feeds_of(name, "sample")
    program = torch.export.export(network, network.arguments(samples[0]))

    def rename(feeds):
        return dict(zip(program.graph_signature.user_inputs, map(feeds.get, network.inputs)))

    model = dp.compile(program, samples=map(rename, samples))
    assert_beats_pytorch(model, name, rename)
    assert float16_share(model) > 0.9
