"""The ops that ONNX Runtime's optimizers and quantizers write, as its CPU computes them.

A converter's parameters are all that it implements, so any other input or attribute is refused.
A `Literal` lists the values of an attribute that it implements.
It returns None for a result that it does not implement.
"""

from . import fused_products, grouped_attention, layers, multi_head  # noqa: F401 (each registers its ops)
