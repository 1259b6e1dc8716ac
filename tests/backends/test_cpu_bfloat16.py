"""Kernels read bfloat16 weights, and round to bfloat16."""

import numpy as np
import pytest
from cpu_programs import F32, LENGTH, build, check, program, weight
from onnx_models import assert_identical, bfloat16

from tvm_dtype_passes.backends.cpu.fusion.decomposition import expand
from tvm_dtype_passes.graph.builder import op

WINDOW = {"strides": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}


def widened(*shape):
    return op.cast(weight(*shape, dtype="bfloat16"), dtype=F32)


def rounded(x):
    return op.cast(op.barrier(op.cast(x, dtype="bfloat16")), dtype=F32)


@pytest.mark.parametrize("rows", [1, 13, LENGTH])
def test_a_layer_is_one_kernel(rows):
    def layer(x):
        return rounded(x) @ op.transpose(widened(37, 70), axes=(1, 0)) + widened(37)

    values = expand(program(layer, (F32, (rows, 70)))).values()
    assert {x.dtype for x in values if x.constant is not None} == {"bfloat16"}
    assert check(layer, (F32, (rows, 70)), sizes=[{LENGTH: 5}]) == ["product"]


@pytest.mark.parametrize("groups", [1, 20])
def test_convolutions(groups):
    def layer(x):
        return op.conv(x, widened(20, 20 // groups, 3, 3), groups=groups, **WINDOW)

    check(layer, (F32, (1, 20, 5, 6)))


def test_weights_that_are_returned_too():
    check(lambda x: (x @ (weights := widened(9, 20)), weights), (F32, (3, 9)))


def test_rounding_at_every_tie():
    upper = np.arange(2**16, dtype="uint32")[:, None] << 16
    x = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(F32)
    with np.errstate(invalid="ignore"):
        want = x.astype(bfloat16).astype(F32)
        assert_identical(build(program(rounded, (F32, x.shape))).run([x]), [want])
