"""Converts an ONNX model to 16 bits, and gives it back as ONNX."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias, Unpack, overload

import onnx
import onnx_ir as ir

from .. import dtypes
from ..analysis.solver.problem import Decision, Mode
from ..errors import Error, bad_option, listing, option_text, warn
from ..feeds import arrange
from ..files import require_folder, require_unread
from ..formats import LEGALIZING
from ..frontends.onnx.files import external_files
from ..graph.program import Program, Value
from ..interrupts import interrupts_kept
from ..passes.narrowing import Narrowed, narrow
from ..passes.options import OnnxOptions, Options, takes_options
from ..reporting.report import Report, report_on
from .boundary import with_boundary
from .document import Document, data_file
from .onnx_subject import FileSubject
from .runtime_support import last_opset
from .writer import OpsetTooLow

File: TypeAlias = str | os.PathLike[str]

_LEAST_OPSET = 8  # in which all ops broadcast
_BFLOAT16_OPSET, _RMS_NORM_OPSET = 13, 23


@overload
def to_onnx(
    source: File | onnx.ModelProto,
    path: File | None = None,
    *,
    return_report: Literal[False] = False,
    **options: Unpack[OnnxOptions],
) -> onnx.ModelProto: ...
@overload
def to_onnx(
    source: File | onnx.ModelProto,
    path: File | None = None,
    *,
    return_report: Literal[True],
    **options: Unpack[OnnxOptions],
) -> tuple[onnx.ModelProto, Report]: ...
@takes_options
def to_onnx(
    source: File | onnx.ModelProto,
    path: File | None = None,
    *,
    return_report: bool = False,
    **options: Unpack[OnnxOptions],
) -> onnx.ModelProto | tuple[onnx.ModelProto, Report]:
    """Apply the dtype passes to an ONNX model. Its nodes keep their ops, names and attributes.

    path: where to save it too. Over 2 GB, its tensors go into a file beside that one.
    return_report: give `(model, report)`.
    """
    model, report = convert(source, path, Options(**options), measures=return_report)
    if report.notes and not return_report:
        warn(" ".join(report.notes), UserWarning)
    return (model, report) if return_report else model


@interrupts_kept()
def convert(
    given: Any, path: Any, options: Options, measures: bool
) -> tuple[onnx.ModelProto, Report]:
    """Convert a file. With `measures` the result is run on the samples, for the report."""
    is_path = isinstance(given, str | os.PathLike)
    if not (is_path or isinstance(given, onnx.ModelProto)):
        raise Error(f"expected an ONNX path or ModelProto, not {type(given).__name__}")
    given, path = Path(given) if is_path else given, path and Path(path)
    try:
        if path:
            _require_destination(path, given)
        source = _opened(given, options)
    except (Error, OSError) as error:
        raise Error(f"{given}: {error}" if is_path else str(error)) from error
    first_opset, faults = source.document.opset, source.document.faults()
    subject, narrowed = _narrowed(_in_a_suitable_opset(source, options), options, measures)
    program = narrowed.stated()
    document = subject.written(program)
    if not faults and (fault := document.faults()):
        raise Error(f"the converted model would not be valid ONNX: {fault}")

    notes = [f"Left in its own dtype is the {cause}." for cause in subject.trace.left.values()]
    if (opset := document.opset) > first_opset:
        notes.insert(0, f"The opset was raised from {first_opset} to {opset} for these dtypes.")
    if options.mode is Mode.NARROW_ONLY and (wide := _wide_nodes(program)):
        notes.append(f"These nodes have no float16 form, and compute in float32: {listing(wide)}.")
    graph = document.model.graph
    inputs, outputs = ({v.name: _dtype(v) for v in side} for side in (graph.inputs, graph.outputs))
    described = narrowed._replace(decisions=_as_written(narrowed.decisions, program))
    report = report_on(described, source.program, program, inputs, outputs, notes)
    return document.save(path), report


def _require_destination(path: Path, given: Path | onnx.ModelProto) -> None:
    require_folder(path)
    read = [given, *external_files(given)] if isinstance(given, Path) else []
    for written in path, data_file(path):
        require_unread(written, read, "the model is read from that file")


def _opened(given: Path | onnx.ModelProto, options: Options) -> FileSubject:
    """Open a model, and give it the shapes and the constants of the options."""
    document = Document.open(given)
    if document.opset > (highest := options.opset or document.opset):
        option = option_text("opset", highest)
        raise Error(f"its opset is {document.opset}, and {option} cannot lower that", "opset")
    narrowing = options.narrowing or LEGALIZING._replace(sources=())
    subject = FileSubject(document, narrowing, has_rms_norm=highest >= _RMS_NORM_OPSET)
    program = document.imported(options.shapes)[0] if options.shapes else subject.meaning
    document.declare(program, with_sizes=bool(options.shapes))
    if options.params is None:
        return subject
    if not isinstance(options.params, Mapping):
        raise bad_option("params", "is a dict of arrays by name")
    named = [value for value in program.main.inputs if value.name in options.params]
    if not named:
        names = listing(value.name for value in program.inputs())
        raise bad_option("params", f"names none of the inputs {names}")
    arrays = arrange(named, {value.name: options.params[value.name] for value in named})
    document.bind({value.name: array for value, array in zip(named, arrays)})
    return subject.of(document)


def _in_a_suitable_opset(subject: FileSubject, options: Options) -> FileSubject:
    """Raise the opset until the nodes that are to be narrow may be, as far as `opset=` allows."""
    is_strict, is_bfloat16 = options.mode is Mode.NARROW_ONLY, options.precision == "bfloat16"
    nodes = subject.program.walk()
    nodes = (node for node in nodes if is_strict or (is_bfloat16 and node.kind == "product"))
    later = (node.attrs.get("narrow_from", 0) for node in nodes)
    last = last_opset(subject.document.model) if is_strict else math.inf
    wished = max((opset for opset in later if opset <= min(options.opset or last, last)), default=0)
    if any(value.dtype in subject.narrowing.sources for value in subject.program.values()):
        wished = max(wished, _BFLOAT16_OPSET if is_bfloat16 else _LEAST_OPSET)
    return _in_opset(subject, wished, options)


def _in_opset(subject: FileSubject, opset: int, options: Options) -> FileSubject:
    if opset <= (before := subject.document.opset):
        return subject
    try:
        if opset > (options.opset or opset):
            raise Error(f"{option_text('opset', options.opset)} allows no more", "opset")
        subject.document.raise_opset(opset)
    except Error as error:
        need = f"these dtypes need opset {opset}, and the model has {before}"
        raise Error(f"{need}; {error}") from error
    return subject.of(subject.document)


def _narrowed(
    source: FileSubject, options: Options, measures: bool
) -> tuple[FileSubject, Narrowed]:
    """Narrow a file, and start again if it needs a later opset. No sample is read by then."""
    while True:
        try:
            subject = source.after(with_boundary(source, options))
            if subject.program is not subject.read.program:  # it has roundings to write
                subject.written(subject.program)
            return subject, narrow(subject, options, measures)
        except OpsetTooLow as lack:
            source = _in_opset(source, lack.opset, options)


def _wide_nodes(program: Program) -> list[str]:
    nodes = (n for n in program.walk() if n.origin and n.op not in ("cast", "shape_of"))
    wide = (n for n in nodes if any(v.dtype == "float32" for v in (*n.inputs[:1], *n.outputs)))
    return [node.source.name for node in wide if node.source]


def _as_written(decisions: Mapping[Value, Decision], program: Program) -> dict[Value, Decision]:
    """Give each decision the dtype that its tensor has in the file, before any cast."""
    outputs = dict(zip(program.output_names, program.main.outputs))
    written = {value.name: value for value in program.values()} | outputs
    found = {}
    for value, decision in decisions.items():
        dtype = written[value.name].dtype if value.name in written else decision.dtype
        if dtype != decision.dtype and dtypes.is_float(dtype):
            reason = "its node computes so, and a cast follows"
            reason = "it is an output" if value.name in outputs else reason
            decision = Decision(dtype, "kept", reason, decision.range)
        found[value] = decision
    return found


def _dtype(value: ir.Value) -> str:
    return value.dtype.numpy().name if isinstance(value.type, ir.TensorType) else str(value.type)
