"""Build a Relay module: for the graph executor where it can run it, else for the VM."""

import functools
import operator
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tvm
from tvm import autotvm, relay
from tvm.contrib.graph_executor import GraphModule
from tvm.runtime.container import tuple_object
from tvm.runtime.vm import VirtualMachine

from ...graph import dims
from ...graph.program import Program, Tree
from ...tvm_ir.writing import arguments
from . import relay_bytes, relay_shapes
from .exchange import Exchange
from .library import Entry, Library
from .memory import allocator
from .relay_calls import RelayCalls
from .threads import on_lasting_thread
from .use_kernels import kernel_pass, with_kernels

# The first two merge constants, which changes where 16-bit arithmetic rounds and overflows. The
# third would drop the operands from the functions that stand in for our kernels.
_DISABLED_PASSES = ["SimplifyExpr", "FoldScaleAxis", "SimplifyExprPostAlterOp"]
# Op attributes belong to the process, so one build at a time may replace them.
_OP_REGISTRY = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_OP_REGISTRY.acquire,
        after_in_parent=_OP_REGISTRY.release,
        after_in_child=_OP_REGISTRY.release,
    )


def build(program: Program, target: Any) -> Library:
    with _OP_REGISTRY:  # Relay runs kernels as it builds, to fold constants
        return on_lasting_thread(lambda: _build(program, target))


def _build(program: Program, target: Any) -> Library:
    with _building() as calls:
        module = with_kernels(program, target, calls)
        if program.entry != "main":  # Relay runs no other
            module["main"] = module[program.entry]
        if len(module.functions) > 1:
            module = relay.transform.RemoveUnusedFunctions()(module)
        needs_vm = _needs_vm(program)
        exchange = Exchange(program, has_new_results=needs_vm)
        if needs_vm:
            executable, memory = relay.vm.compile(module, target), allocator(program)
            layout = program.main.input_layout if program.main.takes_tuples else None
            load = functools.partial(_vm_entry, executable, memory, layout)
            return Library(executable.mod, target, load, exchange)
        factory = relay.build(module, target)
    weights = [value.is_known for value in program.main.inputs]
    return Library(factory, target, lambda: _graph_entry(factory, weights), exchange)


@contextmanager
def schedules(target: Any) -> Iterator[Any]:
    with _OP_REGISTRY, _building() as calls:
        yield kernel_pass(target, calls)


@contextmanager
def _building() -> Iterator[RelayCalls]:
    with ExitStack() as stack:
        for op, key, value in *relay_shapes.missing_attributes(), *relay_bytes.legalizations():
            stack.enter_context(_op_attribute(op, key, value))
        # Any other dispatch context than the default keeps Relay from downloading tuning logs.
        stack.enter_context(autotvm.apply_history_best([]))
        scope = autotvm.GLOBAL_SCOPE  # silent about the ops that "have not been tuned"
        stack.callback(setattr, scope, "silent", scope.silent)
        scope.silent = True
        config = {"tir.disable_cse_tir": True}
        stack.enter_context(
            tvm.transform.PassContext(opt_level=2, disabled_pass=_DISABLED_PASSES, config=config)
        )
        calls = RelayCalls()
        stack.enter_context(calls.registered())
        yield calls


@contextmanager
def _op_attribute(name: str, key: str, value: Any) -> Iterator[None]:
    op = relay.op.get(name)
    original = op.get_attr(key)
    op.reset_attr(key)
    op.set_attr(key, value)
    try:
        yield
    finally:
        op.reset_attr(key)
        if original is not None:
            op.set_attr(key, original)


def _needs_vm(program: Program) -> bool:
    """Whether it has control flow, tuple inputs or symbolic shapes, unlike the graph executor."""
    return (
        program.main.takes_tuples
        or any(node.kind == "control" or node.op == "relay.call_extern" for node in program.walk())
        or not all(dims.is_static(value.shape) for value in program.values())
    )


def _vm_entry(executable: Any, memory: str, layout: tuple[Tree[None], ...] | None) -> Entry:
    machine = VirtualMachine(executable, tvm.cpu(), memory)
    feed, invoke = machine.module["set_input"], machine.module["invoke"]
    held: list[Any] = [None]

    def entry(*inputs: Any) -> Any:  # `machine.invoke` spends 20 µs on each input
        # The VM reads a tensor where it lies, and small feeds come in the same ones each time.
        if len(inputs) != len(held) or not all(map(operator.is_, inputs, held)):
            held[:] = [None]
            feed("main", *(arguments(layout, inputs, tuple_object) if layout else inputs))
            held[:] = inputs
        return invoke("main")

    return entry


def _graph_entry(factory: Any, weights: list[bool]) -> Entry:
    graph = GraphModule(factory["default"](tvm.cpu()))
    slots = [graph.get_input(index) for index in range(len(weights))]
    outputs = [graph.get_output(index) for index in range(graph.get_num_outputs())]

    held: list[Any] = [None] * len(weights)

    def entry(*inputs: Any) -> list[Any]:
        for slot, tensor, before, is_weight in zip(slots, inputs, held, weights, strict=True):
            if is_weight and tensor is before:
                continue
            if (slot.shape, slot.dtype) != (tensor.shape, tensor.dtype):
                wanted, got = (f"{x.dtype}{list(x.shape)}" for x in (slot, tensor))
                raise ValueError(f"expected {wanted}, not {got}")
            slot.copyfrom(tensor)
        held[:] = inputs
        graph.run()
        return outputs

    return entry
