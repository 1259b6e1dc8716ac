"""Build a Relax module."""

from typing import Any

import tvm
from tvm import relax, tirx

from ...graph.program import Program, Value, nest
from ...interrupts import callback
from ...tvm_ir.relax.blocks import has_shape
from .exchange import Exchange
from .library import Entry, Library
from .memory import allocator
from .use_kernels import kernel_pass, with_kernels


class RelaxCalls:
    """Relax knows a kernel by its name, and links what the attribute "external_mods" holds."""

    def attributes(self, name: str, inputs: list[Value], result: Value) -> dict[str, Any]:
        return {"name": name, "shape": result.shape}

    def link(self, module: Any, library: Any, names: list[str]) -> Any:
        others = module.attrs.get("external_mods", ()) if module.attrs else ()
        module = module.with_attr("external_mods", [*others, library])
        # With no TIR at all Relax links an empty C file, and needs a C++ compiler to run that.
        name = f"{names[0]}_placeholder"
        module[name] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", name)
        return module


def pipeline(target: Any) -> Any:
    return tvm.transform.Sequential([kernel_pass(target, RelaxCalls()), _lower])


@tvm.transform.module_pass(opt_level=0, name="Lower")
@callback
def _lower(module: Any, context: Any) -> Any:
    disabled = ["StaticPlanBlockMemory"] if _misleads_the_memory_plan(module) else []
    with tvm.transform.PassContext(
        context.opt_level,
        list(context.required_pass),
        [*context.disabled_pass, *disabled],
        config=dict(context.config),
    ):
        return relax.get_pipeline("default_build")(module)


def _misleads_the_memory_plan(module: Any) -> bool:
    """Whether it has a branch, in which TVM's plan uses memory that only the other allocates, or
    a size such as `min(n, 1000000)`, which the plan takes to be as large as it can be."""
    exprs: list[Any] = []
    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, exprs.append)
    shapes = (x.ty.shape.values for x in exprs if isinstance(x, relax.Call) and has_shape(x.ty))
    sizes = (n for shape in shapes for n in shape if not isinstance(n, tirx.IntImm | tirx.Var))
    return any(isinstance(x, relax.If) for x in exprs) or any("min(" in str(size) for size in sizes)


def build(program: Program, target: Any) -> Library:
    module = with_kernels(program, target, RelaxCalls())

    def compile() -> Any:
        return tvm.compile(module.clone(), target, relax_pipeline=_lower)

    executable, exchange = compile(), Exchange(program, has_new_results=True)
    name, main, memory = program.entry, program.main, allocator(program)
    layout, takes_tuples = main.input_layout, main.takes_tuples

    def load() -> Entry:
        function = relax.VirtualMachine(executable, tvm.cpu(), memory)[name]
        return (lambda *tensors: function(*nest(layout, tensors))) if takes_tuples else function

    # A VM notes each constant's scope in its executable, which then warns of each at every load.
    return Library(executable, target, load, exchange, rebuild=compile)
