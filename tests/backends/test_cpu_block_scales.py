"""Products of 16-bit floats, multiplied in int16, against exact sums."""

import os
import subprocess
import sys

import numpy as np
import pytest
from cpu_programs import LOADERS, SCRIPT, code_of
from onnx_models import bfloat16, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.backends.cpu.target import parse_target, why_foreign
from tvm_dtype_passes.tvm_ir.version import IR

slow = pytest.mark.slow
TARGETS = {
    "AVX-512 VNNI": {"mcpu": "cascadelake"},
    "AVX-VNNI": {"mcpu": "x86-64-v3", "mattr": ["+avxvnni"]},
    "AVX2": {"mcpu": "x86-64-v3"},
}
ROWS, DEPTH, COLUMNS = 45, 336, 70


def target_of(name):
    return parse_target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", **TARGETS[name]})


HERE = next((name for name in TARGETS if not why_foreign(target_of(name))), None)
runs_here = pytest.mark.skipif(not HERE, reason="this CPU has none of the instructions")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def uses_integers(model):
    return any(name in code_of(model._library, "ll") for name in ("vpdpwssd", "pmadd.wd"))


def product(weights, rows="n", target=HERE, dtype="float", **options):
    text = f"({dtype}[{rows},{len(weights)}] x) => (y) {{ y = MatMul(x, w) }}"
    options = options or {"precision": "mixed"}
    return dp.compile(parse(text, w=weights), target=target_of(target), **options)


def assert_as_near_as_float16(got, want, sizes):
    """sizes: the sums of the terms' magnitudes. Two float16 operands may cost 2**-10 of those."""
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (abs(got[finite] - want[finite]) <= 2**-10 * sizes[finite]).all()


def assert_right(model, x, weights):
    with np.errstate(invalid="ignore"):
        want, sizes = np.float64(x) @ weights, abs(np.float64(x)) @ abs(weights)
    assert_as_near_as_float16(model.run({"x": x})["y"], want, sizes)


def rows_of_each_kind(rows, depth):
    x = normal(rows, depth)
    yield x
    yield np.maximum(x, 0)
    yield x * np.logspace(-30, 30, rows, dtype="float32")[:, None]
    yield x * (normal(rows, depth, seed=1) > 2)
    yield np.exp(3 * x)
    yield np.eye(rows, depth, dtype="float32")
    yield np.full_like(x, 32767.99)
    for count in 1, 4, 20, 60:
        for size in 30, 300, 3e7:
            yield x * np.where(np.arange(depth) < count, size, 1).astype("float32")
    x[0], x[1 % rows, 3], x[-1, -1], x[rows // 2, 70] = 0, np.inf, np.nan, -np.inf
    yield x


def weights_of_each_kind():
    w, row, column = normal(DEPTH, COLUMNS), np.arange(DEPTH)[:, None], np.arange(COLUMNS)
    kinds = {
        "dense": w,
        "a column ignores 20 rows": w * ((row >= 20) | (column != 3)),
        "60 rows are tiny": w * np.where(row < 60, 2.0**-11, 1),
        "sparse": w * (normal(DEPTH, COLUMNS, seed=1) > 0.3),
        "block diagonal": w * (row // 128 == column // 24),
        "a giant in each column": w * np.where(row == 4 * column, 1000, 1),
        "a column of zeros": w * (column != 5),
        "equal": np.full_like(w, 255.9),
    }
    return {name: w.astype("float16").astype("float32") for name, w in kinds.items()}


WEIGHTS = weights_of_each_kind()


@runs_here
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[slow] * (n > 2)) for n, kind in enumerate(WEIGHTS)]
)
def test_each_result_is_as_near_as_with_float16_operands(kind):
    model = product(WEIGHTS[kind], ROWS)
    for x in rows_of_each_kind(ROWS, DEPTH):
        assert_right(model, x, WEIGHTS[kind])


@pytest.mark.slow_on_relay
@pytest.mark.parametrize("target", TARGETS)
def test_each_instruction_on_rows_of_any_number(target):
    model = product(WEIGHTS["dense"], target=target)
    assert uses_integers(model)
    for rows in () if why_foreign(target_of(target)) else (*range(26), 100, 700):
        for x in list(rows_of_each_kind(max(rows, 1), DEPTH))[::9]:
            assert_right(model, x[:rows], WEIGHTS["dense"])


@runs_here
def test_even_rows_take_the_integers_and_lose_less_than_float16_does():
    x, w = normal(ROWS, DEPTH).astype("float16").astype("float32"), WEIGHTS["dense"]
    model, want = product(w, ROWS), np.float64(x) @ w
    error = np.linalg.norm(model.run({"x": x})["y"] - want) / np.linalg.norm(want)
    assert 1e-5 < error < 1.5e-4  # float32 sums give 1e-7, and rounding the operands 2.9e-4
    for x in list(rows_of_each_kind(ROWS, DEPTH))[10:12]:
        assert model.check({"x": x.astype(bfloat16).astype("float32")}).ok
    whole = np.rint(4 * normal(ROWS, DEPTH))
    got = product(np.rint(9 * w), ROWS).run({"x": whole})["y"]
    np.testing.assert_array_equal(got, whole @ np.rint(9 * w))


@pytest.mark.parametrize(
    ("dtype", "rows", "options", "expected"),
    [
        ("float", 32, {"precision": None}, False),
        ("float16", 32, {"precision": None}, False),
        ("bfloat16", 32, {"precision": None}, True),
        pytest.param("bfloat16", 32, {"bf16": "float32"}, False, marks=slow),
        pytest.param("float", 32, {"precision": "bfloat16"}, True, marks=slow),
        pytest.param("float", 32, {"precision": "mixed", "keep_float32": ["x"]}, False, marks=slow),
        pytest.param("float", 4, {"precision": "mixed"}, False, marks=slow),
    ],
)
def test_only_a_plans_16_bit_products_are_rounded(dtype, rows, options, expected):
    w = WEIGHTS["dense"].astype("float32" if dtype == "float" else dtype)
    assert uses_integers(product(w, rows, "AVX2", dtype, **options)) == expected


def convolved(x, w):
    padded = np.pad(np.float64(x[0]), [(0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    with np.errstate(invalid="ignore"):
        return np.tensordot(w, windows, ([1, 2, 3], [0, 3, 4]))[None]


@runs_here
@pytest.mark.slow_on_relay
@pytest.mark.parametrize(
    ("channels", "weak_tap"), [(16, 1), (64, 1), pytest.param(64, 2**-10, marks=slow)]
)
def test_convolutions_with_bright_pixels_and_bright_channels(channels, weak_tap):
    w = normal(64, channels, 3, 3)
    w[7, :, 1, 1] *= weak_tap
    w = w.astype("float16").astype("float32")
    text = f"(float[1,{channels},14,16] x) => (y) {{ y = Conv<pads=[1,1,1,1]>(x, w) }}"
    model = dp.compile(parse(text, w=w), precision="mixed", target=target_of(HERE))
    assert uses_integers(model) == (weak_tap == 1)
    plain, pixel, channel, special = (normal(1, channels, 14, 16) for _ in range(4))
    pixel[..., 5, 5] *= 1e4
    channel[:, 3] *= 1e4
    special[0, 1, 2, 3], special[0, 2, 9, 9] = np.inf, np.nan
    for x in plain, pixel, channel, special:
        got = model.run({"x": x})["y"]
        assert_as_near_as_float16(got, convolved(x, w), convolved(abs(x), abs(w)))
    assert model.check({"x": plain.astype(bfloat16).astype("float32")}).ok


OTHERS = {
    "stacked weights": ("(float[3,n,80] x) => (y) { y = MatMul(x, w) }", (3, 20, 80), (3, 80, 33)),
    "transposed": (
        "(float[272,n] x) => (y) { y = Gemm<transA=1, transB=1>(x, w) }",
        (272, 19),
        (40, 272),
    ),
    "groups": (
        "(float[2,32,n] x) => (y) { y = Conv<group=2, strides=[2]>(x, w) }",
        (2, 32, 41),
        (80, 16, 5),
    ),
    "upsampling": (
        "(float[1,16,5,6] x) => (y) { y = ConvTranspose<strides=[2,2]>(x, w) }",
        (1, 16, 5, 6),
        (16, 9, 4, 4),
    ),
    "recurrence": (
        "(float[4,n,64] x) => (y) { y = GRU<hidden_size=64>(x, w, w) }",
        (4, 17, 64),
        (1, 192, 64),
    ),
}


@runs_here
@slow
@pytest.mark.parametrize(  # Relay holds bfloat16 of a symbolic size as float32
    "precision", ["mixed", pytest.param("bfloat16", marks=pytest.mark.relax)]
)
@pytest.mark.parametrize("name", OTHERS)
def test_other_products_pass_the_check(name, precision):
    text, x, w = OTHERS[name]
    source = parse(text, w=normal(*w) / 8)
    model = dp.compile(source, precision=precision, target=target_of(HERE))
    assert uses_integers(model)
    assert model.check({"x": normal(*x)}).ok


@runs_here
@slow
def test_the_threads_change_no_bit(tmp_path):
    product(WEIGHTS["dense"]).export(tmp_path / "model.so")
    x = normal(300, DEPTH)
    x[::50, 3] = 1e6
    np.save(tmp_path / "x.npy", x)
    results, script = [], SCRIPT.format(LOADERS["relax" if IR == "relax" else "vm"])
    for threads in "125":
        settings = os.environ | {"TVM_NUM_THREADS": threads}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=settings, check=True)
        results.append(np.load(tmp_path / "y.npy"))
        np.testing.assert_array_equal(results[-1], results[0])
    assert_as_near_as_float16(
        results[0], np.float64(x) @ WEIGHTS["dense"], abs(x) @ abs(WEIGHTS["dense"])
    )
