"""Writes a program that `reader.py` gave, and that passes have changed, back as an ONNX model.

A node of the user's keeps its op, its name and its attributes, but for those that name a dtype.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..errors import Error
from ..frontends.onnx import graphs
from ..frontends.onnx.graphs import DTYPE_ATTRIBUTES, code_of
from ..frontends.onnx.schemas import NEWEST_OPSET, find_schema, formals
from ..gc_pause import gc_paused
from ..graph import dims
from ..graph.casts import uncast
from ..graph.program import OBJECT, Graph, Names, Node, Program, Value
from ..graph.signatures import Trait
from ..tvm_ir.writing import writable
from .op_writers import WRITERS, Operand
from .reader import Origin, function_name, opset_of
from .runtime_support import IMPLY_FLOAT32

_MODEL_FIELDS = ("ir_version", "producer_name", "producer_version", "domain", "model_version")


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
        attributes = list(f.attributes.values())
        functions[name] = ir.Function(*f.identifier(), graph=body, attributes=attributes)
    graph = writer.root(program.main, program.output_names)
    if writer.lacking:
        raise OpsetTooLow(*max(writer.lacking))
    fields = {name: getattr(old, name) for name in _MODEL_FIELDS}
    return ir.Model(graph, functions=list(functions.values()), **fields, **_notes(old))


def _notes(old: Any) -> dict[str, Any]:
    return {"doc_string": old.doc_string, "metadata_props": dict(old.metadata_props)}


class Writer:
    """Builds the new model's graphs.

    lacking: the added ops that the opset lacks, each after the first opset that has it.
    """

    def __init__(self, program: Program, old: ir.Model) -> None:
        self.opset = opset_of(old)
        self.lacking: list[tuple[int, str]] = []
        self.names = Names([*(value.name for value in program.values()), *program.output_names])
        nodes = [node for graph in graphs.graphs_of(old) for node in graph]
        self._node_names = Names(node.name for node in nodes)
        self._constant_nodes = {n.outputs[0].name: n for n in nodes if n.op_type == "Constant"}
        used = program.consumers().items()
        self._used_once = {value for value, users in used if len(users) == 1} - program.returned()
        self._written: set[ir.Node] = set()

    def root(self, graph: Graph, output_names: Sequence[str] | None) -> ir.Graph:
        """Write the main graph, whose outputs have these names, or else a function's body."""
        self._is_main = output_names is not None
        self._constants: list[ir.Node] = []
        self._initializers: list[ir.Value] = []
        self.made: ChainMap[Value, ir.Value] = ChainMap()
        self._sized: ChainMap[dims.Dim, tuple[ir.Value, int]] = ChainMap()
        self._nodes: list[ir.Node] = []
        self._subject = ""
        # An output has its name, and the tensor that it was converted from another.
        named = dict(zip(output_names or (), graph.outputs))
        displaced = (value for value in graph.values() if named.get(value.name, value) is not value)
        self._renamed = {value: self.names.free(f"{value.name}/raw") for value in displaced}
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
            is_ready = found.name == name if name else found.producer() in own
            if not is_ready or found in outputs or value.constant is not None:
                self._subject = value.name
                found = self.emit("Identity", found)
                found.name = name or found.name
            outputs.append(self._declared(found, value, before))
        nodes, self._nodes = self._nodes, outer
        self.made, self._sized = self.made.parents, self._sized.parents
        fields = {"opset_imports": dict(old.opset_imports), "name": old.name or "graph"}
        return ir.Graph(inputs, outputs, nodes=nodes, **fields, **_notes(old))

    def _new(self, value: Value) -> ir.Value:
        return self._bind(value, ir.Value(name=self._renamed.get(value, value.name)))

    def _bind(self, value: Value, written: ir.Value) -> ir.Value:
        self.made[value] = written
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int):
                self._sized.setdefault(size, (written, axis))
        return written

    def _declared(self, written: ir.Value, value: Value, old: ir.Value) -> ir.Value:
        """Give a tensor the type that the file declared, in its new dtype."""
        is_open = value.dtype == OBJECT or old.type is None
        written.type = old.type if is_open else graphs.with_elements(old.type, value.dtype)
        written.shape, written.doc_string = old.shape, old.doc_string
        written.metadata_props.update(old.metadata_props)
        written.meta.update(old.meta)
        return written

    def operand(self, value: Value) -> ir.Value:
        if value not in self.made:
            tensor = value.origin if value.dtype == OBJECT else ir.tensor(value.array())
            self.made.maps[-1][value] = self._constant(tensor, self._renamed.get(value, value.name))
        return self.made[value]

    def _constant(self, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        """Put a constant at the head of its function, where every subgraph sees it."""
        found, old = ir.Value(name=name), self._constant_nodes.pop(name, None)
        if self._is_main and old is None:
            found.const_value, found.shape = tensor, tensor.shape
            found.type = ir.TensorType(tensor.dtype)
            self._initializers.append(found)
        else:
            name = old.name if old else self._node_names.free(name)
            node = ir.node("Constant", [], {"value": tensor}, outputs=[found], name=name)
            self._constants.append(node)
        return found

    def _own(self, node: Node, origin: Origin) -> None:
        """Write one of the file's own nodes again."""
        old, given = origin.node, node.inputs[:-1] if node.op == "full" else node.inputs
        op_type = "Cast" if old.op_type == "CastLike" and len(given) == 1 else old.op_type
        attributes = {**old.attributes, **{x.name: x for x in _new_attributes(node, old, op_type)}}
        for name, region in zip(graphs.subgraphs_of(old), node.regions):
            attributes[name] = ir.AttrGraph(name, self._graph(region))
        inputs = _placed(origin.inputs, map(self.operand, given))
        if op_type == "Gemm" and len(inputs) == 2 and self.opset < 11:  # which insists on a bias
            inputs.append(self.emit("Constant", value=ir.tensor(np.zeros(1, node.output.dtype))))
        outputs = _placed(origin.outputs, map(self._new, node.outputs))
        if old.domain not in ("", "ai.onnx") or node.pinned or node.op.startswith("onnx."):
            for at, value in zip(origin.outputs, node.outputs):  # whose types nothing can infer
                self._declared(outputs[at], value, old.outputs[at])
        outputs = [ir.Value(name="") if value is None else value for value in outputs]
        name = self._node_names.free(old.name) if old in self._written and old.name else old.name
        fields = {"overload": old.overload, "outputs": outputs, "name": name, **_notes(old)}
        self._nodes.append(ir.Node(old.domain, op_type, inputs, attributes.values(), **fields))
        self._written.add(old)
        if node.kind in ("move", "elementwise") and any(v.dtype == "int64" for v in node.outputs):
            self._require_opset(op_type, [value.dtype for value in given])

    def emit(
        self, op_type: str, *inputs: Operand, dtypes: Sequence[str] = (), **attributes: object
    ) -> ir.Value:
        """Adds a node of ours. An array among the inputs becomes a constant.

        dtypes: of the inputs, where the opset may lack the op for them.
        """
        self._require_opset(op_type, dtypes)
        name = self.names.free(f"{self._subject}/{op_type}")

        def as_value(x: Operand) -> ir.Value:
            if isinstance(x, ir.Value):
                return x
            return self._constant(ir.tensor(np.asarray(x)), self.names.free(f"{name}/constant"))

        operands, result = list(map(as_value, inputs)), ir.Value(name=name)
        own = self._node_names.free(name)
        self._nodes.append(ir.node(op_type, operands, attributes, outputs=[result], name=own))
        return result

    def taken_back(self, value: Value, op_type: str) -> list[Operand]:
        """Remove our own node that gives a tensor of one use, for its operands. Else keep it."""
        written = self.operand(value)
        node, is_ours = written.producer(), value.producer and not value.producer.origin
        is_recent = is_ours and node in self._nodes[-8:]
        if is_recent and value in self._used_once and node.op_type == op_type:
            self._nodes.remove(node)
            return list(node.inputs)
        return [written]

    def _require_opset(self, op_type: str, types: Sequence[str]) -> None:
        names = [f"tensor({code_of(dtype).name.lower()})" for dtype in types if dtype != OBJECT]
        for version in range(self.opset, NEWEST_OPSET + 1):
            schema = find_schema(op_type, version)
            taken = zip(formals(schema.inputs, len(names)), names) if schema.inputs else ()
            if schema.since_version <= version and all(name in x.types for x, name in taken):
                self.lacking += [(version, op_type)] * (version > self.opset)
                return

    def sizes(self, shape: dims.Shape) -> Operand:
        """Write a shape as a tensor. A symbolic size is read off a tensor that has it."""
        if dims.is_static(shape):
            return np.array(shape, "int64")
        unknown = [size for size in shape if not isinstance(size, int) and size not in self._sized]
        if len(unknown) > 1:
            raise Error(f"no tensor of the file has the size {unknown[0]}")

        def part(size: dims.Dim) -> Operand:
            if size not in self._sized:
                return np.array([-1 if size in unknown else size], "int64")
            tensor, axis = self._sized[size]
            return self.emit("Gather", self.emit("Shape", tensor), np.array([axis], "int64"))

        return self.emit("Concat", *map(part, shape), axis=0)


def _new_attributes(node: Node, old: ir.Node, op_type: str) -> Iterator[ir.Attr]:
    """Give the attributes that follow a node's dtype or the scale of its operand."""
    dtype = node.output.dtype if node.outputs else OBJECT
    references = {name for name, attribute in old.attributes.items() if attribute.is_ref()}
    names = old.attributes.keys() & DTYPE_ATTRIBUTES if dtype in dtypes.FLOATS else set()
    names |= {"dtype"} if op_type in IMPLY_FLOAT32 and dtype in dtypes.HALVES else set()
    names = set() if node.pinned else names
    names |= {"to"} if op_type == "Cast" and dtype != OBJECT else set()
    yield from (ir.AttrInt64(name, code_of(dtype)) for name in sorted(names - references))
    if node.op == "full" and "value" not in references:
        fill = uncast(node.inputs[-1]).array().reshape(1)
        yield ir.AttrTensor("value", ir.tensor(dtypes.convert(fill, dtype)))
    epsilon = node.attrs["epsilon"] if node.has(Trait.NORM) else None
    if epsilon and epsilon != old.attributes.get_float("epsilon", float(np.float32(1e-5))):
        yield ir.AttrFloat32("epsilon", epsilon)


def _placed(positions: list[int], values: Iterable[ir.Value]) -> list[ir.Value | None]:
    found = dict(zip(positions, values))
    return [found.get(at) for at in range(max(found, default=-1) + 1)]
