"""A call means what stock TVM computes, whether a row can express it or it stays opaque."""

import numpy as np
import pytest
import tvm
from cpu_programs import program
from modules import IR, build, const, function_of, ops, run_stock, tensor_type
from native_calls import CALLS, operands
from onnx_models import assert_close, noise

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.graph.builder import op
from tvm_dtype_passes.graph.program import Value
from tvm_dtype_passes.tvm_ir.reading import Call, Literal
from tvm_dtype_passes.tvm_ir.result_shapes import gives_shapes_of
from tvm_dtype_passes.tvm_ir.version import name_and_type

nn = ops.nn
X = noise(2, 4, 5, 6)


def w(*shape):
    return const(noise(*shape))


def opaque_ops(module):
    return [node.op for node in tvm_ir.read(module).walk() if node.kind == "opaque"]


def depthwise(x, weights, **layouts):
    return nn.conv2d(x, weights, groups=4, channels=8, kernel_size=(3, 3), **layouts)


EXPRESSED = {
    "dropout": lambda x: nn.dropout(x, 0.3) if IR == "relay" else nn.dropout(x, 0.3)[0],
    "ceil_mode": lambda x: nn.avg_pool2d(x, (2, 2), (3, 3), padding=(1, 1), ceil_mode=True),
    "pool with channels last": lambda x: nn.max_pool2d(x, (2, 3), layout="NHWC"),
}
if IR == "relay":
    EXPRESSED |= {
        "more strides than starts": lambda x: ops.strided_slice(x, [0], [2], [1, 2]),
        "a stride that only reverses": lambda x: ops.strided_slice(x, [0], [2], [1, -1]),
        "depthwise multiplier": lambda x: depthwise(x, w(4, 2, 3, 3)),
        "depthwise multiplier with channels last": lambda x: depthwise(
            ops.transpose(x, (0, 2, 3, 1)), w(3, 3, 4, 2), data_layout="NHWC", kernel_layout="HWOI"
        ),
    }
    OPAQUE = {
        "group norm with channels last": lambda x: nn.group_norm(x, w(6), w(6), 2, axis=3),
    }
else:
    EXPRESSED |= {
        "scalar index": lambda x: ops.take(x, tvm.tirx.IntImm("int64", 1), 1),
        "scalar operand": lambda x: ops.subtract(tvm.tirx.FloatImm("float32", 2), x),
        "squeeze of a longer axis": lambda x: ops.squeeze(ops.expand_dims(x, 0), [0, 1]),
    }
    OPAQUE = {
        "norm over unsorted axes": lambda x: nn.layer_norm(x, w(6, 5), w(6, 5), [3, 2]),
    }


@pytest.mark.parametrize("name", [*EXPRESSED, *OPAQUE])
def test_an_unusual_call(name):
    module, feeds = build((EXPRESSED | OPAQUE)[name], x=X), {"x": X}
    assert bool(opaque_ops(module)) == (name in OPAQUE)
    want, model = run_stock(module, X, opt_level=1), dp.compile(module)
    for got in dp.evaluate(module, feeds), model.run(feeds):
        assert_close([y.astype("float32") for y in got.values()], want, atol=1e-5)  # terms cancel
    assert model.check(feeds).ok


@pytest.mark.relay
def test_samples_go_through_dropout_a_multiplier_and_an_opaque_call():
    x, weights = noise(1, 4, 3, 3, dtype="bfloat16"), noise(4, 2, 3, 3, dtype="bfloat16")

    def body(x):
        return ops.strided_slice(depthwise(nn.dropout(x, 0.3), const(weights)), [0], [1], [1, 2])

    module = build(body, x=x)
    model = dp.compile(module, samples=[{"x": x}])
    want = np.einsum("chw,cmhw->cm", dtypes.widen(x[0]), dtypes.widen(weights))
    assert_close(model.run({"x": x}).values(), [want.reshape(1, 8, 1, 1)[:, ::2]], atol=1e-6)
    assert model.check({"x": x}).ok


@pytest.mark.relay
def test_a_depthwise_multiplier_with_a_symbolic_batch():
    x = ops.var("x", shape=(ops.Any(), *X.shape[1:]))
    model = dp.compile(tvm.IRModule.from_expr(depthwise(x, w(4, 2, 3, 3))))
    want = run_stock(build(EXPRESSED["depthwise multiplier"], x=X), X, opt_level=1)
    assert_close(model.run({"x": X}).values(), want, atol=1e-5)  # terms cancel


@pytest.mark.relay
def test_channels_last_and_ceil_mode_with_a_symbolic_batch():
    weights = w(2, 2, X.shape[-1], 4)

    def network(x):
        y = ops.nn.conv2d(x, weights, data_layout="NHWC", kernel_layout="HWIO")
        return ops.nn.avg_pool2d(y, (2, 2), (2, 2), layout="NHWC", ceil_mode=True)

    x = ops.var("x", shape=(ops.Any(), *X.shape[1:]))
    model = dp.compile(tvm.IRModule.from_expr(network(x)))
    want = run_stock(build(network, x=X), X)
    assert_close(model.run({"x": X}).values(), want, atol=1e-5)  # terms cancel


def test_no_ordinary_call_is_opaque():
    feeds = operands("float32")
    calls = {name: call for name, call in CALLS.items() if name in tvm_ir.READERS}
    for name, call in calls.items():
        if not name.startswith("bitwise") and "shift" not in name:
            assert not opaque_ops(build(call, **feeds)), name


def test_a_call_knows_what_its_row_passed_over():
    x = Value("float32", (2,))
    attrs = {"axis": 0, "new": 0, "unset": None, "dtype": "float32"}
    call = Call("op", (x, Literal(None, 1), (Literal(None, 2),)), attrs, [x])
    assert (call.axis(), call[-1]) == (0, (2,))
    assert call.unseen() == ["new", 1]


def test_a_result_of_another_shape_is_noticed():
    x = Value("float32", (1, 3))
    assert gives_shapes_of([Value("float32", (3,))], "squeeze", [x], {"axes": (0,)})
    assert not gives_shapes_of([x], "squeeze", [x], {"axes": (1,)})
    assert not gives_shapes_of([x], "sum", [x], {"axes": (1,), "keepdims": True})


@pytest.mark.relay
@pytest.mark.parametrize(
    ("name", "data", "weights", "formula"),
    [
        ("conv1d", "NCW", "WIO", "ncw,kco->now"),
        ("conv1d", "NWC", "OIW", "nwc,ock->nwo"),
        ("conv1d_transpose", "NCW", "OIW", "ncw,ock->now"),
    ],
)
def test_weights_in_a_layout_that_relay_ignores(name, data, weights, formula):
    x = noise(2, 3, 3)
    kernel = noise(*(1 if letter == "W" else 3 for letter in weights))
    layouts = {"data_layout": data, "kernel_layout": weights}
    module = build(lambda x: getattr(nn, name)(x, const(kernel), **layouts), x=x)
    want = [np.einsum(formula, dtypes.widen(x), kernel)]
    assert_close(dp.compile(module).run({"x": x}).values(), want, atol=1e-6)  # terms cancel
    assert_close(run_stock(dp.CastOutputs("float64")(module), x), want, 1e-5, atol=1e-6)


@pytest.mark.relax
def test_a_range_whose_length_relax_miscounts_is_refused():
    with pytest.raises(dp.Error, match=r"4 elements for arange\(5, 0, -2\), which has 3"):
        dp.compile(build(lambda x: ops.arange(5, 0, -2), x=X))


def test_an_empty_batch_is_flattened():
    batch = ops.Any() if IR == "relay" else tvm.tirx.Var("n", "int64")
    module = function_of(lambda x: nn.batch_flatten(x), x=tensor_type((batch, 4, 3), "float32"))
    feeds = {"x": np.zeros((0, 4, 3), "float32")}
    for outputs in dp.evaluate(module, feeds), dp.compile(module).run(feeds):
        assert outputs["output_0"].shape == (0, 12)


@pytest.mark.parametrize("parts", [[], [tvm.ir.TupleType([])]], ids=["flat", "nested"])
def test_a_parameter_that_is_an_empty_tuple_stays(parts):
    """Relax's `nn` gives one to a module that packs its weights and has none."""
    types = {"x": tensor_type(X.shape, "float32"), "packed": tvm.ir.TupleType(parts)}
    module = function_of(lambda x, packed: ops.abs(x), **types)
    written = dp.CastOutputs("float64")(module)["main"]
    assert list(map(name_and_type, written.params)) == list(types.items())
    assert_close(dp.evaluate(module, {"x": X}).values(), [abs(X)], tolerance=0)
    assert_close(dp.compile(module).run({"x": X}).values(), [abs(X)], tolerance=0)


def test_a_compiled_model_takes_the_parts_of_a_tuple():
    tensor = tensor_type(X.shape, "float32")
    item = (tvm.relay if IR == "relay" else tvm.relax).TupleGetItem
    types = {"x": tensor, "pair": tvm.ir.TupleType([tensor, tensor])}
    model = dp.compile(function_of(lambda x, pair: ops.subtract(x, item(pair, 1)), **types))
    for x in X, X * 8:
        feeds = {"x": x, "pair.0": x * 2, "pair.1": x * 4}
        assert_close(model.run(feeds).values(), [x - x * 4], tolerance=0)


def test_the_largest_unsigned_index_does_not_count_from_the_end():
    at = np.array([1], "uint64")
    model = dp.compile(build(lambda x, at: ops.take(x, at, 0, mode="fast"), x=X, at=at))
    assert_close(model.run({"x": X, "at": at}).values(), [X[1:]], tolerance=0)
    with pytest.raises(dp.Error, match="ind"):
        model.run({"x": X, "at": np.array([2**64 - 1], "uint64")})


def test_a_scatter_whose_indices_cover_a_corner():
    x, updates = noise(2, 3, 4), noise(2, 1, 2)
    indices = np.array([[[2, 0]], [[-2, 1]]])
    module = build(lambda x: ops.scatter_elements(x, const(indices), const(updates), 1), x=x)
    want = x.copy()
    np.put_along_axis(want[..., :2], indices, updates, 1)
    assert_close(dp.compile(module).run({"x": x}).values(), [want], tolerance=0)


@pytest.mark.parametrize("flag", ["transpose_a", "transpose_b"])
def test_a_product_of_ours_is_written_with_its_transposition(flag):
    a, b = noise(2, 3, 3)
    source = program(lambda a, b: op.matmul(a, b, **{flag: True}), *[("float32", (3, 3))] * 2)
    want = a.T @ b if flag == "transpose_a" else a @ b.T
    assert_close(run_stock(tvm_ir.write(source), a, b), [want], atol=1e-6)
