"""A converted file keeps whole what runtimes fuse, and has no more nodes than it needs."""

import numpy as np
import pytest
from blocks import stack
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error

ATTENTION = """(float[LENGTH,16] x, bool[LENGTH] seen) => (y) {
    n = LayerNormalization(x, gain)  q = MatMul(n, w)  t = Transpose(n)  s = MatMul(q, t)
    mask = Where(seen, zero, lowest)  m = Add(s, mask)  p = Softmax(m)  a = MatMul(p, n)
    y = MatMul(a, w)
}"""


def operands(model):
    return {node.output[0]: list(node.input) for node in model.graph.node}


def error_of(model, source, feeds):
    got = dp.evaluate(model, feeds, rounded=True)["y"]
    return relative_error(got, dp.evaluate(source, feeds)["y"])


@pytest.mark.parametrize("length, is_whole", [("n", True), ("128", True), ("8", False)])
def test_only_a_short_masked_attention_has_casts_inside(length, is_whole):
    numbers = {"zero": np.float32(0), "lowest": np.finfo("float32").min}
    weights = {"gain": np.ones(16, "float32"), "w": noise(16, 16) / 16}
    source = parse(ATTENTION.replace("LENGTH", length), **numbers, **weights)
    model = dp.to_onnx(source, precision="mixed")
    found = operands(model)
    assert (found["m"][0] == "s") == (found["a"][0] == "p") == is_whole
    x = noise(128 if is_whole else 8, 16)
    for seen in np.arange(len(x)) < 5, np.zeros(len(x), bool):
        assert error_of(model, source, {"x": x, "seen": seen}) < 2e-3


@pytest.mark.parametrize("unproven", ["float32", "float16"])
def test_no_cast_parts_a_residual_sum_from_its_written_out_norm(unproven):
    source, feeds = stack(["post-norm", "residual", "gated"], embedded=True), {"x": np.arange(8)}
    model = dp.to_onnx(source, precision="mixed", samples=[feeds], unproven=unproven)
    assert operands(model)["u_2"] == ["t2", "t2"]
    assert error_of(model, source, feeds) < 2e-3


def test_the_scale_of_a_tied_table_is_taken_out_before_the_logits():
    body = "e = Gather(table, x)  n = LayerNormalization(e, gain)  t = Transpose(table)"
    weights = {"table": noise(512, 16) * 1e5, "gain": np.full(16, 1e-3, "float32")}
    source = parse(f"(int64[4] x) => (y) {{ {body}  y = MatMul(n, t) }}", **weights)
    feeds = {"x": np.arange(4)}
    model = dp.to_onnx(source, precision="float16", samples=[feeds])
    assert model.graph.node[-1].op_type == "MatMul"
    assert error_of(model, source, feeds) < 2e-3


@pytest.mark.filterwarnings("error")
def test_a_square_written_as_a_power_is_float16():
    source, feeds = parse("(float[4] x) => (y) { y = Pow(x, e) }", e=np.float32(2)), {"x": noise(4)}
    model = dp.to_onnx(source, precision="float16", samples=[feeds])
    assert list(operands(model)) == ["y"]
    assert error_of(model, source, feeds) < 2e-3
