"""Common ops that would be imported wrongly or not at all, written in others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import Error

aten = torch.ops.aten
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default


def decomposed(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A copy in PyTorch's core ops. A rule that returns NotImplemented leaves its op alone."""
    table = torch.export.default_decompositions()
    table.update(_RULES)
    try:
        return exported.run_decompositions(table)
    except (RuntimeError, ValueError) as error:
        raise Error(f"PyTorch cannot decompose the program: {error}") from error


def _with_alpha(combine: Callable[[Any, Any], Tensor]) -> Callable[..., Any]:
    def rule(a: Tensor, b: Any, alpha: float = 1) -> Any:
        if alpha == 1:
            return NotImplemented
        return combine(a, (b.to(torch.result_type(a, b)) if torch.is_tensor(b) else b) * alpha)

    return rule


def _in_float32(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def widened(x: Tensor, *arguments: Any) -> Tensor:
        result = rule(x.to(torch.promote_types(x.dtype, torch.float32)), *arguments)
        return result.to(x.dtype) if x.is_floating_point() else result

    return widened


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x, alpha * _expm1(x.clamp(max=0) * input_scale)) * scale


def _is_small(x: Tensor) -> Tensor:
    """Where three terms of a series beat a difference from 1."""
    return x.abs() < torch.finfo(x.dtype).eps ** (1 / 4)


def _expm1(x: Tensor) -> Tensor:
    return torch.where(_is_small(x), x * (1 + x * (1 / 2 + x / 6)), x.exp() - 1)


def _log1p(x: Tensor) -> Tensor:
    return torch.where(_is_small(x), x * (1 + x * (x / 3 - 1 / 2)), (x + 1).log())


def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return NotImplemented if dtype == x.dtype else x.to(dtype).cumsum(dim, dtype=dtype)


def _any(x: Tensor, *arguments: Any) -> Any:
    return NotImplemented if x.dtype in (torch.bool, torch.uint8) else (x != 0).any(*arguments)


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


def _attention(query: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    """PyTorch's rule, but laid out as the query is: GPT-2 goes on to take a view of it."""
    output, rest = torch._decomp.decomposition_table[_FLASH](query, *arguments, **keywords)
    if query.stride(1) < query.stride(2):
        return output.transpose(1, 2).contiguous().transpose(1, 2), rest
    return output.contiguous(), rest


_RULES = {
    _FLASH: _attention,
    **dict.fromkeys([aten.add.Tensor, aten.add.Scalar], _with_alpha(torch.add)),
    **dict.fromkeys([aten.sub.Tensor, aten.sub.Scalar], _with_alpha(torch.sub)),
    aten.elu.default: _in_float32(_elu),
    aten.expm1.default: _in_float32(_expm1),
    aten.log1p.default: _in_float32(_log1p),
    **dict.fromkeys([aten.any.default, aten.any.dim, aten.any.dims], _any),
    aten.cumsum.default: _cumsum,
    aten.upsample_nearest2d.vec: _nearest,
}
