"""Finds the tensors that need float32 even where they fit, by one ordered table of rules.

Rounding changes a number by a small share of itself, and most ops hand that share on. The rules
name the ops that make more of it, and say how far back from them the tensors stay float32.
"""

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..formats import Narrowing
from ..graph import dims, product_axes
from ..graph.casts import uncast
from ..graph.program import Node, Program, Value, reachable
from ..graph.signatures import Trait
from .intervals import is_unknown
from .magnitudes import is_held_by, measure, pieces
from .typical_sizes import ASSURED, Sizes, terms_of

_LEAST_MASK = 1000
_MODEST_ANGLE, _MODEST_SCORE = 4, 32  # typical sizes whose rounding a sine or a softmax can bear
_DWARFS = 16  # times the size of what varies
_BALANCED = 64  # a filter whose length is this many times its sum drops an offset
_READINGS = ("int8", "uint8", "int16", "uint16")  # wider integers are ids or masks, as a rule

Steps = list[tuple[Value, Value]]
Found = Iterable[tuple[Value, str]]  # tensors, each with its reason


class Need(NamedTuple):
    """Why a tensor is float32. Unless it `is_exact`, a product may take a rounded copy of it."""

    reason: str
    is_exact: bool = False


class Reach(enum.Enum):
    """Which other tensors stay float32 with the ones that a rule finds."""

    NONE = enum.auto()
    TO_PRODUCT = enum.auto()  # those before them, back to the result of a product or a norm
    TO_ACTIVATION = enum.auto()  # through products too, back to a norm or an activation
    TO_INPUTS = enum.auto()  # all that they are computed from


class _Graph:
    """A program as the rules see it."""

    def __init__(self, program: Program, sizes: Sizes, narrowing: Narrowing, trusts: bool) -> None:
        self.program, self.sizes, self.bounds, self.trusts = program, sizes, sizes.bounds, trusts
        self.target, self.nodes = narrowing.target, list(program.walk())
        self.producers = {value: node for node in self.nodes for value in node.outputs}
        self.flows = [step for step in program.flows() if all(v.is_float for v in step)]
        self.fed = [value for value in program.inputs() if not value.load]
        self.constants = [value for value in self.bounds if value.is_known and value.is_float]

    def having(self, traits: Trait) -> Iterator[Node]:
        return (node for node in self.nodes if node.has(traits))

    def made_by(self, value: Value, test: Callable[[Node], object]) -> bool:
        return value in self.producers and bool(test(self.producers[value]))

    def is_constant(self, value: Value) -> bool:
        return value in self.sizes.constants

    def onward(self, start: Iterable[Value], passes: Callable[[Value], bool]) -> dict[Value, Value]:
        return reachable(start, (step for step in self.flows if passes(step[1])))

    def through(self, start: Iterable[Value], passes: Callable[[Node], bool]) -> dict[Value, Value]:
        return self.onward(start, lambda value: self.made_by(value, passes))

    @functools.cached_property
    def sums_with_offsets(self) -> list[tuple[Node, Value, Value]]:
        """Each sum in which a constant dwarfs what varies, with those two terms."""
        sums = (node for node in self.having(Trait.SUM) if node.output.is_float)
        orders = ((node, terms) for node in sums for terms in (node.inputs, node.inputs[::-1]))
        return [(node, offset, x) for node, (offset, x) in orders if _is_an_offset(self, offset, x)]

    @functools.cached_property
    def mixed(self) -> Collection[Value]:
        """All that follows from a product."""
        return reachable((n.output for n in self.nodes if n.kind == "product"), self.flows)

    @functools.cached_property
    def linear(self) -> Collection[Value]:
        """The inputs, and what follows from them before any layer is activated or normalized."""

        def bends(node: Node) -> bool:
            is_linear = node.kind != "elementwise" or node.has(Trait.SUM | Trait.DIVISION)
            is_linear |= node.op in ("multiply", "cast", "batch_norm")
            is_mixed = any(value in self.mixed for value in node.inputs)
            return _is_an_activation(node) or (is_mixed and not is_linear)

        steps = [step for step in self.program.flows() if step[1].dtype != "int64"]  # no shapes
        bent = reachable((node.output for node in self.nodes if bends(node)), steps)
        starts = (value for value in self.fed if value.is_float or value.dtype in _READINGS)
        return reachable(starts, (step for step in steps if step[1] not in bent))

    @functools.cached_property
    def raw_products(self) -> dict[Value, tuple[Node, int]]:
        """The results of weights on linear tensors, each with its node and its weight's place."""
        nodes = (n for n in self.nodes if n.kind == "product" and n.output in self.linear)
        return {n.output: (n, at) for n in nodes for at in (0, 1) if self.is_constant(n.inputs[at])}

    @functools.cached_property
    def steps_back(self) -> dict[Reach, Steps]:
        back = [(new, old) for old, new in self.flows]
        return {
            Reach.NONE: [],
            Reach.TO_PRODUCT: [s for s in back if not self.made_by(s[0], _starts_afresh)],
            Reach.TO_ACTIVATION: [s for s in back if not self.made_by(s[0], _is_an_activation)],
            Reach.TO_INPUTS: back,
        }


def _starts_afresh(node: Node) -> bool:
    return node.kind == "product" or node.has(Trait.NORM)


def _is_an_activation(node: Node) -> bool:
    # A clip is not, since it may be the floor of a logarithm.
    return node.has(Trait.NORM | Trait.EXPONENTIAL | Trait.ACTIVATION) and node.op != "clip"


def _operands(nodes: Iterable[Node], why: str = "which could magnify its error") -> Found:
    return ((value, f"it leads to {node}, {why}") for node in nodes for value in node.inputs)


def _quantizations(graph: _Graph) -> Found:
    for node in graph.having(Trait.QUANTIZES):
        yield from ((value, f"part of {node}") for value in (*node.inputs, node.output))
    for node in (node for node in graph.nodes if node.op in ("resize", "interpolate", "arange")):
        yield from ((v, f"a parameter of {node}") for v in node.inputs if v not in node.data)


def _counts(graph: _Graph) -> Found:
    """Find ids, counts and areas past the integers that the target holds, and their sums."""
    whole: set[Value] = set()
    large: dict[Value, str] = {}
    for node in (node for node in graph.nodes if node.outputs and node.output.is_float):
        variables = [v for v in node.inputs if v.is_float and not graph.is_constant(v)]
        is_weighted = node.kind == "product" and not variables[1:]
        weights = (graph.sizes.constants[v] for v in node.inputs if graph.is_constant(v))
        follows = whole.issuperset(variables) if variables else node.op in ("cast", "arange")
        follows = follows and (not is_weighted or all(map(_is_whole, weights)))
        if follows or node.has(Trait.WHOLE):
            whole.add(node.output)
        carries = node.kind == "move" or node.has(Trait.SUM | Trait.EXACT) or node.op == "cast"
        is_count = node.output in whole or (carries and not large.keys().isdisjoint(variables))
        if is_count and graph.bounds[node.output].peak > 2**graph.target.bits:
            large[node.output] = f"ids, counts or a mask that may pass {2**graph.target.bits}"
    return large.items()


def _is_whole(array: np.ndarray) -> bool:
    return all((piece == np.rint(piece)).all() for piece in pieces(array))


def _labels(graph: _Graph) -> Found:
    """Find tables of whole numbers that the target would round, and what is read from them."""
    large = (v for v in graph.constants if 2**graph.target.bits < graph.bounds[v].peak <= 2**24)
    whole = (value for value in large if dims.size(value.shape) > 1 and _is_whole(value.array()))
    tables = [value for value in whole if not is_held_by(graph.target.name, value.array())]
    moved = graph.through(tables, lambda node: node.has(Trait.EXACT | Trait.SUM))
    return ((v, f"whole numbers from the table {table.name!r}") for v, table in moved.items())


def _large_angles(graph: _Graph) -> Found:
    """Find angles that grow with a position or a running sum, or that are large as a rule."""
    sums = (node.output for node in graph.nodes if node.op == "cumsum")
    growing = graph.through(sums, lambda node: not _is_an_activation(node))

    def is_large(x: Value) -> bool:
        grows = x in growing or x in graph.sizes.synthetic
        return grows or graph.sizes.overall(x) > _MODEST_ANGLE

    return _operands(node for node in _periodic(graph) if is_large(node.inputs[0]))


def _unbounded_angles(graph: _Graph) -> Found:
    return _operands(node for node in _periodic(graph) if node.inputs[0] in graph.sizes.varying)


def _periodic(graph: _Graph) -> Iterator[Node]:
    nodes = graph.having(Trait.PERIODIC)
    return (node for node in nodes if graph.bounds[node.inputs[0]].peak > _MODEST_ANGLE)


def _poles(graph: _Graph) -> Found:
    """Find the operands of logarithms, roots and divisions. A small floor makes none safe."""
    for node in graph.nodes:
        position = 0 if node.op == "std" else node.signature.pole
        if position is None or not (x := node.inputs[position]).is_float:
            continue
        is_polynomial = node.op == "power" and graph.bounds[node.inputs[1]].low >= 1
        is_far = node.has(Trait.DIVISION) and graph.bounds[x].floor >= 1
        is_a_power = node.has(Trait.DIVISION) or node.op in ("sqrt", "rsqrt", "power", "batch_norm")
        is_far |= is_a_power and graph.is_constant(x) and graph.bounds[x].floor > 0
        if not (is_polynomial or is_far):
            yield x, f"it leads to {node}, which could magnify its error"


def _norms_before_poles(graph: _Graph) -> Found:
    # A row far below a norm's epsilon stays tiny, and a pole would make much of that.
    poles = dict(_poles(graph))
    reached = reachable(poles, graph.steps_back[Reach.TO_PRODUCT])
    norms = (node for node in graph.having(Trait.NORM) if node.output in reached)
    tiny = (node for node in norms if not graph.sizes.overall(node.inputs[0], ASSURED))
    return ((node.inputs[0], poles[reached[node.output]]) for node in tiny)


def makes_integers(node: Node) -> bool:
    is_cast = node.op in ("cast", "quantize") and node.output.dtype in dtypes.INTEGERS
    return is_cast or (node.has(Trait.WHOLE) and node.has(Trait.STEP))


def _integers(graph: _Graph) -> Found:
    return _operands(filter(makes_integers, graph.nodes), "which makes whole numbers of it")


def _raw_differences(graph: _Graph) -> Found:
    """Find differences of terms that are large and nearly equal, as in a variance or a distance."""
    raw = graph.onward(graph.fed, lambda value: not graph.made_by(value, _is_an_activation))

    def is_square(value: Value) -> bool:
        return graph.bounds[value].low >= 0 and not graph.is_constant(value)

    def is_negated(node: Node) -> bool:
        factors = (v for v in node.inputs if node.op == "multiply" and graph.is_constant(v))
        return node.op == "negative" or any(graph.bounds[v].high < 0 for v in factors)

    def cancels(node: Node) -> bool:
        if node.op == "add":
            negates = any(graph.made_by(uncast(value), is_negated) for value in node.inputs)
            has_one_square = sum(map(is_square, node.inputs)) == 1
            return all(value in raw for value in node.inputs) and (negates or has_one_square)
        are_raw = (value in raw or graph.is_constant(value) for value in node.inputs)
        return node.op in ("subtract", "variance") and all(are_raw)

    return _operands(filter(cancels, graph.nodes), "whose terms may nearly cancel")


def _raw_norms(graph: _Graph) -> Found:
    """Find inputs on their way to a norm, whose mean may be far larger than what varies."""
    norms = (node for node in graph.having(Trait.NORM) if node.op != "rms_norm")
    raw = (n for n in norms if n.inputs[0] in graph.linear and n.inputs[0] not in graph.mixed)
    return ((n.inputs[0], f"it leads to {n}, whose terms may nearly cancel") for n in raw)


def _raw_products(graph: _Graph) -> Found:
    """Find the same behind products, for each op that ignores an offset of a whole channel."""

    def keeps_offsets(node: Node) -> bool:  # as a relu does too
        is_unary = sum(not graph.is_constant(v) for v in node.inputs if v.is_float) == 1
        is_fresh = _starts_afresh(node) or node.has(Trait.EXPONENTIAL)
        return (is_unary or node.output in graph.linear) and not is_fresh

    behind = graph.through(graph.raw_products, keeps_offsets)

    def keeps_their_spread(node: Node) -> bool:
        """Whether it works across channels whose offsets differ, and so dwarf their rounding."""
        product, at = graph.raw_products[behind[x := node.inputs[0]]]
        channels = [product.output.shape[i] for i in product_axes.result_axes(product, at).values()]
        axes = node.attrs.get("axes", [node.attrs.get("axis")])
        is_spatial = node.op in ("instance_norm", "group_norm")
        if is_spatial or [x.shape[axis] for axis in axes] != channels[-1:]:
            return False
        # Another axis may be as long as that of the channels.
        along = {axis for axis, count in enumerate(graph.sizes[x].shape[1:]) if count > 1}
        gains = np.add(*graph.sizes.relations.column_sums(product, at))
        are_alike = gains.size and _DWARFS * gains.std() < abs(gains.mean())
        return not (are_alike or (along and along.isdisjoint(axes)))

    nodes = graph.having(Trait.NORM | Trait.SOFTMAX | Trait.POSITION)
    nodes = (node for node in nodes if node.op != "rms_norm" and node.inputs[0] in behind)
    users = {node.inputs[0]: node for node in nodes if not keeps_their_spread(node)}
    back = ((new, old) for old, new in graph.flows if old in behind)
    for value, x in reachable(users, back).items():
        yield value, f"it leads to {users[x]}, whose terms may nearly cancel"


def _raw_filters(graph: _Graph) -> Found:
    """Find filters of inputs whose weights sum to zero, as those of a gradient or a DFT do."""
    for node, at in graph.raw_products.values():
        if node.op == "matmul" and node.inputs[1 - at] in graph.mixed:
            continue  # its terms no longer share one offset, as neighbouring pixels do
        above, below = graph.sizes.relations.column_sums(node, at)
        lengths = (above - below) / terms_of(node) ** 0.5
        if 2 * np.count_nonzero(_BALANCED * np.abs(above + below) < lengths) >= len(lengths):
            yield from _operands([node], "whose terms may nearly cancel")


def _offsets(graph: _Graph) -> Found:
    """Find sums in which a constant dwarfs what varies, up to the next product or norm."""
    found: dict[Value, str] = {}
    for node, offset, _ in graph.sums_with_offsets:
        found |= dict.fromkeys([offset, node.output], f"{node} has a large offset")
    for value in graph.fed:
        low, high = bound = graph.bounds[value]
        if 0 < _DWARFS * (high - low) < bound.floor:
            found[value] = f"the numbers of {value.name!r} differ only in their last bits"
    carried = graph.through(found, lambda node: node.kind == "move" or node.has(Trait.SUM))
    return ((value, found[source]) for value, source in carried.items())


def _cancelled_offsets(graph: _Graph) -> Found:
    """Find tensors from which a large bias, or a batch norm's mean, may take nearly all."""
    for node, _, x in graph.sums_with_offsets:
        if x in graph.sizes.varying:
            yield x, f"it leads to {node}, whose terms may nearly cancel"
    for node in (node for node in graph.nodes if node.op == "batch_norm"):
        if all(map(graph.is_constant, node.inputs[3:])):
            mean, variance = (dtypes.widen(graph.sizes.constants[v]) for v in node.inputs[3:])
            if np.median(mean**2 - _DWARFS**2 * (variance + node.attrs["epsilon"])) > 0:
                yield from _operands([node], "whose terms may nearly cancel")


def _is_an_offset(graph: _Graph, offset: Value, x: Value) -> bool:
    if not graph.is_constant(offset) or graph.is_constant(x) or x in graph.sizes.synthetic:
        return False
    if graph.bounds[offset].floor <= 1 and graph.bounds[offset].peak <= _DWARFS:
        return False
    sizes = np.abs(dtypes.widen(graph.sizes.constants[offset]))
    varies = max(graph.sizes.overall(x), graph.sizes.overall(x, ASSURED))
    varies = min(varies, 1) if x in graph.raw_products else varies  # its weights may standardize
    is_a_mask = graph.bounds[offset].peak >= 1e8
    return bool(sizes.size and np.median(sizes) > _DWARFS * varies and not is_a_mask)


def _masks(graph: _Graph) -> Found:
    """Find masks and sentinels, and what they join. Beside -10000, a score has steps of 8."""
    back, constants = graph.steps_back[Reach.TO_PRODUCT], graph.constants
    joins = (step for step in back if not graph.made_by(step[0], _is_an_activation))
    scores = reachable((node.inputs[0] for node in graph.having(Trait.SOFTMAX)), joins)
    masks = [v for v in constants if v in scores and measure(v.array()).finite.low <= -_LEAST_MASK]
    for value, mask in graph.onward(masks, scores.__contains__).items():
        yield value, f"it holds the mask {mask.name!r}"
    huge = (v for v in constants if graph.bounds[v].peak > graph.target.largest)
    huge = (v for v in huge if measure(v.array()).finite.peak > graph.target.largest)

    def stays_huge(value: Value) -> bool:
        is_product = graph.made_by(value, lambda node: node.kind == "product")
        return graph.bounds[value].peak > graph.target.largest and not is_product

    for value, source in graph.onward(huge, stays_huge).items():
        if not graph.is_constant(value):
            yield value, f"it follows from the huge constant {source.name!r}"


def _scores(graph: _Graph) -> Found:
    """Find large operands of exponentials, and factors of a long product, whose errors add up."""

    def is_large(node: Node) -> bool:
        x = node.inputs[0]
        is_unbounded = x in graph.sizes.varying and not graph.trusts
        limit = _MODEST_SCORE if node.has(Trait.SOFTMAX) else _MODEST_ANGLE
        return is_unbounded or graph.sizes.overall(x) > limit

    exponentials = (n for n in graph.having(Trait.EXPONENTIAL) if not n.has(Trait.ACTIVATION))
    powers = (node for node in graph.nodes if node.op == "power")
    powers = (node for node in powers if graph.bounds[node.inputs[1]].peak > _MODEST_ANGLE)
    yield from _operands([*filter(is_large, exponentials), *powers], "and may be large")
    yield from _operands(node for node in graph.nodes if node.op in ("prod", "cumprod"))


def _decisions(graph: _Graph) -> Found:
    # `x == max(x)` needs one precision on both sides, and `x > 0` the smallest numbers.
    tests = (n for n in graph.nodes if n.op in ("cast", "sign") and n.output.dtype == "bool")
    nodes = [*graph.having(Trait.STEP | Trait.SORT | Trait.POSITION | Trait.WHOLE), *tests]
    return _operands(nodes, "whose result may hang on its last bit")


def _differences(graph: _Graph) -> Found:
    def subtracts(node: Node) -> bool:
        if node.op != "add":
            return node.op in ("subtract", "variance")
        lower, upper = sorted(graph.bounds[value] for value in node.inputs)
        return lower.high < 0 <= upper.low

    return _operands(filter(subtracts, graph.nodes), "whose terms may nearly cancel")


def _unknown_ops(graph: _Graph) -> Found:
    opaque = (node for node in graph.nodes if is_unknown(node) and not node.has(Trait.CACHE))
    return _operands(opaque, "of which nothing is known")


def _residual_streams(graph: _Graph) -> Found:
    """Find chains of sums of tensors, in which each sum would add its rounding to the rest."""
    adds = (node for node in graph.nodes if node.op == "add")
    sums = {node.output: node for node in adds if not any(map(graph.is_constant, node.inputs))}
    for value, node in sums.items() if not graph.trusts else ():
        for term in (term for term in node.inputs if uncast(term) in sums):
            yield from ((v, "a chain of sums, such as a residual stream") for v in (term, value))


class Rule(NamedTuple):
    """A way to find sensitive tensors.

    is_exact: no product may round the tensors either.
    is_about_bits: it holds only for a source with as many bits as the target.
    """

    find: Callable[[_Graph], Found]
    reach: Reach
    is_exact: bool = False
    is_about_bits: bool = False


# A tensor has the reason of the first rule that finds it. The exact rules come first.
RULES = [
    Rule(_quantizations, Reach.NONE, is_exact=True, is_about_bits=True),
    Rule(_counts, Reach.NONE, is_exact=True),
    Rule(_labels, Reach.NONE, is_exact=True, is_about_bits=True),
    Rule(_large_angles, Reach.TO_INPUTS, is_exact=True, is_about_bits=True),
    Rule(_unbounded_angles, Reach.TO_ACTIVATION, is_exact=True, is_about_bits=True),
    Rule(_poles, Reach.TO_ACTIVATION, is_exact=True, is_about_bits=True),
    Rule(_integers, Reach.TO_ACTIVATION, is_exact=True, is_about_bits=True),
    Rule(_raw_differences, Reach.TO_ACTIVATION, is_exact=True, is_about_bits=True),
    Rule(_raw_products, Reach.TO_ACTIVATION, is_exact=True, is_about_bits=True),
    Rule(_raw_filters, Reach.TO_ACTIVATION, is_exact=True),
    Rule(_cancelled_offsets, Reach.TO_ACTIVATION, is_exact=True, is_about_bits=True),
    Rule(_offsets, Reach.NONE, is_exact=True, is_about_bits=True),
    Rule(_norms_before_poles, Reach.TO_ACTIVATION, is_exact=True),
    Rule(_masks, Reach.NONE),
    Rule(_poles, Reach.TO_PRODUCT),
    Rule(_decisions, Reach.TO_PRODUCT),
    Rule(_integers, Reach.TO_PRODUCT),
    Rule(_unknown_ops, Reach.NONE),
    Rule(_scores, Reach.TO_PRODUCT, is_about_bits=True),
    Rule(_differences, Reach.TO_PRODUCT, is_about_bits=True),
    Rule(_raw_norms, Reach.TO_PRODUCT, is_about_bits=True),
    Rule(_residual_streams, Reach.NONE),
]


@np.errstate(all="ignore")  # a weight may be infinite
def needs_of(
    program: Program, sizes: Sizes, narrowing: Narrowing, trusts_samples: bool
) -> Mapping[Value, Need]:
    graph = _Graph(program, sizes, narrowing, trusts_samples)
    found: dict[Value, Need] = {}
    has_bits_to_lose = any(narrowing.rounds(value.dtype) for value in graph.bounds)
    for rule in (rule for rule in RULES if has_bits_to_lose or not rule.is_about_bits):
        reasons = {v: reason for v, reason in reversed(list(rule.find(graph))) if v.is_float}
        steps = graph.steps_back[rule.reach] if reasons else []
        spares_tables = not rule.is_exact and rule.find is not _decisions
        for value, root in reachable(reasons, steps).items():
            is_rounded = narrowing.rounds(value.dtype) or not rule.is_about_bits
            # A table loses no more by its rounding than the activations that it stands for.
            is_table = value is not root and graph.is_constant(value) and value.is_large
            is_spared = spares_tables and is_table
            if value not in found and is_rounded and not is_spared:
                found[value] = Need(reasons[root], rule.is_exact)
    return found
