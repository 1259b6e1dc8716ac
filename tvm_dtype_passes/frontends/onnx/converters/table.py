"""The table of converters."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Converter: TypeAlias = Callable[..., Any]
_C = TypeVar("_C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}


def in_microsoft(*op_types: str) -> Callable[[_C], _C]:
    """Register ONNX Runtime's own ops. onnx has no schema of them, so the signature is one."""
    return converts(*(f"com.microsoft.{name}" for name in op_types))


def converts(*op_types: str) -> Callable[[_C], _C]:
    def register(converter: _C) -> _C:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


@functools.cache
def context_of(converter: Converter) -> set[str]:
    """What a converter asks for beside the node's attributes, by having such a parameter.

    opset: the version in force. outputs: how many the node has.
    """
    return {"opset", "outputs"} & inspect.signature(converter).parameters.keys()
