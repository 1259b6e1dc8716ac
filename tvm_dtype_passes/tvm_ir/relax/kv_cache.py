"""Finds the calls of the runtime's simple key-value cache, which `nn.KVCache` makes."""

from ...graph.program import Program

_OPS = {
    f"vm.builtin.attention_kv_cache_{step}": f"kv_cache_{step}"
    for step in ("create", "append", "view")
}


def name_cache_ops(program: Program) -> None:
    """Give the calls ops of their own, unless a cache is made or used in another way too."""
    calls = [node for node in program.walk() if "kv_cache" in node.attrs.get("kernel", "")]
    ops = [_OPS.get(node.attrs["kernel"], "") for node in calls]
    if all(ops) and "kv_cache_create" in ops:
        for node, op in zip(calls, ops):
            node.op = op
