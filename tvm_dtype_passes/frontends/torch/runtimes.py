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

_HALVES = (torch.float16, torch.bfloat16)


def runtimes_of(exported: ExportedProgram, inputs: list[str]) -> tuple[Runtime, ...]:
    """Which casts to 16 bits round in our import cannot be told in PyTorch's graph, so three
    readings are tried: none does, those of weights do, or all do.

    `inputs` are our names for the tensors that it takes."""
    checksums = _checksums(exported)

    def run(
        rounds: Callable[[Any], bool], feeds: dict[str, np.ndarray], _: list[Node]
    ) -> list[np.ndarray]:
        require(_checksums(exported) == checksums, "its weights have changed since it was compiled")
        tensors = (torch.from_numpy(np.array(feeds[name])) for name in inputs)
        given = exported.graph_signature.input_specs
        leaves = [
            spec.arg.value if hasattr(spec.arg, "value") else next(tensors)
            for spec in given
            if spec.kind.name == "USER_INPUT"
        ]
        arguments, keywords = tree_unflatten(leaves, exported.call_spec.in_spec)
        module = _unguarded(exported)
        with torch.no_grad(), _InFloat32(rounds):
            results = module(*arguments, **keywords)
        return [np.asarray(_wide(x)) for x in tree_leaves(results) if x is not None]

    readings = (lambda x: False), (lambda x: isinstance(x, torch.nn.Parameter)), (lambda x: True)
    return tuple(Runtime("PyTorch", functools.partial(run, rounds)) for rounds in readings)


def _checksums(exported: ExportedProgram) -> list[int]:
    """The program shares its weights with a network that may go on being trained."""
    stored = [*exported.state_dict.values(), *exported.constants.values()]
    flat = (
        x.detach().cpu().contiguous().view(-1) for x in stored if torch.is_tensor(x) and x.numel()
    )
    return [zlib.crc32(x.clone().view(torch.uint8).numpy().data) for x in flat]


def _unguarded(exported: ExportedProgram) -> Any:
    autocast = torch.ops.higher_order.wrap_with_autocast
    if any(node.target is autocast and node.args[2] for node in exported.graph.nodes):
        exported = exported.run_decompositions({})  # this writes out the casts of each region
    module = exported.module()
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
    ):
        module.graph.erase_node(node)  # it insists on the old dtypes
    module.recompile()
    return module


def _wide(item: Any) -> Any:
    if isinstance(item, torch.dtype):
        return torch.float32 if item in _HALVES else item
    return item.float() if torch.is_tensor(item) and item.dtype in _HALVES else item


class _InFloat32(torch.overrides.TorchFunctionMode):
    """Each op gets float32 for 16 bits. An op that names a dtype rounds to it, if its operand
    `rounds`."""

    def __init__(self, rounds: Callable[[Any], bool]) -> None:
        super().__init__()
        self._rounds = rounds

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        named = [x for x in tree_leaves(given) if isinstance(x, torch.dtype) and x in _HALVES]
        is_rounded = bool(named) and self._rounds(next(iter(args), None))
        args, kwargs = tree_map(_wide, given)
        result = function(*args, **kwargs)
        if is_rounded:
            return tree_map_only(torch.Tensor, lambda x: x.to(named[0]).float(), result)
        return result
