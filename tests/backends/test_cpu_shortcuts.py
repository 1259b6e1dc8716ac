"""The faster ways to the same numbers: Winograd, loops as one kernel, and shared memory."""

import numpy as np
import pytest
from cpu_programs import kernels_in
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error
from tvm_dtype_passes.backends.cpu.fusion import winograd


def compiled_and_exact(source, feeds):
    compiled = dp.compile(source)
    return compiled, list(compiled.run(feeds).values()), list(dp.evaluate(source, feeds).values())


def assert_near(got, want, bound=1e-6):
    assert max(map(relative_error, got, want)) < bound


def large_conv(batch, size, pads):
    text = f"""(float[{batch},64,{size},{size + 2}] x) => (y) {{
        c = Conv<pads={pads}>(x, w, b)  y = Tanh(c)
    }}"""
    return parse(text, w=noise(72, 64, 3, 3) / 24, b=noise(72))


@pytest.mark.parametrize(("batch", "size", "pads"), [(1, 14, [1] * 4), ("n", 16, [0, 2, 0, 0])])
@pytest.mark.slow_on_relay
def test_winograd_is_as_near_as_float32_sums_are(batch, size, pads):
    source, feeds = (
        large_conv(batch, size, pads),
        {"x": noise(1 + (batch == "n"), 64, size, size + 2)},
    )
    compiled, got, want = compiled_and_exact(source, feeds)
    assert any(winograd.suits(node) for node in compiled._final.walk() if node.op == "conv")
    np.testing.assert_allclose(got, want, rtol=0, atol=5e-6)
    assert compiled.check(feeds).ok


def test_winograd_lets_no_outlier_out_of_its_windows():
    x = noise(1, 64, 14, 16)
    x[0, 3, 4, 5], x[0, 9, 11, 2] = np.nan, 1e30
    _, got, want = compiled_and_exact(large_conv(1, 14, [1] * 4), {"x": x})
    np.testing.assert_allclose(got, want, rtol=0, atol=5e-6)


def test_winograd_gives_the_direct_sum_of_special_values():
    w, x = noise(64, 64, 3, 3) / 24, noise(1, 64, 14, 16)
    w[:, 5], w[:, 6, 0] = 0, 0  # an unused channel, and one with an unused row of taps
    x[0, 5], x[0, 6, 9, 9] = -3e38, 1e30
    x[0, 0, 2, 2], x[0, 1, 3, 3], x[0, 2, 13, 0], x[0, 3, 0, 15] = np.inf, -np.inf, np.nan, np.inf
    text = "(float[1,64,14,16] x) => (y) { c = Conv<pads=[1,1,1,1]>(x, w)  y = Tanh(c) }"
    compiled, got, want = compiled_and_exact(parse(text, w=w), {"x": x})
    assert any(winograd.suits(node) for node in compiled._final.walk() if node.op == "conv")
    np.testing.assert_allclose(got, want, rtol=0, atol=5e-6)


@pytest.mark.parametrize(
    ("window", "attributes"),
    [
        ((4, 4), "strides=[2,2], pads=[1,1,1,1]"),
        ((3, 2), "strides=[2,3], output_padding=[1,2]"),
        ((1, 5), "strides=[3,1], pads=[0,3,1,2]"),
    ],
)
@pytest.mark.slow_on_relay
def test_a_strided_transposed_convolution_by_its_phases(window, attributes):
    text = f"(float[n,6,5,7] x) => (y) {{ y = ConvTranspose<{attributes}>(x, w) }}"
    assert_near(
        *compiled_and_exact(parse(text, w=noise(6, 4, *window)), {"x": noise(2, 6, 5, 7)})[1:]
    )


def test_a_group_norm_as_pytorch_exports_it():
    text = """(float[n,32,5,7] x) => (y) {
        c = Conv(x, w)  g = Reshape(c, groups)  m = InstanceNormalization(g, a, b)
        s = Shape(c)  y = Reshape(m, s)
    }"""
    constants = {
        "w": noise(32, 32, 1, 1),
        "groups": np.array([0, 4, -1]),
        "a": noise(4),
        "b": -noise(4),
    }
    assert_near(*compiled_and_exact(parse(text, **constants), {"x": noise(2, 32, 5, 7) + 3})[1:])


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.parametrize("shape", ["20,2,8", "steps,batch,8"])
@pytest.mark.slow_on_relay
def test_a_recurrence_is_one_kernel(op, gates, shape):
    text = f"""(float[{shape}] x) => (y, h) {{
        y, h = {op}<hidden_size=16, direction="bidirectional">(x, w, r, b)
    }}"""
    weights = {
        "w": noise(2, gates * 16, 8),
        "r": noise(2, gates * 16, 16) / 4,
        "b": noise(2, gates * 32),
    }
    source = parse(text, **weights)
    compiled, got, want = compiled_and_exact(source, {"x": noise(20, 2, 8)})
    assert "scan" in kernels_in(compiled._library)
    assert_near(got, want, 1e-5)
    if "steps" in shape:
        feeds = {"x": noise(1, 3, 8)}
        assert_near(compiled.run(feeds).values(), dp.evaluate(source, feeds).values(), 1e-5)


@pytest.mark.parametrize("rows", [2, 2000])
@pytest.mark.parametrize("declared", ["n", "fixed"])
def test_results_share_memory_with_nothing(rows, declared):
    text = f"""(float[{"n" if declared == "n" else rows},16] x) => (same, y, flat, again, fixed) {{
        same = Identity(x)  y = Neg(x)  flat = Reshape(y, line)  again = Neg(x)  fixed = Identity(k)
    }}"""
    compiled, x = dp.compile(parse(text, line=np.array([-1]), k=noise(2000, 16))), noise(rows, 16)
    first = compiled.run({"x": x})
    arrays = [x, *first.values(), *compiled.run({"x": first["y"]}).values()]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])
    del compiled
    np.testing.assert_array_equal(first["y"], -x)
    np.testing.assert_array_equal(arrays[-4], x)
    assert all(array.flags.writeable for array in arrays)


@pytest.mark.parametrize(("rows", "columns"), [(1, 64), (3, 64), (3, 20)])
def test_a_few_rows_times_a_cache_that_grows(rows, columns):
    text = f"""(float[2,{rows},m] p, float[2,n,{columns}] past, float[2,1,{columns}] new)
        => (y, v) {{ v = Concat<axis=1>(past, new)  y = MatMul(p, v) }}"""
    feeds = {"p": noise(2, rows, 38), "past": noise(2, 37, columns), "new": noise(2, 1, columns)}
    assert_near(*compiled_and_exact(parse(text), feeds)[1:])


def test_sizes_that_only_a_run_tells_to_be_stretched():
    source = parse(
        "(float[a,b] x, float[c,d] w, float[e] v) => (y) { s = Add(x, w) y = Mul(s, v) }"
    )
    compiled = dp.compile(source)
    assert "map" in kernels_in(compiled._library)
    for x, w, v in [((3, 21), (3, 21), 21), ((1, 21), (3, 1), 1), ((3, 1), (1, 1), 21)]:
        feeds = {"x": noise(*x), "w": noise(*w) * 2, "v": noise(v)}
        want = (feeds["x"] + feeds["w"]) * feeds["v"]
        np.testing.assert_array_equal(compiled.run(feeds)["y"], want)


@pytest.mark.slow_on_relay
def test_a_loop_has_threads_for_a_large_batch_and_none_for_a_small_one():
    text = "(float[steps,n,8] x) => (y) { y = GRU<hidden_size=32>(x, w, r) }"
    source = parse(text, w=noise(1, 96, 8) / 3, r=noise(1, 96, 32) / 6)
    compiled = dp.compile(source)
    assert "scan" in kernels_in(compiled._library)
    for feeds in ({"x": noise(4, batch, 8)} for batch in (1, 60, 700)):
        assert_near(compiled.run(feeds).values(), dp.evaluate(source, feeds).values(), 1e-5)
    assert compiled.run({"x": noise(4, 0, 8)})["y"].shape == (4, 1, 0, 32)


def test_a_sum_of_a_symbolic_length_neither_cancels_nor_overflows():
    compiled = dp.compile(
        parse("(float[2,n] x) => (y) { y = ReduceSum(x, one) }", one=np.array([1]))
    )
    x = np.float32([[1e8] * 64 + [1] * 500 + [-1e8] * 64, [3e38] * 64 + [-3e38] * 64 + [0] * 500])
    np.testing.assert_array_equal(compiled.run({"x": x})["y"], [[500], [0]])
