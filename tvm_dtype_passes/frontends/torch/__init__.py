"""Imports a `torch.export` program through TVM's converters, and holds each against PyTorch."""

import torch
import tvm
from torch.export.graph_signature import OutputKind

from ...errors import Error, listing
from .decompositions import decomposed
from .importer import import_program
from .trials import try_converters


def convert(exported: torch.export.ExportedProgram) -> tvm.IRModule:
    exported = decomposed(exported)
    outputs = exported.graph_signature.output_specs
    if changed := [spec.target for spec in outputs if spec.kind is OutputKind.BUFFER_MUTATION]:
        raise Error(f"the model changes its buffers {listing(changed)}; export it in eval() mode")
    module = import_program(exported)
    try_converters(exported)
    return module
