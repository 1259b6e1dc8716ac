"""Small programs for the CPU back end's tests, and their comparison with NumPy."""

import re

import numpy as np
from error_bounds import results_and_bounds
from onnx_models import assert_within

from tvm_dtype_passes import dtypes
from tvm_dtype_passes.backends import cpu
from tvm_dtype_passes.graph import dims
from tvm_dtype_passes.graph.builder import Builder, constant
from tvm_dtype_passes.graph.program import Program, Value, name_values
from tvm_dtype_passes.tvm_ir.version import IR

F16, F32 = "float16", "float32"
BATCH, LENGTH = dims.symbol("batch"), dims.symbol("length")

# What a user runs where the model is deployed. It can't import this package.
LOADERS = {
    "relax": """
x = tvm.runtime.tensor(x)
y = tvm.relax.VirtualMachine(library, tvm.cpu())["main"](x)
""",
    "graph": """
import tvm.contrib.graph_executor
graph = tvm.contrib.graph_executor.GraphModule(library["default"](tvm.cpu()))
graph.run(x0=x)
y = graph.get_output(0)
""",
    "vm": """
import tvm.runtime.vm
y = tvm.runtime.vm.VirtualMachine(library, tvm.cpu()).run(x)
""",
}
SCRIPT = """
import sys
sys.modules["tvm_dtype_passes"] = None
import numpy as np, tvm
library, x = tvm.runtime.load_module("./model.so"), np.load("x.npy")
{}
np.save("y.npy", y.numpy())
"""


def random(dtype, shape, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtypes.is_float(dtype):
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(0, 2 if dtype == "bool" else 200, shape).astype(dtype)


def weight(*shape, dtype=F16):
    return constant(random(dtype, shape, seed=99))


def program(function, *inputs):
    """`inputs` are pairs of a dtype and a shape."""
    with Builder() as builder:
        values = [Value(*pair, f"x{index}") for index, pair in enumerate(inputs)]
        results = function(*values)
        results = [results] if isinstance(results, Value) else list(results)
    names = [f"y{index}" for index in range(len(results))]
    return name_values(Program({"main": builder.finish(values, results)}, names))


def feeds(source, sizes):
    shapes = [dims.substitute(value.shape, sizes) for value in source.main.inputs]
    return [random(x.dtype, shapes[seed], seed) for seed, x in enumerate(source.main.inputs)]


def assert_agrees(source, run, arrays):
    """Each element is as close to the interpreter's as the rounding on its own way allows."""
    expected = results_and_bounds(source, arrays)
    for value, got, (want, bound) in zip(source.main.outputs, run(arrays), expected, strict=True):
        assert (got.dtype, got.shape) == (value.dtype, want.shape)
        if dtypes.is_float(value.dtype):
            assert_within(got, want, bound)
        else:
            np.testing.assert_array_equal(got, want)


def code_of(library, form):
    """All its code, as "ll" or as "asm"."""
    compiled = library._compiled
    pending, code = [getattr(compiled, "mod", None) or getattr(compiled, "lib", compiled)], ""
    for module in pending:
        pending.extend(module.imports if IR == "relax" else module.imported_modules)
        if (module.kind if IR == "relax" else module.type_key) == "llvm":
            code += module.inspect_source(form) if IR == "relax" else module.get_source(form)
    return code


def kernels_in(library):
    """The kind of each distinct kernel, in order of first use: "product", "reduce" or "map"."""
    code = code_of(library, "ll")
    found = set(re.findall(r"^define .*dtype_passes_([a-z]+)(\d+)\(", code, re.MULTILINE))
    return [kind for kind, _ in sorted(found, key=lambda pair: int(pair[1]))]


def build(source, target=None):
    library = cpu.build(source, target)
    assert kernels_in(library), "no kernel was generated"
    return library


def check(function, *inputs, sizes=({},), target=None):
    """Returns the kinds of the kernels that were generated."""
    source = program(function, *inputs)
    library = build(source, target)
    for chosen in sizes:
        assert_agrees(source, library.run, feeds(source, chosen))
    kinds = kernels_in(library)
    products = [node for node in source.walk() if node.kind == "product"]
    if any(node.output.dtype != "float64" for node in products):  # float64 has no kernels
        assert set(kinds) != {"map"}, "the products were left to TVM"
    return kinds
