"""The model's inputs and outputs as it declares them, with the dimensions that the user fixes."""

from collections.abc import Iterable

import numpy as np
import onnx

from ... import dtypes
from ...errors import Error, option_text
from ...graph import dims
from ...graph.builder import constant, op
from ...graph.dims import Dim, Shape
from ...graph.input_shapes import Shapes, fixed_sizes, wanted_shapes
from ...graph.memory_limit import require_fits_memory
from ...graph.program import OBJECT, Value
from .files import check_dtype, element_type
from .mixed_floats import is_half_and_float32


def unique_names(infos: Iterable[onnx.ValueInfoProto], role: str) -> list[str]:
    names = [info.name for info in infos]  # protobuf gives bytes for a name that is not UTF-8
    if len(set(names)) < len(names) or not all(name and isinstance(name, str) for name in names):
        raise Error(f"each {role} needs a name of its own, but they are {names}")
    return names


def checked_output(info: onnx.ValueInfoProto, output: object, is_lenient: bool) -> Value:
    """Check an output's type. If `is_lenient`, nothing is compiled, and any type will do."""
    owner = f"the output {info.name!r}"
    if is_lenient and isinstance(output, list):  # what is returned of a sequence is its elements
        flat = [op.reshape(x, shape=(dims.size(x.shape),)) for x in output]
        return op.concat(*flat, axis=0) if flat else constant(np.zeros(0, "float32"))
    if is_lenient and (not isinstance(output, Value) or output.dtype not in dtypes.ALL):
        return output if isinstance(output, Value) else constant(np.zeros(0, "float32"))
    if not isinstance(output, Value):
        raise Error(f"{owner} must be a tensor, not a sequence or an optional")
    check_dtype(output.dtype, owner)
    require_fits_memory(output)
    code = info.type.tensor_type.elem_type
    declared = element_type(code, owner) if code else output.dtype
    if is_half_and_float32(output.dtype, declared):  # a converter changed only one of the two
        return op.cast(output, dtype=declared)
    if output.dtype != declared:
        raise Error(f"{owner} is declared as {declared}, but the graph computes {output.dtype}")
    return output


def model_inputs(graph: onnx.GraphProto, shapes: Shapes | None, is_lenient: bool) -> list[Value]:
    constants = {tensor.name for tensor in graph.initializer}
    infos = [info for info in graph.input if info.name not in constants]
    unique_names(infos, "input")
    declared = {i.name: tuple(map(_dimension, i.type.tensor_type.shape.dim)) for i in infos}
    wanted, named = wanted_shapes(shapes, declared.items())

    def declared_input(info: onnx.ValueInfoProto) -> Value:
        try:
            return declared_value(info, wanted.get(info.name))
        except Error:
            if not is_lenient:
                raise
            return Value(OBJECT, (), info.name)

    inputs = list(map(declared_input, infos))
    fixed = fixed_sizes(inputs, wanted, named)
    inputs = [Value(x.dtype, dims.substitute(x.shape, fixed), x.name) for x in inputs]
    for value in inputs:
        require_fits_memory(value)
    return inputs


def declared_value(info: onnx.ValueInfoProto, wanted: Shape | None) -> Value:
    owner = f"the input {info.name!r}"
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise Error(f"{owner} must be a tensor, but has {kind or 'no type'}")
    tensor = info.type.tensor_type
    dtype = element_type(tensor.elem_type, owner)
    if tensor.HasField("shape"):
        return Value(dtype, tuple(map(_dimension, tensor.shape.dim)), info.name)
    problem = f"{owner} has no declared rank; give its shape with {option_text('shapes=')}"
    if wanted is None:
        raise Error(problem, "shapes")
    return Value(dtype, tuple(dims.fresh() for _ in wanted), info.name)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dims.fresh() if dim.dim_param in ("", "?") else dims.symbol(str(dim.dim_param))
