"""Adds every unsupported op to a refusal, so that users need not find them one at a time."""

import contextlib
from collections.abc import Iterable, Iterator

import onnx

from ...errors import Error, listing
from . import other_domains, schemas
from .converters import CONVERTERS
from .expansion_limit import LocalFunctions, call_key, written_nodes


def unsupported_note(names: Iterable[str]) -> str:
    """What follows a refusal's own cause."""
    distinct = dict.fromkeys(names)
    ops = listing(distinct, most=len(distinct))
    return f". The model's unsupported ops are {ops}" if distinct else ""


@contextlib.contextmanager
def listing_unsupported(graph: onnx.GraphProto, functions: LocalFunctions) -> Iterator[None]:
    """Add the list to a refusal. An op in a branch that is never taken does no harm."""
    try:
        yield
    except Error as error:
        nodes = (n for n in written_nodes(graph, functions) if call_key(n) not in functions)
        names = (f"{n.domain}.{n.op_type}".lstrip(".") for n in nodes if not _is_supported(n))
        if note := unsupported_note(names):
            raise Error(f"{error}{note}") from error
        raise


def _is_supported(node: onnx.NodeProto) -> bool:
    if node.domain not in ("", "ai.onnx"):
        return other_domains.converter_of(node) is not None
    try:
        schema = schemas.find_schema(str(node.op_type), schemas.NEWEST_OPSET)
    except Error:
        return False
    is_random = "seed" in schema.attributes  # and so defined by an op that we lack
    return schema.name in CONVERTERS or (schemas.has_body(schema) and not is_random)
