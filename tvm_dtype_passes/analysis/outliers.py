"""Says where elements must not share a run-time scale, since one outlier would wipe out the others.

That is harmless among the terms of one sum, where float32 would lose them too. So a row may share a
scale if the weights take in all of it, and an image if its pixels are pooled or normalized together
before anything returns them or clips the outlier.
"""

import numpy as np

from ..errors import option_text
from ..graph import product_axes
from ..graph.program import Node, Program, back_edges, reachable
from ..graph.signatures import Trait
from .magnitudes import pieces
from .typical_sizes import Sizes

_UNEVEN = 2.0**12  # times the largest weight in the smallest row


def scale_obstacles(program: Program, sizes: Sizes) -> dict[Node, str]:
    """Find the products whose first operand may have no run-time scale, each with the reason."""
    nodes = list(program.walk())
    weighted = {n for n in nodes if n in sizes.column_lengths and n.inputs[0] in sizes.varying}
    batches = {value.shape[0] for value in program.inputs() if value.rank and not value.is_known}
    pooling = [node for node in nodes if node.outputs and not _joins_pixels(node, batches)]
    steps = [(new, old) for new, old in back_edges(pooling) if old in sizes.varying]
    ends = [*program.returned(), *(new for new, _ in steps if new not in sizes.varying)]
    ends += [value for node in nodes if node.kind == "control" for value in node.inputs]
    exposed = reachable(ends, steps)
    found, raw = {}, set(sizes.raw)
    remedy = f"give {option_text('input_ranges')}"
    for node in (node for node in nodes if not raw.isdisjoint(node.inputs) or node in weighted):
        x = node.inputs[0]
        is_uneven = node in weighted and x in raw
        is_uneven = is_uneven and not _takes_in_all(node, sizes.constants[node.inputs[1]])
        if is_uneven or node.kind != "product":  # its channels may still be of any size
            raw.update(value for value in node.outputs if value in sizes.varying)
        if node in weighted and node.op != "matmul" and node.output in exposed:
            found[node] = f"pixels that never meet in a sum cannot share a scale; {remedy}"
        elif is_uneven:
            found[node] = f"its weights may hide an outlier, so no scale suits a row; {remedy}"
    return found


def _joins_pixels(node: Node, batches: set[object]) -> bool:
    if node.op in ("instance_norm", "group_norm"):
        return True
    if node.has(Trait.NORM):
        axes = set(node.attrs["axes"])
        return len(axes) > 1 and axes >= set(range(2, node.output.rank))
    shape = node.output.shape
    is_one_pixel = bool(shape) and shape[0] in batches and sum(size != 1 for size in shape[1:]) <= 1
    adds_up = node.kind == "product" or (node.has(Trait.ADDS_UP) and not node.has(Trait.SOFTMAX))
    return is_one_pixel and adds_up


def _takes_in_all(product: Node, weight: np.ndarray) -> bool:
    """Whether each input channel counts in each result."""
    weight = np.moveaxis(weight, product_axes.inner_axis(product, 1), 0)
    rows = [piece.reshape(len(piece), -1) for piece in pieces(weight)]
    above, below = (np.concatenate([(sign * x).max(1) for x in rows]) for sign in (1, -1))
    peaks = np.maximum(above, below)
    if product.op == "matmul":
        return all(x.all() for x in rows) and peaks.min() >= peaks.max() / _UNEVEN
    # With weights of one sign, a relu could drop an outlier before it meets the other pixels.
    least = np.minimum(above, below).min()
    return product.attrs["groups"] == 1 and least >= peaks.max() / _UNEVEN
