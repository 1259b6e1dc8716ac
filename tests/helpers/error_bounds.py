"""How far rounding may take each element of a compiled program from the interpreter's.

Each op passes on its operands' errors and adds its own. A sum's own is relative to the terms of
that very element, since they may cancel. What only moves or selects exact numbers stays exact.
"""

import itertools

import numpy as np

from tvm_dtype_passes import dtypes
from tvm_dtype_passes.graph.signatures import Operand
from tvm_dtype_passes.reference.interpreter import Interpreter, compute

# Kernels compute in float32, and their exp, erf, tanh and sigmoid are three steps off at most.
NOISE = 4 * dtypes.epsilon("float32")
EXACT = ("cast", "negative", "abs", "relu", "maximum", "minimum", "clip")


def results_and_bounds(source, arrays):
    """For each output, the interpreter's result and the error that each element may have."""
    seen, errors = {}, {}
    results = Interpreter(source, observe=seen.__setitem__, rounded=True).run(arrays)
    sizes = {dim: n for x in source.main.inputs for dim, n in zip(x.shape, seen[x].shape)}
    sizes = {dim: n for dim, n in sizes.items() if not isinstance(dim, int)}

    def array(value):
        return dtypes.widen(seen.get(value, value.constant))

    def error(value):
        return errors.get(value, np.zeros(array(value).shape))

    for node in source.main.nodes:
        if node.outputs and dtypes.is_float(node.output.dtype):

            def run(*operands, node=node):
                return dtypes.widen(compute(node, operands, sizes)[0])

            operands = list(map(array, node.inputs))
            with np.errstate(all="ignore"):
                exact = run(*operands)
                spread = _spread(node, run, exact, operands, list(map(error, node.inputs)))
                # Rounding swallows an error, or near a tie makes a whole step of it.
                ends = (dtypes.convert(exact + s, node.output.dtype) for s in (-spread, spread))
                errors[node.output] = _farthest(map(dtypes.widen, ends), array(node.output))
    return list(zip(results, map(error, source.main.outputs), strict=True))


def _farthest(candidates, centre):
    """An infinity or a NaN earns no allowance."""
    distance = np.max([abs(candidate - centre) for candidate in candidates], axis=0)
    return np.where(np.isfinite(distance), distance, 0)


def _spread(node, run, exact, operands, errors):
    """The error of a node's result before it is rounded to its dtype."""
    kind, x, error = node.kind, operands[0], errors[0]
    if kind == "move":
        roles = node.signature.roles(len(operands))
        return run(
            *(
                a if role is Operand.INDEPENDENT else e
                for role, a, e in zip(roles, operands, errors)
            )
        )
    if kind == "product":
        a, b = map(abs, operands)
        return run(error + NOISE * a, b) + run(a + error, errors[1])
    if node.op in ("sum", "mean", "cumsum", "avg_pool"):
        return run(error + NOISE * abs(x))
    if node.op in ("max", "min", "max_pool"):
        return _farthest([run(x - error), run(x + error)], exact)
    if node.op in ("softmax", "log_softmax"):
        logarithm = np.log(exact) if node.op == "softmax" else exact
        shared = (np.exp(logarithm) * error).sum(node.attrs["axis"], keepdims=True)
        of_logarithm = error + shared + NOISE * (1 + abs(logarithm))
        return of_logarithm * exact if node.op == "softmax" else of_logarithm
    if node.op == "layer_norm":
        axes, (gamma, beta) = node.attrs["axes"], map(abs, operands[1:])
        deviation = np.sqrt(x.var(axes, keepdims=True) + node.attrs["epsilon"])
        scores = abs(x - x.mean(axes, keepdims=True)) / deviation
        error = error + NOISE * abs(x)
        of_statistics = error.mean(axes, keepdims=True) * (1 + scores)
        return (error + of_statistics) / deviation * gamma + NOISE * beta
    assert kind == "elementwise", f"{node.op} needs a rule for its error"
    choices = ((a - e, a + e) if e.any() else (a,) for a, e in zip(operands, errors))
    inherited = _farthest(itertools.starmap(run, itertools.product(*choices)), exact)
    if node.op == "batch_norm":
        x, gamma, beta, mean, variance = map(abs, operands)
        return inherited + NOISE * run(x, gamma, beta, -mean, variance)
    return inherited + (0 if node.op in EXACT else NOISE * abs(exact))
