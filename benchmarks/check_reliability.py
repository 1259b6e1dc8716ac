"""Counts the planted faults that `check` catches, and the right results that it fails.

    python benchmarks/check_reliability.py FOLDER

A fault changes one operand of one op in the module that `compile` made, which then runs in NumPy
with its rounding. Its size is the most that it moves an element of the output. The noise is the
most that rounding alone does. Right results are those of the real models in each precision, and
those of ONNX's own node cases that have the outputs which ONNX publishes.
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from figures import feeds_in, print_header, print_row
from onnx.backend.test.case.node import collect_testcases

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes
from tvm_dtype_passes.analysis.simulation import relative_error
from tvm_dtype_passes.checking.check import Trial
from tvm_dtype_passes.reference.constants import Constants
from tvm_dtype_passes.reference.interpreter import Interpreter

sys.path += [str(Path(__file__).parents[1] / "tests" / name) for name in ("frontends", "helpers")]
from test_onnx_conformance import imported

OF_EACH_KIND = 8
TOLERANCES = {None: 1e-3, "mixed": 1e-2}  # within which a node case is right, by precision
BANDS = {"10 times the noise or more": 10, "3 to 10 times": 3, "Less": 0}


def wrong_weight(x, rng):
    """One row has the wrong sign, or all is too large."""
    if rng.random() < 0.5:
        return x * (1 + 10 ** rng.uniform(-2, 0))
    x[rng.integers(len(x))] *= -1
    return x


def dropped_bias(x, rng):
    return 0 * x


def wrong_element(x, rng):
    x.flat[rng.integers(x.size)] += x.std() * 10 ** rng.uniform(0, 2)
    return x


def hidden_overflow(x, rng):
    x.flat[rng.integers(x.size)] = np.inf
    return x


def places_in(program):
    """Lists the nodes and the positions of the operands that each kind of fault can strike."""
    constants = Constants(program)
    operands = [
        (node, at, value)
        for node in program.walk()
        for at, value in enumerate(node.inputs)
        if dtypes.is_float(value.dtype)
        and np.prod(value.shape) > 1
        and node.output not in constants
    ]
    suits = {
        wrong_weight: lambda node, value: node.kind == "product" and value in constants,
        dropped_bias: lambda node, value: node.op in ("add", "bias_add") and value in constants,
        wrong_element: lambda node, value: value not in constants,
        hidden_overflow: lambda node, value: node.op == "tanh",
    }
    return {
        fault: [(n, at) for n, at, v in operands if test(n, v)] for fault, test in suits.items()
    }


def run_with(fault, place, program, inputs, rng):
    def adjust(node, operands):
        if node is place[0]:
            operands[place[1]] = fault(operands[place[1]].astype("float64"), rng)
        return operands

    return Interpreter(program, adjust=adjust, rounded=True).run(inputs)


def verdicts(model, feeds):
    """Gives each fault's kind and band, and whether it is caught. One trial judges them all."""
    outcome, rng = model._outcome, np.random.default_rng(0)
    given = [feeds[value.name] for value in outcome.final.main.fed]
    fed = [dtypes.convert(x, value.dtype) for x, value in zip(given, outcome.final.main.fed)]
    trial = Trial(outcome, given, fed, None, None)
    (right,) = trial.stated
    noise = np.abs(right - trial.want[0]).max()
    for fault, places in places_in(outcome.final).items():
        for _ in range(OF_EACH_KIND if places else 0):
            got = run_with(fault, places[rng.integers(len(places))], outcome.final, fed, rng)
            size = np.nan_to_num(np.abs(got[0] - right), nan=np.inf).max() / noise
            band = next(band for band, least in BANDS.items() if size >= least)
            if not (is_caught := not trial.judge(got)) and band == next(iter(BANDS)):
                print(f"missed: a {fault.__name__} of {size:.0f} times the noise", file=sys.stderr)
            yield fault.__name__.replace("_", " "), band, is_caught


def alarms_on_a_model(folder):
    ways = [
        ("bf16.onnx", {}),
        ("fp32.onnx", {}),
        ("fp32.onnx", {"precision": "mixed"}),
        ("fp32.onnx", {"precision": "float16", "samples": feeds_in(folder, "sample")}),
    ]
    for file, options in ways:
        model = dp.compile(folder / file, **options)
        for feeds in feeds_in(folder, "test"):
            if not (check := model.check(feeds)):
                print(folder.name, file, options.get("precision"), check, file=sys.stderr)
            yield not check


def alarms_on_node_cases(step):
    np.random.seed(0)
    warnings.simplefilter("ignore")
    cases = (imported(case) for case in collect_testcases(None) if "expanded" not in case.name)
    for case in [case for case in cases if case.program][::step]:
        for precision, tolerance in TOLERANCES.items():
            try:
                model = dp.compile(case.model, precision=precision)
                got, check = model.run(case.feeds).values(), model.check(case.feeds)
            except dp.Error as refusal:
                print(case.name, precision, refusal, file=sys.stderr)
                continue
            error = max(map(relative_error, got, case.outputs))
            if not check or error > tolerance:
                print(case.name, precision, f"differs by {error:.1g}", check, file=sys.stderr)
            if error <= tolerance and (check or check.first_divergence.cause != "feeds"):
                yield not check


def print_caught(folders):
    planted, caught = Counter(), Counter()
    for folder in folders:
        model = dp.compile(folder / "fp32.onnx", precision="mixed")
        for kind, band, is_caught in verdicts(model, feeds_in(folder, "test")[0]):
            planted[kind, band] += 1
            caught[kind, band] += is_caught
    print_header("Caught", *BANDS)
    for kind in dict.fromkeys(kind for kind, _ in planted):
        print_row(kind, *(f"{caught[kind, band]} of {planted[kind, band]}" for band in BANDS))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, help="the folder that export.py filled")
    parser.add_argument("--names", nargs="+", default=["minilm", "t5"])
    parser.add_argument("--step", type=int, default=16, help="4 takes every fourth node case")
    options = parser.parse_args()
    folders = [options.models / name for name in options.names]
    print_caught(folders)
    print_header("Right results", "False alarms")
    groups = {folder.name: alarms_on_a_model(folder) for folder in folders}
    groups["ONNX's node cases"] = alarms_on_node_cases(options.step)
    for name, alarms in zip(groups, map(list, groups.values())):
        print_row(name, f"{sum(alarms)} of {len(alarms)}")


if __name__ == "__main__":
    main()
