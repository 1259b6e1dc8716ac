"""Small PyTorch programs. They are here, and not in the ordinary run, because they need torch."""

import logging
import math
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from modules import nodes_in

import tvm_dtype_passes as dp
from tvm_dtype_passes import tvm_ir
from tvm_dtype_passes.frontends import sources


@pytest.fixture(name="torch")
def _torch():
    import torch

    torch.manual_seed(0)
    return torch


def module_of(torch, function):
    return type("Function", (torch.nn.Module,), {"forward": lambda self, x: function(torch, x)})()


def causal_attention(torch, x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def heads_joined(torch, x):
    return causal_attention(torch, x.transpose(1, 2)).transpose(1, 2).reshape(2, 4, 64).view(8, 64)


NETWORKS = {
    "linear": lambda nn: [nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Softmax(-1)],
    "conv": lambda nn: [nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)],
    "pool": lambda nn: [nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)],
    "pad": lambda nn: [nn.ConstantPad2d(1, -2.5), nn.Hardswish(), nn.ELU(), nn.RMSNorm(10)],
    "resize": lambda nn: [nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 2, 2), nn.PReLU()],
    "attention": lambda nn: [nn.Flatten(0, 1), nn.TransformerEncoderLayer(8, 2, 16)],
}
FUNCTIONS = {
    "small scalar": lambda torch, x: (x * 1e-9) * 1e9,
    "mask": lambda torch, x: x.masked_fill(x < 0, torch.finfo(x.dtype).min).softmax(-1),
    "positions": lambda torch, x: x + torch.arange(8) / 4,
    "two dtypes": lambda torch, x: torch.cat([x, x.float().pow(2)]).mean(0),
    "filled": lambda torch, x: torch.where(x > 0, torch.full_like(x, 3), torch.zeros(8).to(x)),
    "several": lambda torch, x: (*x.max(1), *x.chunk(2), x.cumsum(-1).clamp(-1, 1)),
    "index": lambda torch, x: x[:, torch.tensor([2, 0])].sum((2, 3)).tril(),
    "pairs": lambda torch, x: x[torch.tensor([[1], [-2]]), torch.tensor([3, -1, 0])],
    "alpha": lambda torch, x: (x.add(x.flip(0), alpha=3), torch.rsub(x, 2, alpha=3)),
    "selu": lambda torch, x: torch.selu(x),
    "counts": lambda torch, x: (x > 0).cumsum(-1).clamp(max=3),
    "integers": lambda torch, x: [
        (x * 4).long() >= 2.5,
        x.long().clamp(max=0).any(-1),
        torch.add(x, (x > 0).to(torch.uint8) * 200, alpha=2),
    ],
    "nearest": lambda torch, x: torch.nn.functional.interpolate(x, size=(11, 5)),
    "near zero": lambda torch, x: [f(x.float() * 1e-9) * 1e9 for f in (torch.expm1, torch.log1p)],
    "causal": causal_attention,
    "heads joined": heads_joined,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", [*NETWORKS, *FUNCTIONS])
def test_agrees_with_pytorch(torch, case, dtype):
    if case in NETWORKS:
        network = torch.nn.Sequential(*NETWORKS[case](torch.nn))
    else:
        network = module_of(torch, FUNCTIONS[case])
    x = torch.randn(2, 4, 8, 8).to(getattr(torch, dtype))
    program = torch.export.export(network.eval().to(x.dtype), (x,))
    feeds = {program.graph_signature.user_inputs[0]: x}

    model = dp.compile(program, samples=[feeds])
    # A float16 model underflows as PyTorch's does. A bfloat16 one must be as good as float32.
    want = network(x) if dtype == "float16" else network.float()(x.float())
    want = want if isinstance(want, tuple | list) else [want]
    for got, expected in zip(model.run(feeds).values(), want, strict=True):
        np.testing.assert_allclose(got, expected.detach().double(), rtol=5e-3, atol=5e-3)


def written(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def changed(x, change):
    y = x.clone()
    change(y)
    return y


def resized(torch, x, mode, **options):
    return torch.nn.functional.interpolate(x, mode=mode, **options)


BYTES = np.array([[100, 50, 3], [-128, 127, -7]], "int8")
LONGS = np.array([2**62 + 1, -(2**53) - 1, 2**24 + 1, -7, 7, 9])
FLOATS = np.random.default_rng(0).normal(size=(4, 6)).astype("float32")
IMAGE = np.random.default_rng(0).normal(size=(2, 4, 7, 10)).astype("float32")
PLACES = [[0, 0], [1, 2]]
# An operand, and results that must have PyTorch's dtypes and values.
EXACT = {
    "integers are promoted": (BYTES, lambda torch, x: [
        x.prod(1), x.cumprod(1), x.sum(), x.cumsum(1), x * 2.5, x / 2, x == 2.5, x.round(),
        torch.cat([x, x / 2]), x.mean(1, dtype=torch.float32), x.to(torch.uint8).any(),
        x.isnan(), x.isinf(), (x > 0).isnan(), x.median(), torch.linspace(4.3, 1, 9, dtype=x.dtype),
    ]),
    "integers are divided": (LONGS, lambda torch, x: [
        *(x.div(2, rounding_mode=mode) for mode in (None, "floor", "trunc")),
        x // -3, x % -3, x.fmod(3),
    ]),
    "floats are divided": (np.array([1, -1, 0, 7.5, 1e6], "float32"), lambda torch, x: [
        x // 0.1, x % 0.1, x % -2, x.div(2, rounding_mode="trunc"), x.atan2(-x.abs().flip(0)),
    ]),
    "booleans": (FLOATS > 0, lambda torch, x: [x + x.flip(0), x * x, x.sum(0), x.max(1)[0]]),
    "masks": (FLOATS, lambda torch, x: [
        written(x, x < 0, 0), written(x, (slice(None), x[0] < 0), 2),
        written(x, x[:, 0] < 0, x[0]), x[x > 0], x.masked_select(x[0] > 0),
    ]),
    "reductions": (FLOATS, lambda torch, x: [
        (30 * x).logsumexp(1), x.amax(), x.amin(1), *x.median(1), x.cumprod(0),
        *x.sort(dim=0, stable=True),
    ]),
    "indices": (FLOATS, lambda torch, x: [
        written(x, (torch.tensor([-1, 0]), torch.tensor([1, -2])), x[0, :2]),
        x.index_put((torch.tensor([0, 0, -1]),), x[:3], accumulate=True),
        x.take(torch.tensor([-1, 3])), x.squeeze(0),
        x.T.as_strided((2, 2), (1, 2)), x[1:].as_strided((2, 2), (1, 2), 7),
    ]),
    "scatters": (FLOATS, lambda torch, x: [
        x.scatter_add(1, torch.tensor(PLACES), x),
        *(
            x.scatter_reduce(1, torch.tensor(PLACES), x, way, include_self=own)
            for way in ("mean", "amax", "prod") for own in (True, False)
        ),
    ]),
    "tiny numbers": (np.zeros(3, "float32"), lambda torch, x: [(x + 1e-12) * 1e12]),
    "float64": (FLOATS.astype("float64"), lambda torch, x: [
        x * 0.1, x.clamp(-0.1, 0.1), torch.full_like(x, 0.1), x.abs().log2(),
        torch.nn.functional.leaky_relu(x, 0.1), torch.layer_norm(x, [6], eps=0.1),
        torch.arange(0, 1, 0.1, dtype=x.dtype), torch.hamming_window(6, dtype=x.dtype),
        torch.nn.functional.hardtanh(3 * x, 0, 1), torch.nn.functional.hardtanh(3 * x),
        x.add(0.1, alpha=0.3), x.sub(x.flip(0), alpha=0.1), 0.3**x,
        torch.nn.functional.batch_norm(x, x[0], x[1].abs(), x[2], x[3], eps=0.1),
    ]),
    "a number as an operand": (FLOATS, lambda torch, x: [x.copysign(-1.0), x.abs().xlogy(0.3)]),
    "a remainder by a rounded number": (FLOATS.astype("float16"), lambda torch, x: [
        y.float() for y in (x % 0.1, x.fmod(0.1), 0.7 % x, x % torch.tensor(0.1))
    ]),
    "determinants": (IMAGE, lambda torch, x: [torch.linalg.det(x[..., :3, :3]), x[..., :7].det()]),
    "no axes": (np.array(2.5, "float32"), lambda torch, x: [*x.max(0), x.any(0)]),
    "any and all": (FLOATS, lambda torch, x: [
        x[:0].any(), x[:0].all(0), x[x > 9].any(), (x[x > 9] < 0).all(), x.relu().any(()),
        (x > 1).any(1, keepdim=True), (x > -1).all((0, 1)),
    ]),
    "pools": (IMAGE, lambda torch, x: [
        torch.nn.AvgPool2d(2, divisor_override=3)(x),
        torch.nn.AvgPool3d(2, 2, 1, ceil_mode=True, divisor_override=3)(x),
        torch.nn.AdaptiveAvgPool3d((3, 2, 4))(x),
    ]),
    "statistics of the batch": (IMAGE, lambda torch, x: [
        torch.nn.functional.batch_norm(x, None, None, training=True),
        torch.nn.functional.instance_norm(x),
    ]),
    "resizes": (IMAGE, lambda torch, x: [
        *(resized(torch, x, "bilinear", scale_factor=factor) for factor in (0.7, 1.1, 2)),
        resized(torch, x, "bicubic", size=(1, 5)),
        resized(torch, x, "bilinear", size=(3, 4), antialias=True),
    ]),
    "writes through views": (IMAGE, lambda torch, x: [
        changed(x, lambda y: y.diagonal().fill_(3)),
        changed(x, lambda y: y.diagonal(2, 2, 3).copy_(x[..., 0, :7])),
        changed(x, lambda y: y.diagonal(-1, 3, 1).mul_(2)),
        changed(x, lambda y: y.as_strided((3, 2), (7, 2), 1).zero_()),
        changed(x, lambda y: y.unfold(3, 2, 2).neg_()),
        x[0, 0].clone().fill_diagonal_(7), x[0, 0].T.clone().fill_diagonal_(7, wrap=True),
    ]),
    "outputs that repeat": (FLOATS, lambda torch, x: [x, x, x + 1]),
}  # fmt: skip


@pytest.mark.parametrize("case", EXACT)
def test_means_what_pytorch_means(torch, case):
    array, function = EXACT[case]
    network, x = module_of(torch, function), torch.tensor(array)
    outputs = dp.compile(torch.export.export(network, (x,))).run({"x": array})
    for position, want in enumerate(network(x)):
        got, want = outputs[f"output_{position}"], want.numpy()
        if want.dtype.kind == "f":
            tolerance = 100 * np.finfo(want.dtype).eps
            np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def test_nan_and_zero_go_through_as_in_pytorch(torch):
    def function(torch, x):
        picked = x.sign(), x.relu(), x.clamp(0, 6), x.clamp(min=0), x.maximum(x.flip(0))
        return *picked, 1 / -x, x.topk(3).values, x.log1p(), x.expm1(), x.tanh()

    x = torch.tensor([math.nan, 0, 1e-10, -0.5, 9, math.inf])
    got = dp.compile(torch.export.export(module_of(torch, function), (x,))).run({"x": x.numpy()})
    for actual, expected in zip(got.values(), function(torch, x), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-5)


def test_a_weight_may_be_called_as_an_input_or_an_op_is(torch):
    forward = {"forward": lambda self, x: x * self.x * self.mul}
    network = type("Clash", (torch.nn.Module,), forward)()
    network.x, network.mul = (torch.nn.Parameter(torch.full([2], n)) for n in (3.0, 5.0))
    program = torch.export.export(network, (torch.ones(2),))
    assert dp.evaluate(program, {"x": [1, 2]})["output_0"].tolist() == [15, 30]


def test_importing_is_silent_and_leaves_the_program_alone(torch, capfd, caplog):
    network, x = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.GELU()), torch.ones(2, 3)
    program = torch.export.export(network.half(), (x.half(),))
    before = str(program)
    caplog.clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        dp.from_exported_program(program)
    logged = [x for x in caplog.records if x.name != "torch.__trace"]  # only pytest listens to it
    assert (caught, logged, tuple(capfd.readouterr())) == ([], [], ("", ""))
    assert (str(program), logging.root.manager.disable) == (before, logging.NOTSET)


def test_a_model_keeps_its_weights_when_the_network_changes(torch):
    network, x = torch.nn.Embedding(3, 2), torch.tensor([1])
    model = dp.compile(torch.export.export(network, (x,)))
    network.weight.data.zero_()
    assert model.run({"input": x})["output_0"].all()
    assert model.check({"input": x})


def test_weights_may_pass_the_limit_of_protobuf(torch):
    network = torch.nn.Embedding.from_pretrained(torch.full([1], 7.0).expand(2**19 + 1, 2**10))
    program = torch.export.export(network, (torch.tensor([0]),))
    (lookup,) = (node for node in sources.read(program).walk() if node.op == "take")
    assert lookup.inputs[0].constant.nbytes > 2**31
    assert lookup.inputs[0].constant[-1, -1] == 7


def test_shapes_fixes_a_size_within_its_range(torch):
    network = module_of(torch, lambda torch, x: x * x.shape[0] ** -0.5)
    sizes = [{0: torch.export.Dim("length", max=16)}]
    program = torch.export.export(network, (torch.ones(3),), dynamic_shapes=sizes)
    for shapes in None, {"x": [5]}:
        model = dp.compile(program, shapes=shapes)
        np.testing.assert_allclose(model.run({"x": np.ones(5)})["output_0"], 1 / math.sqrt(5), 1e-6)
    with pytest.raises(dp.Error, match="takes the shape"):
        model.run({"x": np.ones(4)})
    with pytest.raises(dp.Error, match=r"17 where it was exported for . to 16"):
        dp.compile(program, shapes={"x": [17]})


def test_arithmetic_on_sizes_is_pythons(torch):
    def function(torch, x):
        n = x.shape[0]
        numbers = -n // 2, n // -3, -20 // (n + 1), -n % 4, -n * 0.75 % 2, round(n / 2)
        padded = torch.nn.functional.pad(x, (0, -(-n // 4) * 4 - n))
        return [x[-n // 2 :], padded, *(x + y for y in (*numbers, torch.sym_max(n / 2, 2.25)))]

    network, sizes = module_of(torch, function), [{0: torch.export.Dim.DYNAMIC}]
    model = dp.compile(torch.export.export(network, (torch.ones(9),), dynamic_shapes=sizes))
    for x in map(torch.arange, (4.0, 5.0, 7.0, 10.0)):
        got = model.run({"x": x.numpy()}).values()
        assert [y.tolist() for y in got] == [y.tolist() for y in network(x)]


OF_ANY_HEIGHT = {
    "adaptive pools": lambda torch, x: [
        *(torch.nn.functional.adaptive_avg_pool2d(x, size) for size in (2, (7, 4), (None, 2))),
        torch.nn.functional.adaptive_avg_pool3d(x, 2),
        torch.nn.functional.adaptive_max_pool2d(x, 1),
        torch.nn.functional.adaptive_max_pool3d(x, 1),
    ],
    "moments": lambda torch, x: [torch.nn.functional.group_norm(x, 2), *torch.var_mean(x)],
    "a resize": lambda torch, x: [resized(torch, x, "bilinear", scale_factor=1.1)],
    "a mask": lambda torch, x: [x[x > 0].sum()],
    "a large correction": lambda torch, x: [
        x.var(2, correction=7),
        *torch.var_mean(x, 1, correction=5),
    ],
    "a size as a factor": lambda torch, x: [
        x.add(x, alpha=x.shape[2]),
        x[0, 0].addmm(x[0, 1], torch.eye(6), alpha=x.shape[2], beta=1 / x.shape[2]),
    ],
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("case", OF_ANY_HEIGHT)
def test_nothing_is_kept_of_the_examples_size(torch, case):
    network, sizes = module_of(torch, OF_ANY_HEIGHT[case]), [{2: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(network, (torch.ones(2, 4, 12, 6),), dynamic_shapes=sizes)
    dp.from_exported_program(program)  # which must leave it fit to be imported again
    model = dp.compile(program)
    for x in (torch.randn(2, 4, height, 6) for height in (5, 12, 23)):
        for got, want in zip(model.run({"x": x}).values(), network(x), strict=True):
            np.testing.assert_allclose(got, want.numpy(), 1e-5, 1e-5, strict=True)


def aligned(torch, x, mode):
    return resized(torch, x, mode, size=x.shape[2:], align_corners=True)


def antialiased(torch, x):
    return resized(torch, x, "bilinear", scale_factor=0.5, antialias=True)


def with_harmless_guards(torch, x):
    y = torch.nn.functional.conv2d(x.permute(2, 1, 0, 3), torch.ones(1, 4, 1, 1))
    return torch.isin(x.round(), x[0, 0, :, 0].round()) * y.median(0).values.sum()


# A function, the heights that it must get right, and those that it must refuse.
DECOMPOSED = {
    "a branch": (antialiased, (6, 20), (7, 13)),
    "a fixed window": (lambda torch, x: torch.nn.AdaptiveMaxPool2d(2)(x), (12,), (8, 13)),
    "strides": (lambda torch, x: x.as_strided((2,), (400,)), (9, 20), (8,)),
    "a squeeze": (lambda torch, x: x.squeeze().softmax(2), (2, 13), (1,)),
    "aligned lines": (lambda torch, x: aligned(torch, x[..., 0], "linear"), (2, 13), (1,)),
    "aligned cubics": (lambda torch, x: aligned(torch, x, "bicubic"), (2, 13), (1,)),
    "harmless guards": (with_harmless_guards, (1, 2, 16, 60), ()),
}


@pytest.mark.parametrize(
    ("case", "route"),
    [*((case, "") for case in DECOMPOSED), *(("a branch", x) for x in ("saved", "late", "again"))],
)
def test_what_a_decomposition_assumes_is_tested(torch, case, route, tmp_path):
    function, right, refused = DECOMPOSED[case]
    program = torch.export.export(
        module_of(torch, function),
        (torch.ones(2, 4, 12, 6),),
        dynamic_shapes=[{2: torch.export.Dim.DYNAMIC}],
        prefer_deferred_runtime_asserts_over_guards=route == "late",
    )
    if route == "saved":
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    if route == "again":
        sources.read(program)
    imported = sources.read(program)
    for x in (torch.randn(2, 4, height, 6) for height in right):
        got = dp.evaluate(imported, {"x": x})["output_0"]
        np.testing.assert_allclose(got, function(torch, x).double(), 1e-5, 1e-5, strict=True)
    for height in refused:
        with pytest.raises(dp.Error, match=r"only for sizes with .*x\.shape\[2\]"):
            dp.evaluate(imported, {"x": torch.ones(2, 4, height, 6)})


CONDITIONS = {
    "even": lambda n: n % 2 == 0,
    "not 7": lambda n: n != 7,
    "square": lambda n: n**2 > 40,
    "ratio": lambda n: n / 3 > 2.2,
}


@pytest.mark.parametrize(
    ("case", "route"), [*((case, "") for case in CONDITIONS), ("even", "saved"), ("even", "late")]
)
def test_a_size_for_which_the_other_branch_holds_is_refused(torch, case, route, tmp_path):
    holds = CONDITIONS[case]
    program = torch.export.export(
        module_of(torch, lambda torch, x: x["a"] + 1 if holds(x["a"].shape[0]) else x["a"] - 1),
        ({"a": torch.ones(8)},),
        dynamic_shapes=[{"a": {0: torch.export.Dim.AUTO}}],
        prefer_deferred_runtime_asserts_over_guards=route == "late",
    )
    if route == "saved":
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    model = dp.compile(program)
    for n in range(2, 11):
        if holds(n):
            assert model.run({"x_a": np.zeros(n)})["output_0"].tolist() == [1] * n
        else:
            with pytest.raises(dp.Error, match="exported"):
                model.run({"x_a": np.zeros(n)})


def test_sizes_that_must_be_equal_get_one_name(torch):
    network = module_of(torch, lambda torch, x: torch.cat(x[:2]) @ torch.cat(x[::2]))
    sizes = [[{0: torch.export.Dim.DYNAMIC}] * 3]
    example = [torch.ones(n) for n in (5, 3, 3)]
    model = dp.compile(torch.export.export(network, (example,), dynamic_shapes=sizes))
    _, second, third = tvm_ir.read(model.module, with_sizes=True).main.inputs
    assert second.shape == third.shape
    feeds = {"x_0": np.ones(2), "x_1": np.ones(4), "x_2": np.full(4, 3.0)}
    assert model.run(feeds)["output_0"] == 14
    with pytest.raises(dp.Error, match="takes the shape"):
        model.run(feeds | {"x_2": np.ones(5)})


def test_a_derived_size_is_tested(torch):
    network = module_of(torch, lambda torch, x: x + x.shape[0] % 2)
    sizes = [{0: 2 * torch.export.Dim("pairs")}]
    model = dp.compile(torch.export.export(network, (torch.ones(8),), dynamic_shapes=sizes))
    assert model.run({"x": np.zeros(4)})["output_0"].tolist() == [0] * 4
    with pytest.raises(dp.Error, match=r"only for sizes with x.shape\[0\] == 2\*"):
        model.run({"x": np.zeros(5)})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", ["linear", "conv", "attention"])
def test_under_autocast(torch, case, dtype):
    network = torch.nn.Sequential(*NETWORKS[case](torch.nn)).eval()
    network.forward = torch.autocast("cpu", getattr(torch, dtype))(network.forward)
    x = torch.randn(2, 4, 8, 8)
    program = torch.export.export(network, (x,))
    model, feeds = dp.compile(program), {program.graph_signature.user_inputs[0]: x}
    want = network(x).detach().float()
    np.testing.assert_allclose(model.run(feeds)["output_0"], want, atol=0.02 * want.abs().max())
    check = model.check(feeds)
    assert check.ok and "against NumPy and PyTorch" in str(check)


def test_shapes_takes_the_name_of_a_dim(torch):
    network = module_of(torch, lambda torch, x: x.sum(1))
    batch = torch.export.Dim("batch")
    sizes = [{0: batch, 1: 2 * batch}]
    program = torch.export.export(network, (torch.ones(3, 6),), dynamic_shapes=sizes)
    for shapes in None, {"batch": 4}:
        model = dp.compile(program, shapes=shapes)
        np.testing.assert_array_equal(model.run({"x": np.ones((4, 8))})["output_0"], [8] * 4)
    with pytest.raises(dp.Error, match=r"takes the shape \(4, 8\)"):
        model.run({"x": np.ones((3, 6))})


def test_a_refusal_lists_every_unsupported_op(torch):
    network = module_of(torch, lambda _, x: x.relu().cummax(0)[0].erfc().double().kthvalue(2)[0])
    with pytest.raises(dp.Error, match="unsupported ops are") as caught:
        dp.from_exported_program(torch.export.export(network, (torch.ones(3),)))
    listed = str(caught.value).partition("unsupported ops are")[2]
    assert re.findall(r"aten\.(\w+)", listed) == ["cummax", "erfc", "kthvalue"]


def test_a_missing_onnxscript_is_named(torch, monkeypatch):
    program = torch.export.export(torch.nn.Tanh(), (torch.ones(3),))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(dp.Error, match="pip install onnxscript"):
        dp.compile(program)


REFUSED = {
    "is complex": lambda torch, x: torch.fft.fft(x).abs(),
    "is random": lambda torch, x: x + torch.rand_like(x),
    "logcumsumexp.* wrong": lambda torch, x: x.logcumsumexp(0),
    "antialias": lambda torch, x: resized(torch, x, "bilinear", scale_factor=0.6, antialias=True),
    "as_strided": lambda torch, x: x[..., ::2].as_strided((2, 2), (1, 2)),
    "through unfold": lambda torch, x: changed(x, lambda y: y.unfold(2, 2, 2).mul_(2)),
    "3, which is no tensor": lambda torch, x: (x, 3),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_wrong_is_refused(torch, message):
    program = torch.export.export(module_of(torch, REFUSED[message]), (torch.tensor(IMAGE),))
    with pytest.raises(dp.Error, match=message):
        dp.from_exported_program(program)


def test_keeps_dtypes_names_and_narrow_weights(torch):
    network = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh()).bfloat16()
    program = torch.export.export(network, (torch.ones(2, 8).bfloat16(),))
    (product,) = nodes_in(dp.from_exported_program(program), "matmul")
    assert [value.dtype for value in product.inputs] == ["bfloat16", "bfloat16"]
    report = dp.explain(program, input_ranges={"input": (-1, 1)})
    assert {("0.weight", "constant"), ("tanh", "tanh")} <= {(t.name, t.op) for t in report.tensors}


def test_weights_need_not_be_aligned(torch):
    network, x = torch.nn.Linear(8, 4, bias=False), torch.ones(2, 8).bfloat16()
    network.weight.data = torch.randn(33).bfloat16()[1:].view(4, 8)  # as in a mapped file
    model = dp.compile(torch.export.export(network, (x,)), input_ranges={"input": (-1, 1)})
    want = network.float()(x.float()).detach()
    np.testing.assert_allclose(model.run({"input": x})["output_0"], want, atol=5e-3)


def test_dynamic_sizes_stay_symbolic(torch):
    network = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Softmax(1)).bfloat16()
    sizes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}]
    program = torch.export.export(network, (torch.ones(2, 3, 8).bfloat16(),), dynamic_shapes=sizes)
    model = dp.compile(program, input_ranges={"input": (-9, 9)})
    for shape in (1, 5, 8), (3, 2, 8):
        x = torch.randn(shape).bfloat16()
        want = network.float()(x.float()).detach()
        np.testing.assert_allclose(model.run({"input": x})["output_0"], want, atol=2e-3)


def test_a_table_of_positions_is_cut_to_a_symbolic_length(torch):
    table = torch.randn(1, 16, 8).bfloat16()
    network = module_of(torch, lambda torch, x: x + table[:, : x.shape[1]])
    sizes = [{1: torch.export.Dim("length", max=16)}]
    program = torch.export.export(network, (torch.ones(2, 3, 8).bfloat16(),), dynamic_shapes=sizes)
    model = dp.compile(program, input_ranges={"x": (-9, 9)}, outputs=torch.float32)
    x = torch.randn(3, 5, 8).bfloat16()[1:]  # a view, which is not aligned
    np.testing.assert_allclose(model.run({"x": x})["output_0"], network(x.float()), atol=5e-3)
    with pytest.raises(dp.Error, match="17 where it was exported for 0 to 16"):
        model.run({"x": torch.ones(2, 17, 8)})


def test_a_token_past_the_table_is_an_error(torch):
    program = torch.export.export(torch.nn.Embedding(10, 4).bfloat16(), (torch.tensor([[1, 2]]),))
    with pytest.raises(dp.Error, match="the index 12 lies outside a size of 10"):
        dp.compile(program).run({"input": [[1, 12]]})


def test_a_network_that_is_not_ready_is_refused(torch):
    with pytest.raises(dp.Error, match=r"not Dropout; pass what torch\.export\.export"):
        dp.compile(torch.nn.Dropout())
    with pytest.raises(dp.Error, match=r"random.*eval"):
        dp.compile(torch.export.export(torch.nn.Dropout(), (torch.ones(3),)))


def test_the_manuals_pytorch_code_runs(torch, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    network, x = module_of(torch, lambda torch, x: x.tanh()), torch.ones(2, 3).bfloat16()
    namespace = {"torch": torch, "dp": dp, "network": network, "x": x}
    for block in re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(block, namespace)
    assert namespace["model"].check({"x": x})
    assert dp.compile("model.onnx", samples=[{"x": x}]).check({"x": x})


def test_a_model_with_state_is_refused(torch):
    program = torch.export.export(torch.nn.BatchNorm1d(4).train(), (torch.randn(3, 4),))
    with pytest.raises(dp.Error, match=r"running_mean.*eval"):
        dp.from_exported_program(program)


def test_a_resize_that_pytorchs_own_kernels_disagree_on_is_refused(torch):
    program = torch.export.export(torch.nn.Upsample(scale_factor=1.1), (torch.zeros(1, 1, 5, 5),))
    with pytest.raises(dp.Error, match="ambiguous"):
        dp.from_exported_program(program)


def test_an_unknown_op_is_named(torch):
    network = module_of(torch, lambda torch, x: torch.special.bessel_j0(x))
    with pytest.raises(dp.Error, match="bessel_j0"):
        dp.from_exported_program(torch.export.export(network, (torch.ones(3),)))


def test_a_dict_of_outputs_keeps_its_names(torch):
    def function(torch, x):
        return x + 1, {"none": None, "twice": x * 2, "parts": [x - 1, {"x": x}]}

    program = torch.export.export(module_of(torch, function), (torch.ones(1),))
    got = {name: x.item() for name, x in dp.evaluate(program, {"x": [3]}).items()}
    assert got == {"output_0": 4, "twice": 6, "parts_0": 2, "parts_1_x": 3}


def test_a_change_of_state_is_refused_with_its_true_cause(torch):
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(2, 2))

        def forward(self, x):
            return self.cache.add_(x) * 2

    for network, cause in (Cached().eval(), "as an input"), (torch.nn.BatchNorm1d(2), "eval"):
        with pytest.raises(dp.Error, match=f"changes its state .*{cause}"):
            dp.explain(torch.export.export(network, (torch.ones(2, 2),)))
