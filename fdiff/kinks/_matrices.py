"""JAX's factorisations, which have no derivative at ties, and its determinant."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from fdiff._matrix.local import resolution
from fdiff._matrix.singular import WRITTEN_OUT
from fdiff._tracing.closures import struct
from fdiff.kinks import _programs as programs
from fdiff.kinks._nearby import Nearby, Probe

# What to use in place of each.
INSTEAD = {
    "det": "fdiff.linalg.det",
    "eig": "fdiff.linalg.funm or projector, if the matrix is symmetric",
    "eigh": "fdiff.linalg.funm or projector",
    "svd": "fdiff.linalg.polar, or funm of the Gram matrix",
}
FACTORISATIONS = frozenset(INSTEAD) - {"det"}


def is_det(eqn: JaxprEqn) -> bool:
    """Whether this is JAX's determinant of a matrix that it factors."""
    return (
        programs.library_name(eqn) == "det" and struct(eqn.invars[0].aval).shape[-1] > WRITTEN_OUT
    )


def is_singular(a: Array) -> Array:
    """To within rounding, whatever the units of its rows and columns."""
    for axis in (-1, -2):
        a = a / jnp.where((size := jnp.abs(a).max(axis, keepdims=True)) > 0, size, 1).astype(
            a.dtype
        )
    values = jnp.linalg.svdvals(a)
    return (values <= resolution(values)).any(-1)


def ties(eqn: JaxprEqn, outs: list[Any]) -> Array:
    """For each eigenvalue or singular value, whether it ties with an earlier one, or with zero."""
    name, values = eqn.primitive.name, outs[eqn.primitive.name == "eigh"]
    close = jnp.abs(values[..., None] - values[..., None, :]) <= resolution(values)[..., None]
    tied = jnp.tril(close, -1).any(-1)
    return tied | (values <= resolution(values)) if name == "svd" else tied


def doubted(walker: Nearby, eqn: JaxprEqn, *values: Probe) -> list[Probe]:
    """No nearby point gives the derivatives at such a tie."""
    outs = walker.default(eqn, list(values))
    moves = jnp.any(programs.frozen(values[0].filled().slope) != 0, (-2, -1))
    walker.doubt(ties(eqn, [programs.frozen(p.value) for p in outs]).any(-1) & moves)
    return outs
