"""Direct solves and log-determinants, with the rules that differentiate them to any order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fdiff._compile import Construct
from fdiff._solve.tolerance import Tolerance
from fdiff._sparse.pattern import BLOCKS
from fdiff._taylor.expansion import CONSTRUCTS, Expansion, heads
from fdiff._taylor.series import (
    Series,
    as_series,
    differentiated,
    integrated,
    moves,
    stack,
    truncated,
    unstack,
)
from fdiff._tracing.trees import is_finite
from fdiff.linalg import _failures
from fdiff.linalg._dense import Dense
from fdiff.linalg._sparse import Sparse

Matrix = Dense | Sparse
# A typical rounding error is this share of eps.
_TYPICAL = 0.25


def _like(x: Any, shape: tuple | None = None) -> jax.ShapeDtypeStruct:
    """Like `x`, or real and of this shape."""
    if shape is None:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.ShapeDtypeStruct(shape, np.finfo(x.dtype).dtype)


def _poison(x: Array) -> Array:
    """Zero, or the NaN of a failure, by which `checked` follows that."""
    return (lax.stop_gradient(x).real * 0).sum()


@dataclass(frozen=True)
class _Checked(Construct):
    """It gives a result and the estimate of its relative error, and NaN if that is too large."""

    name: str
    # The error at which to cease improving the result, and the most that is accepted.
    aim: float
    limit: float


@dataclass(frozen=True)
class Solve(_Checked):
    """`(a, gate, b) -> (x, errors, succeeded)`, for right-hand sides in rows.

    The `gate` is 1, unless the solve that this one differentiates has failed. It then replaces `x`.
    """

    transposed: bool = False
    # Whether a failure gives zeros, and derivatives of zero, in place of NaN.
    masked: bool = False
    # Whether it serves a derivative. The matrix has then been judged, and `b` may be another's NaN.
    derived: bool = False
    # Whether that derivative is in the matrix. It is then a sum over the entries, whose terms the
    # caller's code rounds and adds, and which cancel as those of the matrix itself do.
    in_entries: bool = False

    def run(self, a: Matrix, gate: Any, b: Array) -> tuple[Array, Array, Array]:
        x, errors, rounding = a.solved(b, self.transposed, self.aim, self.derived)
        errors = jnp.maximum(errors, _TYPICAL * rounding) if self.in_entries else errors
        good = (errors <= self.limit) & jnp.isfinite(x)
        x = jnp.where(good.all(), x, 0) if self.masked else jnp.where(good, x, jnp.nan)
        return jnp.where(gate == 1, x, gate).astype(b.dtype), errors, good.all()

    def result(self, a: Matrix, gate: Any, b: Array) -> tuple:
        return _like(b), _like(b, (len(b), 1)), jax.ShapeDtypeStruct((), bool)

    def after(self, a: Matrix, gate: Any, outs: tuple, in_entries: bool) -> Callable:
        """The solver for the derivatives of these outputs. It fails if they have failed."""
        x, _, succeeded = outs
        if not self.derived:
            gate = gate * succeeded if self.masked else gate + _poison(x)
        limit = max(self.limit, Tolerance(float(np.finfo(x.dtype).eps)).derivative)
        derived = replace(self, masked=False, derived=True, limit=limit)
        return lambda b: replace(derived, in_entries=self.in_entries or in_entries)(a, gate, b)[0]

    def jvp(self, args: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        (a, gate, _), (da, _, db) = args, tangents
        x, *_ = outs = self(*args)
        # A x = b, so A dx = db - dA x.
        if da.values is not None:
            moved = a._replace(values=da.values).times(x, self.transposed)
            db = -moved if db is None else db - moved
        dx = None if db is None else self.after(a, gate, outs, da.values is not None)(db)
        return outs, (dx, None, None)

    def transpose(self, args: tuple, cotangent: tuple) -> Array:
        return replace(self, transposed=not self.transposed)(*args[:2], cotangent[0])[0]

    def uncertainty(self, outs: tuple) -> tuple:
        x, errors, _ = outs
        return abs(x) * jnp.nan_to_num(errors + np.finfo(x.dtype).eps, posinf=0), None, None

    def failed(self, args: tuple, outs: tuple) -> Array:
        return jnp.isnan(outs[0]).any() & (not self.derived or is_finite(args[1:]))

    def error(self, args: tuple, outs: tuple) -> Exception:
        where, error = f"{self.name} at {self.site}", np.max(outs[1])
        if self.in_entries and np.finfo(error.dtype).bits == 32 and not error <= self.limit:
            return _failures.cancelled(where, error)
        return _failures.explained(where, args[0], False, error, self.limit, args[2])


@dataclass(frozen=True)
class LogDet(_Checked):
    """`a -> (value, error)`."""

    def run(self, a: Matrix) -> tuple[Array, Array]:
        value, error = a.logdet(self.aim)
        return jnp.where(error <= self.limit, value, jnp.nan), error

    def result(self, a: Matrix) -> tuple:
        return (_like(a.values, ()),) * 2

    def jvp(self, args: tuple, tangents: tuple) -> tuple[tuple, tuple]:
        outs, da = self(*args), tangents[0].values
        return outs, (None if da is None else self.slope(args[0], outs[0], da), None)

    def slope(self, a: Matrix, value: Array, da: Array) -> Array:
        """The trace of `A⁻¹ dA`."""
        gate = 1 + _poison(value)
        if isinstance(a, Sparse):
            return (Inverse()(a, None) * gate * da).sum()
        solve = Solve(self.name, self.aim, self.limit, derived=True, site=self.site)
        return (solve(a, gate, jnp.eye(len(da), dtype=da.dtype))[0] * da).sum()

    def uncertainty(self, outs: tuple) -> tuple:
        return jnp.nan_to_num(abs(outs[0]) * np.finfo(outs[0].dtype).eps + outs[1], posinf=0), None

    def failed(self, args: tuple, outs: tuple) -> Array:
        return jnp.isnan(outs[0])

    def error(self, args: tuple, outs: tuple) -> Exception:
        return _failures.explained(
            f"{self.name} at {self.site}", args[0], True, outs[1], self.limit
        )


@dataclass(frozen=True)
class Inverse(Construct):
    """`(a, None) ->` the gradient of a sparse log-determinant; `(a, d) ->` its change along `d`.

    All three may be power series, with an axis for each variable after that of the entries. A
    derivative then only adds a variable.
    """

    def run(self, a: Sparse, d: Array | None) -> Array:
        return a.inverse() if d is None else _along(a, d).inverse()[..., 1]

    def result(self, a: Sparse, d: Array | None) -> Any:
        return _like(a.values)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Array, Array]:
        (a, d), da, dd = args, tangents[0].values, tangents[1]
        if d is None or da is None:
            return self(a, d), self(a, dd if da is None else da)
        # The second derivative is symmetric, so both tangents can go in the linear argument.
        both = jnp.stack([da, jnp.zeros_like(da) if dd is None else dd], -1)
        return self(a, d), self(_along(a, d), both)[..., 1]

    def transpose(self, args: tuple, cotangent: Array) -> Array:
        """A Hessian is symmetric, and the transpose of a product of series reverses the powers."""
        axes = tuple(range(1, cotangent.ndim))
        return jnp.flip(self(args[0], jnp.flip(cotangent, axes)), axes)


def _along(a: Sparse, d: Array) -> Sparse:
    return a._replace(jnp.stack([a.values, d], -1))


def _solve_series(walker: Expansion, solve: Solve, a: Matrix, gate: Any, b: Any) -> tuple:
    x, *rest = outs = solve(*heads((a, gate, b)))
    inverse = solve.after(heads(a), heads(gate), outs, moves(a.values))
    left = lambda x: [walker.apply(lambda a, x, b: a.times(x, solve.transposed) - b, a, *x, b)]
    return walker.implicit(left, [x], lambda r: [inverse(*r)])[0], *rest


def _logdet_series(walker: Expansion, logdet: LogDet, a: Matrix) -> tuple:
    (value, error), values = logdet(heads(a)), as_series(a.values, walker.order)
    lower = heads(a)._replace(values=truncated(values))
    rate = walker.lowered().apply(logdet.slope, lower, value, differentiated(values))
    return Series(value, integrated(rate, walker.order)), error


def _inverse_series(walker: Expansion, inverse: Inverse, a: Sparse, d: Any) -> Any:
    stacked = lambda x: stack(x, walker.order)
    return unstack(inverse(a._replace(stacked(a.values)), d if d is None else stacked(d)))


CONSTRUCTS.update({Solve: _solve_series, LogDet: _logdet_series, Inverse: _inverse_series})
BLOCKS.update({Solve, LogDet})
