"""Runs a `torch.export` program in PyTorch, so that `check` can see our import's faults."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only, tree_unflatten

from ...errors import require
from ...graph.program import Node, Runtime
from .precision import HALVES
from .size_assumptions import user_inputs


def runtimes_of(exported: ExportedProgram, inputs: list[str]) -> tuple[Runtime, ...]:
    """List three readings of the program, which takes the tensors that we call `inputs`.

    Its graph does not tell which casts to 16 bits round in our import: none, weights', or all.
    """
    checksums = _checksums(exported)

    def run(rounds: Callable[[Any], bool], feeds: dict[str, np.ndarray], _: list[Node]) -> Any:
        require(_checksums(exported) == checksums, "its weights have changed since it was compiled")
        tensors = (torch.from_numpy(np.array(feeds[name])) for name in inputs)
        leaves = [x.value if hasattr(x, "value") else next(tensors) for x in user_inputs(exported)]
        arguments, keywords = tree_unflatten(leaves, exported.call_spec.in_spec)
        module = _module_for_any_dtypes(exported)
        with torch.no_grad(), _InFloat32(rounds):
            results = module(*arguments, **keywords)
        return [np.asarray(_wide(x)) for x in tree_leaves(results) if x is not None]

    readings = (lambda x: False), (lambda x: isinstance(x, torch.nn.Parameter)), (lambda x: True)
    return tuple(Runtime("PyTorch", functools.partial(run, rounds)) for rounds in readings)


def _checksums(exported: ExportedProgram) -> list[int]:
    """Hash the weights, which the program shares with a network that may go on being trained."""
    stored = [*exported.state_dict.values(), *exported.constants.values()]
    tensors = (x.detach().cpu() for x in stored if torch.is_tensor(x) and x.numel())
    flat = (x.contiguous().view(-1) for x in tensors)
    return [zlib.crc32(x.clone().view(torch.uint8).numpy().data) for x in flat]


def _module_for_any_dtypes(exported: ExportedProgram) -> Any:
    autocast = torch.ops.higher_order.wrap_with_autocast
    if any(node.target is autocast and node.args[2] for node in exported.graph.nodes):
        exported = exported.run_decompositions({})  # this writes out the casts of each region
    module = exported.module()
    assertion = torch.ops.aten._assert_tensor_metadata.default
    for node in module.graph.find_nodes(op="call_function", target=assertion):
        module.graph.erase_node(node)  # it insists on the old dtypes
    module.recompile()
    return module


def _wide(item: Any) -> Any:
    if isinstance(item, torch.dtype):
        return torch.float32 if item in HALVES else item
    return item.float() if torch.is_tensor(item) and item.dtype in HALVES else item


class _InFloat32(torch.overrides.TorchFunctionMode):
    """Gives ops float32 for 16 bits. One that names a dtype rounds, if its operand `rounds`."""

    def __init__(self, rounds: Callable[[Any], bool]) -> None:
        super().__init__()
        self._rounds = rounds

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        named = [x for x in tree_leaves(given) if isinstance(x, torch.dtype) and x in HALVES]
        is_rounded = bool(named) and self._rounds(next(iter(args), None))
        args, kwargs = tree_map(_wide, given)
        result = function(*args, **kwargs)
        if is_rounded:
            return tree_map_only(torch.Tensor, lambda x: x.to(named[0]).float(), result)
        return result
