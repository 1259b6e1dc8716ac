"""Building for a target, exporting, and the fast path in someone else's build script."""

import logging
import platform
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import tvm
from cpu_programs import (
    BATCH,
    F16,
    F32,
    LENGTH,
    LOADERS,
    SCRIPT,
    assert_agrees,
    build,
    check,
    code_of,
    feeds,
    program,
    weight,
)
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes import tvm_ir
from tvm_dtype_passes.backends import cpu
from tvm_dtype_passes.backends.cpu.target import vector_unit
from tvm_dtype_passes.graph.builder import op
from tvm_dtype_passes.tvm_ir.version import IR, to_tensor

TARGETS = {
    "haswell": ("x86_64-linux-gnu", (8, 16)),
    "skylake-avx512": ("x86_64-linux-gnu", (16, 32)),
    "neoverse-n1": ("aarch64-linux-gnu", (4, 32)),
}
FOREIGN = "haswell" if platform.machine() in ("aarch64", "arm64") else "neoverse-n1"


def layers(x):
    hidden = op.cast(op.tanh(op.matmul(x, weight(64, 70), dtype=F32) * 0.1), dtype=F16)
    return op.softmax(op.matmul(hidden, weight(70, 33), dtype=F32) * 0.1, axis=1)


def target(name):
    return {"kind": "llvm", "mtriple": TARGETS[name][0], "mcpu": name}


@pytest.fixture(scope="module")
def source():
    return program(layers, (F16, (40, 64)))


@pytest.fixture(scope="module")
def library(source):
    return build(source)


@pytest.mark.parametrize("rows", [40, BATCH], ids=["static", "symbolic"])
def test_export_runs_on_stock_tvm(rows, tmp_path, capfd):
    source = program(layers, (F16, (rows, 64)))
    library, (x,) = build(source), feeds(source, {BATCH: 9})
    (want,) = library.run([x])
    library.export(tmp_path / "model.so")
    np.save(tmp_path / "x.npy", x)
    loader = LOADERS["relax" if IR == "relax" else "vm" if rows == BATCH else "graph"]
    subprocess.run([sys.executable, "-c", SCRIPT.format(loader)], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), want)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("dtype", "rows", "precision"),
    [
        ("float", 4, "mixed"),
        pytest.param("float", "n", "mixed", marks=pytest.mark.slow_on_relay),
        pytest.param("int64", 4, "mixed", marks=pytest.mark.slow),
        pytest.param("float", 4, "float16", marks=pytest.mark.slow),
    ],
)
def test_an_exported_library_tests_the_ranges_of_its_proofs(dtype, rows, precision, tmp_path):
    text = f"({dtype}[{rows},8] x0) => (y) {{ f = Cast<to=1>(x0)  h = MatMul(f, w)  y = Tanh(h) }}"
    x = np.linspace(-3, 2, 32).reshape(4, 8).astype("int64" if dtype == "int64" else F32)
    options = {"precision": precision, "input_ranges": {"x0": (-3, 2)}, "samples": [{"x0": x}]}
    model = dp.compile(parse(text, w=noise(8, 8)), **options)
    model.export(tmp_path / "model.so")
    library = tvm.runtime.load_module(str(tmp_path / "model.so"))

    def run(x):
        names = {"tvm": tvm, "library": library, "x": x.astype(model.report.inputs["x0"])}
        exec(LOADERS["relax" if IR == "relax" else "vm" if rows == "n" else "graph"], names)
        return names["y"].numpy()

    np.testing.assert_array_equal(run(x), model.run({"x0": x})["y"])
    for outside in x - 1, x + 1:
        with pytest.raises(Exception, match="'x0' lies outside its input_ranges entry of -3 to 2"):
            run(outside)


def test_a_module_carries_the_ranges_to_the_kernels():
    source = parse("(bfloat16[2,8] x) => (y) { y = Mul(x, x) }")
    module = dp.pipeline(input_ranges={"x": (-1, 1)}, keep_io=True)(dp.from_onnx(source))
    run = cpu.build(tvm_ir.read(module, with_sizes=True)).run
    assert np.isnan(run([np.full((2, 8), np.nan, "bfloat16")])[0]).all()
    with pytest.raises(dp.Error, match="'x' lies outside its input_ranges"):
        run([np.full((2, 8), 300, "bfloat16")])


def test_failed_export_leaves_the_file_as_it_was(library, tmp_path, monkeypatch):
    path = tmp_path / "model.so"
    path.write_text("the last release")
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(dp.Error, match=r"can't export .*model\.so"):
        library.export(path)
    assert path.read_text() == "the last release"
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_link_says_why(library, tmp_path, monkeypatch):
    linker = tmp_path / "linker"
    linker.write_text("#!/bin/sh\necho 'cannot find -lm'; echo 'ld returned 1'; exit 1")
    linker.chmod(0o755)
    monkeypatch.setenv("CXX", str(linker))
    with pytest.raises(dp.Error, match=r"model\.so: cannot find -lm; ld returned 1$"):
        library.export(tmp_path / "model.so")


@pytest.mark.parametrize("name", ["out.onnx", "out.json", "out.tar.gz", "out.so.onnx"])
def test_export_refuses_a_name_that_is_no_library(library, tmp_path, name):
    with pytest.raises(dp.Error, match="the result is a compiled library"):
        library.export(tmp_path / name)


def test_export_names_a_missing_compiler(library, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in "CXX", "CC":
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(dp.Error, match=r"no C\+\+ compiler"):
        library.export(tmp_path / "model.so")
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(dp.Error, match=r"absent\+\+"):
        library.export(tmp_path / "model.so")


def test_running_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", "absent++")
    check(layers, (F16, (40, 64)))


def test_export_names_a_missing_folder(library, tmp_path):
    with pytest.raises(dp.Error, match="absent"):
        library.export(tmp_path / "absent" / "model.so")


def test_foreign_target_exports_but_does_not_run(source, tmp_path):
    library = build(source, target(FOREIGN))
    with pytest.raises(dp.Error, match=r"compiled for \w+, and this machine is"):
        library.run(feeds(source, {}))
    with pytest.raises(dp.Error, match=r"set CXX to a compiler for \w+, or export a \.tar"):
        library.export(tmp_path / "model.so")
    library.export(tmp_path / "model.tar")
    with tarfile.open(tmp_path / "model.tar") as archive:
        objects = [archive.extractfile(m).read() for m in archive if m.name.endswith(".o")]
    assert {code[18] for code in objects} == {62 if FOREIGN == "haswell" else 183}  # ELF's machine


@pytest.mark.parametrize("name", TARGETS)
def test_tiles_fit_the_registers_of_the_target(name):
    unit = vector_unit(cpu.parse_target(target(name)))
    assert (unit.lanes, unit.registers) == TARGETS[name][1]
    rows, columns = unit.tile(1024, 1536)
    vectors = columns // unit.lanes
    assert unit.registers * 0.7 < rows * vectors <= unit.registers - vectors - 1


def test_generic_target_is_right_too():
    check(layers, (F16, (40, 64)), target="llvm")


@pytest.mark.parametrize("bad", ["cuda", "no such thing"])
def test_bad_target_is_named(bad):
    with pytest.raises(dp.Error, match=f"bad target '{bad}'"):
        cpu.parse_target(bad)


def test_ops_without_kernels_are_left_to_tvm(caplog):
    def mixed(x):
        wide = op.cast(op.cumsum(x * x, axis=1), dtype="float64")
        product = op.matmul(wide, weight(64, 5, dtype="float64"))
        return op.cast(product, dtype=F32) + 1, op.sin(x) * 2

    check(mixed, (F32, (40, 64)))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_sizes_may_be_zero():
    sizes = [{BATCH: 0, LENGTH: 5}, {BATCH: 3, LENGTH: 0}, {BATCH: 3, LENGTH: 5}]

    def product(x, y):
        return op.matmul(x, y) + 1

    check(product, (F32, (BATCH, LENGTH)), (F32, (LENGTH, 20)), sizes=sizes)


@pytest.mark.relax
def test_pipeline_in_a_relax_build_script(source):
    host = dp.host_target()
    executable = tvm.compile(tvm_ir.write(source), host, relax_pipeline=dp.cpu_pipeline(host))
    assert "dtype_passes_product" in executable.as_text()
    main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
    assert_agrees(source, lambda arrays: [main(to_tensor(*arrays)).numpy()], feeds(source, {}))
    with pytest.raises(dp.Error, match="is for Relay"), dp.cpu_schedules():
        pass


@pytest.mark.relay
@pytest.mark.parametrize("level", [0, 3])
def test_schedules_in_a_relay_build_script(source, level):
    from tvm import relay
    from tvm.contrib.graph_executor import GraphModule

    def registered():
        names = [name for name in tvm._ffi.registry.list_global_func_names() if "relay.ext" in name]
        return sorted(names), relay.op.get("erf").get_attr("FShapeFunc")

    before, host = registered(), dp.host_target()
    with dp.cpu_schedules(host) as use_kernels, tvm.transform.PassContext(opt_level=level):
        factory = relay.build(use_kernels(tvm_ir.write(source)), host)
    assert registered() == before
    assert "dtype_passes_product" in factory.get_graph_json()
    graph = GraphModule(factory["default"](tvm.cpu()))

    def run(arrays):
        graph.run(x0=arrays[0])
        return [graph.get_output(0).numpy()]

    assert_agrees(source, run, feeds(source, {}))
    with pytest.raises(dp.Error, match="is for Relax"):
        dp.cpu_pipeline()


@pytest.mark.slow_on_relay
def test_a_cpu_without_atomics_needs_no_library_for_them(source):
    library = build(source, {"kind": "llvm", "mtriple": "arm-linux-gnueabihf"})
    assert "__atomic" not in code_of(library, "asm")
