"""What the derived solvers need from the JAX backend. `on_reference` has the same names."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from fdiff._compile import Construct
from fdiff._compile.flaw import Flaw
from fdiff._device.lanes import constant_unless
from fdiff._errors import Status
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve import argmax, argmin, root, stationary
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.info import Info
from fdiff._tracing.sites import call_site
from fdiff._tracing.trees import PyTree, split

__all__ = ["argmax", "argmin", "constant_unless", "root", "stationary"]

# Up to this many unknowns for a player the Hessian is formed; past it, sampled in this many
# directions.
_DIRECTIONS = 128


def difference(a: PyTree, b: PyTree) -> PyTree:
    """`a - b` for the floating leaves of `a`. A list of numbers may stand for an array."""
    leaves, frame = split(a)
    try:
        targets = [jnp.asarray(target) for target in frame.pick(b)]
    except (TypeError, ValueError) as error:
        raise TypeError(f"invert: y must have the structure of f(x0). {error}") from None
    for leaf, target in zip(leaves, targets):
        if target.ndim and target.shape != jnp.shape(leaf):
            raise ValueError(
                f"invert: f(x0) has shape {jnp.shape(leaf)} where y has shape {target.shape}. "
                "Pass a start like the answer, or map the inverse with jax.vmap."
            )
    return [leaf - target for leaf, target in zip(leaves, targets)]


def is_no_saddle(f: Callable, pair: PyTree, bounds: Any) -> jax.Array:
    (xs, x_frame), (ys, y_frame) = map(split, pair)
    payoff = stage(lambda xs, ys: f(x_frame.fill(xs), y_frame.fill(ys)), xs, ys)
    lower, upper = bounds or (None, None)
    box = [_edge(lower, pair, -jnp.inf), _edge(upper, pair, jnp.inf)]
    return NoSaddle()(*lax.stop_gradient((payoff, xs, ys, *box)))


def _edge(side: PyTree, pair: PyTree, absent: float) -> list[list[jax.Array]]:
    """One side of the bounds, as an array for each floating leaf of each player."""
    spread = lambda bound, part: jax.tree.map(lambda _: absent if bound is None else bound, part)
    full = jax.tree.map(spread, side, pair, is_leaf=lambda bound: bound is None)
    like = lambda bound, leaf: jnp.zeros_like(leaf) + jnp.asarray(bound, jnp.result_type(leaf))
    parts = [(split(part), bounds) for part, bounds in zip(pair, full)]
    return [list(map(like, frame.pick(bounds), leaves)) for (leaves, frame), bounds in parts]


@dataclass(frozen=True)
class NoSaddle(Construct):
    """Whether the two players' curvatures rule out a saddle point. NaN rules out nothing."""

    differentiates: ClassVar[int] = 2

    def run(self, f: Closure, xs: list, ys: list, lower: list, upper: list) -> jax.Array:
        x_rises, x_falls = _bends(lambda xs: f(xs, ys), xs, lower[0], upper[0])
        y_rises, y_falls = _bends(lambda ys: f(xs, ys), ys, lower[1], upper[1])
        return (x_falls | y_rises) & (x_rises | y_falls)

    def result(self, *args: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), bool)


def _bends(f: Callable, leaves: list, lower: list, upper: list) -> tuple[jax.Array, jax.Array]:
    """Whether `f` curves up, and whether down, on either side of a point; at 0, x⁴ looks flat."""
    if not sum(map(jnp.size, leaves)):
        return jnp.array(False), jnp.array(False)
    dtypes = [jnp.result_type(leaf) for leaf in leaves]
    x = Vector(jnp.asarray(leaf, jnp.result_type(*dtypes)) for leaf in leaves)
    small = max(float(jnp.finfo(dtype).eps) for dtype in dtypes) ** 0.5
    gradient = jax.grad(lambda x: f(list(map(jnp.astype, x.leaves, dtypes))))

    def beside(step: jax.Array) -> jax.Array:
        side = (x + (abs(x) + 1) * step).map(jnp.clip, Vector(lower), Vector(upper))
        return _eigenvalues(gradient, side)

    curvatures = lax.map(beside, jnp.array([small, -small], x.dtype))
    scale = abs(curvatures).max()

    def is_positive(pair: jax.Array) -> jax.Array:
        # Stepping aside bends a flat direction a little, but not alike on the two sides.
        agreed = pair.min() > jnp.ptp(pair) + 100 * small**2 * scale
        return agreed | (pair.max() > small * scale)

    return is_positive(curvatures.max(axis=1)), is_positive(-curvatures.min(axis=1))


def _eigenvalues(gradient: Callable, x: Vector) -> jax.Array:
    """The Hessian's; for many or sharded unknowns, Lanczos's estimates, which lie within them."""
    if x.size <= _DIRECTIONS and not any(any(jax.typeof(a).sharding.spec) for a in x.leaves):
        matrix = jax.jacfwd(lambda flat: gradient(x.unravel(flat)).ravel())(x.ravel())
        return matrix[0] if x.size == 1 else jnp.linalg.eigvalsh(matrix)

    def step(state: tuple, _: None) -> tuple[tuple, tuple]:
        previous, v, beta = state
        w = jax.jvp(gradient, (x,), (v,))[1] - previous * beta
        alpha = w.dot(v)
        w -= v * alpha
        beta = jnp.sqrt(w.dot(w))
        return (v, w / nonzero(beta), beta), (alpha, beta)

    zero = x * 0
    start = zero + x.scattered()
    state = (zero, start / start.norm(), zero.dot(zero))
    _, (alphas, betas) = lax.scan(step, state, length=_DIRECTIONS)
    tridiagonal = jnp.diag(alphas) + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1)
    return jnp.linalg.eigvalsh(tridiagonal)


def fail_if(wrong: jax.Array, answer: PyTree, error: Callable[[str], Exception]) -> PyTree:
    leaves, frame = split(answer)
    flaw = Flaw(error, site=call_site())
    return frame.fill([leaf + flaw(leaf, wrong) for leaf in leaves])


def amended(info: Info, wrong: jax.Array, status: Status) -> Info:
    status_now = jnp.where(wrong & info.converged, int(status), info.status)
    return replace(info, converged=info.converged & ~wrong, status=status_now)
