"""A linear solve on a budget."""

import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fdiff._linalg.krylov import least_residual
from fdiff._linalg.vector import Vector
from fdiff._solve import complexes
from fdiff._tracing.trees import PyTree, is_array, is_concrete


def truncated(steps: int, *, damping: float = 0.0) -> Callable[[Callable, PyTree], PyTree]:
    """A `linear_solve` that takes at most `steps` products with `J + damping * I`.

    It returns the iterate with the least residual (by GMRES), which is taken on trust.
    `truncated(0)` is the identity: Jacobian-free backpropagation.

    >>> import fdiff
    >>> limit = lambda p, n: fdiff.fixed_point(lambda x: x / 2 + p, 0.0, linear_solve=truncated(n))
    >>> [round(float(fdiff.D(limit)(1.0, n)), 6) for n in (0, 1)]
    [1.0, 2.0]
    """
    if not isinstance(steps, numbers.Integral) or not 0 <= steps < 2**31:
        raise ValueError(f"truncated: steps must be an integer from 0 to 2**31, not {steps!r}")
    if not is_array(damping) or jnp.ndim(damping) or (is_concrete(damping) and not damping >= 0):
        raise ValueError(f"truncated: damping must be a number, at least 0, not {damping!r}")

    def solve(matvec: Callable, b: PyTree) -> PyTree:
        if steps == 0:
            return b
        leaves, structure = jax.tree.flatten(complexes.apart(b))
        shown = lambda v: complexes.joined(structure.unflatten(v.leaves))

        def damped(v: Vector) -> Vector:
            image = Vector(jax.tree.leaves(complexes.apart(matvec(shown(v)))))
            return image.map(lambda y, x: y + jnp.asarray(damping, x.dtype) * x, v)

        return shown(least_residual(damped, Vector(map(jnp.asarray, leaves)), int(steps)))

    return solve
