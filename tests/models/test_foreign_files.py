"""Two ONNX files that others wrote, compiled once as they are, against ONNX Runtime."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import tvm_dtype_passes as dp

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SIZES = [(1, 1), (1, 4), (2, 3), (1, 12), (3, 7), (2, 33)]


def tokens(batch, length):
    """Rows of random words, each padded more than the one before."""
    ids = np.random.default_rng([batch, length]).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - 2 * np.arange(batch)[:, None]
    feeds = {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": 0 * ids}
    return {name: array.astype("int64") for name, array in feeds.items()}


def runtime(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def distance(got, want):
    assert got.shape == want.shape
    return np.linalg.norm(got.astype("float64") - want) / np.linalg.norm(want)


def test_float_model():
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    model, reference = dp.compile(path, outputs="float16"), runtime(path)
    for size in SIZES:
        got, want = model.run(tokens(*size))["last_hidden_state"], reference(tokens(*size))
        assert got.dtype == "float16"
        np.testing.assert_allclose(got, want, rtol=2**-11, atol=2e-5)


def test_quantized_model():
    """Once a single activation is quantized to the next step, the layers after it drift apart.

    So only inputs on which that never happens agree to float16's rounding. The others must stay
    within the error of the quantization itself.
    """
    path = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
    model, reference = dp.compile(path, outputs="float16"), runtime(path)
    unquantized = runtime(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    exact = 0
    for size in SIZES:
        got, want = model.run(tokens(*size))["last_hidden_state"], reference(tokens(*size))
        assert got.dtype == "float16"
        assert distance(got, want) < distance(want, unquantized(tokens(*size)))
        exact += distance(got, want) < 2**-11
    assert exact >= len(SIZES) / 2
