"""The kernels for 64-bit ARM, run under qemu. Relay's are the same."""

import functools
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cpu_programs import F16, F32, LENGTH, assert_agrees, feeds, program, weight

from tvm_dtype_passes.backends.cpu.codegen import compile_functions, kernel_function
from tvm_dtype_passes.backends.cpu.codegen.code import size_vectors
from tvm_dtype_passes.backends.cpu.exporting import assembled
from tvm_dtype_passes.backends.cpu.target import load_time_check, parse_target, vector_unit
from tvm_dtype_passes.backends.cpu.use_kernels import launches_of
from tvm_dtype_passes.graph import dims
from tvm_dtype_passes.graph.builder import op

COMPILER = shutil.which("aarch64-linux-gnu-gcc")
QEMU = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.relax,
    pytest.mark.skipif(not (COMPILER and QEMU), reason="needs qemu-user and gcc-aarch64-linux-gnu"),
]
TARGET = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}
WINDOW = {"strides": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}
matmul, conv = (
    functools.partial(op.matmul, dtype=F32),
    functools.partial(op.conv, dtype=F32, **WINDOW),
)
CASES = {
    "product": (lambda x: op.erf(matmul(x, weight(300, 77)) * 0.05), (F16, (LENGTH, 300))),
    "parameter": (
        lambda x, w: matmul(x, w, transpose_b=True),
        (F16, (LENGTH, 260)),
        (F16, (259, 260)),
    ),
    "integers": (
        lambda x: op.matmul(x, weight(100, 37, dtype="int8"), dtype="int32"),
        ("int8", (23, 100)),
    ),
    "convolution": (lambda x: op.relu(conv(x, weight(21, 20, 3, 3))), (F16, (2, 20, 9, 11))),
    "depthwise": (lambda x: conv(x, weight(20, 1, 3, 3), groups=20), (F16, (1, 20, 9, 11))),
    "winograd": (lambda x: conv(x, weight(64, 64, 3, 3)), (F16, (1, 64, 14, 16))),
    "attention": (
        lambda q, k, v: matmul(op.softmax(matmul(q, k), axis=2), v),
        *((F32, shape) for shape in [(3, 50, 8), (3, 8, LENGTH), (3, LENGTH, 12)]),
    ),
    "functions": (
        lambda x: op.cast(
            op.transpose(op.tanh(x) + op.sigmoid(x) * op.exp(x), axes=(1, 0)), dtype=F16
        ),
        (F32, (LENGTH, 70)),
    ),
}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    import tvm_ffi.libinfo

    path, helpers = (
        tmp_path_factory.mktemp("arm") / "runner",
        Path(__file__).parent.parent / "helpers",
    )
    headers = [f"-I{folder}" for folder in tvm_ffi.libinfo.include_paths()]
    subprocess.run([COMPILER, *headers, helpers / "kernel_runner.c", "-o", path], check=True)
    loader = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True)
    return [QEMU, "-L", Path(loader.strip()).resolve().parent.parent, path]


def linked(module, folder):
    target, objects = parse_target(TARGET), str(folder / "kernels.o")
    module.write_to_file(objects, "o")
    check = assembled(load_time_check(target), target, folder)
    subprocess.run([COMPILER, "-shared", objects, check, "-o", folder / "kernels.so"], check=True)
    return folder / "kernels.so"


def packed(array):
    code = {"i": 0, "u": 1, "f": 2}[array.dtype.kind]
    fields = code, 8 * array.itemsize, 1, array.ndim, *array.shape, array.nbytes
    return struct.pack(f"<BBHi{array.ndim + 1}q", *fields) + array.tobytes()


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_numpy(name, runner, tmp_path):
    source, target = program(*CASES[name]), parse_target(TARGET)
    launches, outputs = launches_of(source.main, cpu := vector_unit(target))
    functions = {f"k{n}": kernel_function(x.kernel, cpu, {}) for n, x in enumerate(launches)}
    library = linked(compile_functions(functions, {}, target), tmp_path)

    def run(inputs, sizes):
        arrays = dict(zip(source.main.inputs, inputs))
        for name, (kernel, operands, result) in zip(functions, launches):
            shapes = [dims.substitute(shape, sizes) for _, shape in kernel.arrays]
            given = [arrays.get(x, x.constant).reshape(n) for x, n in zip(operands, shapes)]
            given += [np.int64(dims.substitute(x, sizes)) for x in size_vectors(kernel.symbols, ())]
            data = b"".join(map(packed, [*given, np.zeros(shapes[-1], result.dtype)]))
            output = subprocess.check_output([*runner, library, f"__tvm_ffi_{name}"], input=data)
            arrays[result] = np.frombuffer(output, result.dtype)
        shapes = [dims.substitute(value.shape, sizes) for value in source.main.outputs]
        return [arrays[value].reshape(shape) for value, shape in zip(outputs, shapes)]

    for sizes in {LENGTH: 1}, {LENGTH: 45}:
        assert_agrees(source, functools.partial(run, sizes=sizes), feeds(source, sizes))


def test_a_library_names_what_an_older_arm_lacks(runner, tmp_path):
    target = parse_target(TARGET)
    (launch,), _ = launches_of(program(op.abs, (F32, (9,))).main, vector_unit(target))
    module = compile_functions(
        {"k": kernel_function(launch.kernel, vector_unit(target), {})}, {}, target
    )
    command = [QEMU, "-cpu", "cortex-a53", *runner[1:], linked(module, tmp_path), "__tvm_ffi_k"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.returncode == 1
    assert "compiled for a CPU with lse, which this one lacks" in done.stderr
