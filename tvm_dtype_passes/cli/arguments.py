"""The command's flags and their help. This imports neither TVM nor NumPy."""

import argparse
import contextlib
import functools
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

_EXAMPLES = {
    "demo": ["demo"],
    "compile": [
        "compile t5.onnx -o t5.so --outputs float32",
        "compile net.onnx -o net.so --inputs image=uint8 --shapes image=1,3,224,224",
    ],
    "convert": [
        "convert t5.onnx -o t5_fp16.onnx --precision mixed",
        "convert vae.onnx -o vae_fp16.onnx --precision float16 --samples a.npz b.npz",
    ],
    "check": [
        "check t5.onnx --feeds c.npz",
        "check net.onnx --feeds test_data_set_0 --json",
    ],
    "explain": [
        "explain t5.onnx --samples a.npz b.npz --html t5.html",
        "explain net.onnx --input-ranges image=-3,3",
    ],
}
_FEEDS = ".npz, .npy or NAME=FILE.npy files, folders of them, or ONNX test_data_set folders"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "tvm-dtype-passes",
        description="Get an ONNX model's dtypes right, and compile it with TVM or write it back.",
        **_with_examples([lines[0] for lines in _EXAMPLES.values()]),
    )
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        sentence, epilog = f"{purpose[0].upper()}{purpose[1:]}.", _with_examples(_EXAMPLES[name])
        return commands.add_parser(name, help=purpose, description=sentence, **epilog)

    command("demo", "legalize a small bfloat16 model that a plain rename to float16 breaks")

    compile = command("compile", "write a library that stock TVM loads, and print the report")
    library = "the library to write. It is for this CPU; `--target llvm` gives a portable one"
    compile.add_argument("-o", "--output", metavar="LIB", type=Path, required=True, help=library)

    convert = command("convert", "write the model as ONNX in 16 bits, and print the report")
    file = "the file to write"
    convert.add_argument("-o", "--output", metavar="ONNX", type=Path, required=True, help=file)
    convert.add_argument("--opset", metavar="N", type=int, help="the highest opset it may have")

    check = command("check", "compile, run, and compare with NumPy")
    _several(check, "--feeds", "FILE", f"what to run on: {_FEEDS} (default: seeded random feeds)")
    check.add_argument("--rtol", type=float, help="relative tolerance (default: from the dtypes)")
    check.add_argument("--atol", type=float, help="absolute tolerance (default: from the dtypes)")

    explain = command("explain", "say what would become float16 and why, without compiling")
    explain.add_argument("--html", metavar="PAGE", type=Path, help="also write one web page")

    for takes_a_model in compile, convert, check, explain:
        takes_a_model.add_argument("model", metavar="MODEL", type=Path, help="an ONNX file")
        takes_a_model.add_argument("--json", action="store_true", help="print the result as JSON")
        _add_compile_options(takes_a_model.add_argument_group("options of the passes"))
    for builds in compile, check, explain:
        builds.add_argument("--target", help="an LLVM target, as JSON or a tag (default: this CPU)")
    return top


def as_flag(option: str, value: object) -> str:
    """Write an option, and its value if it has one, as a shell takes them."""
    words = [] if value is None or value is True else value if isinstance(value, list) else [value]
    return shlex.join([f"--{option.removesuffix('=').replace('_', '-')}", *map(str, words)])


def _add_compile_options(group: Any) -> None:
    flag, several = group.add_argument, functools.partial(_several, group)
    flag(
        "--precision",
        choices=["mixed", "bfloat16", "float16"],
        help="float16 where it is safe, bfloat16 products, or float16 and nothing else "
        "(default: only bfloat16 is changed)",
    )
    flag("--max-error", metavar="ERROR", type=float, help="the relative error allowed on samples")
    bf16 = "what bfloat16 becomes (default: float16, where that is safe)"
    flag("--bf16", choices=["float16", "float32", "keep"], default="float16", help=bf16)
    several("--samples", "FILE", f"feeds on which to observe ranges: {_FEEDS}")
    several("--input-ranges", "NAME=LOW,HIGH", "bounds for proofs", _named(float))
    unproven = "of a tensor without a proof: float32 (the default), or float16 at a risk"
    flag("--unproven", metavar="DTYPE", default="float32", help=unproven)
    several("--keep-float32", "PATTERN", "names of tensors and ops that get float32")
    flag("--keep-io", action="store_true", help="leave inputs and outputs their dtypes")
    flag("--params", metavar="NPZ", type=Path, help="inputs to bind as constants")
    for side in "inputs", "outputs":
        several(f"--{side}", "[NAME=]DTYPE", f"for all {side}, by position, or by name or pattern")
    several("--shapes", "NAME=D1,D2", "fix an input's shape, or a named dimension", _named(int))


def _several(to: Any, flag: str, metavar: str, help: str, type: Callable[..., Any] = str) -> None:
    to.add_argument(flag, metavar=metavar, help=help, type=type, nargs="+", action="extend")


def _named(number: type) -> Callable[[str], tuple[str, tuple[float, ...]]]:
    def parse(text: str) -> tuple[str, tuple[float, ...]]:
        name, _, numbers = text.rpartition("=")
        with contextlib.suppress(ValueError):
            if name:
                return name, tuple(map(number, numbers.strip("()[]").split(",")))
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, '=', and numbers with commas")

    return parse


def _with_examples(lines: list[str]) -> dict[str, Any]:
    examples = "".join(f"  tvm-dtype-passes {line}\n" for line in lines)
    return {
        "epilog": f"examples:\n{examples}\nexit status: 0 success, 1 a failed check, 2 bad input",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
