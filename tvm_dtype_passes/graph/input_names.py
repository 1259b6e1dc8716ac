"""Finds the inputs that names stand for, where TVM has changed those names."""

import re
from collections.abc import Collection, Iterable

from .program import Value


def named_inputs(names: Collection[str], inputs: Iterable[Value]) -> dict[Value, str]:
    """Map the inputs of one function to the names that stand for them, where there is one.

    The parts of packed parameters are known only by the names of variables, which have no dots.
    """
    own = {value: value.name for value in inputs}
    originals = {re.sub(r"\W", "_", name): name for name in sorted({*names} - {*own.values()})}
    originals |= {name: name for name in names}
    return {value: originals[name] for value, name in own.items() if name in originals}
