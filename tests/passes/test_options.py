import inspect

import pytest
from onnx_models import parse

import tvm_dtype_passes as dp

SOURCE = parse("(float[2] x) => (y) { y = Relu(x) }")


@pytest.mark.parametrize("name", ["compile", "explain", "pipeline", "to_onnx"])
def test_help_shows_each_option_with_its_default_and_its_meaning(name):
    function = getattr(dp, name)
    parameters = inspect.signature(function).parameters
    assert (parameters["unproven"].default, parameters["keep_io"].annotation) == ("float32", bool)
    assert ("opset" in parameters) == ("opset:" in function.__doc__) == (name == "to_onnx")
    documented = " ".join(line.partition(":")[0] for line in function.__doc__.splitlines()[1:])
    assert set(parameters) - {"source"} <= set(documented.replace(",", "").split())


def test_only_to_onnx_takes_an_opset():
    for call in dp.compile, dp.explain, lambda _, **options: dp.pipeline(**options):
        with pytest.raises(dp.Error, match="opset= has no effect"):
            call(SOURCE, opset=17)


@pytest.mark.parametrize("opset", ["17", 17.0, True, 0])
def test_an_opset_is_a_positive_integer(opset):
    with pytest.raises(dp.Error, match="opset is a positive integer"):
        dp.to_onnx(SOURCE, opset=opset)


@pytest.mark.parametrize(
    "options",
    [
        {"keep_io": "yes"},
        {"max_error": 0.1},
        {"shapes": {"z": 1}},
        {"inputs": {"z": "half"}},
        {"input_ranges": {"z": (0, 1)}},
        {"keep_float32": "z"},
    ],
)
@pytest.mark.parametrize("call", [dp.explain, dp.to_onnx])
def test_an_error_carries_its_option(call, options):
    with pytest.raises(dp.Error) as raised:
        call(SOURCE, precision="mixed", **options)
    assert [raised.value.option] == list(options)
