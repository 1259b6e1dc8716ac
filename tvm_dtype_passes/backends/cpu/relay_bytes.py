"""Keeps the products of bytes that are left to Relay away from its x86 intrinsics.

With VNNI it calls one by a signature that LLVM no longer has, which ends the process. Without, it
calls one that saturates in int16. Relay picks them by the operands' dtypes, so those are widened.
"""

from collections.abc import Iterator
from typing import Any

from tvm import relay

_PRODUCTS = ("nn.conv2d", "nn.dense", "nn.batch_matmul")  # which its qnn ops become too


def legalizations() -> Iterator[tuple[str, str, Any]]:
    """Ops, the attribute to replace while a module is built, and its value."""
    for name in _PRODUCTS:
        yield name, "FTVMLegalize", _in_int16(getattr(relay.nn, name.removeprefix("nn.")))


def _in_int16(product: Any) -> Any:
    def legalize(attrs: Any, operands: Any, types: Any) -> Any:
        *given, result = (tensor.dtype for tensor in types)
        if not {"int8", "uint8"}.issuperset(given):
            return None
        options = {key: attrs[key] for key in attrs.keys()} | {"out_dtype": result}  # noqa: SIM118
        return product(*(relay.cast(x, "int16") for x in operands), **options)

    return legalize
