"""One function that runs all the steps of a loop, with the loops of each of its kernels inline."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ....graph import dims
from ....graph.program import Value
from ..fusion.kernel import Kernel
from ..fusion.scans import Scan
from ..fusion.terms import estimate
from .code import Code, Expr, load

_WORTH_THREADS = 100_000  # of a kernel's work, whose operands are in the cache from the step before


def write_scan(
    code: Code,
    scan: Scan,
    arrays: dict[Value, Any],
    result: Any,
    write_kernel: Callable[[Kernel, Sequence[Any], Any], None],
) -> None:
    """Write the loop. `arrays` has the parameter for each input of the step and each constant."""

    def size(value: Value) -> Expr:
        return code.size(dims.size(value.shape))

    def copy(value: Value, source: Any, start: Expr, target: Any, place: Expr) -> None:
        with code.loop(0, size(value)) as element:
            code.store(target, place + element, load(source, start + element))

    own = {}
    for value in *scan.state, *scan.sliced, *(launch.result for launch in scan.launches):
        own[value] = code.allocate(value.dtype.replace("bool", "int8"), size(value) + 1, "step")
    readable = arrays | own
    places = [code.size(dims.normal(x)) for x in itertools.accumulate(scan.sizes, initial=0)]
    for value in scan.state:
        copy(value, arrays[value], 0, own[value], 0)
    with code.loop(0, code.size(scan.count)) as step:
        for value in scan.sliced:
            copy(value, arrays[value], step * size(value), own[value], 0)
        for kernel, inputs, value in scan.launches:
            for _ in _ways_to_run(code, kernel):
                write_kernel(kernel, [readable[x] for x in inputs], own[value])
        for value, after in zip(scan.state, scan.results):
            copy(value, own[after], 0, own[value], 0)
        for value, place in list(zip(scan.results, places))[len(scan.state) :]:
            copy(value, own[value], 0, result, place + step * size(value))
    for value, place in zip(scan.state, places):
        copy(value, own[value], 0, result, place)


def _ways_to_run(code: Code, kernel: Kernel) -> Iterator[None]:
    """Write a kernel with threads or without, or both ways if the batch decides."""
    if estimate(kernel.work, guess=1) > _WORTH_THREADS:
        yield
        return
    work = code.size(kernel.work)
    if not isinstance(kernel.work, int):
        with code.when(work > _WORTH_THREADS):
            yield
    with code.when(work <= _WORTH_THREADS), code.unthreaded():
        yield
