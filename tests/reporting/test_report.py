import io
import json

import pytest
from onnx_models import bfloat16, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.reporting.page import page

NAME = "<script>$\\frac$[bold]\x1b[2J"


@pytest.fixture(scope="module")
def report():
    source = parse("(bfloat16[8] x) => (y) { big = Mul(x, k)  y = Tanh(big) }", k=bfloat16(6e4))
    source.graph.node[0].output[0] = source.graph.node[1].input[0] = NAME
    return dp.explain(
        source, samples=[{"x": noise(8) * 4}], unproven="float16", keep_float32="tanh"
    )


def test_has_a_row_for_each_tensor(report):
    assert [(t.name, t.op, t.before, t.after, t.verdict) for t in report.tensors] == [
        ("x", "input", "bfloat16", "float16", "observed"),
        ("k", "constant", "bfloat16", "float16", "proved"),
        (NAME, "multiply", "bfloat16", "float16", "observed"),
        ("y", "tanh", "bfloat16", "float32", "kept"),
    ]


def test_prints_only_the_exceptions(report):
    assert "keep_float32 matches it" in str(report)
    assert "observed" not in str(report).partition("reason")[2].partition("multiply")[0]


def test_json_is_strict():
    report = dp.explain(parse("(bfloat16[8] x) => (y) { y = Exp(x) }"))
    last = json.loads(report.to_json(), parse_constant=pytest.fail)["tensors"][-1]
    assert (last["name"], last["range"]["high"]) == ("y", None)


def test_a_name_stays_text(report):
    assert "<script>$\\frac$[bold]\\x1b[2J" in str(report)
    for markup in report._repr_html_(), page(NAME, report):
        assert "&lt;script&gt;" in markup
        assert "<script" not in markup


def test_the_plot_shows_each_verdict_and_the_first_overflow(report):
    figure = report.plot()
    figure.savefig(io.BytesIO())
    labels = {text.get_text() for text in figure.legends[0].get_texts()}
    assert {"float16, proved (1)", "float32, kept (1)"} < labels
    assert figure.axes[0].texts[0].get_text().startswith("<script>")
