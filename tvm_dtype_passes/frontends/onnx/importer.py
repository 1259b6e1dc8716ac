"""The one pass over a model's nodes, which also enters subgraphs and functions."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

from ... import dtypes
from ...errors import Error, require
from ...gc_pause import gc_paused
from ...graph.builder import Builder, coming_from, constant, current
from ...graph.casts import cast
from ...graph.indexing import with_simple_sizes
from ...graph.input_shapes import Shapes
from ...graph.memory_limit import require_results_fit_memory
from ...graph.program import OBJECT, Program, Source, Value, name_values
from ...lowering.empty_tensors import without_empty_ops
from . import other_domains, schemas
from .converters import CONVERTERS, context_of
from .converters.operands import wide
from .expansion_limit import EXPANSION, LocalFunctions, call_key, limited_expansion
from .files import check_dtype, load_tensor
from .folding import fold
from .interface import checked_output, model_inputs, unique_names
from .mixed_floats import convert_mixed
from .ordering import check_nesting, in_order, names_read_by
from .schemas import Attributes
from .tracing import Imported, Trace
from .unsupported import listing_unsupported

# These turn a constant of float8, int4 and the like into a dtype that TVM has.
_DECODERS = ("Cast", "DequantizeLinear", "GatherBlockQuantized")


@gc_paused()
def import_model(
    model: onnx.ModelProto,
    path: Path | None,
    shapes: Shapes | None,
    weights: Iterable[Value] = (),
    trace: Trace | None = None,
) -> Program:
    """Convert a model to a program. `weights` are named constants that it reads and lacks."""
    if not model.graph.output:
        raise Error("the model has no graph with outputs; it is truncated, or not an ONNX model")
    if trace:
        trace.model = model
    names = unique_names(model.graph.output, "output")
    local_functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    scope = _Scope(path, local_functions, opset_of(model), trace)
    graph, is_lenient = model.graph, bool(trace)
    with (
        listing_unsupported(graph, local_functions),
        limited_expansion(graph, local_functions) as expansion,
        Builder() as builder,
    ):
        inputs = model_inputs(graph, shapes, is_lenient)
        results = scope.run_graph(graph, {x.name: x for x in (*weights, *inputs)})
        outputs = [checked_output(info, x, is_lenient) for info, x in zip(graph.output, results)]
    functions = {"main": builder.finish(inputs, outputs), **dict(reversed(expansion.loops.items()))}
    program = name_values(Program(functions, names).only("main"))  # without the unused loops
    if trace:
        trace.finish(program)
    return without_empty_ops(program)


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph or function can see.

    A name stands for a `Value`, for a list of them (a sequence), or for None (an empty optional).
    """

    path: Path | None
    local_functions: LocalFunctions
    opset: int
    trace: Trace | None
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    call_attributes: Attributes | None = None  # inside a function
    depth: int = 0

    def run_graph(self, graph: onnx.GraphProto, arguments: Mapping[str, Any]) -> list[Any]:
        if graph.sparse_initializer:
            name = graph.sparse_initializer[0].values.name
            raise Error(f"the tensor {name!r} is sparse, which is not supported")
        constants = {tensor.name: self._constant(tensor) for tensor in graph.initializer}
        inner = replace(self, values=self.values.new_child({**constants, **arguments}))
        return inner._run(graph.node, [info.name for info in graph.output])

    def _constant(self, tensor: onnx.TensorProto) -> Value:
        if self.trace and tensor.data_type == onnx.TensorProto.STRING:
            return Value(OBJECT, (), str(tensor.name), onnx.numpy_helper.to_array(tensor))
        return constant(load_tensor(tensor, self.path), name=str(tensor.name))

    def _run_subgraph(self, graph: onnx.GraphProto, *arguments: Any) -> list[Any]:
        names = [info.name for info in graph.input]
        if len(names) != len(arguments):
            raise Error(f"the subgraph has {len(names)} inputs, and needs {len(arguments)}")
        return replace(self, depth=self.depth + 1).run_graph(graph, dict(zip(names, arguments)))

    def _run_function(
        self, body: onnx.FunctionProto, operands: list[Any], given: Attributes
    ) -> list[Any]:
        inner = replace(
            self,
            opset=_opset(body, self.opset),
            values=ChainMap(dict(itertools.zip_longest(body.input, operands))),
            call_attributes={**{a.name: a for a in body.attribute_proto}, **given},
            depth=self.depth + 1,
        )
        # An op's body leaves out the optional results that were not asked for.
        computed = {*body.input, *(name for node in body.node for name in node.output)}
        return inner._run(body.node, [name if name in computed else "" for name in body.output])

    def _run(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[Any]:
        check_nesting(self.depth)
        if self.trace:
            for name, given in self.values.maps[0].items():
                self.trace.bind(name, given)
        for node in in_order(nodes):
            EXPANSION.get().visit()
            operands: list[Any] = []
            try:
                operands = self._look_up(node.input)
                with coming_from(_source(node)):
                    self._define(node.output, self._convert_or_keep_opaque(node, operands))
            except Exception as error:  # a malformed node can break any converter's assumptions
                raise Error(f"{_describe(node, operands)}: {error}") from error
        return self._look_up(outputs)

    def _look_up(self, names: Iterable[str]) -> list[Any]:
        try:
            return [self.values[name] if name else None for name in names]
        except KeyError as error:
            raise Error(f"nothing defines the tensor {error}") from None

    def _define(self, names: Sequence[str], results: Sequence[Any]) -> None:
        if any(names[len(results) :]):
            raise Error(f"the op has {len(results)} outputs here, not {len(names)}")
        for name, result in zip(names, results):
            if name in self.values.maps[0]:
                raise Error(f"the tensor {name!r} is defined twice")
            if name:
                self.values[name] = result
                if self.trace:
                    self.trace.bind(name, result)
            if isinstance(result, Value) and not result.name and self.call_attributes is None:
                result.name = str(name)

    def _convert_or_keep_opaque(self, node: onnx.NodeProto, operands: list[Any]) -> Sequence[Any]:
        if self.trace is None:
            return self._convert(node, operands)
        try:
            is_typed = not any(isinstance(x, Value) and x.dtype == OBJECT for x in operands)
            require(is_typed, "the file gives no type and shape for one of its inputs")
            return self._convert(node, operands)
        except Exception as error:  # as in `_run`
            read = {name: self.values.get(name) for name in sorted(names_read_by(node))}
            return self.trace.add_opaque(node, read, f"{_describe(node, [])}: {error}")

    def _convert(self, node: onnx.NodeProto, operands: list[Any]) -> Sequence[Any]:
        given = self._given_attributes(node)
        if body := self.local_functions.get(call_key(node)):
            return self._run_function(body, operands, given)
        for operand in operands:
            if isinstance(operand, Value) and node.op_type not in _DECODERS:
                check_dtype(operand.dtype, f"the tensor {operand.name!r}")
        start = len(current().nodes)
        if node.domain in ("", "ai.onnx"):
            results = self._convert_by_schema(node, operands, given)
        else:
            plain = {name: self._plain(attribute) for name, attribute in given.items()}
            results = other_domains.convert(node, operands, plain)
        results = [with_simple_sizes(x) if isinstance(x, Value) else x for x in results]
        require_results_fit_memory(current().nodes[start:])
        fold(current().nodes[start:])
        if self.trace:
            self.trace.note(node, Imported(operands, current().nodes[start:], results))
        return results

    def _convert_by_schema(
        self, node: onnx.NodeProto, operands: list[Any], given: Attributes
    ) -> Sequence[Any]:
        schema = schemas.find_schema(node.op_type, self.opset)
        schemas.check_operands(schema, operands)
        method = self._call_converter if schema.name in CONVERTERS else self._inline_definition
        convert = functools.partial(method, node, schema, schemas.with_defaults(schema, given))
        return convert_mixed(schema, operands, convert)

    def _call_converter(
        self, node: onnx.NodeProto, schema: OpSchema, attributes: Attributes, operands: list[Any]
    ) -> Sequence[Any]:
        converter, opset = CONVERTERS[schema.name], max(self.opset, schema.since_version)
        context = {"opset": opset, "outputs": len(node.output)}
        keywords = {name: context[name] for name in context_of(converter)}
        keywords |= {name: self._plain(attribute) for name, attribute in attributes.items()}
        keywords.pop("consumed_inputs", None)  # opset 1's hint about reusing memory
        results = converter(*operands, **keywords)
        return results if isinstance(results, tuple) else (results,)

    def _inline_definition(
        self, node: onnx.NodeProto, schema: OpSchema, attributes: Attributes, operands: list[Any]
    ) -> Sequence[Any]:
        """Use the body that ONNX defines the op by, with 16-bit floats computed in float32."""
        widened = [x if x is None else wide(x) for x in operands]
        call = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        call.attribute.extend(attributes.values())
        body = schemas.function_body(schema, call, widened)
        results = replace(self, trace=None)._run_function(body, widened, attributes)
        return [
            cast(result, dtype) if dtype in dtypes.HALVES and result is not None else result
            for result, dtype in zip(results, schemas.result_dtypes(schema, operands))
        ]

    def _given_attributes(self, node: onnx.NodeProto) -> dict[str, AttributeProto]:
        """The node's attributes, with those that refer to its function's filled in."""
        given = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                given[attribute.name] = attribute
            elif referred := (self.call_attributes or {}).get(attribute.ref_attr_name):
                given[attribute.name] = AttributeProto()
                given[attribute.name].CopyFrom(referred)
                given[attribute.name].name = attribute.name
        return given

    def _plain(self, attribute: AttributeProto) -> Any:
        """An attribute as a converter takes it. A subgraph is a function of its inputs."""
        match attribute.type:
            case AttributeProto.GRAPH:
                return functools.partial(self._run_subgraph, attribute.g)
            case AttributeProto.TENSOR:
                return load_tensor(attribute.t, self.path)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in attribute.strings]
        return helper.get_attribute_value(attribute)


def opset_of(model: onnx.ModelProto) -> int:
    return _opset(model, 1 if model.ir_version < 3 else 0)


def _opset(owner: onnx.ModelProto | onnx.FunctionProto, default: int) -> int:
    versions = (entry.version for entry in owner.opset_import if entry.domain in ("", "ai.onnx"))
    return next(versions, default)


def _source(node: onnx.NodeProto) -> Source:
    return Source(node.op_type, node.name or next(iter(node.output), ""))


def _describe(node: onnx.NodeProto, operands: Sequence[Any]) -> str:
    types = ", ".join(dict.fromkeys(x.dtype for x in operands if isinstance(x, Value)))
    return f"node {_source(node).name!r} ({node.op_type}{' of ' if types else ''}{types})"
