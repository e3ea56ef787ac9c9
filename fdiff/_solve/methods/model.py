"""The linear model at one point: its units, its condition, and Newton's step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._linalg import scaling
from fdiff._linalg.dense import Gram
from fdiff._linalg.operator import EVERY_DIRECTION, Goal, Inverse, Operator, Scaling, Solved
from fdiff._linalg.refinement import Conditioning
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods.jacobian import Request
from fdiff._solve.methods.noise import Noise, first_offset
from fdiff._solve.task import Point, Task
from fdiff._solve.verdict import ROUNDINGS

# An operator is singular if its least singular value is within this many roundings of zero.
_RANK = 4
# Rounding makes the rank waver. So one that was singular a short step ago still is within this
# many, and within twice what it had then.
_STILL = 64
# Beside a curved family of minima the curvature along it is negative, by about the relative size of
# the gradient. Up to this many times that is shifted away.
_BESIDE_FAMILY = 4
# A singular operator is shifted by its resolution to this power. A null direction then takes
# only the square root of a rounding from the step, and a gap of that size sets it apart.
SHIFT = 0.75
# A drift of up to this many roundings over the shift may be only rounding.
_DRIFT = 16
# The most of its right-hand side that an iterative solve leaves.
LOOSEST = 0.1
# The shift covers a blur of this many resolutions, and grows with a larger one.
_COVERED = 16
# Blur counts if a short move changes the condition number by this factor.
_RESTLESS = 2
# The seed of an uneven shift. Its first entries lie well apart, which few unknowns need.
_UNEVEN = 2
# After an iterative solve of more products than this, a new scaling is cheap beside the next one.
_RESCALE_AFTER = 24


class Model(NamedTuple):
    # Newton's step. At a singular operator, its part that the equations determine.
    step: Vector
    # At a singular operator, the rest: the residual's null component over the shift.
    drift: Vector
    # The error, in natural units, that an iterative solve may have left in the step.
    unsolved: Array
    conditioning: Conditioning
    # The condition number times the resolution. Near one, rounding swallows a direction.
    strain: Array
    singular: Array
    # Whether it took more of a shift than rounding needs. It then proves nothing.
    excused: Array
    # The most by which its blur has widened the shift. Step and drift may be so much too short.
    widened: Array
    # If false, an iterative solve's `step` follows negative curvature.
    convex: Array
    products: Array
    # The least singular value that rounding leaves alone.
    resolution: Array
    # Of a fit: the residuals after the step, which are its multipliers.
    leftover: Vector | None
    # Whether their Jacobian has full rank.
    determined: Array | bool
    noise: Noise

    @classmethod
    def blank(cls, task: Task, x: Vector) -> "Model":
        zeros, ones, no = x.full(0), Scaling(x.full(1), x.full(1)), jnp.zeros((), bool)
        unknown = jnp.full((), jnp.inf, x.dtype)
        known = Conditioning(ones, ones, unknown)
        zeroed = lambda y: jnp.zeros(y.shape, y.dtype)
        leftover = task.problem.f.result.map(zeroed) if task.is_lifted else None
        rest = jnp.int32(_RESCALE_AFTER + 1), unknown, leftover, no, Noise(*[zeros] * 5)
        return cls(zeros, zeros, unknown, known, unknown, no, no, ones.rows.largest(), ~no, *rest)

    @property
    def has_drift(self) -> Array:
        """Whether it is more than rounding could be."""
        return (self.drift / self.unit).largest() > _DRIFT * jnp.finfo(self.step.dtype).eps ** 0.25

    @property
    def is_on_floor(self) -> Array:
        """Whether the step is too short for its square to show in the drift or the curvature."""
        return (self.step / self.unit).largest() <= jnp.finfo(self.step.dtype).eps ** SHIFT

    @property
    def unit(self) -> Vector:
        return self.conditioning.natural.columns


class _Gauge(NamedTuple):
    """What is known of an operator before it is factored."""

    balanced: Scaling
    natural: Scaling
    # Entries of size one add up in a product, and so does their rounding.
    gain: Array | float
    resolution: Array
    # In balanced units.
    blur: Vector
    noise: Noise


def _gauge(task: Task, operator: Operator, at: Point, last: Model, ask: Request) -> _Gauge:
    r, known, deep = at.r, last.conditioning, operator.explicit or ask.thorough
    stale = ~ask.probing & (deep | (last.products > _RESCALE_AFTER))
    balanced = when(stale, lambda: _balanced(task, operator, known, ask.extent), known.balanced)
    rows, columns = balanced
    typical = columns * ((ask.size / columns).norm() / r.size**0.5)
    roughly = Scaling(rows * 0, typical.at_least(ask.size))
    noise = last.noise
    gain: Any = 1.0
    sample, blur = noise.sample, noise.blur
    if operator.explicit:
        noise = noise.at_least(noise.swallowed(task, operator, r, ask, known.natural))
        sample = operator(columns * r.scattered())
        gain = jnp.maximum((sample / rows).largest(), 1)
        blur = blur if task.is_lifted else noise.blur_after(task, operator, ask, known)
    singular = last.singular | task.regularised
    natural = when(deep, lambda: noise.units(task, operator, ask, last.unit, singular), roughly)
    misfit: Any = 1.0
    if task.is_lifted:
        length = jnp.sqrt(2 * at.value)
        misfit = length / nonzero((at.x / columns).norm() + length)
    offset = choose(ask.probing, -ask.back, first_offset(task, at, natural.columns))
    image = when(deep, lambda: operator(offset), r * 0)
    telling = ask.checking & ~last.singular & (last.unsolved < jnp.inf)
    # After a long step, rounding swallows the offset, and with it the change of slope.
    telling &= ~abs(noise.offset).exceeds(abs(offset) * 2)
    miss = when(telling, lambda: r - ask.before - operator(ask.step), r * 0)
    missed = noise.at_first_probe(task, miss, image, last.step, known.natural)
    return _Gauge(
        balanced,
        natural,
        gain,
        operator.resolution(balanced, misfit),
        choose(ask.probing, noise.blur, blur) * columns / rows,
        Noise(noise.at_least(missed).seen, offset, image, sample, blur),
    )


def analyse(task: Task, operator: Operator, at: Point, last: Model, ask: Request) -> Model:
    r, known, deep = at.r, last.conditioning, operator.explicit or ask.thorough
    balanced, natural, gain, resolution, blur, noise = _gauge(task, operator, at, last, ask)
    rows, columns = balanced
    weights = (rows / natural.rows).positive_or(0)
    returning = not operator.explicit and ask.probing & ~last.singular
    back = choose(returning, ask.back, r * 0)
    target = choose(returning, noise.image - r, -r) / rows
    # What an iterative solve leaves must not show beside the aim, or beside a probe's distance.
    aim = task.tolerance.aim(ask.size, natural.columns)
    fine = jnp.where(ask.probing, 1 / 8, 1 / 128) / (natural.columns / aim).largest()

    def goal(condition: Array) -> Goal:
        share = fine / condition / nonzero((target * weights).norm())
        share = jnp.clip(share, task.tolerance.eps**2, jnp.where(ask.probing, 1, LOOSEST))
        return Goal(jnp.where(ask.thorough & (condition < jnp.inf), share, ask.forcing), weights)

    short = ~abs(ask.step).exceeds(last.unit * task.tolerance.near)
    still = last.singular & ~last.excused & last.convex & short
    rank = jnp.where(still, jnp.maximum(_STILL, 2 / last.strain), _RANK)
    widening = (blur / (_COVERED * gain * resolution)).at_least(1)
    least = nonzero(gain * resolution**SHIFT).astype(r.dtype)
    slope = (r / rows).largest() / (natural.columns / columns).largest() * _BESIDE_FAMILY

    def restless(condition: Array) -> Array:
        """Whether the blur counts. At the same point again, that has been decided."""
        return last.singular | (ask.step.largest() == 0) | differ(condition, known.number)

    def attempt(state: tuple) -> tuple:
        """Without a shift; with the least; then with that which the gradient excuses."""
        shift, shifted = state[1], state[1] > 0
        # A multiple of the identity in the unknowns' own units keeps what an iteration conserves.
        # It would leave a repeated equation singular, which an uneven shift rarely does.
        uneven = r.full(1) if task.minimise else r.scattered(_UNEVEN).map(jnp.exp2)
        shifts = (columns / rows if task.is_fixed_point else uneven) * widening * shift
        inverse = operator.factor(balanced, at.held + shifts, task.minimise)
        first = 0 if operator.explicit else jnp.where(deep & (~ask.probing | ask.gauging), 1, 2)
        limit = jnp.where(shifted | ask.probing, jnp.inf, 1 / (rank * gain * resolution))
        condition = jnp.where(first < 2, 0, jnp.where(ask.probing, known.number, jnp.inf))
        solve = partial(_through_residuals, operator, inverse, rows)
        found = _solves(solve, target, goal, shifts, limit, first, condition.astype(r.dtype))
        swamped = (found.weak * blur).norm() > 1 / 2
        swamped &= ~shifted & ~ask.probing & restless(found.condition * gain)
        found = found._replace(sound=found.sound & ~swamped)
        # Curvature that turns negative within a few roundings of the answer is always excused.
        more = jnp.where(shifted, jnp.where(ask.scattering, shift * ROUNDINGS, slope), least)
        excusable = (more < task.tolerance.near) & task.minimise
        again = ~found.sound & deep & (more > shift) & jnp.where(shifted, excusable, ~ask.probing)
        return found, jnp.where(again, more, shift), again

    start = _Solves.start(r, 0, known.number), least * (ask.probing & last.singular), True
    found, shift, _ = iterate(lambda state: state[2], attempt, start)
    singular = shift > 0
    condition = found.condition * gain
    noise = noise._replace(blur=noise.blur * (singular | ask.probing | restless(condition)))
    unsolved = jnp.where(found.left > 0, condition * found.left * (target * weights).norm(), 0)
    step = choose(found.step.finite(), found.step, target)
    if task.minimise:
        step = choose(found.sound | (step.dot(target) >= 0), step, -step)
    # Where nothing has measured the inverse, the step shows how large it is at least.
    amplified = jnp.where(condition < jnp.inf, condition, step.norm() / nonzero(target.norm()))
    return Model(
        (step - found.drift - found.slide) * columns + back,
        found.drift * columns * jnp.where(ask.probing, shift / least, 1),
        jnp.where(found.sound, unsolved, jnp.inf),
        Conditioning(balanced, natural, condition),
        jnp.where(singular, 1, amplified * resolution),
        singular,
        shift > gain * jnp.finfo(r.dtype).eps ** SHIFT * 2,
        jnp.where(singular, widening.largest(), 1),
        found.sound | (not task.minimise),
        found.products,
        resolution,
        last.leftover,
        isinstance(operator, Gram) and operator.has_full_rank(at.held.ravel()),
        noise,
    )


def differ(condition: Array, other: Array) -> Array:
    """Most blur only rescales the weak directions. Beside a family it changes the inverse."""
    return ~(jnp.maximum(condition / other, other / condition) < _RESTLESS)


def _balanced(task: Task, operator: Operator, known: Conditioning, extent: Vector) -> Scaling:
    if task.minimise:
        return scaling.symmetric(operator, known.balanced)
    columns = known.balanced.columns
    guess = extent.positive_or(columns * nonzero((extent / columns).largest()))
    doubtful = operator.explicit and known.number > 1 / task.tolerance.near
    rows, columns = scaling.general(operator, known.balanced, guess, doubtful)
    # `x - f(x)` is rounded as `x` is, however little is left of it.
    return Scaling(rows.at_least(columns) if task.is_fixed_point else rows, columns)


def _through_residuals(
    operator: Operator, inverse: Inverse, rows: Vector, b: Vector, goal: Goal, stepping: Array
) -> Solved:
    """The step for a sum of squares comes from its residuals: their gradient has lost digits."""
    if not isinstance(operator, Gram):
        return inverse(b, goal)
    *gradient, residuals = operator.pull.leaves
    whole = Vector([*choose(stepping, Vector(gradient) / rows, b).leaves, residuals * stepping])
    found = inverse(whole, goal)
    return found._replace(x=Vector(found.x.leaves[:-1]))


class _Solves(NamedTuple):
    stage: Array
    condition: Array
    # The longer solution for a random vector.
    weak: Vector
    step: Vector
    drift: Vector
    slide: Vector
    left: Array
    sound: Array
    products: Array

    @classmethod
    def start(cls, like: Vector, stage: Any, condition: Array) -> "_Solves":
        zeros, zero = like.full(0), jnp.zeros((), like.dtype)
        vectors = zeros, zeros, zeros, zeros
        return cls(jnp.int32(stage), condition, *vectors, zero, zero == 0, jnp.int32(0))


def _solves(
    solve: Callable[[Vector, Goal, Array], Solved],
    target: Vector,
    goal: Callable[[Array], Goal],
    shift: Vector,
    limit: Array,
    first: Array | int,
    condition: Array,
) -> _Solves:
    """Up to five solves in one loop, so that the solver is compiled once.

    Stages 0 and 1 solve for random vectors, which measures the inverse: above `limit`, it is not
    sound. Stage 2 solves for `target`. With a shift, stage 3 filters the null part from that step,
    and stage 4 what the first filter let slide.
    """
    everywhere = Goal(jnp.full((), EVERY_DIRECTION / target.size**0.5, shift.dtype), target * 0)

    def advance(s: _Solves) -> _Solves:
        sampling, stepping = s.stage < 2, s.stage == 2
        filtered = choose(s.stage == 3, s.step, s.drift) * shift
        b = choose(sampling, target.scattered(s.stage), choose(stepping, target, filtered))
        wanted = choose(sampling, everywhere, goal(s.condition))
        x, left, sound, products = solve(b, wanted, stepping)
        size = jnp.where(left <= 2 * everywhere.share, x.largest(), jnp.inf)
        sound &= ~sampling | (lax.max(size, x.norm()) <= limit)
        return _Solves(
            s.stage + 1,
            jnp.where(sampling, jnp.maximum(s.condition, size), s.condition),
            choose(sampling & (size > s.condition), x, s.weak),
            choose(stepping | ~sound, x, s.step),
            choose((s.stage == 3) & sound, x, s.drift),
            choose((s.stage == 4) & sound, s.drift - x, s.slide),
            jnp.where(stepping, left, s.left),
            sound,
            jax.lax.select(stepping, jnp.int32(products), s.products),
        )

    going = lambda s: s.sound & (s.stage < 3 + 2 * (shift.largest() > 0))
    return iterate(going, advance, _Solves.start(target, first, condition))
