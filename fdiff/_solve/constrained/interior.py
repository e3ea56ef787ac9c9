"""A primal-dual interior-point method, run only until it identifies the active set.

It follows Wächter and Biegler (2006), but takes its scaling from the problem, and has restoration
as a phase of the same loop. Each iteration factors one matrix, shifted if the last was indefinite.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._device.lanes import choose, when
from fdiff._device.mesh import iterate
from fdiff._linalg.reductions import largest
from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.constrained.barrier import Program, System, balanced, row_sizes
from fdiff._solve.constrained.linesearch import (
    MOST_CLOSED,
    Direction,
    Filter,
    Found,
    Point,
    Search,
    to_boundary,
)
from fdiff._solve.job import Job
from fdiff._tracing.scattered import scattered

# The phases of the search, and then its final states.
STARTING, ESTIMATING, DESCENDING, RESTORING = 0, 1, 2, 3
ARRIVED, INFEASIBLE, DIVERGED, NON_FINITE, STALLED = 4, 5, 6, 7, 8

# The start's relative distance from a bound, and the first barrier relative to the objective.
_PUSH, _FIRST_BARRIER = 1e-2, 1e-2
# Each start is first tried as a warm start. A constraint then counts as active within the first
# relative distance, and the start is accepted if the KKT conditions hold to the second.
_ALMOST_ACTIVE, _WARM = 0.02, 0.1
# A barrier problem is solved when its residuals are within this many times the barrier.
_CENTRED = 10
# The relative barrier is then multiplied by its own square root, clipped to this range.
_SLOWEST, _FASTEST = 0.2, 0.01
# The first shift that corrects the inertia, its growth and decay, and the most that can help.
_FIRST_SHIFT, _GROWTH, _DECAY, _MOST_SHIFT = 1e-3, 8.0, 1 / 3, 1e12
# A multiplier stays within this factor of `barrier / gap`. A scaled multiplier estimate above the
# second number comes from nearly dependent constraints, and is dropped.
_SPREAD, _WILD = 1e10, 1e3
# Restoration begins after this many steps in a row that are fruitless or cut below this fraction.
_CRAWLS, _CRAWL = 6, 0.02
# It ends at the first fraction of its initial violation. Later steps must stay below the second.
_RESTORED, _RELAPSE = 0.3, 0.9
# It reports infeasibility once its barrier is below this fraction of the squared violation.
_CERTAIN = 1e-4
# The scales are recomputed when the unknowns have grown or shrunk by this factor.
_DRIFT = 30.0
# The barrier term alone would widen a one-sided gap without limit. Damping stops it at this many
# times the width that the initial violation and the objective's decrease can explain.
_ROOM = 10.0
# The rounding error allowed in a residual, as a multiple of eps.
_NOISE = 30


class Units(NamedTuple):
    """The scales of the unknowns, constraints and objective, and what they were at the start."""

    base: Array
    rows: Array
    size: Array
    first_base: Array
    first_size: Array
    first_value: Array
    # How wide each gap might need to become, as estimated at the start and as estimated now.
    first_room: Array
    room: Array


class Local(NamedTuple):
    """The second-order model at a point. `pull` and `hessian` are the Lagrangian's derivatives."""

    constraints: Array
    forward: Callable
    backward: Callable
    pull: Array
    gradient: Array
    hessian: Callable
    value: Array


class State(NamedTuple):
    at: Point
    y: Array
    z: Array
    units: Units
    barrier: Array
    known: Filter
    # The shift to try, and the last one that was needed.
    shift: Array
    needed: Array
    # The barrier and the violation at which restoration began.
    suspended: tuple[Array, Array]
    # Whether the last step showed that this barrier problem is solved as far as it can be.
    settled: Array
    # Whether the barrier has just been lowered, so that the scales are due to be recomputed.
    stale: Array
    # Whether this is a warm start: one iteration that tests whether it is near the answer.
    warm: Array
    crawls: Array
    steps: Array
    phase: Array

    @property
    def unit(self) -> Array:
        return jnp.maximum(jnp.abs(self.at.x), self.units.base)

    @property
    def active(self) -> Array:
        """The estimated active set: the gaps below their multipliers, after scaling both."""
        unit = jnp.concatenate([self.unit, self.unit, self.units.rows])
        return self.at.gaps / unit < self.z * unit / self.units.size


def begin(program: Program, x: Array, steps: Array, size: Array, warm: bool = False) -> State:
    """The initial state. The scale of an unknown that is zero is the width of its bounds, or else
    one. A `size` below one caps every scale."""
    lower, upper, width = program.lower, program.upper, program.upper - program.lower
    x = jnp.clip(x, lower, upper)
    base = jnp.where(x != 0, jnp.abs(x), jnp.where((width > 0) & (width < jnp.inf), width, 1))
    base = jnp.where(size < 1, jnp.minimum(base, size), base)
    push = (program.softness if warm else _PUSH) * jnp.minimum(base, width)
    if warm:
        near = _ALMOST_ACTIVE * jnp.minimum(base, width)
        x = jnp.where(x - lower < near, lower, jnp.where(upper - x < near, upper, x))
    x = jnp.clip(x, lower + push, upper - push)
    zero, rows = jnp.zeros((), x.dtype), jnp.ones(program.slack.size, x.dtype)
    gaps = jnp.where(program.present, jnp.concatenate([x - lower, upper - x, rows]), 1)
    at = Point(x, gaps, zero, rows * 0)
    units = Units(base, rows, zero + 1, base, zero + 1, zero, gaps, gaps)
    progress = Filter.empty(zero), zero, zero, (zero, zero), zero > 0, zero > 0, jnp.asarray(warm)
    counts = jnp.int32(0), steps, jnp.int32(STARTING)
    return State(at, rows * 0, gaps, units, zero, *progress, *counts)


def run(job: Job, program: Program, start: State, level: Array, last: Array) -> State:
    """Iterate until the barrier, relative to the objective, is below `level`, or to step `last`."""
    live = lambda s: (s.phase < ARRIVED) & (s.steps < last)
    return iterate(live, lambda s: _turn(job, program, level, live(s), s), start)


def _turn(job: Job, program: Program, level: Array, live: Array, s: State) -> State:
    restoring = s.phase == RESTORING
    c, forward, backward = program.jacobian(s.at.x)
    y = jnp.where(program.slack, program.parts(s.z)[2], s.y)
    penalty = s.at.residual / s.units.rows * (s.units.size / s.units.rows)
    y = jnp.where(restoring, penalty, jnp.where(s.phase <= ESTIMATING, 0, y))
    pull, hessian, value = program.hessian(s.at.x, (~restoring).astype(c.dtype), y)
    pull = jnp.where(program.fixed, 0, pull)
    gradient = jnp.where(restoring | program.fixed, pull, pull - backward(y))
    local = Local(c, forward, backward, pull, gradient, hessian, value)
    s, search = _measured(job, program, s._replace(y=y), local)
    s = _judged(job, program, s, local, level)
    search = search._replace(barrier=s.barrier)

    def stepped() -> State:
        found, slope = _search(search, s, local)
        return choose(s.warm, _tested(search, s, found), _after(job, search, s, found, slope))

    return when(live & (s.phase < ARRIVED), stepped, s)


def _taken(program: Program, s: State, local: Local, growth: Array, eps: float) -> tuple:
    """New scales for the unknowns, which have grown by `growth`, and for the constraints."""
    moves, c = ~program.fixed, local.constraints
    unit = jnp.maximum(jnp.abs(s.at.x), s.units.base * growth)
    unit = jnp.maximum(unit, s.units.first_base * eps**0.5)
    slopes = lambda v: local.forward(v * moves), lambda y: local.backward(y) * moves
    bend = lambda v: local.hessian(v * moves) * moves
    unit = balanced(unit, program.upper - program.lower, *slopes, local.gradient, bend)
    sizes = row_sizes(slopes[0], unit)
    # A constraint whose gradient vanishes is scaled by its value.
    return unit, nonzero(jnp.where(sizes > eps * jnp.abs(c), sizes, jnp.abs(c)))


def _measured(job: Job, program: Program, s: State, local: Local) -> tuple[State, Search]:
    """Update the scales. At the start, also initialise the slacks, barrier and multipliers."""
    eps, x, c, moves = job.tolerance.eps, s.at.x, local.constraints, ~program.fixed
    starting, restoring = s.phase == STARTING, s.phase == RESTORING
    bend = lambda v: local.hessian(v * moves) * moves
    reach = nonzero(largest(x / s.units.base))
    drifted = ((reach > _DRIFT) | (reach < 1 / _DRIFT)) & (s.phase == DESCENDING)
    anew = (starting | drifted | s.stale) & ~restoring

    taken = partial(_taken, program, s, local, jnp.where(starting, 1, reach), eps)
    base, rows = when(anew, taken, (s.units.base, s.units.rows))
    unit = jnp.maximum(jnp.abs(x), base)
    size = largest((jnp.abs(local.gradient) + jnp.abs(bend(unit * scattered(x)))) * unit)
    first = choose(starting, (base, nonzero(size)), (s.units.first_base, s.units.first_size))
    size = jnp.where(restoring, s.units.size, jnp.maximum(size, first[1] * eps**2))
    size = jnp.where(starting, first[1], size)
    first_barrier = jnp.where(s.warm, program.softness, _FIRST_BARRIER) * size
    barrier = jnp.where(starting, first_barrier, s.barrier)
    # Raise a barrier that the objective has outgrown, or the search would jam at its bounds.
    needed = (s.at.objective < s.units.first_value) | (largest(s.at.residual / rows) > _PUSH)
    outgrown = drifted & (reach > 1) & needed
    barrier = jnp.where(outgrown, jnp.maximum(barrier, _FIRST_BARRIER * size / _DRIFT), barrier)

    below, above, slack = program.parts(s.at.gaps)
    tight = jnp.where(-c < _ALMOST_ACTIVE * rows, program.softness * rows, -c)
    pushed = jnp.where(s.warm, tight, jnp.maximum(jnp.abs(c), _PUSH * rows))
    slack = jnp.where(starting & program.slack, pushed, slack)
    gaps = jnp.concatenate([below, above, slack])
    objective = jnp.where(starting, local.value, s.at.objective)
    at = Point(x, gaps, objective, c + slack * program.slack)
    z = jnp.where(s.phase <= ESTIMATING, barrier / gaps, s.z)
    share = jnp.clip(1 - barrier / size, MOST_CLOSED, 1 - eps**0.5)
    value = jnp.where(starting, local.value, s.units.first_value)
    violation = largest(at.residual / rows)
    room = jnp.maximum(gaps, jnp.concatenate([base, base, rows])) * (1 + violation)
    first_room = jnp.where(starting, room * _ROOM, s.units.first_room)
    fall = jnp.fmax(value - objective, 0) / first[1]
    room = jnp.where(anew, first_room * (1 + fall), s.units.room)
    damping = jnp.where(program.one_sided, 1 / room, 0)
    search = Search(program, unit, rows, size, damping, barrier, restoring, share, eps)
    known = choose(anew, Filter.empty(search.violation(at)), s.known)
    relapse = Filter.empty(size)._replace(ceiling=_RELAPSE * s.suspended[1])
    known = choose(s.phase == ESTIMATING, relapse, known)
    units = Units(base, rows, size, first[0], first[1], value, first_room, room)
    return s._replace(at=at, z=z, units=units, barrier=barrier, known=known), search


def _judged(job: Job, program: Program, s: State, local: Local, level: Array) -> State:
    """Test for termination, and lower the barrier if the current barrier problem is solved."""
    eps, at, units, barrier = job.tolerance.eps, s.at, s.units, s.barrier
    estimating, restoring = s.phase <= ESTIMATING, s.phase == RESTORING
    # If the objective is flat or constant, its initial scale still gives a stopping level.
    scale = jnp.maximum(units.size, units.first_size * eps**0.5)
    violation = largest(at.residual / units.rows)
    on_lower, on_upper, _ = program.parts(s.z * program.present)
    drag = jnp.where(program.one_sided, barrier / units.room, 0)
    from_lower, from_upper, from_slack = program.parts(drag)
    pull = local.pull - on_lower + on_upper + from_lower - from_upper - local.backward(from_slack)
    dual = largest(jnp.where(program.fixed, 0, pull) * s.unit)
    job.report(s.steps, Vector([dual, violation]))
    error = jnp.maximum(dual, largest((at.gaps * s.z - barrier) * program.present))
    error = jnp.maximum(error, jnp.maximum(violation * scale, largest(at.residual * s.y)))
    terms = jnp.maximum(units.size, largest(s.y * units.rows) / _NOISE)
    centred = error <= _CENTRED * barrier + _NOISE * eps * terms
    solved = ~estimating & (s.settled | centred & ~restoring)

    extent = largest(at.x / units.first_base)
    far = (extent > eps**-2) | (units.size > units.first_size * eps**-3)
    far &= at.objective < units.first_value
    least = _CERTAIN * units.size * jnp.minimum(violation, 1) ** 2
    endings = {
        DIVERGED: far & ~restoring & (violation <= job.tolerance.near),
        NON_FINITE: ~jnp.isfinite(units.size + local.value + violation + dual),
        ARRIVED: solved & ~restoring & (barrier <= level * scale),
        # Far from the start, rounding may merely hide a further decrease of the violation.
        INFEASIBLE: solved & restoring & (barrier <= least) & (extent * eps < 1),
        STALLED: solved & restoring & (barrier <= least),
    }
    phase = jnp.select(list(endings.values()), list(endings), s.phase).astype(s.phase.dtype)
    falls = solved & (phase < ARRIVED)
    factor = jnp.where(restoring, _FASTEST, jnp.clip(jnp.sqrt(barrier / scale), _FASTEST, _SLOWEST))
    return s._replace(
        barrier=jnp.where(falls, barrier * factor, barrier),
        known=choose(falls, Filter.empty(violation)._replace(ceiling=s.known.ceiling), s.known),
        settled=s.settled & ~solved,
        crawls=s.crawls * ~falls,
        stale=falls & ~restoring,
        phase=phase,
    )


def _search(search: Search, s: State, local: Local) -> tuple[Found, Array]:
    """The line search's result, and the slope of the barrier objective along its direction.

    When estimating multipliers, the scaled Hessian is the identity and the violation is ignored.
    """
    program, at, barrier, size = search.program, s.at, search.barrier, search.size
    _, forward, backward, pull, gradient, hessian, _ = local
    estimating = s.phase <= ESTIMATING
    present, shift = program.present, jnp.where(estimating, 1, s.shift)
    pushes = barrier * (1 / at.gaps - search.damping) * present
    stiff_lower, stiff_upper, stiff_slack = program.parts(s.z / at.gaps * present)
    push_lower, push_upper, push_slack = program.parts(pushes)
    proximal = jnp.where(search.restoring, 1, program.softness) * search.rows * (search.rows / size)
    yielding = jnp.where(program.slack, 1 / stiff_slack, 0)
    give = proximal + yielding
    condensed = lambda v: jnp.where(estimating, 0, hessian(v)) + backward(forward(v) / give)
    diagonal = stiff_lower + stiff_upper + shift * size / search.unit / search.unit
    inverse = program.inverse(condensed, diagonal, program.fixed, search.unit / size**0.5)
    system = System(inverse, forward, backward, proximal, give)
    noise = search.eps * (_NOISE + s.y.size / _NOISE)
    passive = estimating | search.restoring
    enough = jnp.where(passive, jnp.inf, jnp.maximum(barrier / size, noise))

    def direction(residual: Array, solve: Callable = system.relaxed) -> Direction:
        primal = jnp.where(passive, 0, residual) + (push_slack - s.y) * yielding
        dx, dy = solve(pull - push_lower + push_upper, primal)
        ds = (push_slack - s.y - dy) * yielding
        return Direction(dx, jnp.concatenate([dx, -dx, ds]) * present, dy)

    first = direction(at.residual, partial(system.step, rows=search.rows, enough=enough))
    slope = (gradient * first.x).sum() - (pushes * first.gaps).sum()
    slope += jnp.where(search.restoring, (s.y * program.parts(first.gaps)[2]).sum(), 0)
    no = jnp.zeros((), bool)
    nothing = Found(at, first, jnp.zeros_like(slope), no, no, jnp.int32(0))
    along = lambda: search.along(at, first, slope, s.known, direction)
    return when(~estimating & jnp.isfinite(slope), along, nothing), slope


def _tested(search: Search, s: State, found: Found) -> State:
    """Give a warm start its multipliers, and accept it if they nearly balance the gradient."""
    step, gaps, present = found.direction, s.at.gaps, search.program.present
    z = jnp.where(present, (s.barrier - s.z * step.gaps) / gaps, 0)
    unit = jnp.concatenate([search.unit, search.unit, search.rows])
    pulling = jnp.minimum(z, 0) * unit / search.size
    misses = step.x / search.unit, s.at.residual / search.rows, pulling
    phase = jnp.where(largest(jnp.concatenate(misses)) <= _WARM, ARRIVED, STALLED)
    return s._replace(y=step.y, z=jnp.maximum(z, 0), phase=phase.astype(s.phase.dtype))


def _multipliers(search: Search, s: State, found: Found, sound: Array) -> tuple[Array, Array]:
    """The multipliers of the constraints and of the gaps, after the step."""
    at, new, barrier, step = s.at, found.point, s.barrier, found.direction
    estimating = s.phase <= ESTIMATING
    dz = jnp.where(search.program.present, (barrier - s.z * step.gaps) / at.gaps - s.z, 0)
    z = s.z + to_boundary(s.z, dz, search.share) * dz
    z = jnp.clip(z, barrier / new.gaps / _SPREAD, barrier / new.gaps * _SPREAD)
    tame = sound & (largest(step.y * search.rows) <= _WILD * search.size)
    length = jnp.where(found.accepted, found.length, 1)
    y = jnp.where(sound & ~estimating, s.y + step.y * length, s.y)
    return jnp.where(estimating & tame, step.y, y), z


def _after(job: Job, search: Search, s: State, found: Found, slope: Array) -> State:
    """Take the step, update the multipliers, and choose the next phase."""
    at, new, barrier, restoring = s.at, found.point, s.barrier, search.restoring
    sound, step, estimating = jnp.isfinite(slope), found.direction, s.phase <= ESTIMATING
    moving = sound & ~estimating
    y, z = _multipliers(search, s, found, sound)

    before, violation = search.violation(at), search.violation(new)
    worst = largest(new.residual / search.rows)
    eps, moved = search.eps, largest((new.x - at.x) / search.unit)
    wanted = jnp.where(restoring, 0, _CENTRED * barrier / search.size)
    feasible = worst <= jnp.clip(wanted, eps**0.6, job.tolerance.loose)
    wild = largest(y * search.rows) > _WILD * search.size
    resisted = (moved < _PUSH) | wild
    cut = (found.length < _CRAWL) & (moved < 1) | resisted & (violation > _RELAPSE * before)
    cut = jnp.where(feasible, moved <= job.tolerance.loose, cut)
    crawls = jnp.where(moving, (s.crawls + cut) * ((cut | wild) & ~restoring), s.crawls)
    stuck = moving & (~found.accepted | (crawls >= _CRAWLS))
    lost = stuck & ~restoring & ~feasible
    restored = moving & restoring & (feasible | (violation <= _RESTORED * s.suspended[1]))
    tiny = largest(step.x / search.unit) <= _NOISE * search.eps
    tiny &= largest(step.gaps / at.gaps) <= _PUSH
    # The Newton decrement measures a restoration's progress independently of scaling.
    flat = restoring & (-slope <= _CENTRED * barrier * jnp.maximum(search.program.present.sum(), 1))
    flat &= s.shift <= job.tolerance.loose
    settled = moving & ~lost & ~restored & (stuck | tiny & (feasible | restoring) | flat)

    raised = jnp.where(s.shift > 0, s.shift * _GROWTH, s.needed * _DECAY)
    raised = jnp.where(raised > 0, raised, _FIRST_SHIFT)
    phase = jnp.where(estimating, DESCENDING, s.phase)
    phase = jnp.where(lost, RESTORING, jnp.where(restored, ESTIMATING, phase))
    phase = jnp.where(~sound & (s.shift > _MOST_SHIFT), STALLED, phase)
    resumed = jnp.where(restored, s.suspended[0], barrier)
    barrier = jnp.where(lost, _FIRST_BARRIER * search.size * jnp.minimum(worst, 1) ** 2, resumed)
    return s._replace(
        at=new,
        y=y,
        z=jnp.where(lost, barrier / new.gaps, jnp.where(moving, z, s.z)),
        barrier=barrier,
        known=search.narrowed(s.known, at, found),
        shift=jnp.where(sound | estimating, 0, raised),
        needed=jnp.where(moving & (s.shift > 0), s.shift, s.needed),
        suspended=choose(lost, (s.barrier, jnp.minimum(before, violation)), s.suspended),
        settled=settled,
        crawls=crawls * ~stuck,
        steps=s.steps + moving,
        phase=phase.astype(s.phase.dtype),
    )
