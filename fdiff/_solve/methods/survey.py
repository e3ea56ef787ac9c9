"""The probes around an answer, and the evidence that they give.

They go in rounds, and end as soon as the verdict accepts the answer. Most need only the first.

1. One probe, a tolerance away. If it leads back, rounding is bounded by the condition number.
2. Four, a few roundings away. The scatter of their Newton steps is the error that is really there.
3. Two, on either side along the direction that led back worst; if singular, as in the second.
4. The same further out, for a solution that is singular or that rounding has flattened.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods.model import SHIFT, Model
from fdiff._solve.methods.noise import first_span
from fdiff._solve.problem import free
from fdiff._solve.task import Point, Task
from fdiff._solve.verdict import CONTRACTION, VARIATION, ZERO, Evidence

# The last probe of each round.
CHECK, SCATTER, BESIDE, WIDE = 1, 5, 7, 9
# So many roundings move every component, and also cover those that add up in one equation.
_ULPS = 4
# The third round stays this many times the scatter away, so that scatter is not taken for a miss.
_CLEARANCE = 8
# A residual within this many times its rounding, predicted and measured, may be only rounding.
_ROUNDING = 16
# One within this many no longer moves a fixed point's iteration, whatever slope is left.
_AT_REST = 2
# An iterative solve measures the inverse to about this share.
_ROUGH = 0.02
# A fit's model undoes a probe's offset, which leaves only rounding to be seen. The larger of two
# samples of that is often half of the next.
_UNLUCKY = 2
# The typical rounding of a float, in units of `eps` times its size.
_SPACING = 0.25
# Newton's step leads this much of the way back to a root of multiplicity up to 20.
_INWARD = 0.05
# Beside a curved family, so many long steps along it may be chance.
_CHANCE = 2
# Steps that differ by less than this share are the same. Towards a multiple root they shrink more.
_SAME = 0.1
# Under a shift that blur has widened by more than this, the drift points back from anywhere.
_BLURRED = 4
# Rounding looks steady at seven probes about once in a hundred times. So up to this many follow.
_REPEATS = 6


class History(NamedTuple):
    """So far: each unknown's largest size; each residual's, and its last that was not zero."""

    reach: Vector
    peak: Vector
    last: Vector
    # How far the search has lately run along a direction that rounding had all but swallowed, in
    # long steps. Progress along another direction takes as much off.
    groping: Array
    # The last regular step of Newton's, and how many in a row have repeated the one before.
    pace: Vector
    repeated: Array
    # Whether the data have determined every parameter of a fit. If they cease to, the fit has not
    # found a family but run onto a plateau.
    determined: Array

    def after(self, task: Task, old: Point, model: Model, new: Point) -> "History":
        size, length = abs(new.r), (abs(new.x - old.x) / model.unit).largest()
        reach, peak = self.reach.at_least(abs(new.x)), self.peak.at_least(size)
        step = (model.step / model.unit).largest()
        drifted = length > 2 * step
        rows, columns = model.conditioning.balanced
        before = (old.r / rows).norm()
        strained = (model.step / columns).norm() * model.resolution**0.5 > before
        # A step along a family gains nothing.
        gains = (new.r / rows).norm() < before
        if task.minimise:
            fall, rounding = old.value - new.value, task.tolerance.eps * abs(old.value)
            gains |= fall > _CLEARANCE * rounding
            # Beside a curved family, the drift has a part of the square of the step over the shift.
            drifted &= length > _CLEARANCE * step**2 / model.resolution**SHIFT
            idle = _CLEARANCE * (abs(old.r.dot(model.step)) + rounding)
            drifted &= model.has_drift | (fall > idle)
        share = length / task.tolerance.near
        weight = jnp.where(model.singular, 2 * drifted, gains * (1 if task.minimise else 2))
        change = jnp.where(model.singular | strained, weight * jnp.minimum(share, 1), -share)
        # Beside the solutions of a problem with a symmetry, the curvature along it is negative.
        groping = jnp.maximum(self.groping + jnp.where(model.convex & (share > 0), change, 0), 0)
        last = size.positive_or(self.last)
        # Down an exponential Newton's step stays the same, however well the model is conditioned.
        repeats = ((model.step - self.pace) / model.unit).largest() < _SAME * step
        repeats &= step > task.tolerance.loose
        repeated = (self.repeated + (length > _SAME * step)) * repeats
        holds = (model.singular | ~model.convex) & (step < task.tolerance.near) | (length == 0)
        pace, repeated = choose(holds, (self.pace, self.repeated), (model.step, repeated))
        determined = self.determined | model.determined
        return History(reach, peak, last, groping, pace, repeated, determined)

    @property
    def blind(self) -> Array:
        """Whether the search did not arrive, but lost sight of a slope."""
        return jnp.maximum(self.groping, self.repeated) > _CHANCE

    def has_underflowed(self, task: Task, at: Point, terms: Vector) -> Array:
        """Whether a residual is zero only by underflow, as it would also be at the probes."""
        limits = jnp.finfo(at.x.dtype)
        least = (self.peak * limits.tiny**0.75).at_least(limits.tiny / limits.eps**0.5)
        last = self.last.at_least(terms * task.tolerance.eps * self.last.map(jnp.sign))
        return at.r.map(lambda r, last, a: (r == 0) & (last > 0) & (last < a), last, least).any()

    def has_faded(self, task: Task, terms: Vector) -> Array:
        """Whether an equation has dwindled to nothing, slope and all, as `exp` and `tanh` do."""
        least = jnp.finfo(terms.dtype).tiny ** 0.5
        faint = (self.peak * task.tolerance.eps**0.5).at_least(least) - self.last
        return terms.map(lambda t, f, last: (t == 0) & (f > 0) & (last > 0), faint, self.last).any()


class Survey(NamedTuple):
    # The number of the probe under way, or 0.
    probe: Array
    # How often the last near probe has been drawn again.
    repeats: Array
    # The range of the misses in the second round, and the largest since.
    low: Vector
    high: Vector
    miss: Vector
    # The second round's mean, and that of a fit's residuals, which must belong to the same point.
    mean: Vector
    leftover: Vector | None
    # The largest miss of the first two rounds.
    weak: Vector
    # The largest change of each residual within a few roundings.
    jitter: Vector
    # The least and the greatest drift at the near probes, along the answer's own.
    drifts: Array
    contraction: Array
    variation: Array
    sensitivity: Array
    # Whether the drift pointed back from both of the last probes.
    bracketed: Array
    # Whether some probe had a residual at all, and whether an equation had faded at one.
    rises: Array
    faded: Array
    # The largest change of the value at the near probes, and its largest fall at the wide ones.
    ripple: Array
    fall: Array

    @classmethod
    def begin(cls, model: Model) -> "Survey":
        x = model.step
        zeros, zero, no = x.full(0), jnp.zeros((), x.dtype), jnp.zeros((), bool)
        drifts = jnp.ones(2, x.dtype)
        vectors = zeros, zeros, zeros, zeros, model.leftover, zeros, zeros
        scalars = zero + jnp.inf, zero, zero, ~no, no, no, zero, zero
        return cls(jnp.int32(0), jnp.int32(0), *vectors, drifts, *scalars)

    @property
    def is_scattering(self) -> Array:
        return (self.probe > CHECK) & (self.probe <= SCATTER)

    def is_close(self, model: Model) -> Array:
        """The third round can prove nothing of a singular answer, so it goes on with the second."""
        return (self.probe > CHECK) & (self.probe <= jnp.where(model.singular, BESIDE, SCATTER))

    @property
    def is_gauging(self) -> Array:
        """Two probes stay by the point itself, to see how rounding moves residual and inverse."""
        return (self.probe == 2) | (self.probe == 3)

    @property
    def is_steady(self) -> Array:
        """Along a family the drift is rounding, and changes its sign. A valley's does not."""
        return _CLEARANCE * self.drifts[0] > self.drifts[1]

    def advanced(self, model: Model) -> "Survey":
        """At the next probe."""
        again = (self.probe == BESIDE) & model.singular & self.is_steady & (self.repeats < _REPEATS)
        return self._replace(probe=self.probe + ~again, repeats=self.repeats + again)

    def is_level(self, task: Task, at: Point, model: Model, roundings: int = _ROUNDING) -> Array:
        terms = model.conditioning.natural.rows
        return ~abs(at.r).exceeds((terms * task.tolerance.eps + self.jitter) * roundings)

    @staticmethod
    def widest(task: Task, at: Point, model: Model, history: History) -> Vector:
        """The span of the last round."""
        wide = (history.reach.positive_or(1) / ZERO).at_least(model.unit)
        return task.tolerance.floor(at.x, wide) / 2

    def _span(self, task: Task, at: Point, model: Model, history: History) -> Vector:
        """How far this probe may go in each component."""
        tolerance, unit = task.tolerance, model.unit
        widest = self.widest(task, at, model, history)
        span = choose(self.probe > BESIDE, widest, unit * tolerance.eps**0.7)
        span = choose(self.probe == CHECK, first_span(task, at.x, unit), span)
        return (span * ~self.is_close(model)).at_least(unit * (_ULPS * tolerance.eps))

    def point(self, task: Task, at: Point, model: Model, history: History) -> Vector:
        """Where this probe lies."""
        span = self._span(task, at, model, history)
        random = at.x.scattered(self.probe + self.repeats + 1)
        drifting = (self.probe > BESIDE) & (model.drift.largest() > 0)
        drifting &= self.is_steady | (self.weak.largest() == 0)
        along = choose(drifting, model.drift / span, self.weak / model.unit)
        along = choose(along.largest() > 0, along / along.largest(), at.x.scattered())
        clear = jnp.maximum(_CLEARANCE * ((self.high - self.low) / span).largest(), 1)
        sideways = along * jnp.where(self.probe % 2 == 0, clear, -clear)
        aimed = (self.probe > CHECK) & ~self.is_close(model)
        offset = free(at.side, choose(aimed, sideways, random) * span, 0)
        centre = choose(self.is_gauging, at.x, target(task, at, model))
        x = task.box.clip(centre + offset)
        return x if task.box.absent else task.box.on(x).where(task.box.clip(centre - offset), x)

    def dither(self, task: Task, model: Model, x: Vector) -> Vector:
        """What to add to a fixed point's residual here, in place of rounding that no probe sees.

        `x - f(x)` is a multiple of the spacing of floats at `x`, and stays the same one for as
        long as `f` all but keeps up with `x`.
        """
        scattering = self.is_scattering & ~model.singular
        share = jnp.where(self.probe % 2 == 0, _SPACING, -_SPACING) * scattering
        return x * x.scattered(self.probe // 2) * (share * jnp.finfo(x.dtype).eps).astype(x.dtype)

    def after(
        self, task: Task, at: Point, model: Model, history: History, probe: Point, there: Model
    ) -> "Survey":
        """With what the probe showed. `there.unsolved` is infinite if it showed nothing."""
        n, answer, unit = self.probe, target(task, at, model), model.unit
        span, offset = self._span(task, at, model, history), probe.x - answer
        miss = free(at.side, offset + there.step, 0)
        size = abs(miss) + unit * there.unsolved
        contraction = (size / span).largest() / (offset / span).largest()
        contraction = jnp.where(n % 2 == 1, jnp.maximum(contraction, self.contraction), contraction)
        contraction = jnp.where(n == CHECK, (size / span).largest() * 2, contraction)
        scattering, near = self.is_scattering, (n > CHECK) & (n <= BESIDE)
        counts, count = scattering & (there.unsolved < jnp.inf), n.astype(miss.dtype)
        averaged = lambda mean, new: choose(counts, mean + (new - mean) / count, mean)
        weaker = (n <= SCATTER) & ((miss / unit).largest() > (self.weak / unit).largest())

        rows, columns = model.conditioning.balanced
        length = nonzero((model.drift / columns).norm())
        drift = (there.drift / columns / length).dot(model.drift / columns / length)
        if task.minimise:
            # The slope along the drift says the same without a solve, and so without its rounding.
            along = model.drift / length
            drift = jnp.where(n > BESIDE, drift, -probe.r.dot(along) / nonzero(-at.r.dot(along)))
        drifts = jnp.stack([jnp.minimum(drift, self.drifts[0]), jnp.maximum(drift, self.drifts[1])])
        # The larger residual here has its own rounding, and the drift is that over the shift.
        rounding = (probe.r / rows).norm() * task.tolerance.eps / model.resolution**SHIFT
        noise = jnp.maximum(2 * (self.drifts[1] - self.drifts[0]), rounding / length)
        terms, own = there.conditioning.natural.rows, model.conditioning.natural.rows
        variation = ((terms - own) / terms.at_least(own).positive_or(1)).largest()
        ratio = there.conditioning.number / model.conditioning.number
        change = jnp.abs(ratio - 1)
        change = change if task.form and task.form.explicit else jnp.maximum(change - _ROUGH, 0)
        # Rounding may leave the matrix as it was at the nearest probes. The first one shows what
        # it then hides, up to the strain.
        hidden = jnp.maximum(ratio, 1 / ratio) - 1
        hidden = jnp.where(
            there.convex, hidden * task.tolerance.eps / (span / unit).largest(), jnp.nan
        )
        sensitivity = jnp.where(self.is_gauging, change, 0)
        sensitivity = jnp.where(n == CHECK, jnp.fmin(hidden, model.strain), sensitivity)
        # Off the floor of a curved valley, the curvature along it is that of the wall.
        contraction = jnp.where((n == CHECK) & (change > task.tolerance.near), jnp.inf, contraction)
        return Survey(
            n,
            self.repeats,
            choose(scattering, self.low.map(jnp.minimum, miss - unit * there.unsolved), self.low),
            choose(scattering, self.high.at_least(miss + unit * there.unsolved), self.high),
            choose(n > SCATTER, size.at_least(self.miss * (n % 2)), self.miss),
            averaged(self.mean, miss),
            self.leftover and averaged(self.leftover, there.leftover),
            choose(weaker & (there.unsolved < jnp.inf), miss, self.weak),
            choose(self.is_gauging, self.jitter.at_least(abs(probe.r - at.r)), self.jitter),
            jnp.where(near, drifts, self.drifts),
            jnp.where(scattering, jnp.inf, contraction),
            jnp.maximum(self.variation, variation),
            jnp.fmax(self.sensitivity, sensitivity),
            self.bracketed & ((n <= BESIDE) | (jnp.where(n == WIDE, drift, -drift) > noise)),
            self.rises | (probe.r.largest() > 0),
            self.faded | history.has_faded(task, free(at.side, terms, 1)) & (n > BESIDE),
            jnp.fmax(self.ripple, jnp.abs(at.value - probe.value) * near),
            jnp.fmax(self.fall, (at.value - probe.value) * (n > BESIDE)),
        )

    def evidence(self, task: Task, at: Point, model: Model, history: History) -> Evidence:
        """After the last probe of a round; otherwise, or with no probe, it proves nothing."""
        eps, n, unit = task.tolerance.eps, self.probe, model.unit
        condition, terms = model.conditioning.number, model.conditioning.natural.rows
        x = task.box.clip(target(task, at, model) + self.mean)
        step = abs(target(task, at, model) - at.x).at_least(abs(model.step))
        predicted = step + unit * (model.unsolved + _ULPS * eps * condition * (n == CHECK))
        measured = (self.high - self.low).at_least(self.miss) + unit * model.unsolved

        level = self.is_level(task, at, model)
        rounding = level | ~(step * model.widened).exceeds(unit * eps**0.5)
        # Underflow leaves zeros all around too. They count if given, or reached as a hinge's floor.
        floor = (at.value == 0) & (history.peak.largest() > 0) if task.minimise else True
        assert task.form is not None
        # Of a fixed point, its user may ask no more than that the iteration has come to rest.
        lenient = level & (task.is_fixed_point and not task.isolated)
        lenient |= task.rested & self.is_level(task, at, model, _AT_REST)
        underflowed = history.has_underflowed(task, at, terms)
        family = model.singular & ~underflowed
        family &= ~self.is_steady & ~history.blind | lenient
        if task.minimise:
            family &= self.fall <= (self.ripple + eps * jnp.abs(at.value)) * _ROUNDING
        # An iterative solve may only have failed, and then the probes lead part of the way back.
        family &= task.form.explicit or lenient | (self.contraction > 1 - CONTRACTION)
        family &= (
            ~history.determined | (at.value == 0) & (at.r.largest() == 0) | (not task.isolated)
        )
        multiple = (self.contraction <= 1 - _INWARD) & (self.variation > VARIATION)
        # Where the search lost sight of a slope, a drift that is rounding may point back by chance.
        bracketed = self.bracketed & (self.is_steady | ~history.blind) & (model.widened <= _BLURRED)
        inward = jnp.where(model.singular, bracketed, multiple)
        rounding &= ~model.excused
        enclosed = (n == WIDE) & rounding & ~self.faded & (self.rises | floor) & (family | inward)
        contraction = jnp.where(
            model.singular | (n % 2 == 0) | underflowed, jnp.inf, self.contraction
        )
        if not task.form.explicit:
            # Its probes take their condition number from `at`, which must then be near the answer.
            columns = model.conditioning.balanced.columns
            far = (step / columns).largest() > (
                history.reach / columns
            ).largest() * task.tolerance.near
            contraction = jnp.where(far & (history.reach.largest() > 0), jnp.inf, contraction)
        # Such a solution is known to lie between the probes, and no better.
        irregular = enclosed & ~(contraction <= CONTRACTION)
        # An unknown that has never left zero has no size of its own.
        own = history.reach.map(lambda reach: reach == 0).where(unit.at_least(1), unit)
        wide = choose(inward, history.reach.positive_or(1).at_least(unit), own) / ZERO
        scatter = (self.high - self.low + unit * model.unsolved).at_least(step)
        scatter = choose(family, scatter, scatter.at_least(self.miss))
        if task.is_fixed_point and task.finishing:
            # Where the iteration has stopped, all but null is null enough.
            wide = wide.at_least(scatter * (family & level) / (ZERO * task.tolerance.loose))
        error = choose(irregular, scatter, choose(n > SCATTER, measured, predicted))
        yes = jnp.ones((), bool)
        return Evidence(
            choose(x.finite(), x, at.x),
            choose(irregular, wide, unit),
            history.reach,
            free(at.side, error, step),
            condition,
            contraction,
            jnp.where(n >= WIDE, contraction, self.variation),
            self.sensitivity * (_UNLUCKY if task.is_lifted else 1),
            enclosed,
            model.singular,
            model.convex,
            yes,
            ~yes,
        )


def target(task: Task, at: Point, model: Model) -> Vector:
    """Where Newton's step leads."""
    return task.box.pin(task.box.clip(at.x + model.step), at.side)
