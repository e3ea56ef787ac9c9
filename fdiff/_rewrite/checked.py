"""`checked`: the exceptions of eager code, for compiled code."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._tracing.blame import cause
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import PyTree, is_concrete, split


def checked(f: Callable) -> Callable:
    """`f`, raising if its result holds a NaN from a failed solve, integration or derivative.

    >>> import jax, fdiff
    >>> sqrt = jax.jit(jax.vmap(lambda p: fdiff.root(lambda x: x * x - p, 1.0)))
    >>> checked(sqrt)(jnp.array([4.0, -1.0]))
    Traceback (most recent call last):
    fdiff._errors.ConvergenceError: root at ...
    Failed lanes: [1].

    It goes outermost, as in `checked(jit(grad(f)))`. A result without NaN costs one look at it;
    otherwise `f` is run again to find the cause. A NaN of any other origin is returned as it is.
    """
    if not callable(f):
        raise TypeError(f"checked: f must be a function, not {f!r}")

    # A `jit` with compiler options cannot be traced inside another, so the replay goes without it.
    inner = getattr(f, "__wrapped__", f) if isinstance(f, jax.stages.Wrapped) else f

    @wraps(f, updated=())
    def guarded(*args: Any, **kwargs: Any) -> PyTree:
        result = f(*args, **kwargs)
        if not is_concrete(result):
            raise TypeError(
                "checked cannot raise from traced code; put it outermost: checked(jit(grad(f)))"
            )
        if any(jnp.isnan(leaf).any() for leaf in split(result)[0]):
            with restated("checked"):
                error = cause(lambda: inner(*args, **kwargs))
            if error is not None:
                raise error
        return result

    return guarded
