"""Measures precision="float16" on text that is unlike its three short English samples.

python benchmarks/unusual_text.py FOLDER [NAME ...]
"""

import inspect
import json
import sys
import textwrap
from pathlib import Path

import numpy as np
from export import LONGEST, tokenizer_of
from figures import error_of, feeds_in, in_onnx_runtime, print_header, print_row

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.magnitudes import measure
from tvm_dtype_passes.formats import FLOAT16
from tvm_dtype_passes.graph.program import reachable
from tvm_dtype_passes.reference.interpreter import Interpreter
from tvm_dtype_passes.tvm_ir import read

TEXTS = {
    "German": "Über Nacht fiel so viel Schnee, dass die Straßenbahn nicht mehr fahren konnte.",
    "Russian": "Вчера вечером мы долго гуляли вдоль реки и говорили про книги.",
    "Chinese": "今天早上下了很大的雨。我们只好留在家里喝茶、看书。",
    "Python": inspect.getsource(textwrap.dedent),
    "Digits": " ".join(str(3**power) for power in range(20)),
    "One word, repeated": "the " * 100,
    "Long prose and code": inspect.getsource(json),
}


def run_with_headroom(program, unproved, feeds):
    """Gives the output with each tensor rounded, and how many times the fullest could grow."""
    # A mask is near float16's limit by design, so on the way to a softmax only the top counts.
    scores = (node.inputs[0] for node in program.walk() if node.op == "softmax")
    nodes = (node for node in program.walk() if node.kind != "product" and node.outputs)
    masked = reachable(scores, ((node.output, x) for node in nodes for x in node.inputs))
    peaks = []

    def note(value, array):
        if value.dtype == "float16" and value.name in unproved:
            extent = measure(array).finite
            peaks.append(extent.high if value in masked else extent.peak)

    inputs = [feeds[value.name] for value in program.main.inputs]
    output = Interpreter(program, observe=note, rounded=True).run(inputs)[0]
    return output, FLOAT16.largest / max(peaks)


def main(root, *names):
    print_header("Model", "Text", "Tokens", "Error", "Headroom")
    for name in names or ("t5-any-length", "smollm2-any-length"):
        path, tokenizer = Path(root, name, "fp32.onnx"), tokenizer_of(name)
        options = {"truncation": True, "max_length": LONGEST, "return_token_type_ids": False}
        texts = [dict(tokenizer([text], return_tensors="np", **options)) for text in TEXTS.values()]
        wanted = in_onnx_runtime(path, texts)
        model = dp.compile(path, precision="float16", samples=feeds_in(path.parent, "sample"))
        unproved = {tensor.name for tensor in model.report.tensors if tensor.verdict != "proved"}
        program = read(model.module)
        for label, feeds, want in zip(TEXTS, texts, wanted):
            got, headroom = run_with_headroom(program, unproved, feeds)
            compiled = model.run(feeds)["output"]  # which raises if a tensor overflows
            error = max(error_of([output], [want]) for output in (got, compiled))
            print_row(name, label, np.size(feeds["input_ids"]), error, f"{headroom:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
