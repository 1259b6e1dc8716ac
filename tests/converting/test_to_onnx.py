"""Converted files are valid, are the user's own graph, and are right on a float16 device."""

import re
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import bfloat16, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error
from tvm_dtype_passes.converting import document

W, V, B, X = noise(64, 64) / 8, noise(64, 64).T / 8 + 0.01, noise(64), noise(4, 64)
MLP = """(float[n,64] x) => (y) {
    h = Gemm<transB=1, beta=2.0>(x, w, b)  r = Relu(h)  y = MatMul(r, v)
}"""


def named(model):
    for node in model.graph.node:
        node.name, node.doc_string = f"the {node.output[0]}", "a note"
    return model


def mlp(opset=21, dtype="float32"):
    text = MLP.replace("float[", f"{dtype.removesuffix('32')}[")
    return named(
        parse(text, opset, **{k: x.astype(dtype) for k, x in {"w": W, "v": V, "b": B}.items()})
    )


def in_onnx_runtime(model, feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    types = {v.name: v.type.tensor_type.elem_type for v in model.graph.input}
    fed = {k: np.asarray(x, helper.tensor_dtype_to_np_dtype(types[k])) for k, x in feeds.items()}
    return session.run(None, fed)


def error_of(source, feeds, **options):
    """The worse of a device that rounds every tensor, and of ONNX Runtime."""
    model = dp.to_onnx(source, **{"precision": "mixed", **options})
    onnx.checker.check_model(model, full_check=True)
    want = dp.evaluate(source, feeds).values()
    results = dp.evaluate(model, feeds, rounded=True).values(), in_onnx_runtime(model, feeds)
    return max(relative_error(a, b) for got in results for a, b in zip(got, want, strict=True))


def types_in(model):
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    found = {
        v.name: v.type.tensor_type.elem_type
        for v in (*graph.input, *graph.value_info, *graph.output)
    }
    return found | {tensor.name: tensor.data_type for tensor in graph.initializer}


def ops(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("size", [1e-20, 1, 1e6, 1e30])
def test_the_default_file_is_right_at_any_size(opset, size):
    assert error_of(mlp(opset), {"x": X * np.float32(size)}) < 1.5e-3


def test_it_is_the_users_own_graph():
    source = mlp()
    source.doc_string = "the model"
    helper.set_model_props(source, {"licence": "none"})
    before = source.SerializeToString()
    model = dp.to_onnx(source, precision="mixed")
    assert source.SerializeToString() == before
    nodes, types = {node.name: node for node in model.graph.node}, types_in(model)
    for old in source.graph.node:
        new = nodes[old.name]
        assert (new.op_type, new.attribute, new.doc_string) == (
            old.op_type,
            old.attribute,
            "a note",
        )
    assert {types[name] for node in (nodes["the h"], nodes["the y"]) for name in node.input} == {
        TensorProto.FLOAT16
    }
    assert types["w"] == types["v"] == TensorProto.FLOAT16
    assert (model.doc_string, model.metadata_props) == ("the model", source.metadata_props)
    assert model.graph.input == source.graph.input
    assert [output.name for output in model.graph.output] == ["y"]
    read = {name for node in model.graph.node for name in node.input} | {"y"}
    assert read >= {name for node in model.graph.node for name in node.output}
    assert read >= {tensor.name for tensor in model.graph.initializer}


def test_trusting_the_samples_gives_no_scales_and_casts_only_the_boundary():
    options = {"samples": [{"x": X}], "unproven": "float16"}
    source = parse(MLP.replace(", beta=2.0", ""), w=W, v=V, b=B)
    assert ops(dp.to_onnx(source, precision="mixed", **options)) == ["Cast", *ops(source), "Cast"]
    assert error_of(mlp(), {"x": X}, **options) < 1.5e-3


def test_bfloat16_is_legalized_by_default():
    source = mlp(dtype="bfloat16")
    assert TensorProto.BFLOAT16 not in types_in(dp.to_onnx(source)).values()
    assert error_of(source, {"x": (X * 1e9).astype(bfloat16)}, precision=None) < 1.5e-3
    assert types_in(dp.to_onnx(source, keep_io=True))["y"] == TensorProto.BFLOAT16


def test_a_rounding_that_the_model_means_stays():
    source = parse(
        "(float[4,64] x) => (y) { h = Cast<to=16>(x)  w = Cast<to=1>(h)  y = Sub(x, w) }"
    )
    assert TensorProto.BFLOAT16 not in types_in(dp.to_onnx(source)).values()
    assert error_of(source, {"x": X}, precision=None) == 0


def test_bfloat16_products_raise_the_opset_that_a_convolution_needs():
    source = parse(
        "(float[1,3,8,8] x) => (y) { y = Conv(x, w, b) }", 17, w=noise(4, 3, 3, 3), b=noise(4)
    )
    with pytest.warns(UserWarning, match="raised from 17 to 22"):
        model = dp.to_onnx(source, precision="bfloat16")
    feeds = {"x": noise(1, 3, 8, 8)}
    assert types_in(model)["w"] == TensorProto.BFLOAT16
    got, want = dp.evaluate(model, feeds, rounded=True)["y"], dp.evaluate(source, feeds)["y"]
    assert 1e-3 < relative_error(got, want) < 1e-2


@pytest.mark.parametrize(
    ("body", "a", "b"),
    [
        ("MatMul(a, b)", (2, 5, 300), (300, 7)),
        ("Gemm<transA=1, transB=1, alpha=0.5>(a, b)", (300, 5), (7, 300)),
        ("MatMul(a, b)", (300,), (300, 7)),
        ("Conv<pads=[1,1,1,1]>(a, b)", (2, 6, 5, 5), (4, 6, 3, 3)),
        ("Conv<group=2>(a, b)", (2, 6, 5, 5), (4, 3, 3, 3)),
        ("ConvTranspose<strides=[2,2]>(a, b)", (2, 6, 5, 5), (6, 4, 3, 3)),
    ],
)
@pytest.mark.parametrize("constant", ["", "a", "b"])
def test_every_product_fits_whatever_its_operands(body, a, b, constant):
    uneven = np.logspace(-6, 6, b[0]).reshape(-1, *[1] * (len(b) - 1)) if constant == "b" else 1e-12
    arrays = {
        "a": abs(noise(*a)) * np.float32(1e15),
        "b": (abs(noise(*b)) * uneven).astype("float32"),
    }
    feeds = {name: x for name, x in arrays.items() if name != constant}
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feeds.items())
    source = parse(f"({inputs}) => (y) {{ y = {body} }}", **{k: arrays[k] for k in constant})
    assert error_of(source, feeds) < 1e-3


def test_zeros_infinities_and_nan_stay_in_their_rows():
    x = X.copy()
    x[0], x[1, 0], x[2, 0] = 0, np.inf, np.nan
    assert error_of(parse("(float[4,64] x) => (y) { y = MatMul(x, w) }", w=W), {"x": x}) < 1e-3


def test_a_table_that_is_tied_to_a_product_is_stored_once():
    table = noise(100, 64) * np.logspace(-12, 0, 100, dtype="float32")[:, None]
    text = "(int64[3] i) => (r, y) { r = Gather(t, i)  u = Transpose(t)  y = MatMul(r, u) }"
    source = parse(text, t=table)
    tensors = dp.to_onnx(source, precision="mixed").graph.initializer
    (stored,) = (tensor for tensor in tensors if np.prod(tensor.dims) == table.size)
    assert stored.data_type == TensorProto.FLOAT16
    assert error_of(source, {"i": [0, 1, -98]}) < 1e-3


def test_subgraphs_and_functions_are_converted():
    text = """(float[4,64] x, bool c, int64 n) => (y) {
        a = local.Layer(x, w)
        b = If(c) <then_branch = t () => (o) { o = MatMul(a, v) },
                   else_branch = e () => (o) { o = Tanh(a) }>
        y = Loop(n, c, b) <body = l (int64 i, bool go, float[4,64] s) => (more, next) {
            more = Identity(go)  p = MatMul(s, v)  next = local.Layer(p, w)
        }>
    }
    <domain: "local", opset_import: ["": 21]>
    Layer (p, q) => (r) { h = MatMul(p, q)  r = Relu(h) }"""
    source = parse(text, w=W, v=V)
    for c in True, False:
        assert error_of(source, {"x": X * 1e8, "c": c, "n": 2}) < 3e-3
    converted = dp.to_onnx(source, precision="mixed")
    assert types_in(converted)["w"] == types_in(converted)["v"] == TensorProto.FLOAT16
    assert "Cast" in [node.op_type for node in converted.functions[0].node]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_node_that_cannot_be_imported_is_left(dtype):
    source = mlp(dtype=dtype)
    source.graph.node[1].op_type, source.graph.node[1].domain = "Mystery", "local"
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    source.graph.value_info.append(helper.make_tensor_value_info("r", code, ["n", 64]))
    with pytest.warns(UserWarning, match="Left in its own dtype.*'the r'"):
        model = dp.to_onnx(source, precision="mixed")
    (left,) = (node for node in model.graph.node if node.op_type == "Mystery")
    types = types_in(model)
    assert (types[left.input[0]], types[left.output[0]]) == (code, code)
    assert types["w"] == types["v"] == TensorProto.FLOAT16
    left.op_type, left.domain = "Relu", ""
    got, want = (dp.evaluate(m, {"x": X.astype(dtype)})["y"] for m in (model, mlp(dtype=dtype)))
    assert relative_error(got, want) < 5e-3


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": "uint8", "outputs": "int8"},
        {"inputs": "float16", "outputs": "float64"},
        {
            "inputs": dp.Quantized("uint8", np.linspace(1, 2, 64), 3, axis=1),
            "outputs": dp.Quantized("uint8", 2, 128),
        },
    ],
)
def test_specs_mean_what_they_do_in_compile(options):
    source = parse(
        "(float[4,64] x) => (y) { y = Mul(x, k) }", 11, k=np.tile(np.float32([-2.5, 1.5]), 32)
    )
    feeds = {"x": np.arange(256, dtype="uint8").reshape(4, 64)}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a raised opset
        (got,) = in_onnx_runtime(dp.to_onnx(source, **options), feeds)
    want = dp.compile(source, **options).run(feeds)["y"]
    np.testing.assert_array_equal(got, want, strict=True)


def test_params_and_shapes_are_written_into_the_file():
    source = parse("(float[n,64] x, float[64,64] w) => (y) { y = MatMul(x, w) }")
    model = dp.to_onnx(source, precision="mixed", params={"w": W}, shapes={"n": 4})
    assert [dim.dim_value for v in model.graph.input for dim in v.type.tensor_type.shape.dim] == [
        4,
        64,
    ]
    assert relative_error(in_onnx_runtime(model, {"x": X})[0], X @ W) < 1e-3


def test_a_budget_is_met_with_the_rounding_of_results():
    assert error_of(mlp(), {"x": X}) > 3e-4
    assert 1e-5 < error_of(mlp(), {"x": X}, samples=[{"x": X}], max_error=3e-4) <= 3e-4


def test_a_large_model_gets_external_data_and_its_source_is_safe(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "_MOST_BYTES", 1000)
    source, path = tmp_path / "in.onnx", tmp_path / "out.onnx"
    onnx.save(mlp(), source, save_as_external_data=True, location="other.onnx.data")
    for taken in source, tmp_path / "other.onnx", tmp_path / "other.onnx.data":
        with pytest.raises(dp.Error, match="is read from that file"):
            dp.to_onnx(source, taken, precision="mixed")
    dp.to_onnx(source, path, precision="mixed")
    assert (tmp_path / "out.onnx.data").stat().st_size < 1.1 * (W.nbytes + V.nbytes) / 2
    assert (
        relative_error(dp.evaluate(path, {"x": X})["y"], dp.evaluate(source, {"x": X})["y"]) < 1e-3
    )


def test_a_file_that_needs_a_later_opset_than_allowed_is_refused_and_not_written(tmp_path):
    with pytest.raises(dp.Error, match=r"need opset 13.*opset=11"):
        dp.to_onnx(mlp(11), tmp_path / "out.onnx", precision="bfloat16", opset=11)
    assert not list(tmp_path.iterdir())


def test_the_command_prints_the_measured_error(tmp_path):
    onnx.save(mlp(), tmp_path / "in.onnx")
    np.savez(tmp_path / "a.npz", x=X)
    words = "convert in.onnx -o out.onnx --precision mixed --samples a.npz --max-error 0.01"
    command = [sys.executable, "-m", "tvm_dtype_passes", *words.split()]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Of 2 products, 2 take float16 operands" in printed.stdout
    assert re.search(r"The error is 0\.000\d+, measured on the samples", printed.stdout)
    (w,) = (t for t in onnx.load(tmp_path / "out.onnx").graph.initializer if t.name == "w")
    assert numpy_helper.to_array(w).dtype == "float16"
