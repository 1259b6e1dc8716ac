"""Each op has one meaning, on the values that TVM gets wrong too, whatever computes it."""

import math

import numpy as np
import pytest
from cpu_programs import kernels_in
from modules import IR, build, cast, const, matmul, nodes_in, ops, run_stock, run_stock_machine
from onnx_models import assert_close, noise, one_node, parse
from routes import (
    after_the_passes,
    assert_each,
    compiled,
    every_route,
    interpreted,
    kernels_alone,
    stock_build,
)

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.backends import cpu
from tvm_dtype_passes.backends.cpu.fusion.guard_removal import without_guards

NAN, INF = math.nan, math.inf
X = [NAN, 1, -INF, INF, 0, -2, 9, NAN]
Y = [1, NAN, -INF, 0, 3, -2, 1, NAN]
floats = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, marks=pytest.mark.slow if dtype in dtypes.HALVES else ())
        for dtype in dtypes.FLOATS
    ],
)


def assert_cases(route, cases, tolerance=0, **feeds):
    """`cases` has, by name, a function of the feeds' variables and its right result."""
    module = build(lambda *inputs: tuple(case(*inputs) for case, _ in cases.values()), **feeds)
    want = [result for _, result in cases.values()]
    assert_each(
        cases, route(module, feeds), want, lambda _, a, b: assert_close([a], [b], tolerance)
    )


@floats
@pytest.mark.parametrize("route", [interpreted, compiled, stock_build, kernels_alone])
def test_an_imported_op_keeps_nan_and_takes_no_float_for_a_real(route, dtype):
    if route is kernels_alone and dtype in dtypes.HALVES:
        route = lambda source, feeds: kernels_alone(after_the_passes(source), feeds)  # noqa: E731
    x, y = np.array(X), np.array(Y)
    with np.errstate(all="ignore"):
        cases = {
            "Relu(x)": np.maximum(x, 0),
            "Max(x, y)": np.maximum(x, y),
            "Min(x, y)": np.minimum(x, y),
            "Max(x, zero)": np.maximum(x, 0),
            "Clip(x, zero, six)": x.clip(0, 6),
            "Clip(x, six, zero)": np.where(np.isnan(x), NAN, 0),
            "Sign(x)": np.sign(x),
            "Equal(x, x)": ~np.isnan(x),
            "Not(below)": ~(x < y),
            "Not(same)": x != y,
            "Where(below, zero, inner)": np.where(x < y, 0, np.where(x >= y, 6, x)),
            "Mul(x, zero)": x * 0,
            "Div(zero, x)": 0 / x,
            "Div(x, zero)": x / 0,
            "Div(six, negated)": np.where(x == 0, -INF, dtypes.convert(6 / -x, dtype)),
            "Sub(x, x)": x - x,
            "Sub(total, y)": (x + y) - y,
            "MaxPool<kernel_shape=[2]>(row)": np.maximum(x[1:], x[:-1])[None, None],
            "MaxPool<kernel_shape=[1]>(row)": x[None, None],
        }
    kind = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    source = parse(
        f"""({kind}[8] x, {kind}[8] y) => ({", ".join(f"y{i}" for i in range(len(cases)))}) {{
            below = Less(x, y)  same = Equal(x, y)  total = Add(x, y)  negated = Neg(x)
            above = GreaterOrEqual(x, y)  inner = Where(above, six, x)  row = Reshape(x, shape)
            {" ".join(f"y{i} = {case}" for i, case in enumerate(cases))}
        }}""",
        opset=22,
        zero=np.array(0, dtype),
        six=np.array(6, dtype),
        shape=[1, 1, 8],
    )
    got = route(source, {"x": x.astype(dtype), "y": y.astype(dtype)})
    assert_each(cases, got, cases.values(), lambda _, a, b: assert_close([a], [b], 0))


@floats
@every_route
def test_a_hand_built_op_drops_nan_as_tvm_does_but_has_none_of_its_faults(route, dtype):
    x, y = np.array(X), np.array(Y)
    large = const(2.0**53, dtype)
    absorbed = np.where(np.isfinite(x), 0, x)
    cases = {
        "relu": (lambda x, y: ops.nn.relu(x), [0, 1, 0, INF, 0, 0, 9, 0]),
        "maximum": (ops.maximum, [1, NAN, -INF, INF, 3, -2, 9, NAN]),
        "minimum": (ops.minimum, [1, NAN, -INF, 0, 0, -2, 1, NAN]),
        "clip": (lambda x, y: ops.clip(x, 0, 6), [6, 1, 0, 6, 0, 0, 6, 6]),
        "open clip": (lambda x, y: ops.clip(x, 0, INF), [INF, 1, 0, INF, 0, 0, 9, INF]),
        "reversed clip": (lambda x, y: ops.clip(x, 6, 2), [6] * 8),
        "two clips": (lambda x, y: ops.clip(ops.clip(x, 2, 3), 0, 1), [1] * 8),
        "sign": (lambda x, y: ops.sign(x), [0, 1, -1, 1, 0, -1, 1, 0]),
        "not_equal": (ops.not_equal, x != y),
        "times zeros": (lambda x, y: x * ops.zeros_like(x), np.where(np.isfinite(x), 0, NAN)),
        "max_pool": (
            lambda x, y: ops.nn.max_pool1d(ops.reshape(x, (1, 1, 8)), (4,), (1,)),
            [[[NAN, INF, INF, INF, NAN]]],
        ),
    }
    if dtype == "float32":
        huge, tiny = const(2.0**127, dtype), const(2.0**-127, dtype)
        cases["(x * c) * c"] = lambda x, y: x * huge * tiny, [NAN, 1, -INF, INF, 0, -INF, INF, NAN]
        cases["(x + c) - c"] = lambda x, y: (x + large) - large, absorbed
        cases["(x + c) + -c"] = lambda x, y: (x + large) + const(-(2.0**53), dtype), absorbed
    assert_cases(route, cases, x=x.astype(dtype), y=y.astype(dtype))


@floats
@every_route
def test_nan_sorts_as_the_largest_number(route, dtype):
    order = [5, 0, 3, 7, 2, 4, 1, 6]
    x = np.array([1, NAN, 5, 2, INF, -INF, NAN, 3])
    cases = {
        "sort": (ops.sort, x[order]),
        "argsort": (ops.argsort, order),
        "values": (lambda x: ops.topk(x, 5, ret_type="values"), [NAN, NAN, INF, 5, 3]),
        "indices": (lambda x: ops.topk(x, 5, ret_type="indices"), [1, 6, 4, 2, 7]),
    }
    assert_cases(route, cases, x=x.astype(dtype))


@floats
@every_route
def test_functions_keep_their_digits_near_zero_and_near_overflow(route, dtype):
    edge = math.log(dtypes.limits(dtype)[1]) + 0.3
    x = np.array([1e-30, -1e-10, 1e-4, 0.06, -0.07, 0.5, edge, -edge, INF, NAN]).astype(dtype)
    with np.errstate(all="ignore"):
        cases = {
            name: (getattr(ops, name), getattr(np, name)(dtypes.widen(x)))
            for name in ("tanh", "sinh", "cosh", "asinh", "atanh")
        }
    assert_cases(route, cases, None, x=x)


@floats
@every_route
def test_log_softmax_of_a_probability_near_one(route, dtype):
    x = np.array([[0, -40, -INF], [3, 3, -INF]], dtype)
    want = [[-math.exp(-40), -40, -INF], [-math.log(2), -math.log(2), -INF]]
    assert_cases(route, {"log_softmax": (ops.nn.log_softmax, want)}, None, x=x)


@every_route
def test_elu_of_a_tiny_number(route):
    feeds = {"x": np.float32([-1e-10, -1e-4, -3])}
    assert_close(route(one_node("Elu", feeds), feeds), [np.expm1(dtypes.widen(feeds["x"]))])


@every_route
def test_a_cast_out_of_range_has_one_value(route):
    x = np.float32([200, -1.5, 70000, 3e9, 2.0**63, -INF, NAN] * 5)
    low, lowest = -(2**31), -(2**63)
    results = {
        "int8": [-56, -1, 112, 0, 0, 0, 0],
        "uint16": [200, 65535, 4464, 0, 0, 0, 0],
        "int32": [200, -1, 70000, low, low, low, low],
        "uint32": [200, 2**32 - 1, 70000, 3 * 10**9, 0, 0, 0],
        "int64": [200, -1, 70000, 3 * 10**9, lowest, lowest, lowest],
        "uint64": [200, 2**64 - 1, 70000, 3 * 10**9, 2**63, 2**63, 2**63],
    }
    cases = {
        to: (lambda x, to=to: cast(x, to), np.array(want * 5, to)) for to, want in results.items()
    }
    assert_cases(route, cases, x=x)


@pytest.mark.parametrize("route", [compiled, stock_build])
def test_long_sums_lose_no_terms(route):
    x = np.full((2**18, 2), 0.1, "float32")
    tenth = float(x[0, 0])
    cases = {
        "mean": (ops.mean, tenth),
        "sum of columns": (lambda x: ops.sum(x, 0), [tenth * 2**18] * 2),
        "cumsum": (lambda x: ops.max(ops.cumsum(x, 0)), tenth * 2**18),
        "pool": (
            lambda x: ops.nn.adaptive_avg_pool1d(ops.reshape(x, (1, 1, 2**19)), (1,)),
            [[[tenth]]],
        ),
    }
    assert_cases(route, cases, None, x=x)


@pytest.mark.parametrize("route", [compiled, stock_build])
def test_a_16_bit_mean_of_twenty_million_ones(route):
    cases = {"mean": (lambda x: ops.mean(x, 0), [1])}
    assert_cases(route, cases, x=np.ones((20_000_000, 1), "float16"))


@pytest.mark.parametrize("route", [compiled, stock_build])
def test_a_very_long_product_loses_no_terms(route):
    count, x = 2**21, np.full((1, 2**21), 0.1, "float32")
    cases = {
        "dot": (lambda x: matmul(x, ops.reshape(x, (count, 1))), [[float(x[0, 0]) ** 2 * count]])
    }
    assert_cases(route, cases, None, x=x)


def test_a_chain_of_guards_builds():
    def chain(x, tanh):
        for _ in range(12):
            x = tanh(x)
        return x

    x = noise(4)
    cases = {"chain": (lambda x: chain(x, ops.tanh), chain(dtypes.widen(x), np.tanh))}
    assert_cases(stock_build, cases, None, x=x)


def test_corrections_take_symbolic_sizes_also_in_a_stock_build():
    source = parse(
        """(float[n] x) => (a, b, c, d, e, f) {
            a = Relu(x)  b = Tanh(x)  c = Sub(x, x)  d = Cast<to=3>(x)  e = Mul(x, zero)
            clipped = Clip(x, zero)  f = ReduceMean<keepdims=0>(clipped)
        }""",
        zero=np.float32(0),
    )
    x = np.float32([NAN, 1e-10, 200, -INF])
    want = [[NAN, 1e-10, 200, 0], [NAN, 1e-10, 1, -1], [NAN, 0, 0, NAN], [0, 0, -56, 0]]
    want += [[NAN, 0, 0, NAN], NAN]
    assert_close(compiled(source, {"x": x}), want)
    assert_close(run_stock_machine(after_the_passes(source), x), want)


@every_route
def test_a_norm_heeds_its_flags(route):
    x, gamma, beta = noise(3, 8), np.full(8, 2, "float32"), np.full(8, 5, "float32")
    wide = dtypes.widen(x)
    normal = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)

    def norm(**flags):
        return lambda x: ops.nn.layer_norm(x, const(gamma), const(beta), -1, **flags)

    cases = {"center": (norm(center=False), normal * 2), "scale": (norm(scale=False), normal + 5)}
    assert_cases(route, cases, None, x=x)


@every_route
def test_a_dequantize_to_float16_saturates(route):
    def dequantize(x):
        function = ops.qnn.op.dequantize if IR == "relay" else ops.dequantize
        zero = const(1, "int32" if IR == "relay" else "int8")
        return function(x, const(1000, "float32"), zero, out_dtype="float16")

    cases = {"dequantize": (dequantize, [65504, 2000, -65504])}
    assert_cases(route, cases, x=np.int8([100, 3, -100]))


@every_route
def test_an_average_pool_of_int64_is_exact(route):
    top = 2**63 - 1
    x = np.array([[[top, top - 2, 2**53 + 1, 2**53 + 5, -top, -top + 1]]])
    border = {"padding": (1, 1), "count_include_pad": False}
    pairs = [[[top - 1, 2**53 + 3, -top + 1]]]
    padded = [[[top, (top + 2**53 - 1) // 2, -((top - 2**53 - 5) // 2), -top + 1]]]
    cases = {
        "pool": (lambda x: ops.nn.avg_pool1d(x, (2,), (2,)), pairs),
        "padded": (lambda x: ops.nn.avg_pool1d(x, (2,), (2,), **border), padded),
        "adaptive": (lambda x: ops.nn.adaptive_avg_pool1d(x, (3,)), pairs),
    }
    assert_cases(route, cases, x=x)


@pytest.mark.parametrize("route", [compiled, stock_build])
def test_a_float64_resize_is_tvms_with_all_its_bits(route):
    def resizes(x):
        return tuple(
            ops.image.resize2d(x, (7, 3), method=method, coordinate_transformation_mode=mode, **how)
            for mode in ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
            for method, how in [("linear", {}), ("cubic", {"cubic_exclude": mode == "asymmetric"})]
        )

    x = noise(1, 1, 4, 5)
    want = run_stock(build(resizes, x=x), x)
    feeds = {"x": 1 + dtypes.widen(x) * 1e-9}  # float32 would see nothing but ones
    got = route(build(resizes, **feeds), feeds)
    assert_close([(y - 1) * 1e9 for y in got], want, 0, atol=1e-5)


def test_a_float64_resize_that_would_lose_bits_is_refused():
    how = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    module = build(lambda x: ops.image.resize2d(x, (4, 4), **how), x=np.ones((1, 1, 2, 2)))
    with pytest.raises(dp.Error, match="would lose bits"):
        dp.WidenOps()(module)


@every_route
def test_a_float64_batch_norm_keeps_its_epsilon(route):
    one, zero = const([1.0]), const([0.0])
    inference = {} if IR == "relay" else {"training": False}

    def norm(x):
        return ops.nn.batch_norm(x, one, zero, zero, zero, 1, epsilon=0.1, **inference)[0]

    assert_cases(route, {"norm": (norm, [[0.1**-0.5]])}, None, x=np.ones((1, 1)))


@pytest.mark.relay
@pytest.mark.parametrize("route", [compiled, stock_build])
def test_quantized_products_of_int16(route):
    def conv(zero, **how):
        weights, one = const(np.full((1, 2, 1, 1), 100, "int8")), const(1, "float32")
        points = const(zero, "int32"), const(0, "int32")
        how |= {"kernel_size": (1, 1), "channels": 1}
        return lambda x: ops.qnn.op.conv2d(x, weights, *points, one, one, **how)

    def dense(x):
        weights, one = const(np.full((1, 2), 100, "int8")), const(1, "float32")
        points = const(-10000, "int32"), const(1, "int32")
        return ops.qnn.op.dense(ops.reshape(x, (1, 2)), weights, *points, one, one, units=1)

    cases = {
        "conv": (conv(0), [[[[6_000_000]]]]),
        "shifted": (conv(-10000, padding=(0, 1)), [[[[0, 8_000_000, 0]]]]),
        "dense": (dense, [[7_920_000]]),
    }
    assert_cases(route, cases, x=np.full((1, 2, 1, 1), 30000, "int16"))


def test_a_hand_built_product_with_bias_and_relu_is_left_as_it_is():
    module = build(
        lambda x: ops.nn.relu(matmul(x, const(noise(4, 4))) + const(noise(4))), x=noise(2, 4)
    )
    assert dp.pipeline()(module).same_as(module)


@pytest.mark.parametrize("prepare", [dp.from_onnx, after_the_passes])
def test_our_kernels_need_no_guards_and_fuse_an_imported_relu(prepare):
    source = parse(
        """(float[1, 16, 8, 8] x) => (y) {
            c = Conv(x, w)  r = Relu(c)  p = MaxPool<kernel_shape=[2, 2]>(r)  y = Tanh(p)
        }""",
        w=noise(16, 16, 1, 1),
    )
    module = prepare(source)
    assert len(nodes_in(module, "relu")) == 1
    program = tvm_ir.read(module, with_sizes=True)
    left = [node.op for node in without_guards(program).walk()]
    assert left == ["conv", "relu", "max_pool", "tanh"]
    convolution = parse("(float[1, 16, 8, 8] x) => (y) { y = Conv(x, w) }", w=noise(16, 16, 1, 1))
    alone = kernels_in(cpu.build(tvm_ir.read(dp.from_onnx(convolution))))
    assert len(kernels_in(cpu.build(program))) <= len(alone) + 1  # the pool's
