"""What Relax modules hold, beyond what our importers write."""

import numpy as np
import pytest
import tvm
from modules import dtypes_in, nodes_in
from onnx_models import assert_close, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes

pytestmark = pytest.mark.relax

X = noise(2, 4, dtype="bfloat16")
WIDE = dtypes.widen(X)


def script(functions):
    return tvm.script.from_source(f"@I.ir_module\nclass Module:{functions}")


def test_branches_calls_and_tuples():
    module = script("""
    @R.function(private=True)
    def powers(x: R.Tensor((2, 4), "bfloat16")):
        square = R.multiply(x, x)
        return (square, R.multiply(square, square))

    @R.function
    def main(x: R.Tensor((2, 4), "bfloat16"), high: R.Tensor((), "bool")):
        both = Module.powers(x)
        if high:
            y = R.negative(both[1])
        else:
            y = both[0]
        return (y, (R.tanh(y), x))
    """)
    samples = [{"x": WIDE * 64, "high": high} for high in (True, False)]
    model = dp.compile(module, samples=samples)
    assert "bfloat16" not in dtypes_in(model.module)
    for feeds, want in zip(samples, [-((WIDE * 64) ** 4), (WIDE * 64) ** 2]):
        assert_close(model.run(feeds).values(), [want, np.tanh(want), WIDE * 64], tolerance=2e-3)
        assert model.check(feeds).ok


def test_symbolic_sizes_and_match_cast():
    module = script("""
    @R.function
    def main(x: R.Tensor(("n", 4), "bfloat16")):
        n, m = T.int64(), T.int64()
        flat = R.reshape(x, (n * 4,))
        same = R.match_cast(flat, R.Tensor((m,), "bfloat16"))
        return R.add(same, R.astype(R.arange(m), "bfloat16"))
    """)
    for shapes in None, {"x": (2, 4)}:
        model = dp.compile(module, samples=[{"x": X}], shapes=shapes)
        assert_close(model.run({"x": X}).values(), [WIDE.ravel() + np.arange(8)], tolerance=1e-3)
        assert model.check({"x": X}).ok


def test_a_stock_importers_call_tir_stays_behind_casts():
    from tvm.relax.frontend.onnx import from_onnx

    text = "(bfloat16[2,4] x) => (bfloat16[2,6] y) { p = Pad(x, pads)  y = Tanh(p) }"
    module = from_onnx(parse(text, pads=[0, 1, 0, 1]))
    with pytest.warns(UserWarning, match="'pad' was written for bfloat16"):
        model = dp.compile(module, samples=[{"x": X}])
    (kernel,) = nodes_in(model.module, "relax.call_tir")
    assert (kernel.inputs[0].dtype, model.report.inputs) == ("bfloat16", {"x": "float32"})
    assert_close(model.run({"x": X}).values(), [np.tanh(np.pad(WIDE, [(0, 0), (1, 1)]))])
    check = model.check({"x": X})
    assert (check.ok, check.unchecked) == (True, ("pad",))
    assert dp.LegalizeBF16()(model.module).same_as(model.module)


def test_detached_params_are_bound():
    from tvm.relax.frontend import detach_params

    module = script("""
    @R.function
    def main(x: R.Tensor((2, 4), "bfloat16"), w: R.Tensor((4, 2), "bfloat16")):
        R.func_attr({"num_input": 1})
        return R.matmul(x, w)
    """)
    module["main"] = module["main"].with_attr("params", [tvm.runtime.tensor(X.T.copy())])
    module, params = detach_params(module)
    model = dp.compile(module, params=params, samples=[{"x": X}])
    assert_close(model.run({"x": X}).values(), [WIDE @ WIDE.T])


def test_side_effects_stay():
    module = script("""
    @R.function(pure=False)
    def main(x: R.Tensor((2, 4), "bfloat16"), allowed: R.Tensor((), "bool")):
        R.assert_op(allowed, format="not allowed")
        return R.exp(x)
    """)
    model = dp.compile(module, bf16="float32")
    assert_close(model.run({"x": X, "allowed": True}).values(), [np.exp(WIDE)])
    assert model.check({"x": X, "allowed": True}).ok
    with pytest.raises(dp.Error, match="not allowed"):
        model.run({"x": X, "allowed": False})


def test_ceil_mode_and_a_scalar_index_over_symbolic_sizes():
    module = script("""
    @R.function
    def main(x: R.Tensor((1, 1, "h", "w"), "float32")):
        h = T.int64()
        y = R.nn.max_pool2d(x, (2, 2), (3, 3), (1, 1), ceil_mode=True)
        return (y, R.take(x, R.prim_value(h - 1), axis=2))
    """)
    x = noise(1, 1, 5, 3)
    padded = np.pad(x[0, 0], 1, constant_values=-np.inf)
    pooled = [[padded[i : i + 2, j : j + 2].max() for j in (0, 3)] for i in (0, 3)]
    model = dp.compile(module)
    for got in dp.evaluate(module, {"x": x}), model.run({"x": x}):
        assert_close(got.values(), [[[pooled]], x[:, :, -1]], tolerance=0)
    assert model.check({"x": x}).ok


def test_local_functions_that_capture_tensors_sizes_and_each_other():
    module = script("""
    @R.function
    def main(x: R.Tensor(("n", 4), "bfloat16")):
        n = T.int64()
        flat = R.reshape(x, (n * 4,))

        @R.function
        def shifted(a: R.Tensor((n * 4,), "bfloat16")) -> R.Tensor((n * 4,), "bfloat16"):
            return R.add(a, flat)

        @R.function
        def twice(a: R.Tensor((n * 4,), "bfloat16")) -> R.Tensor((n, 4), "bfloat16"):
            b = shifted(a)
            c = shifted(b)
            return R.reshape(c, (n, 4))

        y = twice(flat)
        return y
    """)
    assert_close(dp.evaluate(module, {"x": X}).values(), [3 * WIDE])
    for shapes in None, {"x": (2, 4)}:
        model = dp.compile(module, samples=[{"x": X}], shapes=shapes)
        assert "bfloat16" not in dtypes_in(model.module)
        assert_close(model.run({"x": X}).values(), [3 * WIDE])
        assert model.check({"x": X}).ok


def test_a_local_function_that_calls_itself():
    module = script("""
    @R.function
    def main(x: R.Tensor((2, 4), "bfloat16")):
        @R.function
        def loop(
            turn: R.Tensor((), "int32"), total: R.Tensor((2, 4), "bfloat16")
        ) -> R.Tensor((2, 4), "bfloat16"):
            more = R.less(turn, R.const(3))
            if more:
                result = loop(R.add(turn, R.const(1)), R.add(total, x))
            else:
                result = total
            return result

        y = loop(R.const(0), x)
        return y
    """)
    assert_close(dp.compile(module, samples=[{"x": X}]).run({"x": X}).values(), [4 * WIDE])


def test_a_local_function_as_a_value_is_refused():
    module = script("""
    @R.function
    def main(x: R.Tensor((2, 4), "bfloat16")):
        @R.function
        def inner(a: R.Tensor((2, 4), "bfloat16")) -> R.Tensor((2, 4), "bfloat16"):
            return R.add(a, x)

        return inner
    """)
    with pytest.raises(dp.Error, match="'inner' is used as a value"):
        dp.compile(module)


def test_shapes_that_are_held_in_variables():
    """As TVM's own ONNX importer writes them, for a Gather or an Expand."""
    module = script("""
    @R.function(pure=False)
    def main(x: R.Tensor(("n", 4), "float32"), wanted: R.Tensor((2,), "int64")):
        a, b = T.int64(), T.int64()
        shape = R.shape_of(x)
        y = R.add(x, R.astype(R.sum(R.shape_to_tensor(shape)), "float32"))
        y = R.add(y, R.ones(shape, "float32"))
        unknown = R.call_packed("vm.builtin.tensor_to_shape", wanted, ty_args=R.Shape(ndim=2))
        count = R.astype(R.prod(R.shape_to_tensor(unknown)), "float32")
        matched = R.match_cast(unknown, R.Shape([a, b]))
        return R.multiply(y, count), R.broadcast_to(R.sum(x), matched)
    """)
    feeds = {"x": noise(3, 4), "wanted": np.array([2, 5])}
    want = [(feeds["x"] + 8) * 10, np.full((2, 5), feeds["x"].sum())]
    assert_close(dp.evaluate(module, feeds).values(), want, tolerance=1e-5)
    narrowed = dp.pipeline(precision="mixed", samples=[feeds], keep_io=True)(module)
    target = dp.host_target()
    executable = tvm.compile(narrowed, target, relax_pipeline=dp.cpu_pipeline(target))
    machine = tvm.relax.VirtualMachine(executable, tvm.cpu())
    got = machine["main"](*map(tvm.runtime.tensor, feeds.values()))
    assert_close([y.numpy() for y in got], want, tolerance=2e-3)


def test_an_embedding_from_tvms_own_importer():
    from tvm.relax.frontend.onnx import from_onnx

    table, feeds = noise(20, 8), {"ids": np.array([3, -1, 0])}
    module = from_onnx(parse("(int64[n] ids) => (y) { y = Gather(table, ids) }", table=table))
    model = dp.compile(module, precision="float16", samples=[feeds])
    assert_close(model.run(feeds).values(), [table[feeds["ids"]]], tolerance=1e-3)
