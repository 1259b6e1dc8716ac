"""Downloads public models, and exports them to ONNX in bfloat16 and in float32.

    python benchmarks/export.py FOLDER [NAME ...]

FOLDER/NAME gets bf16.onnx and fp32.onnx; sample_N.npz to calibrate on; test_N.npz to judge on;
want_N.npy, PyTorch's float32 arithmetic on the bfloat16 weights; and torch_N.npy, its bfloat16.
The models of `IN_FLOAT32` get only fp32.onnx and the inputs.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The repository, the class that loads it, and the length of its text.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, 32),
    "t5": ("google/flan-t5-small", transformers.T5EncoderModel, 32),
    "resnet50": ("microsoft/resnet-50", transformers.AutoModelForImageClassification, None),
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, 32),
    "smollm2": (SMOLLM2, transformers.AutoModelForCausalLM, 32),
    "smollm2-token": (SMOLLM2, transformers.AutoModelForCausalLM, 1),
}
# The text models among these take any length up to LONGEST.
IN_FLOAT32 = {
    "vit": ("google/vit-base-patch16-224", transformers.AutoModel, None),
    "t5-any-length": MODELS["t5"],
    "smollm2-any-length": MODELS["smollm2"],
}
LONGEST = 512
SHORTENED = {"vit": {"num_hidden_layers": 3}}  # its other layers have the same ops
SENTENCES = {
    "sample": [
        "A ferry leaves the northern pier every 40 minutes, unless the fog is too thick.",
        "Who moved my keys?",
        "Mix the copper sulfate with warm water (about 60 °C) and wait for crystals to form.",
    ],
    "test": [
        "Nobody expected the goalkeeper to score, least of all the goalkeeper.",
        "Invoices sent after 31 March are paid in the following quarter: see section 7.",
    ],
}


class Network(torch.nn.Module):
    """A model that takes its inputs by position, and returns one tensor."""

    def __init__(self, name, dtype):
        super().__init__()
        repository, loader, length = (MODELS | IN_FLOAT32)[name]
        self.model = loader.from_pretrained(repository, dtype=dtype, **SHORTENED.get(name, {}))
        self.model.config.use_cache = False
        self.inputs = ["input_ids", "attention_mask"] if length else [self.model.main_input_name]
        self.requires_grad_(False).eval()

    def forward(self, *tensors):
        return self.model(**dict(zip(self.inputs, tensors)))[0]

    def arguments(self, feeds):
        tensors = (torch.from_numpy(feeds[name]) for name in self.inputs)
        return tuple(x.to(self.model.dtype) if x.is_floating_point() else x for x in tensors)


def tokenizer_of(name):
    repository = (MODELS | IN_FLOAT32)[name][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def feeds_of(name, purpose):
    if not (length := (MODELS | IN_FLOAT32)[name][2]):
        return [image(seed=len(sentence)) for sentence in SENTENCES[purpose]]
    tokenizer = tokenizer_of(name)
    options = {"padding": "max_length", "truncation": True, "return_token_type_ids": False}
    return [
        dict(tokenizer([sentence], max_length=length, return_tensors="np", **options))
        for sentence in SENTENCES[purpose]
    ]


def image(seed):
    """Waves of colour, in steps that bfloat16 holds."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:224, :224]
    down, across, phase = rng.normal(size=(3, 6, 3, 1, 1))
    waves = np.sin((down * rows + across * columns) / 12 + 3 * phase).sum(axis=0) / 2
    return {"pixel_values": (np.round(waves[None] * 32) / 32).astype("float32")}


def save(network, feeds, path, **options):
    names = {"input_names": network.inputs, "output_names": ["output"]}
    example = network.arguments(feeds)
    torch.onnx.export(network, example, dynamo=True, verbose=False, **names, **options).save(path)


def export(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    feeds = {purpose: feeds_of(name, purpose) for purpose in SENTENCES}
    for purpose, sets in feeds.items():
        for number, arrays in enumerate(sets):
            np.savez(folder / f"{purpose}_{number}.npz", **arrays)
    if name in IN_FLOAT32:
        length = {1: torch.export.Dim("length", max=LONGEST)}
        shapes = ((length, length),) if IN_FLOAT32[name][2] else None
        network = Network(name, torch.float32)
        save(network, feeds["sample"][0], folder / "fp32.onnx", dynamic_shapes=shapes)
        return
    for stem, dtype in ("fp32", torch.float32), ("bf16", torch.bfloat16):
        save(network := Network(name, dtype), feeds["sample"][0], folder / f"{stem}.onnx")
    for stem, dtype in ("torch", torch.bfloat16), ("want", torch.float32):
        network = network.float() if dtype is torch.float32 else network
        for number, arrays in enumerate(feeds["test"]):
            np.save(folder / f"{stem}_{number}.npy", network(*network.arguments(arrays)).float())


if __name__ == "__main__":
    for wanted in sys.argv[2:] or MODELS:
        export(wanted, Path(sys.argv[1], wanted))
