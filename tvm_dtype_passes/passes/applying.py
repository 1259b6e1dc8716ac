"""Builds the program that holds its tensors as the solver says."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import dtypes
from ..analysis.factors import Factors
from ..analysis.solver.exponents import scaling_of
from ..analysis.solver.problem import LEAST_EPSILON, WIDE, Held, Solution, Step
from ..graph import dims, product_axes
from ..graph.builder import append, constant, op, repeat, unshared
from ..graph.casts import cast, explicit_cast, is_copy, is_nan_guard
from ..graph.indexing import along
from ..graph.plan import Plan, Retyping
from ..graph.program import Node, Value
from ..graph.signatures import Scaling, Trait
from .conversions import Converter
from .weights import add_conversions


def plan_for(solution: Solution, constants: dict[Any, Value]) -> Plan:
    """Turn a solution into a plan. `constants` is the cache that a `Converter` takes."""
    program, held = solution.problem.program, solution.held
    emitter = _Emitter(solution, constants)
    plan = Plan(stored={v: form.dtype for v, form in held.items() if v.constant is None})
    for value in {v for node in program.walk() if node.regions for v in node.uses()}:
        if value in solution.problem.fixed and held[value].dtype == "bfloat16":
            # A branch may be written as a function, which should take no bfloat16.
            plan.inputs[value] = "bfloat16", functools.partial(cast, dtype="float32")
            plan.stored[value] = "float32"
    for node, step in solution.steps.items():
        sides = ([plan.dtype_of(value) for value in side] for side in (node.inputs, node.outputs))
        plan.retyped[node] = Retyping(*sides)
        plan.replaced[node] = functools.partial(emitter.node, step)
    for (key, at), form in solution.slots.items():
        if not isinstance(key, Node):
            graph = program.functions[key] if isinstance(key, str) else key
            plan.outputs[key, at] = functools.partial(emitter.output, graph.outputs[at], form)
    parameters = {v: held[v] for v in program.inputs() if v.load and v in held}
    scaled = {v: form for v, form in parameters.items() if form.exponent or form.factors}
    factors = {v.name: x.factors or Factors.uniform(x.exponent, v.rank) for v, x in scaled.items()}
    add_conversions(plan, program, factors)
    return plan


class _Emitter:
    def __init__(self, solution: Solution, constants: dict[Any, Value]) -> None:
        self.held, self.convert = solution.held, Converter(solution, constants)
        self.rounded = solution.rounded
        self.sources, self.support = solution.problem.narrowing.sources, solution.problem.support

    def output(self, old: Value, wanted: Held, get: Callable[..., Value]) -> Value:
        return self.convert.operand(old, get(old), wanted)

    def node(self, step: Step, node: Node, *given: Value) -> list[Value]:
        is_a_lookup = node.op == "take" and node.attrs.get("axis") == 0 and not step.is_narrow
        if is_a_lookup and (table := self.held.get(node.inputs[0], WIDE)).factors:
            return [self._looked_up(node, table, *given)]
        is_a_copy = is_copy(node) and node.output.dtype in self.sources
        operands = list(given)
        if is_a_copy and (guard := given[0].producer) and is_nan_guard(guard):
            operands[0] = guard.inputs[-1]  # it was for a cast that now goes
        for at in step.operands:
            # TVM fuses a conversion that has one user, and stores one that has several.
            is_own = node.inputs[at] in self.rounded and not self.held[node.inputs[at]].scale
            with unshared() if is_own else contextlib.nullcontext():
                operands[at] = self._operand(step, node, at, operands[at])
        is_a_barrier = node.op == "barrier" and node.output.dtype == "float32"
        is_idle = is_a_copy and node.inputs[-1].shape == node.output.shape  # or it names a size
        if is_idle and operands[-1].dtype == step.result.dtype and not is_a_barrier:
            return operands[-1:]
        if node.kind == "product":
            return [self._product(step, node, operands)]
        results = [self.held[v].dtype if v.dtype in self.sources else v.dtype for v in node.outputs]
        if node.op == "cast" and not node.attrs.get("is_onnx"):
            is_ours = node.is_our_cast or node.output.dtype in self.sources
            return [(cast if is_ours else explicit_cast)(operands[0], results[0])]
        if node.op == "bias_add" and step.operands[1].scale:
            return [operands[0] + operands[1]]
        exponent = step.operands.get(0, WIDE).exponent
        if exponent and node.has(Trait.NORM):
            return self._norm(node, operands, results, exponent)
        if node.outputs and node.output in self.rounded and node.has(Trait.SUM):
            return [cast(repeat(node, operands, [operands[0].dtype])[0], results[0])]
        outputs = repeat(node, operands, results)
        if exponent and scaling_of(node, 0) is Scaling.LOGARITHM:
            return [outputs[0] + exponent * math.log(2)]
        return outputs

    def _operand(self, step: Step, node: Node, at: int, x: Value) -> Value:
        old, wanted = node.inputs[at], step.operands[at]
        scale = wanted.scale
        if scale is None or scale is self.held.get(old, WIDE).scale or scale.source is old:
            return self.convert.operand(old, x, wanted, step.is_narrow)
        x = self.convert.operand(old, x, Held("float32", wanted.exponent))
        is_a_bias = node.kind == "product" and at == 2
        rank = node.output.rank if node.has(Trait.SUM) or is_a_bias else x.rank
        if is_a_bias and dims.size(self.convert.scale(scale).shape) == 1:
            rank = 0
        elif is_a_bias or (node.op == "bias_add" and at):
            x = _as_a_bias(node, x)
        return self.convert.under(scale, x, wanted.dtype, rank)

    def _norm(
        self, node: Node, operands: list[Value], results: list[str], exponent: float
    ) -> list[Value]:
        """Repeat a norm, with its epsilon divided by the square of its operand's scale."""
        epsilon = node.attrs["epsilon"]
        least = min(epsilon, LEAST_EPSILON) if self.support.narrow_sums else 0
        attrs = node.attrs | {"epsilon": max(epsilon / 4.0**exponent, least)}
        outputs = [Value(dtype, value.shape) for dtype, value in zip(results, node.outputs)]
        origin = node.origin if node.attrs.get("is_onnx") else None
        return append(replace(node, inputs=operands, outputs=outputs, attrs=attrs, origin=origin))

    def _product(self, step: Step, node: Node, operands: list[Value]) -> Value:
        """Emit a product. An ONNX bias stays in it only as one vector for all rows and images."""
        bias, held, old = step.operands.get(2), step.result, node.output
        if old.dtype not in self.sources:
            held = held._replace(dtype=dtypes.promote(old.dtype, held.dtype))
        is_reshaped = bias and operands[2].rank != node.inputs[2].rank
        is_apart = bias and (bias.scale is not held.scale or is_reshaped)
        (result,) = repeat(node, operands[:2] if is_apart else operands, [held.dtype])
        if factors := step.operands.get(1, WIDE).factors:
            places = product_axes.result_axes(node, 1)
            sizes = {places[axis]: node.inputs[1].shape[axis] for axis in factors.axes}
            shape = [sizes.get(axis, 1) for axis in range(result.rank)]
            result = result * constant((factors.outer * factors.inner).reshape(shape))
        if old.dtype not in self.sources:
            return cast(self.convert.converted(old, result, held, WIDE), old.dtype)
        if not (bias and is_apart):
            return result
        result = self.convert.converted(old, result, held, bias)
        addend = _as_a_bias(node, operands[2]) if operands[2].rank < result.rank else operands[2]
        beta = node.attrs.get("beta", 1)
        return result + (addend if beta == 1 else addend * beta) if beta else result

    def _looked_up(self, node: Node, held: Held, table: Value, indices: Value) -> Value:
        """Widens only the rows that are read."""
        assert held.factors
        if node.inputs[0].constant is not None:
            table = self.convert.constant(node.inputs[0], held)
        result = cast(repeat(node, [table, indices], [held.dtype])[0], "float32")
        for factors in map(constant, held.factors[::-1]):
            if factors.shape[0] == 1:
                result = result * constant(factors.array()[0])
            else:
                result = result * op.take(factors, indices, axis=0, mode=node.attrs["mode"])
        return result


def _as_a_bias(node: Node, bias: Value) -> Value:
    axis = node.attrs.get("axis", 1)
    return bias if node.op == "matmul" else along(bias, [axis], node.output.rank)
