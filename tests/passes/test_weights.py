"""Weights that stay parameters, on both IRs."""

import json
import re
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import tvm
from modules import IR, build, matmul, nodes_in, ops, run_stock
from onnx_models import assert_close, noise

import tvm_dtype_passes as dp
from tvm_dtype_passes.tvm_ir.version import to_tensor

X = noise(3, 16, dtype="bfloat16")


def weight(scale=1.0, rows=1.0):
    return (noise(16, 16) * scale * np.reshape(rows, (-1, 1))).astype("bfloat16")


def product(w):
    return build(matmul, x=X, w=w)


def assert_near(got, want):
    assert (np.abs(got - want) <= 2e-3 * np.abs(want).max(-1, keepdims=True)).all()


@pytest.mark.parametrize(
    ("w", "dtype"),
    [
        (weight(), "float16"),
        (weight(1e-12), "float16"),
        (weight(rows=np.logspace(-20, 0, 16)), "float16"),
        (weight(rows=np.logspace(-20, 0, 16)).T.copy(), "float16"),
        (weight(1e6), "float32"),
    ],
    ids=["usual", "tiny", "tiny rows", "tiny columns", "huge"],
)
def test_a_converted_weight_gives_the_same_product(w, dtype):
    module = dp.pipeline(weights={"w": w})(product(w))
    converted = dp.convert_weights(module, {"w": w})
    assert converted["w"].dtype == dtype
    x = np.eye(16)[[0, 7, 15]]  # each picks one row, however small
    (got,) = run_stock(module, x, converted["w"])
    np.testing.assert_allclose(got, x @ w.astype("float64"), rtol=1e-6)


def test_a_tied_table_is_stored_once():
    w, ids = weight(rows=np.logspace(-9, 0, 16)), np.int32([0, 9, 15])
    transposed = getattr(ops, "permute_dims", None) or ops.transpose
    source = build(lambda ids, w: matmul(ops.take(w, ids, axis=0), transposed(w)), ids=ids, w=w)
    module = dp.pipeline(weights={"w": w})(source)
    converted = dp.convert_weights(module, {"w": w})["w"]
    assert converted.dtype == "float16"
    exact = w.astype("float64")
    assert_near(run_stock(module, ids, converted)[0], exact[ids] @ exact.T)


def test_a_weight_that_is_also_used_as_it_is_is_not_rescaled():
    w = weight(1e-12)
    source = build(lambda x, w: (matmul(x, w), ops.abs(w)), x=X, w=w)
    module = dp.pipeline(weights={"w": w})(source)
    y, sizes = run_stock(module, X, dp.convert_weights(module, {"w": w})["w"])
    np.testing.assert_array_equal(sizes, np.abs(w.astype("float32")))
    assert_near(y, X.astype("float64") @ w.astype("float64"))


def test_proofs_use_the_values():
    w = np.full((16, 16), 0.5, "bfloat16")
    report = dp.explain(product(w), weights={"w": w}, input_ranges={"x": (-1, 1)})
    assert {tensor.after for tensor in report.tensors} == {"float16"}
    assert dp.explain(product(w), input_ranges={"x": (-1, 1)}).outputs == {"output_0": "float32"}


def test_a_model_feeds_its_weights_itself():
    w = weight(1e-12)
    model = dp.compile(product(w), weights={"w": w}, samples=[{"x": X, "w": w}])
    assert model.report.inputs["w"] == "float16"
    assert_near(model.run({"x": X})["output_0"], X.astype("float64") @ w.astype("float64"))
    assert model.check({"x": X, "w": w}).ok
    with pytest.raises(dp.Error, match="'w' has other values"):
        model.run({"x": X, "w": w * 2})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"v": weight()}, "no parameter 'v'"),
        ({"w": weight()[:8]}, r"has the shape \(16, 16\), not \(8, 16\)"),
        ({"w": weight().view("uint16")}, "is bfloat16, not uint16"),
        ({"w": weight().astype("float32")}, "is bfloat16, not float32"),
        ([weight()], "a mapping"),
    ],
)
def test_a_wrong_weight_is_refused(weights, message):
    with pytest.raises(dp.Error, match=message):
        dp.pipeline(weights=weights)(product(weight()))
    module = dp.pipeline(weights={"w": weight()})(product(weight()))
    with pytest.raises(dp.Error, match=message):
        dp.convert_weights(module, weights)


def test_other_values_than_the_proofs_rest_on_are_refused():
    module = dp.pipeline(weights={"w": weight()})(product(weight()))
    with pytest.raises(dp.Error, match="other values than the passes were given"):
        dp.convert_weights(module, {"w": weight(2)})


def test_the_boundary_options_leave_weights_to_the_passes():
    weights = {"w": weight()}
    for options, x in ({"inputs": "float32"}, "float32"), ({"keep_io": True}, "bfloat16"):
        report = dp.explain(product(weight()), weights=weights, **options)
        assert report.inputs == {"x": x, "w": "float16"}
    with pytest.raises(dp.Error, match="the passes choose its dtype"):
        dp.explain(product(weight()), weights=weights, inputs={"w": "float32"})


def test_a_lazy_mapping_is_never_held_whole():
    class Lazy(Mapping):
        loaded, most = [], 0

        def __getitem__(self, name):
            array = weight(1e-6)
            self.loaded.append(weakref.ref(array))
            self.most = max(self.most, sum(found() is not None for found in self.loaded))
            return array

        def __iter__(self):
            return (f"w{index}" for index in range(12))

        def __len__(self):
            return 12

    def layers(x, *weights):
        for w in weights:
            x = matmul(x, w)
        return x

    source, lazy = build(layers, x=X, **dict.fromkeys(Lazy(), weight())), Lazy()
    module = dp.pipeline(weights=lazy)(source)
    assert {node.inputs[1].dtype for node in nodes_in(module, "matmul")} == {"float16"}
    assert 0 < lazy.most <= 3


def test_later_passes_keep_the_way_to_convert():
    weights = {"w": weight(1e-12)}
    passes = dp.pipeline(weights=weights)
    module = passes(product(weights["w"]))
    want = dp.convert_weights(module, weights)["w"]
    assert str(passes(module)) == str(module)
    tvms = (tvm.relay if IR == "relay" else tvm.relax).transform
    later = [dp.CastInputs("float32"), tvms.FoldConstant(), tvms.DeadCodeElimination()]
    later += [tvms.ConvertLayout({}), tvms.EliminateCommonSubexpr()]
    later += [tvms.InferType(), tvms.SimplifyExpr()] if IR == "relay" else [tvms.LegalizeOps()]
    with tvm.transform.PassContext(opt_level=3):
        for step in later:
            module = step(module)
            np.testing.assert_array_equal(
                dp.convert_weights(module, weights)["w"], want, strict=True
            )


TINY = weight(1e-5)
WANT = X.astype("float64") @ TINY.astype("float64")


def rescaled(name="w"):
    source = build(lambda x, w: matmul(x, w), **{"x": X, name: TINY})
    return dp.pipeline(weights={name: TINY}, inputs="float32")(source)


def around_its_body(module):
    main = module["main"]
    if IR == "relay":
        return tvm.IRModule.from_expr(main.body)
    return tvm.IRModule(
        {"main": tvm.relax.Function(main.params, main.body).with_attr("global_symbol", "main")}
    )


def through_text(module, edit=lambda text: text):
    if IR == "relay":
        return tvm.relay.fromtext(edit(module.astext()))
    return tvm.script.from_source(edit(module.script(show_meta=True)))


@pytest.mark.parametrize("rebuilt", [lambda module: module, around_its_body, through_text])
def test_params_and_feeds_may_be_the_original_weights_or_the_converted(rebuilt):
    module = rebuilt(rescaled())
    converted = dp.convert_weights(module, {"w": TINY})["w"]
    np.testing.assert_array_equal(converted, dp.convert_weights(rescaled(), {"w": TINY})["w"])
    model = dp.compile(module, samples=[{"x": X, "w": TINY}])
    for w in TINY, TINY.astype("float32"), converted:
        assert_near(model.run({"x": X, "w": w})["output_0"], WANT)
        assert_near(dp.evaluate(module, {"x": X, "w": w})["output_0"], WANT)
        assert_near(dp.evaluate(dp.pipeline(params={"w": w})(module), {"x": X})["output_0"], WANT)
    assert model.check({"x": X, "w": TINY}).ok
    assert_near(dp.compile(module, params={"w": TINY}).run({"x": X})["output_0"], WANT)


@pytest.mark.parametrize("w", [TINY * 2, TINY.astype("float16")], ids=["other", "cast by hand"])
def test_other_params_and_feeds_are_refused(w):
    with pytest.raises(dp.Error, match="other values than the passes were given"):
        dp.explain(rescaled(), params={"w": w})
    with pytest.raises(dp.Error, match="other values than the passes were given"):
        dp.evaluate(rescaled(), {"x": X, "w": w})


def test_a_weight_whose_parameter_was_renamed_is_refused():
    module = through_text(rescaled(), lambda text: re.sub(r"\bw\b(?!=)", "v", text))
    weights = {"v": TINY}
    for use in (
        lambda: dp.convert_weights(module, weights),
        lambda: dp.explain(module, params=weights),
        lambda: dp.evaluate(module, {"x": X, **weights}),
    ):
        with pytest.raises(dp.Error, match="renamed or replaced"):
            use()


@pytest.mark.parametrize("options", [{}, {"precision": "mixed"}, {"precision": "float16"}], ids=str)
@pytest.mark.parametrize("use", ["right", "left", "table"])
def test_a_weight_whose_note_is_lost_is_taken_only_as_converted(use, options):
    x, body, want = {
        "right": (X, matmul, WANT),
        "left": (X.T, lambda x, w: matmul(w, x), TINY.astype("float64") @ X.T.astype("float64")),
        "table": (np.int32([3, 0]), lambda x, w: ops.take(w, x, axis=0), TINY[[3, 0]]),
    }[use]
    source = build(lambda x, w: body(x, w), x=x, w=TINY)
    boundary = {"inputs": "float32"} if use != "table" else {}
    module = dp.pipeline(weights={"w": TINY}, samples=[{"x": x}], **boundary, **options)(source)
    converted, lost = dp.convert_weights(module, {"w": TINY}), around_its_body(through_text(module))
    model = dp.compile(lost)
    got = model.run({"x": x, **converted})["output_0"]
    assert_close([got], [want], atol=2e-3 * abs(WANT).max())
    for refused in (
        lambda: dp.convert_weights(lost, {"w": TINY}),
        lambda: dp.pipeline(params={"w": TINY})(lost),
        lambda: dp.evaluate(lost, {"x": x, "w": TINY.astype("float32")}),
        lambda: model.run({"x": x, "w": TINY}),
    ):
        with pytest.raises(dp.Error, match="does not say how 'w' became float16"):
            refused()


def test_a_module_that_was_always_float16_takes_other_floats():
    x, w = X.astype("float16"), weight().astype("float16")
    model = dp.compile(build(lambda x, w: matmul(x, w), x=x, w=w), params={"w": weight()})
    assert_near(model.run({"x": X})["output_0"], x.astype("float64") @ w.astype("float64"))


def test_a_module_that_version_0_1_saved_converts_as_it_did():
    """Relay's has powers of two for rows and columns. TVMScript could not print such constants."""
    folder = Path(__file__).with_name("saved_by_0_1")
    text = (folder / f"{IR}.txt").read_text()
    module = tvm.relay.fromtext(text) if IR == "relay" else tvm.script.from_source(text)
    powers = np.outer([1, 2.0**-60, 1, 1], [1, 1, 2.0**-50, 1]) if IR == "relay" else 2.0**-40
    steps = np.arange(1, 17).reshape(4, 4) / 8 * powers
    weights = {"w": steps.astype("bfloat16"), "b": np.arange(4).astype("bfloat16")}
    converted = dp.convert_weights(module, weights)
    want = json.loads((folder / f"{IR}.json").read_text())
    assert {name: [x.dtype.name, x.tolist()] for name, x in converted.items()} == want
    y, b = run_stock(module, np.eye(4), *converted.values())
    assert_close([y, b], [steps, np.arange(4)], tolerance=0)


def test_a_weight_is_not_converted_twice():
    module = dp.CastInputs({"w": "bfloat16"})(rescaled())
    with pytest.raises(dp.Error, match="'w' was converted once already"):
        dp.pipeline(weights={"w": TINY})(module)


def test_entries_that_take_a_weight_in_different_forms_are_refused():
    module, other = rescaled(), dp.pipeline(weights={"w": weight()})(product(weight()))["main"]
    module["other"] = other.with_attr("global_symbol", "other")
    with pytest.raises(dp.Error, match="in different forms"):
        dp.convert_weights(module, {"w": TINY})


def test_a_name_with_a_dot_does_not_serve_two_parameters():
    source = build(lambda a, b: a + b, **{"a.w": TINY, "a_w": TINY})
    model = dp.compile(source, weights={"a.w": TINY})
    with pytest.raises(dp.Error, match="'a_w' is missing"):
        model.run({})


def test_tvms_own_map_serves_as_weights_params_and_feeds():
    saved = tvm.runtime.save_param_dict({"w": to_tensor(TINY)})
    loaded = tvm.runtime.load_param_dict(saved)
    module = dp.pipeline(weights=loaded)(product(TINY))
    assert_near(run_stock(module, X, dp.convert_weights(module, loaded)["w"])[0], WANT)
    assert_near(run_stock(dp.pipeline(params=loaded)(product(TINY)), X)[0], WANT)
    np.testing.assert_array_equal(
        dp.evaluate(build(ops.abs, w=TINY), loaded)["output_0"], abs(TINY)
    )


def test_params_binds_a_tuple_as_a_whole():
    if IR == "relay":
        pair = tvm.relay.var("t", tvm.relay.TupleType([tvm.relay.TensorType([2])] * 2))
        source = tvm.IRModule.from_expr(ops.TupleGetItem(pair, 0) - ops.TupleGetItem(pair, 1))
    else:
        pair = tvm.relax.Var("t", tvm.ir.TupleType([tvm.relax.TensorType([2], "float32")] * 2))
        builder = tvm.relax.BlockBuilder()
        with builder.function("main", [pair]):
            builder.emit_func_output(ops.subtract(pair[0], pair[1]))
        source = builder.get()
    a, b = np.float32([[5, 7], [1, 2]])
    for params in {"t": [a, b]}, {"t.0": a, "t.1": b}:
        assert dp.evaluate(dp.pipeline(params=params)(source), {})["output_0"].tolist() == [4, 5]
    with pytest.raises(dp.Error, match="only as a whole"):
        dp.pipeline(params={"t.0": a})(source)
