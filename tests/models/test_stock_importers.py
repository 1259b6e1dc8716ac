"""Public models through TVM's own ONNX importer, as a build script has them."""

import functools
import os
import sys
import types
from pathlib import Path

import onnx
import pytest
import tvm
from figures import error_of, feeds_in, in_onnx_runtime
from modules import IR

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.tvm_ir.version import to_numpy, to_tensor

FOLDER = Path(os.environ.get("MODELS", "build/models"))


@functools.lru_cache(1)
def imported(name):
    model = onnx.load(FOLDER / name / "fp32.onnx")
    if IR == "relax":
        from tvm.relax.frontend.onnx import from_onnx

        return from_onnx(model)
    from tvm.relay.frontend import from_onnx

    # Relay's importer needs this table, which onnx has since removed.
    codes = onnx.helper.get_all_tensor_dtypes()
    table = {code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in codes}
    with pytest.MonkeyPatch.context() as patch:
        mapping = types.SimpleNamespace(TENSOR_TYPE_TO_NP_TYPE=table)
        patch.setitem(sys.modules, "onnx.mapping", mapping)
        return from_onnx(model)[0]


def built_with_our_kernels(module):
    target = dp.host_target()
    if IR == "relax":
        executable = tvm.compile(module, target, relax_pipeline=dp.cpu_pipeline(target))
        return tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
    with dp.cpu_schedules(target) as use_kernels:
        executable = tvm.relay.vm.compile(use_kernels(module), target)
    return tvm.runtime.vm.VirtualMachine(executable, tvm.cpu()).run


@pytest.mark.parametrize(
    ("options", "has_samples", "limit"),
    [
        ({}, False, 1e-4),
        ({"precision": "mixed"}, False, 1e-2),
        ({"precision": "mixed", "unproven": "float16"}, True, 1e-2),
        ({"precision": "float16"}, True, 1e-2),
        ({"precision": "bfloat16"}, False, 8e-2),
    ],
    ids=["float32", "mixed", "mixed with samples", "float16", "bfloat16"],
)
@pytest.mark.parametrize("name", ["minilm", "vit"], scope="module")
def test_each_precision(name, options, has_samples, limit):
    folder = FOLDER / name
    samples = {"samples": feeds_in(folder, "sample")} if has_samples else {}
    module = dp.pipeline(**options, **samples, outputs="float32")(imported(name))
    run, tests = built_with_our_kernels(module), feeds_in(folder, "test")
    inputs = tvm_ir.read(module).main.inputs
    arrays = ([dtypes.convert(feeds[x.name], x.dtype) for x in inputs] for feeds in tests)
    got = [to_numpy(run(*map(to_tensor, given))) for given in arrays]
    assert error_of(got, in_onnx_runtime(folder / "fp32.onnx", tests)) < limit
