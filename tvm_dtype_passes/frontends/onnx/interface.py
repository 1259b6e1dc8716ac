"""The model's inputs and outputs as it declares them, with the dimensions that the user fixes."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import onnx

from ...errors import Error
from ...graph import dims
from ...graph.dims import Dim, Shape
from ...graph.graph import Value
from .files import check_dtype, element_type


def unique_names(infos: Iterable[onnx.ValueInfoProto], role: str) -> list[str]:
    names = [info.name for info in infos]  # protobuf gives bytes for a name that is not UTF-8
    if len(set(names)) < len(names) or not all(name and isinstance(name, str) for name in names):
        raise Error(f"each {role} needs a name of its own, but they are {names}")
    return names


def check_output(info: onnx.ValueInfoProto, output: object) -> None:
    owner = f"the output {info.name!r}"
    if not isinstance(output, Value):
        raise Error(f"{owner} must be a tensor, not a sequence or an optional")
    check_dtype(output.dtype, owner)
    code = info.type.tensor_type.elem_type
    if code and (declared := element_type(code, owner)) != output.dtype:
        raise Error(f"{owner} is declared as {declared}, but the graph computes {output.dtype}")


def model_inputs(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int | str]]) -> list[Value]:
    constants = {tensor.name for tensor in graph.initializer}
    infos = [info for info in graph.input if info.name not in constants]
    names = unique_names(infos, "input")
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes must be a dict of shapes by input name, not {shapes!r}")
    if unknown := [name for name in shapes if name not in names]:
        raise Error(f"shapes names {unknown[0]!r}, but the inputs are {names}")

    inputs = []
    fixed: dict[dims.Symbol, Dim] = {}
    for info in infos:
        wanted = _wanted_shape(info.name, shapes[info.name]) if info.name in shapes else None
        value = _declared(info, wanted)
        if wanted is not None:
            agreed = (
                fixed.setdefault(dim, size) if dims.is_symbol(dim) else dim
                for dim, size in zip(value.shape, wanted)
            )
            if tuple(agreed) != wanted or value.rank != len(wanted):
                value.shape = dims.substitute(value.shape, fixed)
                raise Error(f"shapes gives {wanted} for the input {value}")
        inputs.append(value)
    return [Value(x.dtype, dims.substitute(x.shape, fixed), x.name) for x in inputs]


def _declared(info: onnx.ValueInfoProto, wanted: Shape | None) -> Value:
    owner = f"the input {info.name!r}"
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise Error(f"{owner} must be a tensor, but has {kind or 'no type'}")
    tensor = info.type.tensor_type
    dtype = element_type(tensor.elem_type, owner)
    if tensor.HasField("shape"):
        return Value(dtype, tuple(map(_dimension, tensor.shape.dim)), info.name)
    if wanted is None:
        raise Error(f"{owner} has no declared rank; give its shape with shapes=")
    return Value(dtype, tuple(dims.fresh() for _ in wanted), info.name)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dims.fresh() if dim.dim_param in ("", "?") else dims.symbol(str(dim.dim_param))


def _wanted_shape(name: str, shape: Sequence[int | str]) -> Shape:
    def valid(dim: object) -> bool:
        return int(dim) >= 0 if isinstance(dim, Integral) else isinstance(dim, str) and dim != ""

    if not isinstance(shape, tuple | list) or not all(map(valid, shape)):
        raise Error(f"the shape of {name!r} must be a list of sizes and names, not {shape!r}")
    return tuple(dims.symbol(dim) if isinstance(dim, str) else int(dim) for dim in shape)
