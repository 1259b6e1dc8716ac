"""Which CPU we compile for, and what the kernels need to know about it."""

from typing import Any

import tvm
from tvm.target import Target, codegen

from ...errors import Error
from . import instruction_sets
from .failures import last_line
from .fusion.tiles import Cpu

# LLVM's other names for an architecture, and how each system's names begin in a triple.
_ARCHITECTURES = {"amd64": "x86_64", "x86_64h": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {
    "Android": ("android",),
    "Linux with 32-bit pointers": ("gnux32", "muslx32", "gnu_ilp32"),
    "Windows": ("windows", "win32", "mingw", "cygwin", "uefi", "coff"),
    "macOS": ("darwin", "macos", "macho"),
    "iOS": ("ios",),
    "Linux": ("linux",),
    **{name: (name.lower(),) for name in ("FreeBSD", "NetBSD", "OpenBSD", "Solaris", "Fuchsia")},
}


def host_target() -> Target:
    """This machine's CPU. Plain "llvm" has no vector or float16 instructions.

    Its name does not tell all: a virtual machine may hide instructions, or have no known name.
    """
    cpu, triple = codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple()
    named = {"kind": "llvm", "mcpu": str(cpu), "mtriple": str(triple)}
    implied = _instruction_sets(Target(named))
    reported = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    changes = sorted(  # "+" comes first, so that it brings back nothing that a "-" took away
        f"{'+' if has else '-'}{name}"
        for name, has in reported.items()
        if name in instruction_sets.NAMES and bool(has) != (name in implied)
    )
    return Target(named | ({"mattr": changes} if changes else {}))


def parse_target(target: Any) -> Target:
    """An LLVM target from None (this CPU), a string, a dict or a Target."""
    if target is None:
        return host_target()
    try:
        parsed = Target(target)
    except Exception as error:
        raise Error(f"bad target {target!r}: {last_line(error)}") from error
    if parsed.kind.name != "llvm":
        raise Error(f"bad target {target!r}: the kind must be llvm, not {parsed.kind.name}")
    return parsed


def why_foreign(target: Target) -> str | None:
    """Why this machine can't run code for `target`, or None if it can."""
    if platforms := differing_platforms(target):
        return "it is compiled for {}, and this machine is {}".format(*platforms)
    missing = _instruction_sets(target) - _instruction_sets(host_target())
    return f"it needs {', '.join(sorted(missing))}, which this CPU lacks" if missing else None


def differing_platforms(target: Target) -> tuple[str, str] | None:
    """What `target` and this machine are, if their architectures or their systems differ."""
    for describe in architecture, _platform:
        theirs, ours = describe(target), describe(host_target())
        if theirs != ours:
            return theirs, ours
    return None


def _platform(target: Target) -> str:
    """The architecture and the system, whose calling convention and object format code has."""
    return f"{architecture(target)} {_system(target) or _system(host_target())}".strip()


def architecture(target: Target) -> str:
    name = _triple(target)[0]
    return _ARCHITECTURES.get(name, name)


def _system(target: Target) -> str:
    """Empty if the triple names none."""
    parts = _triple(target)[1:]
    found = (name for name, starts in _SYSTEMS.items() if any(p.startswith(starts) for p in parts))
    return next(found, "")


def _triple(target: Target) -> list[str]:
    return str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple()).split("-")


def _instruction_sets(target: Target) -> set[str]:
    return {*map(str, codegen.llvm_get_cpu_features(target))} & instruction_sets.NAMES


def load_time_check(target: Target) -> str | None:
    """LLVM IR that stops a library on a CPU that lacks `target`'s instructions."""
    system = _system(target) or _system(host_target())
    return instruction_sets.load_time_check(_instruction_sets(target), architecture(target), system)


def vector_unit(target: Target) -> Cpu:
    instructions = _instruction_sets(target)
    if "avx512f" in instructions:
        lanes, registers, pairs = 16, 32, "avx512bw" in instructions
    elif "avx" in instructions:
        lanes, registers, pairs = 8, 16, "avx2" in instructions
    else:
        lanes, pairs = 4, architecture(target) == "x86_64"
        registers = 32 if architecture(target) == "aarch64" else 16
    # With VNNI, LLVM merges the addition into the product of pairs, which then wins.
    has_vnni = not instructions.isdisjoint({"avxvnni", "avx512vnni"})
    in_bytes = pairs and lanes > 4 and not has_vnni
    return Cpu(lanes, registers, pairs, in_bytes, architecture(target) not in ("x86_64", "aarch64"))
