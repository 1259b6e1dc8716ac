"""A relation between tensors tightens a bound only where it holds."""

import numpy as np
from onnx_models import parse

from tvm_dtype_passes.analysis.intervals import Interval
from tvm_dtype_passes.analysis.propagation import Propagation
from tvm_dtype_passes.formats import LEGALIZING
from tvm_dtype_passes.frontends.sources import read


def peaks_of_a_weighted_sum(weights, inputs, ranges):
    """Bound a sum of 64 ones for each range of the first input, with one `Propagation`."""
    text = f"({inputs}) => (y) {{ {weights}  y = MatMul(w, ones) }}"
    program = read(parse(text, zero=np.float32(0), ones=np.ones((64, 2), "float32")))
    propagation, x, y = (
        Propagation(program, LEGALIZING, []),
        program.inputs()[0],
        program.main.outputs[0],
    )
    return [propagation.bounds({x: Interval(*ends)})[y].peak for ends in ranges]


def test_probabilities_that_are_broadcast_along_their_row_add_up_to_more_than_one():
    weights = "p = Softmax(x)  w = Where(hidden, zero, p)"
    (peak,) = peaks_of_a_weighted_sum(weights, "float[4,1] x, bool[4,64] hidden", [(0, 1)])
    assert peak >= 64


def test_rows_that_add_up_to_one_under_some_bounds_need_not_under_others():
    weights = "p = Softmax(s)  w = Where(hidden, x, p)"
    inputs = "float[4,64] x, float[4,64] s, bool[4,64] hidden"
    tight, loose = peaks_of_a_weighted_sum(weights, inputs, [(0, 0), (0, 1)])
    assert tight < 2
    assert loose >= 64
