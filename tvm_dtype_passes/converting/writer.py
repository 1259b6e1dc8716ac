"""Writes a program that `reader.py` gave, and that passes have changed, back as an ONNX model.

A node of the user's keeps its op, its name and its attributes, but for those that name a dtype.
"""

from collections import ChainMap
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..errors import Error
from ..frontends.onnx.graphs import (
    DTYPE_ATTRIBUTES,
    code_of,
    graphs_of,
    subgraphs_of,
    with_elements,
)
from ..frontends.onnx.schemas import NEWEST_OPSET, find_schema, formals
from ..gc_pause import gc_paused
from ..graph import dims
from ..graph.program import OBJECT, Graph, Names, Node, Program, Value
from ..graph.signatures import Trait
from ..tvm_ir.writing import writable
from .op_writers import WRITERS, Operand
from .reader import Origin, function_name

_IMPLY_FLOAT32 = ("SequenceEmpty", "RandomNormal", "RandomUniform")


class OpsetTooLow(Error):
    """What the passes have added needs a later opset than the model has."""

    def __init__(self, opset: int, op_type: str) -> None:
        super().__init__(f"a {op_type} needs opset {opset}")
        self.opset = opset


@gc_paused()
def write(program: Program) -> ir.Model:
    program = writable(program, lambda node: node.op in WRITERS)
    old: ir.Model = program.origin
    writer = Writer(program, old)
    functions = {function_name(key): function for key, function in old.functions.items()}
    for name in program.functions.keys() - {"main"}:
        f, body = functions[name], writer.root(program.functions[name], None)
        functions[name] = ir.Function(
            f.domain, f.name, f.overload, graph=body, attributes=list(f.attributes.values())
        )
    graph = writer.root(program.main, program.output_names)
    if writer.lacking:
        raise OpsetTooLow(*max(writer.lacking))
    fields = (
        "ir_version",
        "producer_name",
        "producer_version",
        "domain",
        "model_version",
        "doc_string",
    )
    notes = {field: getattr(old, field) for field in fields}
    return ir.Model(
        graph, functions=list(functions.values()), metadata_props=dict(old.metadata_props), **notes
    )


class Writer:
    """lacking: the added ops that the opset lacks, each after the first opset that has it."""

    def __init__(self, program: Program, old: ir.Model) -> None:
        self.opset = old.opset_imports.get("") or old.opset_imports.get("ai.onnx", 1)
        self.lacking: list[tuple[int, str]] = []
        self.names = Names([*(value.name for value in program.values()), *program.output_names])
        nodes = [node for graph in graphs_of(old) for node in graph]
        self._node_names = Names(node.name for node in nodes)
        self._constant_nodes = {
            node.outputs[0].name: node for node in nodes if node.op_type == "Constant"
        }
        used = program.consumers().items()
        self._used_once = {value for value, users in used if len(users) == 1} - program.returned()
        self._written: set[ir.Node] = set()

    def root(self, graph: Graph, output_names: Sequence[str] | None) -> ir.Graph:
        """The main graph, whose outputs have these names, or else a function's body."""
        self._is_main = output_names is not None
        self._constants: list[ir.Node] = []
        self._initializers: list[ir.Value] = []
        self.made: ChainMap[Value, ir.Value] = ChainMap()
        self._sized: ChainMap[dims.Dim, tuple[ir.Value, int]] = ChainMap()
        self._nodes: list[ir.Node] = []
        self._subject = ""
        # An output has its name, and the tensor that it was converted from another.
        named = dict(zip(output_names or (), graph.outputs))
        self._renamed = {
            v: self.names.free(f"{v.name}/raw")
            for v in graph.values()
            if named.get(v.name, v) is not v
        }
        self._renamed |= {value: name for name, value in reversed(named.items()) if value.producer}
        found = self._graph(graph, output_names)
        for value in self._initializers:
            found.register_initializer(value)
        if self._constants:
            found.insert_before(found[0], self._constants)
        return found

    def _graph(self, graph: Graph, output_names: Sequence[str] | None = None) -> ir.Graph:
        old, outer = graph.origin, self._nodes
        self._nodes, self.made, self._sized = [], self.made.new_child(), self._sized.new_child()
        inputs = [self._declared(self._new(value), value, value.origin) for value in graph.inputs]
        for node in graph.nodes:
            self._subject = node.output.name if node.outputs else ""
            if node.origin:
                self._own(node, node.origin)
            elif node.outputs:
                count = len(self._nodes)
                result = WRITERS[node.op](self, node, *map(self.operand, node.inputs), **node.attrs)
                if len(self._nodes) > count:
                    result.name = self._renamed.get(node.output, node.output.name)
                self._bind(node.output, result)
        outputs: list[ir.Value] = []
        own = set(self._nodes)
        for at, (value, before) in enumerate(zip(graph.outputs, old.outputs)):
            found, name = self.operand(value), output_names[at] if output_names else None
            is_own = found.producer() in own
            if (
                (found.name != name if name else not is_own)
                or found in outputs
                or value.constant is not None
            ):
                self._subject = value.name
                found = self.emit("Identity", found)
                found.name = name or found.name
            outputs.append(self._declared(found, value, before))
        nodes, self._nodes, self.made, self._sized = (
            self._nodes,
            outer,
            self.made.parents,
            self._sized.parents,
        )
        notes = {"doc_string": old.doc_string, "metadata_props": dict(old.metadata_props)}
        return ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            opset_imports=dict(old.opset_imports),
            name=old.name or "graph",
            **notes,
        )

    def _new(self, value: Value) -> ir.Value:
        return self._bind(value, ir.Value(name=self._renamed.get(value, value.name)))

    def _bind(self, value: Value, written: ir.Value) -> ir.Value:
        self.made[value] = written
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int):
                self._sized.setdefault(size, (written, axis))
        return written

    def _declared(self, written: ir.Value, value: Value, old: ir.Value) -> ir.Value:
        """With the type that the file declared, in the tensor's new dtype."""
        is_open = value.dtype == OBJECT or old.type is None
        written.type, written.shape = (
            old.type if is_open else with_elements(old.type, value.dtype),
            old.shape,
        )
        written.doc_string = old.doc_string
        written.metadata_props.update(old.metadata_props)
        written.meta.update(old.meta)
        return written

    def operand(self, value: Value) -> ir.Value:
        if value in self.made:
            return self.made[value]
        tensor = value.origin if value.dtype == OBJECT else ir.tensor(value.array())
        self.made.maps[-1][value] = found = self._constant(
            tensor, self._renamed.get(value, value.name)
        )
        return found

    def _constant(self, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        """It stands at the head of its function, where every subgraph sees it."""
        found, old = ir.Value(name=name), self._constant_nodes.pop(name, None)
        if self._is_main and old is None:
            found.const_value, found.type, found.shape = (
                tensor,
                ir.TensorType(tensor.dtype),
                tensor.shape,
            )
            self._initializers.append(found)
        else:
            name = old.name if old else self._node_names.free(name)
            self._constants.append(
                ir.node("Constant", [], {"value": tensor}, outputs=[found], name=name)
            )
        return found

    def _own(self, node: Node, origin: Origin) -> None:
        old, op_type = origin.node, origin.node.op_type
        attributes, given = dict(old.attributes), node.inputs
        result = (
            code_of(node.output.dtype)
            if node.outputs and node.output.dtype in dtypes.FLOATS
            else None
        )
        declared = [
            name
            for name in DTYPE_ATTRIBUTES
            if name in attributes and not attributes[name].is_ref()
        ]
        if op_type == "CastLike" and len(given) == 1:
            op_type, declared, result = "Cast", ["to"], code_of(node.output.dtype)
        elif op_type in _IMPLY_FLOAT32 and result not in (None, ir.DataType.FLOAT):
            declared = ["dtype"]
        attributes |= {
            name: ir.AttrInt64(name, result) for name in declared if result and not node.pinned
        }
        if op_type == "Cast" and not attributes["to"].is_ref() and node.output.dtype != OBJECT:
            attributes["to"] = ir.AttrInt64("to", code_of(node.output.dtype))
        if node.op == "full":
            *given, fill = given
            if "value" not in attributes or not attributes["value"].is_ref():
                attributes["value"] = ir.AttrTensor(
                    "value", ir.tensor(dtypes.convert(_number_of(fill), node.output.dtype))
                )
        if node.has(Trait.NORM) and node.attrs["epsilon"] != old.attributes.get_float(
            "epsilon", float(np.float32(1e-5))
        ):
            attributes["epsilon"] = ir.AttrFloat32("epsilon", node.attrs["epsilon"])
        for name, region in zip(subgraphs_of(old), node.regions):
            attributes[name] = ir.AttrGraph(name, self._graph(region))
        inputs = _placed(origin.inputs, map(self.operand, given), None)
        if op_type == "Gemm" and len(inputs) == 2 and self.opset < 11:  # which insists on a bias
            inputs.append(self.emit("Constant", value=ir.tensor(np.zeros(1, node.output.dtype))))
        outputs = _placed(origin.outputs, map(self._new, node.outputs), None)
        for at, value in zip(origin.outputs, node.outputs):
            if (
                old.domain not in ("", "ai.onnx") or node.pinned or node.op.startswith("onnx.")
            ):  # which nothing can infer
                self._declared(outputs[at], value, old.outputs[at])
        outputs = [ir.Value(name="") if value is None else value for value in outputs]
        name = self._node_names.free(old.name) if old in self._written and old.name else old.name
        notes = {"doc_string": old.doc_string, "metadata_props": dict(old.metadata_props)}
        self._nodes.append(
            ir.Node(
                old.domain,
                op_type,
                inputs,
                list(attributes.values()),
                overload=old.overload,
                outputs=outputs,
                name=name,
                **notes,
            )
        )
        self._written.add(old)
        if (
            node.op not in ("call", "if")
            and not node.regions
            and any(v.dtype == "int64" for v in node.outputs)
            and node.kind in ("move", "elementwise")
        ):
            self._require_opset(op_type, [value.dtype for value in given])

    def emit(
        self, op_type: str, *inputs: Operand, dtypes: Sequence[str] = (), **attributes: object
    ) -> ir.Value:
        """Adds a node of ours. An array among the inputs becomes a constant.

        dtypes: of the inputs, where the opset may lack the op for them.
        """
        self._require_opset(op_type, dtypes)
        name = self.names.free(f"{self._subject}/{op_type}")
        operands = [
            x
            if isinstance(x, ir.Value)
            else self._constant(ir.tensor(np.asarray(x)), self.names.free(f"{name}/constant"))
            for x in inputs
        ]
        self._nodes.append(
            ir.node(
                op_type,
                operands,
                attributes,
                outputs=[ir.Value(name=name)],
                name=self._node_names.free(name),
            )
        )
        return self._nodes[-1].outputs[0]

    def taken_back(self, value: Value, op_type: str) -> list[Operand]:
        """The operands of our own node that gives a tensor of one use, or else just that tensor."""
        written = self.operand(value)
        node, is_ours = written.producer(), value.producer and not value.producer.origin
        if (
            is_ours
            and value in self._used_once
            and node in self._nodes[-8:]
            and node.op_type == op_type
        ):
            self._nodes.remove(node)
            return list(node.inputs)
        return [written]

    def _require_opset(self, op_type: str, types: Sequence[str]) -> None:
        spelled = [
            f"tensor({ir.DataType.from_numpy(np.dtype(dtype)).name.lower()})"
            for dtype in types
            if dtype != OBJECT
        ]
        for version in range(self.opset, NEWEST_OPSET + 1):
            schema = find_schema(op_type, version)
            taken = zip(formals(schema.inputs, len(spelled)), spelled) if schema.inputs else ()
            if schema.since_version <= version and all(
                name in formal.types for formal, name in taken
            ):
                self.lacking += [(version, op_type)] * (version > self.opset)
                return

    def sizes(self, shape: dims.Shape) -> Operand:
        """A shape as a tensor. A symbolic size is read off a tensor that has it."""
        if dims.is_static(shape):
            return np.array(shape, "int64")
        parts = []
        for size in shape:
            if not isinstance(size, int) and size not in self._sized:
                if sum(not isinstance(s, int) and s not in self._sized for s in shape) > 1:
                    raise Error(f"no tensor of the file has the size {size}")
                size = -1
            tensor, axis = (None, 0) if isinstance(size, int) else self._sized[size]
            parts.append(
                np.array([size], "int64")
                if tensor is None
                else self.emit("Gather", self.emit("Shape", tensor), np.array([axis], "int64"))
            )
        return self.emit("Concat", *parts, axis=0)


def _placed(
    positions: list[int], values: Iterable[ir.Value], missing: None
) -> list[ir.Value | None]:
    found = dict(zip(positions, values))
    return [found.get(at, missing) for at in range(max(found, default=-1) + 1)]


def _number_of(fill: Value) -> np.ndarray:
    """A constant, perhaps behind the cast that a pass has put after it."""
    while fill.constant is None and fill.producer:
        fill = fill.producer.inputs[0]
    return fill.array().reshape(1)
