"""Weights and products stay float16 where no bound fits, and are right at any size."""

import numpy as np
import pytest
import tvm
from modules import IR, build, const, matmul, nodes_in, ops, run_stock
from onnx_models import bfloat16, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.backends import cpu
from tvm_dtype_passes.tvm_ir.version import to_numpy, to_tensor


def bf(array):
    return np.asarray(array).astype(bfloat16)


def uneven(*shape, axis):
    """Weights whose lines along `axis` lie far apart, and far outside float16."""
    factors = np.resize([1, 2e-8, 1e-20, 1e6], shape[axis])
    return bf(np.moveaxis(np.moveaxis(noise(*shape), axis, -1) * factors, -1, axis))


def source_of(body, shape, **constants):
    return parse(f"(bfloat16{list(shape)} x) => (y) {{ {body} }}".replace("'", ""), **constants)


def assert_right(got, source, x):
    """Each element is as near as float16 operands allow, beside the terms that make it up."""
    sizes = type(source)()
    sizes.CopyFrom(source)
    for tensor in (tensor for tensor in sizes.graph.initializer if tensor.data_type == 16):
        tensor.raw_data = (np.frombuffer(tensor.raw_data, "uint16") & 0x7FFF).tobytes()
    want, terms = dp.evaluate(source, {"x": x})["y"], dp.evaluate(sizes, {"x": abs(x)})["y"]
    assert got.shape == want.shape
    assert (np.abs(got - want) <= 2.0**-10 * terms).all()


def weight_dtypes(module):
    return {
        v.dtype for v in tvm_ir.read(module).values() if v.constant is not None and v.name == "w"
    }


PRODUCTS = {
    "matrix": ("y = MatMul(x, w)", (3, 8), uneven(8, 4, axis=1)),
    "stack": ("y = MatMul(x, w)", (3, 2, 64), uneven(64, 40, axis=1)),
    "stacked weights": ("y = MatMul(x, w)", (3, 8), uneven(2, 8, 4, axis=0)),
    "weights first": ("y = MatMul(w, x)", (3, 8, 2), uneven(4, 8, axis=0)),
    "vector": ("y = MatMul(x, w)", (3, 8), bf(noise(8) * 1e-9)),
    "gemm": ("y = Gemm<transB=1>(x, w)", (3, 8), uneven(4, 8, axis=0)),
    "two activations": ("t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t)", (3, 5, 8), None),
    "conv": ("y = Conv<pads=[1,1,1,1]>(x, w)", (3, 16, 8, 8), uneven(4, 16, 3, 3, axis=0)),
    "dead inputs": ("y = Conv<pads=[1,1,1,1]>(x, w)", (3, 16, 8, 8), uneven(4, 16, 3, 3, axis=1)),
    "depthwise": ("y = Conv<group=16>(x, w)", (3, 16, 8, 8), uneven(16, 1, 3, 3, axis=0)),
    "grouped 1d": ("y = Conv<group=2>(x, w)", (3, 4, 9), uneven(4, 2, 3, axis=0)),
    "transposed": ("y = ConvTranspose<group=2>(x, w)", (3, 4, 3, 3), uneven(4, 3, 2, 2, axis=1)),
}


@pytest.mark.parametrize(("body", "shape", "w"), PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.slow_on_relay
def test_weights_are_float16_and_a_batchs_members_do_not_affect_each_other(body, shape, w):
    source = source_of(body, shape, **{} if w is None else {"w": w})
    x = bf((noise(*shape).T * [1e-12, 0, 1e15]).T)
    model = dp.compile(source)
    # A row may have a scale, since all of it meets in each sum. A lone image's pixels never meet.
    has_rows = w is not None and w.ndim == 2 and "(x, w)" in body
    wanted = ("float16", True) if has_rows else ("float32", False)
    assert [(p.operands, p.scaled) for p in model.report.products] == [wanted]
    products = [n for n in tvm_ir.read(model.module).walk() if n.op.startswith(("matmul", "conv"))]
    assert {value.dtype for node in products for value in node.inputs} == {wanted[0]}
    assert {t.after for t in model.report.tensors if t.op == "constant" and w.ndim > 1} <= {
        "float16"
    }
    assert_right(model.run({"x": x})["y"], source, x)
    assert_right(*run_stock(model.module, x), source, x)
    # Our kernels multiply in float32 anyway, and do without the scales.
    for_a_cpu = dp.pipeline(target="llvm")(dp.from_onnx(source))
    assert "power" not in {node.op for node in tvm_ir.read(for_a_cpu).walk()}


def test_a_tiny_row_of_weights_meets_a_large_input():
    source = source_of("y = MatMul(x, w)", (1, 2), w=bf([[1e-20, 2e-20], [1, 3]]))
    x = bf([[1e20, 1]])
    assert_right(*run_stock(dp.pipeline(inputs="float32")(dp.from_onnx(source)), x), source, x)


def test_infinities_and_nan_spoil_only_their_own_results():
    source = source_of("y = Conv(x, w)", (1, 1, 5), w=bf([[[2]]]))
    x = bf([[[np.inf, np.nan, -np.inf, 2.0**100, 2.0**90]]])
    (got,) = run_stock(dp.pipeline(inputs="float32")(dp.from_onnx(source)), x)
    np.testing.assert_array_equal(got, 2 * dtypes.widen(x))


def test_two_scales_do_not_overflow_together():
    feeds = {"a": bf([[2.0**100, 0], [2.0**127, 0]]), "b": bf([[0, 2.0**-100], [2.0**100, 0]])}
    module = dp.pipeline(inputs="float32")(build(matmul, **feeds))
    assert run_stock(module, *feeds.values())[0].tolist() == [[0, 1], [0, 2.0**27]]


def stock_machine(module):
    if IR == "relax":
        return tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    with tvm.transform.PassContext(config={"tir.disable_cse_tir": True}):
        return tvm.runtime.vm.VirtualMachine(tvm.relay.vm.compile(module, "llvm"), tvm.cpu()).run


def test_symbolic_and_empty_sizes():
    body = "h = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(h)  y = MatMul(h, t)"
    source = source_of(body, (2, "n", 8), w=bf(noise(8, 3) * 1e-9))
    model = dp.compile(source)
    machine = stock_machine(model.module)
    for rows in 0, 1, 5:
        x = bf(noise(2, rows, 8) * 1e9)
        assert_right(model.run({"x": x})["y"], source, x)
        if rows or IR == "relax":  # stock Relay refuses to broadcast an empty tensor
            assert_right(to_numpy(machine(to_tensor(x.astype("float32")))), source, x)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_keeps_its_tiny_rows_and_columns(axis):
    w = uneven(8, 4, axis=axis)
    model = dp.compile(parse("(int64[2,2] ids) => (y) { y = Gather(w, ids) }", w=w))
    ids = np.array([[1, 2], [-1, 4]])
    assert weight_dtypes(model.module) == {"float16"}
    np.testing.assert_array_equal(model.run({"ids": ids})["y"], dtypes.widen(w)[ids])


def test_a_weight_behind_a_transpose_is_stored_once_as_float16():
    w, x = uneven(4, 8, axis=0), bf(noise(2, 8))
    transpose = ops.transpose if IR == "relay" else ops.permute_dims
    model = dp.compile(build(lambda x: matmul(x, transpose(const(w))), x=x))
    large = [
        v
        for v in tvm_ir.read(model.module).values()
        if v.constant is not None and v.constant.size == w.size
    ]
    assert [value.dtype for value in large] == ["float16"]
    want = dtypes.widen(x) @ dtypes.widen(w).T
    np.testing.assert_allclose(model.run({"x": x})["output_0"], want, rtol=1e-4)


def test_a_product_before_a_pole_keeps_every_element_and_its_weights_float16():
    source = source_of("h = MatMul(x, w)  y = Log(h)", (1, 2), w=bf(np.eye(2)))
    model, x = dp.compile(source), bf([[1e20, 1e-20]])
    assert [product.operands for product in model.report.products] == ["float32"]
    assert weight_dtypes(model.module) == {"float16"}
    np.testing.assert_allclose(*run_stock(model.module, x), np.log(dtypes.widen(x)), rtol=1e-6)


def test_a_proved_operand_needs_no_scale_and_products_share_one():
    weights = {"w": bf(noise(8, 8)), "v": bf(noise(8, 8).T)}
    source = source_of("a = MatMul(x, w)  b = MatMul(x, v)  y = Add(a, b)", (2, 8), **weights)
    assert len(nodes_in(dp.compile(source).module, "max")) == 1
    report = dp.explain(source, input_ranges={"x": (-1, 1)})
    assert [(p.operands, p.scaled) for p in report.products] == [("float16", False)] * 2


def test_huge_feeds_do_not_overflow_a_rescaled_weight():
    source = source_of("y = MatMul(x, w)", (1, 2), w=bf([[0.5, 1e-9], [0.25, 1e-20]]))
    x = bf([[3e38, -3e38]])
    module = dp.compile(source).module
    assert_right(*cpu.build(tvm_ir.read(module)).run([x.astype("float32")]), source, x)
    assert_right(*run_stock(module, x), source, x)
