"""Searches real models for the inputs that come nearest to the planner's bounds."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from figures import error_of, in_onnx_runtime

from tvm_dtype_passes.analysis.magnitudes import measure
from tvm_dtype_passes.frontends import sources
from tvm_dtype_passes.passes.options import Options
from tvm_dtype_passes.passes.pipeline import run_passes
from tvm_dtype_passes.reference.interpreter import Interpreter

FOLDER = Path(os.environ.get("MODELS", "build/models"))
LENGTH = 32


def extreme_embeddings(model, steps):
    """Finds embeddings by gradient ascent, within the range of the model's own table.

    Each token pushes one layer's output up or down, in the channel that can reach the farthest.
    """
    import torch

    outputs = []
    for layer in model.modules():
        if not (any(layer.children()) or isinstance(layer, torch.nn.Dropout | torch.nn.Embedding)):
            layer.register_forward_hook(lambda layer, inputs, output: outputs.append(output))

    def layers_on(embeddings):
        outputs.clear()
        model(inputs_embeds=embeddings.view(-1, LENGTH, embeddings.shape[-1]))
        return [y.flatten(0, 1) for y in outputs if y.ndim == 3]

    torch.manual_seed(0)
    table = model.get_input_embeddings().weight
    (low, high), width = map(float, table.aminmax()), table.shape[1]
    noise = table.std() * torch.randn_like(table[: 6 * LENGTH])
    # A normalized row can be sqrt(n) times as far along a direction as a random one is.
    reaches = [(y.mean(0).abs() + math.sqrt(width) * y.std(0)).max(0) for y in layers_on(noise)]
    count = LENGTH * math.ceil(2 * len(reaches) / LENGTH)
    found = noise[:count].clamp(low, high).requires_grad_()
    optimizer = torch.optim.Adam([found], (high - low) / 60, betas=(0.5, 0.9), maximize=True)
    for _ in range(steps):
        optimizer.zero_grad()
        rises = (
            (y[2 * at, channel] - y[2 * at + 1, channel]) / reach
            for at, (y, (reach, channel)) in enumerate(zip(layers_on(found), reaches))
        )
        sum(rises).backward()
        optimizer.step()
        found.data.clamp_(low, high)
    return found.detach().numpy()


def with_new_tokens(path, table, embeddings):
    """Loads the model with more rows in its table. They lie in its range, and so move no bound."""
    model = onnx.load(path)
    (tensor,) = (tensor for tensor in model.graph.initializer if tuple(tensor.dims) == table.shape)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.concatenate([table, embeddings]), tensor.name))
    del model.graph.value_info[:]
    return model


def hard_texts(table, embeddings):
    """Feeds of the new tokens, of the real ones that are most like them, and of random ones."""
    rng, lengths = np.random.default_rng(0), np.linalg.norm(table, axis=1)
    new = len(table) + np.arange(len(embeddings))
    alike = (embeddings @ table.T / lengths).argmax(1)
    texts = [*new.reshape(-1, LENGTH), *alike.reshape(-1, LENGTH), np.argsort(lengths)[-LENGTH:]]
    masked = [(ids, np.ones_like(ids)) for ids in texts]
    masked.append((rng.integers(len(table), size=LENGTH), rng.integers(2, size=LENGTH)))
    return [{"input_ids": ids[None], "attention_mask": mask[None]} for ids, mask in masked]


def run_on(program, all_feeds, **options):
    interpreter = Interpreter(program, **options)
    return [interpreter.run([feeds[x.name] for x in program.main.fed])[0] for feeds in all_feeds]


@pytest.mark.parametrize(("name", "steps"), [("minilm", 20), ("t5", 60)])
def test_no_input_passes_a_bound(name, steps):
    import torch
    from export import Network

    network = Network(name, torch.float32).model
    table = network.get_input_embeddings().weight.numpy()
    embeddings = extreme_embeddings(network, steps)
    model = with_new_tokens(FOLDER / name / "fp32.onnx", table, embeddings)
    texts = hard_texts(table, embeddings)
    outcome = run_passes(sources.read(model), Options(precision="mixed"))
    decisions, nearness = outcome.narrowed.decisions, {}

    def compare_with_its_bound(value, array):
        if decision := decisions.get(value):
            seen, bound = measure(array).extent, decision.range
            assert bound.low <= seen.low and seen.high <= bound.high, value.name
            if value.producer.kind == "product":
                nearness[value] = max(seen.peak / bound.peak, nearness.get(value, 0))

    run_on(outcome.prepared, texts, observe=compare_with_its_bound)
    # A search that stayed far from every bound would not notice a wrong one.
    assert max(nearness.values()) > 0.7

    def require_finite(value, array):
        assert value.dtype != "float16" or np.isfinite(array).all(), value.name

    got = run_on(outcome.stated(), texts, observe=require_finite, rounded=True)
    assert error_of(got, in_onnx_runtime(model.SerializeToString(), texts)) < 0.01
