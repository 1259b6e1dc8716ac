"""Which CPU we compile for, and what the kernels need to know about it."""

from typing import Any

import tvm
from tvm.target import Target, codegen

from ...errors import Error
from . import instruction_sets
from .failures import last_line
from .fusion.terms import Dot
from .fusion.tiles import Cpu

# By lanes. Each multiplies neighbours two by two, and adds up the two products in twice the width.
_MULTIPLY_AND_ADD = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
_WITH_ONE_INTEGER_MULTIPLIER = ("bdver4", "znver1", "znver2", "haswell", "broadwell")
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
    parsed = host_target() if target is None else _any_target(target)
    if parsed.kind.name != "llvm":
        raise Error(f"bad target {target!r}: the kind must be llvm, not {parsed.kind.name}")
    return parsed


def is_a_cpu(target: Any) -> bool:
    return bool(_any_target(target).kind.name == "llvm")


def _any_target(target: Any) -> Target:
    try:
        return Target(target)
    except Exception as error:
        raise Error(f"bad target {target!r}: {last_line(error)}") from error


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
    """The operating system, or "" if the triple names none."""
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
        lanes, registers = 16, 32
    elif "avx" in instructions:
        lanes, registers = 8, 16
    else:
        lanes, registers = 4, 32 if architecture(target) == "aarch64" else 16
    dots = _dots(instructions, lanes, target) if architecture(target) == "x86_64" else ()
    return Cpu(lanes, registers, dots, architecture(target) not in ("x86_64", "aarch64"))


def _dots(instructions: set[str], lanes: int, target: Target) -> tuple[Dot, ...]:
    if ("avx512vnni" if lanes == 16 else "avxvnni") in instructions:
        prefix = "" if lanes == 16 else "{vex} "
        return (
            Dot("uint8", "int8", f"{prefix}vpdpbusd"),
            Dot("int16", "int16", f"{prefix}vpdpwssd", outruns_floats=True),
        )
    if lanes == 4:
        return (Dot("int16", "int16", intrinsics=("llvm.x86.sse2.pmadd.wd",)),)
    if ("avx512bw" if lanes == 16 else "avx2") not in instructions:
        return ()
    of_bytes, of_pairs = _MULTIPLY_AND_ADD[lanes]
    # The addition needs a unit beside the multipliers, which AVX-512 lacks.
    is_quick = lanes == 8 and str(target.attrs.get("mcpu")) not in _WITH_ONE_INTEGER_MULTIPLIER
    return (
        Dot("uint8", "int8", intrinsics=(of_bytes, of_pairs), largest=64),
        Dot("int16", "int16", intrinsics=(of_pairs,), outruns_floats=is_quick),
    )
