"""Writes the installed IR's part of docs/operators.md, from the tables and TVM's op registry."""

import re
import textwrap
from pathlib import Path

import tvm

from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.graph.signatures import signature
from tvm_dtype_passes.lowering.working_dtypes import DEFINED, REFUSED, remedy
from tvm_dtype_passes.tvm_ir.version import IR

PAGE = Path(__file__).parents[2] / "docs/operators.md"
FAMILIES = {
    "all": dtypes.ALL,
    "floats": dtypes.FLOATS,
    "16-bit floats": dtypes.HALVES,
    "integers": dtypes.INTEGERS,
    "unsigned": [dtype for dtype in dtypes.INTEGERS if dtype.startswith("u")],
}


def treatment(op, dtype):
    if signature(op).kind == "product" and dtype == "float16":
        return "summed in float32"
    found = remedy(op, dtype)
    return found and {DEFINED: "rewritten", REFUSED: "refused"}.get(found, f"in {found}")


def named(members):
    for name, family in FAMILIES.items():
        if set(family) <= set(members):
            members = [name, *(dtype for dtype in members if dtype not in family)]
    return ", ".join(members)


def described(op):
    members = {}
    for dtype in dtypes.ALL:
        members.setdefault(treatment(op, dtype), []).append(dtype)
    return "; ".join(f"{named(found)} {how}" for how, found in members.items() if how)


def opaque_ops():
    names = map(str, tvm.ir.Op.list_op_names())
    if IR == "relax":
        own = [name.removeprefix("relax.") for name in names if name.startswith("relax.")]
    else:
        own = [name for name in names if not name.startswith(("tir.", "relax."))]
    return sorted(
        name for name in own if name not in tvm_ir.READERS and not name.startswith(tvm_ir.PINNED)
    )


def rendered():
    groups = {}
    for name, (op, _) in sorted(tvm_ir.READERS.items()):
        label = f"`{name}`" if name.rpartition(".")[2] == op else f"`{name}` ({op})"
        groups.setdefault(described(op), []).append(label)
    groups["Opaque"] = [f"`{name}`" for name in opaque_ops()]
    groups["Keep their dtypes"] = [f"`{prefix}*`" for prefix in tvm_ir.PINNED]
    items = (f"- **{how or 'Unchanged'}:** {', '.join(ops)}" for how, ops in groups.items())
    lines = (textwrap.fill(item, 100, subsequent_indent="  ") for item in items)
    return "\n".join([f"## {IR.title()}\n", *lines]) + "\n"


if __name__ == "__main__":
    section = rf"## {IR.title()}\n.*?(?=\n## |\Z)"
    text = re.sub(section, lambda _: rendered(), PAGE.read_text("utf-8"), flags=re.DOTALL)
    PAGE.write_text(text, "utf-8")
