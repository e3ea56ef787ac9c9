"""Newton's method in several unknowns: it searches, and then surveys its answer for the verdict.

One loop evaluates the function at one point each turn, so that compile time does not multiply with
the depth of nested solves. That point is a step, a probe, or the current point again.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.fusion import once
from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._errors import Status
from fdiff._linalg.dense import Dense
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods import path, search, survey
from fdiff._solve.methods.jacobian import Request, is_determined, linearized
from fdiff._solve.methods.model import LOOSEST, Model, analyse, differ
from fdiff._solve.methods.search import Region
from fdiff._solve.methods.survey import History, Survey
from fdiff._solve.problem import free
from fdiff._solve.task import Outcome, Point, Task, unexamined
from fdiff._solve.verdict import CONTRACTION, NEGLIGIBLE, ZERO, judge

# A step that is below this share of the last one is progress, even if the merit cannot show it.
_SHRINKS = 0.95
# After so many steps without progress of either kind, there is none to be had.
_IDLE_STEPS = 30
# A fresh look at the same point counts as idle too. Up to the first count, a survey may begin
# again; the second ends any circle of them.
_IDLE_SURVEYS, _IDLE_TURNS = 2 * _IDLE_STEPS, 4 * _IDLE_STEPS
# A failed step within this many floors of the answer may be the noise of `f`: worth a survey.
_NOISY = 4
# Noise is news if it is this many times what was known.
_LOUDER = 4


class _State(NamedTuple):
    at: Point
    model: Model
    history: History
    region: Region
    survey: Survey
    trial: Vector
    # Whether `trial` is the current point again, and whether its model is to serve a verdict.
    revisit: Array
    thorough: Array
    # Whether the current model does.
    examined: Array
    # The size of Newton's step here over that at the last point; zero at the first.
    contraction: Array
    forcing: Array
    # 1 if a survey has failed before, or 2 if one of a singular model has.
    doubts: Array
    # Whether the one under way is the last.
    final: Array
    # The value below which negative curvature at a probe is news.
    ledge: Array
    finite: Array
    idle: Array
    steps: Array
    ended: Array

    def doubted(self, model: Model) -> Array:
        """Beside a family, a regular model's failure says nothing against the singular one."""
        return self.doubts > model.singular


def newton(task: Task, start: Vector) -> Outcome:
    assert task.form is not None
    if task.form.explicit and [leaf.ndim for leaf in start.leaves] != [1]:
        return _on_one_leaf(task, start)
    if task.retries is False:
        return _searched(start, task, jnp.int32(0))[0]
    return path.retried(partial(_searched, start), task, blank(task, start))


def blank(task: Task, like: Vector) -> Outcome:
    """An outcome like that of `newton`, for a loop to begin with."""
    model, unseen = Model.blank(task, like), unexamined(like, False, False)
    zero, known = jnp.zeros((), like.dtype), (model.conditioning, model.leftover)
    return Outcome(unseen, _sides(task, like), jnp.int32(0), zero, like, *known)


def _sides(task: Task, like: Vector) -> Vector | None:
    return None if task.box.absent or not task.minimise else like.full(0, jnp.int8)


def _searched(start: Vector, task: Task, steps: Array) -> tuple[Outcome, Array]:
    """One search with its surveys, after so many `steps` of another, and the value at its end."""
    zero, no, blank = jnp.zeros((), start.dtype), jnp.zeros((), bool), Model.blank(task, start)
    reach, zeros = abs(start).at_least(task.origin or 0), start.full(0)
    first = _State(
        Point(start, zero, zeros, _sides(task, start)),
        blank,
        History(reach, zeros, zeros, zero, zeros, zero, no),
        Region.around(task, start),
        Survey.begin(blank),
        start,
        ~no,
        no | task.finishing | _must_be_thorough(task),
        no,
        *(zero, zero + LOOSEST, jnp.int32(0), no, zero + jnp.inf, ~no, jnp.int32(0), steps, no),
    )
    end = iterate(lambda s: ~s.ended, lambda s: _turn(task, start, s), first)
    seen, surveyed = end.survey.evidence(task, end.at, end.model, end.history), end.survey.probe > 0
    x = choose(surveyed & (seen.enclosed | (seen.contraction <= CONTRACTION)), seen.x, end.at.x)
    seen = seen._replace(x=x, finite=end.finite, out_of_steps=end.steps >= task.max_steps)
    if task.is_lifted and task.isolated and not isinstance(task.form, Dense):
        # Only dense factors show the rank as they go.
        units = end.model.conditioning.balanced
        determined = partial(is_determined, task, end.at.x, end.at.side, units)
        alone = when(seen.enclosed & seen.singular, determined, no)
        seen = seen._replace(enclosed=seen.enclosed & ~alone)
    # Beside an unknown that has run off, any other would pass for a zero.
    endless = abs(x).map(lambda size: size * NEGLIGIBLE > nonzero(reach.largest()))
    seen = seen._replace(unit=endless.where(abs(x), seen.unit))
    if task.finishing:
        seen = seen._replace(out_of_steps=no)
    known = end.model.conditioning, choose(surveyed, end.survey.leftover, end.model.leftover)
    outcome = Outcome(seen, end.at.side, end.steps, end.at.r.largest(), end.trial, *known)
    return outcome, end.at.value


def _on_one_leaf(task: Task, like: Vector) -> Outcome:
    """A stored matrix gathers the unknowns anyway, and one leaf compiles sooner than many."""
    is_vector = lambda node: isinstance(node, Vector)
    each = lambda f, tree: jax.tree.map(
        lambda v: f(v) if is_vector(v) else v, tree, is_leaf=is_vector
    )
    flat = lambda tree: each(lambda v: Vector([v.ravel()]), tree)
    shaped = lambda tree: each(lambda v: like.unravel(v.leaves[0]), tree)
    squares = task.residuals
    changes = flat({key: getattr(task, key) for key in ("box", "radius", "origin")})
    changes["evaluate"] = lambda x: flat(task.evaluate(shaped(x)))
    changes["residuals"] = squares and (lambda x: squares(shaped(x)))
    end = newton(replace(task, **changes), flat(like))
    return shaped(end._replace(leftover=None))._replace(leftover=end.leftover)


def _is_always_thorough(task: Task) -> bool:
    return task.form is not None and task.form.explicit and not task.gauss_newton


def _must_be_thorough(task: Task) -> Array | bool:
    """Newton's path is lost by a loose iterative solve."""
    return _is_always_thorough(task) if task.form and task.form.explicit else task.on_path


def _size(task: Task, start: Vector, x: Vector) -> Vector:
    least = (
        abs(start).at_least(task.origin or 0).positive_or(jnp.minimum(nonzero(x.largest()), 1))
        * NEGLIGIBLE
    )
    return abs(x) + least + (task.tolerance.given_atol or 0.0)


def _step(task: Task, s: _State, at: Point, model: Model) -> Vector:
    """Newton's step, with the drift once that is more than rounding, or a survey has said so."""
    step = model.step + model.drift * (s.doubted(model) | model.has_drift)
    return step if at.side is None else free(at.side, step, task.box.pin(at.x, at.side) - at.x)


def _turn(task: Task, start: Vector, s: _State) -> _State:
    probing, x, unit = s.survey.probe > 0, s.trial, s.model.unit
    gradient, value, operator_on, left_by = linearized(task, x, s.model.leftover)
    if task.is_fixed_point:
        gradient += s.survey.dither(task, s.model, x)
    side = s.region.sides(task, x, gradient)
    side = side and choose(probing, s.at.side, side)
    new = Point(x, value, free(side, gradient, 0), side)
    # An infinite slope into a bound is no obstacle.
    finite = new.r.finite() & lax.is_finite(value)
    stepping = ~probing & ~s.revisit
    seen = search.progress(task, s.at, s.model, s.region, new)
    near = ~abs(x - s.at.x).exceeds(unit * task.tolerance.near) & s.model.convex
    rows = s.model.conditioning.balanced.rows
    left = (new.r / rows).norm() / (s.at.r / rows).norm()
    # Where Newton's own step is short, its shrinking is a better guide than a noisy merit. Beside a
    # family it may grow however well it has done, which the residual then shows.
    local = near & ~abs(s.model.step).exceeds(unit * task.tolerance.near)
    settles = local & (left < LOOSEST) & task.minimise
    plausible = seen.clear | seen.level | local & (s.doubts == 0) | settles
    plausible |= task.undamped | task.on_path

    def modelled() -> tuple[Model, Region]:
        size = _size(task, start, choose(probing, s.at.x, x))
        back = free(side, survey.target(task, s.at, s.model) - x, 0)
        thorough = _is_always_thorough(task) or s.thorough
        extent = s.history.reach + abs(s.model.step)
        gauging = s.survey.is_gauging & ~s.model.singular
        kinds = s.survey.probe == survey.CHECK, s.survey.is_scattering, gauging
        ask = Request(size, extent, thorough, s.forcing, probing, back, *kinds, x - s.at.x, s.at.r)
        operator = operator_on(side, ask, unit)
        model = analyse(task, operator, new, s.model, ask)
        model = model._replace(leftover=left_by(model.step))
        region = s.region.accepted(seen.gain)
        if task.on_path is not False:
            closely = path.turn(s.at, s.model, new, model) <= path.TURN / 2
            region = choose(task.on_path, s.region.followed(closely), region)
        region = choose(stepping & ~jnp.asarray(task.undamped), region, s.region)
        region = region._replace(
            radius=jnp.where(probing, jnp.where(model.convex, jnp.inf, jnp.nan), region.radius),
            rejections=region.rejections * s.revisit,
        )
        step = _step(task, s, new, model)
        return model, region.planned(task, operator, new, model, step)

    unknown = s.model._replace(unsolved=jnp.full_like(value, jnp.inf))
    model, region = when(finite & (~stepping | plausible), modelled, (unknown, s.region))
    extent = lambda at, model: (_step(task, s, at, model) / unit).largest()
    contraction = extent(new, model) / extent(s.at, s.model)
    shrinks = (contraction < _SHRINKS) & model.convex & s.model.convex
    better = seen.clear | plausible & shrinks | seen.level & seen.likely | settles
    stepped = stepping & finite & better
    stepped &= near | seen.decisive | ~search.flattens(s.at, s.model, model)
    stepped |= stepping & finite & task.undamped
    if task.on_path is not False:
        keeps = (path.turn(s.at, s.model, new, model) <= path.TURN) | near & shrinks
        stepped = jnp.where(task.on_path, stepping & finite & keeps, stepped)
    # Beside an inflection the curvature is negative. Beside some flat minima it is too, so the
    # search goes on from there only if it has come down since it last did.
    escapes = (s.survey.probe > survey.SCATTER) & finite & ~model.convex & (s.at.value < s.ledge)
    escapes &= ~abs(x - s.at.x).exceeds(s.survey.widest(task, s.at, s.model, s.history) * _NOISY)
    ledge = s.at.value - jnp.abs(value - s.at.value) - task.tolerance.eps * jnp.abs(s.at.value)
    moved = once(stepped | escapes | s.revisit & finite, s.steps)

    def surveyed() -> tuple[Survey, Array]:
        found = s.survey.after(task, s.at, s.model, s.history, new, model)
        verdict = judge(found.evidence(task, s.at, s.model, s.history), task.tolerance)
        return found, verdict.status == Status.CONVERGED

    found, converged = when(probing, surveyed, (s.survey, jnp.zeros((), bool)))
    # Eisenstat and Walker's forcing term: solve as well as the model last proved to be.
    forcing = jnp.clip(left**2, LOOSEST**4, LOOSEST)
    crawls = model.singular & ~abs(x - s.at.x).exceeds(s.history.reach * task.tolerance.loose)
    fruitless = stepping & ~(stepped & (seen.clear & ~crawls | shrinks))
    # A fit's leftover residuals are found in the units of the model before.
    has_units = ~jnp.isinf(s.model.strain) | (not task.is_lifted)
    rejected = s.region.rejected(task, new._replace(r=gradient))
    kept, spoilt = _reconsidered(task, s, model, finite, probing & ~converged)
    s = s._replace(
        at=choose(moved, new, s.at),
        model=choose(moved, model, kept),
        history=choose(moved, s.history.after(task, s.at, s.model, new), s.history),
        region=choose(moved, region, choose(stepping, rejected, s.region)),
        survey=found,
        examined=jnp.where(moved, s.thorough & ~escapes & has_units, s.examined),
        contraction=jnp.where(stepped, contraction, s.contraction),
        forcing=jnp.where(stepped & (forcing > 0), forcing, s.forcing),
        ledge=jnp.where(escapes, ledge, s.ledge),
        finite=finite | probing,
        idle=s.idle + (stepped & fruitless),
        steps=s.steps + (stepping | escapes),
    )
    task.progress(s.steps, s.at.r)
    return _next(task, start, s, probing & ~escapes, converged & ~escapes, fruitless, spoilt)


def _reconsidered(
    task: Task, s: _State, there: Model, finite: Array, unproven: Array
) -> tuple[Model, Array]:
    """The model with what a probe has taught of it, and whether the survey must begin again."""
    model, probe, patient = s.model, s.survey.probe, s.idle < _IDLE_SURVEYS
    # A probe that noise has spoilt was too near.
    louder = unproven & patient & there.noise.seen.exceeds(model.noise.seen * _LOUDER)
    rows, columns = model.conditioning.balanced
    known = model.noise.blur.at_least(rows / columns * task.tolerance.eps)
    blurs = unproven & patient & (probe == survey.CHECK) & there.noise.blur.exceeds(known * _LOUDER)
    blurs &= differ(there.conditioning.number, model.conditioning.number)
    # A minimum's Hessian that is not even definite a few roundings away is singular.
    wavers = s.survey.is_scattering & finite & ~there.convex & model.is_on_floor
    if task.is_lifted and isinstance(task.form, Dense):
        # So is that of a fit which only the rounding of its residuals bends, and leads nowhere.
        wavers |= unproven & (probe == survey.WIDE) & ~s.history.determined & (s.doubts == 0)
    wavers &= patient & ~model.singular
    noise = model.noise.at_least(there.noise.seen * louder)
    noise = noise._replace(blur=noise.blur.at_least(there.noise.blur * blurs))
    return model._replace(noise=noise, singular=model.singular | wavers), louder | blurs | wavers


def _next(
    task: Task,
    start: Vector,
    s: _State,
    probing: Array,
    converged: Array,
    fruitless: Array,
    spoilt: Array,
) -> _State:
    """The state with the next turn's point: a probe, the current point again, or a step."""
    tolerance, at, model = task.tolerance, s.at, s.model
    newton, step = abs(_step(task, s, at, model)), s.region.trial(task, at)
    error = newton + model.unit * jnp.where(s.examined, model.unsolved, 0)
    aim, rounding = tolerance.aim(at.x, model.unit), abs(at.x) * tolerance.eps
    # Slow convergence goes on to the end: the function may only have detail finer than the aim.
    given = tolerance.given_rtol is not None or tolerance.given_atol is not None
    close = ~error.exceeds(aim) & ((s.contraction <= CONTRACTION) | given)
    close &= ~model.singular | model.is_on_floor
    # A component that may be zero has no unit until a probe has shown its noise.
    trace = s.history.reach.at_least(at.x.largest()) * (tolerance.eps * _NOISY)
    noisy = fruitless & ~newton.exceeds(tolerance.floor(at.x, model.unit).at_least(trace) * _NOISY)
    least = _size(task, start, at.x) - abs(at.x)
    exact = ~newton.exceeds(rounding * 8 + least * tolerance.eps**0.5) & model.convex
    stuck = ~abs(s.region.step).exceeds(rounding + least * tolerance.eps) | ~step.finite()
    spent = s.steps >= task.max_steps
    if task.radius is not None:
        spent |= abs(step - start).exceeds(task.radius)
    final = exact | stuck | spent | (s.idle >= _IDLE_STEPS)
    ready = ~probing & (final | (close | noisy) & model.convex & ~model.excused & ~s.doubted(model))

    # A survey that fails early sends the search on, now to the very end.
    refuted = probing & ~converged & ~spoilt & (s.survey.probe >= survey.WIDE)
    far = error.exceeds(tolerance.floor(at.x, s.history.reach.at_least(model.unit) / ZERO) * _NOISY)
    hopeless = ready & s.examined & ~model.convex | spent & ~probing & far
    hopeless |= task.on_path & model.singular
    ended = converged | refuted & s.final | hopeless | s.revisit & ~s.finite
    ended |= ~probing & (s.idle > _IDLE_TURNS)
    ended = once(ended, s.steps)
    begins = once(ready & s.examined & ~ended, s.steps)
    found = choose(begins, Survey.begin(model), s.survey)
    goes_on = (begins | probing & ~refuted & ~spoilt) & ~ended
    over = found._replace(probe=found.probe * (ended & probing))
    found = choose(goes_on, found.advanced(model), over)
    afresh = refuted | spoilt | ready & ~s.examined
    revisit = afresh | ~goes_on & s.region.wants_new_direction & ~s.revisit
    beside = when(goes_on, lambda: found.point(task, at, model, s.history), step)

    relative = (newton / model.unit).largest()
    last = relative * jnp.maximum(relative, s.contraction / 2) <= tolerance.rtol * LOOSEST
    slow = s.thorough | (s.contraction > CONTRACTION) & task.gauss_newton
    thorough = afresh | goes_on | last | slow & (relative <= tolerance.near)
    return s._replace(
        region=s.region._replace(radius=jnp.where(afresh, jnp.nan, s.region.radius)),
        survey=found,
        trial=choose(ended & ~probing, s.trial, choose(revisit | ended, at.x, beside)),
        revisit=revisit,
        thorough=thorough | _must_be_thorough(task),
        doubts=jnp.maximum(s.doubts, refuted * (jnp.int32(1) + model.singular)),
        idle=s.idle + afresh,
        final=jnp.where(begins, final, s.final),
        ended=ended,
    )
