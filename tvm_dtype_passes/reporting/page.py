"""A report as one web page, which loads nothing and runs no script."""

import base64
import html
import importlib.util
import io

from ..errors import printable
from .display import as_html
from .report import Report, table

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Dtypes of {title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 1rem }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
th, td {{ padding: .2rem .6rem; border-bottom: 1px solid #ddd }}
td:first-child, td:last-child {{ overflow-wrap: anywhere }}
img {{ width: 100% }}
</style>
<h1>Dtypes of {title}</h1>
{body}
</html>
"""


def page(title: str, report: Report) -> str:
    """The summary, the plot if its extra is installed, and every tensor."""
    parts = [report._repr_html_()]
    if report.tensors and importlib.util.find_spec("matplotlib"):
        image = io.BytesIO()
        report.plot().savefig(image, format="png", dpi=150)
        encoded = base64.b64encode(image.getvalue()).decode()
        parts.append(f'<img alt="The range of each tensor" src="data:image/png;base64,{encoded}">')
    if report.tensors:
        parts += ["<h2>Every tensor</h2>", as_html(table(report.tensors))]
    return _PAGE.format(title=html.escape(printable(title)), body="\n".join(parts))
