"""The warnings that go with a plan, or with the lack of one."""

from collections.abc import Mapping, Sequence

from .. import dtypes
from ..analysis.calibration import Observations
from ..analysis.solver.problem import Decision
from ..errors import listing, option_text, warn
from ..formats import FLOAT16, Narrowing
from ..graph.program import PRECISION, Program, Value
from .options import Options
from .planner import observed
from .subject import Subject


def of_an_unchanged(subject: Subject, options: Options) -> tuple[str, ...]:
    """Warn of the options that had no effect. Returns the float16 tensors that overflow."""
    program = subject.program
    is_planned = PRECISION in program.main.attributes
    has_float16 = not is_planned and any(v.dtype == "float16" for v in program.values())
    idle = [name for name in options.of_the_planner() if not (name == "samples" and has_float16)]
    if idle:
        mixed = option_text("precision", "mixed")
        cause = f"the model has no bfloat16; {mixed} narrows other floats"
        if options.narrowing is None:
            cause = f"{option_text('bf16', 'keep')} narrows nothing"
        elif options.precision:
            cause = "the model is in that precision already"
        names = " and ".join(option_text(f"{name}=") for name in idle)
        warn(f"{names} {'has' if len(idle) == 1 else 'have'} no effect, since {cause}", UserWarning)
    seen = observed(subject, options, Narrowing(dtypes.HALVES, FLOAT16)) if has_float16 else None
    return overflows_in(seen, Narrowing((), FLOAT16))


def overflows_in(seen: Observations | None, narrowing: Narrowing) -> tuple[str, ...]:
    """Warn of, and name, the float16 tensors that are left alone and overflow on the samples."""
    if seen is None or "float16" in narrowing.sources:
        return ()
    halves = ((value, found) for value, found in seen.ranges.items() if value.dtype == "float16")
    names = tuple(value.name for value, found in halves if found.peak > FLOAT16.largest)
    if names:
        warn(overflow_advice(names))
    return names


def overflow_advice(names: Sequence[str]) -> str:
    return (
        f"On the samples the model's own float16 overflows, in {listing(names, most=5)}. "
        f"{option_text('precision', 'mixed')} repairs that."
    )


def of_a_plan(program: Program, decisions: Mapping[Value, Decision]) -> None:
    kernels = {
        node.attrs.get("kernel", node.op): value.dtype
        for node in program.walk()
        if node.is_foreign and not node.attrs.get("is_onnx")
        for value in node.tensors
        if value in decisions and value.dtype in dtypes.HALVES
    }
    if kernels:
        halves = " and ".join(sorted(set(kernels.values())))
        message = f"{listing(kernels)} was written for {halves}, and keeps it, behind casts"
        warn(message, UserWarning)
    if assumed := [value.name for value, found in decisions.items() if found.verdict == "assumed"]:
        warn(
            f"{len(assumed)} tensors are assumed to suit float16 ({listing(assumed, most=3)}). "
            f"Pass {option_text('samples')} or {option_text('input_ranges')} to find out, "
            f"or leave out {option_text('unproven', 'float16')}."
        )


def of_changed_inputs(before: Program, after: Program, options: Options) -> None:
    """Warns of the inputs whose dtype changes, though the user has shown no knowledge of them."""
    pairs = zip(before.inputs(), after.inputs())
    changed = [old for old, new in pairs if old.dtype != new.dtype and not old.load]
    if blind := [value for value in changed if value.name not in options.ranges]:
        names = listing(dict.fromkeys(value.name for value in blind), most=len(blind))
        warn(
            f"The input {names} is no longer {blind[0].dtype}: convert what you feed it "
            "by value, or pass it in weights or params if it is a weight.",
            UserWarning,
        )
