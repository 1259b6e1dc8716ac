"""How to read each Relax op that Relay does not share: its name here, and its attributes."""

from ...errors import require
from ...graph import dims
from ...graph.program import Value
from .. import common_readers as common
from ..common_readers import full, named, norm, nothing, number, one_axis, same
from ..reading import Attrs, AttrsReader, Call, OpReader, only_if

# These run code that was written for the dtypes that it is given now.
PINNED = ("call_", "invoke_", "make_closure", "memory.", "vm.", "builtin.alloc", "inspect.")


def _with_scalars(call: Call) -> Attrs:
    """Make a constant of a number beside a tensor, so that its dtype changes with the tensor's."""
    if call.literals and all(isinstance(x, int | float) for x in call.literals):
        given = (call[position] for position in range(len(call.arguments)))
        call.new_operands = [x if isinstance(x, Value) else number(x, call.x.dtype) for x in given]
    return {}


def _pad(call: Call) -> Attrs:
    widths = call["pad_width"]
    call.ignore("pad_value")  # unless the mode is "constant"
    mode = {"replicate": "edge", "circular": "wrap"}.get(call["pad_mode"], call["pad_mode"])
    fill = call["pad_value"] if mode == "constant" else 0
    call.new_operands = [call.x, number(fill, call.x.dtype)]
    return {"widths": tuple(zip(widths[::2], widths[1::2])), "mode": mode}


def _shape(position: int) -> AttrsReader:
    def read(call: Call) -> Attrs:
        only_if(isinstance(call[position], tuple) and None not in call[position])
        return {"shape": call[position]}

    return read


def _size(call: Call) -> Attrs:
    only_if(not call.operands and None not in call[0])
    return {"dim": call[0]}


def _slice(call: Call) -> Attrs:
    call.ignore("assume_inbound")  # a promise, which changes no result where it is kept
    axes = tuple(axis % call.x.rank for axis in call[1])
    steps = call[4] if len(call.arguments) > 4 else (1,) * len(axes)
    only_if(dims.is_static(steps) and None not in (*call[2], *call[3]))
    return common.sliced(call.x, axes, call[2], call[3], steps)


def _arange(call: Call) -> Attrs:
    start, stop, step = call[0], call[1], call[2]
    only_if(None not in (start, step))
    count = call.result.shape[0]
    only_if(isinstance(count, int) or not any(isinstance(x, float) for x in (start, step)))
    if all(isinstance(x, int) for x in (start, stop, step, count)):
        # With a negative step, what follows may have been typed for elements that are not there.
        length = len(range(start, stop, step))
        declared = f"Relax declares {count} elements for arange({start}, {stop}, {step})"
        require(count == length, f"{declared}, which has {length}; use a constant")
    return {"count": count, "start": start, "step": step}


def _one_hot(call: Call) -> Attrs:
    call.new_operands = [call.x, *(number(call[i], call.result.dtype) for i in (1, 2))]
    return common.one_hot(call)


def _eye(call: Call) -> Attrs:
    only_if(isinstance(call[-1], int))
    call.ignore(*range(len(call.arguments)))  # the others give the result's shape
    call.new_operands = []
    return {"shape": call.result.shape, "k": call[-1]}


def _trilu(call: Call) -> Attrs:
    only_if(call[1] is not None and not isinstance(call[1], Value))
    return {"upper": call.name == "triu", "offset": call[1]}


def _trailing_norm(call: Call) -> Attrs:
    return norm(call, call.axes("axes"), call.axes("axes"))


def _channel_norm(call: Call) -> Attrs:
    return norm(call, call.axes("axes"), (call.axis("channel_axis"),))


READERS: dict[str, OpReader] = {
    **common.READERS,
    **same(common.PLAIN, _with_scalars),
    **same(["round", "square", "nn.gelu", "nn.gelu_tanh", "nn.silu", "shape_of"]),
    **same(["variance", "std"], common.reduction),
    **same(["concat", "gather_elements"], one_axis),
    **same(["reshape", "broadcast_to"], _shape(1)),
    **same(["nn.layer_norm", "nn.rms_norm"], _trailing_norm),
    **same(["nn.group_norm", "nn.instance_norm"], _channel_norm),
    **same(["nn.softplus"], named("beta", "threshold")),
    **same(["matmul"]),
    **same(["expand_dims"], lambda call: {"axes": call["axis"]}),
    **same(["flip"], lambda call: {"axes": call.axes()}),
    **dict.fromkeys(["tril", "triu"], ("trilu", _trilu)),
    **dict.fromkeys(["eye", "eye_like"], ("eye", _eye)),
    "shape_to_tensor": ("size", _size),
    "tensor_to_shape": ("identity", nothing),
    "arange": ("arange", _arange),
    "astype": ("cast", nothing),
    "clip": common.clip(1, 2),
    "flatten": ("reshape", lambda call: {"shape": (-1,)}),
    "full": full(_shape(0)),
    "zeros": full(_shape(0), 0),
    "ones": full(_shape(0), 1),
    "index_tensor": ("index", common.indexing),
    "nn.leakyrelu": ("leaky_relu", named("alpha")),
    "nn.pad": ("pad", _pad),
    "one_hot": ("one_hot", _one_hot),
    "permute_dims": ("transpose", common.transposition),
    "quantize": ("quantize", common.quantization("round")),
    "dequantize": ("dequantize", common.quantization()),
    "strided_slice": ("slice", _slice),
}
