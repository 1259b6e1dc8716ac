"""A model means the same after its opset is raised, by the word of ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import assert_close, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.frontends.onnx import opsets

CONSTANTS = {
    "up": np.float32([1, 1, 2, 1.5]),
    "down": np.float32([1, 1, 0.4, 0.7]),
    "both": np.float32([1, 1, 0.4, 1.5]),
    "pair": np.float32([0.5, 2]),
    "four": noise(4),
    "seven": noise(7),
    "picks": np.arange(7).reshape(1, 1, 1, 7) % 3,
    "yes": np.array(True),
}
FEEDS = {"x": noise(2, 4, 6, 7), "fed": CONSTANTS["both"]}
BRANCH = "a () => (float[A,B,C,D] p) { p = Hardmax<axis=2>(x) }"
CASES = [
    *((10, f"y = Resize(x, {scales})") for scales in ("up", "down", "both", "fed")),
    (10, 'y = Resize<mode="linear">(x, both)'),
    (9, "y = Upsample(x, up)"),
    (9, 'y = Upsample<mode="linear">(x, up)'),
    (7, 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 2.0]>(x)'),
    (9, "y = Hardmax(x)"),
    (11, "y = Hardmax<axis=-2>(x)"),
    (11, "y = Hardmax<axis=3>(x)"),
    (9, "y = Softmax<axis=2>(x)"),
    (12, "y = LogSoftmax<axis=0>(x)"),
    (11, f"y = If<then_branch={BRANCH}, else_branch={BRANCH}>(yes)"),
    (9, "y = Clip<min=0.5>(x)"),
    (9, "y = Clip(x)"),
    (9, "r = Floor(x) h = Cast<to=10>(r) c = Clip<max=0.5>(h) y = Cast<to=1>(c)"),
    (9, "d = Cast<to=11>(x) p = Pad<pads=[0,0,1,2,0,0,0,1], value=2.0>(d) y = Cast<to=1>(p)"),
    (9, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0>(x)"),
    (9, 'y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], mode="reflect">(x)'),
    (9, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
    (9, "y, i = TopK<k=2>(x)"),
    (9, "y = Dropout(x)"),
    (9, "u = Slice<starts=[0,0,0], ends=[1,1,1]>(x) y = Scatter<axis=2>(x, picks, u)"),
    (8, "v = Abs(four) y = BatchNormalization<spatial=1>(x, four, four, four, v)"),
    (11, "y, z = Split<axis=1, split=[1, 3]>(x)"),
    (11, "y, z = Split<axis=1>(x)"),
    (11, "s = ReduceSum<axes=[1]>(x) m = ReduceMean(s) q = Squeeze<axes=[0]>(m) y = Add(x, q)"),
    (9, "y = AveragePool<kernel_shape=[2, 2], pads=[1, 1, 0, 0]>(x)"),
    (14, "y = LayerNormalization(x, seven)"),
    (14, "y = SimplifiedLayerNormalization(x, seven)"),
    (18, "y = GroupNormalization<num_groups=2>(x, pair, pair)"),
]


def model_of(opset, nodes, sizes="n,4,h,7"):
    model = parse(f"(float[{sizes}] x, float[4] fed) => (float[A,B,C,D] y) {{ {nodes} }}", opset)
    used = {name: array for name, array in CONSTANTS.items() if name in nodes}
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, used.values(), used))
    return model


def run(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, FEEDS)


@pytest.mark.parametrize(("old", "nodes"), CASES)
def test_the_meaning_stays(old, nodes):
    for sizes, new in ("n,4,h,7", 21), ("2,4,6,7", old + 1), ("2,4,6,7", max(old + 1, 12)):
        source = model_of(old, nodes, sizes)
        raised = opsets.with_opset(source, new)
        assert [entry.version for entry in raised.opset_import] == [new, 1]
        assert_close(run(raised), run(source), atol=1e-6)


def test_a_negative_index_of_an_old_one_hot_stays_out_of_range():
    """ONNX Runtime counts it from the end in every opset."""
    source = parse("(int64[3] i) => (y) { y = OneHot(i, n, v) }", 9, n=2, v=np.float32([0, 1]))
    got = dp.evaluate(opsets.with_opset(source, 13), {"i": np.array([0, -1, 1])})
    assert got["y"].tolist() == [[1, 0], [0, 0], [0, 1]]


def test_a_fault_that_has_no_rewrite_is_refused(monkeypatch):
    """Every release of the converter rounds down here."""
    monkeypatch.delitem(opsets._REWRITES, "Resize")
    with pytest.raises(dp.Error, match="changes what 'r' means"):
        opsets.with_opset(model_of(10, "r = Resize(x, down) y = Relu(r)"), 13)
