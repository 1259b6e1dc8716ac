"""An attention is one kernel, which takes a block of queries at a time."""

import numpy as np
import pytest
from cpu_programs import BATCH, F16, F32, LENGTH, build, check, feeds, program, weight

from tvm_dtype_passes.graph import dims
from tvm_dtype_passes.graph.builder import op
from tvm_dtype_passes.graph.indexing import permute, reshape
from tvm_dtype_passes.reference.interpreter import Interpreter

KEYS = dims.symbol("keys")


def attend(q, k, v, mask=None):
    scores = op.matmul(q, k) * 0.25
    return op.matmul(op.softmax(scores if mask is None else scores + mask, axis=q.rank - 1), v)


@pytest.mark.parametrize(
    ("dtype", "q", "k", "v"),
    [
        (F32, (2, 3, 101, 8), (2, 3, 8, 53), (2, 3, 53, 20)),
        (F16, (3, 50, 16), (3, 16, 50), (3, 50, 16)),
        pytest.param(F32, (49, 5), (5, 2500), (2500, 33), marks=pytest.mark.slow_on_relay),
        pytest.param(F32, (3, 31, 8), (3, 8, 40), (1, 40, 4), marks=pytest.mark.slow_on_relay),
        pytest.param(F32, (3, 31, 8), (1, 8, 40), (1, 40, 4), marks=pytest.mark.slow_on_relay),
    ],
    ids=["odd sizes", "float16", "many keys", "shared values", "shared keys and values"],
)
def test_of_fixed_sizes(dtype, q, k, v):
    kinds = check(attend, (dtype, q), (dtype, k), (dtype, v))
    assert set(kinds) == {"map", "attention"}


def test_of_symbolic_sizes_with_heads_side_by_side():
    def layer(q, k, v, mask):
        heads = permute(q, [0, 2, 1, 3]), permute(k, [0, 2, 3, 1]), permute(v, [0, 2, 1, 3])
        return permute(attend(*heads, mask), [0, 2, 1, 3])

    shapes = [(BATCH, n, 3, 8) for n in (LENGTH, KEYS, KEYS)] + [(BATCH, 1, LENGTH, KEYS)]
    sizes = [(2, 99, 99), (1, 1, 1300), (1, 2, 7), (3, 51, 1), (0, 5, 5), (1, 0, 5)]
    sizes = [dict(zip([BATCH, LENGTH, KEYS], numbers)) for numbers in sizes]
    assert "attention" in check(layer, *((F32, shape) for shape in shapes), sizes=sizes)


@pytest.mark.slow_on_relay
def test_with_heads_and_batch_as_one_axis():
    def layer(q, k, v, mask):
        weights = op.softmax(reshape(op.matmul(q, k), (2, 3, 20, 20)) + mask, axis=3)
        return op.matmul(reshape(weights, (6, 20, 20)), v)

    shapes = (6, 20, 8), (6, 8, 20), (6, 20, 8), (2, 1, 1, 20)
    assert "attention" in check(layer, *((F32, shape) for shape in shapes))


@pytest.mark.parametrize(
    "layer",
    [
        lambda q, k, v: [(p := op.softmax(op.matmul(q, k), axis=2)), op.matmul(p, v)],
        lambda q, k, v: op.matmul(op.softmax(op.matmul(q, k), axis=1), v),
        lambda q, k, v: op.matmul(permute(op.softmax(op.matmul(q, k), axis=2), [0, 2, 1]), v),
        lambda q, k, v: op.matmul(op.softmax(permute(op.matmul(q, k), [1, 0, 2]), axis=2), v),
        lambda q, k, v: op.matmul(op.softmax(op.matmul(q, k), axis=2), weight(9, 9, dtype=F32)),
    ],
    ids=["weights returned", "over queries", "weights turned", "scores turned", "by a constant"],
)
@pytest.mark.slow_on_relay
def test_what_only_looks_like_one_stays_apart(layer):
    assert "attention" not in check(layer, *[(F32, (9, 9, 9))] * 3)


def test_a_nan_or_an_empty_mask_stays_in_its_row():
    source = program(attend, *((F32, x) for x in [(60, 8), (8, 40), (40, 8), (60, 40)]))
    q, _, _, mask = arrays = feeds(source, {})
    q[7, 3], mask[50], mask[20, 1:] = np.nan, -np.inf, -np.inf
    (got,), (want,) = build(source).run(arrays), Interpreter(source).run(arrays)
    assert np.flatnonzero(np.isnan(got).any(1)).tolist() == [7, 50]
    np.testing.assert_allclose(got, want, atol=1e-6)
