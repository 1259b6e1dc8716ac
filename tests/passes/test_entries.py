"""Modules with several public functions, on both IRs."""

import numpy as np
import pytest
import tvm
from modules import IR, build, const, matmul, nodes_in, ops
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes import tvm_ir

X, W = np.ones((1, 8), "bfloat16"), np.full((8, 4), 64, "bfloat16")


def together(**modules):
    functions = {name: module["main"] for name, module in modules.items()}
    if IR == "relax":
        functions = {name: f.with_attr("global_symbol", name) for name, f in functions.items()}
    return tvm.IRModule(functions)


def gated(x, w):
    """The product is 2**18, past float16, and the result is 256."""
    return matmul(x, w) * matmul(x, w) * const(2.0**-10, "bfloat16")


def two(first="prefill"):
    return together(**{first: build(matmul, x=X, w=W)}, decode=build(gated, token=X, w=W))


def inputs_of(module):
    graphs = tvm_ir.read(module).functions.items()
    return {name: {v.name: v.dtype for v in graph.inputs} for name, graph in graphs}


@pytest.mark.parametrize("first", ["prefill", "main"])
@pytest.mark.parametrize("unproven", ["float32", "float16"])
def test_each_entry_is_right(first, unproven):
    options = {"samples": [{"x": X}, {"token": X}], "weights": {"w": W}, "unproven": unproven}
    for entry, feeds, want in (first, {"x": X}, 512), ("decode", {"token": X}, 256):
        model = dp.compile(two(first), entry=entry, **options)
        np.testing.assert_array_equal(model.run(feeds)["output_0"], want)
        assert model.check(feeds).ok
        assert list(model.report.inputs) == [*feeds, "w"]
        exact = dp.evaluate(two(first), feeds | {"w": W}, entry=entry)
        np.testing.assert_array_equal(exact["output_0"], want)


def test_the_options_serve_each_entry_that_has_the_name():
    options = {"inputs": {"token": "float64"}, "input_ranges": {"x": (1, 2)}, "outputs": "int32"}
    module = dp.pipeline(weights={"w": W}, **options)(two())
    assert inputs_of(module) == {
        "prefill": {"x": "float16", "w": "float16"},
        "decode": {"token": "float64", "w": "float16"},
    }
    assert {graph.outputs[0].dtype for graph in tvm_ir.read(module).entry_graphs()} == {"int32"}
    bound = dp.pipeline(params={"w": W}, inputs="float32")(two())
    assert inputs_of(bound) == {"prefill": {"x": "float32"}, "decode": {"token": "float32"}}


def test_a_weight_that_one_entry_needs_wide_is_wide_in_all():
    w = np.full((8, 8), 1.001, "float32")
    source = together(a=build(matmul, x=X.astype("float32"), w=w), b=build(ops.log, w=w))
    module = dp.pipeline(weights={"w": w}, precision="mixed")(source)
    assert {inputs["w"] for inputs in inputs_of(module).values()} == {"float32"}


def test_a_cache_is_taken_as_it_is_returned():
    def decode(cache):
        return cache * cache

    source = together(prefill=build(ops.negative, x=X), decode=build(decode, cache=X))
    module = dp.pipeline(input_ranges={"x": (-1, 1)})(source)
    returned = tvm_ir.read(module).functions["prefill"].outputs[0]
    assert returned.dtype == inputs_of(module)["decode"]["cache"] == "float32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "choose one with entry="),
        ({"entry": "encode"}, "there is no 'encode'"),
        ({"entry": "decode", "input_ranges": {"y": (0, 1)}}, "there is no input 'y'"),
        ({"entry": "decode", "inputs": {"y": "float32"}}, "there is no input 'y'"),
        ({"entry": "decode", "samples": [{"x": X}]}, "serves no entry"),
        ({"entry": "decode", "samples": [{"x": X, "w": W, "y": X}]}, "'y' serves no entry"),
    ],
)
def test_what_serves_no_entry_is_refused(options, message):
    with pytest.raises(dp.Error, match=message):
        dp.explain(two(), **options)


def test_the_only_entry_needs_no_name():
    model = dp.compile(together(forward=build(gated, x=X, w=W)))
    np.testing.assert_array_equal(model.run({"x": X, "w": W})["output_0"], 256)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_no_cast_parts_a_product_from_its_bias_and_activation(dtype):
    x, w, b = noise(2, 8, dtype=dtype), noise(8, 4, dtype=dtype), noise(4, dtype=dtype)
    source = build(lambda x: ops.nn.relu(matmul(x, const(w)) + const(b)), x=x)
    module = dp.pipeline(samples=[{"x": x}], unproven="float16")(source)
    (relu,) = nodes_in(module, "relu")
    product = relu.inputs[0].producer.inputs[0].producer
    assert (product.op, {value.dtype for value in product.inputs}) == ("matmul", {"float16"})
    exact = np.maximum(x.astype("float64") @ w.astype("float64") + b.astype("float64"), 0)
    got = dp.compile(module).run({"x": x})["output_0"]
    np.testing.assert_array_equal(got, exact.astype("float16"))  # rounded once


def test_an_imported_layer_is_whole_until_widen_ops():
    text = "(bfloat16[2,8] x) => (y) { h = MatMul(x, w)  s = Add(h, b)  y = Relu(s) }"
    source = parse(text, w=noise(8, 4, dtype="bfloat16"), b=noise(4, dtype="bfloat16"))
    passes = dp.LegalizeBF16(samples=[{"x": noise(2, 8)}], unproven="float16")
    program = tvm_ir.read(passes(dp.from_onnx(source)))
    (value,) = (node.output for node in program.walk() if node.op == "matmul")
    for op in "add", "relu":
        (user,) = program.consumers()[value]
        value = user.output
        assert user.op == op
