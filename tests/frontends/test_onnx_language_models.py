"""The ops of onnxruntime-genai's files give what ONNX Runtime gives."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import compiled, noise
from test_onnx_microsoft import assert_same, codes, in_onnx_runtime, n_bits, node

import tvm_dtype_passes as dp

ANGLES = noise(32, 8) * 3
TABLES = np.cos(ANGLES), np.sin(ANGLES)


def attention(tokens, new, rows, *rest, total=None, packed=False, **attributes):
    """For sequences that have `tokens` in all after this step, and a past of `rows`."""
    batch = len(tokens)
    parts = np.split(noise(batch, new, 128), [64, 96], 2)
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    pasts = [None] * 2 if rows is None else list(noise(2, batch, 2, rows, 16))
    operands = [*parts, *pasts, np.int32(tokens) - 1, np.int32(total or max(tokens)), *rest]
    fed = [at for at, x in enumerate(operands[:6]) if x is not None]
    return node(
        "GroupQueryAttention", operands, "ykv", fed, num_heads=4, kv_num_heads=2, **attributes
    )


def gather(data, scales, zeros=None, indices=((3, -1), (0, 4)), **attributes):
    operands = [data, np.array(indices), noise(*scales), zeros]
    return node("GatherBlockQuantized", operands, fed=[1], block_size=16, **attributes)


def nibbles(*shape, dtype=ml_dtypes.uint4):
    return (codes(*shape) % 16).astype(dtype)


SLIDING = {"local_window_size": 3, "sliding_window_cache": 1}
CASES = {
    "prompt": attention([5, 5], 5, 0, *TABLES, do_rotary=1),
    "no past": attention([5], 5, None, packed=True, scale=0.3),
    "padded prompt": attention([5, 3], 5, 0, *TABLES, do_rotary=1),
    "token": attention([7, 4], 1, 6, *TABLES, do_rotary=1, rotary_interleaved=1),
    "second prompt": attention([9], 3, 6, *TABLES, do_rotary=1, packed=True),
    "long buffer": attention([4, 6], 1, 12),
    "window": attention([9], 3, 6, local_window_size=4),
    "sliding cache": attention([11], 2, 3, *TABLES, do_rotary=1, **SLIDING),
    "sliding cache with slack": attention([11], 4, 5, **SLIDING),
    "not causal": attention([5], 5, 0, causal=0),
    "positions": attention([7, 4], 1, 6, *TABLES, np.array([[9], [2]]), do_rotary=1),
    "first positions": attention([3], 3, 0, *TABLES, np.array([[4, 5, 6]]), do_rotary=1),
    "cap and bias": attention([9], 3, 6, None, None, None, noise(1, 4, 3, 9), softcap=1.5),
    "sink": attention([9], 3, 6, None, None, None, None, noise(4)),
    "smooth": attention([9], 3, 6, smooth_softmax=1),
    "packed rows": gather(codes(5, 24), (5, 3)),
    "packed zeros": gather(codes(5, 24), (5, 3), codes(5, 2)),
    "bytes": gather(codes(5, 32), (5, 2), codes(5, 2), bits=8),
    "two bits": gather(codes(5, 8), (5, 2), bits=2),
    "int4": gather(nibbles(5, 40, dtype=ml_dtypes.int4), (5, 3)),
    "uint4": gather(nibbles(5, 32), (5, 2), nibbles(5, 2), indices=[1, 5, -6]),
    "blocks of rows": gather(nibbles(40, 6), (3, 6), indices=[17, -1, 2], quantize_axis=0),
    "columns": gather(nibbles(32, 6), (2, 6), gather_axis=1, quantize_axis=0),
}


@pytest.mark.parametrize("case", CASES)
def test_an_op_means_what_it_does_in_onnx_runtime(case):
    model, feeds = CASES[case]
    got = [x.astype("float32") for x in dp.evaluate(model, feeds).values()]
    assert_same(got, in_onnx_runtime(model, feeds))


@pytest.mark.parametrize("case", ["packed zeros", pytest.param("int4", marks=pytest.mark.slow)])
def test_a_quantized_gather_is_compiled(case):
    model, feeds = CASES[case]
    assert_same(compiled(model)(feeds), in_onnx_runtime(model, feeds))


@pytest.mark.slow_on_relay
def test_one_compiled_model_takes_a_prompt_and_then_a_token():
    model, step = attention([7, 4], 1, 6, *TABLES, do_rotary=1, total=7)
    for info in model.graph.input[:5]:
        axis, name = (2, "past") if info.name in ("x3", "x4") else (1, "new")
        info.type.tensor_type.shape.dim[axis].dim_param = name
    run = compiled(model)
    for feeds in attention([7, 7], 7, 0)[1], step:
        assert_same(run(feeds), in_onnx_runtime(model, feeds))
    with pytest.raises(dp.Error, match="outside"):
        run(attention([7, 4], 1, 5)[1])


def test_what_unused_rows_of_a_cache_hold_does_not_matter():
    model, feeds = CASES["long buffer"]
    is_unused = np.arange(12)[:, None] >= 5
    spoiled = feeds | {name: np.where(is_unused, np.nan, feeds[name]) for name in ("x3", "x4")}
    got = [x.astype("float32") for x in dp.evaluate(model, spoiled).values()]
    assert_same(got, in_onnx_runtime(model, feeds))


def test_queries_and_keys_may_be_normalized_first():
    """ONNX Runtime does that only on a GPU."""
    weights = noise(2, 16)
    model, feeds = attention([9], 3, 6, *TABLES, *[None] * 5, *weights, do_rotary=1)
    normalized = {}
    for name, weight in zip(("x0", "x1"), weights):
        heads = feeds[name].reshape(1, 3, -1, 16)
        heads = heads / np.sqrt((heads**2).mean(3, keepdims=True) + 1e-6) * weight
        normalized[name] = heads.reshape(1, 3, -1)
    want = in_onnx_runtime(attention([9], 3, 6, *TABLES, do_rotary=1)[0], feeds | normalized)
    assert_same([x.astype("float32") for x in dp.evaluate(model, feeds).values()], want)


def test_check_does_not_let_onnx_runtime_round_to_8_bits():
    model, feeds = n_bits(4, accuracy_level=4)
    check = dp.compile(model).check(feeds)
    assert check.ok and "against NumPy and ONNX Runtime" in str(check)


def test_a_quantized_cache_is_refused():
    with pytest.raises(dp.Error, match="a quantized cache"):
        dp.from_onnx(attention([5], 5, 0, *[None] * 5, noise(1), noise(1))[0])
