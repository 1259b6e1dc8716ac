"""Carries the scale and the zero point from where a tensor was quantized to an output."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ... import dtypes
from ...graph import dims
from ...graph.builder import constant, repeat
from ...graph.casts import cast, uncast
from ...graph.indexing import along, broadcast, reshape
from ...graph.program import Node, Program, Role, Value, reachable
from ...graph.signatures import Trait
from ...reference.constants import Constants
from .input_scales import as_consumed
from .scale_flow import QNN, QNN_PRODUCTS, integer_flows, keeps_axes_of, lost, scale_sources

Get: TypeAlias = Callable[[Value], Value]  # from a value of the old graph to that of the new


class Parameters(NamedTuple):
    """Both broadcast to the quantized tensor."""

    scale: Value
    zero_point: Value


def output_scale(program: Program, output: Value, get: Get) -> Parameters | None:
    """Emit the parameters of an output. None says that it is a plain integer."""
    if parameters := _followed(program, output, get) or _constant_parameters(program, output):
        return parameters
    backward = [(result, source) for source, result in integer_flows(program)]
    upstream = reachable([output], backward)
    for result, source in backward:
        if result in upstream and source.producer and _stated(source.producer, get):
            raise lost(result.producer)
    return None


def _followed(program: Program, output: Value, get: Get) -> Parameters | None:
    found: dict[Value, Parameters | None] = {}
    constants = Constants(program)
    pending = [output]
    while pending:
        value, node = pending[-1], pending[-1].producer
        # The other passes compute some integer ops in a float, between casts of ours.
        in_floats = node and (node.role is Role.CONVERSION or value.is_float)
        stated = _stated(node, get) if node else _constant_parameters(program, value)
        sources = [] if stated else scale_sources(value, constants)
        sources = [v for v in sources if v.dtype in dtypes.INTEGERS or in_floats]
        if missing := [source for source in sources if source not in found]:
            pending += missing
            continue
        known = {source: found[source] for source in sources}
        found[pending.pop()] = _carried(node, value, known, get) if node and known else stated
    return found[output]


def _stated(node: Node, get: Get) -> Parameters | None:
    """Find the parameters that a quantizing node has among its operands."""

    def placed(value: Value, axis: int | None) -> Value:
        if axis is None:
            return get(value)
        rank = node.output.rank
        single = dims.size(value.shape) == 1
        return reshape(get(value), ()) if single else along(get(value), [axis % rank], rank)

    if node.op.removeprefix(QNN) in QNN_PRODUCTS:
        layout = node.attrs.get("out_layout") or node.attrs.get("data_layout", "")
        first, second = (placed(value, layout.find("C")) for value in node.inputs[4:])
        return Parameters(first * second, constant(0))
    if node.op == "quantize" or node.op.startswith(QNN):
        return Parameters(*(placed(value, node.attrs.get("axis", 0)) for value in node.inputs[-2:]))
    # As a module that we wrote has it: round(real / scale) + zero_point.
    shifted = _behind(node.inputs[0], "clip", "minimum", "maximum") if node.op == "cast" else None
    if shifted and shifted.role is Role.ZERO_POINT:
        steps = _behind(shifted.inputs[0], "round", "floor")  # Relay has only the second
        if steps and steps.op == "divide":
            return Parameters(get(steps.inputs[1]), get(shifted.inputs[1]))
    return None


def _behind(value: Value, *ops: str) -> Node | None:
    """Find the node that gave `value`, seen through casts, guards and `ops`."""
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
    keeps_places = node.kind == "elementwise" or node.op == "where"
    is_alone = len(sources) == 1 or (len(known) == 1 and node.op in ("add", "bias_add"))
    if is_alone and (keeps_places or all(dims.size(v.shape) == 1 for v in first)):
        return first if keeps_places else Parameters(*(reshape(value, ()) for value in first))
    if len(known) == len(sources) == 1 and (node.op == "pad" or node.has(Trait.POOL)):
        if not all(keeps_axes_of(node, value.shape) for value in first):
            raise lost(node)
        return first
    if node.kind != "move" or not known.keys() >= set(node.data):
        raise lost(node)

    def moved(field: int) -> Value:
        """Move a parameter for each element as the element moves."""
        operands = [
            broadcast(cast(known[v][field], "float32"), v.shape) if v in known else get(v)
            for v in node.inputs
        ]
        return repeat(node, operands, ["float32"] * len(node.outputs))[node.outputs.index(result)]

    return Parameters(moved(0), moved(1))


def _constant_parameters(program: Program, value: Value) -> Parameters | None:
    arrays = as_consumed(program, value)
    return arrays and Parameters(*map(constant, arrays))
