"""What ONNX Runtime runs converts, and the report describes the file."""

import numpy as np
import onnx
import onnxruntime
import pytest
from blocks import stack
from onnx import helper
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error

W, X = noise(64, 64) / 8, noise(4, 64)
MLP = "h = MatMul(x, w)  "


def run(model, feeds):
    types = {v.name: v.type.tensor_type.elem_type for v in model.graph.input}
    fed = {k: np.asarray(x, helper.tensor_dtype_to_np_dtype(types[k])) for k, x in feeds.items()}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, fed)


def with_domains(model):
    model.opset_import.extend(
        helper.make_opsetid(name, 1) for name in ("ai.onnx.ml", "com.microsoft")
    )
    return model


def converted(source, precision, feeds):
    samples = {"samples": [feeds]} if precision == "float16" else {}
    model, report = dp.to_onnx(source, precision=precision, return_report=True, **samples)
    assert {t.data_type for t in model.graph.initializer if t.name == "w"} == {
        onnx.TensorProto.FLOAT16
    }
    return model, report


precisions = pytest.mark.parametrize("precision", ["mixed", "float16"])


@precisions
def test_the_report_gives_the_dtypes_of_the_file(precision):
    feeds = {"x": np.arange(8)}
    source = stack(["attention", "gated", "post-norm"], embedded=True)
    model, report = dp.to_onnx(source, precision=precision, samples=[feeds], return_report=True)
    graph = onnx.shape_inference.infer_shapes(model).graph
    codes = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    written = {t.name: t.after for t in report.tensors if t.name in codes}
    assert len(written) > 20
    assert written == {name: helper.tensor_dtype_to_np_dtype(codes[name]).name for name in written}


@precisions
def test_strings_and_maps_pass_through(precision):
    text = f"""(float[4,64] x) => (string[4] name, seq(map(int64, float)) odds) {{ {MLP}
        at = ArgMax<axis=1, keepdims=0>(h)  name = Gather(names, at)  p = Softmax(h)
        odds = ai.onnx.ml.ZipMap<classlabels_int64s={list(range(64))}>(p) }}"""
    source = with_domains(parse(text, w=W, names=np.array(list(map(str, range(64))), object)))
    model, _ = converted(source, precision, {"x": X})
    (names, odds), want = run(model, {"x": X}), run(source, {"x": X})
    assert names.tolist() == want[0].tolist()
    assert odds == [pytest.approx(row, abs=1e-3) for row in want[1]]


RUNNABLE = {
    "a squeeze without axes": "u = Unsqueeze(h, first)  s = Squeeze(u)  y = Tanh(s)",
    "an op of ONNX Runtime's": "y = com.microsoft.BiasGelu(h, b)",
    "a norm in the wrong domain": "y = SimplifiedLayerNormalization<axis=-1>(h, b)",
    "a scatter that reduces": 'y = ScatterElements<reduction="add">(h, places, h)',
    "an op that we cannot import": """s = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)
        m = MatMul(s, w)  y = Add(h, m)""",
}


@precisions
@pytest.mark.parametrize("rest", RUNNABLE.values(), ids=RUNNABLE)
def test_it_runs_as_its_source_does(rest, precision):
    constants = {"first": np.array([0]), "b": noise(64), "places": np.zeros((4, 64), "int64")}
    constants = {name: x for name, x in constants.items() if f" {name}" in rest}
    source = with_domains(
        parse(f"(float[4,64] x) => (float[4,64] y) {{ {MLP}{rest} }}", w=W, **constants)
    )
    model, _ = converted(source, precision, {"x": X})
    assert relative_error(*run(model, {"x": X}), *run(source, {"x": X})) < 2e-3


def test_an_op_without_a_float16_form_is_cast_around_and_listed():
    text = """(float[1,9,4] x, float[1,1,9] scores) => (int64[n,3] y) {
        boxes = MatMul(x, w)  y = NonMaxSuppression(boxes, scores, most) }"""
    source = parse(text, w=np.eye(4, dtype="float32"), most=np.array([3]))
    feeds = {"x": noise(1, 9, 4), "scores": noise(1, 1, 9)}
    model, report = converted(source, "float16", feeds)
    assert "compute in float32: 'y'" in str(report) or "Left in its own dtype" in str(report)
    np.testing.assert_array_equal(*run(model, feeds), *run(source, feeds))


def test_the_opset_stays_unless_the_result_needs_another():
    source = parse(f"(float[4,64] x) => (y) {{ {MLP}y = Relu(h) }}", 11, w=W)
    assert converted(source, "float16", {"x": X})[0].opset_import[0].version == 11


@pytest.mark.filterwarnings("ignore:.*These nodes have no float16 form")
def test_the_opset_does_not_rise_past_a_kernel_that_the_model_needs():
    body = """n = ReduceMax<keepdims=0>(x)  r = Range(zero, n, one)
        u = RandomUniformLike<low=1.0, high=1.0>(x)  s = ReduceSum(r)  y = Mul(u, s)"""
    numbers = {"zero": np.float32(0), "one": np.float32(1)}
    source, x = parse(f"(float[4] x) => (y) {{ {body} }}", 17, **numbers), np.float16([1, 2, 3, 4])
    model = dp.to_onnx(source, precision="float16", samples=[{"x": x}])
    (got,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(got, [6] * 4)


@pytest.mark.parametrize("precision", ["mixed", "float16"])
def test_a_classifier_that_imports_no_standard_opset(precision):
    source = onnx.parser.parse_model(
        """<ir_version: 3, opset_import: ["ai.onnx.ml": 1]>
        classify (float[3,2] x) => (int64[3] label, float[3,2] scores) {
            label, scores = ai.onnx.ml.LinearClassifier<
                classlabels_ints = [0, 1], coefficients = [1., 2., 2., 1.], intercepts = [0., 0.]
            >(x)
        }"""
    )
    feeds = {"x": np.float32([[1, 2], [3, 1], [0, 4]])}
    converted = dp.to_onnx(source, precision=precision, samples=[feeds], keep_io=True)
    label, scores = onnxruntime.InferenceSession(converted.SerializeToString()).run(None, feeds)
    assert (label.tolist(), scores.tolist()) == ([0, 1, 0], [[5, 4], [5, 7], [8, 4]])
