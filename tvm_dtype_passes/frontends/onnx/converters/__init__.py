"""One function for each ONNX op, by family.

A converter takes the node's inputs by position, with None for one that is left out, and its
attributes by name, with the defaults of the model's opset filled in. An attribute that a later
opset turned into an input therefore arrives in the same parameter. It returns one result, or a
tuple of them. An op without a converter is inlined from ONNX's definition of it, if it has one.
"""

from . import (  # noqa: F401 (each registers its ops)
    arithmetic,
    control,
    convolutions,
    creation,
    gathering,
    layout,
    matmul,
    microsoft,
    norms,
    quantization,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    signals,
)
from .table import CONVERTERS, context_of

__all__ = ["CONVERTERS", "context_of"]
