"""ONNX's own node cases, imported and run in NumPy: right, or refused for a known reason."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_models import assert_close, interpreted, reference

from tvm_dtype_passes import dtypes
from tvm_dtype_passes.errors import Error
from tvm_dtype_passes.frontends.onnx import read

# What docs/onnx.md lists as refused.
REFUSALS = re.compile(
    "which TVM cannot hold|must be a tensor|ops of the domain|the ratio must be constant"
    "|the bits of a float|opset 8's form|whether an optional is empty|different numbers of tensors"
    r"|\((Random\w+|ImageDecoder|TfIdfVectorizer|DequantizePacked)\b.*not supported"
)


@pytest.fixture(scope="module")
def cases():
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if "expanded" not in case.name]


def as_array(data):
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def prepared(case):
    """The model, its feeds and its results. Axes and shapes are constants, as in exports."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, outputs = ([as_array(data) for data in side] for side in case.data_sets[0])
    feeds = {}
    for position, (info, array) in enumerate(zip(case.model.graph.input, inputs)):
        is_short = isinstance(array, np.ndarray) and array.ndim <= 1 and array.size <= 8
        if position and is_short and array.dtype.kind in "ib":
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
            model.graph.input.remove(info)
        else:
            feeds[info.name] = array
    return model, feeds, outputs


@pytest.fixture(scope="module")
def imports(cases):
    """Each case by name: prepared, or the error that refuses it."""
    found = {}
    for case in cases:
        found[case.name] = prepared(case)
        try:
            read(found[case.name][0])
        except Error as error:
            found[case.name] = error
    return found


@pytest.fixture(scope="module")
def accepted(imports):
    return {name: case for name, case in imports.items() if not isinstance(case, Error)}


def assert_each(check, cases):
    failures = []
    for name, case in cases.items():
        try:
            check(*case)
        except (AssertionError, Error) as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:300]}")
    assert cases and not failures, "\n".join(failures)


def test_each_refusal_is_documented(imports):
    refused = {name: str(error) for name, error in imports.items() if isinstance(error, Error)}
    assert {name: why for name, why in refused.items() if not REFUSALS.search(why)} == {}


def test_results_are_those_that_onnx_publishes(accepted):
    def check(model, feeds, want):
        got = interpreted(model, feeds, rounded=True)
        assert [array.dtype for array in got] == [array.dtype for array in want]
        # Some are published with four digits, and those of 16 bits were computed in 16 bits.
        is_half = any(array.dtype.name in dtypes.HALVES for array in want)
        assert_close(got, want, tolerance=2e-2 if is_half else 2e-4)

    assert_each(check, accepted)


def test_kernels_agree_with_the_reference_in_float64(accepted):
    def check(model, feeds, _):
        wide = {name: dtypes.widen(array) for name, array in feeds.items()}
        widened = onnx.ModelProto()
        widened.CopyFrom(model)
        for info in widened.graph.input:
            info.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(
                wide[info.name].dtype
            )
        for info in widened.graph.output:
            info.ClearField("type")
        # The reference keeps float attributes, and some of its own steps, in float32.
        assert_close(interpreted(widened, wide), reference(model, feeds), tolerance=2e-6)

    assert_each(check, accepted)


def test_a_symbolic_first_axis_changes_no_result(accepted):
    def check(model, feeds, _):
        symbolic = onnx.ModelProto()
        symbolic.CopyFrom(model)
        symbolic.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
        assert_close(interpreted(symbolic, feeds), interpreted(model, feeds))

    batched = {
        name: (model, feeds, want)
        for name, (model, feeds, want) in accepted.items()
        if feeds and next(iter(feeds.values())).ndim > 1
    }
    assert_each(check, batched)
