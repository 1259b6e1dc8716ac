"""Writes a compiled module to a file, or says why it can't."""

import contextlib
import os
import re
import shutil
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import tvm

from ...errors import Error
from ...files import replacing, require_folder
from ...tvm_ir.version import IR, cc
from .target import differing_platforms, load_time_check

_LIBRARY_NAME = re.compile(r"\.(so(\.\d+)*|dso|dylib|dll|tar|wasm)$")
_DONE, _FATAL = "exported", "LLVM ERROR: "
_NO_CAUSE = ("Compilation error:", "Tar error:", "Command line:")
_MOST_LINES = 5


def require_exportable(path: Path, target: Any) -> None:
    require_folder(path)
    if path.suffix and not _LIBRARY_NAME.search(path.name):
        raise Error(
            f"can't export {path}: the result is a compiled library, and no {path.suffix} file. "
            "End its name in .so, or in .tar for the unlinked objects"
        )
    if path.suffix != ".tar" and (reason := _why_no_linker(target)):
        raise Error(f"can't export {path}: {reason}")


def _why_no_linker(target: Any) -> str | None:
    compiler, platforms = cc.get_cc(), differing_platforms(target)
    if compiler is None:
        return "no C++ compiler (g++ or clang++) on PATH or in CXX"
    if shutil.which(compiler) is None:
        return f"the C++ compiler {compiler} does not exist"
    if platforms and "CXX" not in os.environ:
        return f"set CXX to a compiler for {platforms[0]}, or export a .tar to link there"
    return None


def write(compiled: Any, target: Any, path: Path) -> None:
    """Export, from a forked child if possible, since LLVM ends a process that fails to write."""
    check = load_time_check(target)

    def export() -> None:
        objects = [assembled(check, target, Path(scratch))] if check else []
        compiled.export_library(str(draft), addons=objects)

    with replacing(path) as draft, tempfile.TemporaryDirectory() as scratch:
        if not hasattr(os, "fork"):
            return export()
        reading, writing = os.pipe()
        with open(reading, errors="replace") as messages:
            with open(writing, "w") as stderr:
                if not (child := os.fork()):
                    _export_and_exit(export, scratch, stderr)
            lines = []
            try:
                for line in messages:
                    lines.append(line.strip())
                    if line.startswith(_FATAL):  # it may now hang, in TVM's destructors
                        lines = [f"{lines[-1].removeprefix(_FATAL)}, in {Path(scratch).parent}"]
                        break
            finally:
                with contextlib.suppress(ProcessLookupError, ChildProcessError):
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)
        if lines[-1:] != [_DONE]:
            causes = [line for line in lines if line and not line.startswith(_NO_CAUSE)]
            cause = "; ".join(causes[-_MOST_LINES:]) or "the linker failed, and said nothing"
            raise Error(f"can't export {path}: {cause}")


def _export_and_exit(export: Callable[[], None], scratch: str, stderr: Any) -> NoReturn:
    try:
        os.dup2(stderr.fileno(), 2)
        tempfile.tempdir = scratch  # which the parent removes, however this ends
        export()
        print(f"\n{_DONE}", file=stderr, flush=True)
    except Exception as error:
        print(str(error) or repr(error), file=stderr, flush=True)
    finally:
        os._exit(0)


def assembled(text: str, target: Any, folder: Path) -> str:
    """The path of an object file of this LLVM IR, for any CPU of the target's architecture."""
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")(str(target), "empty")
    lines = (empty.get_source if IR == "relay" else empty.inspect_source)("ll").splitlines()
    layout = [line for line in lines if line.startswith("target ")]
    source, result = folder / "cpu_check.ll", str(folder / "cpu_check.o")
    source.write_text("\n".join([*layout, text]))
    module = tvm.runtime.load_module(str(source))
    (module.save if IR == "relay" else module.write_to_file)(result, "o")
    return result
