"""Float16 and nothing else: as a compiled model, as a pass, and as an ONNX file."""

import re

import numpy as np
import onnx
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from modules import build, run_stock
from native_calls import CALLS, is_defined, operands
from onnx import TensorProto
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error
from tvm_dtype_passes.analysis.solver.problem import Step
from tvm_dtype_passes.backends.opaque import OpaqueRunner
from tvm_dtype_passes.dtypes import HALVES
from tvm_dtype_passes.frontends.sources import read
from tvm_dtype_passes.passes.fixed_slots import fixed_slots
from tvm_dtype_passes.passes.options import Options
from tvm_dtype_passes.passes.planner import Planner
from tvm_dtype_passes.passes.preparing import for_float16_alone
from tvm_dtype_passes.passes.subject import Subject
from tvm_dtype_passes.reference.interpreter import Interpreter

pytestmark = pytest.mark.filterwarnings("ignore:The opset was raised")
W, X = noise(32, 32) / 6, noise(8, 32)
FEEDS = {"x": X}


def model(body, inputs="float[8,32] x", functions="", **constants):
    arrays = {name: np.asarray(x) for name, x in constants.items()}
    arrays = {k: x if k.startswith("i") else x.astype("float32") for k, x in arrays.items()}
    return parse(f"({inputs}) => (y) {{ {body} }} {functions}", 18, **arrays)


def compiled(source, samples, feeds, **options):
    built = dp.compile(source, precision="float16", samples=samples, **options)
    kept = built.report.inputs if options.get("keep_io") else ()
    assert {t.after for t in built.report.tensors if t.name not in kept} == {"float16"}
    return built.run(feeds)["y"]


def as_a_pass(source, samples, feeds, **options):
    module = dp.ToFloat16(samples, **options)(dp.from_onnx(source))
    assert options.get("keep_io") or "float32" not in str(module)
    return dp.evaluate(module, feeds, rounded=True)["y"]


def as_onnx(source, samples, feeds, **options):
    converted = dp.to_onnx(source, precision="float16", samples=samples, **options)
    graph = onnx.shape_inference.infer_shapes(converted, strict_mode=True).graph
    types = {v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.data_type for tensor in graph.initializer}
    assert options.get("keep_io") or TensorProto.FLOAT not in types
    return dp.evaluate(converted, feeds, rounded=True)["y"]


@pytest.fixture(params=[compiled, as_a_pass, as_onnx])
def route(request):
    return request.param


def error_of(route, source, feeds=FEEDS, samples=(FEEDS,), **options):
    got = route(source, samples and list(samples), feeds, **options)
    return relative_error(got, dp.evaluate(source, feeds)["y"])


STREAM = "a = MatMul(x, w)  r = Relu(a)  b = MatMul(r, v)  s = Add(a, b)  "
NORMS = {
    "rms": """q = Pow(s, two)  m = ReduceMean(q, i)  e = Add(m, eps)  d = Sqrt(e)
        k = Reciprocal(d)  y = Mul(s, k)""",
    "layer": """u = ReduceMean(s, i)  c = Sub(s, u)  q = Mul(c, c)  m = ReduceMean(q, i)
        e = Add(m, eps)  d = Sqrt(e)  y = Div(c, d)""",
    "tensorflow": """u = ReduceMean(s, i)  c = Sub(s, u)  q = Mul(c, c)  m = ReduceMean(q, i)
        e = Add(m, eps)  d = Sqrt(e)  k = Reciprocal(d)  f = Mul(k, g)
        p = Mul(s, f)  o = Mul(u, f)  t = Sub(g, o)  y = Add(p, t)""",
    "l2": "n = ReduceL2(s, i)  d = Clip(n, eps)  h = Shape(s)  e = Expand(d, h)  y = Div(s, e)",
    "columns": "q = Mul(s, s)  m = ReduceMean(q, i0)  e = Add(m, eps)  d = Sqrt(e)  y = Div(s, d)",
    "groups": "r3 = Reshape(s, i3)  n = InstanceNormalization(r3, g8, g8)  y = Flatten(n)",
    "one op": "y = LayerNormalization<epsilon=1e-6>(s, g)",
}


@pytest.mark.parametrize("size", [1e-4, 1e7])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_absorbs_the_scale_of_its_stream(route, norm, size):
    constants = {
        "two": 2,
        "eps": 1e-6,
        "i": [-1],
        "i0": [0],
        "i3": [4, 8, 8],
        "g8": noise(8),
        "g": noise(32),
    }
    source = model(STREAM + NORMS[norm], w=W * size, v=W.T, **constants)
    assert error_of(route, source, {"x": X[::-1] * 3}) < 2e-3


def test_a_bfloat16_norm_becomes_one_op_where_the_opset_may_be_raised():
    table, ids = noise(64, 32).astype("bfloat16"), {"ids": np.arange(8)}
    text = f"(int64[8] ids) => (y) {{ t = Gather(table, ids)  s = Cast<to=1>(t)  {NORMS['rms']} }}"
    source = parse(text, 18, table=table, two=np.float32(2), eps=np.float32(1e-6), i=np.array([-1]))
    converted = dp.to_onnx(source, precision="float16", samples=[ids], opset=23)
    assert "RMSNormalization" in [node.op_type for node in converted.graph.node]
    assert error_of(as_onnx, source, ids, [ids]) < 2e-3


def test_the_buckets_of_distances_are_exact_at_any_length(route):
    """As in T5, which takes a logarithm in float32."""
    body = """f = Cast<to=1>(d)  q = Div(f, eight)  l = Log(q)  s = Div(l, base)  m = Mul(s, eight)
        b = Cast<to=7>(m)  near = Less(d, i8)  far = Add(b, i8)  at = Where(near, d, far)
        y = Gather(table, at)"""
    source = model(body, "int64[n] d", eight=8, base=np.log(16), i8=8, table=np.arange(200))
    feeds = {"d": np.r_[np.arange(-3, 5000), 2 ** np.arange(13, 31)]}
    assert error_of(route, source, feeds, [{"d": np.arange(20)}]) == 0
    with pytest.raises(dp.Error, match="lies outside"):  # no step of ours passes 32 bits
        route(source, [{"d": np.arange(20)}], {"d": 2 ** np.arange(31, 63)})


def test_a_norm_of_any_number_of_rows_is_found(route):
    constants = {"two": 2, "eps": 1e-6, "i": [-1]}
    source = model(STREAM + NORMS["rms"], "float[n,32] x", w=W * 1e7, v=W.T, **constants)
    assert error_of(route, source, {"x": X[:3] * 3}) < 2e-3


def test_scales_fold_into_the_weights_and_are_reported():
    source = model(STREAM + "y = Gemm(s, back, c)", w=W * 1e6, v=W.T, back=W / 1e6, c=noise(32))
    converted = dp.to_onnx(source, precision="float16", samples=[FEEDS])
    assert [n.op_type for n in converted.graph.node] == [n.op_type for n in source.graph.node]
    built = dp.compile(source, precision="float16", samples=[FEEDS])
    tensors = {tensor.name: tensor for tensor in built.report.tensors}
    assert (tensors["x"].scale, tensors["y"].scale, tensors["s"].verdict) == (1, 1, "observed")
    assert 64 <= 65504 / (tensors["s"].range.peak / tensors["s"].scale) < 256
    assert "under a fixed power of two" in str(built.report)
    assert built.check(FEEDS).ok


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("a = Mul(x, k)  b = Mul(a, a)  c = Add(b, a)  y = Div(c, m)", {"k": 1e6, "m": 1e12}),
        ("a = Mul(x, k)  b = Mul(a, a)  c = Add(b, e)  y = Log(c)", {"k": 1e-5, "e": 1e-11}),
        ("a = Mul(x, k)  b = Abs(a)  c = Sqrt(b)  y = Div(c, m)", {"k": 1e9, "m": 3e4}),
        (
            "a = Mul(x, k)  t = Greater(a, m)  c = Where(t, a, m)  y = Div(c, k)",
            {"k": 1e6, "m": 2e5},
        ),
        (
            "a = Mul(x, k)  b = Clip(a, m, n)  c = Pad(b, i, m)  y = Div(c, k)",
            {"k": 1e6, "m": -2e5, "n": 3e38, "i": [0, 1, 0, 1]},
        ),
        ("a = Mul(x, k)  s = Sigmoid(a)  c = Mul(a, s)  y = Div(c, k)", {"k": 1e6}),
        (
            "a = Mul(x, k)  y = BatchNormalization(a, g, g, u, v)",
            {"k": 1e6, "g": noise(32), "u": noise(32) * 1e6, "v": np.logspace(11, 13, 32)},
        ),
        ("a = Sin(k)  y = Mul(x, a)", {"k": noise(32) * 1e5}),
    ],
)
def test_each_kind_of_op_takes_a_scale(route, body, constants):
    assert error_of(route, model(body, **constants)) < 2e-3


@pytest.mark.parametrize("number", [-1e9, -3.4e38])
@pytest.mark.parametrize(
    "mask", ["m = Where(b, zero, k)", "f = Cast<to=1>(b)  n = Sub(one, f)  m = Mul(n, k)"]
)
def test_a_mask_becomes_one_that_fits(route, mask, number):
    body = f"{mask}  s = Add(x, m)  t = Add(s, m)  y = Softmax({'t' if number > -1e10 else 's'})"
    source = model(body, "float[8,32] x, bool[8,32] b", zero=0, one=1, k=number)
    feeds = {"x": X, "b": (X.T.reshape(8, 32) > 0) & (np.arange(8) > 0)[:, None]}
    assert error_of(route, source, feeds, [feeds]) < 1e-3


@pytest.mark.slow_on_relay
def test_positions_far_beyond_the_samples_turn_right(route):
    body = """p = Cast<to=1>(at)  a = MatMul(p, f)  b = Concat<axis=1>(a, a)
        s = Sin(b)  c = Cos(b)  y = Add(s, c)"""
    source = model(body, "int64[n,1] at", f=np.logspace(0, -4, 16).reshape(1, 16))
    samples = [{"at": np.arange(4).reshape(4, 1)}]
    assert error_of(route, source, {"at": np.arange(-3, 30000, 997)[:, None]}, samples) < 1e-3


def test_scales_pass_through_branches_loops_and_functions(route):
    body = """a = Mul(x, k)
        b = If(c) <then_branch = t () => (o) { o = MatMul(a, w) },
                   else_branch = e () => (o) { o = Neg(x) }>
        d = Loop(n, , b) <body = l (int64 j, bool go, float[8,32] s) => (more, next) {
            more = Identity(go)  next = local.Grow(s, a)
        }>
        y = Div(d, k)"""
    function = '<domain: "local", opset_import: ["": 18]> Grow (p, q) => (r) { r = Add(p, q) }'
    source = model(body, "float[8,32] x, bool c, int64 n", function, k=1e6, w=W)
    samples = [{"x": X, "c": c, "n": 2} for c in (True, False)]
    for c in True, False:
        assert error_of(route, source, {"x": X, "c": c, "n": 5}, samples) < 2e-3


def test_a_proof_needs_no_samples(route):
    source = model("a = Mul(x, k)  b = MatMul(a, w)  y = Div(b, k)", k=1e6, w=W)
    assert error_of(route, source, samples=None, input_ranges={"x": (-5, 5)}) < 2e-3
    with pytest.raises(dp.Error, match=r"no scale is known to suit 'x'.*samples="):
        route(source, None, FEEDS)


def test_keep_io_lets_the_boundary_be_large(route):
    source, feeds = model("y = MatMul(x, w)", w=W), {"x": X * 1e8}
    with pytest.raises(dp.Error, match=r"too large for float16.*keep_io=True"):
        route(source, [feeds], feeds)
    assert error_of(route, source, feeds, [feeds], keep_io=True) < 1e-3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Mul(x, k)  y = Softmax(a)", "'a' may be .* too large.*(?i:softmax).*mixed"),
        ("a = Mul(x, k)  y = Sin(a)", "needs more bits of 'a'"),
        ("a = Add(x, k)  y = Sub(a, k)", "the error on the samples would be"),
    ],
)
def test_what_no_scale_fixes_is_refused(route, body, message):
    with pytest.raises(dp.Error, match=message):
        route(model(body, k=1e6), [FEEDS], FEEDS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_shared_parameter_is_rescaled_once(dtype):
    kind = dtype.removesuffix("32")
    text = f"""({kind}[8,32] x, {kind}[32,32] w) => (y) {{
        a = MatMul(x, w)  t = Transpose(w)  b = MatMul(a, t)  y = LayerNormalization(b, g)
    }}"""
    source, weights = parse(text, g=np.ones(32, dtype)), {"w": (W * 3e4).astype(dtype)}
    module = dp.ToFloat16([FEEDS], weights=weights)(dp.from_onnx(source))
    tvm.ir.assert_structural_equal(dp.ToFloat16()(module), module)
    (got,) = run_stock(dp.WidenOps()(module), X, dp.convert_weights(module, weights)["w"])
    assert relative_error(got, dp.evaluate(source, {**FEEDS, **weights})["y"]) < 5e-3


@pytest.mark.parametrize("last", ["Tanh(b)", "Relu(b)", "Neg(b)"])
@pytest.mark.parametrize(
    "options", [{"precision": "float16"}, {"precision": "mixed", "unproven": "float16"}]
)
def test_run_refuses_an_overflow_even_where_it_would_be_hidden(last, options):
    source = model(f"big = Mul(x, k)  b = Div(big, k)  y = {last}", k=2048)
    built = dp.compile(source, samples=[FEEDS], **options)
    with pytest.raises(dp.Error, match="'big' overflows on these feeds; add these feeds"):
        built.run({"x": np.where(X > 2, -6e4, X)})
    assert np.isnan(built.run({"x": np.where(X > 2, np.nan, X)})["y"]).any()
    assert list(built.run(FEEDS)) == ["y"]


def rescaled_error(source, feeds):
    """Of the plan's powers of two alone, with float32 in the place of every float16."""
    options = Options(samples=[feeds], keep_io=True, precision="float16")
    subject = for_float16_alone(Subject(source), options.narrowing)
    fixed = fixed_slots(subject.program, options, options.narrowing.sources)
    planner = Planner(subject, options, options.narrowing, fixed, measures=False)
    solution = planner.choose()
    held, steps = solution.held, solution.steps
    held |= {value: form._replace(dtype="float32") for value, form in held.items()}
    for node, step in steps.items():
        operands = {at: form._replace(dtype="float32") for at, form in step.operands.items()}
        steps[node] = Step(operands, step.result._replace(dtype="float32"))
    programs = planner.build(solution), source
    wide = (Interpreter(p, OpaqueRunner(p), unrounded=HALVES) for p in programs)
    return max(map(relative_error, *(x.run(list(feeds.values())) for x in wide)))


STEPS = [
    "MatMul({0}, w)",
    "Add({0}, {1})",
    "Mul({0}, {1})",
    "Relu({0})",
    "Max({0}, {1})",
    "Mul({0}, up)",
    "Mul({0}, down)",
    "Add({0}, up)",
    "Tanh({0})",
    "LayerNormalization({0}, g)",
    "Gemm({0}, w, g)",
    "Abs({0})",
]


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=2, max_size=7))
@pytest.mark.slow_on_relay
def test_the_rescaled_program_means_what_the_source_does(steps):
    names, lines = ["x"], []
    for step, back in steps:
        lines.append(f"t{len(names)} = {step.format(names[-1], names[-1 - back % len(names)])}")
        names.append(f"t{len(names)}")
    constants = {"w": W * 300, "up": 3e3, "down": 1e-3, "g": noise(32)}
    source = read(model("  ".join(lines) + f"  y = Identity({names[-1]})", **constants))
    (want,) = Interpreter(source).run([X])
    if np.abs(want).max() < 1e30:
        assert rescaled_error(source, FEEDS) < 1e-6


def test_each_ops_rule_for_scales_holds():
    large = {
        k: x * np.float32(2**20) if x.dtype == "float32" else x
        for k, x in operands("float32").items()
    }
    wrong, scaled = [], set()
    for name in (name for name in CALLS if is_defined(name, "float32") and "logical" not in name):
        try:
            module = build(CALLS[name], **large)
        except (RuntimeError, TypeError, ValueError):
            continue  # TVM has no such call on floats
        source = read(module)
        try:
            wrong += [name] * (rescaled_error(source, large) > 1e-5)
        except dp.Error as error:
            assert re.search(
                "too large for float16|needs more bits|needs float32|cannot change", str(error)
            )
            continue
        scaled.update(node.op for node in source.walk())
    assert not wrong
    assert scaled >= {
        "add",
        "multiply",
        "divide",
        "sqrt",
        "log",
        "pad",
        "conv",
        "layer_norm",
        "sum",
    }
