"""The promise of the default plan: it is cheap, nothing overflows, and what is sensitive stays."""

import numpy as np
import pytest
import tvm
from blocks import BLOCKS, WIDTH, stack
from modules import nodes_in, run_stock
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes import tvm_ir
from tvm_dtype_passes.analysis.simulation import relative_error
from tvm_dtype_passes.passes import planner


def f32(numbers):
    return np.asarray(numbers, "float32")


@pytest.fixture
def rules_alone(monkeypatch):
    """Without the measurement, which could hide a rule that fails."""
    monkeypatch.setattr(planner, "BUDGET_ON_A_SEEDED_FEED", None)


def as_a_module(source):
    return dp.pipeline(precision="mixed")(dp.from_onnx(source))


def as_a_file(source):
    return dp.to_onnx(source, precision="mixed")


routes = pytest.mark.parametrize("route", [as_a_module, as_a_file])


def on_a_device(model, **feeds):
    return dp.evaluate(model, feeds, rounded=True)["y"]


@routes
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))]
)
def test_a_deep_stack_is_right_on_feeds_of_any_size(route, seed, rules_alone):
    rng = np.random.default_rng(seed)
    kinds = [list(BLOCKS)[seed]] * 8 if seed < len(BLOCKS) else rng.choice(list(BLOCKS), 10)
    source = stack(kinds, seed)
    planned, exact = route(source), dp.from_onnx(source)
    for exponent in -30, -12, -3, 0, 3, 6, 15, 30:
        x = f32(rng.normal(size=(8, WIDTH)) * 10.0**exponent)
        want = dp.evaluate(exact, {"x": x})["y"]
        error = np.abs(on_a_device(planned, x=x) - want).max()
        # A norm's result counts as of size 1, even where its operand lies far below its epsilon.
        # And float32 itself cannot square the largest feeds.
        if exponent < 30 or set(kinds) == {"residual"}:
            assert error <= 0.02 * np.abs(want).max() + 1e-4, (kinds, exponent)


@pytest.mark.parametrize("kind", ["attention", "gated", "post-norm"])
def test_a_transformer_needs_no_run_time_scale(kind):
    report = dp.explain(stack([kind] * 6, embedded=True), precision="mixed")
    assert {(product.operands, product.scaled) for product in report.products} == {
        ("float16", False)
    }


@pytest.mark.slow_on_relay
def test_a_residual_block_needs_one_scale_at_most():
    source, x = stack(["residual"] * 6), noise(8, WIDTH) * f32(1e20)
    module = as_a_module(source)
    assert {v.dtype for node in nodes_in(module, "matmul") for v in node.inputs} == {"float16"}
    assert 0 < len(nodes_in(module, "max")) <= 6
    assert relative_error(*run_stock(module, x), dp.evaluate(source, {"x": x})["y"]) < 3e-3


def log_mel():
    angles = np.outer(np.arange(64), np.arange(33)) * np.pi / 32
    body = """a = MatMul(x, cos)  b = MatMul(x, sin)  c = Mul(a, a)  d = Mul(b, b)  p = Add(c, d)
        m = MatMul(p, bank)  f = Max(m, least)  y = Log(f)"""
    constants = {"cos": np.cos(angles), "sin": np.sin(angles), "bank": np.eye(33), "least": 1e-10}
    tone = np.sin(np.arange(64) * np.pi / 4) + noise(2, 64) / 1e3
    return body, tone, constants, 0.01


# A body, its feed, its constants, and the error that any element may have.
SENSITIVE = {
    "positions beside a mask": (
        "t = Tanh(x)  s = Add(t, bias)  y = Softmax(s)",
        noise(80, 80),
        {"bias": np.where(np.tri(80) > 0, np.arange(80) * 40.1, -3e38) + noise(80, 80)},
        2e-3,
    ),
    "real numbers beside a sentinel": (
        "at = ArgMax<keepdims=0>(x)  y = Gather(table, at)",
        noise(100, 9),
        {"table": np.where(np.eye(100, 64) > 0, -1e30, 1 + noise(100, 64) / 8)},
        1e-3,
    ),
    "a class id": (
        "at = ArgMax<keepdims=0>(x)  y = Gather(labels, at)",
        noise(5000, 9),
        {"labels": np.arange(5000) * 3 + 1},
        0,
    ),
    "a log-mel spectrum": log_mel(),
    "a local variance": (
        "s = Mul(x, x)  a = MatMul(s, box)  m = MatMul(x, box)  b = Mul(m, m)  y = Sub(a, b)",
        200 + noise(4, 72),
        {"box": np.full((72, 72), 1 / 72)},
        0.05,
    ),
    "a bias that takes the year off": (
        "h = MatMul(x, w)  y = Add(h, bias)",
        2020 + noise(4, 72),
        {"w": noise(72, 72), "bias": -2020 * noise(72, 72).sum(0)},
        0.05,
    ),
    "a batch norm that takes the year off": (
        "h = MatMul(x, w)  y = BatchNormalization(h, one, one, mean, one)",
        2020 + noise(4, 72),
        {"w": noise(72, 72), "mean": 2020 * noise(72, 72).sum(0), "one": np.ones(72)},
        0.05,
    ),
    "an instance norm of filtered heights": (
        "c = Conv(x, w)  y = InstanceNormalization(c, one, one)",
        1000 + noise(1, 8, 16, 16),
        {"w": noise(64, 8, 3, 3), "one": np.ones(64)},
        5e-3,
    ),
    "a norm along time of mixed readings": (
        "h = MatMul(x, w)  t = Transpose(h)  y = LayerNormalization(t, one)",
        1000 + noise(40, 72),
        {"w": noise(72, 72), "one": np.ones(40)},
        5e-3,
    ),
    "the same, with as many steps as channels": (
        "h = MatMul(x, w)  t = Transpose(h)  y = LayerNormalization(t, one)",
        1000 + noise(1, 72) + noise(72, 72).T[::-1],
        {"w": noise(72, 72), "one": np.ones(72)},
        5e-3,
    ),
    "a norm of heights that were joined, filtered and activated": (
        "j = Concat<axis=1>(x, x)  c = Conv(j, w)  r = LeakyRelu(c)  "
        "y = InstanceNormalization(r, one, one)",
        1000 + noise(1, 4, 16, 16),
        {"w": noise(64, 8, 3, 3), "one": np.ones(64)},
        5e-3,
    ),
    "a norm of smoothed readings": (
        "h = MatMul(x, w)  y = LayerNormalization(h, one)",
        1000 + noise(4, 72),
        {"w": np.eye(72) + 1 / 72, "one": np.ones(72)},
        5e-3,
    ),
    "a softmax along time of mixed readings": (
        "h = MatMul(x, w)  y = Softmax<axis=0>(h)",
        1000 + noise(40, 72),
        {"w": noise(72, 72) / 8},
        1e-3,
    ),
    "the peak of filtered readings": (
        "h = MatMul(x, w)  y = ArgMax<axis=0>(h)",
        1000 + noise(40, 72),
        {"w": noise(72, 72) / 8},
        0,
    ),
    "filters that sum to zero": (
        "c = Conv(x, w)  r = Relu(c)  y = GlobalAveragePool(r)",
        1000 + noise(1, 8, 16, 16),
        {"w": noise(64, 8, 3, 3) - noise(64, 8, 3, 3).mean((1, 2, 3), keepdims=True)},
        0.01,
    ),
    "a layer that standardizes ratios near 1": (
        "h = MatMul(x, w)  y = Add(h, bias)",
        1 + noise(4, 72) / 1000,
        {"w": noise(72, 72) * 100, "bias": -100 * noise(72, 72).sum(0)},
        5e-3,
    ),
    "the chance of many steps": (
        "t = Tanh(x)  a = Add(t, eight)  s = Sigmoid(a)  y = ReduceProd(s)",
        noise(2000),
        {"eight": 8},
        2e-3,
    ),
    "the angle between near rows": (
        "n = LayerNormalization(x, gain)  t = Transpose(n)  c = MatMul(n, t)  y = Acos(c)",
        noise(1, 64) + noise(8, 64) / 50,
        {"gain": np.full(64, 0.12499)},
        1e-4,
    ),
    "a tangent near its pole": (
        "n = LayerNormalization(x, gain)  t = Tanh(n)  a = Mul(t, right)  y = Tan(a)",
        np.linspace(-3, 3, 32),
        {"gain": np.full(32, 2), "right": 1.57},
        0.02,
    ),
    "a norm of clipped readings": (
        "c = Clip(x, low, high)  y = LayerNormalization(c, gain)",
        300 + noise(4, 64),
        {"low": 0, "high": 400, "gain": np.ones(64)},
        2e-3,
    ),
    "an outlier in another block": (
        "h = MatMul(x, w)  r = Relu(h)  z = MatMul(r, w)  y = Mul(z, second)",
        np.where(np.arange(64), noise(4, 64), 1e20),
        {"w": noise(64, 64) * np.kron(np.eye(2), np.ones((32, 32))), "second": np.arange(64) > 31},
        0.05,
    ),
    "a marker of no data that a relu drops": (
        "c = Conv(x, blur)  r = Relu(c)  y = GlobalAveragePool(r)",
        np.where(np.eye(16, 16, 15), -3e30, noise(1, 8, 16, 16)),
        {"blur": np.abs(noise(8, 8, 3, 3)) / 8},
        2e-3,
    ),
    "an exponential less one": (
        "t = Tanh(x)  a = Mul(t, small)  e = Exp(a)  y = Add(e, minus_one)",
        noise(32),
        {"small": 1e-3, "minus_one": -1},
        1e-6,
    ),
}


@routes
@pytest.mark.parametrize(("body", "x", "constants", "atol"), SENSITIVE.values(), ids=SENSITIVE)
def test_what_magnifies_rounding_stays_right(route, body, x, constants, atol, rules_alone):
    constants = {name: f32(array) for name, array in constants.items()}
    source = parse(f"(float{list(x.shape)} x) => (y) {{ {body} }}", **constants)
    want = dp.evaluate(source, {"x": f32(x)})["y"]
    np.testing.assert_allclose(on_a_device(route(source), x=f32(x)), want, 1e-7, atol)


@routes
@pytest.mark.parametrize("layer", ["MatMul(f, w)", "Mul(f, gain)"])
def test_readings_that_come_as_integers_may_have_an_offset_too(route, layer, rules_alone):
    body = f"f = Cast<to=1>(x)  h = {layer}  t = Transpose(h)  y = LayerNormalization(t, one)"
    constants = {"w": noise(72, 72), "gain": f32(0.01), "one": np.ones(40, "float32")}
    source = parse(f"(uint8[40,72] x) => (y) {{ {body} }}", **constants)
    x = (240 + noise(40, 72)).astype("uint8")
    want = dp.evaluate(source, {"x": x})["y"]
    assert relative_error(on_a_device(route(source), x=x), want) < 2e-3


@pytest.mark.parametrize("activation", ["Clip(h, zero, six)", "PRelu(h, six)", "Max(h, zero)"])
def test_an_offset_is_followed_no_further_than_the_first_layer(activation, rules_alone):
    body = f"h = MatMul(x, w)  a = {activation}  s = MatMul(a, v)  y = Softmax<axis=0>(s)"
    constants = {"w": noise(72, 72), "v": noise(72, 64), "zero": f32(0), "six": f32(6)}
    source = parse(f"(float[8,72] x) => (y) {{ {body} }}", **constants)
    report = dp.explain(source, precision="mixed")
    assert {tensor.after for tensor in report.tensors if tensor.name in "wv"} == {"float16"}


@routes
def test_a_marker_of_no_data_spoils_only_its_neighbours(route):
    source = parse("(float[1,2,12,12] x) => (y) { y = Conv(x, w) }", w=noise(4, 2, 3, 3))
    x = noise(1, 2, 12, 12)
    x[0, 0, 0, 0] = -1e37
    got, want = on_a_device(route(source), x=x), dp.evaluate(source, {"x": x})["y"]
    assert relative_error(got[..., 1:, 1:], want[..., 1:, 1:]) < 1e-3


@routes
def test_a_model_that_magnifies_rounding_is_found_by_measuring(route):
    rng = np.random.default_rng(0)
    weights = {f"w{at}": f32(rng.normal(size=(48, 48)) / 1.5) for at in range(16)}
    lines = (f"a{at} = MatMul(h{at}, w{at})  h{at + 1} = Tanh(a{at})" for at in range(16))
    text = f"(float[8,48] x) => (y) {{ h0 = Neg(x)  {'  '.join(lines)}  y = Neg(h16) }}"
    source, x = parse(text, **weights), noise(8, 48)
    assert relative_error(on_a_device(route(source), x=x), dp.evaluate(source, {"x": x})["y"]) < 0.1


def test_a_cache_is_float16_unless_the_boundary_is_kept():
    text = """(int64[n] ids, float[m,32] keys) => (y, all) {
        e = Gather(table, ids)  h = LayerNormalization(e, gain)  k = MatMul(h, w)
        all = Concat<axis=0>(keys, k)  t = Transpose(all)  y = MatMul(h, t)
    }"""
    source = parse(text, table=noise(9, 32), gain=noise(32), w=noise(32, 32) / 6)
    report = dp.explain(source, precision="mixed")
    assert (report.inputs["keys"], report.outputs) == (
        "float16",
        {"y": "float32", "all": "float16"},
    )
    assert dp.explain(source, precision="mixed", keep_io=True).inputs["keys"] == "float32"


@pytest.mark.relax
def test_cublas_finds_each_product_with_its_bias():
    from tvm.relax.backend.cuda.cublas import partition_for_cublas

    module = partition_for_cublas(as_a_module(stack(["post-norm"] * 3, embedded=True)))
    assert str(module["main"]).count("fused_relax_matmul_relax_add_relax_nn_gelu_cublas(") == 3


@pytest.mark.relax
def test_a_gpu_gives_a_guarded_pool_one_thread_for_each_pixel():
    text = "(float[1,8,64,64] x) => (y) { y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }"
    module = dp.WidenOps()(dp.from_onnx(parse(text)))
    assert tvm_ir.read(dp.WidenOps()(module)).main.outputs[0].shape == (1, 8, 32, 32)
    names = [name.name_hint for name in tvm.relax.get_pipeline("zero")(module).functions]
    assert not [name for name in names if name.startswith("fused") and "pool" in name]


@pytest.mark.parametrize(
    "angle, dtype",
    [("Mul(n, style)", "float16"), ("CumSum(n, zero)", "float32")],
    ids=["snake", "phase"],
)
def test_only_a_growing_angle_keeps_the_layers_before_it_in_float32(angle, dtype, rules_alone):
    body = f"h = MatMul(x, w)  n = LayerNormalization(h, gain)  a = {angle}  y = Sin(a)"
    constants = {"w": noise(96, 96), "gain": np.ones(96, "float32"), "zero": np.array(0)}
    source = parse(f"(float[m,96] x, float[96] style) => (y) {{ {body} }}", **constants)
    report = dp.explain(source, precision="mixed")
    assert {tensor.name: tensor.after for tensor in report.tensors}["w"] == dtype


def normalized_convolutions(size):
    norm = "InstanceNormalization(c{0}, gain, shift)"
    layers = (f"c{n} = Conv(x{n}, w{n}, shift)  x{n + 1} = {norm.format(n)}" for n in range(3))
    text = f"(float[1,16,{size},{size}] x0) => (y) {{ {'  '.join(layers)}  y = Relu(x3) }}"
    weights = {f"w{n}": noise(16, 16, 1, 1) * 30**n for n in range(3)}  # the last needs a scale
    return parse(text, **weights, gain=1 + noise(16) / 8, shift=noise(16))


@pytest.mark.parametrize("size", [8, 264], ids=["short sums", "long sums"])
def test_a_convolution_is_stored_in_float16_for_the_norm_after_it(size, rules_alone):
    source, feeds = normalized_convolutions(size), {"x0": noise(1, 16, size, size) * 1e4}
    report = dp.explain(dp.from_onnx(source), precision="mixed")
    assert {tensor.name: tensor.after for tensor in report.tensors}["c1"] == "float16"
    want = dp.evaluate(source, feeds)["y"]
    assert relative_error(*run_stock(as_a_module(source), *feeds.values()), want) < 2e-3


@pytest.mark.relax
@pytest.mark.parametrize("size", [8, 264], ids=["short sums", "long sums"])
def test_relax_stores_only_the_deviations_of_a_norm(size):
    from costs import cost_of_module

    source = normalized_convolutions(size)
    float32, mixed = map(cost_of_module, (dp.from_onnx(source), as_a_module(source)))
    assert float32.bytes_written < 9.5 * 16 * size**2 * 4  # three tensors for each layer
    assert float32.bytes_written - mixed.bytes_written > 3.9 * 16 * size**2 * 2  # four are halved


def test_filters_that_sum_to_zero_lose_none_of_a_bfloat16_input():
    """A file's run-time scale is no power of two, so it would round what bfloat16 holds."""
    weight = np.sign(noise(72, 72))
    weight = np.concatenate([weight, -weight]).astype("bfloat16")
    source = parse("(bfloat16[4,144] x) => (y) { y = MatMul(x, w) }", w=weight)
    x = (1000 + 4 * noise(4, 144)).astype("bfloat16")
    want = f32(x) @ f32(weight)
    assert relative_error(on_a_device(dp.to_onnx(source), x=f32(x)), want) < 1e-3
