"""Finds the bias and the activation that follow a product, so that they work on its wide sums.

The result is then rounded once. And no cast stands between the three, which other compilers
look for as one pattern.
"""

from ..graph.program import Node, Program, Value
from ..graph.signatures import Trait


def epilogues(program: Program) -> dict[Node, Value]:
    """Map each such op, in order, to the operand that comes from the product."""
    consumers, returned = program.consumers(), program.returned()
    found = {}
    for value in (node.output for node in program.walk() if node.kind == "product"):
        for trait in Trait.SUM, Trait.ACTIVATION:
            users = consumers[value]
            if len(users) == 1 and users[0].has(trait) and value not in returned:
                found[users[0]], value = value, users[0].output
    return found
