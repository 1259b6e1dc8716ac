"""Reads a `torch.export` program into one of ours, by way of PyTorch's ONNX exporter.

Start at `read` below. `decompositions.py` and `precision.py` fix what that exporter gets wrong.
"""

import contextlib
import copy
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.utils._pytree import TreeSpec, tree_leaves

from ...dtypes import HALVES
from ...errors import Error, listing
from ...gc_pause import gc_paused
from ...graph.builder import constant
from ...graph.input_shapes import Shapes
from ...graph.program import Program, Role, Value, name_values
from ..onnx.importer import import_model
from ..onnx.unsupported import unsupported_note
from .decompositions import OPSET, TRANSLATIONS, UNTRUSTED, decomposed
from .dimensions import merge_equal_sizes, name_dimensions, with_derived_sizes
from .eager_runs import runtimes_of
from .precision import OUR_CAST, calls, compute_as_pytorch
from .size_assumptions import assumption_checks, keeping_guards
from .untranslated import unsupported_ops

_UNTRANSLATED = re.compile(r"No ONNX function found for .*?op='(.*?)', overload='(.*?)'")


def read(exported: ExportedProgram, shapes: Shapes | None = None) -> Program:
    """The model as a program, with its own dtypes and names. `shapes` fixes inputs' dimensions."""
    with _quietly(), keeping_guards(exported):
        translated = _translated(exported)
    model, graph = translated.model, translated.model.graph
    if any(node.op_type == "CumProd" for node in graph.all_nodes()):
        model.opset_imports[""] = 26  # the first to have it; the other ops mean the same there
    # The weights go round protobuf, which would copy them twice more and ends at 2 GB.
    stored = [x for x in graph.initializers.values() if x.uses() or x.is_graph_output()]
    labels = _labels(graph)
    graph.initializers.clear()
    originals = _make_names_unique(graph, labels)
    weights = [_weight(value) for value in stored]
    name_dimensions(graph.inputs, exported)
    shapes = with_derived_sizes(shapes, exported)
    proto = onnx_ir.to_proto(model)

    def imported() -> Program:
        program = import_model(proto, None, shapes, [copy.copy(weight) for weight in weights])
        program.main.nodes[:0] = assumption_checks(exported, program.main.inputs)
        return program

    program = imported()
    if merge_equal_sizes(proto.graph, program):
        program = imported()

    declared = {node.name: node.meta.get("val") for node in translated.exported_program.graph.nodes}
    for value in program.values():
        original, name = originals.get(value.name), value.name.partition("#")[0]
        if original is not None:
            value.name = labels[original]
        if original is not None and original.graph is graph and original.producer():
            _require_as_declared(name, value, declared.get(name))
        if value.producer and value.producer.op == "cast" and name.startswith(OUR_CAST):
            sides = {value.dtype, value.producer.inputs[0].dtype}
            if sides.difference(HALVES) == {"float32"}:
                value.producer.role = Role.CONVERSION
    program.output_names[:] = _output_names(exported)
    program.runtimes = runtimes_of(exported, [value.name for value in program.main.inputs])
    return name_values(program)


@gc_paused()
def _translated(exported: ExportedProgram) -> Any:
    core = None
    try:
        core = decomposed(exported)
        _require_importable(core)
        compute_as_pytorch(core)
        _trace_again_only_if_needed(core)
        return torch.onnx.export(
            core,
            opset_version=OPSET,
            optimize=False,  # it changes values: it drops an added 1e-12, and folds in 16 bits
            verbose=False,
            custom_translation_table=TRANSLATIONS,
        )
    except Exception as error:  # PyTorch raises every kind, and wraps it in pages of advice
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, Error):
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        if missing := _UNTRANSLATED.match(reason):
            reason = f"PyTorch's ONNX exporter has no translation of {'.'.join(missing.groups())}"
        note = unsupported_note(unsupported_ops(core) if core else ())
        raise Error(f"the program cannot be imported: {reason}{note}") from error


def _trace_again_only_if_needed(core: ExportedProgram) -> None:
    """Spare the exporter its own decomposition, which is as slow with nothing to decompose."""
    decompose = core.run_decompositions
    targets = {node.target for module in core.graph_module.modules() for node in module.graph.nodes}
    lacks_overloads = any(isinstance(target, torch._ops.OpOverloadPacket) for target in targets)
    core.run_decompositions = lambda table: (
        decompose(table) if lacks_overloads or not targets.isdisjoint(table) else core
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's remarks on its internals, and on packages that it can do without."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _require_importable(core: ExportedProgram) -> None:
    """Refuse what the exporter would pass over without a word, such as a change of state."""
    kinds = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION
    outputs = core.graph_signature.output_specs
    if changed := [spec.target for spec in outputs if spec.kind in kinds]:
        remedy = (
            "export it in eval() mode"
            if any(name.endswith(("running_mean", "num_batches_tracked")) for name in changed)
            else "a compiled model keeps none between runs, so take it as an input and return its "
            "new value (for Hugging Face's static cache, pass the tensors of a DynamicCache)"
        )
        raise Error(f"the model changes its state {listing(changed, most=4)}; {remedy}")
    for spec in outputs:
        if isinstance(spec.arg, ConstantArgument) and spec.arg.value is not None:
            raise Error(f"the model returns {spec.arg.value!r}, which is no tensor")
    for node in calls(core):
        if torch.Tag.nondeterministic_seeded in node.target.tags:
            raise Error(f"{node.name!r} is random; export the model in eval() mode")
        if node.target.overloadpacket.__name__ in UNTRUSTED:
            raise Error(f"PyTorch's ONNX exporter gets {node.target} wrong")
        if any(x.is_complex() for x in tree_leaves(node.meta.get("val")) if torch.is_tensor(x)):
            raise Error(f"{node.name!r} is complex, which TVM cannot hold")


def _output_names(exported: ExportedProgram) -> list[str]:
    """Name what a dict holds by its keys, as PyTorch names inputs, and the rest by position."""
    specs = exported.graph_signature.output_specs
    results = (spec.arg for spec in specs if spec.kind is OutputKind.USER_OUTPUT)
    pairs = zip(_key_paths(exported.call_spec.out_spec), results, strict=True)
    paths = [path for path, result in pairs if not isinstance(result, ConstantArgument)]
    numbered = [f"output_{position}" for position in range(len(paths))]
    names = ["_".join(path) or name for path, name in zip(paths, numbered)]
    return names if len(set(names)) == len(names) else numbered


def _key_paths(tree: TreeSpec, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yield, for each leaf, the keys and positions that lead to it from the outermost dict."""
    if tree.is_leaf():
        yield path
        return
    is_dict = isinstance(tree.type, type) and issubclass(tree.type, dict)
    keys = tree.context[1] if tree.type is defaultdict else tree.context
    for position in range(tree.num_children):
        key = keys[position] if is_dict else position
        yield from _key_paths(tree.child(position), (*path, str(key)) if is_dict or path else ())


def _labels(graph: Any) -> dict[Any, str]:
    """What each tensor is to be called. Empty for those that are not the model's own."""
    labels = {weight: name for name, weight in graph.initializers.items()}
    for node in graph.all_nodes():
        labels |= {x: "" if x.name.startswith(("val_", OUR_CAST)) else x.name for x in node.outputs}
        source, result = next(iter(node.inputs), None), node.outputs[0]
        if source is None or source not in labels:
            continue
        if node.op_type in ("Transpose", "Cast") and source.is_initializer():
            labels[result] = labels[source]  # it will be folded
        elif result.name.startswith(OUR_CAST) and result.dtype.itemsize == 2:
            labels[result], labels[source] = labels[source], ""  # the op's result, as PyTorch's
    return labels


def _make_names_unique(graph: Any, labels: dict[Any, str]) -> dict[str, Any]:
    """Number the tensors, and return them by name. A weight may be called as an input is."""
    for number, value in enumerate(labels):
        value.name = f"{value.name}#{number}"
    for position, output in enumerate(graph.outputs):  # one may come twice, or be an input
        result = onnx_ir.Value(name=f"#output_{position}")
        graph.append(onnx_ir.node("Identity", [output], outputs=[result]))
        graph.outputs[position] = result
    return {value.name: value for value in labels}


def _weight(value: Any) -> Value:
    """Copy a weight, since the network may go on to be trained."""
    return constant(np.array(value.const_value.numpy(), order="C"), name=value.name)


def _require_as_declared(name: str, value: Value, declared: Any) -> None:
    """Refuse a result of another type, which shows that a translation ignored an argument."""
    if not torch.is_tensor(declared):
        return
    dtype, shape = str(declared.dtype).removeprefix("torch."), list(declared.shape)
    differs = (type(a) is type(b) is int and a != b for a, b in zip(shape, value.shape))
    is_folded = value.constant is not None  # a constant's cast goes by the constant's name
    if (dtype != value.dtype and not is_folded) or len(shape) != value.rank or any(differs):
        found = f"{value.dtype}{list(value.shape)}"
        raise Error(f"PyTorch's ONNX exporter gets {name!r} wrong: {found}, not {dtype}{shape}")
