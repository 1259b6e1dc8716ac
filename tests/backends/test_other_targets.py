"""The passes' result builds for GPUs with stock schedules. Nothing runs here."""

import numpy as np
import pytest
from modules import GPU_TARGETS, IR, build_for, dtypes_in, nodes_in
from onnx_models import noise, parse

import tvm_dtype_passes as dp

MODELS = {
    "layer": parse(
        "(bfloat16[4,64] x) => (y) { h = MatMul(x, w)  r = Relu(h)  y = Softmax(r) }",
        w=noise(64, 32, dtype="bfloat16"),
    ),
    "norms": parse(
        """(bfloat16[1,16,16] x) => (y) {
            n = InstanceNormalization(x, v, v)  y = GroupNormalization<num_groups=4>(n, v, v)
        }""",
        v=noise(16, dtype="bfloat16"),
    ),
    "a sum of exponentials less their maximum": parse(
        "(bfloat16[4,64] x) => (y) { y = ReduceLogSumExp(x, axes) }", axes=np.array([1])
    ),
    "resize": parse(
        '(bfloat16[1,2,4,4] x) => (y) { y = Resize<mode="linear">(x, "", scales) }',
        scales=np.float32([1, 1, 2, 2]),
    ),
}


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_it_builds(name, target):
    module = dp.pipeline(input_ranges={"x": (-1e9, 1e9)})(dp.from_onnx(MODELS[name]))
    assert "int64" not in dtypes_in(module)
    assert build_for(module, target) is not None


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_sum_under_a_run_time_scale_builds(target):
    body = "h = MatMul(x, w)  r = Relu(h)  g = MatMul(r, w)  s = ReduceSum(r, axes)  y = Add(s, g)"
    text = f"(float[8,64] x) => (y) {{ {body} }}"
    source = parse(text, w=noise(64, 64) / 8, axes=np.array([1]))
    module = dp.pipeline(precision="mixed")(dp.from_onnx(source))
    assert build_for(module, target) is not None


@pytest.mark.parametrize("last", ["Identity(p)", "Mul(p, p)"], ids=["a cast", "the model's op"])
def test_a_batched_product_stands_apart_from_what_follows_on_relay(last):
    """Its schedule for tensor cores leaves that on the host. This TVM need not have CUDA."""
    body = f"{{ p = MatMul(x, z)  y = {last} }}"
    source = parse(f"(bfloat16[2,32,32] x, bfloat16[2,32,32] z) => (y) {body}")
    module = dp.pipeline(input_ranges={"x": (-20, 20), "z": (-20, 20)})(dp.from_onnx(source))
    after = [node.inputs[0].producer.op for node in nodes_in(module, "barrier")]
    assert ("matmul" in after) == (IR == "relay")
