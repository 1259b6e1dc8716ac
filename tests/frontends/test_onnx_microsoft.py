"""ONNX Runtime's own ops give what it gives, alone and in the files that its tools write."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_models import assert_close, compiled, noise, one_node, parse
from onnxruntime.quantization import QuantFormat, quantize_dynamic

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error
from tvm_dtype_passes.backends.cpu.fusion.decomposition import expand
from tvm_dtype_passes.frontends import sources

X, W, B = noise(2, 5, 12), noise(12, 36) / 3, noise(36)
SKIP, GAMMA, BETA = X[::-1, ::-1].copy(), B[:12], B[12:24]
KEYS, VALUES, PAST = noise(2, 7, 12), noise(2, 7, 6), noise(2, 2, 3, 2, 4)
PADDING = np.int32([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
IDS = np.int32([[3, 0, 8, 1, 1], [2, 7, 5, 4, 6]])
SCALE, ZERO = np.float32(0.01), np.uint8(120)
TABLES = [noise(9, 12), noise(10, 12), noise(2, 12)]


def codes(*shape, dtype="uint8"):
    """Signed ones are small, since ONNX Runtime's sums of two saturate on some CPUs."""
    low, high = (0, 256) if dtype == "uint8" else (-64, 64)
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


QUANTIZED_TABLES = [codes(*table.shape) for table in TABLES]


def node(op_type, operands, outputs="y", fed=(0,), **attributes):
    """A model and its feeds. A dash among the `outputs` leaves one out."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    arrays = {name: np.asarray(x) for name, x in zip(names, operands) if name}
    feeds = {names[at]: arrays.pop(names[at]) for at in fed}
    results = [name.strip("-") for name in outputs]
    model = one_node(op_type, feeds, arrays, inputs=names, outputs=results, **attributes)
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feeds


def in_onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(got, want):
    """Both sides round sums of terms that are about as large as the largest result."""
    assert [x.dtype for x in got] == [x.dtype for x in want]
    assert_close(got, want, atol=[2e-6 * abs(x).max() for x in want])


def n_bits(bits, depth=40, columns=7, zeros=None, bias=None, dtype="float32", **attributes):
    blocks = -(-depth // 16)
    points = {
        None: None,
        "packed": codes(columns, -(-blocks * bits // 8)),
        "float": noise(columns, blocks) + 5,
    }[zeros]
    weights = codes(columns, blocks, 2 * bits), noise(columns, blocks, dtype=dtype), points
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 16}
    operands = [noise(2, 3, depth, dtype=dtype), *weights, None, bias]
    return node("MatMulNBits", operands, **sizes | attributes)


def attention(*rest, outputs="y", **attributes):
    fed = [0, *(at for at, x in enumerate(rest, 3) if x is not None)]
    return node("Attention", [X, W, B, *rest], outputs, fed, num_heads=3, **attributes)


def multi_head(*rest, outputs="y", **attributes):
    return node("MultiHeadAttention", [X, *rest], outputs, num_heads=3, **attributes)


def rotary(x, at, half, **attributes):
    tables = np.cos(noise(9, half)), np.sin(noise(9, half))
    return node("RotaryEmbedding", [x, np.int64(at), *tables], fed=(0, 1), **attributes)


CASES = {
    "gelu": node("Gelu", [X]),
    "bias gelu": node("BiasGelu", [X, GAMMA]),
    "fast gelu": node("FastGelu", [X]),
    "fast gelu with a bias": node("FastGelu", [X, GAMMA]),
    "quick gelu": node("QuickGelu", [X]),
    "silu": node("QuickGelu", [X], alpha=1.0),
    "skip": node("SkipLayerNormalization", [X, SKIP, GAMMA, BETA, B[24:]], "y--s", epsilon=0.1),
    "a shared skip": node("SkipLayerNormalization", [X, SKIP[0], GAMMA]),
    "skip rms": node("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA, BETA], "y--s"),
    "embed": node(
        "EmbedLayerNormalization", [IDS, PADDING, *TABLES, GAMMA, BETA, PADDING], "yms", (0, 1, 7)
    ),
    "embed at positions": node(
        "EmbedLayerNormalization", [IDS, None, *TABLES[:2], None, GAMMA, BETA, None, IDS[:1]], "ym"
    ),
    "quantized embed": node(
        "QEmbedLayerNormalization",
        [IDS, PADDING, *QUANTIZED_TABLES, *codes(3, 12)[:2], PADDING, *abs(noise(5)), *codes(5)],
        "ym",
    ),
    "rotary": rotary(X, IDS, 2),
    "rotary from an offset": rotary(noise(2, 3, 5, 4), [3], 2, interleaved=1),
    "partly rotary": rotary(X, IDS, 2, num_heads=2, rotary_embedding_dim=4),
    "matmul": node("FusedMatMul", [X, KEYS], alpha=0.3, transB=1),
    "matmul of a vector": node("FusedMatMul", [X, GAMMA], transB=1),
    "matmul by one matrix": node("FusedMatMul", [X, W[:5]], transA=1),
    "matmul of batches": node(
        "FusedMatMul",
        [noise(4, 2, 3, 5), noise(4, 2, 3, 6)],
        transA=1,
        transBatchA=1,
        transBatchB=1,
    ),
    "gemm": node("FusedGemm", [X[0], W, B], activation="Relu", beta=2.0),
    "leaky gemm": node(
        "FusedGemm", [X[0], W.T], activation="LeakyRelu", activation_alpha=0.2, transB=1
    ),
    "integers": node(
        "MatMulIntegerToFloat", [codes(2, 5, 12), codes(12, 36), SCALE, B, ZERO, codes(36), B]
    ),
    "dynamic": node("DynamicQuantizeMatMul", [X, codes(12, 36, dtype="int8"), SCALE, None, B]),
    "4 bits": n_bits(4, bias=B[:7]),
    "4 bits with zero points": n_bits(4, zeros="packed"),
    "4 bits with float zero points": n_bits(4, zeros="float"),
    "4 bits, too many to fold": n_bits(4, depth=200, columns=400, zeros="packed"),
    "2 bits": n_bits(2, depth=80, zeros="packed"),
    "8 bits": n_bits(8),
    "attention": attention(scale=0.7),
    "attention to some keys": attention(PADDING, mask_filter_value=-2.0),
    "attention in pairs": attention((noise(2, 5, 5) > -1).astype("int32"), None, noise(1, 3, 5, 5)),
    "attention up to ends": attention(np.int32([5, 2])),
    "attention from starts": attention(np.int32([5, 4, 2, 0])),
    "causal attention": attention(PADDING[1:].repeat(2, 0), unidirectional=1),
    "attention to a past": attention(None, PAST, outputs="yp", unidirectional=1),
    "attention of two widths": attention(qkv_hidden_sizes=[9, 9, 18]),
    "quantized attention": node(
        "QAttention",
        [codes(2, 5, 12), codes(12, 36), B, SCALE, abs(B) / 300, PADDING, ZERO, codes(36)],
        num_heads=3,
    ),
    "heads": multi_head(KEYS, VALUES, B[:30], np.int32([7, 3]), noise(2, 1, 5, 7)),
    "heads from a cache": multi_head(noise(2, 3, 7, 4), noise(2, 3, 7, 4) + 1, B),
    "heads with a past": multi_head(
        SKIP, -X, B, None, None, *PAST, outputs="ykv", unidirectional=1
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_on_relay
def test_an_op(case):
    model, feeds = CASES[case]
    assert_same(compiled(model)(feeds), in_onnx_runtime(model, feeds))


def test_float16_is_rounded_once():
    model, feeds = n_bits(4, depth=208, columns=400, dtype="float16")
    assert_same(compiled(model)(feeds), in_onnx_runtime(model, feeds))


@pytest.mark.slow_on_relay
def test_attention_of_any_size():
    mask = np.concatenate([np.ones((2, 2), "int32"), PADDING], 1)
    model, feeds = attention(mask, PAST, outputs="yp", unidirectional=1)
    names = [["batch", "new"], ["batch", "total"], [None, "batch", None, "past"]]
    for info, symbols in zip(model.graph.input, names):
        for dim, symbol in zip(info.type.tensor_type.shape.dim, symbols):
            if symbol:
                dim.dim_param = symbol
    run, step = compiled(model), {"x0": X[:1, :1], "x3": mask[:1, :3], "x4": PAST[:, :1]}
    for fed in feeds, step:
        assert_same(run(fed), in_onnx_runtime(model, fed))
    with pytest.raises(dp.Error, match="must have the shape"):
        run(feeds | {"x3": PADDING})


@pytest.mark.parametrize(
    "case, cause",
    [
        (attention(do_rotary=1), "do_rotary=1 is not supported"),
        (attention(rotary_embedding_dim=32), "the attribute 'rotary_embedding_dim' is not"),
        (attention(None, None, None, np.int32(2)), "over 6 inputs"),
        (attention(np.ones((2, 1, 5, 5), "int32")), "a mask of the rank 4"),
        (attention(np.ones(8, "int32")), r"must have the shape \(2,\)"),
        (attention(scale=1), "'scale' must be of the type float"),
        (node("Attention", [X, W]), "'num_heads' is missing"),
        (multi_head(), "without its key"),
        (multi_head(KEYS, VALUES, unidirectional=1), "as many keys as its 5 queries"),
        (multi_head(KEYS, VALUES, outputs="y--q"), "output 3, 'q', is not supported"),
        (node("SkipLayerNormalization", [X, X, GAMMA], "ym"), "output 1, 'm', is not"),
        (node("FusedGemm", [X[0], W], activation="Elu"), "'Elu' is not one of"),
        (n_bits(4, K=100), "is not 49 x 8 bytes"),
        (node("FusedMatMul", [X, GAMMA[:5]], transA=1), "transA with a vector"),
        (n_bits(3), "bits=3"),
        (n_bits(4, weight_prepacked=1), "prepacked"),
        (node("MatMulNBits", [X, X, X, None, IDS], K=1, N=1, block_size=16), "g_idx"),
        (rotary(X, IDS, 2, scale=2.0), "scale=2.0"),
        (node("MoE", [X]), r"unsupported ops are 'com\.microsoft\.MoE'"),
    ],
)
def test_what_is_not_implemented_is_refused(case, cause):
    with pytest.raises(dp.Error, match=cause):
        dp.from_onnx(case[0])


LAYER = """(float[1,n,256] x) => (float[1,n,256] y) {
    t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  scaled = Div(s, width)  p = Softmax(scaled)
    mixed = MatMul(p, x)  total = Add(x, mixed)  h = LayerNormalization(total, gamma, beta)
    up = MatMul(h, w)  biased = Add(up, b)
    z = Div(biased, root)  e = Erf(z)  f = Add(e, one)  g = Mul(biased, f)  gelu = Mul(g, half)
    y = MatMul(gelu, v)
}"""
FEEDS = {"x": noise(1, 6, 256)}


def layer():
    numbers = {"width": 256, "root": 2**0.5, "one": 1, "half": 0.5}
    vectors = {"gamma": noise(256), "beta": noise(256)[::-1], "b": noise(320)}
    weights = {"w": noise(256, 320) / 16, "v": noise(320, 256) / 16}
    return parse(LAYER, **{k: np.float32(x) for k, x in (numbers | vectors | weights).items()})


def optimized(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "optimized.onnx")


def in_4_bits(form):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(layer(), block_size=32, quant_format=form)
    quantizer.process()
    return quantizer.model.model


def in_8_bits(folder):
    quantize_dynamic(layer(), folder / "int8.onnx", reduce_range=True)
    return onnx.load(folder / "int8.onnx")


FILES = {
    "BiasGelu": lambda folder: optimized(layer(), folder),
    "MatMulNBits": lambda folder: optimized(in_4_bits(QuantFormat.QOperator), folder),
    "DequantizeLinear": lambda folder: in_4_bits(QuantFormat.QDQ),
    "DynamicQuantizeMatMul": lambda folder: optimized(in_8_bits(folder), folder),
}


@pytest.mark.parametrize("op_type", FILES)
@pytest.mark.slow_on_relay
def test_a_file_that_onnx_runtime_wrote(op_type, tmp_path):
    model = FILES[op_type](tmp_path)
    assert op_type in {node.op_type for node in model.graph.node}
    (want,) = in_onnx_runtime(model, FEEDS)
    (got,) = compiled(model)(FEEDS)
    # The last bit of an activation may move it by a whole step of 8 bits.
    assert relative_error(got, want) < (5e-3 if op_type == "DynamicQuantizeMatMul" else 2e-6)
    coded = [node for node in expand(sources.read(model)).walk() if node.op == "quantized_matmul"]
    assert len(coded) == (2 if op_type in ("MatMulNBits", "DequantizeLinear") else 0)


@pytest.mark.parametrize("op_type", FILES)
@pytest.mark.slow_on_relay
def test_such_a_file_in_mixed_precision(op_type, tmp_path):
    model = FILES[op_type](tmp_path)
    converted = dp.to_onnx(model, precision="mixed", keep_io=True)
    onnx.checker.check_model(converted, full_check=True)
    (want,) = in_onnx_runtime(model, FEEDS)
    ours = dp.compile(model, precision="mixed").run(FEEDS).values()
    results = in_onnx_runtime(converted, FEEDS), ours
    allowed = 1e-2 if op_type == "DynamicQuantizeMatMul" else 1.5e-3
    assert max(relative_error(got, want) for (got,) in results) < allowed


@pytest.mark.parametrize("case", CASES)
def test_each_op_stays_valid_in_a_converted_file(case):
    model, feeds = CASES[case]
    converted = dp.to_onnx(model, precision="mixed", keep_io=True)
    pairs = zip(in_onnx_runtime(converted, feeds), in_onnx_runtime(model, feeds), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 1.5e-3


def test_an_attention_in_float16_only_stays_one_node():
    model, feeds = attention()
    converted = dp.to_onnx(model, precision="float16", samples=[feeds])
    assert [node.op_type for node in converted.graph.node] == ["Attention"]
    halves = {name: x.astype("float16") for name, x in feeds.items()}
    (got,), (want,) = in_onnx_runtime(converted, halves), in_onnx_runtime(model, feeds)
    assert got.dtype == "float16" and relative_error(got, want) < 3e-3
