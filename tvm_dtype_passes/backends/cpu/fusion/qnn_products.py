"""Writes Relay's quantized convolution and dense layer as products of int16, which have kernels."""

from ....graph.builder import op
from ....graph.casts import cast
from ....graph.indexing import along, permute, reshape
from ....graph.program import Node, Value

_CONV, _DENSE = "relay.qnn.conv2d", "relay.qnn.dense"


def suits(node: Node) -> bool:
    if node.op not in (_CONV, _DENSE):
        return False
    x, weight, zero, weight_zero, *_ = node.inputs
    are_bytes = {x.dtype, weight.dtype} <= {"int8", "uint8"} and node.output.dtype == "int32"
    if not (are_bytes and weight.constant is not None and _are_small(zero, weight_zero)):
        return False
    is_plain = x.rank == 2 if node.op == _DENSE else node.attrs["groups"] == 1 and _layouts(node)
    return bool(is_plain) and zero.shape in ((), (1,))


def in_int16(
    node: Node, x: Value, weight: Value, zero: Value, weight_zero: Value, *_: Value
) -> Value:
    """Subtract the zero points and multiply. The scales only say what the result means."""
    attrs, layouts = node.attrs, _layouts(node) if node.op == _CONV else ()
    channels = [layouts[1][0] if layouts else 0][: weight_zero.rank]
    x = cast(x, "int16") - cast(reshape(zero, ()), "int16")
    weight = cast(weight, "int16") - along(cast(weight_zero, "int16"), channels, weight.rank)
    if node.op == _DENSE:
        return op.matmul(x, weight, transpose_b=True, dtype="int32")
    pads = (attrs["padding"] * 4)[:4]
    sliding = {key: (attrs[key] * 2)[:2] for key in ("strides", "dilation")}
    padding = tuple(zip(pads[:2], pads[2:]))
    y = op.conv(*map(permute, (x, weight), layouts), padding=padding, dtype="int32", **sliding)
    return permute(y, map(layouts[2].index, range(4)))


def _are_small(*zeros: Value) -> bool:
    return all(x.constant is not None and (abs(x.constant) < 2**14).all() for x in zeros)


def _layouts(node: Node) -> tuple[tuple[int, ...], ...]:
    """The transpositions to our layouts, or none if an axis is split."""
    data, weight = node.attrs["data_layout"], node.attrs["kernel_layout"]
    pairs = (data, "NCHW"), (weight, "OIHW"), (node.attrs["out_layout"] or data, "NCHW")
    if any(sorted(layout) != sorted(usual) for layout, usual in pairs):
        return ()
    return tuple(tuple(map(layout.index, usual)) for layout, usual in pairs)
