"""What the solver is given, and what it gives back."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...formats import Narrowing
from ...graph.program import Graph, Node, Program, Value
from ..factors import Factors
from ..facts import Facts
from ..intervals import Interval

LEAST_EPSILON = 1e-6  # of a norm whose operand is scaled down. WebGPU reads six decimals


class Mode(enum.Enum):
    """What may make a tensor narrow, and what becomes of one that nothing does."""

    PROVED = enum.auto()  # proofs; else a run-time scale, or float32
    SAMPLED = enum.auto()  # proofs and samples; else float32
    NARROW_ONLY = enum.auto()  # proofs and samples; else an Error


class Support(NamedTuple):
    """What a target can do with 16-bit floats.

    wide_products: a product of narrow operands can give a float32 result.
    narrow_activations: it gains by narrow tensors other than the weights and the boundary.
    narrow_branches: the inputs and results of a branch or a loop may be narrow.
    narrow_sums: it may add up the terms of a mean in 16 bits, so their sum must fit.
    fuses: it finds activations by their pattern, so no scale may go inside one.
    widened: gives the nodes that take narrow tensors, and yet must compute in float32.
    """

    wide_products: bool
    narrow_activations: bool = True
    narrow_branches: bool = True
    narrow_sums: bool = False
    fuses: bool = False
    widened: Callable[[Program, str], Collection[Node]] = lambda program, dtype: ()


@dataclass(eq=False)
class RuntimeScale:
    """A scale that a run finds for each row or image, from its largest element.

    source: the tensor that is measured. Divided by the scale, it is at most `2 * top`.
    kept: how many leading axes have scales of their own.
    least: the scale is no smaller, so that a bias divided by it fits too.
    unit: what a nominal size comes to under the scale.
    before: how the source was held, if that was under an earlier scale.
    """

    source: Value
    kept: int
    top: float
    least: float
    unit: float
    is_signed: bool
    before: Held | None = None


class Held(NamedTuple):
    """How a tensor is stored: in `dtype`, divided by `2**exponent`, by `scale` and by `factors`."""

    dtype: str
    exponent: float = 0
    scale: RuntimeScale | None = None
    factors: Factors | None = None


WIDE = Held("float32")


class Step(NamedTuple):
    """How a node takes its float operands, by position, and how it gives its float results.

    is_narrow: it works on narrow tensors, though the target may have it compute in float32.
    """

    operands: Mapping[int, Held]
    result: Held
    is_narrow: bool = False


class Decision(NamedTuple):
    dtype: str
    verdict: str  # "proved", "unproven", "observed", "guarded", "assumed" or "kept"
    reason: str
    range: Interval
    scale: float = 1  # it is stored divided by this
    has_runtime_scale: bool = False


class Problem(NamedTuple):
    """What the solver is given. `slots.py` says what a slot is.

    kept: the tensors that no op may round, each with the reason.
    fixed: the slots whose dtype is settled.
    aliases: pairs of inputs and outputs that must have one dtype.
    stored: the weights whose form is settled.
    """

    program: Program
    facts: Mapping[Value, Facts]
    narrowing: Narrowing
    mode: Mode
    support: Support
    kept: Mapping[Value, str] = {}
    fixed: Mapping[Hashable, str] = {}
    aliases: Collection[tuple[Value, Value]] = ()
    stored: Mapping[Value, Held] = {}


@dataclass
class Solution:
    """What the solver gives back.

    held: each tensor as it is computed or stored. A small constant has no one form.
    slots: how each output of a function or a branch is returned, and each argument passed.
    strained: the tensors whose small elements their scale does not keep.
    exact_products: those that may round no operand.
    rounded: the float32 results that are stored narrow, for each of their users to widen.
    """

    problem: Problem
    held: dict[Value, Held] = field(default_factory=dict)
    steps: dict[Node, Step] = field(default_factory=dict)
    slots: dict[tuple[str | Graph | Node, int], Held] = field(default_factory=dict)
    decisions: dict[Value, Decision] = field(default_factory=dict)
    strained: list[Value] = field(default_factory=list)
    exact_products: set[Node] = field(default_factory=set)
    rounded: set[Value] = field(default_factory=set)
