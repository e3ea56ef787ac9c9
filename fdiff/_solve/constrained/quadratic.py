"""A wide batch of convex quadratic programs, whose matrices need to be evaluated only once.

Mehrotra's predictor-corrector method finds the active set, and one linear system gives the answer.
This may fail: the lanes that the certificate rejects go to the general method.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from fdiff._device.lanes import choose, together
from fdiff._errors import Status
from fdiff._linalg import scaling
from fdiff._linalg.dense import Dense, columns_of
from fdiff._linalg.direct import Cholesky
from fdiff._linalg.factors import times
from fdiff._linalg.operator import Conditioning, Scaling
from fdiff._linalg.reductions import largest
from fdiff._linalg.vector import Vector, positive
from fdiff._solve import certificate, sampling
from fdiff._solve.certificate import FRUGAL, SLACK, Candidate
from fdiff._solve.constrained.barrier import Program
from fdiff._solve.constrained.linesearch import MOST_CLOSED, to_boundary
from fdiff._solve.job import Dependence, Job
from fdiff._solve.problem import Problem
from fdiff._solve.solution import Solution
from fdiff._solve.tolerance import NEGLIGIBLE
from fdiff._tracing.closures import stage
from fdiff._tracing.scattered import scattered

# The mean product of gap and multiplier at which the active set is nearly always identified.
_GAP = 1e-5
# A convex program takes about ten steps, and then one or two exchanges of active constraints.
_STEPS, _EXCHANGES = 30, 4


def is_quadratic(problem: Problem, x: Vector) -> bool:
    """Whether the jaxprs of the Hessian and of the constraints' Jacobian are independent of `x`."""
    limits = [g for g in (problem.eq, problem.ineq) if g]
    rows = lambda x: jax.tree.leaves([problem.evaluate(x)[0], *(g(x) for g in limits)])
    affine = lambda x: (Vector(rows(x)), None)
    slopes = stage(lambda v, x: problem.linearized(affine, x)[1](v), x, x)
    return not any(dce_jaxpr(slopes.program.jaxpr, True)[1][-len(x.leaves) :])


class _Model(NamedTuple):
    """The quadratic program in displacements from the start, scaled to sizes of about one."""

    hessian: Array
    gradient: Array
    jacobian: Array
    # The distances to the lower bounds and to the upper, and the slacks; 1 where there is none.
    gaps: Array
    present: Array
    equal: Array
    # The scales of the unknowns and multipliers, and that of the objective.
    columns: Array
    size: Array
    softness: float

    def widened(self, x: Array) -> Array:
        """What this step adds to the gaps."""
        return jnp.concatenate([x, -x, -times(self.jacobian, x)]) * (self.present | self.equal)

    def parts(self, gaps: Array) -> list[Array]:
        return jnp.split(gaps, [len(self.gradient), 2 * len(self.gradient)])

    def force(self, z: Array) -> Array:
        """The transpose of `widened`."""
        lower, upper, rows = self.parts(z)
        return lower - upper - times(self.jacobian.T, rows)

    @property
    def matrix(self) -> Array:
        corner = jnp.zeros_like(self.gaps, shape=(len(self.jacobian),) * 2)
        return jnp.block([[self.hessian, self.jacobian.T], [self.jacobian, corner]])

    def side(self, active: Array) -> Array:
        """Which components are held. An inactive inequality's multiplier is held at zero."""
        lower, upper, rows = self.parts(active)
        return jnp.concatenate([jnp.where(lower, -1, upper), -1 * ~rows]).astype(jnp.int8)

    def inverse(self, held: Array) -> Callable[[Array], Array]:
        """A KKT solver for rows of right-hand sides. NaN unless the solution is a minimum."""
        n = len(self.gradient)
        jacobian = jnp.where(held[n:, None] | held[:n], 0, self.jacobian)
        hessian = jnp.where(held[:n, None] | held[:n], jnp.eye(n, dtype=bool), self.hessian)
        factors = Cholesky.of(hessian + times(jacobian.T, jacobian) / self.softness)

        def relaxed(top: Array, below: Array) -> tuple[Array, Array]:
            x = factors.solve(top + times(below, jacobian) / self.softness)
            return x, (times(x, jacobian.T) - below) / self.softness

        def solve(rows: Array) -> Array:
            top, below = jnp.split(jnp.where(held, 0, rows), [n], axis=1)
            x, y = relaxed(top, below)
            left = top - times(x, hessian) - times(y, jacobian), below - times(x, jacobian.T)
            return jnp.concatenate(list(map(jnp.add, (x, y), relaxed(*left))), axis=1)

        return solve


def _model(program: Program, start: Vector) -> _Model:
    problem, x, n = program.problem, start.ravel(), start.size
    both = lambda x: (problem.evaluate(x)[0].join(problem.constraints(x)), None)
    rows, matvec, _ = problem.linearized(both, start)
    (gradient, c), matrix = jnp.split(rows.ravel(), [n]), columns_of(matvec, start)
    unit = positive(jnp.diagonal(matrix) ** -0.5)
    hessian, jacobian = jnp.split(matrix * unit, [n])
    norms = positive(jnp.sqrt((jacobian**2).sum(1)))
    gaps = jnp.concatenate([(x - program.lower) / unit, (program.upper - x) / unit, -c / norms])
    equal = jnp.concatenate([program.fixed, program.fixed & False, ~program.slack])
    gaps = jnp.where(program.present | equal, gaps, jnp.inf)
    size = jnp.maximum(largest(gradient * unit), jnp.where(equal, abs(gaps), -gaps).max())
    size = positive(size)
    matrices = hessian * unit[:, None], gradient * unit / size, jacobian / norms[:, None]
    limits = jnp.where(gaps < jnp.inf, gaps / size, 1), program.present, equal
    columns = jnp.concatenate([unit, 1 / norms]) * size
    return _Model(*matrices, *limits, columns, size * size, program.softness)


def _mehrotra(qp: _Model) -> tuple[Array, Array, Array]:
    """The unknowns followed by the multipliers; the active set; and the steps taken."""
    mean = lambda s, z: (s * z * qp.present).sum() / jnp.maximum(qp.present.sum(), 1)

    def turn(state: tuple) -> tuple:
        x, s, z, steps, going = state
        weights = jnp.where(qp.equal, 1 / qp.softness, z / s * qp.present)
        dual = times(qp.hessian, x) + qp.gradient - qp.force(z)
        primal, (lower, upper, rows) = qp.gaps + qp.widened(x) - s * ~qp.equal, qp.parts(weights)
        stiffness = times(qp.jacobian.T * rows, qp.jacobian) + jnp.diag(lower + upper)
        factors = Cholesky.of(qp.hessian + stiffness)

        def direction(excess: Array) -> tuple:
            push = excess / s * qp.present + weights * primal
            dx = factors.solve((-dual - qp.force(push))[None])[0]
            ds, dz = (qp.widened(dx) + primal) * qp.present, -push - weights * qp.widened(dx)
            length = to_boundary(s, ds, MOST_CLOSED)
            length = jnp.minimum(length, to_boundary(z, dz * qp.present, MOST_CLOSED))
            return x + length * dx, s + length * ds, z + length * dz, ds * dz

        _, *predicted, second_order = direction(s * z)
        centre = (mean(*predicted) / mean(s, z)) ** 3 * mean(s, z)
        new = direction(s * z + second_order - centre)[:3]
        x, s, z = choose(going := going & jnp.isfinite(new[0]).all(), new, (x, s, z))
        return x, s, z, steps + going, going & (mean(s, z) > _GAP) & (steps < _STEPS)

    z, none = qp.present.astype(qp.gaps.dtype), jnp.int32(0)
    first = qp.gradient * 0, 1 + abs(qp.gaps), z, none, none == 0
    x, s, z, steps, _ = together(lambda state: state[4], turn, first)
    return jnp.concatenate([x, qp.parts(z)[2]]), qp.equal | qp.present & (z > s), steps


def _margins(qp: _Model, active: Array, gaps: Array, rows: Array, y: Array) -> Array:
    """The multipliers of active gaps and the widths of the rest: all positive for the right set."""
    force = rows[: len(qp.gradient)]
    margins = jnp.where(active, jnp.concatenate([force, -force, y]), gaps)
    return jnp.where(qp.present, margins, jnp.inf)


def _exchanged(qp: _Model, near: Array, active: Array) -> tuple[Array, Array]:
    """Exchange constraints until the active set is consistent. Returns the solution and the set."""
    (below, above, slack), n = qp.parts(qp.gaps), len(qp.gradient)

    def rows(x: Array, y: Array) -> Array:
        pull = times(qp.hessian, x) + qp.gradient + times(qp.jacobian.T, y)
        return jnp.concatenate([pull, times(qp.jacobian, x) - slack])

    def turn(state: tuple) -> tuple:
        side = qp.side(active := state[1] ^ state[2])
        bounds = jnp.concatenate([jnp.where(side[:n] < 0, -below, above), slack * 0])
        w = jnp.where(side == 0, state[0], bounds)
        x, y = jnp.split(w - qp.inverse(side != 0)(rows(w[:n], w[n:])[None])[0], [n])
        wrong = _margins(qp, active, qp.gaps + qp.widened(x), rows(x, y), y) < 0
        return jnp.concatenate([x, y]), active, wrong, state[3] + 1

    going = lambda state: (state[3] == 0) | state[2].any() & (state[3] < _EXCHANGES)
    return together(going, turn, (near, active, active & False, 0))[:2]


def quadratic(job: Job, program: Program) -> Solution:
    """The result is `regular` only in the lanes that this method has solved."""
    problem, qp, n = job.problem, _model(program, job.start), job.start.size
    near, active, steps = _mehrotra(qp)
    found, active = _exchanged(qp, near, active)
    side, like = qp.side(active), program.joined(job.start.ravel(), found[n:])
    held, shaped = side != 0, like.unravel
    pinned = lambda z: problem.box.pin(problem.unknowns(z), problem.unknowns(shaped(side)))
    whole = lambda w: program.joined(pinned(shaped(z := w * qp.columns)).ravel(), z[n:])
    condition = lambda w: problem.condition(whole(w), None).ravel() * (qp.columns / qp.size)
    w = found + jnp.pad(job.start.ravel(), (0, len(found) - n)) / qp.columns

    operator, solve = Dense(jnp.where(held[:, None] | held, 0, qp.matrix)), qp.inverse(held)
    natural = scaling.natural(operator, Vector([abs(w) + NEGLIGIBLE]), symmetric=True)
    terms = lambda sizes: operator.row_sizes(Vector([sizes])).ravel()
    at = Candidate(w, solve, w.__add__, terms, natural.columns.ravel(), jnp.ones_like(w))
    sample = sampling.sampler(problem, stage(condition, w), FRUGAL.draws)
    seen = certificate.evidence(sample, at, FRUGAL.tangents, looped=False)[0]
    verdict = certificate.judge(seen, job.tolerance, FRUGAL.margin)

    z, rows, w = whole(verdict.x), condition(verdict.x), verdict.x
    x = problem.unknowns(z).ravel()
    gaps = jnp.concatenate([x - program.lower, program.upper - x]) / jnp.tile(qp.columns[:n], 2)
    margins = _margins(qp, active, jnp.concatenate([gaps, -rows[n:]]), rows, w[n:])
    clear = (margins > largest(seen.drift) + SLACK * job.tolerance.eps * largest(w)).all()
    solved, no = verdict.regular & clear & (steps <= job.max_steps), jnp.zeros((), bool)
    balanced = Scaling(shaped(qp.size / qp.columns), shaped(qp.columns))
    natural = Scaling(*(units * shaped(v.ravel()) for units, v in zip(balanced, natural)))
    known = Conditioning(balanced, natural, largest(solve(scattered(w)[None])))
    return Solution(
        *(z, solved, jnp.int32(Status.CONVERGED), solved, steps, largest(rows * ~held)),
        *(problem.unknowns(z), shaped(verdict.error * qp.columns), verdict.accuracy, shaped(side)),
        factors=known,
        touches=no,
        dependence=Dependence(no, z * 0),
        singular=no,
        isolated=solved,
    )
