"""Build a Relax module."""

from typing import Any

import tvm
from tvm import relax

from .kernels import kernel_pass
from .library import Library
from .relax_calls import RelaxCalls


def pipeline(target: Any) -> Any:
    return tvm.transform.Sequential(
        [kernel_pass(target, RelaxCalls()), relax.get_pipeline("default_build")]
    )


def build(module: Any, target: Any) -> Library:
    executable = tvm.compile(module, target, relax_pipeline=pipeline(target))
    return Library(executable, target, lambda: relax.VirtualMachine(executable, tvm.cpu())["main"])
