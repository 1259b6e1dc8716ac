import warnings

import numpy as np
import pytest
from modules import build, cast, const, dtypes_in, matmul, nodes_in, ops, run_stock
from onnx_models import assert_close, bfloat16, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes import tvm_ir

X = noise(4, 8, dtype="bfloat16")
SAMPLES = [{"x": X}]
TRUSTING = {"samples": SAMPLES, "unproven": "float16"}


def model(body, **constants):
    constants = {name: np.asarray(array).astype(bfloat16) for name, array in constants.items()}
    return parse(f"(bfloat16[4,8] x) => (y) {{ {body} }}", **constants)


def verdicts(source, **options):
    return {t.name: (t.after, t.verdict) for t in dp.explain(source, **options).tensors}


def assert_right(source, feeds, tolerance=2e-3, **options):
    compiled = dp.compile(source, **options)
    assert "bfloat16" not in dtypes_in(compiled.module)
    want = dp.evaluate(source, feeds)
    assert_close(compiled.run(feeds).values(), want.values(), tolerance)
    return compiled


RESIDUAL = model("big = MatMul(x, w)  y = Div(big, d)", w=noise(8, 8) * 2e4, d=1e4)


def test_what_would_overflow_is_scaled_and_the_weights_are_float16():
    compiled = assert_right(RESIDUAL, {"x": X}, **TRUSTING)
    (product,) = nodes_in(compiled.module, "matmul")
    assert [v.dtype for v in (*product.inputs, product.output)] == ["float16", "float16", "float32"]
    (big,) = (tensor for tensor in compiled.report.tensors if tensor.name == "big")
    assert (big.after, big.verdict) == ("float16", "observed")
    assert 64 <= 65504 / (big.range.peak / big.scale) < 128


def test_samples_get_headroom():
    source = model("y = Mul(x, k)", k=1000)
    for size, dtype in (16, "float16"), (17, "float32"):
        report = dp.explain(source, samples=[{"x": np.full((4, 8), size)}], unproven="float16")
        assert report.outputs == {"y": dtype}


def test_samples_alone_narrow_nothing_and_the_report_says_what_they_could():
    source = model("h = Mul(x, x)  y = Neg(h)")
    report = dp.explain(source, samples=SAMPLES)
    assert {(t.after, t.verdict) for t in report.tensors} == {("float32", "unproven")}
    assert 'unproven="float16" would narrow 3 more tensors' in str(report)
    assert {t.after for t in dp.explain(source, **TRUSTING).tensors} == {"float16"}
    assert dp.explain(source).narrowable is None


def test_a_large_residual_stream_has_room_for_outliers():
    source = model("h = Mul(x, k)  a = Add(x, h)  t = Tanh(a)  y = Add(a, t)", k=1000)
    assert_right(source, {"x": X * bfloat16(50)}, **TRUSTING)
    found = verdicts(source, samples=[{"x": X / bfloat16(8)}], unproven="float16")
    assert found["a"] == ("float16", "observed")


def test_ranges_prove():
    assert verdicts(RESIDUAL, input_ranges={"x": (-0.1, 0.1)})["big"] == ("float16", "proved")
    wider = {"input_ranges": {"x": (-9, 9)}}
    assert verdicts(RESIDUAL, **wider)["big"] == ("float16", "proved")
    corners = {"x": (9 * np.sign(noise(8, 8)).T[:4]).astype(bfloat16)}
    assert_right(RESIDUAL, corners, **wider)


def test_assumptions_get_one_warning_at_the_callers_line():
    with pytest.warns(dp.RangeWarning, match="samples or input_ranges") as caught:
        dp.LegalizeBF16(unproven="float16")(dp.from_onnx(RESIDUAL))
    assert [found.filename for found in caught if found.category is dp.RangeWarning] == [__file__]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-30, 1, 1e20])
def test_the_default_is_right_on_any_input(scale):
    assert_right(RESIDUAL, {"x": X * bfloat16(scale)})


COLUMNS = np.ones((8, 8)) * [1, 1, 1, 1, 1, 1, 1, 2e-8]
# Each is fed numbers of one size, and with ranges must be right too.
UNDERFLOWS = {
    "a root": (model("s = Mul(x, x)  m = ReduceMean(s)  y = Sqrt(m)"), 1e-4),
    "a logarithm": (model("y = Log(x)"), 1e-9),
    "a huge weight": (model("y = Mul(x, k)", k=5e4), 1e-9),
    "a tiny column": (model("y = MatMul(x, w)", w=COLUMNS), 0.5),
    "a tiny column that grows": (
        model("h = MatMul(x, w)  y = Div(h, w0)", w=COLUMNS, w0=COLUMNS[0]),
        0.5,
    ),
    "a probability": (model("h = Mul(x, k)  y = Softmax(h)", k=20), 1),
    "a small exponential": (model("h = Mul(x, k)  y = Exp(h)", k=-10), 1),
    "a norm": (model("y = LayerNormalization<epsilon=1e-20>(x, k)", k=np.ones(8)), 1e-8),
    "a pole behind a comparison": (
        model("p = Greater(x, z)  n = Cast<to=16>(p)  t = ReduceSum(n)  y = Div(n, t)", z=0),
        1e-9,
    ),
    "a pole behind a norm": (
        model("n = LayerNormalization(x, k)  y = Reciprocal(n)", k=np.ones(8)),
        1e-9,
    ),
}


@pytest.mark.parametrize("options", [{}, {"input_ranges": {"x": (0, 1)}}], ids=["alone", "ranged"])
@pytest.mark.parametrize(("source", "size"), UNDERFLOWS.values(), ids=UNDERFLOWS)
def test_a_proof_covers_underflow(source, size, options):
    feeds = {"x": np.resize(np.array([1, 0.75, 0.125, 0.25]) * size, (4, 8)).astype(bfloat16)}
    got, want = dp.compile(source, **options).run(feeds), dp.evaluate(source, feeds)
    np.testing.assert_allclose(got["y"], want["y"], rtol=4e-3)


def test_a_bounded_output_is_as_tiny_as_its_feed():
    feeds = {"x": X * bfloat16(1e-20)}
    got = dp.compile(model("y = Atan(x)")).run(feeds)["y"]
    np.testing.assert_allclose(got, feeds["x"].astype("float64"), rtol=1e-6)


def test_a_feed_that_rounds_up_past_its_range_is_covered():
    source = model("d = Sub(x, c)  y = Exp(d)", c=4096)
    compiled = dp.compile(source, input_ranges={"x": (4090, 4106.5)})
    assert np.isfinite(compiled.run({"x": np.full((4, 8), 4106.5)})["y"]).all()


def test_a_product_of_elements_has_a_bound():
    source = model("y = ReduceProd(x)")
    assert_right(source, {"x": np.full((4, 8), 2)}, input_ranges={"x": (1, 2)})
    assert dp.explain(source, input_ranges={"x": (-1, 1)}).tensors[-1].range.peak < 1.1


@pytest.mark.parametrize(
    "trip",
    [
        "b = Cast<to=16>(x)  h = Cast<to=1>(b)",
        "b = Cast<to=16>(x)  t = Transpose(b)  h = Cast<to=1>(t)",
        "d = Cast<to=11>(x)  b = Cast<to=16>(d)  e = Cast<to=11>(b)  h = Cast<to=1>(e)",
    ],
)
@pytest.mark.parametrize("options", [{}, {"bf16": "float32"}, {"unproven": "float16"}])
@pytest.mark.filterwarnings("ignore::tvm_dtype_passes.RangeWarning")
def test_a_round_trip_through_bfloat16_rounds(trip, options):
    x = np.float32([257, 259, 3.14159, -1001, 2, 0, 255.9999, 0.99999994])
    compiled = dp.compile(parse(f"(float[8] x) => (y) {{ {trip}  y = Sub(x, h) }}"), **options)
    assert "bfloat16" not in dtypes_in(compiled.module)
    assert compiled.run({"x": x})["y"].tolist() == (x - x.astype(bfloat16)).tolist()
    assert compiled.check({"x": x}).ok


def test_a_round_trip_rounds_at_every_magnitude_in_a_stock_build():
    bits = np.random.default_rng(0).integers(0, 2**32, 4000, "uint32")
    bits[::2] = bits[::2] & 0xFFFF0000 | np.resize([0x8000, 0xFFFF, 0, 0x7FFF], 2000)
    x = np.append(bits.view("float32"), np.float32([np.inf, -np.inf, 3.4e38, 1e-45]))
    module = dp.LegalizeBF16()(build(lambda x: cast(cast(x, "bfloat16"), "float32"), x=x))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(*run_stock(module, x), x.astype(bfloat16).astype("float32"))


@pytest.mark.parametrize(
    "bounding",
    [
        "n = Tanh(x)",
        "n = Softmax(x)",
        "n = LayerNormalization(x, ones)",
        "s = Mul(x, x)  m = ReduceMean<axes=[-1]>(s)  e = Add(m, eps)  r = Sqrt(e)  n = Div(x, r)",
        """c = ReduceMean<axes=[-1]>(x)  d = Sub(x, c)  s = Pow(d, two)
           m = ReduceMean<axes=[-1]>(s)  e = Add(m, eps)  r = Sqrt(e)  i = Reciprocal(r)
           n = Mul(d, i)""",
        "p = Softmax(x)  v = Sigmoid(x)  t = Transpose(v)  a = MatMul(p, t)  n = MatMul(a, v)",
    ],
)
def test_bounding_ops_prove_what_follows(bounding):
    constants = {"w": noise(8, 8), "ones": np.ones(8), "eps": 1e-6, "two": 2}
    source = model(
        f"{bounding}  h = MatMul(n, w)  g = Relu(h)  u = MatMul(g, w)  y = Softmax(u)",
        **constants,
    )
    source.opset_import[0].version = 17
    found = verdicts(source)
    assert found["n"] == found["g"] == ("float16", "proved")
    assert_right(source, {"x": X * bfloat16(1e6)}, tolerance=0.02)


@pytest.fixture(params=["float32", "float16"])
def unproven(request):
    return request.param


def test_a_fully_masked_row_comes_out_as_in_the_source(unproven):
    mask = np.zeros((4, 8))
    mask[0], mask[1, :4] = -3e38, -3e38
    source = model("scores = Add(x, mask)  y = Softmax(scores)", mask=mask)
    compiled = assert_right(source, {"x": X}, samples=SAMPLES, unproven=unproven)
    assert compiled.run({"x": X})["y"][0].tolist() == [1 / 8] * 8


def test_a_mask_that_no_sample_uses_stays_wide(unproven):
    source = parse(
        """(bfloat16[4,8] x, bool[4,8] hidden) => (y) {
            mask = Where(hidden, low, zero)  scores = Add(x, mask)  y = Softmax(scores)
        }""",
        low=bfloat16(-3e38),
        zero=bfloat16(0),
    )
    nothing = np.zeros((4, 8), bool)
    assert_right(
        source,
        {"x": X, "hidden": ~nothing},
        samples=[{"x": X, "hidden": nothing}],
        unproven=unproven,
    )


@pytest.mark.parametrize("low", [-1e4, -6e4, -1e9])
def test_a_mask_of_any_size_leaves_a_fully_masked_row_right(low, unproven):
    source = model("t = Tanh(x)  scores = Add(t, mask)  y = Softmax(scores)", mask=[[low], [0]] * 2)
    assert (
        assert_right(source, {"x": X}, tolerance=4e-3, samples=SAMPLES, unproven=unproven)
        .check({"x": X})
        .ok
    )


def test_terms_that_underflow_together_do_not_reach_a_pole():
    source = model("a = Mul(x, k)  d = Sub(x, a)  y = Log(d)", k=0.5)
    assert_right(
        source, {"x": np.full((4, 8), 2**-30)}, input_ranges={"x": (-1, 1)}, unproven="fp32"
    )


def test_a_tensor_equals_its_own_maximum(unproven):
    source = model("s = MatMul(x, w)  m = ReduceMax(s)  y = Equal(s, m)", w=noise(8, 8))
    wide = {"samples": SAMPLES, "keep_float32": ["s"], "unproven": unproven}
    assert assert_right(source, {"x": X}, **wide).run({"x": X})["y"].sum() == 1


def test_an_epsilon_survives_a_row_of_zeros_that_no_sample_had(unproven):
    source = model("s = Mul(x, x)  e = Add(s, eps)  r = Sqrt(e)  y = Div(x, r)", eps=1e-12)
    assert_right(source, {"x": np.zeros((4, 8))}, samples=SAMPLES, unproven=unproven)


@pytest.mark.parametrize("options", [{}, TRUSTING, {"input_ranges": {"x": (-4, 4)}}])
def test_tiny_tensors_are_not_flushed(options):
    source = model("tiny = MatMul(x, w)  y = Mul(tiny, k)", w=noise(8, 8) * 1e-9, k=1e9)
    assert_right(source, {"x": X}, **options)


def test_small_weights_whose_products_matter_are_not_flushed(unproven):
    weights, scales = noise(8, 8), np.ones(8)
    weights[:, 0] *= 1e-8
    scales[0] = 1e8
    assert_right(
        model("h = MatMul(x, w)  y = Mul(h, k)", w=weights, k=scales),
        *SAMPLES,
        samples=SAMPLES,
        unproven=unproven,
    )


def test_positions_past_the_samples_do_not_overflow(unproven):
    source = parse(
        "(int64[2] at) => (y) { p = Cast<to=16>(at)  y = Mul(p, k) }", k=bfloat16(2**-10)
    )
    assert_right(source, {"at": [3, 2**17]}, samples=[{"at": [0, 1]}], unproven=unproven)


def test_both_16_bit_types_in_one_graph(unproven):
    def body(x, h):
        return cast(ops.add(x, cast(h, "bfloat16")), "float16"), ops.multiply(x, x)

    feeds = {"x": X * bfloat16(512), "h": np.full((4, 8), 64, "float16")}
    assert_right(build(body, **feeds), feeds, tolerance=2**-8, samples=[feeds], unproven=unproven)


def test_a_shared_constant_is_converted_once_and_casts_do_not_pair_up():
    source = model("a = MatMul(x, w)  b = MatMul(a, w)  y = Relu(b)", w=noise(8, 8))
    module = dp.pipeline(**TRUSTING)(dp.from_onnx(source))
    assert len({node.inputs[1] for node in nodes_in(module, "matmul")}) == 1
    # The second product is rounded after its relu, whose guard is a where.
    assert [node.inputs[0].producer.op for node in nodes_in(module, "cast")] == ["matmul", "where"]


def test_keep_float32_takes_tensors_and_ops():
    source = model("first = Tanh(x)  second = Sigmoid(first)  y = Neg(second)")
    report = dp.explain(source, samples=SAMPLES, keep_float32=["fir*", "negative"])
    assert [t.name for t in report.tensors if "keep_float32" in t.reason] == ["first", "y"]
    module = dp.compile(source, bf16="float32").module
    assert dtypes_in(module) == {"float32", "bool"}  # the guard of tanh has a condition


def test_keep_io_leaves_bfloat16_on_the_boundary_alone():
    module = dp.LegalizeBF16(SAMPLES, keep_io=True)(dp.from_onnx(RESIDUAL))
    main = tvm_ir.read(module).main
    assert [v for v in main.values() if v.dtype == "bfloat16"] == [*main.inputs, *main.outputs]
    assert_close(run_stock(module, X), dp.evaluate(RESIDUAL, {"x": X}).values())


@pytest.mark.parametrize("params", [[X], {"main": 3}, {"main": [X, X]}])
def test_params_of_another_form_are_refused(params):
    with pytest.raises(dp.Error, match="params"):
        dp.LegalizeBF16(params=params)(build(lambda x: x + x, x=X))


def test_params_become_constants():
    w = noise(8, 2, dtype="bfloat16")
    module = dp.LegalizeBF16(SAMPLES, params={"w": w})(build(matmul, x=X, w=w))
    assert nodes_in(module, "matmul")[0].inputs[1].constant.dtype == "float16"
    assert_close(run_stock(module, X), [X.astype("float64") @ w.astype("float64")])


def test_a_weight_left_unbound_is_named():
    module = build(matmul, x=X, w=noise(8, 2, dtype="bfloat16"))
    with pytest.warns(UserWarning, match="input 'w' is no longer bfloat16"):
        dp.LegalizeBF16(input_ranges={"x": (-4, 4)})(module)


def test_a_branch_that_no_sample_takes_is_not_called_observed():
    source = parse(
        """(bfloat16[4,8] x, bool big) => (y) {
            y = If(big) <
                then_branch = t () => (bfloat16[4,8] a) { a = Mul(x, k) },
                else_branch = e () => (bfloat16[4,8] b) { b = Neg(x) }>
        }""",
        k=bfloat16(6e4),
    )
    small, big = ({"x": X, "big": flag} for flag in (False, True))
    with pytest.warns(dp.RangeWarning, match="'a'"):
        dp.explain(source, samples=[small], unproven="float16")
    assert_right(source, big, samples=[small])
    assert_right(source, big, samples=[small, big], unproven="float16")
    assert_right(source, big, samples=[small], input_ranges={"x": (-4, 4)})


def test_a_loop_is_judged_on_all_its_turns(unproven):
    source = parse(
        """(bfloat16[4,8] x, int64 turns) => (y) {
            y = Loop(turns, , x) <body = b (int64 i, bool go, bfloat16[4,8] v)
                => (bool on, bfloat16[4,8] w) { on = Identity(go)  w = Add(v, v) }>
        }"""
    )
    feeds = {"x": X, "turns": 20}
    assert_right(source, feeds, samples=[feeds], unproven=unproven)
    assert_right(source, feeds, input_ranges={"x": (-4, 4)})


def test_samples_stream_and_may_differ_in_shape():
    source = parse("(bfloat16[n,8] x) => (y) { y = MatMul(x, w) }", w=noise(8, 3, dtype="bfloat16"))
    samples = ({"x": noise(rows, 8)} for rows in (1, 5, 2))
    assert_right(source, {"x": noise(7, 8, dtype="bfloat16")}, samples=samples)


def test_a_sample_of_special_values_is_measured_on_its_finite_part():
    x = np.resize([np.nan, np.inf, -np.inf, -2, 3], (4, 8))
    assert dp.explain(model("y = Neg(x)"), samples=[{"x": x}]).tensors[0].range == (-2, 3)


def test_a_uint8_input_gives_the_range():
    with warnings.catch_warnings(action="error"):
        found = verdicts(model("y = MatMul(x, w)", w=noise(8, 8)), inputs="uint8")
    assert set(found.values()) == {("float16", "proved")}


def test_a_dtype_in_a_spec_is_final():
    compiled = dp.compile(RESIDUAL, samples=SAMPLES, inputs="bf16", outputs="bf16")
    assert (compiled.report.inputs, compiled.report.outputs) == (
        {"x": "bfloat16"},
        {"y": "bfloat16"},
    )
    assert compiled.check({"x": X}).ok


def test_an_infinite_constant_fits():
    module = build(lambda x: ops.maximum(ops.tanh(x), const(-np.inf, "bfloat16")), x=X)
    assert "float32" not in {t.after for t in dp.explain(module, **TRUSTING).tensors}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": []}, "samples is empty"),
        ({"samples": iter([])}, "samples is empty"),
        ({"samples": [{}]}, "sample 1: the input 'x' is missing"),
        ({"samples": [{"x": X}, {"x": X.T}]}, r"sample 2: 'x' takes the shape \(4, 8\)"),
        ({"samples": [{"x": np.full((4, 8), np.nan)}]}, "'x' holds NaN"),
        ({"samples": SAMPLES, "input_ranges": {"x": (0, 1)}}, "outside its input_ranges"),
        ({"input_ranges": {"x": (1, -1)}}, "reversed"),
        ({"input_ranges": {"z": (0, 1)}}, "no input 'z'; the inputs are 'x'"),
        ({"keep_float32": ["typo*"]}, r"'typo\*' matches no tensor"),
        ({"unproven": "int8"}, "unproven is"),
        ({"bf16": "float8"}, "bf16 is"),
        ({"sample": SAMPLES}, "no option 'sample'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(dp.Error, match=message):
        dp.explain(RESIDUAL, **options)
