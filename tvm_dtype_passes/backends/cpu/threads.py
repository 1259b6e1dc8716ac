"""Which thread runs TVM's kernels, and what a fork does to that.

TVM gives each thread that runs a kernel workers of its own. They spin on after the thread has
ended, and in a forked child the thread waits for them for ever, even to exit. So kernels run on
threads of ours, which last, and which a child starts anew.
"""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ...interrupts import despite_finalizers

T = TypeVar("T")

# Handing a call over takes some 20 µs, so a thread that makes many quick ones does without.
_QUICK = 0.002  # seconds
_MANY_ON_MAIN_THREAD, _MANY = 32, 1000
_STACK_BYTES = 2**26  # TVM recurses along a graph


class _Caller(threading.local):
    quick_calls = 0
    has_workers = False
    lost_workers = False


_caller = _Caller()
_idle: list[queue.SimpleQueue[Any]] = []  # the inbox of each of our threads that has no work
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_held_for_fork: list[Any] = []
_changing = threading.RLock()
_STARTING = threading.Lock()  # taken only under a lock that forks wait for


def run_kernels(work: Callable[[], T]) -> T:
    """Call `work` on whichever thread suits."""
    if _caller.has_workers:
        return despite_finalizers(work)
    start = time.perf_counter()
    result = on_lasting_thread(work)
    _caller.quick_calls += time.perf_counter() - start < _QUICK
    is_main = threading.current_thread() is threading.main_thread()
    many = _MANY_ON_MAIN_THREAD if is_main else _MANY
    _caller.has_workers = _caller.quick_calls >= many and not _caller.lost_workers
    return result


def on_lasting_thread(work: Callable[[], T]) -> T:
    """Run `work` on a thread of ours. Kernels can't be stopped, so even Ctrl-C waits for it."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _start_thread()
    job = _Job(work)
    try:
        inbox.put(job)
        job.running.acquire()
    finally:
        with job.turn:
            job.work = None  # in case it has not begun
        _idle.append(inbox)
    if job.errors:
        raise job.errors.pop()
    return job.results.pop()


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.work: Callable[[], Any] | None = work
        self.results: list[Any] = []
        self.errors: list[BaseException] = []
        self.turn, self.running = threading.Lock(), threading.Lock()
        self.running.acquire()

    def do(self) -> None:
        with self.turn:
            try:
                self.results.append(self.work and self.work())
            except BaseException as error:
                self.errors.append(error)
        self.running.release()


def _start_thread() -> queue.SimpleQueue[Any]:
    """Start a daemon, since an executor takes no work once the main thread has ended."""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            inbox.get().do()

    with _STARTING:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=serve, name="tvm_dtype_passes", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return inbox


def lock_that_forks_wait_for() -> Any:
    """Make a lock that a forked child finds free, with TVM in the middle of nothing."""
    lock = threading.RLock()
    with _changing:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    _changing.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _changing.release()


def _in_child() -> None:
    _after_fork()
    _idle.clear()
    _caller.lost_workers |= _caller.has_workers
    _caller.has_workers = False


if hasattr(os, "register_at_fork"):  # Windows has no forks
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
