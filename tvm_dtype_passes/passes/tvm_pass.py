"""Makes a function on programs into an ordinary TVM pass."""

from collections.abc import Callable
from typing import Any, TypeAlias

import tvm

from .. import ir
from ..errors import Error, RangeWarning
from ..graph.graph import Program
from ..ir.version import keep_class_across_tvm

Pass: TypeAlias = Any  # a tvm.transform.Pass

keep_class_across_tvm(Error)
keep_class_across_tvm(RangeWarning)


def tvm_pass(name: str, step: Callable[[Program], Program]) -> Pass:
    """`step` returns the program that it was given when it has nothing to do."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        program = ir.read(module)
        result = step(program) if program.functions else program
        return module if result is program else ir.write(result)

    return tvm.transform.module_pass(transform, opt_level=0, name=name)
