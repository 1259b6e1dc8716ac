import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from onnx_models import bfloat16, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.cli import main
from tvm_dtype_passes.cli.arguments import as_flag

X, IDS = noise(2, 4, dtype="bfloat16"), np.array([2, 0])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside a model and feeds, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    text = """(bfloat16[n,4] x, int64[n] ids) => (y) {
        rows = Gather(table, ids)  big = Mul(x, k)  back = Div(big, k)  y = Add(back, rows)
    }"""
    onnx.save(parse(text, table=noise(3, 4, dtype="bfloat16"), k=bfloat16(1024)), "m.onnx")
    np.savez("a.npz", x=X, ids=IDS)
    np.savez_compressed("large.npz", x=X.astype("float32") * 512, ids=IDS)
    np.save("x.npy", X)
    np.save("ids.npy", IDS)
    Path("arrays").mkdir()
    np.save("arrays/x.npy", X)
    np.save("arrays/ids.npy", IDS)
    Path("sets/test_data_set_0").mkdir(parents=True)
    for position, array in enumerate([X, IDS]):
        tensor = onnx.numpy_helper.from_array(array)
        onnx.save_tensor(tensor, f"sets/test_data_set_0/input_{position}.pb")
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_help_has_examples_and_imports_no_tvm():
    command = [sys.executable, "-X", "importtime", "-m", "tvm_dtype_passes", "check", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tvm-dtype-passes check t5.onnx" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"tvm", "numpy"}


def test_demo(run):
    status, out, _ = run("demo")
    assert status == 0
    assert out.index("scores: nan") < out.index("passed") < out.index("The weights go from")
    assert "unproven" not in out


@pytest.mark.parametrize(
    "samples",
    ["a.npz", "x.npy ids.npy", "ids=ids.npy x=x.npy", "arrays", "sets", "sets/test_data_set_0"],
)
def test_every_kind_of_file_gives_the_same_ranges(run, samples):
    status, out, err = run(f"explain m.onnx --json --samples {samples}")
    ranges = {tensor["name"]: tensor["range"] for tensor in json.loads(out)["tensors"]}
    assert (status, ranges["x"]) == (0, {"low": float(X.min()), "high": float(X.max())})
    assert "warning" not in err


def test_a_folder_of_archives_gives_a_set_for_each(run):
    assert "Of 2 sets of feeds" in run("check m.onnx --samples . --feeds .")[2]


def test_compile_writes_a_library(run):
    options = "--input-ranges x=-8,8 --inputs x=fp32 --outputs FP32 --shapes x=2,4"
    status, out, err = run(f"compile m.onnx -o m.so --json {options}")
    report = json.loads(out)
    assert (status, report["inputs"]["x"], report["outputs"]) == (0, "float32", {"y": "float32"})
    assert tvm.runtime.load_module("m.so") is not None
    assert "m.so is for this CPU" in err
    assert "this CPU" not in run("compile m.onnx -o m.so --shapes n=2 --target llvm")[2]


@pytest.mark.parametrize(
    ("precision", "place"), [("mixed", "both"), ("bfloat16", "does not load"), ("float16", "NPU")]
)
def test_convert_ends_by_saying_where_the_file_runs(run, precision, place):
    onnx.save(parse("(float[2] x) => (y) { y = Relu(x) }"), "plain.onnx")
    options = f"--precision {precision} --opset 23 --outputs y*=half --samples x2.npy --json"
    np.save("x2.npy", noise(2))
    status, out, err = run(f"convert plain.onnx -o out.onnx {options}")
    assert (status, json.loads(out)["outputs"]) == (0, {"y": "float16"})
    assert err.splitlines()[-1].startswith("Wrote out.onnx")
    assert place in err.splitlines()[-1]


def test_a_folder_of_arrays_gives_a_set_for_each_if_there_is_one_input(run):
    onnx.save(parse("(float[2] x) => (y) { y = Relu(x) }"), "plain.onnx")
    Path("images").mkdir()
    for name in "abc":
        np.save(f"images/{name}.npy", noise(2))
    assert "Of 3 sets of feeds" in run("check plain.onnx --feeds images")[2]


def test_a_report_names_flags(run):
    status, out, _ = run("explain m.onnx --samples a.npz --keep-float32 big --html m.html")
    assert status == 0
    for text in out, Path("m.html").read_text("utf-8"):
        assert "--unproven float16 would narrow" in text
        assert "--keep-float32 matches it" in text


@pytest.mark.parametrize(
    ("option", "value", "flag"),
    [
        ("shapes=", None, "--shapes"),
        ("keep_io", True, "--keep-io"),
        ("max_error", 1, "--max-error 1"),
        ("keep_float32", ["a/b", "c d"], "--keep-float32 a/b 'c d'"),
    ],
)
def test_an_option_is_written_as_a_shell_takes_it(option, value, flag):
    assert as_flag(option, value) == flag


def test_python_gets_keywords_again_after_a_command(run):
    assert "--max-error is measured on samples" in run("explain m.onnx --max-error 1")[2]
    with pytest.raises(dp.Error, match="max_error is measured on samples, so pass samples= too"):
        dp.explain("m.onnx", max_error=1)


def test_a_failed_check_exits_1(run):
    status, out, _ = run(
        "check m.onnx --samples a.npz --unproven float16 --feeds a.npz large.npz --json"
    )
    assert (status, json.loads(out)["first_divergence"]["name"]) == (1, "big")


def test_check_makes_feeds_and_says_so(run):
    status, out, err = run("check m.onnx")
    assert (status, "passed" in out) == (0, True)
    assert "seeded random" in err
    assert "assumed" not in err


def test_the_default_plan_is_right_past_the_samples(run):
    assert run("check m.onnx --samples a.npz --feeds large.npz")[0] == 0


def test_assumptions_are_a_warning(run):
    assert "tensors are assumed to suit float16" in run("explain m.onnx --unproven float16")[2]


def test_explain_writes_a_page(run):
    assert run("explain m.onnx --samples large.npz --html m.html")[0] == 0
    page = Path("m.html").read_text("utf-8")
    assert ">big</td>" in page
    assert "data:image/png" in page


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain nothing.onnx", "nothing.onnx"),
        ("explain m.onnx --outputs float99", "unknown dtype 'float99'"),
        ("explain m.onnx --outputs z=half", "the outputs are 'y'"),
        ("explain m.onnx --samples nothing.npz", "can't read nothing.npz"),
        ("explain m.onnx --samples x.npy", "the input 'ids' is missing"),
        ("explain m.onnx --samples objects.npy", "objects.npy is not an .npy file of numbers"),
        ("explain m.onnx --samples objects.npz", "objects.npz is not an .npz file of numbers"),
        ("explain m.onnx --samples pickle.npz", "pickle.npz is not an .npz file"),
        ("explain m.onnx --samples empty", "the folder empty holds no .npz, .npy or"),
        ("explain plain.onnx --samples nothing.npz", "can't read nothing.npz"),
        ("check plain.onnx --samples x=nothing.npy", "can't read nothing.npy"),
        ("check plain.onnx --shapes n=100000000000000", "no memory holds 'x'"),
        ("explain m.onnx --shapes batch=1", "--shapes names 'batch', but"),
        ("explain m.onnx --input-ranges z=0,1", "--input-ranges: there is no input 'z'"),
        ("explain m.onnx --keep-float32 keep_io", "--keep-float32: 'keep_io' matches no"),
        ("convert m.onnx -o out.onnx --opset 9", "--opset 9 cannot lower"),
        ("compile m.onnx -o out.onnx", "the result is a compiled library"),
        ("explain m.onnx --samples x.pt", "x.pt is not an .npz file of numbers: it holds other"),
        ("explain x.pt", "this is a zip archive"),
        ("check m.onnx --feeds a.npz x.npy", "--feeds, set 2: the input 'ids' is missing"),
        ("explain m.onnx --target junk", "bad target 'junk'"),
        ("compile m.onnx -o no/m.so", "there is no folder no"),
        ("compile m.onnx -o m.onnx", "the command reads that file"),
    ],
)
def test_bad_input_exits_2_with_one_line(run, line, message):
    np.save("objects.npy", np.array([Touches()]))
    np.savez("objects.npz", x=np.array([Touches()]))
    Path("pickle.npz").write_bytes(pickle.dumps(Touches()))
    Path("empty").mkdir()
    onnx.save(parse("(float[n] x) => (y) { y = Relu(x) }"), "plain.onnx")
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps(Touches()))
    status, out, err = run(line)
    (error,) = (text for text in err.splitlines() if not text.endswith("..."))
    assert (status, out) == (2, "")
    assert error.startswith("error: ")
    assert message in error
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("command", ["compile big.onnx -o", "explain big.onnx --html"])
@pytest.mark.parametrize("victim", ["weights.data", "x.npy", "sets/b.npz"])
def test_no_command_writes_over_a_file_that_it_reads(run, command, victim):
    source = parse(
        "(bfloat16[1,64] x) => (y) { y = MatMul(x, w) }", w=noise(64, 64, dtype="bfloat16")
    )
    onnx.save(source, "big.onnx", save_as_external_data=True, location="weights.data")
    np.save("x.npy", noise(1, 64))
    np.savez("sets/b.npz", x=noise(1, 64))
    before = Path(victim).read_bytes()
    status, _, err = run(f"{command} {victim} --samples x=x.npy sets")
    assert (status, Path(victim).read_bytes()) == (2, before)
    assert "the command reads that file" in err
