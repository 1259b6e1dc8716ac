"""Models written in `relax.frontend.nn`: packed and attached weights, caches and attention."""

import numpy as np
import pytest
import tvm
from onnx_models import noise

import tvm_dtype_passes as dp
from tvm_dtype_passes.tvm_ir.version import IR, to_tensor

if IR != "relax":
    pytest.skip("only Relax has this frontend", allow_module_level=True)

from tvm import relax, te
from tvm.relax.frontend import detach_params, nn

ENTRIES = "prefill", "decode"
WEIGHTS = {
    "up.weight": (noise(16, 8) * 1e-7).astype("bfloat16"),
    "down.weight": (noise(8, 16) * 300).astype("bfloat16"),
}
UP, DOWN = (array.astype("float64") for array in WEIGHTS.values())
X = noise(2, 8, dtype="bfloat16").astype("float64")


def export(body, mode="plain", cache=False):
    net = type("Net", (nn.Module,), dict.fromkeys(ENTRIES, body))()
    net.up, net.down = nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)
    spec = {"x": nn.spec.Tensor([2, 8], "bfloat16")}
    if cache:
        net.cache, spec["length"] = nn.KVCache(16, [8]), int
    net.to("bfloat16")
    spec["$"] = {"param_mode": mode, "effect_mode": "plain" if cache else "none"}
    return net.export_tvm({entry: dict(spec) for entry in ENTRIES})[0]


def layers(self, x):
    return self.down(self.up(x))


def machine_for(module, pipeline="default"):
    executable = tvm.compile(module, dp.host_target(), relax_pipeline=pipeline)
    return relax.VirtualMachine(executable, tvm.cpu())


def fed(module, entry, x):
    return to_tensor(x.astype(str(module[entry].params[0].ty.dtype)))


def converted(module):
    return list(map(to_tensor, dp.convert_weights(module, WEIGHTS).values()))


def assert_near(got, want):
    np.testing.assert_allclose(got.numpy(), want, atol=2e-3 * np.abs(want).max())


@pytest.mark.parametrize("fast", [False, True], ids=["stock", "our kernels"])
@pytest.mark.parametrize("mode", ["plain", "packed"])
def test_every_entry_takes_the_converted_weights(mode, fast):
    source = export(layers, mode)
    module = dp.pipeline(weights=WEIGHTS, inputs="float32")(source)
    weights = converted(module)
    assert [str(tensor.dtype) for tensor in weights] == ["float16"] * 2
    machine = machine_for(module, dp.cpu_pipeline() if fast else "default")
    for entry in ENTRIES:
        assert [p.name for p in module[entry].params] == [p.name for p in source[entry].params]
        got = machine[entry](fed(module, entry, X), *(weights if mode == "plain" else [weights]))
        assert_near(got, X @ UP.T @ DOWN.T)


def test_weights_may_be_packed_after_the_passes():
    module = relax.transform.BundleModelParams()(dp.pipeline(weights=WEIGHTS)(export(layers)))
    got = machine_for(module)["decode"](fed(module, "decode", X), converted(module))
    assert_near(got, X @ UP.T @ DOWN.T)


def test_compile_feeds_packed_weights():
    model = dp.compile(export(layers, "packed"), weights=WEIGHTS, entry="decode")
    assert model.check({"x": X}).ok


def test_one_dtype_for_all_inputs_spares_the_weights():
    module = dp.CastInputs("float32")(export(layers))
    assert [str(p.ty.dtype) for p in module["decode"].params] == ["float32", *["bfloat16"] * 2]


def test_attached_weights_are_converted():
    source = export(layers)
    for entry in ENTRIES:
        source[entry] = source[entry].with_attr("params", list(map(to_tensor, WEIGHTS.values())))
    module, params = detach_params(dp.pipeline(inputs="float32")(source))
    for entry in ENTRIES:
        assert [str(tensor.dtype) for tensor in params[entry]] == ["float16"] * 2
        got = machine_for(module)[entry](fed(module, entry, X), *params[entry])
        assert_near(got, X @ UP.T @ DOWN.T)


@pytest.mark.parametrize(("unproven", "dtype"), [("float32", "float32"), ("float16", "float16")])
def test_a_kv_cache_has_one_dtype(unproven, dtype):
    def cached(self, x, length):
        self.cache.append(x)
        return self.cache.view(length)

    samples = [{"x": X, "length": [2]}]
    module = dp.pipeline(weights=WEIGHTS, samples=samples, unproven=unproven)(
        export(cached, cache=True)
    )
    machine = machine_for(module)
    state = machine["_initialize_effect"]()
    for entry, x, length in ("prefill", X, 2), ("decode", -X, 4):
        size = tvm.runtime.ShapeTuple([length])
        got, state = machine[entry](fed(module, entry, x), size, *state, *converted(module))
    assert str(got.dtype) == dtype
    np.testing.assert_array_equal(got.numpy(), np.concatenate([X, -X]))


def test_attention_and_call_tir_work_in_any_entry():
    def twice(a):
        return te.compute(a.shape, lambda i, j: a[i, j] + a[i, j])

    def attend(self, x):
        q = nn.op.reshape(nn.op.tensor_expr_op(twice, "twice", [x]), (1, 2, 1, 8))
        return nn.op.scaled_dot_product_attention(q, q, q)

    with pytest.warns(UserWarning, match="was written for bfloat16"):
        module = dp.pipeline(samples=[{"x": X}], weights=WEIGHTS)(export(attend))
    shares = np.exp(4 * X @ X.T / 8**0.5)
    want = shares / shares.sum(1, keepdims=True) @ (2 * X)
    for entry in ENTRIES:
        got = machine_for(module)[entry](fed(module, entry, X), *converted(module))
        assert_near(got, want.reshape(1, 2, 1, 8))


def one_layer(entry, name):
    net = type("Net", (nn.Module,), {entry: lambda self, x: getattr(self, name)(x)})()
    setattr(net, name, nn.Linear(8, 16, bias=False, dtype="bfloat16"))
    modes = {"param_mode": "packed", "effect_mode": "none"}
    return net.export_tvm({entry: {"x": nn.spec.Tensor([2, 8], "bfloat16"), "$": modes}})[0]


@pytest.mark.parametrize("given", [1, 2])
def test_different_packs_of_one_name_stay_apart(given):
    source = one_layer("encode", "layer1")
    source.update(one_layer("decode", "layer2"))
    weights = {"layer1.weight": WEIGHTS["up.weight"], "layer2.weight": WEIGHTS["down.weight"].T}
    module = dp.pipeline(weights=dict(list(weights.items())[:given]), inputs="float32")(source)
    machine, arrays = machine_for(module), dp.convert_weights(module, weights)
    for entry, name in zip(["encode", "decode"], weights):
        got = machine[entry](fed(module, entry, X), [to_tensor(arrays[name])])
        assert_near(got, X @ weights[name].astype("float64").T)


@pytest.mark.parametrize("shared", [False, True])
def test_weights_may_be_converted_after_their_transforms_are_lifted(shared):
    module = dp.pipeline(weights=WEIGHTS, inputs="float32")(export(layers))
    module = relax.transform.LiftTransformParams(shared)(module)
    machine = machine_for(module)
    params = machine["transform_params" if shared else "decode_transform_params"](converted(module))
    assert_near(machine["decode"](fed(module, "decode", X), *params), X @ UP.T @ DOWN.T)


@pytest.mark.parametrize(
    "params", [WEIGHTS, {"packed_params": list(WEIGHTS.values())}], ids=["parts", "whole"]
)
def test_params_binds_a_pack(params):
    module = dp.pipeline(params=params, inputs="float32")(export(layers, "packed"))
    for entry in ENTRIES:
        assert_near(machine_for(module)[entry](fed(module, entry, X)), X @ UP.T @ DOWN.T)


def test_params_binds_a_part_of_a_pack():
    up, down = ({name: array} for name, array in WEIGHTS.items())
    module = dp.pipeline(params=up, weights=down, inputs="float32")(export(layers, "packed"))
    rest = list(map(to_tensor, dp.convert_weights(module, down).values()))
    assert_near(machine_for(module)["decode"](fed(module, "decode", X), rest), X @ UP.T @ DOWN.T)


def test_different_attached_values_under_one_name_are_refused():
    source = export(layers)
    for entry, sign in zip(ENTRIES, [1, -1]):
        arrays = [(array * sign).astype("bfloat16") for array in WEIGHTS.values()]
        source[entry] = source[entry].with_attr("params", list(map(to_tensor, arrays)))
    with pytest.raises(dp.Error, match=r"have different values for 'up\.weight'"):
        dp.pipeline()(source)
    bare, params = detach_params(source)
    module = dp.pipeline(params=params, inputs="float32")(bare)
    assert_near(machine_for(module)["decode"](fed(module, "decode", X)), X @ UP.T @ DOWN.T)


def test_a_variable_that_nothing_defines_is_refused():
    """`LazyTransformParams` leaves one where the weights are packed."""
    lost = relax.Var("model_params", tvm.ir.TupleType([relax.TensorType([2], "bfloat16")]))
    module = tvm.IRModule({"main": relax.Function([], lost, lost.ty)})
    with pytest.raises(dp.Error, match="nothing defines the variable 'model_params'"):
        dp.pipeline()(module)
