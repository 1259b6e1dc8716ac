"""Small PyTorch programs. They are here, and not in the ordinary run, because they need torch."""

import re
from pathlib import Path

import numpy as np
import pytest
from modules import nodes_in

import tvm_dtype_passes as dp

pytestmark = pytest.mark.relax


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
    with pytest.raises(dp.Error, match="failed to run"):
        model.run({"x": torch.ones(2, 17, 8)})


def test_a_token_past_the_table_is_an_error(torch):
    program = torch.export.export(torch.nn.Embedding(10, 4).bfloat16(), (torch.tensor([[1, 2]]),))
    with pytest.raises(dp.Error, match="indexes 10 rows, and holds 12"):
        dp.compile(program).run({"input": [[1, 12]]})


def test_a_network_that_is_not_ready_is_refused(torch):
    with pytest.raises(dp.Error, match=r"not Dropout; pass what torch\.export\.export"):
        dp.compile(torch.nn.Dropout())
    with pytest.raises(dp.Error, match=r"random.*eval"):
        dp.compile(torch.export.export(torch.nn.Dropout(), (torch.ones(3),)))


def test_the_manuals_pytorch_code_runs(torch, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")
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


def test_a_converter_that_passes_over_an_argument_is_caught(torch):
    program = torch.export.export(
        torch.nn.AvgPool2d(2, divisor_override=3), (torch.zeros(1, 1, 4, 4),)
    )
    with pytest.raises(dp.Error, match=r"gets 'avg_pool2d' .* wrong"):
        dp.from_exported_program(program)


def test_a_resize_that_pytorchs_own_kernels_disagree_on_is_refused(torch):
    program = torch.export.export(torch.nn.Upsample(scale_factor=1.1), (torch.zeros(1, 1, 5, 5),))
    with pytest.raises(dp.Error, match="ambiguous"):
        dp.from_exported_program(program)


def test_an_unknown_op_is_named(torch):
    network = module_of(torch, lambda torch, x: torch.special.bessel_j0(x))
    with pytest.raises(dp.Error, match="bessel_j0"):
        dp.from_exported_program(torch.export.export(network, (torch.ones(3),)))
