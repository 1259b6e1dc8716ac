"""ONNX's ops with random attributes, sizes and special values, held against ONNX Runtime."""

import math

import numpy as np
from onnx_models import assert_close
from random_models import Draft, on_onnx_runtime, seeds
from routes import assert_each, compiled, interpreted, stock_build

# ONNX does not say what a NaN does to an order, and ONNX Runtime's answer depends on its place.
ORDERED = (math.inf, -math.inf)
GROUPS = 6  # a seed takes the ops of one
FUNCTIONS = (
    "Abs Neg Relu Sign Floor Ceil Round Sqrt Reciprocal Exp Log Tanh Sinh Cosh Asinh Atanh Atan"
    " Asin Acos Erf Sigmoid Softplus Softsign HardSwish IsNaN IsInf"
)


def unary(draft, op, **attributes):
    return draft.node(op, draft.feed(draft.shape(2)), **attributes)


def with_alpha(draft, op):
    return unary(draft, op, alpha=draft.pick(0.25, 1.0, 2.0))


def binary(draft, op):
    shape = draft.shape(3)
    other = [draft.pick(1, size) for size in shape][draft.between(0, 2) :]
    second = draft.pick(draft.feed(other), draft.constant(draft.pick(0, 1, -2.5, math.inf)))
    return draft.node(op, *draft.rng.permutation([draft.feed(shape), second]).tolist())


def clip(draft, op):
    """Both bounds are given: for a missing one, ONNX's reference and ONNX Runtime disagree."""
    bounds = draft.between(-3, 3), draft.pick(draft.between(-3, 3), math.inf)
    return draft.node(op, draft.feed(draft.shape(2)), *map(draft.constant, bounds))


def reduction(draft, op):
    shape, axes = draft.shape(3), draft.rng.permutation(3)[: draft.between(1, 3)]
    x = draft.feed(shape, ORDERED) if op in ("ReduceMax", "ReduceMin") else draft.feed(shape)
    return draft.node(op, x, draft.integers(axes), keepdims=draft.between(0, 1))


def position(draft, op):
    how = {key: draft.between(0, 1) for key in ("keepdims", "select_last_index")}
    return draft.node(op, draft.feed(draft.shape(3), ORDERED), axis=draft.between(-3, 2), **how)


def along_axis(draft, op):
    return draft.node(op, draft.feed(draft.shape(3), ()), axis=draft.between(-3, 2))


def running_sum(draft, op):
    how = {key: draft.between(0, 1) for key in ("exclusive", "reverse")}
    return draft.node(op, draft.feed(draft.shape(2)), draft.integers(draft.between(-2, 1)), **how)


def top_k(draft, op):
    shape, axis = draft.shape(2), draft.between(0, 1)
    x, k = draft.feed(shape, ORDERED), draft.integers([draft.between(1, shape[axis])])
    return draft.node(op, x, k, results=2, axis=axis, largest=draft.between(0, 1))[draft.pick(0, 1)]


def window(draft):
    rank = draft.between(1, 2)
    extents = draft.between(2, 3, rank)
    how = {"kernel_shape": extents, "strides": draft.between(1, 2, rank)}
    shape = (1, draft.pick(2, 20), *draft.between(6, 12, rank))
    return shape, how | {"pads": draft.between(0, 1, 2 * rank)}


def pool(draft, op):
    shape, how = window(draft)
    if op == "MaxPool":
        return draft.node(op, draft.feed(shape, ORDERED), ceil_mode=draft.between(0, 1), **how)
    return draft.node(op, draft.feed(shape), count_include_pad=draft.between(0, 1), **how)


def conv(draft, op):
    (shape, how), groups = window(draft), draft.pick(1, 2)
    channels = (4, shape[1] // groups) if op == "Conv" else (shape[1], 2)
    weights = draft.constant(draft.numbers((*channels, *how["kernel_shape"])))
    how["dilations"] = draft.between(1, 2, len(shape) - 2)
    return draft.node(op, draft.feed(shape), weights, group=groups, **how)


def gemm(draft, op):
    (rows, depth), columns, flipped = draft.shape(2), draft.between(1, 40), draft.between(0, 1)
    weights = draft.numbers((columns, depth) if flipped else (depth, columns))
    operands = map(draft.constant, (weights, draft.numbers((columns,))))
    return draft.node(op, draft.feed((rows, depth)), *operands, transB=flipped, alpha=0.5)


def norm(draft, op):
    shape = draft.shape(3)
    size = shape[-1] if op == "LayerNormalization" else shape[1]
    vectors = (draft.constant(draft.numbers((size,))) for _ in range(2))
    return draft.node(op, draft.feed(shape, [math.nan]), *vectors, epsilon=draft.pick(1e-2, 0.5))


def pad(draft, op):
    widths, mode = draft.between(0, 2, 4), draft.pick("constant", "edge", "reflect", "wrap")
    operands = draft.integers(widths), draft.constant(draft.pick(0, -math.inf, 1.5))
    return draft.node(op, draft.feed((3, draft.shape(1)[0] + 1)), *operands, mode=mode)


def resize(draft, op):
    mode = draft.pick("half_pixel", "align_corners", "asymmetric")
    how = {"mode": draft.pick("linear", "cubic"), "coordinate_transformation_mode": mode}
    sizes = draft.integers([1, 2, *draft.between(2, 9, 2)])
    return draft.node(op, draft.feed((1, 2, 5, 4), ()), "", "", sizes, **how)


WRITERS = {
    FUNCTIONS: unary,
    "LeakyRelu Elu Selu Celu HardSigmoid": with_alpha,
    "Add Sub Mul Div Max Min Equal Less LessOrEqual Greater GreaterOrEqual": binary,
    "Clip": clip,
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare": reduction,
    "ArgMax ArgMin": position,
    "Softmax LogSoftmax Hardmax": along_axis,
    "CumSum": running_sum,
    "TopK": top_k,
    "MaxPool AveragePool": pool,
    "Conv ConvTranspose": conv,
    "Gemm": gemm,
    "LayerNormalization InstanceNormalization": norm,
    "Pad": pad,
    "Resize": resize,
}
OPS = [(op, write) for names, write in WRITERS.items() for op in names.split()]
# Where terms of about 4 cancel, and where ONNX Runtime's polynomials are only so near to 0.
CANCELLING = ("Layer", "Instance", "Resize", "LogSoftmax", "Sigmoid", "Hard")


@seeds(2, 20 * GROUPS)
def test_each_op_agrees_with_onnx_runtime(seed):
    draft = Draft(seed)
    names = [write(draft, op) for op, write in OPS[seed % GROUPS :: GROUPS]]
    model = draft.model(names)
    want = on_onnx_runtime(model, draft.feeds)

    def compare(name, got, expected):
        assert got.dtype == expected.dtype
        if name.startswith("MaxPool"):  # ONNX Runtime starts from the lowest number, not from -inf
            expected = np.where(expected == np.finfo(expected.dtype).min, -np.inf, expected)
        assert_close([got], [expected], atol=1e-5 if name.startswith(CANCELLING) else 0)

    for route in interpreted, compiled, stock_build:
        labels = [f"{name} by {route.__name__}" for name in names]
        assert_each(labels, route(model, draft.feeds), want, compare)
