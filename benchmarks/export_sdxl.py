"""Exports the decoder of Stable Diffusion XL's autoencoder, for images of 128 x 128.

python benchmarks/export_sdxl.py FOLDER
"""

import sys
from pathlib import Path

import diffusers
import numpy as np
import torch

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
parts = diffusers.AutoencoderKL.from_pretrained("stabilityai/sdxl-vae")
decoder = torch.nn.Sequential(parts.post_quant_conv, parts.decoder).requires_grad_(False).eval()
latent = np.random.default_rng(0).standard_normal((1, 4, 16, 16), "float32")
np.savez(folder / "test_0.npz", latent=latent)
exported = torch.onnx.export(
    decoder, (torch.from_numpy(latent),), dynamo=True, verbose=False, input_names=["latent"]
)
exported.save(folder / "fp32.onnx")
