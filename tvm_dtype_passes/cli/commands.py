"""What each command does. Each returns the exit status."""

import contextlib
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import compiler
from ..analysis.seeded_feeds import seeded_feeds
from ..backends import cpu
from ..converting.convert import to_onnx
from ..errors import Error
from ..feeds import arrange
from ..files import replacing, require_folder, require_unread
from ..frontends import sources
from ..frontends.onnx.files import external_files, fed_names
from ..graph.program import Program
from ..model import Model
from ..passes.options import Options
from ..passes.pipeline import prepare
from ..reporting.display import Displayed
from ..reporting.page import page
from . import feed_files
from .demo import show_demo
from .messages import announced, say

_PLAIN_OPTIONS = ("precision", "max_error", "bf16", "unproven", "keep_io", "target", "opset")
_WHERE_IT_RUNS = {
    "mixed": "It is for runtimes that have both float16 and float32, as ONNX Runtime's CPU and GPU "
    "providers do; an NPU that computes float32 as float16 needs --precision float16.",
    "bfloat16": "bfloat16 needs a runtime with kernels for it, and does not load in ONNX Runtime's "
    "CPU, WebGPU or QNN providers; for those use --precision mixed or float16.",
    "float16": "It is for any runtime that has float16, and is the precision for an NPU that "
    "computes float32 as float16.",
}


def demo(_: Namespace) -> int:
    return 0 if show_demo() else 1


def compile(arguments: Namespace) -> int:
    _require_destination(arguments.output, arguments)
    cpu.require_exportable(arguments.output, cpu.parse_target(arguments.target))
    model = _compile(*_read(arguments))
    with announced(f"Writing {arguments.output}"):
        model.export(arguments.output)
    if not arguments.target:
        say(
            f"{arguments.output} is for this CPU, and may crash on another. "
            "`--target llvm` gives a slower one for any CPU of this architecture."
        )
    _show(model.report, arguments)
    return 0


def convert(arguments: Namespace) -> int:
    _require_destination(arguments.output, arguments)
    options = _options(arguments)
    options["shapes"] = arguments.shapes and dict(arguments.shapes)
    if arguments.samples:
        names = _unbound(fed_names(arguments.model), options)
        options["samples"] = feed_files.read(arguments.samples, names)
    with announced(f"Converting {arguments.model}"):
        _, report = to_onnx(arguments.model, arguments.output, return_report=True, **options)
    _show(report, arguments)
    precision = arguments.precision or ("bfloat16" if arguments.bf16 == "keep" else "mixed")
    say(f"Wrote {arguments.output}. {_WHERE_IT_RUNS[precision]}")
    return 0


def check(arguments: Namespace) -> int:
    program, options = _read(arguments)
    prepared = prepare(program, Options(**options))
    if arguments.feeds:
        all_feeds = list(feed_files.read(arguments.feeds, [v.name for v in prepared.main.inputs]))
        for number, feeds in enumerate(all_feeds, 1):  # before the long work
            try:
                arrange(prepared.main.inputs, feeds, rounded=False)
            except Error as error:
                raise Error(f"--feeds, set {number}: {error}") from error
    else:
        all_feeds = [seeded_feeds(prepared, options["input_ranges"] or {})]
        shapes = ", ".join(f"{name!r} {array.shape}" for name, array in all_feeds[0].items())
        say(f"No --feeds were given, so these are seeded random ones: {shapes}.")
    model = _compile(program, options)
    with announced("Checking against NumPy"):
        checks = [model.check(x, rtol=arguments.rtol, atol=arguments.atol) for x in all_feeds]
    worst = max(checks, key=lambda c: (not c.ok, max(x.error for x in c.outputs.values())))
    if len(checks) > 1:
        number = next(number for number, c in enumerate(checks, 1) if c is worst)
        say(f"Of {len(checks)} sets of feeds, number {number} has the largest error.")
    _show(worst, arguments)
    return 0 if worst.ok else 1


def explain(arguments: Namespace) -> int:
    if arguments.html:
        _require_destination(arguments.html, arguments)
    program, options = _read(arguments)
    with announced("Finding the ranges"):
        report = compiler.explain(program, **options)
    if arguments.html:
        with replacing(arguments.html) as draft:
            draft.write_text(page(arguments.model.name, report), "utf-8")
    _show(report, arguments)
    return 0


def _options(arguments: Namespace) -> dict[str, Any]:
    """Collect the options of `compile` that do not depend on the model."""
    options = {
        **{key: value for key, value in vars(arguments).items() if key in _PLAIN_OPTIONS},
        "keep_float32": arguments.keep_float32 or (),
        "input_ranges": arguments.input_ranges and dict(arguments.input_ranges),
        "params": arguments.params and feed_files.read_npz(arguments.params),
        "inputs": _spec(arguments.inputs),
        "outputs": _spec(arguments.outputs),
    }
    Options(**options, samples=arguments.samples)  # a misspelt dtype need not wait for the model
    feed_files.require_present([*(arguments.samples or ()), *(vars(arguments).get("feeds") or ())])
    return options


def _read(arguments: Namespace) -> tuple[Program, dict[str, Any]]:
    """The model, and the options of `compile`."""
    options = _options(arguments)
    with announced(f"Reading {arguments.model}"):
        program = sources.read(arguments.model, arguments.shapes and dict(arguments.shapes))
    if arguments.samples:
        names = _unbound((value.name for value in program.main.inputs), options)
        options["samples"] = feed_files.read(arguments.samples, names)
    return program, options


def _compile(program: Program, options: dict[str, Any]) -> Model:
    with announced("Compiling"):
        return compiler.compile(program, **options)


def _unbound(inputs: Iterable[str], options: dict[str, Any]) -> list[str]:
    return [name for name in inputs if name not in (options["params"] or {})]


def _spec(words: list[str] | None) -> Any:
    if not words:
        return None
    pairs = [word.rpartition("=")[::2] for word in words]
    named = [name.lower() not in ("", "inputtype", "outputtype") for name, _ in pairs]
    if all(named):
        return dict(pairs)
    if any(named):
        raise Error(f"give every dtype a name, or none, not {' '.join(words)}")
    return words[0] if len(words) == 1 else [None if word == "-" else word for word in words]


def _require_destination(path: Path, arguments: Namespace) -> None:
    """Refuse a file that cannot or must not be written, before the long work."""
    require_folder(path)
    require_unread(path, _read_by(arguments), "the command reads that file")


def _read_by(arguments: Namespace) -> Iterator[Path]:
    yield from filter(None, [arguments.model, arguments.params])
    yield from feed_files.files_in(arguments.samples or ())
    with contextlib.suppress(Error):  # reading the model says what is wrong with it
        yield from external_files(arguments.model)


def _show(result: Displayed, arguments: Namespace) -> None:
    print(result.to_json() if arguments.json else result, flush=True)
