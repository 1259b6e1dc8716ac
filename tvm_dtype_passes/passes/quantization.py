"""Finds the scale and the zero point that a graph holds for an integer input or output."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from .. import dtypes
from ..errors import Error
from ..graph import dims
from ..graph.builder import constant, repeat
from ..graph.casts import cast, uncast
from ..graph.constants import Constants
from ..graph.graph import Node, Program, Value
from ..graph.indexing import along, broadcast, reshape
from ..ops.signatures import signature

Get: TypeAlias = Callable[[Value], Value]  # from a value of the old graph to that of the new

# Relay's qnn ops end in the scale and zero point of their result, except for these, which take
# (x, w, x_zero, w_zero, x_scale, w_scale) and return a total on the scale x_scale * w_scale.
_QNN = "relay.qnn."
_QNN_PRODUCTS = ("conv2d", "conv2d_transpose", "dense", "batch_matmul")
_QNN_BINARY = ("add", "subtract", "mul")
# Besides moves, these give a result on the scale of their operand.
_ELEMENTWISE = ("clip", "relu", "maximum", "minimum", "bias_add")
_POOLS = ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "max", "min", "resize")


class Parameters(NamedTuple):
    """Both broadcast to the quantized tensor."""

    scale: Value
    zero_point: Value


def of_output(program: Program, output: Value, get: Get) -> Parameters | None:
    """Emit the parameters of an output, carried along from where it was quantized."""
    found: dict[Value, Parameters | None] = {}
    constants = Constants(program)
    pending = [output]
    while pending:
        node = pending[-1].producer
        sources = [v for v in _scale_sources(node, constants) if v.dtype in dtypes.INTEGERS]
        if missing := [value for value in sources if value not in found]:
            pending += missing
            continue
        value = pending.pop()
        if node is None:
            found[value] = _constant_parameters(program, value)
        elif sources:
            found[value] = _carried(node, value, {v: found[v] for v in sources}, get)
        else:
            found[value] = _stated(node, get)
    return found[output] or _constant_parameters(program, output)


def _scale_sources(node: Node | None, constants: Constants) -> list[Value]:
    """The operands whose scale a node's result has."""
    if node is None:
        return []
    sign = signature(node.op)
    is_bias = node.op == "add" and any(value in constants for value in node.inputs)
    if sign.kind == "move" or node.op in ("cast", *_ELEMENTWISE, *_POOLS) or is_bias:
        operands = zip(node.inputs, "d" if node.op == "cast" else sign.roles(len(node.inputs)))
        return [value for value, role in operands if role != "i" and value not in constants]
    return []


def _stated(node: Node, get: Get) -> Parameters | None:
    """The parameters that a quantizing node has among its operands."""

    def spread(value: Value, axis: int) -> Value:
        rank = node.output.rank
        single = dims.size(value.shape) == 1
        return reshape(get(value), ()) if single else along(get(value), [axis % rank], rank)

    if node.op.removeprefix(_QNN) in _QNN_PRODUCTS:
        layout = node.attrs.get("out_layout") or node.attrs.get("data_layout", "")
        first, second = (spread(value, layout.find("C")) for value in node.inputs[4:])
        return Parameters(first * second, constant(0))
    if node.op == "quantize" or node.op.startswith(_QNN):
        return Parameters(*(spread(value, node.attrs.get("axis", 0)) for value in node.inputs[-2:]))
    # As `conversions.quantize` and the ONNX importer write it: round(real / scale) + zero_point.
    shifted = _behind(node.inputs[0], "clip", "minimum", "maximum") if node.op == "cast" else None
    if shifted and shifted.op == "add" and shifted.inserted:
        steps = _behind(shifted.inputs[0], "round", "round_away")
        if steps and steps.op == "divide":
            return Parameters(get(steps.inputs[1]), get(shifted.inputs[1]))
    return None


def _behind(value: Value, *ops: str) -> Node | None:
    """The node that gave `value`, seen through casts, guards and `ops`."""
    while (node := uncast(value).producer) and node.op in ("where", *ops):
        value = node.inputs[-1 if node.op == "where" else 0]
    return node


def _carried(
    node: Node, result: Value, sources: dict[Value, Parameters | None], get: Get
) -> Parameters | None:
    known = {value: parameters for value, parameters in sources.items() if parameters}
    if not known:
        return None
    first = next(iter(known.values()))
    keeps_places = signature(node.op).kind == "elementwise" or node.op == "where"
    if len(sources) == 1 and (keeps_places or all(dims.size(v.shape) == 1 for v in first)):
        return first if keeps_places else Parameters(*(reshape(value, ()) for value in first))
    if len(known) == len(sources) == 1 and node.op in ("pad", *_POOLS):
        return _along_untouched_axes(node, first)
    roles = signature(node.op).roles(len(node.inputs))
    data = [value for value, role in zip(node.inputs, roles) if role != "i"]
    if signature(node.op).kind != "move" or not known.keys() >= set(data):
        raise _lost(node)

    def moved(field: int) -> Value:
        """Move a parameter for each element as the element moves."""
        operands = [
            broadcast(cast(known[v][field], "float32"), v.shape) if v in known else get(v)
            for v in node.inputs
        ]
        return repeat(node, operands, ["float32"] * len(node.outputs))[node.outputs.index(result)]

    return Parameters(moved(0), moved(1))


def _along_untouched_axes(node: Node, parameters: Parameters) -> Parameters:
    before, after = node.inputs[0].shape, node.output.shape
    for value in parameters:
        sizes = zip(value.shape[::-1], before[::-1], after[::-1])
        if len(before) != len(after) or any(own != 1 and old != new for own, old, new in sizes):
            raise _lost(node)
    return parameters


def _lost(node: Node) -> Error:
    return Error(f"{node} mixes values of different scales; state one with dp.Quantized")


def _constant_parameters(program: Program, value: Value) -> Parameters | None:
    arrays = as_consumed(program, value)
    return arrays and Parameters(*map(constant, arrays))


def as_consumed(program: Program, value: Value) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and zero point with which the graph dequantizes `value`, or a part of it."""
    consumers, constants = program.consumers(), Constants(program)
    found = []
    pending: list[tuple[Value, tuple[Node, ...]]] = [(value, ())]
    seen = set()
    while pending:
        current, moves = pending.pop()
        for node in consumers[current]:
            if stated := _read_by(node, current, consumers):
                if not all(isinstance(part, int) or part in constants for part in stated[:2]):
                    raise Error(f"the scale of {value.name!r} is not constant; use dp.Quantized")
                found.append(
                    [_moved_back(x, stated[2], current, moves, constants) for x in stated[:2]]
                )
            elif (
                current in _scale_sources(node, constants) and node.op != "add" and node not in seen
            ):
                seen.add(node)
                pending += [(v, (node, *moves)) for v in node.outputs if v.dtype in dtypes.INTEGERS]
    if any(not np.array_equal(a, b) for other in found[1:] for a, b in zip(found[0], other)):
        raise Error(
            f"the graph reads {value.name!r} on several scales; state one with dp.Quantized"
        )
    return (found[0][0], found[0][1]) if found else None


def _read_by(
    node: Node, value: Value, consumers: dict[Value, list[Node]]
) -> tuple[Value, Value | int, int | None] | None:
    """The scale and zero point with which a node reads `value`, and the axis that they lie on."""
    name, position = node.op.removeprefix(_QNN), node.inputs.index(value)
    if node.op.startswith(_QNN) and name in _QNN_PRODUCTS:
        return node.inputs[4 + position], node.inputs[2 + position], 0
    if node.op == f"{_QNN}concatenate":
        count = (len(node.inputs) - 2) // 3
        return node.inputs[count + position], node.inputs[2 * count + position], 0
    if node.op == "dequantize" or node.op.startswith(_QNN):
        start = 2 + 2 * position if name in _QNN_BINARY else 1
        return node.inputs[start], node.inputs[start + 1], node.attrs.get("axis", 0)
    return _read_in_arithmetic(node, consumers) if node.op == "cast" and node.inserted else None


def _read_in_arithmetic(
    node: Node, consumers: dict[Value, list[Node]]
) -> tuple[Value, Value | int, None] | None:
    """As the ONNX importer writes it: (cast(x) - zero_point) * scale. Where an integer product
    comes in between, the scales of its operands follow in their order."""
    zero_point: Value | int = 0
    other_scales = 0
    while users := consumers[node.output]:
        value, node = node.output, users[0]
        kind, is_real = signature(node.op).kind, dtypes.is_float(value.dtype)
        if node.op == "multiply" and is_real:
            if not other_scales:
                return node.inputs[1], zero_point, None
            other_scales -= 1
        elif node.op == "subtract":
            zero_point = node.inputs[1]
        elif kind == "product" and not is_real:
            other_scales = node.inputs.index(value)
        elif is_real or not (kind == "move" or node.op == "add" or node.inserted):
            break
    return None


def _moved_back(
    parameter: Value | int,
    axis: int | None,
    at: Value,
    moves: tuple[Node, ...],
    constants: Constants,
) -> np.ndarray:
    """A parameter of `at`, for the value that `moves` made it from."""
    array = np.asarray(
        constants[parameter] if isinstance(parameter, Value) else parameter, "float64"
    )
    if (array == array.flat[0]).all():
        return np.array(array.flat[0])
    shape = [1] * (at.rank - array.ndim) + list(array.shape)
    array = array.reshape(shape if axis is None else np.roll(shape, axis + 1))
    for node in moves:
        before, after = node.inputs[0].shape, node.output.shape
        if node.op == "transpose":
            array = array.transpose(np.argsort(node.attrs["axes"]))
        elif node.op in ("reshape", "squeeze", "expand_dims") and dims.is_static(before):
            array = np.broadcast_to(array, after).reshape(before)
        elif (
            any(own != 1 and old != new for own, old, new in zip(array.shape, before, after))
            or len(before) != len(after)
            or node.op not in ("pad", "cast", *_ELEMENTWISE, *_POOLS)
        ):
            raise _lost(node)
    return array
