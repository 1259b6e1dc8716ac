"""Keeps Ctrl-C, and whatever else a signal's handler raises, from getting lost inside TVM.

Python drops what is raised in a `__del__`. Relay's callbacks drop what is no `Exception`, and go
on without a result. Relax's turn it into another error.
"""

import contextlib
import functools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_DROPPING_PACKAGES = ("tvm", "tvm_ffi", "weakref", "_weakrefset")


@contextlib.contextmanager
def interrupts_kept() -> Iterator[None]:
    """Let a handler's exception come out as itself. Where it would be dropped, it waits."""
    if threading.current_thread() is not threading.main_thread():  # no handler runs elsewhere
        yield
        return
    handlers: dict[int, Any] = {n: signal.getsignal(n) for n in signal.valid_signals()}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    raised: list[BaseException] = []

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            raised.append(error)
            if not _would_drop(frame):
                raise
            sys.setprofile(raise_when_safe)

    def raise_when_safe(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and not _would_drop(frame):  # raising also removes this function
            raise raised[-1]

    try:
        for number in handlers:
            signal.signal(number, handle)
        yield
    finally:
        if sys.getprofile() is raise_when_safe:
            sys.setprofile(None)
        for number, handler in handlers.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)
        if raised:
            raise raised[-1] from None


def _would_drop(innermost: FrameType | None) -> bool:
    for frame, _ in traceback.walk_stack(innermost):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "_called_by_tvm" and frame is not innermost:
            return False
        is_cleanup = frame.f_code.co_name in ("__del__", "__exit__", "interrupts_kept")
        if is_cleanup or module.partition(".")[0] in _DROPPING_PACKAGES:
            return True
    return False


class Carrier(Exception):
    """Crosses TVM in the place of an exception that can't, such as `KeyboardInterrupt`."""

    carried = threading.local()

    def with_traceback(self, _: Any) -> Any:
        """Return the carried exception, which both TVMs raise once they are back in Python."""
        return vars(self.carried).pop("error", self)


def callback(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function so that an interrupt in it crosses TVM."""

    @functools.wraps(function)
    def _called_by_tvm(*arguments: Any) -> T:
        try:
            with interrupts_kept():
                return function(*arguments)
        except Exception:
            raise
        except BaseException as error:
            Carrier.carried.error = error
            raise Carrier from None

    return _called_by_tvm


def despite_finalizers(function: Callable[[], T]) -> T:
    """Keep interrupts far more cheaply than `interrupts_kept`, where TVM calls nothing back."""
    if threading.current_thread() is not threading.main_thread():
        return function()
    dropped: list[Any] = []
    report, sys.unraisablehook = sys.unraisablehook, dropped.append
    try:
        return function()
    finally:
        sys.unraisablehook = report
        for event in dropped:
            if isinstance(event.exc_value, KeyboardInterrupt | SystemExit):
                raise event.exc_value
            report(event)
