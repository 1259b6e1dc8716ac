"""Builds the program that holds its tensors as the solver says."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .. import dtypes
from ..analysis.factors import Factors
from ..analysis.magnitudes import pieces
from ..analysis.solver.exponents import scaling_of
from ..analysis.solver.problem import (
    LEAST_EPSILON,
    WIDE,
    Held,
    Problem,
    RuntimeScale,
    Solution,
    Step,
)
from ..graph import dims, products
from ..graph.builder import append, constant, in_role, once, op, repeat
from ..graph.casts import cast, copied_operand, explicit_cast, is_nan_guard
from ..graph.indexing import along, reshape
from ..graph.plan import Plan, Retyping
from ..graph.program import Node, Role, Value
from ..graph.shelf import put_back
from ..graph.signatures import Scaling, Trait
from ..lowering.definitions import lone_maximum
from .weights import add_conversions

_LONGEST_STEP = {"float16": 14, "float32": 120}  # of an exponent, for a factor that is normal


def plan_for(problem: Problem, solution: Solution, constants: dict[Any, Value]) -> Plan:
    """constants: those that earlier plans for this program have converted. It gains this one's."""
    program, held = problem.program, solution.held
    emitter = _Emitter(problem, solution, constants)
    plan = Plan(
        stored={value: form.dtype for value, form in held.items() if value.constant is None}
    )
    for value in {v for node in program.walk() if node.regions for v in node.uses()}:
        if value in problem.fixed and held[value].dtype == "bfloat16":
            # A branch may be written as a function, which should take no bfloat16.
            plan.inputs[value] = "bfloat16", functools.partial(cast, dtype="float32")
            plan.stored[value] = "float32"
    for node, step in solution.steps.items():
        sides = ([plan.dtype_of(value) for value in side] for side in (node.inputs, node.outputs))
        plan.retyped[node] = Retyping(*sides)
        plan.replaced[node] = functools.partial(emitter.node, step)
    for (key, at), form in solution.ports.items():
        if not isinstance(key, Node):
            graph = program.functions[key] if isinstance(key, str) else key
            plan.outputs[key, at] = functools.partial(emitter.output, graph.outputs[at], form)
    parameters = {v: held[v] for v in program.inputs() if v.load and v in held}
    scaled = {v: form for v, form in parameters.items() if form.exponent or form.factors}
    factors = {v.name: x.factors or Factors.uniform(x.exponent, v.rank) for v, x in scaled.items()}
    add_conversions(plan, program, factors)
    return plan


def _is_same(a: Held, b: Held) -> bool:
    return a[:3] == b[:3] and bool(a.factors) == bool(b.factors)


class _Emitter:
    def __init__(self, problem: Problem, solution: Solution, constants: dict[Any, Value]) -> None:
        self.held, self.target = solution.held, problem.narrowing.target
        self.sources, self.support = problem.narrowing.sources, problem.support
        self._constants = constants
        self._measured: dict[RuntimeScale, Value] = {}  # its source, as that is held

    def output(self, old: Value, wanted: Held, get: Callable[..., Value]) -> Value:
        return self._as(old, get(old), wanted, is_narrow=False)

    def node(self, step: Step, node: Node, *given: Value) -> list[Value]:
        is_a_lookup = node.op == "take" and node.attrs.get("axis") == 0 and not step.is_narrow
        if is_a_lookup and (table := self.held.get(node.inputs[0], WIDE)).factors:
            return [self._looked_up(node, table, *given)]
        if (
            node.op == "cast"
            and node.output.dtype in self.sources
            and given[0].producer
            and is_nan_guard(given[0].producer)
        ):
            given = (given[0].producer.inputs[-1],)  # it was for the cast that now goes
        operands = list(given)
        for at, wanted in step.operands.items():
            is_term = (
                wanted.scale not in (None, self.held.get(node.inputs[at], WIDE).scale)
                and wanted.scale.source is not node.inputs[at]
            )
            convert = functools.partial(self._term, node, at) if is_term else self._as
            operands[at] = convert(node.inputs[at], given[at], wanted, step.is_narrow)
        if node.outputs and copied_operand(node) is not None and node.output.dtype in self.sources:
            is_a_rounding = node.op == "barrier" and node.output.dtype == "float32"
            if operands[-1].dtype == step.result.dtype and not is_a_rounding:
                return operands[-1:]
        results = [
            v.dtype
            if v.dtype not in self.sources
            else (self.held[v] if node.kind != "product" else step.result).dtype
            for v in node.outputs
        ]
        if node.op == "cast" and not node.attrs.get("is_onnx"):
            is_ours = node.is_our_cast or node.output.dtype in self.sources
            return [(cast if is_ours else explicit_cast)(operands[0], results[0])]
        if node.kind == "product":
            return [self._product(step, node, operands, results[0])]
        if node.op == "bias_add" and step.operands[1].scale:
            return [operands[0] + operands[1]]
        exponent = step.operands[0].exponent if 0 in step.operands else 0
        if node.has(Trait.NORM) and exponent:
            epsilon = node.attrs["epsilon"] / 4.0**exponent
            least = min(node.attrs["epsilon"], LEAST_EPSILON)
            attrs = node.attrs | {"epsilon": max(epsilon, least * self.support.narrow_sums)}
            outputs = [Value(dtype, value.shape) for dtype, value in zip(results, node.outputs)]
            origin = node.origin if node.attrs.get("is_onnx") else None
            return append(
                replace(node, inputs=operands, outputs=outputs, attrs=attrs, origin=origin)
            )
        outputs = repeat(node, operands, results)
        if exponent and scaling_of(node, 0) is Scaling.LOGARITHM:
            return [outputs[0] + exponent * math.log(2)]
        return outputs

    def _product(self, step: Step, node: Node, operands: list[Value], dtype: str) -> Value:
        """ONNX's products take a bias, which must be one vector for all rows and images."""
        bias, held = step.operands.get(2), step.result
        is_inside = bias is None or (
            bias.scale is held.scale and operands[2].rank == node.inputs[2].rank
        )
        dtype = dtype if node.output.dtype in self.sources else dtypes.promote(dtype, held.dtype)
        (result,) = repeat(node, operands if is_inside else operands[:2], [dtype])
        if 1 in step.operands and (factors := step.operands[1].factors):
            places = products.result_axes(node, 1)
            sizes = {places[axis]: node.inputs[1].shape[axis] for axis in factors.axes}
            result = result * constant(
                (factors.outer * factors.inner).reshape(
                    [sizes.get(axis, 1) for axis in range(result.rank)]
                )
            )
        if node.output.dtype not in self.sources:
            return cast(
                self._converted(node.output, result, held._replace(dtype=dtype), WIDE),
                node.output.dtype,
            )
        if is_inside:
            return result
        assert bias
        result = self._converted(node.output, result, held, bias)
        addend = _as_a_bias(node, operands[2]) if operands[2].rank < result.rank else operands[2]
        beta = node.attrs.get("beta", 1)
        return result + (addend if beta == 1 else addend * beta) if beta else result

    def _term(self, node: Node, at: int, old: Value, x: Value, wanted: Held, _: bool) -> Value:
        """A tensor, such as a bias, under a run-time scale that was measured on another."""
        assert wanted.scale
        x = self._as(old, x, Held("float32", wanted.exponent), is_narrow=False)
        is_a_bias = node.kind == "product" and at == 2
        rank = node.output.rank if node.has(Trait.SUM) or is_a_bias else x.rank
        if is_a_bias and dims.size(self._measure(wanted.scale)[1].shape) == 1:
            rank = 0
        elif is_a_bias or (node.op == "bias_add" and at):
            x = _as_a_bias(node, x)
        scale, least = self._scale(wanted.scale, rank), wanted.scale.least
        with in_role(Role.SCALE):
            if (
                wanted.dtype == "float16"
                and x.constant is not None
                and abs(x.constant).max() < least
            ):
                # Both factors are below 1, and a block's biases share the one that a run finds.
                share = once((scale, "share"), lambda: cast(least / scale, "float16"))
                return constant(x.constant / least, "float16") * share
            return cast(once((x, scale), lambda: x / scale), wanted.dtype)

    def _looked_up(self, node: Node, held: Held, table: Value, indices: Value) -> Value:
        """Only the rows that are read are widened."""
        assert held.factors
        stored = (
            self._constant(node.inputs[0], held) if node.inputs[0].constant is not None else table
        )
        result = cast(repeat(node, [stored, indices], [held.dtype])[0], "float32")
        for factors in held.factors[::-1]:
            rows = (
                op.take(constant(factors), indices, axis=0, mode=node.attrs["mode"])
                if len(factors) > 1
                else None
            )
            result = result * (constant(factors[0]) if rows is None else rows)
        return result

    def _constant(self, old: Value, held: Held) -> Value:
        if (key := (old, held.dtype, held.exponent, bool(held.factors))) not in self._constants:
            put_back(old)
            array = (
                held.factors.stored(old.array())
                if held.factors
                else _scaled(old.array(), held, self.target.loss)
            )
            self._constants[key] = old if array is old.constant else constant(array, name=old.name)
        return self._constants[key]

    def _as(self, old: Value, x: Value, wanted: Held, is_narrow: bool) -> Value:
        """A tensor in the form that one of its users wants."""
        held = self.held.get(old, Held(old.dtype))
        if old.constant is not None:
            if old not in self.held:  # each use of a small constant has its own
                dtype = self.target.name if is_narrow else wanted.dtype
                held = Held("float32" if wanted.scale else dtype, wanted.exponent)
            x = self._constant(old, held)
        return self._converted(old, x, held._replace(dtype=x.dtype), wanted)

    def _converted(self, old: Value, x: Value, held: Held, wanted: Held) -> Value:
        if _is_same(held, wanted):
            return x
        return once((x, *wanted[:3]), functools.partial(self._convert, old, x, held, wanted))

    def _convert(self, old: Value, x: Value, held: Held, wanted: Held) -> Value:
        if held.factors:
            x, held = (
                _widened(x) * constant(held.factors.inner) * constant(held.factors.outer),
                WIDE,
            )
        if wanted.scale and wanted.scale is not held.scale and wanted.scale.source is old:
            self._measured.setdefault(
                wanted.scale, self._converted(old, x, held, wanted.scale.before or WIDE)
            )
            x, held = self._measure(wanted.scale)[0], Held(self.target.name, 0, wanted.scale)
        with in_role(Role.SCALE):
            if held.scale and held.scale is not wanted.scale:
                folded = min(held.exponent, _LONGEST_STEP["float16"]) * (held.exponent > 0)
                x = _times(_widened(x), held.exponent - folded) * _times(
                    self._scale(held.scale, x.rank), folded
                )
                held = WIDE
        if held.exponent != wanted.exponent:
            x = _widened(x) if wanted.dtype != self.target.name else x
            x = _times(x, held.exponent - wanted.exponent)
        return cast(x, wanted.dtype, any_nan=self.support.wide_products, fold=False)

    def _scale(self, scale: RuntimeScale, rank: int) -> Value:
        """In a shape that broadcasts to a tensor of this rank."""
        found = self._measure(scale)[1]
        shape = (*found.shape[: scale.kept], *[1] * (rank - scale.kept))[:rank]
        return once((found, "reshaped", rank), lambda: reshape(found, shape))

    def _measure(self, scale: RuntimeScale) -> tuple[Value, Value]:
        """The measured tensor under its scale, and the scale."""
        x, before = self._measured[scale], scale.before
        axes = tuple(range(scale.kept, x.rank))

        def first() -> tuple[Value, Value]:
            least = max(scale.least, dtypes.smallest_normal("float32"))
            found = op.scale_of(x, axes=axes, top=scale.top, least=least, signed=scale.is_signed)
            return cast(x / found, self.target.name), found

        def again() -> tuple[Value, Value]:
            """The new scale follows from the divisor as it was rounded, so the two agree."""
            assert before and before.scale
            old = _times(self._scale(before.scale, x.rank), before.exponent)
            peak = lone_maximum(op.maximum(x, x * -1) if scale.is_signed else x, axes)
            divisor = op.maximum(_times(peak, -math.log2(scale.top)), self.target.smallest_normal)
            if scale.least:
                divisor = op.maximum(divisor, cast(scale.least / old, x.dtype))
            return x / divisor, old * _widened(divisor)

        with in_role(Role.SCALE):
            return once(scale, again if before else first)


def _as_a_bias(node: Node, bias: Value) -> Value:
    return (
        bias if node.op == "matmul" else along(bias, [node.attrs.get("axis", 1)], node.output.rank)
    )


def _widened(x: Value) -> Value:
    return cast(x, "float32", fold=False)


def _times(x: Value, exponent: float) -> Value:
    """`x * 2**exponent`, in steps that the dtype holds."""
    count = math.ceil(abs(exponent) / _LONGEST_STEP[x.dtype]) if exponent else 0
    whole = [round(exponent * step / count) for step in range(count)]
    for start, stop in zip(whole, [*whole[1:], exponent]):
        x = once((x, "times", stop - start), functools.partial(x.__mul__, 2.0 ** (stop - start)))
    return x


def _scaled(array: np.ndarray, held: Held, loss: float) -> np.ndarray:
    """A constant as it is held. A scalar, which may be an epsilon, never becomes zero."""
    if array.size == 1:
        array = dtypes.convert(array, "float64") * 2.0**-held.exponent
        least = 2 * loss if held.dtype == "float16" else 0
        return dtypes.convert(np.sign(array) * np.maximum(np.abs(array), least), held.dtype)
    if not held.exponent or not array.size:
        return dtypes.convert(array, held.dtype)
    with np.errstate(all="ignore"):
        parts = [dtypes.convert(piece * 2.0**-held.exponent, held.dtype) for piece in pieces(array)]
    return np.concatenate(parts)
