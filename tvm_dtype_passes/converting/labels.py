"""Says which row of the op table an ONNX node behaves as, by what its import became."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..analysis.solver.exponents import scaling_of
from ..frontends.onnx.tracing import Imported
from ..graph.casts import is_copy
from ..graph.program import Node, Value, back_edges, edges, reachable
from ..graph.signatures import Scaling, Trait

_BY_NAME = {"Cast": "cast", "CastLike": "cast", "ConstantOfShape": "full"}
_BY_NAME |= {"Shape": "shape_of", "Size": "shape_of", "Pow": "power"}
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")

Label = tuple[str, dict[str, Any]]  # an op, with attributes


def label_of(node: ir.Node, imported: Imported | None) -> Label:
    """Find a node's row. Without one it is opaque, and needs its tensors at their true size."""
    is_standard = node.domain in ("", "ai.onnx")
    if is_standard and node.op_type in _BY_NAME:
        return _BY_NAME[node.op_type], {}
    steps = _steps(imported) if imported else []
    takes_masks = any(step.has(Trait.SOFTMAX) for step in steps)
    opaque = f"onnx.{node.op_type}", {"takes_masks": takes_masks, "is_composite": True}
    if imported is None:
        return opaque
    products = [step for step in steps if step.kind == "product"]
    if is_standard and node.op_type in _PRODUCTS and len(products) == 1:
        given = {name: x.value for name, x in node.attributes.items() if not x.is_ref()}
        attrs = {"transpose_a": bool(given.get("transA")), "transpose_b": bool(given.get("transB"))}
        attrs |= {name: given[name] for name in ("alpha", "beta") if name in given}
        is_known = len(given) == len(node.attributes)
        return (products[0].op, products[0].attrs | attrs) if is_known else opaque
    return _of_its_steps(imported, steps) or opaque


def _floats(values: Sequence[Any]) -> list[Value]:
    return [value for value in values if isinstance(value, Value) and value.is_float]


def _steps(imported: Imported) -> list[Node]:
    """Find the nodes on the way from its float operands to its results."""
    flows = (step for step in edges(imported.nodes) if step[0].is_float)
    after = reachable(_floats(imported.operands), flows).keys()
    results = (value for value in imported.results if isinstance(value, Value))
    before = reachable(results, back_edges(imported.nodes)).keys()
    return [node for node in imported.nodes if after & node.inputs and before & node.outputs]


def _only_aligns(step: Node) -> bool:
    return step.has(Trait.RESHAPE) or step.op == "broadcast_to" or is_copy(step)


def _of_its_steps(imported: Imported, steps: list[Node]) -> Label | None:
    """Label a node that became one op, or several that all hand a scale on."""
    operands, results = _floats(imported.operands), _floats(imported.results)
    core = [step for step in steps if not _only_aligns(step)]
    after = {*operands, *(value for step in steps for value in step.outputs)}
    has_a_sequence = any(isinstance(x, list) for x in (*imported.operands, *imported.results))
    if not operands or not after.issuperset(results) or has_a_sequence:
        return None
    origins = reachable(operands, ((n.inputs[-1], n.output) for n in steps if _only_aligns(n)))
    uses: dict[Value, list[Scaling]] = {value: [] for value in operands}
    for step in core:
        for at, value in ((at, v) for at, v in enumerate(step.inputs) if v.is_float):
            is_shared = scaling_of(step, at) is Scaling.SHARED
            if value in origins:
                uses[origins[value]].append(scaling_of(step, at))
            if value not in after and is_shared and not _has_no_size(value):
                return None  # a number among its attributes
            if value in after and len(core) > 1 and not (is_shared and step.signature.gain == 1):
                return None
    for value in (origins[x] for x in results if x in origins):
        uses[value].append(Scaling.SHARED)
    if len(core) == 1 and any(len(found) > operands.count(value) for value, found in uses.items()):
        return None
    if any(len(set(found)) > 1 for found in uses.values()):
        return None
    given = (x for x in imported.operands if x is not None)
    scalings = tuple(next(iter(uses.get(x, ())), Scaling.NONE) for x in given)
    if not core:
        is_a_view = all(step.op != "broadcast_to" for step in steps)
        return "reshape" if is_a_view else "broadcast_to", {"scaling": scalings}
    last = next((step for step in reversed(core) if step.kind != "move"), core[-1])
    op, attrs, x = last.op, last.attrs | {"scaling": scalings}, last.inputs[0]
    if len(core) > 1 or x.shape != origins.get(x, x).shape:  # its axes are those of other tensors
        attrs = {key: attr for key, attr in attrs.items() if key not in ("axis", "axes")}
        if last.kind == "move":
            op = "split" if all(step.has(Trait.VIEW) for step in steps) else "concat"
    return op, attrs


def _has_no_size(value: Value) -> bool:
    """Whether it is the same under any scale."""
    value = value.traced_back(lambda node: node.op in ("full", "broadcast_to", "cast"))
    if value.constant is None:
        return False
    return bool(np.isin(dtypes.widen(value.constant), (0, np.inf, -np.inf)).all())
