"""How to read each op that Relay and Relax have in common: its name here, and its attributes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..graph import dims
from ..graph.builder import constant
from ..graph.program import Node, Value
from ..graph.scattering import flat_operands, uncovered_sizes
from .reading import Attrs, AttrsReader, Call, OpReader, only_if
from .spans import IN_RANGE
from .version import IR


def number(value: Any, dtype: str) -> Value:
    """A number from an attribute as a constant: of `dtype` if it fits, else exactly as it is."""
    only_if(isinstance(value, int | float))
    array = np.array(value)
    return constant(array, dtype if dtypes.holds(dtype, array) else None)


def clip(low: str | int, high: str | int) -> OpReader:
    """A row, given where the bounds are. TVM applies the lower last, so it wins if reversed."""

    def read(call: Call) -> Attrs:
        lower, upper = (number(call[key], call.x.dtype) for key in (low, high))
        call.new_operands = [call.x, lower, lower if call[low] > call[high] else upper]
        return {}

    return "clip", read


def nothing(call: Call) -> Attrs:
    return {}


def one_axis(call: Call) -> Attrs:
    return {"axis": call.axis()}


def named(*keys: str) -> AttrsReader:
    """Read attributes that our op takes as they are."""
    return lambda call: {key: call[key] for key in keys}


def same(names: Iterable[str], attributes: AttrsReader = nothing) -> dict[str, OpReader]:
    """Rows for ops whose neutral name is the native one, less its namespace."""
    return {name: (name.removeprefix("nn."), attributes) for name in names}


def reduction(call: Call) -> Attrs:
    axes = call.axes()
    if call.get("exclude") and call["axis"] is not None:
        axes = tuple(axis for axis in range(call.x.rank) if axis not in axes)
    only_if(axes or not call.x.rank)  # TVM's ops disagree on what no axes mean
    return {"axes": tuple(sorted(axes)), "keepdims": bool(call["keepdims"])}


def _arg_extreme(call: Call) -> Attrs:
    return reduction(call) | {"last": bool(call.get("select_last_index"))}


def _cumulative(call: Call) -> Attrs:
    axis = None if call["axis"] is None else call.axis()
    return {"axis": axis, "exclusive": bool(call["exclusive"])}


def _take(call: Call) -> Attrs:
    only_if(not call.get("batch_dims") and call["mode"] in ("fast", "wrap", "clip"))
    axis = None if call["axis"] is None else call.axis()
    if isinstance(call[1], int):
        call.new_operands = [call.x, constant(call[1], "int64")]
    only_if(isinstance(call[1], int | Value))
    if call["mode"] == "fast" and axis is not None and not call.new_operands:
        # As it is, it would read outside the table.
        call.new_operands = call.operands
    in_range = call["mode"] == "fast" or call.marks & IN_RANGE
    return {"axis": axis, "mode": "raise" if in_range else call["mode"]}


def _gather_nd(call: Call) -> Attrs:
    call.ignore("index_rank")  # Relay's repeats a size of the indices
    return {"batch_dims": call["batch_dims"], "components_first": IR == "relay"}


def indexing(call: Call) -> Attrs:
    only_if(all(index.dtype in dtypes.INTEGERS for index in call.operands[1:]))  # and no mask
    return {}


def sliced(x: Value, axes: Sequence[int], starts: Any, stops: Any, steps: Sequence[int]) -> Attrs:
    bounds = list(map(dims.slice_bounds, (x.shape[axis] for axis in axes), starts, stops, steps))
    firsts, counts = (tuple(bound[i] for bound in bounds) for i in (0, 1))
    return {"axes": axes, "starts": firsts, "counts": counts, "steps": steps}


def transposition(call: Call) -> Attrs:
    return {"axes": call.axes("axes")[:: -1 if call["axes"] is None else 1]}


def _split(call: Call) -> Attrs:
    sections, size = call["indices_or_sections"], call.x.shape[call.axis()]
    if isinstance(sections, int):
        sections = tuple((size + sections - 1) // sections * i for i in range(1, sections))
    return one_axis(call) | {"starts": sections}


def _topk(call: Call) -> Attrs:
    largest = call["largest"] if "largest" in call.attrs else not call["is_ascend"]
    length = call.x.shape[call.axis()]
    k = call["k"] if call["k"] > 0 else length
    only_if(not isinstance(length, int) or k <= length)
    attrs = one_axis(call) | {"k": k, "largest": bool(largest)}
    if call["ret_type"] != "both":  # the neutral op has both results, so one goes unused
        missing = call["dtype"] if call["ret_type"] == "values" else call.x.dtype
        call.results.insert(call["ret_type"] == "values", Value(missing, call.result.shape))
        call.new_operands = call.operands
    return attrs


def _sort(call: Call) -> Attrs:
    descending = call["descending"] if "descending" in call.attrs else not call["is_ascend"]
    return one_axis(call) | {"descending": descending}


def _squeeze(call: Call) -> Attrs:
    if call["axis"] is None:
        return {"axes": None}
    sizes = call.x.shape  # Relax skips an axis that is not 1
    axes = tuple(a for a in call.axes() if sizes[a] == 1 or not isinstance(sizes[a], int))
    only_if(call.result.rank == call.x.rank - len(axes))
    return {"axes": axes}


def _batch_flatten(call: Call) -> Attrs:
    return {"shape": (call.x.shape[0], dims.size(call.x.shape[1:]))}  # -1 fails on an empty batch


def _scatter(call: Call) -> Attrs:
    only_if(call["reduction"] in ("update", "add", "mul", "max", "min"))
    axis = call.axis()
    if any(map(dims.is_static, uncovered_sizes(call.x, call[1], axis))):
        call.new_operands = flat_operands(call.x, call[1], call[2], axis)
        axis, flat = 0, Value(call.result.dtype, call.new_operands[0].shape)
        call.other_nodes = [Node("reshape", [flat], call.results, {"shape": call.x.shape})]
        call.results = [flat]
    return {"axis": axis, "reduction": call["reduction"]}


def _dropout(call: Call) -> Attrs:
    """Read a dropout as in inference: nothing is dropped, and the mask is all ones."""
    call.ignore("rate")
    mask, call.new_operands = call.results.pop(), [call.x]
    call.result.shape = mask.shape = call.x.shape
    call.other_nodes = [Node("full", [constant(1, mask.dtype)], [mask], {"shape": mask.shape})]
    return {}


def norm(call: Call, axes: tuple[int, ...], along: tuple[int, ...]) -> Attrs:
    flags = {key: bool(call.get(key, True)) for key in ("center", "scale")}
    groups = call.get("num_groups")
    only_if(list(along) == sorted(along))  # else the parameters are transposed
    return {"axes": axes, "along": along, "epsilon": call["epsilon"], "groups": groups, **flags}


def _batch_norm(call: Call) -> Attrs:
    flags = {key: bool(call[key]) for key in ("center", "scale")}
    call.ignore("momentum")  # unless it trains
    momentum = call["momentum"] if call.get("training") else None
    return {"along": (call.axis(),), "epsilon": call["epsilon"], "momentum": momentum, **flags}


def _order(layout: str, lead: str) -> tuple[int, ...]:
    """The transposition from `layout` to the one that starts with `lead`."""
    letters = lead + "DHW"[5 - len(layout) :]
    only_if(sorted(layout) == sorted(letters))
    return tuple(map(layout.index, letters))


def _pool_order(call: Call) -> tuple[int, ...]:
    only_if(call.get("out_layout") in (None, "", call["layout"]))
    return _order(call["layout"], "NC")


def _spatial(call: Call, key: str) -> tuple[int, ...]:
    values = call[key]
    return values * (call.x.rank - 2) if len(values) == 1 else values


def _sliding(call: Call) -> Attrs:
    rank, padding = call.x.rank - 2, _spatial(call, "padding")
    return {
        "strides": _spatial(call, "strides"),
        "dilation": _spatial(call, "dilation"),
        "padding": tuple(zip(padding[:rank], padding[-rank:])),
    }


def conv(call: Call) -> Attrs:
    transposed = "output_padding" in call.attrs
    layouts = (
        _order(call["data_layout"], "NC"),
        _order(call["kernel_layout"], "IO" if transposed else "OI"),
        _order(call["out_layout"] or call["data_layout"], "NC"),
    )
    extra = {"output_padding": _spatial(call, "output_padding")} if transposed else {}
    return _sliding(call) | {"groups": call["groups"], "layouts": layouts, **extra}


def _pool(call: Call) -> Attrs:
    layout, window = _pool_order(call), _spatial(call, "pool_size")
    attrs: Attrs = _sliding(call) | {"layout": layout, "window": window}
    if call["ceil_mode"]:
        # Whether there is a last, incomplete window shows only in the result's size.
        counts = call.result.shape
        only_if(dims.is_static([shape[a] for shape in (call.x.shape, counts) for a in layout[2:]]))
        parts = zip(layout[2:], window, attrs["strides"], attrs["dilation"], attrs["padding"])
        attrs["overhang"] = tuple(
            max((counts[a] - 1) * stride + (extent - 1) * gap + 1 - sum(pads) - call.x.shape[a], 0)
            for a, extent, stride, gap, pads in parts
        )
    call.ignore("count_include_pad")  # Relax's max pools have it too
    if "avg" in call.name:
        attrs["count_padding"] = bool(call["count_include_pad"])
    return attrs


def adaptive_pool(call: Call) -> Attrs:
    axes = _pool_order(call)[2:]
    return {"axes": axes, "sizes": tuple(call.result.shape[axis] for axis in axes)}


def resize(call: Call) -> Attrs:
    only_if(call.get("coordinate_transformation_mode") != "tf_crop_and_resize")
    # Our op has no kernel, and is always the call as it was written.
    call.ignore(*call.attrs, *range(len(call.arguments)))
    upsampled = "align_corners" if call.get("align_corners") else "asymmetric"
    return {
        "method": call["method"],
        "coordinates": call.attrs.get("coordinate_transformation_mode", upsampled),
        "cubic_alpha": call.attrs.get("cubic_alpha", -0.5),
        "cubic_exclude": call.attrs.get("cubic_exclude", False),
    }


def quantization(rounding: str | None = None) -> AttrsReader:
    def read(call: Call) -> Attrs:
        attrs = {"axis": call["axis"] % max(call.x.rank, 1)}
        if rounding:
            only_if(call.result.dtype in dtypes.INTEGERS)
            attrs |= {"integers": call.result.dtype, "rounding": rounding}
        elif call.result.dtype == "float16":  # TVM saturates
            attrs["limit"] = dtypes.limits("float16")[1]
        return attrs

    return read


def full(shape: AttrsReader, fill: int | None = None) -> OpReader:
    """A row for a tensor that is filled with a number, or else with the last argument."""

    def read(call: Call) -> Attrs:
        call.new_operands = [call[-1] if fill is None else constant(fill, call.result.dtype)]
        return shape(call)

    return "full", read


def _same_shape(call: Call) -> Attrs:
    return {"shape": call.x.shape}


def one_hot(call: Call) -> Attrs:
    return {"depth": call["depth"], "axis": call["axis"] % call.result.rank}


# The elementwise ops that both IRs, and we, call by one name.
PLAIN = (
    *("abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh", "bitwise_and"),
    *("bitwise_not", "bitwise_or", "bitwise_xor", "ceil", "cos", "cosh", "divide", "equal", "erf"),
    *("exp", "floor", "floor_divide", "floor_mod", "greater", "greater_equal", "isfinite", "isinf"),
    *("isnan", "left_shift", "less", "less_equal", "log", "logical_and", "logical_not"),
    *("logical_or", "logical_xor", "maximum", "minimum", "mod", "multiply", "negative"),
    *("not_equal", "power", "right_shift", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt"),
    *("subtract", "tan", "tanh", "trunc", "where"),
)
RANKS = ("1d", "2d", "3d")

READERS: dict[str, OpReader] = {
    **same([*PLAIN, "nn.relu"]),
    **same(["sum", "prod", "mean", "max", "min"], reduction),
    **same(["argmax", "argmin"], _arg_extreme),
    **same(["cumsum", "cumprod"], _cumulative),
    **same(["nn.softmax", "nn.log_softmax", "nn.prelu"], one_axis),
    **same(["take"], _take),
    **same(["gather_nd"], _gather_nd),
    **same(["split"], _split),
    **same(["topk"], _topk),
    **same(["sort", "argsort"], _sort),
    **same(["nn.batch_norm"], _batch_norm),
    **same(["stack"], lambda call: {"axis": (call["axis"] or 0) % call.result.rank}),
    **same(["tile"], lambda call: {"repeats": call.get("repeats", call.get("reps"))}),
    **same(["repeat"], named("repeats", "axis")),
    **same(["squeeze"], _squeeze),
    **same(["scatter_elements"], _scatter),
    **{f"nn.conv{rank}": ("conv", conv) for rank in RANKS},
    **{f"nn.conv{rank}_transpose": ("conv_transpose", conv) for rank in RANKS},
    **{f"nn.max_pool{rank}": ("max_pool", _pool) for rank in RANKS},
    **{f"nn.avg_pool{rank}": ("avg_pool", _pool) for rank in RANKS},
    **{f"nn.adaptive_avg_pool{rank}": ("adaptive_avg_pool", adaptive_pool) for rank in RANKS},
    **{f"image.resize{rank}": ("resize", resize) for rank in ("2d", "3d")},
    "nn.batch_flatten": ("reshape", _batch_flatten),
    "nn.dropout": ("identity", _dropout),
    "zeros_like": full(_same_shape, 0),
    "ones_like": full(_same_shape, 1),
    "full_like": full(_same_shape),
}
