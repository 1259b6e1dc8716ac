"""Lets a product read keys and values that several heads share, without a copy for each head.

Exporters repeat them with a broadcast and a reshape, and a long cache then takes longer to copy
than to multiply. So the first operand's heads are grouped instead.
"""

import dataclasses

from ....graph.builder import append, repeat
from ....graph.dims import Shape, size
from ....graph.indexing import reshape
from ....graph.program import Node, Value


def repeats_heads(node: Node) -> bool:
    if node.op != "matmul" or node.inputs[0].shape[:-2] != node.inputs[1].shape[:-2]:
        return False
    return _shared(node.inputs[1]) is not None


def by_groups(node: Node, a: Value, b: Value) -> Value:
    if (found := _shared(b)) is None:
        return repeat(node, [a, b], [node.output.dtype])[0]
    shared, steps = found
    *batch, groups, _, rows, columns = shared.shape
    b = reshape(shared, (*batch, groups, rows, columns))
    for step in steps:
        result = Value(step.output.dtype, (*batch, groups, *step.output.shape[-2:]))
        inputs = [b if x is _tensor_operand(step) else x for x in step.inputs]
        (b,) = append(dataclasses.replace(step, inputs=inputs, outputs=[result]))

    def grouped(shape: Shape, heads: int) -> Shape:
        return (*batch, groups, heads, *shape[-2:])

    heads = a.shape[-3] // groups
    inputs = [reshape(a, grouped(a.shape, heads)), reshape(b, grouped(b.shape, 1))]
    result = Value(node.output.dtype, grouped(node.output.shape, heads))
    append(dataclasses.replace(node, inputs=inputs, outputs=[result]))
    return reshape(result, node.output.shape)


def _shared(value: Value) -> tuple[Value, list[Node]] | None:
    """What is repeated, as (*batch, groups, 1, rows, columns), and the steps from its copies on."""
    steps: list[Node] = []
    while value.producer and (operand := _tensor_operand(value.producer)) is not None:
        steps, value = [value.producer, *steps], operand
    merging = value.made_by("reshape") if value.rank >= 3 else None
    copying = merging.inputs[0].made_by("broadcast_to") if merging else None
    if not copying or copying.output.rank != value.rank + 1:
        return None
    (*batch, groups, heads, rows, columns), shared = copying.output.shape, copying.inputs[0]
    if not isinstance(count := groups * heads, int) or not count:
        return None
    expected = (*batch, groups, 1, rows, columns), (*batch, count, rows, columns)
    return (shared, steps) if (shared.shape, value.shape) == expected else None


def _tensor_operand(node: Node) -> Value | None:
    """The operand of a node that treats all heads alike: it transposes each, or has scalars."""
    if node.op == "transpose":
        stack = range(node.output.rank - 2)
        return node.inputs[0] if list(node.attrs["axes"][:-2]) == list(stack) else None
    if node.kind != "elementwise" and node.op != "cast":
        return None
    match [value for value in node.inputs if size(value.shape) != 1]:
        case [tensor] if [tensor.shape] == [value.shape for value in node.outputs]:
            return tensor
    return None
