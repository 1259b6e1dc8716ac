"""Deep stacks of the blocks that real networks are made of, with seeded float32 weights."""

import re

import numpy as np
from onnx_models import parse

WIDTH = 32
BLOCKS = {
    "attention": """n = LayerNormalization(in, gain, shift)
        q = MatMul(n, wq)  k = MatMul(n, wk)  v = MatMul(n, wv)  t = Transpose(k)
        s = MatMul(q, t)  e = Mul(s, small)  p = Softmax(e)  a = MatMul(p, v)
        o = MatMul(a, wo)  out = Add(in, o)""",
    "gated": """u = Mul(in, in)  m = ReduceMean(u, last)  e = Add(m, epsilon)  r = Sqrt(e)
        d = Div(in, r)  n = Mul(d, gain)  q = MatMul(n, wq)  s = Sigmoid(q)  g = Mul(q, s)
        k = MatMul(n, wk)  h = Mul(g, k)  o = MatMul(h, wo)  out = Add(in, o)""",
    "post-norm": """q = MatMul(in, wq)  b = Add(q, shift)  g = Gelu(b)  o = MatMul(g, wo)
        s = Add(in, o)  out = LayerNormalization(s, gain, shift)""",
    "residual": """q = MatMul(in, wq)  b = Add(q, shift)  r = Relu(b)  o = MatMul(r, wo)
        s = Add(in, o)  out = Relu(s)""",
}
_SHARED = {"small": np.float32(WIDTH**-0.5), "last": np.array([-1]), "epsilon": np.float32(1e-6)}


def stack(kinds, seed=0, embedded=False):
    """It takes `x` as floats, or with `embedded` as ids, and gives `y`."""
    rng, constants = np.random.default_rng(seed), dict(_SHARED)
    lines = ["t0 = Gather(table, x)" if embedded else "t0 = Identity(x)"]
    for at, kind in enumerate(kinds):
        own = {
            name: rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5 for name in ("wq", "wk", "wv", "wo")
        }
        own |= {"gain": rng.uniform(0.5, 1.5, WIDTH), "shift": rng.normal(size=WIDTH) / 4}
        lines.append(_numbered(BLOCKS[kind], at))
        constants |= {f"{name}_{at}": array.astype("float32") for name, array in own.items()}
    constants["table"] = rng.normal(size=(64, WIDTH)).astype("float32")
    text = f"{'  '.join(lines)}  y = Identity(t{len(kinds)})"
    used = {name: array for name, array in constants.items() if name in text}
    return parse(
        f"({'int64[8]' if embedded else f'float[8,{WIDTH}]'} x) => (y) {{ {text} }}", **used
    )


def _numbered(block, at):
    names = {"in": f"t{at}", "out": f"t{at + 1}", **{name: name for name in _SHARED}}
    return re.sub(r"\b[a-z]+\b", lambda found: names.get(found[0], f"{found[0]}_{at}"), block)
