"""The Python blocks of the README and the docs run, and their links lead somewhere."""

import re
from pathlib import Path

import onnx
import pytest
from modules import IR
from onnx_models import noise, parse

import tvm_dtype_passes as dp

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text("utf-8") for name, path in PAGES.items()}
OTHER_IR = "# Relay" if IR == "relax" else "# Relax"


@pytest.mark.parametrize("page", [name for name, text in TEXTS.items() if "```python" in text])
def test_code_runs(page, tmp_path, monkeypatch):
    text = "(bfloat16[4,64] x) => (y) { h = MatMul(x, w)  y = Softmax(h) }"
    onnx.save(parse(text, w=(noise(64, 32) / 8).astype("bfloat16")), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", TEXTS[page], re.DOTALL | re.MULTILINE)
    assert blocks
    namespace = {}
    for block in blocks:
        if not block.startswith(OTHER_IR):
            exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", TEXTS[page], flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_api_page_has_every_public_name():
    assert [name for name in dp.__all__ if f"`{name}" not in TEXTS["api.md"]] == []
    assert all(getattr(dp, name) for name in dp.__all__)


@pytest.mark.parametrize("page", PAGES)
def test_links_name_headings_that_exist(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)", TEXTS[page]):
        headings = re.findall(r"^#+ (.*)", TEXTS[Path(file or page).name], re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def table_rows(page):
    lines = re.findall(r"^\| (.*) \|$", TEXTS[page], re.MULTILINE)
    return [line.split(" | ") for line in lines]


def test_the_headline_figures_are_those_of_the_accuracy_page():
    rows = list(table_rows("accuracy.md"))
    errors = {(model, converter): error for model, converter, error, *_ in rows}  # of the files
    errors |= {(row[0], "TVM's"): row[2] for row in rows if len(row) == 5}  # of the modules
    headline = {model: cells for model, *cells in table_rows("README.md")}
    for model in "MiniLM", "flan-t5-small", "ResNet-50":
        converters = '`"mixed"`', "TVM's", "ONNX Runtime"
        assert headline[model] == [errors[model, converter] for converter in converters]
