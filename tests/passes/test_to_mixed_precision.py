"""Mixed precision from float32 and from float16, to float16 and to bfloat16."""

import numpy as np
import pytest
import tvm
from modules import IR, run_stock
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error
from tvm_dtype_passes.reference.interpreter import Interpreter
from tvm_dtype_passes.tvm_ir import read

pytestmark = pytest.mark.filterwarnings("ignore:The input")
W, V, X = noise(64, 64) / 8, noise(64, 64).T / 8 + 0.01, noise(4, 64)
MLP = "(float[4,64] x) => (y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }"


def floats(text, dtype="float32", **constants):
    return parse(text, **{name: np.asarray(x, dtype) for name, x in constants.items()})


def stated_error(source, feeds, want=None, **options):
    """Of the module with every rounding that it states, which our own kernels partly skip."""
    compiled = dp.compile(source, **{"precision": "mixed", **options})
    want = want or dp.evaluate(source, feeds).values()
    assert compiled.check(feeds).ok
    results = dp.evaluate(compiled.module, feeds, rounded=True), compiled.run(feeds)
    return max(relative_error(a, b) for got in results for a, b in zip(got.values(), want))


def after(report):
    return {tensor.name: tensor.after for tensor in report.tensors}


@pytest.mark.parametrize("size", [1e-20, 1, 1e6, 1e30])
def test_weights_and_products_are_float16_and_right_at_any_size(size):
    source = floats(MLP, w=W, v=V)
    report = dp.explain(source, precision="mixed")
    assert after(report)["w"] == after(report)["v"] == "float16"
    assert [product.operands for product in report.products] == ["float16"] * 2
    assert stated_error(source, {"x": X * np.float32(size)}) < 1e-3


def test_a_stock_build_is_right_and_a_second_run_changes_nothing():
    once = dp.ToMixedPrecision()(dp.from_onnx(floats(MLP, w=W, v=V)))
    (got,) = run_stock(dp.WidenOps()(once), X * 1e6)
    assert 1e-5 < relative_error(got, np.maximum(X * 1e6 @ W, 0) @ V) < 1e-3
    tvm.ir.assert_structural_equal(dp.ToMixedPrecision()(once), once)
    with pytest.warns(UserWarning, match="keep_float32= has no effect"):
        dp.ToMixedPrecision(keep_float32=["*"])(once)


def test_tiny_rows_and_columns_of_a_weight_keep_their_bits():
    w = W * np.logspace(-25, 5, 64, dtype="float32")
    compiled = dp.compile(
        floats("(float[4,64] x) => (y) { y = MatMul(x, w) }", w=w), precision="mixed"
    )
    got = compiled.run({"x": X})["y"]
    assert after(compiled.report)["w"] == "float16"
    assert max(map(relative_error, got.T, (X @ w).T)) < 0.01


def test_a_large_table_that_is_added_is_float16():
    table = noise(128, 64) * np.logspace(-9, 0, 128, dtype="float32")[:, None]
    source = floats("(float[128,64] x) => (y) { y = Add(x, t) }", t=table)
    compiled = dp.compile(source, precision="mixed")
    assert after(compiled.report)["t"] == "float16"
    np.testing.assert_allclose(compiled.run({"x": table})["y"], 2 * table, rtol=2**-11)


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("p = Mul(x, k)  y = Sin(p)", {"k": noise(64) * 3000}),
        ("p = MatMul(x, k)  y = Cos(p)", {"k": W * 500}),
        ("p = Mul(x, k)  y = Floor(p)", {"k": noise(64) * 3000}),
        ("p = Add(x, k)  y = Sub(p, k)", {"k": noise(64) * 3000}),
        ("p = Mul(x, k)  y = Softmax(p)", {"k": noise(64) * 200}),
        ("p = Mul(x, k)  s = Sigmoid(p)  d = Sub(o, s)  y = Log(d)", {"k": 8, "o": 1}),
        ("p = Add(x, k)  y = LayerNormalization(p, g)", {"k": 3000, "g": np.ones(64)}),
        ("p = Mul(x, k)  q = Cast<to=6>(p)  y = Cast<to=1>(q)", {"k": 30000}),
        ("h = Cast<to=10>(x)  w = Cast<to=1>(h)  y = Sub(x, w)", {}),
    ],
)
def test_what_would_magnify_rounding_stays_wide_though_it_fits(body, constants):
    source = floats(f"(float[4,64] x) => (y) {{ {body} }}", **constants)
    assert stated_error(source, {"x": np.tanh(X)}, input_ranges={"x": (-1, 1)}) < 1e-3


def test_a_table_of_whole_numbers_is_not_rounded():
    table = np.arange(3000, 9000)
    source = floats("(int64[3] i) => (y) { t = Gather(k, i)  y = Cast<to=7>(t) }", k=table)
    got = dp.compile(source, precision="mixed").run({"i": [1, 2, 5999]})["y"]
    assert got.tolist() == [3001, 3002, 8999]


def test_quantization_and_float64_stay():
    source = parse(
        """(float[4,64] x, double[2] d) => (y, e) {
            q = QuantizeLinear(x, s)  r = DequantizeLinear(q, s)  y = Tanh(r)  e = Neg(d)
        }""",
        s=np.float32(0.0123457),
    )
    report = dp.explain(source, precision="mixed", input_ranges={"x": (-4, 4)})
    assert report.inputs == {"x": "float32", "d": "float64"}
    assert stated_error(source, {"x": X, "d": [0.1, 1e200]}) < 1e-3


OVERFLOWING = floats(
    "(float16[4,64] x) => (y) { big = Mul(x, k)  y = Div(big, k) }", "float16", k=6e4
)


def test_a_float16_model_that_overflows_is_named_and_repaired():
    feeds = {"x": X.astype("float16")}
    with pytest.warns(dp.RangeWarning, match="'big'.*precision=\"mixed\""):
        report = dp.explain(OVERFLOWING, samples=[feeds])
    assert report.overflows == ("big",)
    assert stated_error(OVERFLOWING, feeds) < 1e-3
    assert dp.explain(OVERFLOWING, precision="mixed").inputs == {"x": "float16"}


def test_the_result_of_tvms_own_pass_is_repaired():
    module = dp.from_onnx(floats(MLP, w=W * 300, v=V / 300))
    broken = getattr(tvm, IR).transform.ToMixedPrecision()(module)
    x = X * 300
    assert not np.isfinite(run_stock(broken, x)[0]).all()
    assert stated_error(broken, {"x": x}, want=[np.maximum(x @ W, 0) @ V]) < 2e-3


def test_keep_io_and_specs_hold_the_boundary():
    source = floats("(float[4,64] x) => (y) { y = Tanh(x) }")
    options = {"precision": "mixed", "input_ranges": {"x": (-4, 4)}}
    for more, dtype in [
        ({}, "float32"),
        ({"keep_io": True}, "float32"),
        ({"inputs": "float16", "outputs": "float16"}, "float16"),
    ]:
        report = dp.explain(source, **options, **more)
        assert (report.inputs, report.outputs) == ({"x": dtype}, {"y": dtype})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_that_stay_parameters_are_converted(dtype):
    source = dp.from_onnx(parse("(float[4,64] x, float[64,64] w) => (y) { y = MatMul(x, w) }"))
    weights = {"w": W * np.float32(1e-7)}
    module = dp.WidenOps()(dp.ToMixedPrecision(dtype=dtype, weights=weights)(source))
    converted = dp.convert_weights(module, weights)
    assert converted["w"].dtype == dtype
    assert relative_error(run_stock(module, X, converted["w"])[0], X @ weights["w"]) < 0.01


@pytest.mark.parametrize("rows", [4, "n"])
def test_bfloat16_is_for_weights_and_products_alone(rows):
    source = floats(MLP.replace("[4,", f"[{rows},"), w=W, v=V)
    compiled = dp.compile(source, precision="bfloat16")
    found = after(compiled.report)
    assert [found[name] for name in "xwhrvy"] == [
        "float32",
        "bfloat16",
        "float32",
        "bfloat16",
        "bfloat16",
        "float32",
    ]
    assert [product.operands for product in compiled.report.products] == ["bfloat16"] * 2
    assert 1e-3 < stated_error(source, {"x": X * 1e30}, precision="bfloat16") < 1e-2


def test_widen_ops_leaves_a_products_operands_bfloat16_where_tvm_is_right():
    module = dp.pipeline(precision="bfloat16")(dp.from_onnx(floats(MLP, w=W, v=V)))
    products = [node for node in read(module).walk() if node.kind == "product"]
    assert {value.dtype for node in products for value in node.inputs} == {
        "bfloat16" if IR == "relax" else "float32"
    }
    assert relative_error(run_stock(module, X)[0], np.maximum(X @ W, 0) @ V) < 1e-2


def cancelling_layers(count=12, bad=7):
    """One layer's weights nearly cancel, so that their rounding is most of the error."""
    rng = np.random.default_rng(0)
    weights = {f"w{i}": np.linalg.qr(rng.normal(size=(32, 32)))[0] for i in range(count)}
    large = 50 * rng.normal(size=(32, 32))
    weights[f"w{bad}"] = np.concatenate([weights[f"w{bad}"] + large, -large])
    lines = [f"h{i + 1} = MatMul({'both' if i == bad else f'h{i}'}, w{i})" for i in range(count)]
    lines.insert(bad, f"both = Concat<axis=1>(h{bad}, h{bad})")
    return floats(f"(float[8,32] h0) => (h{count}) {{ {'  '.join(lines)} }}", **weights)


def test_a_budget_widens_what_does_the_harm_and_little_else():
    source, samples = cancelling_layers(), [{"h0": noise(8, 32)}]
    assert dp.explain(source, precision="mixed", samples=samples, max_error=1).error > 0.02
    assert dp.explain(source, precision="mixed", samples=samples).error <= 0.01
    report = dp.explain(source, precision="mixed", samples=iter(samples), max_error=0.003)
    assert [t.name for t in report.tensors if "max_error" in t.reason] == ["w7"]
    assert 1e-4 < report.error <= 0.003
    assert f"{report.error:.2g}, measured on the samples" in str(report)
    assert (
        stated_error(source, {"h0": noise(8, 32)[::-1] + 1}, samples=samples, max_error=0.003)
        < 0.006
    )


@pytest.mark.parametrize(("precision", "step"), [("mixed", 2**-11), ("bfloat16", 2**-8)])
def test_a_tighter_budget_keeps_more_in_float32(precision, step):
    source, budgets = cancelling_layers(), [4 * step, step, step / 4]
    options = {"precision": precision, "samples": [{"h0": noise(8, 32)}]}
    reports = [dp.explain(source, **options, max_error=budget) for budget in budgets]
    assert all(report.error <= budget for report, budget in zip(reports, budgets))
    counts = [sum(t.verdict == "kept" for t in report.tensors) for report in reports]
    assert counts == sorted(set(counts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0.01}, "pass samples="),
        ({"max_error": 0, "samples": [{"x": X}]}, "positive number"),
        ({"max_error": 1e-10, "samples": [{"x": X}]}, "cannot be met"),
        ({"max_error": 1e-5, "samples": [{"x": X}], "outputs": "float16"}, "cannot be met"),
        ({"precision": "half"}, "precision is"),
        ({"bf16": "keep"}, "leave out bf16="),
    ],
)
def test_refusals(options, message):
    with pytest.raises(dp.Error, match=message):
        dp.explain(floats(MLP, w=W, v=V), **{"precision": "mixed", **options})


@pytest.mark.parametrize(
    "option", [{"samples": [{"x": X}]}, {"keep_float32": ["h"]}, {"unproven": "float16"}]
)
def test_an_option_without_effect_says_so(option):
    with pytest.warns(UserWarning, match=f"{next(iter(option))}= has no effect.*no bfloat16"):
        dp.explain(floats(MLP, w=W, v=V), **option)


def test_weights_that_underflow_cost_no_more_runs_of_the_samples(monkeypatch):
    weights = {f"w{n}": noise(32, 32) * 1e-6 for n in range(4)}
    body = "a = MatMul(x, w0)  b = MatMul(x, w1)  c = MatMul(x, w2)  d = MatMul(x, w3)"
    source = parse(f"(float[8,32] x) => (y) {{ {body}  y = Sum(a, b, c, d) }}", **weights)
    runs, run = [], Interpreter.run
    monkeypatch.setattr(Interpreter, "run", lambda *given: runs.append(1) or run(*given))
    samples = [{"x": noise(8, 32) * 100}]
    assert dp.explain(source, precision="mixed", samples=samples).error < 2e-3
    assert len(runs) == 2  # for the ranges, and for the error
