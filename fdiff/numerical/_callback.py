"""A black box's call from compiled code to the host, and how its exceptions come back."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._device.callbacks import callback
from fdiff._errors import FdiffError
from fdiff._tracing.trees import is_concrete, is_inexact
from fdiff.numerical._host import Box, Settings

# The last exception of each box inside compiled code.
_raised: WeakKeyDictionary[Settings, Exception] = WeakKeyDictionary()


def raised_by(box: Box, site: str) -> Exception:
    error = _raised.get(box.settings) or FdiffError(f"{box.name} raised an exception")
    error.add_note(f"This was in the black box at {site}. List it in nan_on to make it a mere NaN.")
    return error


def on_host(evaluate: Callable, structs: Sequence[Any], arrays: list[Any], box: Box) -> list[Any]:
    """Apply `evaluate`, which maps a list of lanes to a list of outputs for each.

    One more output says whether it raised. JAX leaves an exception in a callback undefined, so
    that lane is NaN. Integers cannot be, and their exceptions are left to JAX.
    """
    ranks, direct = [jnp.ndim(x) for x in arrays], bool(arrays) and is_concrete(arrays)
    catches = not direct and all(map(is_inexact, structs))
    structs = [*structs, jax.ShapeDtypeStruct((), bool)]

    def attempt(lanes: list[list[Any]]) -> list[list[Any]]:
        try:
            return [[*row, False] for row in evaluate(lanes)]
        except Exception as error:
            if not catches:
                raise
            if len(lanes) > 1:
                return [attempt([lane])[0] for lane in lanes]
            _raised[box.settings] = error
            return [[*(np.full(s.shape, np.nan) for s in structs[:-1]), True]]

    def batch(*arrays: Any) -> list[np.ndarray]:
        shapes = [x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks)]
        lanes = np.broadcast_shapes(*shapes)
        columns = [list(_lanes(x, shape, lanes)) for x, shape in zip(arrays, shapes)]
        rows = attempt([[column[k] for column in columns] for k in range(math.prod(lanes))])
        with np.errstate(over="ignore"):
            return [
                np.array([row[k] for row in rows], s.dtype).reshape((*lanes, *s.shape))
                for k, s in enumerate(structs)
            ]

    if direct:
        return [jnp.asarray(out) for out in batch(*map(jnp.asarray, arrays))]
    return callback(batch, structs, *arrays)


def _lanes(x: Any, shape: tuple[int, ...], lanes: tuple[int, ...]) -> Iterator[Any]:
    """One array for each lane: the same object for lanes that share it."""
    if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = np.asarray(x)
    distinct = [x[index] for index in np.ndindex(shape)]
    places = np.broadcast_to(np.arange(len(distinct)).reshape(shape), lanes)
    return (distinct[k] for k in places.flat)
