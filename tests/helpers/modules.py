"""Hand-built modules in the installed TVM's IR, and stock TVM's way to run one."""

import numpy as np
import tvm

from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.tvm_ir.version import IR, to_numpy, to_tensor

if IR == "relay":
    from tvm import relay
    from tvm.contrib import graph_executor
else:
    from tvm import relax

ops = relay if IR == "relay" else relax.op
cast = relay.cast if IR == "relay" else relax.op.astype


def const(data, dtype=None):
    tensor = to_tensor(np.asarray(data) if dtype is None else dtypes.convert(data, dtype))
    return relay.Constant(tensor) if IR == "relay" else relax.const(tensor)


tensor_type = relay.TensorType if IR == "relay" else relax.TensorType


def build(body, **feeds):
    """A module whose `main` is `body`, on inputs of the types of `feeds`. Tuples may nest."""
    arrays = {name: np.asarray(array) for name, array in feeds.items()}
    return function_of(body, **{k: tensor_type(x.shape, x.dtype.name) for k, x in arrays.items()})


def function_of(body, **types):
    """The same on inputs of these types."""

    def packed(result):
        if isinstance(result, tuple):
            return (relay if IR == "relay" else relax).Tuple(list(map(packed, result)))
        return result

    inputs = [(relay if IR == "relay" else relax).Var(name, ty) for name, ty in types.items()]
    if IR == "relay":
        return tvm.IRModule({"main": relay.Function(inputs, packed(body(*inputs)))})
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        with builder.dataflow():
            output = builder.emit_output(packed(body(*inputs)))
        builder.emit_func_output(output)
    return builder.get()


def run_stock(module, *arrays, opt_level=3):
    """The outputs, flat, with none of our code in the build. Arrays take the inputs' dtypes."""
    inputs = tvm_ir.read(module).main.inputs
    tensors = [to_tensor(dtypes.convert(x, v.dtype)) for x, v in zip(arrays, inputs, strict=True)]
    if IR == "relax":
        return _flat(relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"](*tensors))
    # With LLVM 22, TIR's common subexpressions get debug information that does not verify.
    with tvm.transform.PassContext(opt_level=opt_level, config={"tir.disable_cse_tir": True}):
        executor = graph_executor.GraphModule(relay.build(module, "llvm")["default"](tvm.cpu()))
    executor.run(**{value.name: tensor for value, tensor in zip(inputs, tensors)})
    return [to_numpy(executor.get_output(index)) for index in range(executor.get_num_outputs())]


_GPUS = {"cuda": {"kind": "cuda", "arch": "sm_80"}, "opencl": "opencl", "webgpu": "webgpu"}
GPU_TARGETS = [name for name in _GPUS if tvm.get_global_func(f"target.build.{name}", True)]


def build_for(module, gpu):
    """The library that stock schedules give."""
    target = tvm.target.Target(_GPUS[gpu], host="llvm")
    if IR == "relax":
        return tvm.compile(module, target, relax_pipeline=relax.get_default_pipeline(target)).mod
    with tvm.transform.PassContext(opt_level=3, config={"tir.disable_cse_tir": True}):
        return relay.build(module, target).get_lib()


def run_stock_machine(module, *arrays):
    """The same on TVM's virtual machine, which Relay needs for symbolic sizes."""
    if IR == "relax":
        return run_stock(module, *arrays)
    with tvm.transform.PassContext(config={"tir.disable_cse_tir": True}):
        machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(module, "llvm"), tvm.cpu())
    return _flat(machine.run(*map(to_tensor, arrays)))


def _flat(result):
    if hasattr(result, "numpy"):
        return [to_numpy(result)]
    return [array for part in result for array in _flat(part)]


def dtypes_in(module):
    return {value.dtype for value in tvm_ir.read(module).values()}


def nodes_in(module, op):
    return [node for node in tvm_ir.read(module).walk() if node.op == op]


def pad(x, widths, value):
    if IR == "relay":  # its constructor would narrow a Python number
        return ops.nn.pad(x, widths, const(value))
    return ops.nn.pad(x, [width for pair in widths for width in pair], pad_value=value)


def matmul(x, w):
    return ops.nn.matmul(x, w) if IR == "relay" else ops.matmul(x, w)
