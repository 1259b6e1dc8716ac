"""The command `tvm-dtype-passes`: `arguments.py` has its flags, and `commands.py` its work."""

import warnings
from collections.abc import Sequence

from ..errors import OPTION_SYNTAX, Error
from .arguments import as_flag, parser
from .messages import say


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for a failed check, and 2 for bad input."""
    arguments = parser().parse_args(argv)
    before = OPTION_SYNTAX.set(as_flag)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            from . import commands  # this imports TVM, which `--help` should not wait for

            return getattr(commands, arguments.command)(arguments)
    except (Error, OSError) as error:
        say(f"error: {error}")
        return 2
    except MemoryError as error:
        say(f"error: there is not enough memory. {error}".strip())
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        OPTION_SYNTAX.reset(before)
