"""Dense factorisations by LAPACK or the like, but unrolled for a batch of small matrices."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

from fdiff._linalg.vector import nonzero
from fdiff._tracing.compat import BATCHED_LAPACK_DEADLOCKS

# Up to this many columns, a library call for each lane costs more than the arithmetic.
_SMALL = 6


def _either(library: Callable, written: Callable, *args: Array) -> Any:
    if min(args[0].shape) > _SMALL:
        return _called(library, *args)
    f = custom_vmap(lambda *xs: tuple(jax.tree.leaves(library(*xs))))

    @f.def_vmap
    def _(size: int, batched: list[bool], *xs: Array) -> tuple:
        axes = [0 if b else None for b in batched]
        outs = tuple(jax.tree.leaves(jax.vmap(written, axes)(*xs)))
        return outs, (True,) * len(outs)

    return outs[0] if len(outs := f(*args)) == 1 else outs


def _called(library: Callable, *args: Array) -> Any:
    if not BATCHED_LAPACK_DEADLOCKS:
        return library(*args)
    one_by_one = sequential_vmap(lambda *xs: library(*xs))
    return lax.platform_dependent(*args, cpu=one_by_one, default=library)


def times(a: Array, b: Array) -> Array:
    """The product of two matrices, or of one and a vector, at full precision."""
    if len(b) <= _SMALL:  # Written out, it needs no kernel of its own.
        columns = a.T if b.ndim == 1 else a.T[:, :, None]
        return reduce(jnp.add, map(jnp.multiply, columns, b))
    return (a * b).sum(1) if b.ndim == 1 else jnp.dot(a, b, precision=lax.Precision.HIGHEST)


def divided(
    triangle: Array, b: Array, lower: bool = False, unit: bool = False, transposed: bool = False
) -> Array:
    """Solve a triangular system. With `unit`, its diagonal is taken to be all ones."""

    def written(triangle: Array, b: Array) -> Array:
        x: dict[int, Array] = {}
        triangle = triangle.T if transposed else triangle
        for i in range(len(b))[:: 1 if lower != transposed else -1]:
            rest = b[i] - sum(triangle[i, j] * known for j, known in x.items())
            x[i] = rest if unit else rest / triangle[i, i]
        return jnp.stack([x[i] for i in range(len(b))])

    form = {"lower": lower, "unit_diagonal": unit, "transpose_a": transposed}
    library = partial(lax.linalg.triangular_solve, left_side=True, **form)
    return _either(library, written, triangle, b)


def triangle(matrix: Array, b: Array) -> tuple[Array, Array]:
    """`R` and `Qᵀb`, for a matrix `QR` that is not wide."""
    n = matrix.shape[1]

    def library(matrix: Array, b: Array) -> tuple[Array, Array]:
        both = jnp.linalg.qr(jnp.column_stack([matrix, b]), mode="r")
        return both[:n, :n], both[:n, n]

    def written(matrix: Array, b: Array) -> tuple[Array, Array]:
        """Modified Gram-Schmidt on `[matrix, b]`, which is as stable here as Householder QR."""
        columns, rows = [*matrix.T, b], []
        for j in range(n):
            overlaps = [(columns[j] * column).sum() for column in columns[j:]]
            square = nonzero(overlaps[0])
            for k, overlap in enumerate(overlaps[1:], j + 1):
                columns[k] -= columns[j] * (overlap / square)
            rows.append(jnp.stack([square * 0] * j + overlaps) / jnp.sqrt(square))
        both = jnp.stack(rows)
        return both[:, :n], both[:, n]

    return _either(library, written, matrix, b)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues, rising, and the eigenvectors of a symmetric matrix."""
    return _called(lambda m: tuple(jnp.linalg.eigh(m)), matrix)


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    return _called(lambda m: tuple(jnp.linalg.svd(m, full_matrices=False)), matrix)


def _cholesky(matrix: Array) -> Array:
    columns, rest = [], matrix
    for j in range(len(matrix)):
        column = rest[:, j] / jnp.sqrt(jnp.where(rest[j, j] > 0, rest[j, j], jnp.nan))
        columns.append(jnp.where(np.arange(len(matrix)) >= j, column, 0))
        rest -= jnp.outer(columns[-1], columns[-1])
    return jnp.stack(columns, 1)


def _lu(matrix: Array) -> tuple[Array, Array, Array]:
    order = rows = jnp.arange(len(matrix), dtype=jnp.int32)
    columns, pivots = jnp.arange(matrix.shape[1]), []
    for j in range(min(matrix.shape)):
        pivots.append(pivot := j + jnp.argmax(jnp.abs(matrix[j:, j])).astype(jnp.int32))
        swap = jnp.where(rows == j, pivot, jnp.where(rows == pivot, j, rows))
        matrix, order = matrix[swap], order[swap]
        factors = jnp.where(rows > j, matrix[:, j] / matrix[j, j], 0)
        matrix -= jnp.outer(factors, jnp.where(columns > j, matrix[j], 0))
        matrix = jnp.where((rows > j)[:, None] & (columns == j), factors[:, None], matrix)
    return matrix, jnp.stack(pivots), order


def cholesky(matrix: Array) -> Array:
    return _either(partial(lax.linalg.cholesky, symmetrize_input=False), _cholesky, matrix)


def lu(matrix: Array) -> tuple[Array, Array]:
    """The packed LU factors and the row permutation. The matrix may be tall."""
    return _either(lambda m: lax.linalg.lu(m)[::2], lambda m: _lu(m)[::2], matrix)


def exchanged(matrix: Array) -> tuple[Array, Array]:
    """The packed LU factors and the pivot row of each step. The matrix may be wide."""
    return _either(lambda m: lax.linalg.lu(m)[:2], lambda m: _lu(m)[:2], matrix)


def inverse_of(matrix: Array, definite: bool) -> Callable[[Array], Array]:
    """A solver for `matrix`. It gives NaN if that is singular, or wrongly called `definite`."""
    if definite:
        lower = cholesky((matrix + matrix.T) / 2)
        return lambda b: divided(lower.T, divided(lower, b, lower=True))
    both, order = lu(matrix)
    return lambda b: divided(both, divided(both, b[order], lower=True, unit=True))
