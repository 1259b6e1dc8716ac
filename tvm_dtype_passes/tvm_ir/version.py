"""Which TVM is installed, and what differs between its versions."""

import importlib
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import tvm

from ..errors import Error
from ..interrupts import Carrier

_IR_OF_RELEASE = {"0.19": "relay", "0.26": "relax", "0.27": "relax"}


def ir_of(version: str) -> str:
    """The IR that we use in this version of TVM."""
    try:
        return _IR_OF_RELEASE[".".join(version.split(".")[:2])]
    except KeyError:
        raise Error(
            f"TVM {version} is not supported: use 0.19 for Relay, or 0.26 or 0.27 for Relax"
        ) from None


IR = ir_of(tvm.__version__)

# What the installed TVM can do, for the code that has to steer round it.
COMPILES_SYMBOLIC_BFLOAT16 = INFERS_CONV_SIZES = KNOWS_RESULT_SIZES = IR == "relax"
COMPILES_BFLOAT16_PRODUCTS = IR == "relax"  # Relay's vectorized ones give zeros
KEEPS_MATCHED_TENSORS = HAS_UINT64_IMMEDIATES = not tvm.__version__.startswith("0.26")
tir: Any = importlib.import_module("tvm.tir" if IR == "relay" else "tvm.tirx")
cc = importlib.import_module("tvm.contrib.cc" if IR == "relay" else "tvm.support.cc")


def as_mapping(data: Any) -> Any:
    """A dict for Relay's `Map`, which is no `Mapping`. Anything else is returned as it is."""
    return dict(data.items()) if IR == "relay" and isinstance(data, tvm.ir.Map) else data


def name_and_type(var: Any) -> tuple[str, Any]:
    return (str(var.name_hint), var.type_annotation) if IR == "relay" else (str(var.name), var.ty)


def fields_of(attrs: Any) -> dict[str, Any]:
    """A call's attributes by name. Not `attrs.keys()`, since some kinds have no Python class."""
    if attrs is None:
        return {}
    if IR == "relay":
        return {str(f.name): getattr(attrs, f.name) for f in tvm.ir.Attrs.list_field_info(attrs)}
    return {f.name: getattr(attrs, f.name) for f in type(attrs).__tvm_ffi_type_info__.fields}


def with_fields(attrs: Any, changes: dict[str, Any]) -> Any:
    kind = str(attrs).partition("(")[0] if IR == "relay" else attrs.__tvm_ffi_type_info__.type_key
    return tvm.ir.make_node(kind, **fields_of(attrs) | changes)


_runtime = tvm.nd if IR == "relay" else tvm.runtime
Tensor = _runtime.NDArray if IR == "relay" else _runtime.Tensor


def to_tensor(array: np.ndarray) -> Any:
    """Copy an array into a TVM tensor of the same dtype."""
    return _runtime.empty(array.shape, array.dtype.name).copyfrom(array)


def to_numpy(tensor: Any) -> np.ndarray:
    """Copy a TVM tensor into an array of the same dtype; Relay hands out bfloat16 as bits."""
    return tensor.numpy().view(str(tensor.dtype))


class _Memory:
    """A tensor's bytes as NumPy's array interface, which keeps the tensor alive."""

    def __init__(self, tensor: Any) -> None:
        self.owner = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(map(int, tensor.shape)),
            "typestr": f"|V{np.dtype(str(tensor.dtype)).itemsize}",
            "data": (tensor.handle.contents.data if IR == "relay" else tensor.data_ptr(), True),
        }


def view(tensor: Any) -> np.ndarray:
    """A read-only array over a constant's memory, so that reading a module copies no weights."""
    if 0 in tensor.shape or not str(tensor.device).startswith("cpu"):
        return to_numpy(tensor)
    return np.asarray(_Memory(tensor)).view(str(tensor.dtype))


def shared_tensor(array: np.ndarray) -> Any:
    """A tensor over the memory of an array, which is contiguous and aligned."""
    return _runtime.from_dlpack(array)


def relax_constant(tensor: Any, span: Any) -> Any:
    if hasattr(tvm.ir, "GenericConst"):  # 0.27
        ty = tvm.relax.TensorType(list(tensor.shape), str(tensor.dtype))
        return tvm.ir.GenericConst(tensor, ty, span)
    return tvm.relax.Constant(tensor, None, span)


def relax_constant_data(expr: Any) -> Any:
    """The tensor in a Relax constant, or None for any other expression."""
    if hasattr(tvm.ir, "GenericConst"):
        data = expr.value if isinstance(expr, tvm.ir.GenericConst) else None
        return data if isinstance(data, tvm.runtime.Tensor) else None
    return expr.data if isinstance(expr, tvm.relax.Constant) else None


def keep_class_across_tvm(error: type[Exception]) -> None:
    """Register an exception, which Relax would otherwise turn into a RuntimeError in a pass."""
    if IR == "relax":
        import tvm_ffi

        tvm_ffi.register_error(f"tvm_dtype_passes.{error.__name__}", error)


keep_class_across_tvm(Carrier)


def from_dlpack(tensor: Any) -> np.ndarray:
    """Any library's tensor as an array of the same dtype, which may share its memory."""
    if isinstance(tensor, Tensor):
        return to_numpy(tensor)
    is_pytorch = hasattr(tensor, "detach")
    tensor = tensor.detach().contiguous() if is_pytorch else tensor
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):  # NumPy knows no bfloat16
        # PyTorch's views and mapped files are not aligned as TVM needs.
        tensor = tensor.clone() if is_pytorch else tensor
        return to_numpy(_runtime.from_dlpack(tensor))
