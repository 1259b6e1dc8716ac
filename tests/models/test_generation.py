"""The docs' recipe for generating with a Hugging Face decoder and its cache."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "generating.md"


@pytest.mark.slow
def test_a_compiled_decoder_generates_what_transformers_does():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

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

    namespace = {"network": network, "prompt": prompt}
    exec(re.search(r"^```py\n(.*?)^```", PAGE.read_text("utf-8"), re.S | re.M)[1], namespace)
    report = namespace["model"].report
    assert report.inputs["past_0"] == report.outputs["present_0"] == "float16"

    want = network.generate(
        torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=None
    )
    assert namespace["tokens"] == want[0].tolist()
