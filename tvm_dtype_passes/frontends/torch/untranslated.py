"""Finds every op that can't be imported. PyTorch's exporter stops at the first."""

from collections.abc import Iterator

import torch
from torch.export import ExportedProgram

from .decompositions import TRANSLATIONS, UNTRUSTED
from .precision import calls


def unsupported_ops(core: ExportedProgram) -> Iterator[str]:
    # This is private to PyTorch, so only a refusal depends on it.
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    registry = ONNXRegistry.from_torchlib()
    for op in (node.target for node in calls(core) if node.users):  # assertions are dropped
        is_known = op in TRANSLATIONS or op in torch._decomp.decomposition_table
        if op.overloadpacket.__name__ in UNTRUSTED or not (is_known or registry.is_registered(op)):
            yield str(op)
