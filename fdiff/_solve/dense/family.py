"""Solutions that are not isolated. Only `is_convex` is traced unless the user allows them."""

import jax.numpy as jnp
from jax import Array

from fdiff._linalg.direct import Augmented, Factors, Outer
from fdiff._linalg.factors import cholesky, eigh, svd, times
from fdiff._linalg.vector import positive
from fdiff._solve import plateau, sampling
from fdiff._solve.certificate import SLACK, THOROUGH, Certificate
from fdiff._solve.dense.equations import NULL, Equations, Fit, Minimum, Model
from fdiff._solve.job import Job
from fdiff._solve.tolerance import NEGLIGIBLE
from fdiff._tracing.closures import stage


def _balanced(eq: Equations, at: Model) -> tuple[Array, Array]:
    """`B` and `BᵀHB`, whose entries are at most about 1, for the Hessian `H`."""
    if isinstance(eq, Fit):
        return eq.whitened(at, (NULL**2 / 4 * float(jnp.finfo(at.x.dtype).eps)) ** 2)
    sizes = positive(eq.influence(at), 1 / eq.unit(at))
    return jnp.diag(1 / sizes), at.matrix / sizes / sizes[:, None]


def is_convex(eq: Equations, at: Model, noise: Array) -> Array:
    """Whether no curvature is clearly negative.

    Slightly negative curvature is allowed, since it occurs near a curved family of minima. So is
    any that changes the gradient by less than its `noise` over the whole size of an unknown.
    """
    if isinstance(eq, Fit):
        hessian, sizes = times(at.matrix.T, at.matrix) + at.bend, eq.sizes(at)
    else:
        hessian, sizes = at.matrix, positive(eq.influence(at))
        # Where the diagonal nearly vanishes, `influence` counts an entry in both row and column.
        sizes *= jnp.sqrt(positive(abs(hessian / sizes).max(1) / sizes))
    faint = SLACK * noise / jnp.maximum(abs(at.x), jnp.maximum(abs(eq.origin), 1))
    lifted = hessian / sizes / sizes[:, None] + jnp.diag(eq.tolerance.loose + faint / sizes**2)
    return jnp.isfinite(cholesky(lifted)).all() | ~jnp.isfinite(hessian).all()


def inverse(eq: Equations, at: Model, singular: Array | float) -> Factors:
    """The Jacobian's inverse, or if `singular`, a pseudo-inverse truncated at the rounding level.

    If `singular` is a number, it multiplies the threshold of that truncation.
    """
    tame = lambda matrix: jnp.nan_to_num(matrix, posinf=0, neginf=0)
    null, unit = singular * NULL * eq.tolerance.eps, eq.unit(at)
    kept = lambda s, least: jnp.where(abs(s) > null * least, 1 / s, 0)
    if not eq.minimises:
        rows = positive(eq.terms(at, unit))
        if eq.problem.is_fixed_point:  # `x - f(x)` is rounded as `x` is.
            rows = jnp.maximum(rows, unit)
        left, values, right = svd(tame(at.matrix * unit / rows[:, None]))
        inverted = right.T * kept(values, jnp.maximum(values[0], 1)) * unit[:, None]
        return Outer(inverted, left / rows[:, None], rows, unit)
    basis, middle = _balanced(eq, at)
    values, vectors = eigh(tame(middle))
    right = times(basis, vectors)
    # In a fit, `basis` amplifies the rounding error of `R`, so the threshold rises with it.
    amplified = abs(right * eq.sizes(at)[:, None]).max(0) / 4 if isinstance(eq, Fit) else 0
    left = right * kept(values, jnp.maximum(amplified, abs(values).max()))
    hessian = Outer(left, right, positive(eq.slack(at, unit)), unit)
    return Augmented(at.factors[2], hessian) if isinstance(eq, Fit) else hessian


def towards(eq: Equations, at: Model, unit: Array, verdict: Certificate) -> Certificate:
    """Replace the Newton step, which runs along the family of solutions, by a step onto it.

    Near a curved family the least singular value is about the distance, hence the high threshold.
    """
    factors = inverse(eq, at, eq.tolerance.eps**-0.5 / NULL)
    step = factors.solve(jnp.pad(at.r, (0, len(factors.rows) - len(at.r)))[None])[0]
    x = eq.admissible(at.x - step[: len(at.x)])
    return verdict._replace(x=x, unfinished=(abs(x - at.x) <= eq.tolerance.near * unit).all())


def is_member(eq: Equations, at: Model, factors: Factors) -> Array:
    """Whether the equations are met to within their rounding, or a tolerance that was given."""
    evaluate = lambda x: eq.problem.evaluate(eq.like.unravel(x))[0].ravel()
    condition = stage(evaluate if isinstance(eq, Fit) else eq.condition, at.x)
    sample = sampling.sampler(eq.problem, condition, THOROUGH.draws)
    rows = sample(eq.admissible(at.x), jnp.zeros_like(at.x, shape=(0, len(at.x))))
    rows = rows if at.side is None else jnp.where(at.side == 0, rows, 0)
    tolerance = eq.tolerance
    leeway = NEGLIGIBLE * positive(abs(eq.origin)) + (tolerance.given_atol or 0)
    leeway += abs(at.x) * (tolerance.given_rtol or 0)
    allowed = lambda rows, more: positive(SLACK * abs(rows[1:]).max(0) + more, 0)
    within = lambda rows, more: (abs(rows[0]) <= allowed(rows, more)).all()
    met = within(rows, eq.slack(at, leeway))
    if not isinstance(eq, Minimum):
        return met
    # Far along a valley that is unbounded below, the rounding of `x` hides the slope from each
    # equation. So the residual that no step removes must also be small beside the initial terms.
    left = rows - times(factors.solve(rows), at.matrix)
    terms = eq.slack(at, abs(eq.origin)) + abs(evaluate(eq.origin))
    return met & within(left, eq.slack(at, leeway) + SLACK * tolerance.eps * terms)


def is_lowest(job: Job, eq: Equations, at: Model, factors: Factors) -> Array:
    x = eq.like.unravel(at.x)
    way = (plateau.sizes(job, x) * x.scattered()).ravel()
    return plateau.is_lowest(job, x, x.unravel(way - factors.solve(times(way[None], at.matrix))[0]))
