"""Narrows a program as the planner chooses, and says what a user should know of the result."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .. import dtypes
from ..analysis.intervals import Interval
from ..analysis.simulation import Storage
from ..analysis.verdicts import Decision
from ..formats import Narrowing
from ..graph.plan import Plan
from ..graph.program import NARROWED, PRECISION, Program, Value
from ..graph.shelf import collect_if_shelved
from ..lowering.input_ranges import with_ranges_noted
from . import advice
from .bind_params import bind_params
from .boundary.cast_outputs import cast_outputs, only_floats
from .float16_only.fitting import to_float16
from .kept_boundary import KeptBoundary
from .options import Options
from .planner import Choice, Planner, ranges_by_value, stated_ranges
from .retyping import is_gone, retyped
from .round_trips import keep_round_trips
from .scaling import Scaling, add_scalings
from .tvm_pass import Pass, tvm_pass
from .weights import add_conversions, attach_values


class Product(NamedTuple):
    """A matrix product or a convolution whose operands were decided on."""

    name: str
    op: str
    operands: str  # their dtype now
    scaled: bool  # whether a scale that is found at run time makes them fit


class Narrowed(NamedTuple):
    """
    decisions: for each tensor that had one of the dtypes to be narrowed.
    ranges: by name, the ranges of the inputs that the proofs rest on.
    narrowable: how many more tensors `unproven="float16"` would narrow, if samples show that.
    error: on the samples, if it was measured.
    unrounded: the dtypes whose rounding was taken out of the source.
    overflows: the float16 tensors that were left alone, though they overflow on the samples.
    """

    program: Program
    decisions: Mapping[Value, Decision] = {}
    products: tuple[Product, ...] = ()
    ranges: Mapping[str, Interval] = {}
    narrowable: int | None = None
    error: float | None = None
    unrounded: tuple[str, ...] = ()
    overflows: tuple[str, ...] = ()

    def storage(self) -> Storage:
        return Storage(
            {value.name: found.dtype for value, found in self.decisions.items()},
            {product.name: product.operands for product in self.products},
            {v.name: found.scale for v, found in self.decisions.items() if found.scale != 1},
        )

    def only(self, source: Program) -> "Narrowed":
        """With what was decided for this part of the source."""
        values = set(source.values())
        names = {value.name for value in values}
        return self._replace(
            decisions={v: found for v, found in self.decisions.items() if v in values},
            products=tuple(product for product in self.products if product.name in names),
        )


def narrowing_pass(name: str, options: Options) -> Pass:
    def step(program: Program) -> Program:
        program = attach_values(bind_params(program, options.params), options.weights)
        return narrow(program, options, is_a_pass=True).program

    return tvm_pass(name, step)


def narrow(program: Program, options: Options, is_a_pass: bool = False) -> Narrowed:
    """is_a_pass: whether the user gets a module to feed, and no report."""
    narrowed = _narrow(program, options, is_a_pass)
    program = with_ranges_noted(narrowed.program, narrowed.ranges)
    if any(product.operands != "float32" for product in narrowed.products):
        for graph in program.entry_graphs():
            graph.attributes[NARROWED] = "1"
    return narrowed._replace(program=program)


def _narrow(program: Program, options: Options, is_a_pass: bool) -> Narrowed:
    narrowing = options.narrowing
    ranges_by_value(program, options.ranges)  # a wrong name is refused in any case
    if narrowing is None:
        return _unchanged(program, options)
    given, program = program, keep_round_trips(program, narrowing)
    boundary = KeptBoundary(program, options, narrowing.sources)
    if _is_done(program, options, narrowing, boundary):
        return _unchanged(given, options)
    if options.precision == "float16":
        return in_float16(program, options, *to_float16(program, options, is_written=is_a_pass))
    planner = Planner(program, options, narrowing, measures=not is_a_pass)

    def with_its_outputs(choice: Choice) -> Program:
        collect_if_shelved(program)
        narrowed = _plan(planner, choice, boundary).apply(program)
        return (
            cast_outputs(narrowed, options.output_spec)
            if only_floats(narrowed, options.output_spec)
            else narrowed
        )

    choice, error = planner.within_budget(with_its_outputs)
    collect_if_shelved(program)
    plan = _plan(planner, choice, boundary)
    told = {*boundary.inputs, *planner.ranges}
    changed = (v for v in program.inputs() if plan.dtype_of(v) != v.dtype and not v.load)
    blind = [value for value in changed if value not in told and is_a_pass and not planner.seen]
    advice.of_a_plan(program, choice.decisions, blind)
    products = tuple(_products(program, plan, choice))
    return summary(planner, choice, plan.apply(program), products, error)


def summary(
    planner: Planner,
    choice: Choice,
    result: Program,
    products: tuple[Product, ...],
    error: float | None,
) -> Narrowed:
    program, narrowing = planner.program, planner.narrowing
    is_narrow = any(found.dtype != "float32" for found in choice.decisions.values())
    ranges = stated_ranges(program, planner.options) if is_narrow else {}
    overflows = advice.overflows_in(planner.seen, narrowing)
    narrowable = planner.narrowable(choice)
    return Narrowed(
        result,
        choice.decisions,
        products,
        ranges,
        narrowable,
        error,
        narrowing.unrounded,
        overflows,
    )


def in_float16(
    source: Program,
    options: Options,
    result: Program,
    decisions: Mapping[Value, Decision],
    error: float | None,
) -> Narrowed:
    nodes = (node for node in source.walk() if node.kind == "product" and node.output in decisions)
    products = tuple(Product(node.output.name, node.op, "float16", False) for node in nodes)
    ranges = stated_ranges(source, options)
    return Narrowed(result, decisions, products, ranges, error=error, unrounded=dtypes.HALVES)


def _unchanged(program: Program, options: Options) -> Narrowed:
    for value in (value for value in program.inputs() if value.load):
        value.array()  # a wrong weight is refused all the same
    return Narrowed(program, overflows=advice.of_an_unchanged(program, options))


def _is_done(
    program: Program, options: Options, narrowing: Narrowing, boundary: KeptBoundary
) -> bool:
    """float32 is in any mixed result, so such a result has an attribute that says what it is."""
    marks = {graph.attributes.get(PRECISION) for graph in program.entry_graphs()}
    if options.precision and marks == {options.precision}:
        return True
    kept = {*boundary.inputs, *boundary.outputs.values()}
    return is_gone(narrowing.sources, program, kept)


def _plan(planner: Planner, choice: Choice, boundary: KeptBoundary) -> Plan:
    program, decisions = planner.program, choice.decisions
    stored = {v: found.dtype for v, found in decisions.items() if v not in choice.remade}
    exact = {
        value for value, found in decisions.items() if not found.may_round
    } | planner.kept.keys()
    plan = retyped(program, stored, exact, planner.narrowing)
    plan.keep_storage = planner.is_cautious  # a weight stays narrow whatever its partner is
    add_scalings(plan, choice.scalings)
    add_conversions(plan, program, choice.factors)
    boundary.add_to(plan)
    for entry in program.entries if planner.options.precision else ():
        plan.attributes.setdefault(entry, {})[PRECISION] = planner.options.precision
    return plan


def _products(program: Program, plan: Plan, choice: Choice) -> Iterator[Product]:
    for node in program.walk():
        if node.kind == "product" and node.inputs[0] in choice.decisions and node in plan.retyped:
            scaling = choice.scalings.get(node) or Scaling({}, dtype=plan.retyped[node].operands[0])
            yield Product(node.output.name, node.op, scaling.dtype, bool(scaling.at_run_time))
