"""A large model's weights wait in a temporary file, and still mean what they did."""

import gc
import tempfile
import tracemalloc

import numpy as np
import pytest
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.graph import spilling

W, V = (noise(*shape) / 32 for shape in ((1024, 1001), (999, 1001)))
X = noise(2, 1024)
TEXT = "(float[2,1024] x) => (y) { h = MatMul(x, w)  y = Gemm<transB=1>(h, v) }"


@pytest.fixture(autouse=True)
def _any_model_is_large(monkeypatch):
    monkeypatch.setattr(spilling, "_LARGE_MODEL", 1)


def assert_right(model):
    want = X @ W @ V.T
    assert np.linalg.norm(model.run({"x": X})["y"] - want) < 2e-3 * np.linalg.norm(want)
    assert model.check({"x": X})


@pytest.mark.parametrize("precision", [None, "mixed", "float16"])
@pytest.mark.slow_on_relay
def test_only_tvm_holds_the_weights_of_a_compiled_model(precision):
    source, options = parse(TEXT, w=W, v=V), {"precision": precision}
    options |= {"samples": [{"x": X}]} if precision else {}
    dp.compile(source, **options)  # loads what is imported late
    tracemalloc.start()
    model = dp.compile(source, **options)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < W.nbytes / 4
    assert_right(model)


def test_with_nowhere_to_write_they_stay_in_memory(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        model = dp.compile(parse(TEXT, w=W, v=V), precision="mixed")
    assert_right(model)
