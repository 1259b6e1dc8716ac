"""Shares long work among threads so that a quick one helps a slow one.

Cores differ in speed on laptops and in shared machines, and with fixed shares all wait for the
slowest. So each share is cut into a half, a quarter and so on, and a counter says which is next.
A thread that has finished its own takes cuts of its neighbours'.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ....tvm_ir.version import tir
from ..fusion.tiles import Cpu
from .code import Code, Expr, convert, integer, load

_CUTS = 6
_SHARES_TRIED = 4  # by one thread, with its own
_APART = 32  # counters, so that each has a pair of cache lines to itself

# TIR has no atomic operations for CPUs.
_COUNT = "dtype_passes_count"
_COUNT_IN_LLVM = f"""
define i32 @{_COUNT}(i32* %counter) {{
  %before = atomicrmw add i32* %counter, i32 1 monotonic
  ret i32 %before
}}"""

Runs = Iterator[tuple[Expr, Expr]]  # starts and ends of tasks


@contextlib.contextmanager
def work_stealing(code: Code, cpu: Cpu, tasks: Expr, worthwhile: Expr) -> Iterator[Runs]:
    """Run the block once in each thread. A `for` over what it yields has that thread's tasks."""
    if cpu.may_lack_atomics or not code.may_share(worthwhile):
        with code.share(tasks, worthwhile) as run:
            yield iter([run])
        return
    threads = code.thread_count()
    counters = code.allocate("int32", threads * _APART, "counters")
    with code.loop(0, threads) as thread:
        code.store(counters, thread * _APART, integer(0))
    with code.with_llvm(_COUNT_IN_LLVM), code.each_thread(threads) as thread:
        yield _runs(code, tasks, counters, threads, thread)


def _runs(code: Code, tasks: Expr, counters: Any, threads: Expr, thread: Expr) -> Runs:
    with code.loop(thread, thread + tir.min(threads, _SHARES_TRIED)) as turn:
        owner = code.let(tir.truncmod(turn, threads))
        first, last = code.part(tasks, threads, owner)
        take = tir.call_extern("int32", _COUNT, tir.address_of(load(counters, owner * _APART)))
        cut = code.variable(convert(take, "int64"), "cut")
        with code.while_loop(cut.value < _CUTS):
            left = code.let((last - first) >> cut.value)
            start = code.let(last - left)
            stop = code.let(tir.Select(cut.value < _CUTS - 1, last - (left >> 1), last))
            with code.when(start < stop):
                yield start, stop
            cut.set(take)
