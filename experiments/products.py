"""Counting how often a compiled solver applies a function or its Jacobian."""

import jax
import numpy as np


class Counter:
    """The identity. It counts each pass through it: a value, a tangent or a cotangent.

    A product with a Hessian passes twice, there and back.
    """

    def __init__(self):
        self._passes = 0

    def _note(self, _):
        self._passes += 1
        return np.False_

    def __call__(self, x):
        flag = jax.ShapeDtypeStruct((), bool)
        noted = lambda _, x: (
            x + jax.pure_callback(self._note, flag, x.sum() > 0, vmap_method="sequential")
        )
        return jax.lax.custom_linear_solve(lambda v: v, x, noted, noted)

    def read(self):
        """The passes since the last reading. Wait for the result first."""
        jax.effects_barrier()
        passes, self._passes = self._passes, 0
        return passes
