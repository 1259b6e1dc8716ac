"""Hands arrays to TVM and takes its results, with as few copies as are safe."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.program import Program, Value, reachable
from ...tvm_ir.version import Tensor, shared_tensor, to_numpy, to_tensor

_ALIGNMENT = 64  # bytes, which TVM's kernels count on
_WORTH_SHARING = 2**15  # bytes
_NAMES = frozenset(["float16", "float32", "float64", "int8", "uint8", "int32", "int64"])
_SHAREABLE = frozenset(map(np.dtype, _NAMES))
_LEAVES = (Tensor, int, float)


class Exchange:
    """Converts the inputs and the results of one call at a time.

    has_new_results: whether the runtime puts each call's results into memory of their own.
    """

    def __init__(self, program: Program, has_new_results: bool) -> None:
        self._may_write = any(node.pinned or not node.pure for node in program.walk())
        fed, main = reachable(program.main.fed, program.flows()), program.main
        self._is_new = [has_new_results and v in fed and _is_computed(v) for v in main.outputs]
        self._buffers: dict[int, tuple[np.ndarray, Any]] = {}  # for the small inputs
        self._is_shareable: dict[int, bool] = {}  # for each result
        self._taken: set[int] = set()  # the addresses of this call's large arrays

    def tensors(self, inputs: Sequence[Any]) -> list[Any]:
        self._taken.clear()
        return list(map(self._tensor, itertools.count(), inputs))

    def _tensor(self, position: int, array: Any) -> Any:
        if not isinstance(array, np.ndarray):  # a weight
            return array
        if array.dtype not in _SHAREABLE or not array.size:
            return to_tensor(array)
        if array.nbytes < _WORTH_SHARING:
            own, tensor = self._buffers.get(position) or (None, None)
            if own is None or own.shape != array.shape or own.dtype != array.dtype:
                own, tensor = self._buffers[position] = (own := _aligned(array)), shared_tensor(own)
            own[...] = array
            return tensor
        flags, address = array.flags, _address(array)
        if self._may_write or not (flags.c_contiguous and flags.writeable) or address % _ALIGNMENT:
            array, given = _aligned(array), array
            array[...], address = given, _address(array)
        self._taken.add(address)
        return shared_tensor(array)

    def arrays(self, result: Any) -> list[np.ndarray]:
        """Take the results. None shares memory with another, an input, or a later result."""
        return list(map(self._array, _flattened(result), itertools.count()))

    def _array(self, tensor: Any, position: int) -> np.ndarray:
        if not isinstance(tensor, Tensor):  # a field of a Relax shape
            return np.array(tensor)
        if position not in self._is_shareable:  # to format a dtype takes a microsecond
            self._is_shareable[position] = str(tensor.dtype) in _NAMES
        if not self._is_shareable[position]:
            return to_numpy(tensor)
        array = np.from_dlpack(tensor)
        if array.nbytes < _WORTH_SHARING or self._is_new[position : position + 1] != [True]:
            return array.copy()
        memory = _Writable(array)
        if memory.address in self._taken:
            return array.copy()
        self._taken.add(memory.address)
        return np.asarray(memory)


class _Writable:
    """A writable view of an array, since NumPy takes what DLPack gives to be read-only."""

    def __init__(self, array: np.ndarray) -> None:
        self.owner, interface = array, array.__array_interface__
        self.address = interface["data"][0]
        self.__array_interface__ = interface | {"data": (self.address, False)}


def _is_computed(value: Value) -> bool:
    """Whether it is new memory. A branch or an opaque op may hand out a constant or a cache."""
    while value.producer and value.producer.kind == "move" and len(value.producer.data) == 1:
        value = value.producer.data[0]
    return value.producer is not None and value.producer.kind not in ("control", "opaque")


def _address(array: np.ndarray) -> int:
    return array.ctypes.data


def _aligned(like: np.ndarray) -> np.ndarray:
    buffer = np.empty(like.nbytes + _ALIGNMENT, "uint8")
    return np.ndarray(like.shape, like.dtype, buffer, -_address(buffer) % _ALIGNMENT)


def _flattened(result: Any) -> list[Any]:
    if isinstance(result, _LEAVES):
        return [result]
    # Without the slice, Relay would ask for the length at each step.
    return [leaf for field in result[:] for leaf in _flattened(field)]
