"""Makes functions on programs into ordinary TVM passes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tvm

from .. import tvm_ir
from ..errors import Error, RangeWarning
from ..graph.program import Program
from ..interrupts import callback
from ..tvm_ir.version import keep_class_across_tvm

Pass: TypeAlias = tvm.transform.Pass
# It returns the program that it was given when it has nothing to do.
Step: TypeAlias = Callable[[Program], Program]

keep_class_across_tvm(Error)
keep_class_across_tvm(RangeWarning)


def tvm_pass(name: str, step: Step) -> Pass:
    return tvm_passes({name: step})[0]


def tvm_passes(steps: Mapping[str, Step]) -> list[Pass]:
    """Make passes for one Sequential. Each hands its program on, since reading takes long."""
    handed_on: dict[tvm.IRModule, tuple[dict[Any, Any], Program]] = {}

    def as_pass(name: str, step: Step) -> Pass:
        def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
            functions, program = handed_on.pop(module, (None, None))
            if program is None or functions != dict(module.functions.items()):  # changed in place
                program = tvm_ir.read(module)
            result = step(program) if program.functions else program
            module = module if result is program else tvm_ir.write(result)
            handed_on.clear()
            if name != list(steps)[-1]:
                handed_on[module] = dict(module.functions.items()), result
            return module

        return tvm.transform.module_pass(callback(transform), opt_level=0, name=name)

    return [as_pass(name, step) for name, step in steps.items()]
