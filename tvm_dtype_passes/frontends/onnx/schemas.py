"""What ONNX's own definition of an op says: defaults, valid operands, and perhaps a body."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

from ... import dtypes
from ...errors import Error, require
from ...graph.program import Value

Attributes: TypeAlias = Mapping[str, AttributeProto]

_REQUIRED = OpSchema.FormalParameterOption.Single
NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())
# ONNX Runtime's optimizer writes this into the default domain.
_ALIASES = {"SimplifiedLayerNormalization": "RMSNormalization"}


@functools.cache
def find_schema(op_type: str, opset: int) -> OpSchema:
    """Find an op's schema. One newer than the opset, as optimizers write them, has its first."""
    if not 0 < opset <= NEWEST_OPSET:
        raise Error(f"the opset is {opset}, and those from 1 to {NEWEST_OPSET} are supported")
    op_type = _ALIASES.get(op_type, op_type)
    for version in range(opset, NEWEST_OPSET + 1):
        if onnx.defs.has(op_type, version):
            return onnx.defs.get_schema(op_type, version)
    raise Error("ONNX has no such op")


def with_defaults(schema: OpSchema, given: Attributes) -> dict[str, AttributeProto]:
    declared: dict[str, Any] = schema.attributes  # onnx's stubs leave out the members of a type
    for name, attribute in given.items():
        require(name in declared, f"the attribute {name!r} is unknown")
        if attribute.type != int(declared[name].type):
            raise Error(f"the attribute {name!r} must be of the type {declared[name].type.name}")
    if missing := [name for name in declared if declared[name].required and name not in given]:
        raise Error(f"the attribute {missing[0]!r} is missing")
    defaults = {name: a.default_value for name, a in declared.items() if a.default_value.name}
    blank = {name for name, a in given.items() if a.type == AttributeProto.STRING and not a.s}
    return {**defaults, **given} | {name: defaults[name] for name in blank & defaults.keys()}


def check_operands(schema: OpSchema, operands: Sequence[Any]) -> None:
    """Check the count, and the kind of each dtype: exporters use widths that ONNX does not list."""
    if not schema.min_input <= len(operands) <= schema.max_input:
        raise Error(f"the op cannot have {len(operands)} inputs")
    newest = formals(find_schema(schema.name, NEWEST_OPSET).inputs, len(operands))
    for formal, widest, x in zip(formals(schema.inputs, len(operands)), newest, operands):
        if x is None and formal.option == _REQUIRED:
            raise Error(f"the input {formal.name} is missing")
        if isinstance(x, Value) and x.dtype in dtypes.ALL:
            kind = "float" if dtypes.is_float(x.dtype) else "bool" if x.dtype == "bool" else "int"
            if not any(kind in name for name in (*formal.types, *widest.types)):
                raise Error(f"the input {formal.name} cannot be {x}")


def formals(declared: Sequence[Any], count: int) -> list[Any]:
    """The parameter for each of `count` positions. The last one may be variadic."""
    return [declared[min(position, len(declared) - 1)] for position in range(count)]


def has_body(schema: Any) -> bool:  # onnx's stubs leave out a schema's functions
    return schema.has_function or schema.has_context_dependent_function


def function_body(schema: Any, node: onnx.NodeProto, operands: Sequence[Any]) -> onnx.FunctionProto:
    """Write the op in terms of others."""
    require(has_body(schema), "the op is not supported")
    if schema.has_function:
        body = schema.get_function_with_opset_version(schema.function_opset_versions[0])
    else:
        body = schema.get_context_dependent_function_with_opset_version(
            schema.context_dependent_function_opset_versions[0],
            node.SerializeToString(),
            [_type_proto(x).SerializeToString() for x in operands],
        )
    require(body, "the op is not supported with these inputs and attributes")
    return onnx.FunctionProto.FromString(body)


def _type_proto(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else None for dim in x.shape]
    code = helper.np_dtype_to_tensor_dtype(dtypes.convert(0, x.dtype).dtype)
    return helper.make_tensor_type_proto(code, shape)


def result_dtypes(schema: OpSchema, operands: Sequence[Any]) -> list[str]:
    """Give each result the dtype of the operand that shares its type parameter, or the first."""
    given = ((formal, x) for formal, x in zip(schema.inputs, operands) if x is not None)
    bound = {formal.type_str: x.dtype for formal, x in given}
    return [bound.get(formal.type_str, operands[0].dtype) for formal in schema.outputs]
