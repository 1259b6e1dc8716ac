"""The generated kernels against NumPy: every kind of loop, with sizes that fit no tile."""

import functools
import importlib

import numpy as np
import pytest
import tvm
from cpu_programs import BATCH, F16, F32, LENGTH, assert_agrees, build, check, feeds, weight

from tvm_dtype_passes import tvm_ir
from tvm_dtype_passes.graph.builder import op
from tvm_dtype_passes.graph.indexing import slice_axis
from tvm_dtype_passes.tvm_ir.version import IR

SIZES = [{BATCH: 1, LENGTH: 1}, {BATCH: 2, LENGTH: 7}, {BATCH: 3, LENGTH: 45}]
matmul = functools.partial(op.matmul, dtype=F32)


def wide(x):
    return op.cast(x, dtype=F32)


def window(rank=2, stride=1, gap=1, pad=(0, 0)):
    return {"strides": (stride,) * rank, "dilation": (gap,) * rank, "padding": (pad,) * rank}


def conv(x, *shape, groups=1, **sliding):
    return op.conv(x, weight(*shape), dtype=F32, groups=groups, **window(x.rank - 2, **sliding))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 300, 77), (2, 64, 64), (13, 70, 9), (32, 129, 130), (301, 40, 33), (115, 900, 400)],
)
def test_product_with_weights(rows, depth, columns):
    def layer(x, ballast):
        y = matmul(x, weight(depth, columns)) + wide(weight(columns))
        return op.cast(op.relu(y), dtype=F16), -ballast

    # The second input keeps the module from being too small for our kernels.
    check(layer, (F16, (rows, depth)), (F32, (4096,)))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 17, 50), (3, 50, 21)),
        ((2, 1, 17, 50), (3, 50, 21)),
        ((5, 1, 70), (5, 70, 33)),
        ((70, 90), (90,)),
        ((90,), (90, 70)),
    ],
)
def test_product_of_two_inputs(left, right):
    check(matmul, (F32, left), (F32, right))


@pytest.mark.parametrize(
    ("rows", "dtype", "shape", "is_transposed"),
    [
        (LENGTH, F16, (259, 272), True),
        pytest.param(LENGTH, F32, (272, 304), False, marks=pytest.mark.slow_on_relay),
        pytest.param(2, F32, (259, 4112), True, marks=pytest.mark.slow),
        pytest.param(2, F16, (272, 304), False, marks=pytest.mark.slow),
        pytest.param(130, F16, (259, 1040), True, marks=pytest.mark.slow),
    ],
)
def test_weights_that_are_a_parameter_are_packed_by_the_product(rows, dtype, shape, is_transposed):
    def layer(x, w):
        return op.relu(matmul(x, w, transpose_b=is_transposed))

    sizes = [{LENGTH: n} for n in (0, 1, 2, 3, 13, 300)] if rows == LENGTH else [{}]
    inputs = (dtype, (rows, shape[is_transposed])), (dtype, shape)
    assert check(layer, *inputs, sizes=sizes) == ["product"]


def test_product_of_integers_is_exact():
    def product(x):
        return op.matmul(x, weight(100, 37, dtype="int8"), dtype="int32")

    check(product, ("int8", (23, 100)))


def attention(x):
    batch, length, _ = x.shape
    q, k, v = (
        op.transpose(
            op.reshape(matmul(x, weight(48, 48)), shape=(batch, length, 4, 12)),
            axes=axes,
        )
        for axes in [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)]
    )
    mixed = matmul(op.softmax(matmul(q, k) * 0.002, axis=3), v)
    return op.reshape(op.transpose(mixed, axes=(0, 2, 1, 3)), shape=x.shape) + wide(x)


def test_attention():
    check(attention, (F16, (2, 19, 48)))


def test_attention_of_any_batch_and_length():
    check(attention, (F16, (BATCH, LENGTH, 48)), sizes=SIZES)


@pytest.mark.parametrize(
    ("data", "kernel", "options"),
    [
        ((1, 3, 33, 31), (20, 3, 7, 7), {"stride": 2, "pad": (3, 3)}),
        ((2, 24, 11, 13), (35, 24, 3, 3), {"pad": (1, 1)}),
        ((1, 64, 14, 15), (64, 64, 3, 3), {"pad": (1, 1)}),
        ((1, 32, 14, 14), (16, 32, 1, 1), {"stride": 2}),
        ((1, 20, 12, 12), (8, 20, 3, 3), {"gap": 2, "pad": (2, 1)}),
        ((1, 36, 9, 9), (30, 12, 3, 3), {"groups": 3, "pad": (1, 1)}),
        ((2, 21, 10, 10), (21, 1, 3, 3), {"groups": 21, "stride": 2, "pad": (1, 1)}),
        ((1, 8, 17, 17), (16, 1, 5, 5), {"groups": 8, "pad": (2, 2)}),
        ((2, 18, 70), (10, 18, 3), {"pad": (1, 1)}),
        ((1, 4, 8, 9, 10), (6, 4, 2, 3, 3), {"pad": (1, 0)}),
    ],
)
def test_convolution(data, kernel, options):
    check(lambda x: conv(x, *kernel, **options), (F16, data))


def test_transposed_convolution():
    def upsample(x):
        sliding = window(stride=2, pad=(1, 1)) | {"output_padding": (1, 0)}
        return op.conv_transpose(x, weight(20, 9, 3, 4), dtype=F32, **sliding)

    check(upsample, (F16, (2, 20, 8, 9)))


def test_weights_that_are_computed_from_constants():
    def dequantized(x):
        weights = (wide(weight(70, 50, dtype="uint8")) - 100) * weight(50, dtype=F32)
        return matmul(x, weights), matmul(x, wide(weight(70, 33, dtype="bfloat16")))

    check(dequantized, (F32, (30, 70)))


def residual_network(x):
    def layer(x, *shape, **options):
        return op.cast(op.relu(conv(x, *shape, **options) * 0.1), dtype=F16)

    x = layer(x, 24, 3, 3, 3, pad=(1, 1))
    x = op.max_pool(x, window=(3, 3), **window(stride=2, pad=(1, 1)))
    x = x + layer(layer(x, 24, 1, 3, 3, groups=24, pad=(1, 1)), 24, 24, 3, 3, pad=(1, 1))
    return x, op.mean(wide(x), axes=(2, 3))


def test_convolutions_hand_on_their_layout():
    kinds = check(residual_network, (F16, (2, 3, 20, 22)))
    # The input's channels are moved innermost once, and no copy stands between two layers.
    assert kinds[:5] == ["map", "product", "reduce", "reduce", "product"]


@pytest.mark.parametrize(("outputs", "between"), [(24, []), (16, ["map"])])
def test_convolutions_hand_on_their_layout_without_a_scale_too(outputs, between):
    """With few outputs, a padded copy takes the place of gathering the windows."""

    def two_layers(x):
        x = op.cast(op.relu(conv(x, 32, 24, 3, 3, pad=(1, 1))), dtype=F16)
        return conv(x, outputs, 32, 3, 3, pad=(1, 1))

    kinds = check(two_layers, (F16, (1, 24, 10, 11)))
    assert kinds == ["map", "product", *between, "product", "map"]


def test_convolutions_of_any_batch_and_width():
    check(residual_network, (F16, (BATCH, 3, 10, LENGTH)), sizes=SIZES)


@pytest.mark.parametrize("channels", [3, 20])
def test_pools(channels):
    def pools(x):
        sliding = {"window": (3, 2), **window(stride=2, pad=(1, 1))}
        averages = (op.avg_pool(x, count_padding=count, **sliding) for count in (False, True))
        return op.max_pool(x, **sliding), *averages

    check(pools, (F32, (2, channels, 19, 21)))


def padded_windows(x):
    sliding = window(pad=(1, 1))
    depthwise = op.conv(x, weight(20, 1, 3, 3, dtype=F32), groups=20, dtype=F32, **sliding)
    return op.max_pool(x, window=(3, 3), **sliding), depthwise


def test_padded_windows_are_added_to_an_image_in_another_layout():
    def residuals(x):
        channels_last = op.conv(x, weight(20, 20, 1, 1, dtype=F32), dtype=F32, **window())
        return [x + y for y in padded_windows(channels_last)]

    check(residuals, (F32, (1, 20, 6, 7)))


def test_padded_windows_of_a_broadcast_image():
    check(lambda x: padded_windows(op.broadcast_to(x, shape=(2, 20, 6, 7))), (F32, (1, 20, 1, 1)))


def reductions(x):
    chosen = [(0,), (1,), (2,), (0, 2), (0, 1, 2)]
    yield from (op.sum(x * x, axes=axes) for axes in chosen)
    yield from (op.max(x, axes=(2,)), op.min(x, axes=(0,)), op.mean(x + 1, axes=(1, 2)))
    yield from (op.softmax(x, axis=axis) for axis in (1, 2))
    yield op.log_softmax(x, axis=2)


def test_reductions():
    check(reductions, (F32, (5, 21, 43)))


def test_reductions_of_any_batch_and_length():
    check(reductions, (F32, (BATCH, 5, LENGTH)), sizes=SIZES)


def test_layer_norm():
    def norm(x):
        gamma, beta = weight(100, dtype=F32), weight(100, dtype=F32)
        return op.layer_norm(x + 3, gamma, beta, axes=(1,), along=(1,), epsilon=1e-5)

    check(norm, (F32, (33, 100)))


def test_batch_norm():
    native = importlib.import_module(f"tvm.{IR}")
    rng = np.random.default_rng(0)
    vectors = rng.uniform(0.5, 2, (4, 20)).astype(F32)
    x = native.Var("x", native.TensorType([2, 20, 8, 9], F32))
    options = {"training": False} if IR == "relax" else {}
    y = native.op.nn.batch_norm(x, *map(native.const, vectors), axis=1, **options)[0]
    if IR == "relax":
        builder = native.BlockBuilder()
        with builder.function("main", [x]):
            builder.emit_func_output(y)
    source = tvm_ir.read(builder.get() if IR == "relax" else tvm.IRModule.from_expr(y))
    assert_agrees(source, build(source).run, feeds(source, {}))


def test_moves():
    def moves(x):
        halves = -slice_axis(x, 2, 17, 18), slice_axis(x, 2, 0, 17)
        yield op.concat(*halves, axis=2) * x
        yield op.transpose(x, axes=(2, 0, 1))
        yield op.reshape(op.transpose(x, axes=(1, 0, 2)), shape=(20, 105)) + 1
        yield op.pad(x, 2, widths=((0, 0), (1, 2), (3, 0)))
        yield op.broadcast_to(slice_axis(x, 0, 1, 1), shape=(4, 20, 35))
        yield slice_axis(x, 2, 1, 11, 3)

    check(moves, (F16, (3, 20, 35)))


@pytest.mark.parametrize("dtype", [F16, "int8", "bool"])
def test_takes_at_fixed_indices(dtype):
    def takes(x):
        yield op.take(x, np.arange(40).reshape(20, 2) // 3 - 5, axis=2, mode="wrap")
        yield op.take(op.transpose(x, axes=(2, 0, 1)), np.arange(-2, 25), axis=2, mode="clip")
        yield op.take(x, -1, axis=1)

    check(takes, (dtype, (3, 20, 35)))


def test_a_transposition_of_any_size():
    sizes = [{BATCH: 1, LENGTH: 70}, {BATCH: 37, LENGTH: 5}, {BATCH: 48, LENGTH: 61}]
    check(lambda x: op.transpose(x * 2, axes=(1, 0)), (F16, (BATCH, LENGTH)), sizes=sizes)


@pytest.mark.parametrize("dtype", [F16, F32, "int8", "uint8", "int32"])
def test_arithmetic_and_logic(dtype):
    def compute(x, y, mask):
        chosen = (x < y) & mask | op.equal(x, y)
        return op.where(chosen, x * y - x, op.maximum(x, y)), ~chosen, op.cast(mask, dtype=dtype)

    check(compute, (dtype, (30, 77)), (dtype, (77,)), ("bool", (30, 1)))
