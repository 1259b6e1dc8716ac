"""Our kernels in Relay: functions for an external compiler, which exists only during a build."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relay

from ..graph import dims
from ..graph.graph import Program, Value
from ..ir.relay.inference import tensor_type
from .kernels import size_vector, use_kernels

_compilers = (f"dtype_passes{number}" for number in itertools.count())


@contextmanager
def external_compiler(target: Any) -> Iterator[Any]:
    """Yields the pass that puts the kernels into a module."""
    compiler = next(_compilers)
    functions: dict[str, Any] = {}
    stand_ins: dict[str, Any] = {}
    taken: set[str] = set()

    def bind(program: Program, name: str, function: Any, inputs: list[Value], result: Value) -> Any:
        if not dims.is_static(result.shape):
            inputs = [*inputs, size_vector(result.shape)]
        if name not in functions:
            functions[name] = function if dims.is_static(result.shape) else _ignoring_shape(function, result.rank)
            attrs = {"Compiler": compiler, "Primitive": 1, "global_symbol": name}
            stand_ins[name] = _stand_in(inputs, result).with_attr(attrs)
        return inputs, relay.Call(stand_ins[name], []), (None,) * len(inputs)

    def compile_kernel(stand_in: Any) -> Any:
        name = str(stand_in.attrs["global_symbol"])
        return tvm.build(functions[name].with_attr("global_symbol", name), target=target, name=name)

    @tvm.transform.module_pass(opt_level=0, name="UseKernels")
    def kernels(module: Any, _context: Any) -> Any:
        return use_kernels(module, target, bind, taken)

    tvm.register_func(f"relay.ext.{compiler}", compile_kernel)
    try:
        yield kernels
    finally:
        tvm._ffi.registry.remove_global_func(f"relay.ext.{compiler}")


def _stand_in(inputs: list[Value], result: Value) -> Any:
    """A function whose body only tells Relay the result's shape, which may be its last input."""
    parameters = [relay.var("operand", tensor_type(value.dtype, value.shape)) for value in inputs]
    shape = result.shape if dims.is_static(result.shape) else parameters[-1]
    body = relay.zeros(shape, result.dtype)
    return relay.Function(parameters, body, tensor_type(result.dtype, result.shape))


def _ignoring_shape(function: Any, rank: int) -> Any:
    """The PrimFunc with one more parameter, for the shape that its stand-in needs."""
    *inputs, result = (function.buffer_map[parameter] for parameter in function.params)
    shape = tvm.tir.decl_buffer([rank], "int64", "shape")
    return tvm.tir.PrimFunc([*inputs, shape, result], function.body, attrs=function.attrs)
