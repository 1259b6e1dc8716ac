"""Rewrites a model into the form in which the planner can narrow the most of it."""

from ..analysis.solver.assign import solve
from ..analysis.solver.problem import Held, Mode, Problem
from ..formats import Narrowing
from ..graph.program import Program
from .applying import plan_for
from .fix_dtypes import fix_dtypes
from .options import Options
from .rewrites.constant_folding import affine_batch_norms
from .rewrites.logarithms import with_exact_floors
from .rewrites.masks import with_small_masks
from .rewrites.norm_fusion import whole_norms
from .rewrites.phases import with_integer_phases
from .rewrites.step_functions import step_functions
from .subject import WITHOUT_FLOAT32, Subject


def prepared(subject: Subject, options: Options, narrowing: Narrowing) -> Subject:
    if options.mode is Mode.NARROW_ONLY:
        return for_float16_alone(subject, narrowing)
    # A run-time scale passes through a product and a sum. A file keeps its own nodes.
    if options.precision == "mixed" and options.mode is Mode.PROVED and not subject.is_a_file:
        return subject.rewritten(affine_batch_norms(subject.meaning))
    return subject


def for_float16_alone(subject: Subject, narrowing: Narrowing) -> Subject:
    subject = subject.after(_in_float32(subject, narrowing))
    subject = subject.rewritten(subject.folded())
    program = subject.meaning
    rewrites = affine_batch_norms(program) | step_functions(program) | whole_norms(program)
    subject = subject.rewritten(rewrites)
    return subject.after(with_integer_phases(with_exact_floors(with_small_masks(subject.program))))


def _in_float32(subject: Subject, narrowing: Narrowing) -> Program:
    """Widen all but the parameters, by a plan that knows nothing of any tensor."""
    program = fix_dtypes(subject.program) if not subject.is_a_file else subject.program
    floats = [value for value in program.values() if value.dtype in narrowing.sources]
    if all(value.dtype == "float32" for value in floats):
        return program
    stored = {value: Held(value.dtype) for value in floats if value.load}
    problem = Problem(program, {}, narrowing, Mode.PROVED, WITHOUT_FLOAT32, stored=stored)
    return plan_for(solve(problem), {}).rebuild(program)
