"""Hands each sample to the entries that it serves."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..analysis.intervals import Interval
from ..errors import Error, listing
from ..feeds import arrange
from ..graph.program import OBJECT, Graph, Program
from .converted_weights import Conversions
from .weights import less_weights


class ReadOnce:
    """Samples from an iterator. To keep them for a second run would take memory for them all."""

    def __init__(self, samples: Iterator[Any]) -> None:
        self._unread = [samples]

    def __iter__(self) -> Iterator[Any]:
        if not self._unread:
            raise Error(
                "samples is an iterator, which an earlier run of this pass has read: give a list, "
                "or an object whose __iter__ starts again, or make the pass anew"
            )
        return self._unread.pop()


def inputs_by_entry(
    program: Program, ranges: Mapping[str, Interval], sample: Any
) -> dict[str, list[np.ndarray]]:
    """Give a sample to each entry whose inputs it has, in shapes that the entry takes."""
    sample = less_weights(sample, Conversions(program))
    if len(program.entries) == 1 or not isinstance(sample, Mapping):
        return {program.entry: _arranged(program.main, sample, ranges)}
    served, refusals, unused = {}, [], dict(sample)
    for entry, graph in zip(program.entries, program.entry_graphs()):
        own = {value.name: sample[value.name] for value in graph.fed if value.name in sample}
        try:
            served[entry] = _arranged(graph, own, ranges)
            unused = {name: data for name, data in unused.items() if name not in own}
        except Error as error:
            refusals.append(f"For {entry!r}, {error}.")
    if unused or not served:
        cause = f"{listing(unused)} serves no entry." if served else "it serves no entry."
        raise Error(" ".join([cause, *refusals]))
    return served


def _arranged(graph: Graph, feeds: Any, ranges: Mapping[str, Interval]) -> list[np.ndarray]:
    # An object is taken as it comes, as strings are, or else starts empty, as a cache does.
    tensors = [value for value in graph.fed if value.dtype != OBJECT]
    names = {value.name for value in graph.fed if value.dtype == OBJECT}
    objects = {name: feeds[name] for name in names if isinstance(feeds, Mapping) and name in feeds}
    feeds = {name: x for name, x in feeds.items() if name not in objects} if objects else feeds
    arrays = dict(zip(tensors, arrange(tensors, feeds, rounded=False, ranges=ranges)))
    return [
        arrays[v] if v in arrays else np.asarray(objects.get(v.name, ()), object) for v in graph.fed
    ]
