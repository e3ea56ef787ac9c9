"""A function without its coarse roundings, which would drown its finite differences."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.precision import PRODUCTS
from fdiff._jaxpr.walker import Walker
from fdiff._tracing.closures import stage


def unrounded(f: Callable, *args: Any) -> Callable:
    """`f`, compiled with at least float32 in all its arithmetic, for arguments like `args`.

    Solves and integrations inside it stay as they are. So does `f`, if it cannot be widened.
    """
    try:
        traced = stage(f, *args)
        run = lambda *xs: _Widening().run(traced.program.jaxpr, [*traced.consts, *xs])
        wide = jax.jit(lambda *args: run(*jax.tree.leaves(args))[0])
        wide(*args)
    except Exception:  # An operation may insist on its narrow type, as a callback does.
        return f
    return wide


def _is_narrow(dtype: Any) -> bool:
    return (
        isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    )


class _Widening(Walker):
    def default(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        if eqn.primitive.name == "reduce_precision":
            return values
        params = {k: np.dtype(np.float32) if _is_narrow(v) else v for k, v in eqn.params.items()}
        if eqn.primitive.name in PRODUCTS:
            params["precision"] = (lax.Precision.HIGHEST,) * 2
        return super().default(eqn.replace(params=params), list(map(self.settle, values)))

    def settle(self, value: Any) -> Any:
        return jnp.asarray(value, jnp.float32) if _is_narrow(jax.typeof(value).dtype) else value

    def custom(self, eqn: JaxprEqn, body: Any, values: list[Any]) -> list[Any]:
        return self.call(eqn, body, values)
