"""WidenOps: each op computes in a dtype in which TVM gets it right. Storage dtypes stay.

- 16-bit floats accumulate in float32. A product keeps its float16 operands, and on Relax its
  bfloat16 ones if its result is float32.
- An op that TVM cannot lower, or gets wrong, computes in a wider dtype or is written in simpler
  ops. `lowering/working_dtypes.py` has the table.
- An op that TVM gets wrong on some values, such as NaN, is corrected: `lowering/corrections.py`.
- float16 constants that TVM's simplifiers would merge are applied in float32.
- The model's own casts to bfloat16 round, which TVM skips inside a fused kernel.
"""

from ..graph.plan import Plan, Retyping
from ..graph.program import Node, Program, Value
from ..lowering.gpu_fusions import block_faulty_fusions, with_barrier
from ..lowering.legalize import legalize
from ..lowering.relay_rewrites import block_faulty_rewrites
from ..reference.constants import Constants
from ..tvm_ir.version import COMPILES_BFLOAT16_PRODUCTS, IR
from .tvm_pass import Pass, tvm_pass


def WidenOps() -> Pass:
    """Accumulate 16-bit floats in float32, and steer round what TVM gets wrong in some dtype."""
    return tvm_pass("WidenOps", widen_for_any_build)


def widen_for_any_build(program: Program) -> Program:
    # Writing blocks Relay's rewrites too, but a program that no pass changes is not written.
    program = widen_ops(program, COMPILES_BFLOAT16_PRODUCTS)
    return block_faulty_rewrites(program) if IR == "relay" else block_faulty_fusions(program)


def widen_ops(program: Program, keeps_bfloat16_products: bool = False) -> Program:
    def may_change(node: Node) -> bool:
        types = [value.dtype for value in node.tensors]
        is_for_hardware = node.kind == "product" and types == ["bfloat16", "bfloat16", "float32"]
        return not (keeps_bfloat16_products and is_for_hardware)

    return _round_at_casts(_keep_constants_apart(legalize(program, may_change)))


def _keep_constants_apart(program: Program) -> Program:
    # Relay turns (x * 300) * 300 into x * 90000, and folds scales into the weights of products.
    constants, consumers = Constants(program), program.consumers()

    def applies_constant(value: Value, *ops: str) -> bool:
        if not (node := value.made_by(*ops)) or value.dtype != "float16":
            return False
        return value not in constants and any(operand in constants for operand in node.inputs)

    def reaches_product(value: Value) -> bool:
        users = consumers[value]
        onward = [n for user in users if user.op in ("relu", "add") for n in consumers[user.output]]
        return any(node.kind == "product" for node in (*users, *onward))

    def would_merge(node: Node) -> bool:
        if applies_constant(node.output, "multiply", "divide"):
            follows = any(applies_constant(v, "multiply", "divide", "add") for v in node.inputs)
            return follows or reaches_product(node.output)
        follows = any(applies_constant(value, "add") for value in node.inputs)
        return follows and applies_constant(node.output, "add")

    wide = Retyping(["float32", "float32"], ["float32"])
    retyped = {node: wide for node in program.walk() if node.outputs and would_merge(node)}
    return Plan(retyped=retyped, keep_storage=True).apply(program)


def _round_at_casts(program: Program) -> Program:
    consumers = program.consumers()

    def is_fused_away(node: Node) -> bool:
        if node.op != "cast" or node.is_our_cast or node.output.dtype != "bfloat16":
            return False
        return any(user.op != "barrier" and not user.pinned for user in consumers[node.output])

    fused_away = filter(is_fused_away, program.walk())
    return Plan(replaced=dict.fromkeys(fused_away, with_barrier)).apply(program)
