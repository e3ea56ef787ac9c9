"""An accelerator's matrix products, on a CPU.

At default precision an NVIDIA GPU rounds the float32 operands of a product to 10 bits (TF32), and a
TPU to 7 (bfloat16). Reproducing that takes a private part of JAX, so it stays out of the package.
"""

import contextlib

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir

MANTISSA_BITS = {"tf32": 10, "bfloat16": 7}
# On a GPU "high" is TF32 too. On a TPU it is three passes, which is left exact here.
ROUNDED = {
    "tf32": (lax.Precision.DEFAULT, lax.Precision.HIGH),
    "bfloat16": (lax.Precision.DEFAULT,),
}


@contextlib.contextmanager
def rounded_products(kind):
    """Inside the block, products and convolutions at default precision round as `kind` does."""
    table = mlir._platform_specific_lowerings["cpu"]
    before = dict(table)
    for primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
        exact = (table.get(primitive) or mlir._lowerings[primitive]).rule
        mlir.register_lowering(primitive, _rounding(exact, kind), platform="cpu")
    jax.clear_caches()
    try:
        yield
    finally:
        table.clear()
        table.update(before)
        jax.clear_caches()


def _rounding(exact, kind):
    bits, rounded = MANTISSA_BITS[kind], [None, *((p, p) for p in ROUNDED[kind])]
    cut = lambda x: lax.reduce_precision(x, 8, bits) if x.dtype == jnp.float32 else x
    both = mlir.lower_fun(lambda a, b: (cut(a), cut(b)))

    def lower(ctx, *operands, precision, **params):
        if precision in rounded:
            operands = both(ctx.replace(avals_out=ctx.avals_in, primitive=None), *operands)
        return exact(ctx, *operands, precision=precision, **params)

    return lower
