"""The pieces of work that the engines are timed on."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from generated import Writer

Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]


class Workload(NamedTuple):
    """error: how far our result may be from the peer's, as a share of its norm."""

    ours: Path
    theirs: Path
    work: Callable[[Run], np.ndarray]
    error: float = 0.02
    precision: str | None = None


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def one_call(ours: Path, theirs: Path, feeds: Any, error: float = 0.02) -> Workload:
    return Workload(ours, theirs, lambda run: run(feeds)[0], error)


def exported(folder: Path) -> Workload:
    """We get the bfloat16 export if there is one, or else narrow the peers' float32 one."""
    narrow, wide = folder / "bf16.onnx", folder / "fp32.onnx"
    feeds = dict(np.load(folder / "test_0.npz"))
    if narrow.exists():
        return one_call(narrow, wide, feeds, error=0.05)
    return _mixed(one_call(wide, wide, feeds))


def _mixed(workload: Workload) -> Workload:
    return workload._replace(precision="mixed")


def generation(models: Path, scratch: Path, as_exported: bool = False) -> Workload:
    """16 tokens from a cache of 1,024, in 12 layers of SmolLM2's sizes.

    as_exported: it takes any number of tokens, and repeats the cache for each of its nine heads.
    """
    caches = {f"{kind}{layer}": (1, 3, "past", 64) for layer in range(12) for kind in "kv"}

    def write(dtype: str) -> Path:
        writer, x, grown = Writer(scratch / f"{dtype}.onnx", dtype), "x", []
        op, ones = writer.op, writer.constant(np.ones(576, writer.dtype))

        def sizes(*numbers: int) -> str:
            return writer.constant(np.array(numbers))

        def dense(x: str, rows: int, columns: int) -> str:
            depth = rows * (64 if columns == 192 else 1)
            return op("MatMul", x, writer.weight(rows, columns, depth=depth))

        def in_heads(x: str, heads: int) -> str:
            if not as_exported:
                return op("Reshape", x, sizes(1, 3, heads // 3, 64))
            return op("Transpose", op("Reshape", x, sizes(1, -1, heads, 64)), perm=[0, 2, 1, 3])

        def repeated(x: str) -> str:
            copies = op("Expand", op("Unsqueeze", x, sizes(2)), sizes(1, 1, 3, 1, 1))
            return op("Reshape", copies, sizes(1, 9, -1, 64))

        for layer in range(12):
            h = op("LayerNormalization", x, ones)
            for kind in "kv":
                grown.append(
                    op("Concat", f"{kind}{layer}", in_heads(dense(h, 576, 192), 3), axis=2)
                )
            k, v = map(repeated, grown[-2:]) if as_exported else grown[-2:]
            query = op("Div", in_heads(dense(h, 576, 576), 9), writer.constant(np.array(8, dtype)))
            weights = op("Softmax", op("MatMul", query, op("Transpose", k, perm=[0, 1, 3, 2])))
            mixed = op("MatMul", weights, v)
            mixed = op("Transpose", mixed, perm=[0, 2, 1, 3]) if as_exported else mixed
            x = op("Add", x, dense(op("Reshape", mixed, sizes(1, -1, 576)), 576, 576))
            h = op("LayerNormalization", x, ones)
            gate = op("Mul", op("Sigmoid", dense(h, 576, 1536)), dense(h, 576, 1536))
            x = op("Add", x, dense(gate, 1536, 576))
        inputs = {"x": (1, "tokens" if as_exported else 1, 576), **caches}
        return writer.save(inputs, {x: 3, **dict.fromkeys(grown, 4)})

    token, past = noise(1, 1, 576), noise(1, 3, 1024, 64)

    def work(run: Run) -> np.ndarray:
        results = [token, *[past] * len(caches)]
        for _ in range(16):
            results = run({"x": token, **dict(zip(caches, results[1:]))})
        return results[0]

    return Workload(write("bfloat16"), write("float32"), work)


def _minilm(file: str, tokens: int, error: float, batch: int = 1) -> Workload:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
    words = np.random.default_rng(0).integers(2000, 9000, (batch, tokens))
    feeds = {"input_ids": words, "attention_mask": words * 0 + 1, "token_type_ids": words * 0}
    return one_call(path, path, feeds, error)


def four_bits(models: Path, scratch: Path) -> Workload:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    folder, path = models / "smollm2-token", scratch / "four_bits.onnx"
    quantizer = MatMulNBitsQuantizer(
        onnx.load(folder / "fp32.onnx"), block_size=32, is_symmetric=True
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return one_call(path, path, dict(np.load(folder / "test_0.npz")))


def u_net(models: Path, scratch: Path) -> Workload:
    writer = Writer(scratch / "u_net.onnx", "float32")
    op, skipped = writer.op, []

    def conv(x: str, inputs: int, outputs: int, stride: int = 1) -> str:
        weight = writer.weight(outputs, inputs, 3, 3, depth=9 * inputs)
        return op("Conv", x, weight, pads=[1] * 4, strides=[stride] * 2)

    x = conv("x", 3, 16)
    for channels in 16, 32, 64:
        skipped.append(op("Relu", conv(x, channels, channels)))
        x = op("Relu", conv(skipped[-1], channels, 2 * channels, stride=2))
    for channels in 64, 32, 16:
        weight = writer.weight(2 * channels, channels, 4, 4, depth=8 * channels)
        larger = op("ConvTranspose", x, weight, pads=[1] * 4, strides=[2, 2])
        x = conv(op("Concat", larger, skipped.pop(), axis=1), 2 * channels, channels)
        x = op(
            "Relu", op("InstanceNormalization", x, writer.weight(channels), writer.weight(channels))
        )
    return _mixed(_float32(writer, x, (1, 3, 128, 128), (1, 3, 128, 128), rank=4))


def lstm(models: Path, scratch: Path) -> Workload:
    writer = Writer(scratch / "lstm.onnx", "float32")
    w, r = (writer.weight(2, 1024, 256, depth=256) for _ in range(2))
    y = writer.op("LSTM", "x", w, r, hidden_size=256, direction="bidirectional")
    return _float32(writer, y, ("steps", 1, 256), (100, 1, 256), rank=4)


def gru(models: Path, scratch: Path) -> Workload:
    writer = Writer(scratch / "gru.onnx", "float32")
    w, r = (writer.weight(1, 384, 128, depth=128) for _ in range(2))
    y = writer.op("GRU", "x", w, r, hidden_size=128, linear_before_reset=1)
    return _float32(writer, y, ("steps", "batch", 128), (100, 1, 128), rank=4)


def small(models: Path, scratch: Path) -> Workload:
    writer, x = Writer(scratch / "small.onnx", "float32"), "x"
    for _ in range(4):
        x = writer.op("Relu", writer.op("MatMul", x, writer.weight(256, 256, depth=256)))
    return _float32(writer, x, ("rows", 256), (8, 256), rank=2)


def _float32(writer: Writer, result: str, declared: Any, shape: Any, rank: int) -> Workload:
    path = writer.save({"x": declared}, {result: rank})
    return one_call(path, path, {"x": noise(*shape)})


WORKLOADS: dict[str, Callable[[Path, Path], Workload]] = {
    "16 tokens from a cache of 1,024": generation,
    "The same, as PyTorch exports it": functools.partial(generation, as_exported=True),
    "MiniLM on 512 tokens": lambda *_: _mixed(_minilm("model.onnx", 512, 0.01)),
    "MiniLM on 32 texts of 32 tokens": lambda *_: _mixed(_minilm("model.onnx", 32, 0.01, batch=32)),
    "MiniLM in int8, 128 tokens": lambda *_: _minilm("model_quantized.onnx", 128, 0.2),
    "SmolLM2 in 4 bits, one token": four_bits,
    "A U-Net on 128 x 128": u_net,
    "A two-way LSTM, 100 steps": lstm,
    "A small GRU of any batch, 100 steps": gru,
    "Four small layers": small,
}
