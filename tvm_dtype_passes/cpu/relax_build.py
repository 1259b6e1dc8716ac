"""Build a Relax module."""

from typing import Any

import tvm
from tvm import relax

from .library import Library


def pipeline(target: Any) -> Any:
    return relax.get_pipeline("default_build")


def build(module: Any, target: Any) -> Library:
    executable = tvm.compile(module, target, relax_pipeline=pipeline(target))
    return Library(executable, target, lambda: relax.VirtualMachine(executable, tvm.cpu())["main"])
