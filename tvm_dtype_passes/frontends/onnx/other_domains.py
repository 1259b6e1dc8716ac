"""Ops outside ONNX's own domain, whose converter's signature is the only schema that we have."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args, get_origin

import onnx

from ...errors import Error, require
from .converters import CONVERTERS


def converter_of(node: onnx.NodeProto) -> Any:
    return CONVERTERS.get(f"{node.domain}.{node.op_type}")


def convert(node: onnx.NodeProto, operands: list[Any], attributes: Mapping[str, Any]) -> Any:
    if (converter := converter_of(node)) is None:
        raise Error(f"this op of the domain {node.domain!r} is not supported")
    parameters = inspect.signature(converter).parameters.values()
    while operands and operands[-1] is None:
        operands = operands[:-1]
    _check_operands([p for p in parameters if p.kind != p.KEYWORD_ONLY], operands)
    _check_attributes({p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}, attributes)
    found = converter(*operands, **attributes)
    results = found if isinstance(found, tuple) else (found,)
    for position, name in enumerate(node.output):
        is_made = position < len(results) and results[position] is not None
        require(is_made or not name, f"its output {position}, {name!r}, is not supported")
    return results


def _check_operands(parameters: Sequence[inspect.Parameter], operands: Sequence[Any]) -> None:
    named = [p for p in parameters if p.kind != p.VAR_POSITIONAL]
    is_open = len(named) < len(parameters)
    require(is_open or len(operands) <= len(named), f"over {len(named)} inputs are not supported")
    for position, parameter in enumerate(named):
        is_given = position < len(operands) and operands[position] is not None
        is_optional = type(None) in get_args(parameter.annotation)
        require(is_given or is_optional, f"the op is not supported without its {parameter.name}")


def _check_attributes(declared: Mapping[str, inspect.Parameter], given: Mapping[str, Any]) -> None:
    for name, attribute in given.items():
        require(name in declared, f"the attribute {name!r} is not supported")
        kind = declared[name].annotation
        if get_origin(kind) is Literal:
            require(attribute in get_args(kind), f"{name}={attribute!r} is not supported")
            kind = int
        kind = kind if kind in (int, float, str) else list
        problem = f"the attribute {name!r} must be of the type {kind.__name__}"
        require(isinstance(attribute, kind), problem)
    for name, parameter in declared.items():
        is_settled = name in given or parameter.default is not parameter.empty
        require(is_settled, f"the attribute {name!r} is missing")
