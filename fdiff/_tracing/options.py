"""Checks of the times, places and tolerances that integrators take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fdiff._tracing.trees import is_array, is_concrete


def times(who: str, name: str, value: Any, ndim: int) -> Array:
    """Real times as an array: of NumPy's, which will yield to the state's dtype, unless JAX's."""
    value = list(value) if isinstance(value, range) else value
    leaves = jax.tree.leaves(value)
    if value is None or not all(is_array(x) and not jnp.iscomplexobj(x) for x in leaves):
        raise TypeError(f"{who}: {name} must hold real numbers, not {value!r}")
    traced = isinstance(value, jax.Array) or not is_concrete(value)
    array: Any = jnp.asarray(value) if traced else np.asarray(value)
    if array.ndim != ndim:
        expected = "a one-dimensional array" if ndim else "a scalar"
        raise ValueError(f"{who}: {name} must be {expected}, but has shape {array.shape}")
    return array


def listed(places: Any) -> Any:
    """A sequence, where `None` or a single number may stand for one."""
    single = is_array(places) and not np.ndim(places)
    return [] if places is None else [places] if single else places


def check_tolerances(who: str, rtol: Any, atol: Any) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        for x in jax.tree.leaves(value):
            if not is_array(x) or jnp.iscomplexobj(x):
                raise TypeError(f"{who}: {name} must be a real number, not {x!r}")
            if is_concrete(x) and not (np.isfinite(x) & (np.asarray(x) >= 0)).all():
                raise ValueError(f"{who}: {name} must be finite and not negative, but is {x}")
    if not is_array(rtol) or np.ndim(rtol):
        raise TypeError(f"{who}: rtol must be a scalar, not {rtol!r}")
