"""Converted files on runtimes that really round. `requirements/devices.txt` has those."""

import importlib
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from blocks import stack
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error

pytestmark = [pytest.mark.slow, pytest.mark.relax]


def in_openvino(model, feeds):
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    network = core.read_model(model.SerializeToString())
    return core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feeds)[0]


def in_a_provider(package, model, feeds, **options):
    plugin, settings = importlib.import_module(package), onnxruntime.SessionOptions()
    name = plugin.get_ep_name()
    if all(device.ep_name != name for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    settings.add_provider_for_devices(devices[:1], options)
    return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, feeds)[0]


def on_an_emulated_npu(model, feeds):
    backend = importlib.import_module("onnxruntime_qnn").get_qnn_htp_path()
    options = {"backend_path": backend, "htp_arch": "75", "soc_model": "57"}
    return in_a_provider("onnxruntime_qnn", model, feeds, **options)


def in_webgpu(model, feeds):
    """It needs a Vulkan driver, which may be Mesa's software one."""
    return in_a_provider("onnxruntime_ep_webgpu", model, feeds)


def cases():
    rates = np.logspace(0, -4, 16, dtype="float32")
    rotary = "(int64[64,1] x) => (float[64,16] y) { f = Cast<to=1>(x)  a = Mul(f, w)  y = Cos(a) }"
    mean = "(float[2,4096] x) => (float[2,1] y) { a = Abs(x)  y = ReduceMean(a, last) }"
    return {
        "transformer": (stack(["attention", "gated"] * 2, embedded=True), np.arange(8)),
        "rotary": (parse(rotary, w=rates), np.arange(64)[:, None] * 97),
        "a long mean": (parse(mean, last=np.array([-1])), noise(2, 4096) * 100),
    }


@pytest.mark.parametrize("run", [in_openvino, on_an_emulated_npu, in_webgpu])
@pytest.mark.parametrize("name", cases())
def test_a_float16_file_is_right(name, run, monkeypatch):
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    source, x = cases()[name]
    model = dp.to_onnx(source, precision="float16", samples=[{"x": x}])
    model.opset_import.pop()  # that of local functions
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    got = run(model, {"x": x.astype(dtype)})
    assert relative_error(got, dp.evaluate(source, {"x": x})["y"]) < 0.02
