"""What a model may come as: an ONNX file or proto, a PyTorch export, or a TVM module."""

import importlib.util
import os
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import onnx
import tvm

from .. import tvm_ir
from ..errors import Error
from ..graph.input_shapes import Shapes
from ..graph.memory_limit import require_fits_memory, require_results_fit_memory
from ..graph.program import Program
from ..interrupts import interrupts_kept
from ..lowering.small_indices import with_small_indices
from ..passes.fix_shapes import fix_shapes
from ..tvm_ir.version import IR
from ..tvm_ir.writing import writable
from . import onnx as onnx_frontend

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Source: TypeAlias = Union[str, os.PathLike[str], onnx.ModelProto, tvm.IRModule, "ExportedProgram"]


@interrupts_kept()
def from_onnx(
    path_or_proto: str | os.PathLike[str] | onnx.ModelProto, shapes: Shapes | None = None
) -> tvm.IRModule:
    """An ONNX model in the installed TVM's IR, with its own dtypes and its input and output names.

    shapes: `{input: shape}` or `{dimension: size}`. Without it, symbolic dimensions stay symbolic.
    """
    if not isinstance(path_or_proto, str | os.PathLike | onnx.ModelProto):
        raise _not_a_model(path_or_proto, "an ONNX path or ModelProto")
    return _as_module(onnx_frontend.read(path_or_proto, shapes))


@interrupts_kept()
def from_exported_program(program: Any) -> tvm.IRModule:
    """What `torch.export.export` returns, in the installed TVM's IR, with its own dtypes."""
    if not _is_exported_program(program):
        raise _not_a_model(program, "an ExportedProgram")
    return _as_module(_read_exported_program(program, None))


def _as_module(program: Program) -> tvm.IRModule:
    return tvm_ir.write(with_small_indices(writable(program, tvm_ir.can_write)))


def read(source: Any, shapes: Shapes | None = None, entry: str | None = None) -> Program:
    if isinstance(source, Program):  # the command line has read it, for its inputs' names
        return fix_shapes(source, shapes)
    if isinstance(source, str | os.PathLike | onnx.ModelProto):
        return onnx_frontend.read(source, shapes)
    if _is_exported_program(source):
        return _read_exported_program(source, shapes)
    if not isinstance(source, tvm.IRModule):
        kinds = "an ONNX path or ModelProto, an IRModule or an ExportedProgram"
        raise _not_a_model(source, kinds)
    program = tvm_ir.read(source, with_sizes=True)
    if not program.functions:
        raise Error(f"the module has no {IR.title()} function")
    program = fix_shapes(program, shapes, entry)
    for value in program.inputs():
        require_fits_memory(value)
    require_results_fit_memory(program.walk())
    return program


def _read_exported_program(program: Any, shapes: Shapes | None) -> Program:
    if not importlib.util.find_spec("onnxscript"):
        raise Error("importing a torch.export program needs onnxscript: pip install onnxscript")
    from . import torch as torch_frontend

    return torch_frontend.read(program, shapes)


def _not_a_model(source: Any, expected: str) -> Error:
    hints = {
        "forward": "; pass what torch.export.export makes of it",
        "model_proto": "; pass its model_proto",
    }
    hint = next((hint for trait, hint in hints.items() if hasattr(source, trait)), "")
    return Error(f"expected {expected}, not {type(source).__name__}{hint}")


def _is_exported_program(source: Any) -> bool:
    return type(source).__name__ == "ExportedProgram"  # torch may not be installed
