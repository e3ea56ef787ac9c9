"""Compiling dominates these tests, so they put many cases in one system and compile it cheaply."""

import jax

TIGHT = {"rtol": 1e-8, "atol": 1e-8}
_QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _QUICK["xla_cpu_use_fusion_emitters"] = False


def compiled(f):
    return jax.jit(f, compiler_options=_QUICK)


def derivative(f, modes):
    """Differentiate a scalar function of a scalar for each letter, with no `vmap` to trace."""
    forward = lambda f: lambda x: jax.jvp(f, (x,), (1.0,))[1]
    for mode in reversed(modes):
        f = forward(f) if mode == "f" else jax.grad(f)
    return f
