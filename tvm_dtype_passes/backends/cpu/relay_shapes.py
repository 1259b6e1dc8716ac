"""Shape functions for Relay's VM: those that TVM 0.19 lacks, a safer one, and quicker ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tvm import relay, te, tir, topi
from tvm.relay.backend.te_compiler import get_valid_implementations
from tvm.relay.op._reduce import reduce_shape_func
from tvm.relay.op._tensor import elemwise_shape_func
from tvm.relay.op._transform import reshape_shape_func, where_shape_func
from tvm.target import Target

# Ops that are lowered to others before shapes matter (layer_norm, qnn.*) need no entry.
_SHAPE_OF_FIRST_INPUT = (
    *("abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "isfinite"),
    *("isinf", "isnan", "log10", "sign", "sin", "sinh", "trunc", "reinterpret", "trilu", "reverse"),
    *("fixed_point_multiply", "fixed_point_multiply_per_axis", "matrix_set_diag", "nn.lrn"),
    *("nn.log_softmax", "reverse_sequence", "sequence_mask", "annotation.stop_fusion"),
)
_SHAPE_OF_COMPUTE = (
    *(f"nn.adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)),
    *(f"nn.{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 3)),
    *("einsum", "image.resize3d", "nn.conv3d_transpose", "nn.depth_to_space", "nn.space_to_depth"),
    *("nn.upsampling", "nn.upsampling3d", "slice_like"),
)


def missing_attributes() -> Iterator[tuple[str, str, Any]]:
    """The op attributes to set, as (op, key, value)."""
    functions: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_SHAPE_OF_FIRST_INPUT, elemwise_shape_func),
        **{name: partial(_shape_of_compute, name) for name in _SHAPE_OF_COMPUTE},
        "any": reduce_shape_func,
    }
    for name, function in functions.items():
        if relay.op.get(name).get_attr("FShapeFunc") is None:
            yield name, "FShapeFunc", function
            yield name, "TShapeDataDependent", [tir.IntImm("int32", 0)]
    yield "where", "FShapeFunc", _shape_of_broadcast
    # Each kernel's stand-in has these two, and TVM parses the source of its own at every use.
    yield "dyn.zeros", "FShapeFunc", lambda _, sizes, __: [topi.cast(sizes[0], "int64")]
    yield "reshape", "FShapeFunc", _shape_of_reshape
    # A stand-in ignores its operands, and it is quicker to be given them than their shapes.
    yield "cast_like", "TShapeDataDependent", [tir.IntImm("int32", flag) for flag in (0, 1)]


def _shape_of_broadcast(attrs: Any, shapes: Any, ranks: Any) -> list[Any]:
    """Broadcast shapes. TVM's own takes the largest size, which is wrong for an empty tensor."""
    sizes = [tir.const(1, "int64")] * int(ranks[0])
    for shape in shapes:
        rank = int(shape.shape[0]) if shape.shape else 0
        for axis, place in enumerate(range(len(sizes) - rank, len(sizes))):
            sizes[place] = tir.Select(shape[axis] == 1, sizes[place], shape[axis])
    return [_as_tensor(sizes)] if sizes else where_shape_func(attrs, shapes, ranks)


def _shape_of_reshape(attrs: Any, shapes: Any, ranks: Any) -> list[Any]:
    codes = [int(code) for code in attrs.newshape]
    if min(codes, default=-1) < 0 or attrs.allowzero:
        return reshape_shape_func(attrs, shapes, ranks)
    return [_as_tensor([code or shapes[0](axis) for axis, code in enumerate(codes)])]


def _as_tensor(sizes: list[Any]) -> Any:
    def element(axis: Any) -> Any:
        value = tir.const(0, "int64")
        for index, size in enumerate(sizes):
            size = tir.const(size) if isinstance(size, int) else size
            value = tir.Select(axis == index, size.astype("int64"), value)
        return value

    return te.compute((len(sizes),), element, name="shape")


def _shape_of_compute(name: str, attrs: Any, shapes: Any, _ranks: Any) -> list[Any]:
    """Run the op's own compute on symbolic inputs, and read the shape of its result."""
    sizes = [[te.size_var("size") for _ in range(int(shape.shape[0]))] for shape in shapes]
    inputs = [te.placeholder(shape) for shape in sizes]
    types = relay.TensorType(sizes[0])
    op = relay.op.get(name)
    implementation = get_valid_implementations(op, attrs, inputs, types, Target("llvm"))[0]
    (result,) = implementation.compute(attrs, inputs, types)
    actual = {
        size: shape[axis].astype(size.dtype)
        for shape, variables in zip(shapes, sizes)
        for axis, size in enumerate(variables)
    }
    return [_as_tensor([tir.stmt_functor.substitute(size, actual) for size in result.shape])]
