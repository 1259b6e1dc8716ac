"""Narrows a model as the planner chooses, and says what a user should know of the result."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import NamedTuple

from .. import tvm_ir
from ..analysis.intervals import Interval
from ..analysis.simulation import Storage
from ..analysis.solver.problem import Decision, Mode, Solution
from ..analysis.trials import Trials
from ..backends.cpu.target import is_a_cpu
from ..errors import Error, listing, option_text
from ..formats import Narrowing
from ..graph.program import PRECISION, Program, Value
from ..lowering.input_ranges import with_ranges_noted
from . import advice
from .boundary.cast_outputs import cast_outputs, only_floats
from .fixed_slots import fixed_slots, slots_of
from .options import Options
from .planner import Planner, ranges_by_value, stated_ranges
from .preparing import prepared
from .rewrites.norm_fusion import with_layer_norms
from .round_trips import keep_round_trips
from .subject import OUR_CPU_KERNELS, Subject

_TOO_WRONG = 0.05  # as the relative error of float16 alone on the samples


class Product(NamedTuple):
    """A matrix product or a convolution whose operands were decided on."""

    name: str
    op: str
    operands: str  # their dtype now
    scaled: bool  # whether a scale that is found at run time makes them fit


class Narrowed(NamedTuple):
    """A planned model.

    stated: builds the program with every rounding that the plan allows.
    for_our_kernels: builds the one that `compile` runs, if that is another.
    decisions: for each tensor that had one of the dtypes to be narrowed.
    ranges: by name, the ranges of the inputs that the proofs rest on.
    narrowable: how many more tensors `unproven="float16"` would narrow, if samples show that.
    error: on the samples, if it was measured.
    seeded_error: on the seeded feed that stood in for samples, if one did.
    unrounded: the dtypes whose rounding was taken out of the source.
    overflows: the float16 tensors that were left alone, though they overflow on the samples.
    is_strict: whether the plan may use no float32.
    runtime_scales: for each scale that a run finds, the name of the tensor that it measures.
    """

    stated: Callable[[], Program]
    for_our_kernels: Callable[[], Program] | None = None
    decisions: Mapping[Value, Decision] = {}
    products: tuple[Product, ...] = ()
    ranges: Mapping[str, Interval] = {}
    narrowable: int | None = None
    error: float | None = None
    seeded_error: float | None = None
    unrounded: tuple[str, ...] = ()
    overflows: tuple[str, ...] = ()
    is_strict: bool = False
    runtime_scales: tuple[str, ...] = ()

    def storage(self) -> Storage:
        found = {value.name: decision for value, decision in self.decisions.items()}
        return Storage(
            {name: decision.dtype for name, decision in found.items()},
            {product.name: product.operands for product in self.products},
            {name: decision.scale for name, decision in found.items() if decision.scale != 1},
            {name for name, decision in found.items() if decision.has_runtime_scale},
            self.is_strict,
        )

    def only(self, source: Program) -> "Narrowed":
        """Keep only what was decided for this part of the source."""
        values = set(source.values())
        names = {value.name for value in values}
        return self._replace(
            decisions={v: found for v, found in self.decisions.items() if v in values},
            products=tuple(product for product in self.products if product.name in names),
            runtime_scales=tuple(name for name in self.runtime_scales if name in names),
        )


def narrow_a_module(program: Program, options: Options) -> Program:
    """Narrow a module for a build script, whose user gets a module to feed, and no report."""
    rounding = keep_round_trips(program, options.narrowing) if options.narrowing else program
    narrowed = narrow(Subject(rounding), options, measures=False)
    is_for_our_kernels = options.target is not None and is_a_cpu(options.target)
    result = ((is_for_our_kernels and narrowed.for_our_kernels) or narrowed.stated)()
    if options.mode is Mode.NARROW_ONLY:
        result = with_layer_norms(result, tvm_ir.can_write)
    if options.samples is None:
        advice.of_changed_inputs(program, result, options)
    return program if result is rounding else result


def narrow(source: Subject, options: Options, measures: bool) -> Narrowed:
    """Plan a model. With `measures` the result is run on the samples, for a report."""
    narrowing, program = options.narrowing, source.program
    ranges_by_value(source.meaning, options.ranges)  # a wrong name is refused in any case
    fixed = fixed_slots(program, options, narrowing.sources) if narrowing else {}
    if narrowing is None or _is_done(program, options, narrowing, fixed):
        for value in (value for value in program.inputs() if value.load):
            value.array()  # a wrong weight is refused all the same
        return Narrowed(lambda: program, overflows=advice.of_an_unchanged(source, options))

    is_strict = options.mode is Mode.NARROW_ONLY
    subject = prepared(source, options, narrowing)
    moved = dict(zip(slots_of(program), slots_of(subject.program)))
    fixed = {moved[slot]: dtype for slot, dtype in fixed.items()}
    planner = Planner(subject, options, narrowing, fixed, measures or is_strict)

    def with_its_outputs(result: Program) -> Program:
        is_comparable = only_floats(result, options.output_spec)
        return cast_outputs(result, options.output_spec) if is_comparable else result

    def built(solution: Solution) -> Program:
        return with_ranges_noted(planner.build(solution), ranges)

    solution, error = planner.within_budget(with_its_outputs)
    decisions = _of_the_source(program, subject.program, solution.decisions, narrowing)
    is_narrow = any(found.dtype != "float32" for found in decisions.values())
    ranges = stated_ranges(source.meaning, options) if is_narrow else {}
    stated = functools.cache(lambda: built(solution))
    if is_strict and planner.trials:
        result = subject.after(stated())
        error = _verified(source, result, planner.trials, solution, narrowing)
    advice.of_a_plan(program, decisions)
    is_lean = options.mode is Mode.PROVED and not narrowing.target.has_full_range
    return Narrowed(
        stated,
        (lambda: built(planner.for_another_target(solution, OUR_CPU_KERNELS))) if is_lean else None,
        decisions,
        tuple(_products(solution, narrowing)),
        ranges,
        planner.narrowable(solution) if measures else None,
        error if planner.seen else None,
        None if planner.seen else error,
        narrowing.unrounded,
        advice.overflows_in(planner.seen, narrowing),
        is_strict,
        _runtime_scales(solution),
    )


def _runtime_scales(solution: Solution) -> tuple[str, ...]:
    forms = (x for step in solution.steps.values() for x in (*step.operands.values(), step.result))
    return tuple(scale.source.name for scale in dict.fromkeys(x.scale for x in forms) if scale)


def _of_the_source(
    source: Program, planned: Program, decisions: Mapping[Value, Decision], narrowing: Narrowing
) -> Mapping[Value, Decision]:
    if planned is source:
        return decisions
    named = {value.name: found for value, found in decisions.items()}
    floats = (value for value in source.values() if value.dtype in narrowing.sources)
    return {value: named[value.name] for value in floats if value.name in named}


def _verified(
    source: Subject, result: Subject, samples: Trials, solution: Solution, narrowing: Narrowing
) -> float:
    """Measure the error against the model before any rewrite, and refuse a large one."""
    wide, trials = source.interpreter(narrowing.unrounded), Trials()
    for wide.entry, inputs, _ in samples:
        trials.add(wide.entry, inputs, wide.run(inputs))
    if (error := trials.error_as_stated(result.interpreter(), with_integers=True)) > _TOO_WRONG:
        cause = "The model needs more bits than float16 has"
        if strained := [value.name for value in solution.strained]:
            cause = f"No scale holds both the large and the small numbers of {listing(strained, 5)}"
        raise Error(
            f"in float16 alone the error on the samples would be {error:.2g}. {cause}. "
            f"{option_text('precision', 'mixed')} with {option_text('max_error=')} finds "
            "the tensors that need float32.",
            "precision",
        )
    return error


def _is_done(
    program: Program, options: Options, narrowing: Narrowing, fixed: Collection[Hashable]
) -> bool:
    """Whether the dtypes to be narrowed are only where they have to stay, behind our casts.

    float32 is in any mixed result, so such a result has an attribute that says what it is.
    """
    marks = {graph.attributes.get(PRECISION) for graph in program.entry_graphs()}
    if options.precision and marks == {options.precision}:
        return True
    consumers, slots = program.consumers(), slots_of(program)
    boundary, kept = {*slots.values(), *program.inputs()}, {slots[slot] for slot in fixed}

    def must_stay(value: Value) -> bool:
        neighbours = [*consumers[value], *filter(None, [value.producer])]
        needed = value in kept if value in boundary else any(n.is_foreign for n in neighbours)
        return needed and all(node.is_foreign or node.is_our_cast for node in neighbours)

    return all(must_stay(value) for value in consumers if value.dtype in narrowing.sources)


def _products(solution: Solution, narrowing: Narrowing) -> Iterator[Product]:
    for node, step in solution.steps.items():
        if node.kind == "product" and 0 in step.operands and not node.is_foreign:
            dtype = narrowing.target.name if step.is_narrow else "float32"
            op = node.source.op if node.attrs.get("is_onnx") and node.source else node.op
            yield Product(node.output.name, op, dtype, bool(step.operands[0].scale))
