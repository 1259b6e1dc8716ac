"""The instruction sets that LLVM may use, and code that asks a CPU whether it has them."""

from collections.abc import Collection

_EAX, _EBX, _ECX, _EDX = range(4)
# For a leaf, a subleaf and a register of `cpuid`, the bit of each set.
_CPUID = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22}
    | {"popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}
    | {"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11}
    | {"avx512bitalg": 12, "avx512vpopcntdq": 14},
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "egpr": 21},
    (0x24, 0, _EBX): {"avx10.2": 1},
    (0x80000001, 0, _ECX): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}
_OSXSAVE = 27  # a bit of the first of those words: whether `xgetbv` exists
# The bits of `xgetbv` which say that the system saves a set's registers.
_SAVED_REGISTERS = {"avx": 0x6, "avx512f": 0xE6}
# The same on ARM, for Linux's AT_HWCAP and AT_HWCAP2.
_HWCAPS = {
    16: {"lse": 8, "fullfp16": 10, "rdm": 12, "rcpc": 15, "dotprod": 20, "sve": 22, "fp16fml": 23},
    26: {"sve2": 1, "i8mm": 13, "bf16": 14, "sme": 23},
}

NAMES = frozenset(name for bits in (*_CPUID.values(), *_HWCAPS.values()) for name in bits)

_REFUSAL = "This library is compiled for a CPU with {}, which this one lacks\n"
_CPUID_IN_LLVM = """
define internal {i32, i32, i32, i32} @cpuid(i32 %leaf, i32 %subleaf) {
  %group = and i32 %leaf, -2147483648
  %first = call {i32, i32, i32, i32} CPUID(i32 %group, i32 0)
  %highest = extractvalue {i32, i32, i32, i32} %first, 0
  %exists = icmp ule i32 %leaf, %highest
  %words = call {i32, i32, i32, i32} CPUID(i32 %leaf, i32 %subleaf)
  %result = select i1 %exists, {i32, i32, i32, i32} %words, {i32, i32, i32, i32} zeroinitializer
  ret {i32, i32, i32, i32} %result
}""".replace("CPUID", 'asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"')


def load_time_check(needed: Collection[str], architecture: str, system: str) -> str | None:
    """LLVM IR that ends the process with a message, as a library loads on a CPU without `needed`.

    No later time would do: any function that TVM generates may have those instructions.
    """
    lines: list[str] = []
    texts: list[str] = []
    write = "_write" if system == "Windows" else "write"

    def require(word: str, mask: int, name: str) -> None:
        n, text = len(texts), _REFUSAL.format(name)
        escaped = text.replace("\n", r"\0A")
        texts.append(f'@text{n} = private constant [{len(text)} x i8] c"{escaped}"')
        lines.append(f"""
  %bits{n} = and i32 {word}, {mask}
  %has{n} = icmp eq i32 %bits{n}, {mask}
  br i1 %has{n}, label %next{n}, label %stop{n}
stop{n}:
  %start{n} = bitcast [{len(text)} x i8]* @text{n} to i8*
  call void @{write}(i32 2, i8* %start{n}, i64 {len(text)})
  call void @_Exit(i32 1)
  unreachable
next{n}:""")

    def require_all(word: str, bits: dict[str, int]) -> None:
        for name in (name for name in bits if name in needed):
            require(word, 1 << bits[name], name)

    if architecture == "x86_64":
        helpers = _CPUID_IN_LLVM
        for n, ((leaf, subleaf, register), bits) in enumerate(_CPUID.items()):
            lines.append(f"%all{n} = call {{i32, i32, i32, i32}} @cpuid(i32 {leaf}, i32 {subleaf})")
            lines.append(f"%word{n} = extractvalue {{i32, i32, i32, i32}} %all{n}, {register}")
            require_all(f"%word{n}", bits)
        if "avx" in needed:
            require("%word0", 1 << _OSXSAVE, "avx")
            lines.append('%saved = call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)')
            for name in (name for name in _SAVED_REGISTERS if name in needed):
                require("%saved", _SAVED_REGISTERS[name], name)
    elif architecture == "aarch64" and system in ("Linux", "Android"):
        helpers = "declare i32 @getauxval(i64)"
        for key, bits in _HWCAPS.items():
            lines.append(f"%word{key} = call i32 @getauxval(i64 {key})")
            require_all(f"%word{key}", bits)
    if not texts:
        return None
    entry = "{i32, void ()*, i8*}"
    declarations = f"""
@llvm.global_ctors = appending global [1 x {entry}] [{entry} {{i32 101, void ()* @check, i8* null}}]
declare void @{write}(i32, i8*, i64)
declare void @_Exit(i32)"""
    check = ["define internal void @check() {", *lines, "ret void }"]
    return "\n".join([*texts, declarations, helpers, *check])
