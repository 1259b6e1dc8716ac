"""How to read each Relay op that Relax does not share: its name here, and its attributes."""

import numpy as np

from ... import dtypes
from ...graph import dims
from ...graph.indexing import permute, reshape
from ...graph.program import Node, Value
from .. import common_readers as common
from ..common_readers import RANKS, full, named, norm, nothing, one_axis, same
from ..reading import Attrs, Call, OpReader, only_if

# These depend on the very dtypes that they are given now.
PINNED = ("reinterpret", "call_", "memory.", "vm.", "debug")


def _pad(call: Call) -> Attrs:
    call.new_operands = call.operands
    return {"widths": call["pad_width"], "mode": call["pad_mode"]}


def _reshape(call: Call) -> Attrs:
    if dims.is_static(call.result.shape):
        call.ignore("newshape", "allowzero")
        return {"shape": call.result.shape}
    only_if(min(call["newshape"]) >= -1 and not call["allowzero"])
    return {"shape": tuple(size or call.x.shape[i] for i, size in enumerate(call["newshape"]))}


def _static_shape(call: Call) -> Attrs:
    only_if(dims.is_static(call.result.shape))
    return {"shape": call.result.shape}


def _slice(call: Call) -> Attrs:
    only_if(call["slice_mode"] == "end")
    axes = call.axes("axes")[: len(call["begin"])]
    steps = (*call["strides"], *[1] * len(axes))[: len(axes)]
    only_if(len(call["end"]) == len(axes) and set(call["strides"][len(axes) :]) <= {1})
    return common.sliced(call.x, axes, call["begin"], call["end"], steps)


def _expand_dims(call: Call) -> Attrs:
    first = call["axis"] % (call.x.rank + 1)
    return {"axes": tuple(range(first, first + call["num_newaxis"]))}


def _matmul(call: Call) -> Attrs:
    transpose_b = call.name == "nn.dense" or call.get("transpose_b")
    return {"transpose_a": bool(call.get("transpose_a")), "transpose_b": bool(transpose_b)}


def _conv_by_its_layouts(call: Call) -> Attrs:
    """Read a 1D or 3D convolution, whose weights' layout Relay guesses from the data's."""
    attrs = common.conv(call)
    first, spatial = tuple(range(call.x.rank)), tuple(range(call.x.rank - 2))
    last = (0, first[-1], *first[1:-1])
    guessed = [(first, first, first), (last, (first[-1], first[-2], *spatial), last)]
    if attrs["layouts"] in guessed[: 1 if "output_padding" in attrs else 2]:
        return attrs
    return _channels_first(call, attrs)


def _conv2d(call: Call) -> Attrs:
    """Read a 2D convolution. Depthwise weights have axes for the channel and its multiplier."""
    attrs = common.conv(call)
    data, weights, _ = attrs["layouts"]
    channels, multiplier, *window = (call[1].shape[axis] for axis in weights)
    if not 1 < attrs["groups"] == channels == call.x.shape[data[1]] or multiplier == 1:
        return attrs
    return _channels_first(call, attrs, (channels * multiplier, 1, *window))


def _channels_first(call: Call, attrs: Attrs, weight_shape: dims.Shape = ()) -> Attrs:
    """Make the node a convolution in our own layouts, between transpositions."""
    data, weights, result = attrs["layouts"]
    kernel = permute(call[1], weights)
    call.new_operands = [permute(call[0], data), reshape(kernel, weight_shape or kernel.shape)]
    inner = Value(call.result.dtype, tuple(call.result.shape[axis] for axis in result))
    back = {"axes": tuple(map(result.index, range(inner.rank)))}
    call.other_nodes, call.results = [Node("transpose", [inner], call.results, back)], [inner]
    return attrs | {"layouts": None}


def _arange(call: Call) -> Attrs:
    call.ignore("start", "stop", "step")  # they repeat the operands
    start, _, step = (value.constant for value in call.operands)
    only_if(start is not None and step is not None and dims.is_static(call.result.shape))
    call.new_operands = []
    first, stride = (dtypes.widen(np.asarray(x)).item() for x in (start, step))
    return {"count": call.result.shape[0], "start": first, "step": stride}


def _variance(call: Call) -> Attrs:
    return common.reduction(call) | {"correction": call["unbiased"]}


def _layer_norm(call: Call) -> Attrs:
    return norm(call, call.axes(), call.axes())


def _reshape_to(call: Call) -> Attrs:
    call.ignore("newshape")  # the second operand takes its place
    return {"copy_zeros": not call["allowzero"]}


def _group_norm(call: Call) -> Attrs:
    only_if(call.axis() == 1)  # Relay leaves the axes before the channels out of a group
    return _channel_norm(call)


def _channel_norm(call: Call) -> Attrs:
    return norm(call, tuple(a for a in range(1, call.x.rank) if a != call.axis()), call.axes())


READERS: dict[str, OpReader] = {
    **common.READERS,
    **same(["log2", "log10", "cast", "shape_of"]),
    **same(["all", "any"], common.reduction),
    **same(["nn.bias_add"], one_axis),
    **same(["nn.layer_norm"], _layer_norm),
    **same(["nn.instance_norm"], _channel_norm),
    **same(["nn.group_norm"], _group_norm),
    **same(["nn.leaky_relu"], named("alpha")),
    **same(["trilu"], named("upper")),
    **{f"nn.adaptive_max_pool{n}": ("adaptive_max_pool", common.adaptive_pool) for n in RANKS},
    **dict.fromkeys(["image.resize1d", "dyn.image.resize2d"], ("resize", common.resize)),
    **dict.fromkeys(["nn.upsampling", "nn.upsampling3d"], ("resize", common.resize)),
    **{f"nn.conv{n}d": ("conv", _conv_by_its_layouts) for n in (1, 3)},
    **{f"nn.conv{n}d_transpose": ("conv_transpose", _conv_by_its_layouts) for n in (1, 3)},
    **dict.fromkeys(["nn.dense", "nn.matmul", "nn.batch_matmul"], ("matmul", _matmul)),
    "annotation.stop_fusion": ("barrier", nothing),
    "arange": ("arange", _arange),
    "broadcast_to": ("broadcast_to", _static_shape),
    "clip": common.clip("a_min", "a_max"),
    "concatenate": ("concat", one_axis),
    "copy": ("identity", nothing),
    "dyn.broadcast_to": ("broadcast_to_shape", nothing),
    "adv_index": ("index", common.indexing),
    "dyn.reshape": ("reshape_to", _reshape_to),
    "expand_dims": ("expand_dims", _expand_dims),
    "full": full(_static_shape),
    "gather": ("gather_elements", one_axis),
    "nn.conv2d": ("conv", _conv2d),
    "nn.global_avg_pool2d": ("adaptive_avg_pool", common.adaptive_pool),
    "nn.global_max_pool2d": ("adaptive_max_pool", common.adaptive_pool),
    "nn.pad": ("pad", _pad),
    "one_hot": ("one_hot", common.one_hot),
    "ones": full(_static_shape, 1),
    "qnn.dequantize": ("dequantize", common.quantization()),
    "qnn.quantize": ("quantize", common.quantization("round_away")),
    "reshape": ("reshape", _reshape),
    "reverse": ("flip", lambda call: {"axes": call.axes()}),
    "round": ("round_away", nothing),
    "strided_slice": ("slice", _slice),
    "transpose": ("transpose", common.transposition),
    "trunc_mod": ("mod", nothing),
    "variance": ("variance", _variance),
    "zeros": full(_static_shape, 0),
}
