"""Says which row of the op table an ONNX node behaves as, by what its import became."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..analysis.solver.exponents import scaling_of
from ..frontends.onnx.tracing import Imported
from ..graph.casts import copied_operand
from ..graph.program import Node, Value, reachable
from ..graph.signatures import Scaling, Trait

_BY_NAME = {
    "Cast": "cast",
    "CastLike": "cast",
    "Shape": "shape_of",
    "Size": "shape_of",
    "ConstantOfShape": "full",
}
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


class Label(NamedTuple):
    """is_composite: the node has inner steps, which may be larger than its own tensors."""

    op: str
    attrs: dict[str, Any]
    is_composite: bool = False


def label_of(node: ir.Node, imported: Imported | None) -> Label:
    """An op that no row describes is opaque, and so needs its tensors at their true size."""
    is_standard = node.domain in ("", "ai.onnx")
    if is_standard and node.op_type in _BY_NAME:
        return Label(_BY_NAME[node.op_type], {})
    steps = _steps(imported) if imported else []
    opaque = Label(
        f"onnx.{node.op_type}", {"takes_masks": any(n.has(Trait.SOFTMAX) for n in steps)}, True
    )
    if imported is None:
        return opaque
    products = [step for step in steps if step.kind == "product"]
    if is_standard and node.op_type in _PRODUCTS and len(products) == 1:
        given = {name: x.value for name, x in node.attributes.items() if not x.is_ref()}
        attrs = {"transpose_a": bool(given.get("transA")), "transpose_b": bool(given.get("transB"))}
        attrs |= {name: given[name] for name in ("alpha", "beta") if name in given}
        return (
            Label(products[0].op, products[0].attrs | attrs)
            if len(given) == len(node.attributes)
            else opaque
        )
    return _of_its_steps(imported, steps) or opaque


def _floats(values: Sequence[Any]) -> list[Value]:
    return [v for v in values if isinstance(v, Value) and dtypes.is_float(v.dtype)]


def _steps(imported: Imported) -> list[Node]:
    """The nodes on the way from its float operands to its results."""
    flows = [
        (old, new)
        for node in imported.nodes
        for old in _floats(node.inputs)
        for new in node.outputs
    ]
    after = reachable(_floats(imported.operands), flows)
    results = (value for value in imported.results if isinstance(value, Value))
    everything = (
        (new, old) for node in imported.nodes for old in node.inputs for new in node.outputs
    )
    before = reachable(results, everything)
    return [
        n
        for n in imported.nodes
        if any(v in after for v in n.inputs) and any(v in before for v in n.outputs)
    ]


def _of_its_steps(imported: Imported, steps: list[Node]) -> Label | None:
    def only_aligns(step: Node) -> bool:
        return (
            step.has(Trait.RESHAPE) or step.op == "broadcast_to" or copied_operand(step) is not None
        )

    operands, core = _floats(imported.operands), [step for step in steps if not only_aligns(step)]
    after = {*operands, *(value for step in steps for value in step.outputs)}
    if (
        not operands
        or not after.issuperset(_floats(imported.results))
        or any(isinstance(x, list) for x in (*imported.operands, *imported.results))
    ):
        return None
    origins = reachable(operands, ((n.inputs[-1], n.output) for n in steps if only_aligns(n)))
    uses: dict[Value, list[Scaling]] = {value: [] for value in operands}
    for step in core:
        for at, value in enumerate(step.inputs):
            scaling = scaling_of(step, at)
            if value in origins:
                uses[origins[value]].append(scaling)
            elif (
                dtypes.is_float(value.dtype)
                and value not in after
                and scaling is Scaling.SHARED
                and not _has_no_size(value)
            ):
                return None  # a number among its attributes
            if (
                len(core) > 1
                and value in after
                and dtypes.is_float(value.dtype)
                and (scaling is not Scaling.SHARED or step.signature.gain != 1)
            ):
                return None
    for value in (origins[x] for x in _floats(imported.results) if x in origins):
        uses[value].append(Scaling.SHARED)
    if len(core) == 1 and any(len(found) > operands.count(value) for value, found in uses.items()):
        return None
    given = (x for x in imported.operands if x is not None)
    scalings = tuple(next(iter(uses.get(x, ())), Scaling.NONE) for x in given)
    if any(len(set(found)) > 1 for found in uses.values()):
        return None
    if not core:
        is_a_view = all(step.op != "broadcast_to" for step in steps)
        return Label("reshape" if is_a_view else "broadcast_to", {"scaling": scalings})
    last = next((step for step in reversed(core) if step.kind != "move"), core[-1])
    op, attrs = last.op, last.attrs | {"scaling": scalings}
    if len(core) > 1 or (
        last.inputs[0] in origins and last.inputs[0].shape != origins[last.inputs[0]].shape
    ):
        attrs = {
            key: x for key, x in attrs.items() if key not in ("axis", "axes")
        }  # of other tensors
        if last.kind == "move":
            op = "split" if all(step.has(Trait.VIEW) for step in steps) else "concat"
    return Label(op, attrs)


def _has_no_size(value: Value) -> bool:
    """Whether it is the same under any scale."""
    while (
        value.constant is None
        and value.producer
        and value.producer.op in ("full", "broadcast_to", "cast")
    ):
        value = value.producer.inputs[0]
    return value.constant is not None and bool(
        np.isin(dtypes.widen(value.constant), (0, np.inf, -np.inf)).all()
    )
