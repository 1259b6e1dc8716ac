"""Generating with a Hugging Face decoder and its cache, through `torch.export`."""

import pytest

import tvm_dtype_passes as dp


@pytest.mark.slow
def test_a_compiled_decoder_generates_what_transformers_does():
    import torch
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    class Step(torch.nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, ids, past):
            cache = DynamicCache(zip(past[::2], past[1::2]))
            logits = self.network(ids, past_key_values=cache).logits
            present = [x for layer in cache.layers for x in (layer.keys, layer.values)]
            return {"logits": logits[:, -1], "present": present}

    def cache_of(length):
        shape = 1, config.num_key_value_heads, length, config.head_dim
        return [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
    )
    network, prompt = LlamaForCausalLM(config).eval(), [1, 5, 9]

    free, example = torch.export.Dim.DYNAMIC, (torch.tensor([prompt]), cache_of(5))
    shapes = {1: free}, [{2: free}] * len(example[1])
    program = torch.export.export(Step(network), example, dynamic_shapes=shapes)
    model = dp.compile(program, precision="mixed")
    assert model.report.inputs["past_0"] == model.report.outputs["present_0"] == "float16"

    tokens, new, past = list(prompt), prompt, cache_of(0)
    for _ in range(8):
        feeds = {f"past_{i}": x for i, x in enumerate(past)}
        logits, *past = model.run({"ids": [new], **feeds}).values()
        new = [int(logits.argmax())]
        tokens += new
    want = network.generate(example[0], max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert tokens == want[0].tolist()
