"""`checked`: the exceptions of eager code, for compiled code."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import Exported

from fdiff._blame.alarms import Failure, listening
from fdiff._blame.blame import OPAQUE, cause_in, traced
from fdiff._blame.influence import may_hide_failure
from fdiff._errors import FdiffError
from fdiff._tracing.refusals import UntraceableError, restated
from fdiff._tracing.trees import PyTree, is_concrete, split

# So many numbers are fetched sooner than a look at them is dispatched.
_ON_HOST = 4096
_any_nan = jax.jit(lambda x: jnp.isnan(x).any())


def checked(f: Callable) -> Callable:
    """`f`, raising if a failed solve, integration or derivative influenced its result.

    >>> import jax, fdiff
    >>> sqrt = jax.jit(jax.vmap(lambda p: fdiff.root(lambda x: x * x - p, 1.0)))
    >>> checked(sqrt)(jnp.array([4.0, -1.0]))
    Traceback (most recent call last):
    fdiff._errors.ConvergenceError: root at ...
    Failed lanes: [1].

    It goes outermost, as in `checked(jit(grad(f)))`. A failure counts if its NaN is in the result
    or a comparison was made with it, but not if it was discarded, or masked by `isnan`. A call
    without a failure costs next to nothing more; after one, `f` is run again to follow it. A NaN of
    any other origin is returned as it is.
    """
    if not callable(f):
        raise TypeError(f"checked: f must be a function, not {f!r}")

    # A `jit` with compiler options cannot be traced inside another, so the replay goes without it.
    inner = getattr(f, "__wrapped__", f) if isinstance(f, jax.stages.Wrapped) else f
    sealed = isinstance(f, jax.stages.Compiled) or isinstance(
        getattr(f, "__self__", None), Exported
    )

    @wraps(f, updated=())
    def guarded(*args: Any, **kwargs: Any) -> PyTree:
        with listening() as heard:
            result = f(*args, **kwargs)
            if not is_concrete(result):
                raise TypeError(
                    "checked cannot raise from traced code; put it outermost: checked(jit(grad(f)))"
                )
            spoiled = any(map(_has_nan, split(result)[0]))
            jax.block_until_ready(result)
        if spoiled and sealed:
            raise FdiffError(OPAQUE)
        if (spoiled or heard) and (error := _error(inner, (args, kwargs), spoiled, heard)):
            raise error
        return result

    return guarded


def _has_nan(x: Any) -> bool:
    return bool(np.isnan(np.asarray(x)).any() if np.size(x) <= _ON_HOST else _any_nan(x))


def _error(f: Callable, given: tuple, spoiled: bool, heard: list[Failure]) -> Exception | None:
    """Where `f` cannot be run again, a failure that may have mattered is taken to have."""
    gone, frame = split(given, lambda x: isinstance(x, jax.Array) and x.is_deleted())
    args, kwargs = frame.fill([jnp.zeros(x.shape, x.dtype) for x in gone])
    try:
        with restated("checked"):
            closure = traced(partial(f, *args, **kwargs))
    except UntraceableError:
        if spoiled and not heard:
            raise
        return heard[0].error() if spoiled else None
    if not spoiled and not may_hide_failure(closure):
        return None
    if gone:
        return heard[0].error() if heard else None
    return cause_in(closure)
