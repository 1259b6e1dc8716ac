"""Notes, during an import, what each tensor of the file became, so that a plan can be led back."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from ...errors import Error
from ...graph.builder import append
from ...graph.casts import is_copy
from ...graph.program import OBJECT, Node, Program, Value, reachable
from .interface import declared_value

_KEEP_THEIR_SHAPE = ("Imputer", "Normalizer", "Scaler")  # of ai.onnx.ml, which infers no shapes


@dataclass
class Tensor:
    """One tensor of the file. A function or a loop may have made several values of it.

    names: those of the program's values that hold it, or a rearranged copy of it.
    products: the names of the results of the products that its node became.
    is_computed_with: whether the import has folded arithmetic on it.
    is_container: whether it is a sequence, whose elements `values` are.
    """

    values: list[Value] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    products: set[str] = field(default_factory=set)
    is_computed_with: bool = False
    is_container: bool = False


class Imported(NamedTuple):
    """The nodes that one node of the file became, with what it took and gave."""

    operands: Sequence[Any]
    nodes: Sequence[Node]
    results: Sequence[Any]


class Unimported(NamedTuple):
    """A node that could not be imported, with all that another runtime needs to run it.

    inputs: the names that it reads, each with its number of elements if it is a sequence.
    """

    node: onnx.NodeProto
    cause: str
    inputs: dict[str, int | None]
    opsets: Sequence[onnx.OperatorSetIdProto]
    functions: Sequence[onnx.FunctionProto]


@dataclass
class Trace:
    """Records an import. With a trace, a node that cannot be imported becomes opaque.

    A node is known by the name of its first result.

    declared: the types that the file gives, or that ONNX infers.
    left: each node that could not be imported, with the cause.
    imported: what each other node became, at its first call.
    inner: the names of the values inside each node that are no tensor of the file.
    """

    declared: Mapping[str, onnx.ValueInfoProto]
    model: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    imported: dict[str, Imported] = field(default_factory=dict)
    inner: dict[str, set[str]] = field(default_factory=dict)
    _emitted: dict[str, list[Node]] = field(default_factory=dict)
    _reshaped: dict[Value, list[Value]] = field(default_factory=dict)

    def bind(self, name: str, result: Any) -> None:
        tensor = self.tensors.setdefault(name, Tensor(is_container=not isinstance(result, Value)))
        tensor.values += [result] if isinstance(result, Value) else result or []

    def note(self, node: onnx.NodeProto, imported: Imported) -> None:
        key = first_result(node.output)
        results = [result for name, result in zip(node.output, imported.results) if name]
        nodes = list(map(copy.copy, imported.nodes))  # a loop will replace their operands
        self.imported.setdefault(key, Imported(imported.operands, nodes, results))
        self._emitted.setdefault(key, []).extend(imported.nodes)
        # A constant is reshaped without a node, into a view of its array.
        given = [x for x in imported.operands if isinstance(x, Value) and x.constant is not None]
        for value in (*(v for n in imported.nodes for v in n.inputs), *results) if given else ():
            if isinstance(value, Value) and value.constant is not None and value not in given:
                for x in (x for x in given if np.may_share_memory(x.array(), value.constant)):
                    self._reshaped.setdefault(x, []).append(value)

    def add_opaque(self, node: onnx.NodeProto, read: Mapping[str, Any], cause: str) -> list[Any]:
        """Add an opaque node that stands for this one, which reads these names."""
        self.left.setdefault(first_result(node.output), cause)
        given = {name: x for name, x in read.items() if x is not None}
        counts = {name: len(x) if isinstance(x, list) else None for name, x in given.items()}
        inputs = [value for x in given.values() for value in (x if isinstance(x, list) else [x])]
        results = [self._declared(name) if name else None for name in node.output]
        is_ml = node.domain == "ai.onnx.ml"
        if is_ml and node.op_type in _KEEP_THEIR_SHAPE and inputs and inputs[0].dtype != OBJECT:
            dtype = inputs[0].dtype if node.op_type == "Imputer" else "float32"
            results = [Value(dtype, inputs[0].shape)]
        left = Unimported(node, cause, counts, self.model.opset_import, self.model.functions)
        outputs = [value for value in results if value is not None]
        append(Node(f"onnx.{node.op_type}", inputs, outputs, origin=left, pinned=True, pure=False))
        return results

    def _declared(self, name: str) -> Value:
        """Make a value of the declared type, or an object where TVM cannot hold that."""
        try:
            return declared_value(self.declared[name], None)
        except (Error, KeyError):
            return Value(OBJECT, ())

    def finish(self, program: Program) -> None:
        """Fill in the names, once the program's values have theirs."""
        emitted = (node for nodes in self._emitted.values() for node in nodes)
        folded = [n for n in emitted if n.outputs and n.output.constant is not None]
        copies = self._reshaped
        copying = {node for node in folded if node.kind == "move" or is_copy(node)}
        for node in copying:
            for value in node.data or node.inputs:
                copies.setdefault(value, []).extend(node.outputs)
        steps = [(x, value) for value in copies for x in copies[value]]
        used = reachable((v for n in folded if n not in copying for v in n.inputs), steps)
        live = set(program.values())
        for name, tensor in self.tensors.items():
            found = dict.fromkeys(tensor.values)
            pending = list(found)
            while pending:
                new = [x for x in copies.get(pending.pop(), ()) if x not in found]
                found.update(dict.fromkeys(new))
                pending += new
            tensor.names = {value.name for value in found if value in live}
            products = (node for node in self._emitted.get(name, ()) if node.kind == "product")
            tensor.products = {node.output.name for node in products if node.output in live}
            tensor.is_computed_with = any(value in used for value in tensor.values)
        unbound = live - {value for tensor in self.tensors.values() for value in tensor.values}
        for key, nodes in self._emitted.items():
            results = (value for node in nodes for value in node.outputs if value.is_float)
            self.inner[key] = {value.name for value in results if value in unbound}
        self._emitted.clear()


def first_result(names: Iterable[str | None]) -> str:
    """Find the first name that is not empty. A node goes by this, since it need have no name."""
    return next(filter(None, names), "")
