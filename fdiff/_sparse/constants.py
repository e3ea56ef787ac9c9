"""Constant folding: indices, masks and matrices are followed only if their values are known."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from fdiff._jaxpr.construct import construct_p
from fdiff._jaxpr.walker import bind, holds
from fdiff._sparse.arrays import EXACT
from fdiff._sparse.graph import FIXED, Known, Value, filled, types

# What may be slow, may fail, may never end, or differs from one device to the next.
_NEVER_FOLDED = {
    "axis_index",
    "custom_lin",
    "empty",
    "empty2",
    "platform_index",
    "pure_callback",
    "rng_uniform",
    "while",
    construct_p.name,
}


def is_numeric(aval: Any) -> bool:
    """Whether NumPy can hold such a value: not a key, a reference, or an integer's tangent."""
    return not is_opaque(aval) and (jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool)


def is_opaque(aval: Any) -> bool:
    """Whether this is no array but, say, a mutable reference."""
    return not isinstance(aval, jax.core.ShapedArray | jax.ShapeDtypeStruct)


def unstaged(array: Any) -> Any:
    """Under `jit` even `jnp.array` of a constant is a tracer, but one that knows the constant."""
    while hasattr(array, "get_const") and (known := array.get_const()) is not None:
        array = known
    return array


def constant(array: Any) -> Value:
    """The value of something closed over. A traced one may be anything, zero or not."""
    aval, array = jax.typeof(array), unstaged(array)
    if isinstance(array, jax.core.Tracer) or not is_numeric(aval):
        return unknown(aval)
    return Known(np.asarray(array, aval.dtype))


def unknown(aval: Any) -> Value:
    return filled(FIXED, getattr(aval, "shape", ()))


def can_fold(eqn: JaxprEqn) -> bool:
    """Whether this equation may be run ahead of time, given its operands."""
    return (
        not eqn.effects
        and all(is_numeric(var.aval) for var in eqn.outvars)
        and eqn.primitive.name not in _NEVER_FOLDED
        and not holds(eqn, _NEVER_FOLDED)
    )


def fold(eqn: JaxprEqn, operands: Sequence[Known]) -> list[Known]:
    """The results of an equation on constants."""
    name, arrays = eqn.primitive.name, [operand.value for operand in operands]
    dtypes = [aval.dtype for aval in types(eqn.outvars)]
    if name == "convert_element_type" and np.can_cast(arrays[0].dtype, dtypes[0]):
        outs = arrays
    elif name in EXACT and eqn.params.get("out_dtype") is None:
        with np.errstate(all="ignore"):
            outs = EXACT[name](eqn.params, *arrays)
        outs = outs if eqn.primitive.multiple_results else [outs]
    else:
        with jax.debug_nans(False), jax.debug_infs(False):
            outs = bind(eqn, arrays)
    return [Known(np.asarray(out, dtype)) for out, dtype in zip(outs, dtypes)]
