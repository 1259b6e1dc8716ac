"""The ops that PyTorch's ONNX exporter translates wrongly or not at all, written in others.

A rule that returns NotImplemented leaves its op to the exporter.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnxscript import opset18 as onnx_op
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...errors import Error, require
from ..onnx.converters import CONVERTERS
from .size_assumptions import assume_not_one

OPSET = 20

aten = torch.ops.aten
_REFERENCES = torch._decomp.decomposition_table  # PyTorch's own definitions of its ops
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default

_RULES: dict[Any, Callable[..., Any]] = {}
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}  # straight into ONNX
# Their translations lose all accuracy for some values, or pass over an argument.
UNTRUSTED = ("angle", "embedding_renorm", "erfc", "histc", "logcumsumexp", "special_erfcx")


def decomposed(exported: ExportedProgram) -> ExportedProgram:
    """A copy in PyTorch's core ops. Its definitions are better tested than the exporter's."""
    table = torch.export.default_decompositions()
    table.update(_RULES)
    return exported.run_decompositions(table)


def _registers(table: dict[Any, Any], *ops: Any, takes_op: bool = False) -> Callable[[Any], Any]:
    """Add a rule to a table. With `takes_op`, the op is the rule's first argument."""

    def register(rule: Any) -> Any:
        table.update({op: functools.partial(rule, op) if takes_op else rule for op in ops})
        return rule

    return register


_translates = functools.partial(_registers, TRANSLATIONS)
_decomposes = functools.partial(_registers, _RULES)
_decomposes_each = functools.partial(_registers, _RULES, takes_op=True)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _promoted(a: Any, b: Any) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both as tensors of the dtype that PyTorch computes in, and the dtype of its result."""
    dtype = torch.result_type(a, b)
    working = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype

    def converted(x: Any) -> Tensor:
        return x.to(working) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=working)

    return converted(a), converted(b), dtype


def _by_reference(is_needed: Callable[..., bool], *ops: Any) -> None:
    """Use PyTorch's definition of these ops, for the arguments that need it."""

    @_decomposes_each(*ops)
    def rule(op: Any, *arguments: Any, **keywords: Any) -> Any:
        is_symbolic = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in keywords.values())
        if is_symbolic or is_needed(*arguments):  # in ONNX a factor is a constant
            return _REFERENCES[op](*arguments, **keywords)
        return NotImplemented


# The exporter normalizes by the running statistics even where the batch's are asked for. In float64
# the next rule leads here.
_by_reference(
    lambda x, *arguments: arguments[-3] or x.dtype == torch.float64,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
)
# ONNX keeps an epsilon, a slope or a factor as float32, also for float64 and integers.
_by_reference(
    lambda x, *_: x.dtype == torch.float64 or not x.is_floating_point(),
    aten._native_batch_norm_legit_no_training.default,
    aten.addmm.default,
    aten.addmv.default,
    aten.hardtanh.default,
    aten.leaky_relu.default,
    aten.native_layer_norm.default,
)
_by_reference(lambda x: not x.is_floating_point(), aten.isinf.default, aten.isnan.default)
_by_reference(lambda *_: True, aten.copysign.Tensor, aten.copysign.Scalar)
# The exporter rounds these between their steps.
_by_reference(lambda *_: True, aten.native_group_norm.default, aten.linalg_vector_norm.default)


# Numbers. The exporter takes a Python float through float32, whatever it is meant for.


@_translates(aten.scalar_tensor.default, torch.ops.prims.scalar_tensor.default)
def _scalar(s, dtype: int = -1, layout: str = "", device: str = "", pin_memory: bool = False):  # type: ignore[no-untyped-def]
    if not isinstance(s, onnx_ir.Value):
        s = onnx_op.Constant(value=onnx_ir.tensor(np.array(s)))
    return onnx_op.Cast(s, to=onnx_ir.DataType.FLOAT if dtype == -1 else dtype)


@_translates(torch.sym_float)
def _size_as_float(size):  # type: ignore[no-untyped-def]
    return _scalar(size, onnx_ir.DataType.DOUBLE)


@_translates(operator.truediv)
def _ratio_of_sizes(a, b):  # type: ignore[no-untyped-def]
    return onnx_op.Div(_size_as_float(a), _size_as_float(b))


def _is_float(x: Any) -> bool:
    return x.dtype.is_floating_point() if isinstance(x, onnx_ir.Value) else isinstance(x, float)


def _on_sizes(onnx_name: str) -> Callable[..., Any]:
    """Arithmetic that is in float64 once a float takes part, as Python's is."""

    def translation(a, b):  # type: ignore[no-untyped-def]
        if _is_float(a) or _is_float(b):
            a, b = _size_as_float(a), _size_as_float(b)
        return getattr(onnx_op, onnx_name)(a, b)

    return translation


for _name in "add", "mod", "mul", "pow", "sub":
    TRANSLATIONS[getattr(operator, _name)] = _on_sizes(_name.title())
TRANSLATIONS |= {torch.sym_max: _on_sizes("Max"), torch.sym_min: _on_sizes("Min")}


@_translates(operator.floordiv)
def _floor_of_ratio(a, b):  # type: ignore[no-untyped-def]
    """ONNX's Div rounds towards zero, and the exporter takes it for Python's."""
    quotient = _on_sizes("Div")(a, b)
    quotient.producer().domain, quotient.producer().op_type = "python", "FloorDiv"
    return quotient


CONVERTERS["python.FloorDiv"] = lambda a, b: a // b


@_translates(round)
def _rounded_size(size, digits=None):  # type: ignore[no-untyped-def]
    require(digits is None, "a size cannot be rounded to digits")
    return onnx_op.Cast(onnx_op.Round(_size_as_float(size)), to=onnx_ir.DataType.INT64)


@_translates(torch._sym_sqrt)
def _root_of_size(size):  # type: ignore[no-untyped-def]
    return onnx_op.Sqrt(_size_as_float(size))


@_decomposes(aten.full.default)
def _full(size: Sequence[int], fill: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if dtype != torch.float64 and not isinstance(fill, torch.SymFloat):
        return NotImplemented
    return torch.scalar_tensor(fill, dtype=dtype).expand(size).contiguous()


@_decomposes(aten.full_like.default)
def _full_like(x: Tensor, fill: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return _full(x.shape, fill, dtype or x.dtype)


@_decomposes(aten.arange.start_step)
def _arange(start: Any, end: Any, step: Any = 1, dtype: Any = None, **_: Any) -> Any:
    is_whole = not any(isinstance(x, float) for x in (start, end, step))
    if dtype is None and not is_whole:
        dtype = torch.get_default_dtype()
    if dtype is None or not dtype.is_floating_point:
        return NotImplemented
    if is_whole:
        return torch.arange(start, end, step).to(dtype)
    return (torch.arange(math.ceil((end - start) / step)).double() * step + start).to(dtype)


_HAMMING_OVERLOADS = "default", "periodic", "periodic_alpha", "periodic_alpha_beta"


@_decomposes(*(getattr(aten.hamming_window, name) for name in _HAMMING_OVERLOADS))
def _hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    """Use PyTorch's coefficients. The exporter has ONNX's."""
    phases = torch.arange(length).double() * (2 * math.pi / max(length - (not periodic), 1))
    window = alpha - beta * phases.cos() if length > 1 else torch.ones(length)
    return window.to(options.get("dtype") or torch.get_default_dtype())


@_decomposes_each(aten.linspace.default)
def _linspace(op: Any, start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    """PyTorch's kernel cuts off the ends' fractions for integers, and its definition does not."""
    if options.get("dtype") and not options["dtype"].is_floating_point:
        start, end = torch.sym_int(start), torch.sym_int(end)
    return _REFERENCES[op](start, end, steps, **options)


# Arithmetic.


@_decomposes_each(aten.add.Tensor, aten.sub.Tensor)
def _add(op: Any, a: Any, b: Any, alpha: Any = 1) -> Any:
    dtype = torch.result_type(a, b)
    if dtype == torch.float64 and isinstance(alpha, float):
        return op(a, _promoted(a, b)[1] * alpha)
    return a | (b & bool(alpha)) if dtype == torch.bool else NotImplemented


@_decomposes(aten.pow.Scalar)
def _power_of_number(base: Any, x: Tensor) -> Any:
    return torch.pow(*_promoted(base, x)[:2]) if x.dtype == torch.float64 else NotImplemented


@_decomposes(aten.addbmm.default)
def _addbmm(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    """Compute as one product, which rounds once."""
    return x.addmm(a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


# Left whole. It would become an op with three results, to which the exporter gives one.
_RULES[aten.linalg_det.default] = lambda x: NotImplemented


@_decomposes(aten.sign.default)
def _sign(x: Tensor) -> Any:
    """PyTorch's sign of NaN is 0, and ONNX's is NaN."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@_decomposes(aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default)
def _whole(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


@_decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    """Divide and round exactly. The exporter rounds a float32 quotient, even of integers."""
    if rounding_mode is None:
        return torch.div(a, b)
    a, b, dtype = _promoted(a, b)
    if not dtype.is_floating_point:
        quotient = torch.ops.prims.div(*torch.broadcast_tensors(a, b))
        return quotient if rounding_mode == "trunc" else quotient - _is_past_floor(a, b).to(dtype)
    if rounding_mode == "trunc":
        return (a / b).to(dtype).trunc()
    quotient = ((a - a.fmod(b)) / b).round() - _is_past_floor(a, b).to(a.dtype)
    return torch.where(b == 0, a / b, quotient).to(dtype)


def _is_past_floor(a: Tensor, b: Tensor) -> Tensor:
    rest = a.fmod(b)
    return (rest != 0) & ((rest < 0) != (b < 0))


@_decomposes(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_divide(a: Any, b: Any) -> Tensor:
    return _divide(a, b, "floor")


def _alike(*operands: Any) -> list[Tensor]:
    """Both in the result's dtype. A remainder, unlike other ops, rounds a number to 16 bits."""
    dtype = torch.result_type(*operands)
    return [
        x.to(dtype) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=dtype) for x in operands
    ]


@_decomposes(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(a: Tensor, b: Any) -> Any:
    is_alike = torch.is_tensor(b) and a.dtype == b.dtype
    return NotImplemented if is_alike else torch.fmod(*_alike(a, b))


@_decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(a: Any, b: Any) -> Tensor:
    a, b, dtype = _promoted(*_alike(a, b))
    return torch.where(_is_past_floor(a, b), a.fmod(b) + b, a.fmod(b)).to(dtype)


def _is_small(x: Tensor) -> Tensor:
    """Where three terms of a series beat a difference from 1."""
    return x.abs() < torch.finfo(x.dtype).eps ** (1 / 4)


def _as_result(result: Tensor, x: Tensor) -> Tensor:
    return result.to(torch.result_type(x, 1.0))


@_decomposes(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    y = _widened(x)
    return _as_result(torch.where(_is_small(y), y * (1 + y * (1 / 2 + y / 6)), y.exp() - 1), x)


@_decomposes(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    y = _widened(x)
    return _as_result(torch.where(_is_small(y), y * (1 + y * (y / 3 - 1 / 2)), (y + 1).log()), x)


@_decomposes(aten.elu.default)
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    y = _widened(x)
    negative = alpha * _expm1(torch.where(y > 0, 0, y) * input_scale)
    return (torch.where(y > 0, y, negative) * scale).to(x.dtype)


@_decomposes_each(aten.log2.default, aten.log10.default)
def _logarithm(op: Any, x: Tensor) -> Tensor:
    """Compute in float64, so that a power of the base gives a whole number."""
    return _as_result(x.double().log() / math.log(2 if op is aten.log2.default else 10), x)


@_decomposes(aten.atan2.default)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """Find the angle. The exporter gives -pi for pi, and 0 for NaN."""
    y, x, dtype = _promoted(y, x) if y.is_floating_point() else _promoted(y * 1.0, x)
    height, width = y.abs(), x.abs()
    angle = torch.where(height == width, height.sign(), height / width).atan()
    angle = torch.where(_is_negative(x), math.pi - angle, angle)
    return torch.where(_is_negative(y), -angle, angle).to(dtype)


@_decomposes(aten.signbit.default, torch.ops.prims.signbit.default)
def _is_negative(x: Tensor) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0."""
    return (x < 0) | (1 / x < 0)


# Reductions and orders.


@_decomposes(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    if not x.dim():
        return x.clone()
    operands = [x, torch.full((), dim)]
    return torch.onnx.ops.symbolic("CumProd", operands, dtype=x.dtype, shape=x.shape, version=OPSET)


@_decomposes_each(aten.amax.default, aten.amin.default)
def _extreme(op: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    """List the axes, which the exporter needs."""
    if not x.dim():
        return x.clone()
    return NotImplemented if dim else op(x, list(range(x.dim())), keepdim)


@_decomposes_each(aten.max.dim, aten.min.dim)
def _extreme_with_index(op: Any, x: Tensor, *arguments: Any) -> Any:
    if not x.dim():  # the exporter would return `x` itself, and give it the result's name
        return x.clone(), torch.full((), 0)
    if x.dtype != torch.bool:
        return NotImplemented
    values, indices = op(x.int(), *arguments)
    return values.bool(), indices


@_decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def _any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Count. The exporter takes a maximum, which of no elements is not 0, and so true."""
    found = x.bool().clone() if dim == [] else x.bool().sum(dim, keepdim) > 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


@_decomposes(aten.var_mean.correction)
def _moments(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """The exporter would divide by a symbolic count in float64, whatever the dtype of the sum."""
    axes = dim or list(range(x.dim()))
    if all(isinstance(x.shape[axis], int) for axis in axes) and (correction or 0) <= 1:
        return NotImplemented
    return x.var(axes, correction=correction, keepdim=keepdim), x.mean(axes, keepdim)


@_decomposes(aten.var.correction)
def _variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """PyTorch divides by 0 where the correction passes the count, and the exporter by less."""
    if correction is None or correction <= 1:
        return NotImplemented
    count = torch.ones_like(x, dtype=torch.int64).sum(dim, keepdim).double()
    spread = _widened(x).var(dim, correction=0, keepdim=keepdim)
    return (spread * count / (count - correction).clamp(min=0)).to(x.dtype)


@_decomposes(aten.sort.stable)
def _stable_sort(x: Tensor, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    return x.sort(dim, descending)  # ONNX's order is always stable


@_decomposes(aten.median.dim)
def _median_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    middle = x.argsort(dim).narrow(dim, (x.shape[dim] - 1) // 2, 1)
    has_nan, first_nan = x.isnan().int().max(dim, keepdim=True)
    index = torch.where(has_nan > 0, first_nan, middle)
    return tuple(y if keepdim else y.squeeze(dim) for y in (x.gather(dim, index), index))


@_decomposes(aten.median.default)
def _median(x: Tensor) -> Tensor:
    return _median_along(x.flatten(), 0)[0]


# Layouts and indices.


@_decomposes(aten.squeeze.dims)
def _squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    dropped = {axis % max(x.dim(), 1) for axis in axes}
    ones = {axis for axis in dropped if x.dim() and statically_known_true(x.shape[axis] == 1)}
    assume_not_one(*(size for axis, size in enumerate(x.shape) if axis in dropped - ones))
    return x.view([size for axis, size in enumerate(x.shape) if axis not in ones])


@_decomposes(aten.copy.default)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    return NotImplemented if source.shape == x.shape else aten.copy(x, source.expand(x.shape))


@_decomposes(aten.slice.Tensor)
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """A table cut to a symbolic length. ONNX's Slice would hide a length that passes its end."""
    size, start = x.shape[dim], 0 if start is None else start
    is_cut = isinstance(size, int) and isinstance(end, torch.SymInt) and step == 1
    if not is_cut or not all(map(statically_known_true, (start >= 0, end >= start, size >= end))):
        return NotImplemented
    shape = list(x.shape)
    shape[dim] = end - start
    operands = [x, *(torch.full([1], number) for number in (start, end, dim))]
    cut = torch.onnx.ops.symbolic("Slice", operands, dtype=x.dtype, shape=shape, version=OPSET)
    return torch.stack([x.new_zeros(shape), cut])[1]  # fails to run unless the two sizes agree


def _strided_places(x: Tensor, size: Any, stride: Any, offset: Any) -> tuple[Tensor, Tensor]:
    """Put `x` in the order of its memory, and find where in that the elements of a view lie."""
    stored = x.permute(x.dim_order())
    start = 0 if offset is None else offset - x.storage_offset()
    last = start + sum((count - 1) * step for count, step in zip(size, stride))
    if not stored.is_contiguous() or start < 0 or last >= x.numel():
        raise Error("as_strided reads memory outside its tensor; make that contiguous")
    places = torch.full((), start)
    for count, step in zip(size, stride):
        places = places[..., None] + torch.arange(count) * step
    return stored, places.flatten()


@_decomposes(aten.as_strided.default)
def _as_strided(x: Tensor, size: Any, stride: Any, offset: Any = None) -> Any:
    """Strides are about memory, and the exporter takes `x` for all of it, in row-major order."""
    stored, places = _strided_places(x, size, stride, offset)
    return stored.flatten()[places].view(size)


@_decomposes(aten.as_strided_scatter.default)
def _write_strided(x: Tensor, source: Tensor, size: Any, stride: Any, offset: Any = None) -> Tensor:
    stored, places = _strided_places(x, size, stride, offset)
    written = stored.flatten().scatter(0, places, source.flatten()).view(stored.shape)
    return written.permute(np.argsort(x.dim_order()).tolist())


@_decomposes(aten.diagonal_scatter.default)
def _write_diagonal(x: Tensor, source: Tensor, offset: int = 0, a: int = 0, b: int = 1) -> Tensor:
    matrices = x.movedim((a, b), (-2, -1))
    rows, columns = map(torch.arange, matrices.shape[-2:])
    is_on_it = columns - rows[:, None] == offset
    written = torch.where(is_on_it, _in_rows(source, max(-offset, 0), rows.shape[0]), matrices)
    return written.movedim((-2, -1), (a, b)).contiguous()


def _in_rows(diagonal: Tensor, first: int, count: int) -> Tensor:
    """A column of `count` rows, which has the diagonal's elements from the row `first` on."""
    padded = aten.constant_pad_nd(diagonal, (first, count))
    return padded.index_select(-1, torch.arange(count))[..., None]


@_decomposes(aten.unfold_backward.default)
def _write_windows(windows: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Any:
    """A write through `unfold` becomes this op, which gives 0 where no window lies."""
    if size != step or not statically_known_true(shape[dim] % size == 0):
        raise Error("PyTorch exports a write through unfold wrongly, unless it tiles the axis")
    return NotImplemented


@_decomposes(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def _under(indices: Tensor, source: Tensor) -> Tensor:
    """Cut a scatter's source to its indices, than which PyTorch lets it be larger."""
    return source[tuple(map(slice, indices.shape))] if source.dim() else source


@_decomposes_each(aten.scatter.src, aten.scatter_add.default)
def _scatter(op: Any, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Any:
    if statically_known_true(source.numel() == indices.numel()):
        return NotImplemented
    return op(x, dim, indices, _under(indices, source))


@_decomposes(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Any:
    """The exporter takes a mean for an assignment, and starts a maximum above -inf."""
    is_whole = statically_known_true(source.numel() == indices.numel())
    if include_self and reduce != "mean" and is_whole:
        return NotImplemented
    source = _under(indices, source)
    if not include_self:
        neutral = {"sum": 0, "mean": 0, "prod": 1}
        x = x.scatter(dim, indices, neutral.get(reduce, source))
    if reduce != "mean":
        return x.scatter_reduce(dim, indices, source, reduce)
    ones = torch.ones_like(indices)
    counts = torch.full(x.shape, int(include_self)).scatter_add(dim, indices, ones)
    rounding = None if x.is_floating_point() else "floor"
    total = x.scatter_add(dim, indices, source)
    return total.div(counts.clamp(min=1), rounding_mode=rounding).to(x.dtype)


@_decomposes(aten.index_put.default)
def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """One value through a mask needs no size that depends on the data."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) > 1 or given[0][1].dtype != torch.bool or values.numel() != 1:
        return NotImplemented
    (axis, mask), value = given[0], values.reshape(()).to(x.dtype)
    mask = mask.reshape(*mask.shape, *[1] * (x.dim() - axis - mask.dim()))
    return torch.where(mask, x + value if accumulate else value, x)


# Windows.


@_decomposes_each(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _average_pool(
    op: Any,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    """Apply `divisor_override`, which the exporter ignores."""
    if divisor is None:
        return NotImplemented
    rank = 2 if op is aten.avg_pool2d.default else 3
    given = kernel, stride or kernel, padding
    kernel, stride, padding = (list(y) * (rank // len(y)) for y in given)
    sums = op(_widened(x), kernel, stride, padding, ceil_mode, False)
    for axis in range(-rank, 0):
        starts = torch.arange(sums.shape[axis]) * stride[axis] - padding[axis]
        counts = (starts + kernel[axis]).clamp(max=x.shape[axis]) - starts.clamp(min=0)
        sums = sums * counts.view(-1, *[1] * (-axis - 1))
    return (sums / divisor).to(x.dtype)


@_decomposes(aten._adaptive_avg_pool2d.default)
def _adaptive_average_pool_2d(x: Tensor, sizes: Sequence[int]) -> Any:
    """Pool a symbolic size by masks. The exporter's windows would suit only the example's."""
    pairs = zip(x.shape[-2:], sizes)
    if all(type(a) is type(b) is int or statically_known_true(a == b) for a, b in pairs):
        return NotImplemented
    y = _widened(x)
    for count in reversed(sizes):  # each turn pools the last axis, and swaps the two
        if not statically_known_true(count == (size := y.shape[-1])):
            window, place = torch.arange(count)[:, None], torch.arange(size)
            inside = ((place + 1) * count > window * size) & (place * count < (window + 1) * size)
            y = torch.where(inside, y[..., None, :], 0).sum(-1) / inside.sum(-1)
        y = y.mT
    return y.to(x.dtype).contiguous()


@_decomposes(aten._adaptive_avg_pool3d.default)
def _adaptive_average_pool_3d(x: Tensor, sizes: Sequence[int]) -> Tensor:
    planes = aten._adaptive_avg_pool2d(_widened(x).flatten(0, -3), sizes[1:])
    area = sizes[1] * sizes[2]
    columns = aten._adaptive_avg_pool2d(planes.reshape(-1, x.shape[-3], area), (sizes[0], area))
    return columns.reshape(*x.shape[:-3], *sizes).to(x.dtype)


@_decomposes(aten.upsample_nearest2d.vec)
def _nearest(x: Tensor, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> Tensor:
    for axis, size in enumerate(x.shape[2:]):
        if factors and factors[axis] % 1 == 0:  # this keeps a symbolic size simple
            x = x.repeat_interleave(int(factors[axis]), axis + 2)
            continue
        if not isinstance(size, int):
            raise Error("a nearest resize of a symbolic size needs a whole scale_factor")
        count = int(size * factors[axis]) if factors else (sizes or ())[axis]
        if factors and count in (size, 2 * size):  # some of PyTorch's kernels then ignore it
            raise Error(f"a scale_factor of {factors[axis]} is ambiguous on {size}: give the size")
        places = torch.arange(count) * (1 / factors[axis] if factors else size / count)
        x = x.index_select(axis + 2, places.long().clamp(max=size - 1))
    return x


@_decomposes(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec)
@_decomposes(aten.upsample_trilinear3d.vec)
def _linear(x: Tensor, sizes: Any, align_corners: bool, factors: Any) -> Any:
    """PyTorch leaves alone an axis whose size stays, whatever its factor."""
    if x.dim() == 4 and all(factor % 1 == 0 for factor in factors or ()):
        return NotImplemented
    # A fraction would reach ONNX as float32, which can change the size.
    counts = sizes or [torch.sym_int(size * factor) for size, factor in zip(x.shape[2:], factors)]
    if align_corners:  # which divides by one less
        assume_not_one(*counts)
    scales = list(factors or [None] * len(counts))
    for axis, factor in enumerate(factors or ()):
        if 1 < factor < 2:  # this has no branch, since a size may be symbolic
            grows = torch.sym_min(counts[axis] - x.shape[axis + 2], 1)
            scales[axis] = factor * grows + (1 - grows)
    return torch._decomp.decompositions._upsample_linear(x, counts, align_corners, scales)


@_decomposes(aten.upsample_bicubic2d.vec)
def _cubic(x: Tensor, sizes: Any, align_corners: bool, factors: Any) -> Tensor:
    y = torch._decomp.decompositions.upsample_bicubic2d_vec(x, sizes, align_corners, factors)
    if align_corners:
        assume_not_one(*y.shape[2:])
    return y


@_decomposes(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)
def _antialiased(x: Tensor, sizes: Sequence[int], align_corners: bool, *factors: Any) -> Any:
    if align_corners or any(f and f * a != b for f, a, b in zip(factors, x.shape[2:], sizes)):
        raise Error("an antialiased resize needs align_corners=False, and a size or an exact scale")
    return NotImplemented


@_decomposes(_FLASH)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any
) -> tuple[Tensor, Tensor]:
    """PyTorch's rule, but laid out as the query is: GPT-2 goes on to take a view of it."""
    output, rest = _REFERENCES[_FLASH](*map(_widened, (query, key, value)), *arguments, **keywords)
    if output.dtype != query.dtype:  # the kernel's own rounding, and not a cast of the model's
        output = torch.ops.prims.convert_element_type(output, query.dtype)
    if query.stride(1) < query.stride(2):
        return output.transpose(1, 2).contiguous().transpose(1, 2), rest
    return output.contiguous(), rest
