"""Puts calls of our kernels into a program, in the place of the ops that they compute."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np
import tvm

from ... import tvm_ir
from ...errors import Error
from ...graph import dims
from ...graph.builder import append, constant, once
from ...graph.dims import Shape
from ...graph.program import Graph, Node, Program, Value, name_values
from ...interrupts import callback
from ...lowering import requirements
from ...lowering.empty_tensors import with_empty_sums_filled, without_empty_ops
from ...lowering.input_ranges import with_ranges_required
from ...tvm_ir.version import KNOWS_RESULT_SIZES
from ...tvm_ir.writing import tensor_of, writable
from .codegen import compile_functions, kernel_function, scan_function
from .codegen.checks import index_check, range_check, size_check
from .codegen.code import BFLOAT16_BITS, Routines, size_vectors
from .fusion.block_scales import mark_narrow_products
from .fusion.concatenation import with_short_concatenations
from .fusion.decomposition import expand, size_vector
from .fusion.guard_removal import with_needed_guards, without_guards
from .fusion.kernel import Kernel, Launch
from .fusion.partition import fuse
from .fusion.rules import has_rule
from .fusion.scans import Scan, with_scans
from .fusion.tiles import Cpu
from .target import vector_unit

_NUMBERS = itertools.count()  # a module may get kernels more than once
_ELEMENT_CHECKS = {"require_indices": index_check, "require_range": range_check}


class Calls(Protocol):
    """How an IR calls functions that were compiled apart from it."""

    def attributes(self, name: str, inputs: list[Value], result: Value) -> dict[str, Any]:
        """What the IR's writer needs to know of a "kernel" node."""

    def link(self, module: Any, library: Any, names: list[str]) -> Any:
        """The module, such that building it brings in the library that has these functions."""


def with_kernels(program: Program, target: Any, calls: Calls) -> Any:
    """The program as a module that tests its feeds and calls our kernels."""
    caller = _Caller(vector_unit(target), calls)
    mark_narrow_products(program)
    program = with_ranges_required(program)
    program = with_scans(program, functools.partial(launches_of, cpu=caller.cpu), caller.scan)
    program = _in_simple_ops(program, tests_inputs=not KNOWS_RESULT_SIZES)
    fused = fuse(program, caller.cpu, caller.steps, _keep)
    module = tvm_ir.write(name_values(fused))
    if not caller.functions:
        return module
    library = compile_functions(caller.functions, caller.routines, target)
    return calls.link(module, library, list(caller.functions))


def launches_of(step: Graph, cpu: Cpu) -> tuple[list[Launch], list[Value]] | None:
    """The calls that compute a graph, and its results. None if it needs more than kernels."""
    steps: list[Node | Launch] = []
    fused = fuse(_in_simple_ops(Program({"main": step}, [])), cpu, steps.extend, _keep).main
    launches: list[Launch] = []
    same = dict(zip(fused.inputs, step.inputs))
    for x in steps:
        if isinstance(x, Launch):
            launches.append(x._replace(inputs=[same.get(value, value) for value in x.inputs]))
        elif x.op == "reshape":  # the arrays are flat, so that is nothing
            same[x.output] = same.get(x.inputs[0], x.inputs[0])
        else:
            return None
    return launches, [same.get(value, value) for value in fused.outputs]


def _in_simple_ops(program: Program, tests_inputs: bool = False) -> Program:
    program = with_needed_guards(without_guards(program))
    program = requirements.with_indices_required(requirements.with_sizes_required(program))
    program = expand(without_empty_ops(program))
    program = requirements.with_inputs_required(program) if tests_inputs else program
    program = requirements.with_indices_required(writable(program, _stays))  # of the definitions
    program = with_short_concatenations(program)
    program = with_empty_sums_filled(program, by_tvm=lambda node: not has_rule(node))
    return requirements.with_sizes_settled(requirements.requirements_first(program), has_rule)


def _stays(node: Node) -> bool:
    return has_rule(node) or tvm_ir.can_write(node) or node.op in _ELEMENT_CHECKS


class _Caller:
    """Emits the calls of generated functions, and keeps those functions by name."""

    def __init__(self, cpu: Cpu, calls: Calls) -> None:
        self.cpu, self.calls = cpu, calls
        self.functions: dict[str, Any] = {}
        self.routines: Routines = {}
        self._bits: dict[Value, Value] = {}
        self._names: dict[Hashable, str] = {}

    def steps(self, steps: Sequence[Node | Launch]) -> None:
        needs: list[Node] = []  # those that stand together are tested in one call
        for step in (*steps, None):
            if isinstance(step, Node) and step.op == "require":
                needs.append(step)
                continue
            if needs:
                self._test_sizes(needs)
                needs = []
            if isinstance(step, Launch):
                self._launch(*step)
            elif step and step.op in _ELEMENT_CHECKS:
                name = self._add("check", _ELEMENT_CHECKS[step.op](step))
                size = (step.attrs["size"],) if step.op == "require_indices" else ()
                self._call("kernel", name, step.inputs, size, step.output)
            elif step:
                append(step)

    def scan(self, scan: Scan, given: Sequence[Value]) -> Value:
        positions = scan.state | scan.sliced | scan.shared
        operands = [given[positions[v]] if v in positions else v for v in scan.inputs]
        flat = Value("float32", (dims.normal(sum(scan.sizes)),))
        arrays = tuple((value.dtype, value.shape) for value in (*operands, flat))
        whole = {dim for _, shape in arrays for dim in shape}
        used = dims.symbols_in([flat.shape, *(x.kernel.key for x in scan.launches)])
        symbols = tuple(sorted(used - whole, key=str))
        if (key := (scan.key, arrays)) not in self._names:
            function = scan_function(scan, arrays, symbols, self.cpu, self.routines)
            self._names[key] = self._add("scan", function)
        self._call("kernel", self._names[key], operands, symbols, flat)
        return flat

    def _launch(self, kernel: Kernel, inputs: Sequence[Value], result: Value) -> None:
        if kernel not in self._names:
            function = kernel_function(kernel, self.cpu, self.routines)
            self._names[kernel] = self._add(kernel.kind, function)
        self._call("kernel", self._names[kernel], inputs, kernel.symbols, result)

    def _test_sizes(self, needs: Sequence[Node]) -> None:
        symbols = tuple(sorted(dims.symbols_in([node.attrs["excess"] for node in needs]), key=str))
        name = self._add("check", size_check(needs, symbols))
        self._call("size_check", name, [], symbols, Value("bool", ()))

    def _add(self, kind: str, function: Any) -> str:
        name = f"dtype_passes_{kind}{next(_NUMBERS)}"
        self.functions[name] = function
        return name

    def _as_kernels_take_it(self, array: Value) -> Value:
        if array.dtype == "bfloat16" and array not in self._bits:
            self._bits[array] = constant(array.array().view(BFLOAT16_BITS), name=array.name)
        return self._bits.get(array, array)

    def _call(self, op: str, name: str, arrays: Sequence[Value], own: Shape, result: Value) -> None:
        inputs = list(map(self._as_kernels_take_it, arrays))
        for sizes in size_vectors(own, result.shape):
            inputs.append(once(sizes, functools.partial(size_vector, sizes)))
        append(Node(op, inputs, [result], self.calls.attributes(name, inputs, result)))


def kernel_pass(target: Any, calls: Calls) -> Any:
    """Make `with_kernels` a pass, for a build script."""

    def transform(module: Any, _context: Any) -> Any:
        try:
            program = tvm_ir.read(module, with_sizes=True)
        except Error:  # closures, algebraic types and the like are for TVM's own lowering
            return module
        return with_kernels(program, target, calls) if program.functions else module

    return tvm.transform.module_pass(callback(transform), opt_level=0, name="UseKernels")


def _keep(array: np.ndarray) -> Value:
    """Move an array into TVM's memory at once, so that only one is ever held twice."""
    value = constant(array, name="packed")
    if value.dtype != "bfloat16":  # of which TVM gets the bits
        tensor_of(value)
    return value
