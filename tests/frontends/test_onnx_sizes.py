"""Symbolic models on sizes and indices that fit and that don't, held against ONNX Runtime."""

import ast
import contextlib
import itertools
import re

import numpy as np
import onnxruntime
import pytest
import tvm
from modules import IR, build, const, ops
from onnx_models import assert_close, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.tvm_ir.version import to_tensor

onnxruntime.set_default_logger_severity(4)

CONSTANTS = {
    **{name: np.array([n]) for n, name in enumerate(["zero", "one", "two", "three"])},
    "last": np.array([-1]),
    "end": np.array([2**63 - 1]),
    "billion": np.array([10**9]),
    "million": np.array([10**6]),
    "by_two": np.array([-1, 2]),
    "one_two": np.array([1, 2]),
    "pads": np.array([2, 0, 1, 0]),
    "crops": np.array([-1, 0, -1, 0]),
    "image": np.array([1, 1, 0, 0]),
    "table": noise(3, 3),
    "w": noise(3, 2),
    "v": noise(3),
    "k": noise(1, 1, 2, 2),
    "scales": np.float32([1.5, 1]),
}
AS_IMAGE = "p = Unsqueeze(x, zero)  q = Unsqueeze(p, zero)"
SCORES = "t = Transpose(s)  u = MatMul(s, t)  y = Softmax(u)"
ONES = "a = Mul(z, z)  c = Sign(a)  i = Cast<to=7>(c)"
# `x` is n by 3 and `z` is m by 3, unless the case says otherwise.
QUICK = {
    "add": "y = Add(x, z)",
    "position table": "n = Shape<end=1>(x)  p = Slice(table, zero, n)  y = Add(x, p)",
    "reshape": "y = Reshape(x, by_two)",
    "topk": "y, i = TopK<axis=0>(x, two)",
    "split": "a, y = Split(x, one_two)",
    "concat": "y = Concat<axis=1>(x, z)",
    "product over n": "t = Transpose(x)  y = MatMul(t, z)",
    "conv": f"{AS_IMAGE}  y = Conv(q, k)",
    "first row": "y = Slice(x, zero, one)",
    "integer max": "i = Cast<to=6>(x)  y = ReduceMax(i, zero)",
    "gather": "y = Gather(x, two)",
}
MORE = {
    "add to a table": "y = Add(x, table)",
    "where": "c = Less(x, v)  y = Where(c, z, v)",
    "only the shape": "a = Concat<axis=1>(x, z)  y = Shape(a)",
    "reshape like": "s = Shape(z)  y = Reshape(x, s)",
    "weights times a reshape": "r = Reshape(x, by_two)  y = MatMul(table, r)",
    "expand": "s = Shape(z)  y = Expand(x, s)",
    "squeeze": "y = Squeeze(x, zero)",
    "unsqueeze": "y = Unsqueeze(x, one)",
    "flatten": "y = Flatten<axis=0>(x)",
    "tile": "y = Tile(x, one_two)",
    "halves": "a, y = Split<num_outputs=2>(x)",
    "last row": "y = Slice(x, last, end)",
    "backwards": "y = Slice(x, last, zero, zero, last)",
    "to a billion": f"s = Slice(x, zero, billion)  {SCORES}",
    "to a million": f"s = Slice(x, zero, million)  {SCORES}",
    "stack": "y = Concat<axis=0>(x, z)",
    "pad": "y = Pad(x, pads)",
    "edge": 'y = Pad<mode="edge">(x, pads)',
    "reflect": 'y = Pad<mode="reflect">(x, pads)',
    "crop": "y = Pad(x, crops)",
    "matmul": "y = MatMul(x, w)",
    "gemm": "y = Gemm(x, table, z)",
    "float64 product": "a = Cast<to=11>(x)  t = Transpose(a)  y = MatMul(t, a)",
    "einsum": 'y = Einsum<equation="ij,ik->jk">(x, z)',
    "max pool": f"{AS_IMAGE}  y = MaxPool<kernel_shape=[2,2]>(q)",
    "transposed conv": f"{AS_IMAGE}  y = ConvTranspose<strides=[2,2]>(q, k)",
    "sum": "y = ReduceSum(x, zero)",
    "max": "y = ReduceMax(x, zero)",
    "prod": "y = ReduceProd(x, zero)",
    "argmax": "y = ArgMax(x)",
    "softmax": "y = Softmax<axis=0>(x)",
    "cumsum": "a = Squeeze(zero)  y = CumSum(x, a)",
    "sine": "y = Sin(x)",
    "layer norm": "y = LayerNormalization(x, v)",
    "norm over n": "t = Transpose(x)  y = LayerNormalization(t, v)",
    "resize": 'y = Resize<mode="linear">(x, , scales)',
    "nonzero": "y = NonZero(x)",
    "trilu": "y = Trilu(x)",
    "shorter": "n = Shape<end=1>(x)  s = Sub(n, two)  y = ConstantOfShape(s)",
    "gather elements": f"{ONES}  y = GatherElements<axis=1>(x, i)",
    "scatter": f"{ONES}  y = ScatterElements(x, i, z)",
    "top m": "m = Shape<end=1>(z)  y, i = TopK<axis=0>(x, m)",
}


def source_of(body, inputs="float[n,3] x, float[m,3] z"):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return parse(
        f"({inputs}) => (y) {{ {body} }}", **{k: CONSTANTS[k] for k in CONSTANTS if k in words}
    )


def onnx_runtime(source):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source.SerializeToString(), options)

    def run(feeds):
        with contextlib.suppress(Exception):
            return session.run(None, feeds)

    return run


def broadcasts_0_with_1(source, feeds):
    """ONNX Runtime takes that. Where both sizes are symbolic we refuse it: see docs/onnx.md."""
    try:
        dp.evaluate(source, feeds)
    except dp.Error as error:
        shapes = re.search(r"shapes (\(.*\)) and (\(.*\)) do not broadcast", str(error))
        pairs = zip(*(ast.literal_eval(s)[::-1] for s in shapes.groups())) if shapes else ()
        return any({*pair} == {0, 1} for pair in pairs)
    return False


def assert_as_onnx_runtime(source, all_feeds, given=None):
    peer, model, outcomes = onnx_runtime(source), dp.compile(given or source), set()
    for feeds in all_feeds:
        want = None if broadcasts_0_with_1(source, feeds) else peer(feeds)
        outcomes.add(want is None)
        for run in model.run, lambda feeds: dp.evaluate(source, feeds):
            sizes = {name: array.shape for name, array in feeds.items()}
            try:
                got = list(run(feeds).values())
            except dp.Error as error:
                assert want is None, f"{sizes}: {error}"
            else:
                assert want is not None, f"{sizes} should be refused"
                assert_close(got, want, 1e-5, atol=1e-5)  # the terms are about 1
    return outcomes


def sized(body):
    pairs = [(n, 1) for n in range(6)]
    if re.search(r"\bz\b", body):
        # Of two different symbolic sizes, an empty one is refused: see docs/onnx.md.
        pairs = [(0, 0), *itertools.product(range(1, 6), repeat=2)]
    return [{"x": noise(n, 3), "z": noise(m, 3) + 1} for n, m in pairs]


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)]
)
def test_a_size_is_refused_where_onnx_runtime_refuses_it(name):
    body = (QUICK | MORE)[name]
    assert False in assert_as_onnx_runtime(source_of(body), sized(body))


# Each makes a matrix of two earlier ones.
STEPS = [
    *("Add({a}, {b})", "Mul({a}, {b})", "MatMul({a}, {b})", "Transpose({a})", "Softmax({a})"),
    *("Concat<axis=0>({a}, {b})", "Concat<axis=1>({a}, {b})", "Reshape({a}, by_two)"),
    *("Slice({a}, one, three)", "ReduceSum({a}, zero)", "Gather({a}, one_two)", "Pad({a}, pads)"),
]


@pytest.mark.parametrize("count", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.slow_on_relay
def test_random_graphs_are_refused_where_onnx_runtime_refuses_them(count):
    outcomes, pairs = set(), list(itertools.product(range(1, 5), repeat=2))
    for seed in range(count):
        rng, names, body = np.random.default_rng(seed), ["z", "x"], ""
        for name in "t0", "t1", "t2", "y":
            body += f"{name} = {rng.choice(STEPS).format(a=names[-1], b=rng.choice(names))}  "
            names.append(name)
        source = source_of(body, "float[n,c] x, float[m,c] z")
        all_feeds = [{"x": noise(n, c), "z": noise(m, c)} for n, m in pairs for c in (2, 3)]
        try:
            dp.from_onnx(source)
        except dp.Error:  # no size can fit it
            with contextlib.suppress(onnxruntime.capi.onnxruntime_pybind11_state.Fail):
                assert not any(map(onnx_runtime(source), all_feeds))
            continue
        outcomes |= assert_as_onnx_runtime(source, all_feeds)
    assert outcomes == {True, False}


def test_the_passes_keep_the_needs_of_a_bfloat16_model():
    source = source_of("t = Transpose(x)  y = MatMul(t, z)", "bfloat16[n,3] x, bfloat16[m,3] z")
    feeds = {"x": noise(2, 3), "z": noise(2, 3)}
    for given in source, dp.pipeline(inputs="float32")(dp.from_onnx(source)):
        model = dp.compile(given, samples=[feeds])
        assert model.check(feeds).ok
        with pytest.raises(dp.Error, match=r"\(3, 2\) and \(4, 3\)|off by 2|4 is different from 2"):
            model.run(feeds | {"z": noise(4, 3)})


@pytest.mark.parametrize("name", ["position table", "split", "topk"])
def test_a_module_keeps_its_needs(name):
    source = source_of(QUICK[name])
    module = dp.CastInputs("float64")(dp.from_onnx(source))
    assert assert_as_onnx_runtime(source, sized(QUICK[name]), module) == {True, False}


INDEXED = {
    "gather": "y = Gather(table, j)",
    "elements": "r = Unsqueeze(j, zero)  y = GatherElements<axis=1>(table, r)",
    "tuples": "y = GatherND(table, j)",
    "scatter": "y = ScatterElements(v, j, u)",
    "scatter tuples": "r = Unsqueeze(j, one)  y = ScatterND(v, r, u)",
}


@pytest.mark.parametrize("read", [lambda source: source, dp.from_onnx], ids=["ONNX", "IRModule"])
@pytest.mark.parametrize("body", INDEXED.values(), ids=INDEXED)
def test_a_computed_index_out_of_range_is_refused(body, read):
    source = source_of(f"j = Add(i, one)  {body}", "int64[2] i, float[2] u")
    indices = [[0, 1], [-4, 0], [0, 2], [-5, 0], [0, 2**40]]
    all_feeds = [{"i": np.array(i), "u": noise(2)} for i in indices]
    assert assert_as_onnx_runtime(source, all_feeds, read(source)) == {True, False}


def test_a_write_past_a_cache_is_refused():
    text = """(float[1,4,2] cache, float[1,2,2] new, int64[1] at) => (y) {
        y = TensorScatter(cache, new, at)
    }"""
    model, feeds = (
        dp.compile(parse(text, 24)),
        {"cache": np.zeros((1, 4, 2)), "new": np.ones((1, 2, 2))},
    )
    assert model.run(feeds | {"at": [2]})["y"][0, :, 0].tolist() == [0, 0, 1, 1]
    with pytest.raises(dp.Error, match="TensorScatter 'y': the index 4 lies outside a size of 4"):
        model.run(feeds | {"at": [3]})


def test_a_hand_built_gather_reads_nothing_outside_its_tensor():
    def body(i):
        table = const(noise(3, 2))
        return ops.gather(table, 0, i) if IR == "relay" else ops.gather_elements(table, i, 0)

    model = dp.compile(build(body, i=np.zeros((1, 2), "int64")))
    with pytest.raises(dp.Error, match="index 1000000000"):
        model.run({"i": [[0, 10**9]]})


@pytest.mark.parametrize("body", [QUICK["add"], QUICK["concat"], MORE["expand"]])
def test_an_empty_size_beside_another_is_never_a_wrong_result(body):
    model = dp.compile(source_of(body))
    for n, m in (0, 2), (2, 0), (0, 1):
        with pytest.raises(dp.Error):
            model.run({"x": noise(n, 3), "z": noise(m, 3)})


def test_the_error_names_the_node_and_the_sizes():
    model = dp.compile(source_of("[join] y = Add(x, z)"))
    with pytest.raises(dp.Error, match=r"Add 'join': the shapes \(2, 3\) and \(4, 3\) do not"):
        model.run({"x": noise(2, 3), "z": noise(4, 3)})


def test_an_exported_library_refuses_before_it_reads_past_a_tensor(tmp_path):
    source = parse(
        "(float[n,4096] x, float[n,1] z) => (y) { a, b = Split(x, parts)  c = Concat<axis=1>(x, z)"
        "  y = ReduceSum(b)  u = Sin(c) }",
        parts=np.array([1, 4096]),
    )
    dp.compile(source).export(tmp_path / "m.so")
    library = tvm.runtime.load_module(str(tmp_path / "m.so"))
    if IR == "relax":
        run = tvm.relax.VirtualMachine(library, tvm.cpu())["main"]
    else:
        run = tvm.runtime.vm.VirtualMachine(library, tvm.cpu()).run
    x = to_tensor(np.ones((4097, 4096), "float32"))
    assert run(x, to_tensor(noise(4097, 1))).numpy() == 2**24
    with pytest.raises(Exception, match="Split 'a': parts that end at"):
        run(to_tensor(noise(2, 4096)), to_tensor(noise(2, 1)))
    with pytest.raises(Exception, match=r"'z' takes the shape|mismatch"):
        run(x, to_tensor(noise(2, 1)))


@pytest.mark.relax
def test_a_stock_build_refuses_too():
    module = dp.pipeline(outputs="float64")(dp.from_onnx(source_of(QUICK["topk"], "float[n,3] x")))
    run = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    assert run(to_tensor(noise(2, 3))).shape == (2, 3)
    with pytest.raises(Exception, match="mismatch"):
        run(to_tensor(noise(1, 3)))


EMPTY = ["add to v", "unsqueeze", "flatten", "tile", "stack", "pad", "matmul", "sum", "max", "prod"]


def test_static_empty_tensors():
    bodies = [(QUICK | MORE | {"add to v": "y = Add(x, v)"})[name] for name in EMPTY]
    for body in *bodies, QUICK["product over n"], QUICK["integer max"]:
        source = source_of(body, "float[0,3] x, float[0,3] z")
        assert assert_as_onnx_runtime(source, [dict.fromkeys("xz", noise(0, 3))]) == {False}
        dp.from_onnx(source)
