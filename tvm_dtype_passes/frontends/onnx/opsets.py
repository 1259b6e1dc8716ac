"""Raises a model's opset, and keeps what it means.

ONNX's version converter does the work, but for the ops that some release of it gets wrong, which
are rewritten here. The model is imported before and after, and any other difference is refused.
"""

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import helper, numpy_helper, version_converter
from onnx.shape_inference import InferenceError, infer_shapes

from ... import dtypes
from ...errors import Error, require
from ...graph.program import Names, Value
from .importer import import_model, opset_of
from .ordering import subgraphs
from .tracing import Trace

_HIDDEN = "hidden.from.the.converter"  # it passes over the nodes of other domains
_FAILURES = RuntimeError, ValueError, InferenceError, version_converter.ConvertError


def with_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """A copy in a later opset, or an `Error`. Large weights had best be inputs meanwhile."""
    require(not model.functions, "ONNX's version converter does not convert functions")
    if all(part.domain not in ("", "ai.onnx") for part in (*model.opset_import, *model.graph.node)):
        raised = copy.copy(model)  # as a classifier of ai.onnx.ml, it has nothing to convert
        raised.opset_import.append(helper.make_opsetid("", opset))
        return raised
    old = opset_of(model)
    try:
        draft = infer_shapes(model)
        before = _traced(draft)
        for node in (node for graph in _graphs(draft) for node in graph.node):
            is_rewritten = _is_rewritten(node, old, opset)
            # Optimizers write ops that the opset lacks, and the converter stops at those.
            if not node.domain and (is_rewritten or not onnx.defs.has(node.op_type, old)):
                node.domain = _HIDDEN
        draft.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
        raised = version_converter.convert_version(draft, opset)
    except _FAILURES as error:
        raise Error(f"ONNX's version converter fails: {error}") from error
    raised.opset_import.remove(helper.make_opsetid(_HIDDEN, 1))
    rewritten = _restore_hidden(raised, before, old, opset)
    _require_same(before, _traced(raised), trusted={*rewritten, *before.left})
    return raised


def _graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    found = [model.graph]
    for graph in found:
        found += (inner for node in graph.node for inner in subgraphs(node))
    return found


def _traced(model: onnx.ModelProto) -> Trace:
    typed = (info for graph in _graphs(model) for info in (*graph.value_info, *graph.output))
    trace = Trace({info.name: copy.copy(info) for info in typed})
    import_model(model, None, None, trace=trace)
    return trace


@dataclass
class _Rewrite:
    """The nodes that take the place of one. `values` has what we know of each of its inputs."""

    node: onnx.NodeProto
    values: list[list[Value]]
    opset: int
    names: Names
    nodes: list[onnx.NodeProto] = field(default_factory=list)

    def attribute(self, name: str, default: Any = None) -> Any:
        given = (helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(given, default)

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self.names.free(f"{self.node.output[0]}/{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, numbers: Any, dtype: str = "float32") -> str:
        return self.add("Constant", value=numpy_helper.from_array(dtypes.convert(numbers, dtype)))

    def like_data(self, number: float) -> str:
        """Add a constant of the first input's dtype, where the converter always writes float32."""
        return self.constant(number, next((value.dtype for value in self.values[0]), "float32"))


def _resize(rewrite: _Rewrite) -> None:
    """Keep opset 10's nearest element: the next where an axis shrinks, else the last."""
    x, *given = rewrite.node.input
    of_opset_1 = [1, 1, rewrite.attribute("height_scale"), rewrite.attribute("width_scale")]
    scales = given[0] if given else rewrite.constant(rewrite.attribute("scales", of_opset_1))
    roi = "" if rewrite.opset >= 13 else rewrite.constant([])
    resize = functools.partial(rewrite.add, "Resize", coordinate_transformation_mode="asymmetric")
    known = [value.constant for value in rewrite.values[-1]] or [None]
    if rewrite.attribute("mode", b"nearest") != b"nearest":
        resize(x, roi, scales, mode="linear")
    elif rewrite.node.op_type == "Upsample" or all(s is not None and s.min() >= 1 for s in known):
        resize(x, roi, scales, nearest_mode="floor")
    elif all(s is not None and s.max() <= 1 for s in known):
        resize(x, roi, scales, nearest_mode="ceil")
    else:
        one = rewrite.constant(1)
        shrunk = resize(x, roi, rewrite.add("Min", scales, one), nearest_mode="ceil")
        resize(shrunk, roi, rewrite.add("Max", scales, one), nearest_mode="floor")


def _along_rows(rewrite: _Rewrite) -> None:
    """Keep opset 12's softmax and its kin, which work on all the axes from `axis` on together."""
    (x,), axis = rewrite.node.input, rewrite.attribute("axis", 1)
    if axis == -1 or {value.rank for value in rewrite.values[0]} == {axis + 1}:
        rewrite.add(rewrite.node.op_type, x, axis=-1)
    else:
        rows = rewrite.add(rewrite.node.op_type, rewrite.add("Flatten", x, axis=axis), axis=-1)
        rewrite.add("Reshape", rows, rewrite.add("Shape", x))


def _clip(rewrite: _Rewrite) -> None:
    bounds = map(rewrite.attribute, ("min", "max"), dtypes.limits("float32"))
    rewrite.add("Clip", *rewrite.node.input, *map(rewrite.like_data, bounds))


def _pad(rewrite: _Rewrite) -> None:
    pads = rewrite.constant(rewrite.attribute("pads", rewrite.attribute("paddings")), "int64")
    fill, mode = rewrite.attribute("value", 0), rewrite.attribute("mode", "constant")
    rewrite.add("Pad", *rewrite.node.input, pads, rewrite.like_data(fill), mode=mode)


def _one_hot(rewrite: _Rewrite) -> None:
    """Keep a negative index out of range, as it is before opset 11."""
    indices, *others = rewrite.node.input
    is_negative = rewrite.add("Less", indices, rewrite.like_data(0))
    indices = rewrite.add("Where", is_negative, rewrite.like_data(2**30), indices)
    rewrite.add("OneHot", indices, *others, axis=rewrite.attribute("axis"))


def _group_norm(rewrite: _Rewrite) -> None:
    """Repeat the scale and the bias, which before opset 21 have an element for each group."""
    (x, *parameters), groups = rewrite.node.input, rewrite.attribute("num_groups")
    channels = rewrite.add("Shape", x, start=1, end=2)
    copies = rewrite.add("Div", channels, rewrite.constant([groups], "int64"))
    rows = rewrite.constant([groups, -1], "int64")
    repeated = (rewrite.add("Expand", rewrite.add("Reshape", p, rows), copies) for p in parameters)
    vectors = [rewrite.add("Reshape", table, channels) for table in repeated]
    epsilon = rewrite.attribute("epsilon")
    rewrite.add("GroupNormalization", x, *vectors, num_groups=groups, epsilon=epsilon)


# For each op, the opset in which its meaning changed, and how to say the old meaning from then on.
_REWRITES: dict[str, tuple[int, Callable[[_Rewrite], None]]] = {
    **dict.fromkeys(["Resize", "Upsample"], (11, _resize)),
    **dict.fromkeys(["Hardmax", "LogSoftmax", "Softmax"], (13, _along_rows)),
    "Clip": (11, _clip),
    "GroupNormalization": (21, _group_norm),
    "OneHot": (11, _one_hot),
    "Pad": (11, _pad),
}


def _is_rewritten(node: onnx.NodeProto, old: int, opset: int) -> bool:
    return node.op_type in _REWRITES and old < _REWRITES[node.op_type][0] <= opset


def _restore_hidden(model: onnx.ModelProto, before: Trace, old: int, opset: int) -> set[str]:
    """Put the hidden nodes back, and return the results of those that were rewritten."""
    graphs, rewritten = _graphs(model), set()
    results = (name for graph in graphs for node in graph.node for name in node.output)
    names = Names([*before.tensors, *results])
    for graph in graphs:
        for position, node in reversed(list(enumerate(graph.node))):
            if node.domain == _HIDDEN and not _is_rewritten(node, old, opset):
                node.domain = ""
            elif node.domain == _HIDDEN:
                values = [getattr(before.tensors.get(name), "values", []) for name in node.input]
                _REWRITES[node.op_type][1](rewrite := _Rewrite(node, values, opset, names))
                rewrite.nodes[-1].name, rewrite.nodes[-1].output[0] = node.name, node.output[0]
                rewritten.add(node.output[0])
                del graph.node[position]
                for new in reversed(rewrite.nodes):
                    graph.node.insert(position, new)
    return rewritten


def _require_same(before: Trace, after: Trace, trusted: Collection[str]) -> None:
    numbers: dict[Hashable, int] = {}
    old, new = (_value_numbers(trace, trusted, numbers) for trace in (before, after))
    for name in (name for name in old if name in new):
        require(old[name] == new[name], f"ONNX's version converter changes what {name!r} means")


def _value_numbers(
    trace: Trace, trusted: Collection[str], numbers: dict[Hashable, int]
) -> dict[str, list[int]]:
    """Number the tensors, alike if they are computed alike. The trusted ones go by name."""
    found: dict[Value, int] = {}

    def assign(value: Value, *key: Hashable) -> None:
        found.setdefault(value, numbers.setdefault((value.dtype, *key), len(numbers)))

    def number(result: Value) -> int:
        pending = [result]
        while pending:
            value = pending.pop()
            if value in found:
                continue
            if value.constant is not None:
                assign(value, zlib.crc32(value.constant.tobytes()))
            elif (node := value.producer) is None:
                assign(value)
            elif missing := [x for x in node.inputs if x not in found]:
                pending += [value, *missing]
            elif node.op == "reshape":  # its shape counts where it is used
                found[value] = found[node.inputs[0]]
            else:
                operands = ((found[x], _broadcast_shape(x)) for x in node.inputs)
                assign(value, node.op, str(node.attrs), node.outputs.index(value), *operands)
        return found[result]

    for name, tensor in trace.tensors.items():
        for value in tensor.values:
            if name in trusted or (value.producer is None and value.constant is None):
                assign(value, name)
    return {name: list(map(number, tensor.values)) for name, tensor in trace.tensors.items()}


def _broadcast_shape(x: Value) -> str:
    """Write a shape without leading ones, as text, since each import has its own symbols."""
    return str(list(itertools.dropwhile(lambda size: size == 1, x.shape)))
