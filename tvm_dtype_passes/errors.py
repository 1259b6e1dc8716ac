"""The package's one exception, its one warning, and how messages quote a model."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar


class Error(Exception):
    """The base of every error that this package raises on purpose.

    option: the name of the option that is at fault or that would help, if there is one.
    """

    def __init__(self, message: str = "", option: str | None = None) -> None:
        super().__init__(message)
        self._option = option

    @property
    def option(self) -> str | None:
        return self._option or getattr(self.__cause__, "option", None)


class RangeWarning(UserWarning):
    """A value does not fit its dtype, or may not."""


def listing(names: Iterable[str], most: int = 20) -> str:
    """Names for a message, quoted, since they come from a user's model."""
    quoted = list(map(repr, names))
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest or "none"


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def warn(message: str, category: type[Warning] = RangeWarning) -> None:
    """Warn at the user's own line, however deep inside us and TVM we are."""
    frames = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__package__") or "" for frame, _ in frames)
    ours = itertools.takewhile(lambda name: name.startswith("tvm"), packages)
    warnings.warn(message, category, stacklevel=len(list(ours)) + 1)


def _as_keyword(name: str, value: object) -> str:
    if value is None:
        return name
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value!r}"


OPTION_SYNTAX = ContextVar[Callable[[str, object], str]]("option_syntax", default=_as_keyword)


def option_text(option: str, value: object = None) -> str:
    """Write an option as its reader gives it: as a keyword, or as the command's flag.

    Without a value, it may end in "=", which sets a keyword apart from a plain word.
    """
    return OPTION_SYNTAX.get()(option, value)


def bad_option(option: str, problem: str) -> Error:
    """Make an error whose message begins with the option that it is about."""
    return Error(f"{option_text(option)} {problem}", option.removesuffix("="))


def require(condition: object, problem: str, option: str | None = None) -> None:
    if not condition:
        raise Error(problem, option)
