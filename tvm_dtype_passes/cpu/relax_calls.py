"""Calls of our kernels in Relax, which knows them by name and links what "external_mods" holds."""

from typing import Any

import tvm
from tvm import relax

from ..graph.graph import Program, Tree, Value
from ..ir.reading import Literal


class RelaxCalls:
    def spell(
        self, program: Program, name: str, inputs: list[Value], result: Value
    ) -> tuple[Any, Tree]:
        ty = program.origin.sizes.tensor_type(result.dtype, result.shape)
        call = relax.Call(tvm.ir.Op.get("relax.call_dps_packed"), [], None, [ty])
        return call, (Literal(relax.ExternFunc(name), None), (None,) * len(inputs))

    def link(self, module: Any, library: Any, names: list[str]) -> Any:
        others = module.attrs.get("external_mods", ()) if module.attrs else ()
        return module.with_attr("external_mods", [*others, library])
