"""Which targets mean this machine, and what happens on other CPUs and systems."""

import platform
import shutil
import subprocess
import sys

import pytest
from onnx_models import assert_identical, compiled, noise, one_node

import tvm_dtype_passes as dp

pytestmark = pytest.mark.skipif(
    (platform.machine(), platform.system()) != ("x86_64", "Linux"), reason="about x86-64 Linux"
)
FEEDS = {"x": noise(3)}


def run_for(triple):
    return compiled(one_node("Abs", FEEDS), target={"kind": "llvm", "mtriple": triple})(FEEDS)


def test_amd64_is_x86_64():
    assert_identical(run_for("amd64-linux-gnu"), [abs(FEEDS["x"])])


@pytest.mark.parametrize(
    ("triple", "system"), [("x86_64-pc-windows-msvc", "Windows"), ("x86_64-apple-darwin", "macOS")]
)
def test_a_model_for_another_system_does_not_run(triple, system):
    with pytest.raises(dp.Error, match=f"can't run here: it is compiled for x86_64 {system}"):
        run_for(triple)


SMALL = """
import numpy as np, onnx.parser, tvm_dtype_passes as dp
source = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18]>'
    'g (float[64,64] x) => (float[64,64] y) { y = MatMul(x, x) }')
model = dp.compile(source)
assert model.run({"x": np.ones((64, 64), "float32")})["y"][0, 0] == 64
"""
QEMU = shutil.which("qemu-x86_64-static") or shutil.which("qemu-x86_64")
needs_qemu = pytest.mark.skipif(not QEMU, reason="needs qemu-user")


def test_it_works_without_the_calls_that_windows_lacks(tmp_path):
    lacking = """
import mmap, os, signal, sys, onnx, tvm, sympy, concurrent.futures.thread
sys.modules["resource"] = None
del os.sysconf, os.register_at_fork, os.fork, signal.SIGKILL, mmap.MADV_DONTNEED
"""
    calls = "model.export('model.so'); dp.to_onnx(source, 'model.onnx', precision='mixed')"
    subprocess.run([sys.executable, "-c", lacking + SMALL + calls], cwd=tmp_path, check=True)
    assert {path.name for path in tmp_path.iterdir()} == {"model.so", "model.onnx"}


@needs_qemu
@pytest.mark.slow
def test_the_default_target_has_only_what_the_cpu_reports():
    """qemu has that CPU's name, and no AVX-512."""
    subprocess.run([QEMU, "-cpu", "Skylake-Server", sys.executable, "-c", SMALL], check=True)


@needs_qemu
@pytest.mark.parametrize(
    ("cpu", "lacking"), [("Haswell", None), ("IvyBridge", "fma"), ("Haswell,-xsave", "avx")]
)
def test_a_library_names_the_instructions_that_a_cpu_lacks(cpu, lacking, haswell_library):
    load = "import ctypes, os, sys; ctypes.CDLL(None).dlopen(sys.argv[1].encode(), os.RTLD_LAZY)"
    command = [QEMU, "-cpu", cpu, sys.executable, "-Sc", load, haswell_library]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == bool(lacking)
    assert not lacking or f"compiled for a CPU with {lacking}, which this one lacks" in done.stderr


@pytest.fixture(scope="module")
def haswell_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "model.so"
    dp.compile(one_node("Abs", FEEDS), target={"kind": "llvm", "mcpu": "haswell"}).export(path)
    return path
