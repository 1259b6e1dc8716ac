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
    assert "it fits" not in str(report)
    assert "2 narrow tensors have no proof" in str(report)


def reports(source, **options):
    return dp.explain(source, **options), dp.to_onnx(source, return_report=True, **options)[1]


def test_leads_with_the_sizes_the_shares_and_the_scales():
    source = parse("(float[4,64] x) => (y) { y = MatMul(x, w) }", w=noise(64, 500))
    for report in reports(source, precision="mixed"):
        before, after, share = report.weights
        assert (before, report.runtime_scales) == (128_000, ("x",))
        assert 64_000 <= after < 67_000
        assert share > 0.98
        assert report.activations.total == 2
        assert str(report).startswith("The weights go from 128.0 kB to 6")
        assert "Scales found at run time: 1." in str(report)
    for report in reports(source, precision="mixed", keep_float32="*"):
        assert (report.weights, report.activations) == ((128_000, 128_000, 0), (2, 0))
        assert report.runtime_scales == ()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"precision": "mixed", "samples": [{"x": noise(8)}]}, "measured on the samples"),
        ({"precision": "mixed"}, "on one seeded random feed"),
        ({"precision": "bfloat16"}, "The error was not measured"),
    ],
)
def test_says_on_what_the_error_was_measured(options, said):
    for report in reports(parse("(float[8] x) => (y) { y = Tanh(x) }"), **options):
        assert said in str(report)


def test_many_names_make_a_short_report():
    inputs = ", ".join(f"float[2] past{i}" for i in range(60))
    nodes = " ".join(f"present{i} = Exp(past{i})" for i in range(60))
    outputs = ", ".join(f"present{i}" for i in range(60))
    text = str(dp.explain(parse(f"({inputs}) => ({outputs}) {{ {nodes} }}"), precision="mixed"))
    assert "'past2' and 57 more as float32" in text
    assert len(text) < 1200


def test_json_is_strict():
    report = dp.explain(parse("(bfloat16[8] x) => (y) { y = Exp(x) }"))
    last = json.loads(report.to_json(), parse_constant=pytest.fail)["tensors"][-1]
    assert (last["name"], last["range"]["high"]) == ("y", None)


def test_a_name_stays_text():
    source = parse("(bfloat16[8] x) => (y) { big = Exp(x)  y = Tanh(big) }")
    source.graph.node[0].output[0] = source.graph.node[1].input[0] = NAME
    report = dp.explain(source)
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
