"""The options of `compile`, `explain`, `pipeline` and `to_onnx`, checked before any work."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, get_args

import tvm

from .. import dtypes
from ..analysis.intervals import Interval
from ..analysis.solver.problem import Mode
from ..errors import Error, bad_option, listing, option_text, require
from ..formats import LEGALIZING, Narrowing, mixing
from ..graph.input_shapes import Shapes
from .boundary.specs import Spec, SpecLike
from .samples import ReadOnce

P = ParamSpec("P")
R = TypeVar("R")

_PRECISIONS = {"mixed": "float16", "bfloat16": "bfloat16", "float16": "float16"}  # with its target


class CommonOptions(TypedDict, total=False):
    """
    precision: "mixed" narrows every float to float16 where that is safe, and "bfloat16" gives
        bfloat16 products. "float16" leaves no float32. None only legalizes bfloat16.
    samples: feed dicts on which to observe each tensor's range, and to measure the error.
    max_error: the relative error that an output may have on the samples. It widens tensors.
    input_ranges: `{name: (low, high)}`, from which more tensors are proved safe in float16.
    unproven: the dtype of a tensor without a proof. "float16" trusts the samples, at a risk.
    keep_float32: `fnmatch` patterns for the names of tensors and ops that get float32.
    keep_io: leave the inputs and outputs their dtypes.
    bf16: what bfloat16 becomes: "float16" where that is safe, "float32", or "keep".
    inputs, outputs: one dtype for all, a list by position, or a dict by name or `fnmatch` pattern.
    shapes: `{input: shape}` or `{dimension: size}`, to fix symbolic dimensions.
    params: weights to bind as constants first.
    """

    precision: str | None
    samples: Iterable[Mapping[str, Any]] | None
    max_error: float | None
    input_ranges: Mapping[str, tuple[float, float]] | None
    unproven: str
    keep_float32: Iterable[str]
    keep_io: bool
    bf16: str
    inputs: SpecLike
    outputs: SpecLike
    shapes: Shapes | None
    params: Mapping[str, Any] | None


class PipelineOptions(CommonOptions, total=False):
    """
    weights: the values of weights that stay parameters. A compiled model feeds them itself.
    target: an LLVM target. `compile` builds for this CPU by default.
    """

    weights: Mapping[str, Any] | None
    target: str | Mapping[str, Any] | tvm.target.Target | None


class CompileOptions(PipelineOptions, total=False):
    """entry: the function to compile, if the module has several and none is "main"."""

    entry: str | None


class OnnxOptions(CommonOptions, total=False):
    """opset: the highest opset that the file may have."""

    opset: int | None


class _AllOptions(CompileOptions, OnnxOptions):
    pass


def takes_options(function: Callable[P, R]) -> Callable[P, R]:
    """Show a function's `**options: Unpack[...]` to `help` as keywords, and refuse any others."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    types, defaults = get_args(rest.annotation)[0].__annotations__, Options()
    keywords = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=getattr(defaults, name), annotation=kind)
        for name, kind in types.items()
    ]
    signature = signature.replace(parameters=[*own, *keywords])

    @functools.wraps(function)
    def checked(*arguments: P.args, **given: P.kwargs) -> R:
        for name in (name for name in given if name not in signature.parameters):
            require(name in _AllOptions.__annotations__, f"there is no option {name!r}")
            if given[name] is not None:
                owners = "to_onnx" if name in OnnxOptions.__annotations__ else "compile"
                problem = f"has no effect on {function.__name__}; it is for {owners}"
                raise bad_option(f"{name}=", problem)
        return function(*arguments, **given)

    groups = CommonOptions, PipelineOptions, CompileOptions, OnnxOptions
    documented = [group for group in groups if group.__annotations__.keys() <= types.keys()]
    summary, *texts = (inspect.cleandoc(x.__doc__ or "") for x in (function, *documented))
    checked.__doc__ = "\n".join([summary, "", *texts])
    vars(checked)["__signature__"] = signature
    return checked


class Options:
    """The options with their defaults, checked and in the forms that the passes use."""

    def __init__(self, **given: Unpack[_AllOptions]) -> None:
        self.precision, self.bf16 = given.get("precision"), given.get("bf16", "float16")
        self.samples, self.max_error = given.get("samples"), given.get("max_error")
        self.input_ranges = given.get("input_ranges")
        self.unproven = given.get("unproven", "float32")
        self.keep_float32, self.keep_io = given.get("keep_float32", ()), given.get("keep_io", False)
        self.inputs, self.outputs = given.get("inputs"), given.get("outputs")
        self.params, self.weights = given.get("params"), given.get("weights")
        self.shapes, self.target = given.get("shapes"), given.get("target")
        self.entry, self.opset = given.get("entry"), given.get("opset")

        samples, ranges, patterns = self.samples, self.input_ranges, self.keep_float32 or ()
        is_whole = isinstance(self.opset, numbers.Integral) and not isinstance(self.opset, bool)
        if self.opset is not None and not (is_whole and self.opset > 0):
            raise bad_option("opset", f"is a positive integer, not {self.opset!r}")
        if not dtypes.is_one_of(self.bf16, "float16", "float32") and self.bf16 != "keep":
            raise bad_option("bf16", f'is "float16", "float32" or "keep", not {self.bf16!r}')
        if not dtypes.is_one_of(self.unproven, "float16", "float32"):
            raise bad_option("unproven", f'is "float16" or "float32", not {self.unproven!r}')
        if self.keep_io not in (True, False, None):
            raise bad_option("keep_io", f"is True or False, not {self.keep_io!r}")
        if isinstance(samples, str) or not isinstance(samples, Iterable | None):
            kind = type(samples).__name__
            raise bad_option("samples", f"is an iterable of feed dicts, not a {kind}")
        if isinstance(samples, list | tuple) and not samples:
            raise bad_option("samples", "is empty: give at least one, or None")
        if not isinstance(ranges, Mapping | None):
            raise bad_option("input_ranges", f"is a dict of (low, high) by name, not {ranges!r}")

        self._check_precision()
        if isinstance(self.params, Mapping) and isinstance(self.weights, Mapping):
            both = [name for name in self.params if name in self.weights]
            problem = f"{listing(both)} is in both params and weights; choose one"
            require(not both, problem, "weights")

        samples = ReadOnce(samples) if isinstance(samples, Iterator) else samples
        self.samples = [samples] if isinstance(samples, Mapping) else samples
        self.ranges = {name: _interval(name, ends) for name, ends in (ranges or {}).items()}
        is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
        self.patterns = [str(patterns)] if is_one else list(map(str, patterns))
        self.patterns = ["*"] if dtypes.is_one_of(self.bf16, "float32") else self.patterns
        self.input_spec, self.output_spec = Spec(self.inputs, "input"), Spec(self.outputs, "output")

    @property
    def narrowing(self) -> Narrowing | None:
        if self.precision:
            return mixing(_PRECISIONS[self.precision])
        return None if self.bf16 == "keep" else LEGALIZING

    @property
    def mode(self) -> Mode:
        if self.precision == "float16":
            return Mode.NARROW_ONLY
        return Mode.SAMPLED if dtypes.is_one_of(self.unproven, "float16") else Mode.PROVED

    def of_the_planner(self) -> list[str]:
        """Name the options that were given, and matter only if something is narrowed."""
        given = {
            "samples": self.samples is not None,
            "input_ranges": self.ranges,
            "unproven": dtypes.is_one_of(self.unproven, "float16"),
            "keep_float32": self.patterns and not dtypes.is_one_of(self.bf16, "float32"),
            "max_error": self.max_error is not None,
        }
        return [name for name, is_given in given.items() if is_given]

    def _check_precision(self) -> None:
        precision, budget = self.precision, self.max_error
        if precision not in (None, *_PRECISIONS):
            known = '"mixed", "bfloat16", "float16" or None'
            raise bad_option("precision", f"is {known}, not {precision!r}")
        asked, mixed = option_text("precision", precision), option_text("precision", "mixed")
        if precision and not dtypes.is_one_of(self.bf16, "float16"):
            other = option_text("bf16=")
            raise bad_option("precision=", f"decides on bfloat16 too, so leave out {other}")
        if precision in ("bfloat16", "float16") and dtypes.is_one_of(self.unproven, "float16"):
            raise bad_option("unproven=", f"has no effect with {asked}")
        if precision == "float16" and (self.keep_float32 or budget is not None):
            name = "keep_float32" if self.keep_float32 else "max_error"
            raise bad_option(f"{name}=", f"needs float32, and {asked} leaves none; use {mixed}")
        if budget is not None:
            is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
            if not (is_number and 0 < budget < math.inf):
                raise bad_option("max_error", f"is a positive number, not {budget!r}")
            if self.samples is None:
                samples = option_text("samples=")
                raise bad_option("max_error", f"is measured on samples, so pass {samples} too")


def _interval(name: str, ends: Any) -> Interval:
    try:
        interval = Interval(*map(float, ends))
    except (TypeError, ValueError):
        problem = f"is two numbers (low, high), not {ends!r}"
    else:
        if interval.low <= interval.high:
            return interval
        problem = f"is reversed or NaN: {ends!r}; give (low, high)"
    raise Error(f"the range of {name!r} {problem}", "input_ranges")
