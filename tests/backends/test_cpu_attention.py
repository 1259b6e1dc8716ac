"""An attention is one kernel, which takes a block of queries at a time."""

import numpy as np
import pytest
from cpu_programs import (
    BATCH,
    F16,
    F32,
    LENGTH,
    assert_agrees,
    build,
    check,
    feeds,
    kernels_in,
    program,
    weight,
)

import tvm_dtype_passes as dp
from tvm_dtype_passes.backends.cpu.fusion.decomposition import expand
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
    sizes = [
        (2, 99, 99),
        (1, 1, 1300),
        (1, 2, 7),
        (3, 51, 1),
        (1, 9, 33),
        (1, 9, 64),
        (0, 5, 5),
        (1, 0, 5),
    ]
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
    ids=[
        "weights returned",
        "over queries",
        "weights transposed",
        "scores transposed",
        "by a constant",
    ],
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


def repeated(x, heads):
    *batch, groups, rows, columns = x.shape
    copies = op.broadcast_to(
        reshape(x, (*batch, groups, 1, rows, columns)), shape=(*batch, groups, heads, rows, columns)
    )
    return reshape(copies, (*batch, groups * heads, rows, columns))


@pytest.mark.parametrize("queries", [1, pytest.param(LENGTH, marks=pytest.mark.slow_on_relay)])
def test_heads_that_share_keys_and_values_read_one_copy(queries):
    def layer(q, k, v):
        return attend(q, permute(repeated(k, 3), [0, 1, 3, 2]) * 0.5, repeated(v, 3))

    inputs = [(F32, x) for x in [(BATCH, 6, queries, 16), *[(BATCH, 2, KEYS, 16)] * 2]]
    check(layer, *inputs, sizes=[{BATCH: 2, LENGTH: 21, KEYS: 37}])
    assert all(node.op != "broadcast_to" for node in expand(program(layer, *inputs)).walk())


@pytest.mark.parametrize(
    "keys",
    [
        lambda k, row: repeated(k, 3) * row,
        lambda k, row: reshape(op.broadcast_to(k, shape=(3, 2, 8, 8)), (6, 8, 8)),
    ],
    ids=["scaled by head", "tiled"],
)
@pytest.mark.slow_on_relay
def test_copies_that_differ_or_alternate_are_not_grouped(keys):
    inputs = [(F32, shape) for shape in [(6, 5, 8), (2, 8, 8), (6, 1, 1)]]
    check(lambda q, k, row: op.matmul(q, keys(k, row)), *inputs)


def test_a_mask_with_a_size_of_its_own_is_stretched_or_refused():
    width = dims.symbol("width")
    inputs = [(F32, x) for x in [(2, LENGTH, 8), (2, 8, KEYS), (2, KEYS, 8), (LENGTH, width)]]
    source = program(attend, *inputs)
    library = build(source)
    assert "attention" in kernels_in(library)
    for size in 19, 1:
        assert_agrees(source, library.run, feeds(source, {LENGTH: 5, KEYS: 19, width: size}))
    for keys, size in (19, 18), (19, 20), (1, 19):
        with pytest.raises(dp.Error, match="do not fit"):
            library.run(feeds(source, {LENGTH: 5, KEYS: keys, width: size}))


@pytest.mark.slow_on_relay
def test_each_operand_may_have_a_batch_of_its_own():
    batches = [dims.symbol(name) for name in "abc"]
    inputs = [(F16, (batch, 2, 9, 9)) for batch in batches]
    sizes = [dict(zip(batches, x)) for x in [(3, 3, 3), (1, 3, 1), (3, 1, 1), (1, 1, 3)]]
    check(attend, *inputs, sizes=sizes)
