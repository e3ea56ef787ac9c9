"""A primal-dual interior-point method. It only comes near enough to show the active set.

It follows Wächter and Biegler (2006), but in units taken from the problem, and with restoration as
a phase of the same loop. One turn factors one matrix; if that is indefinite, the next shifts it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fdiff._linalg.vector import Vector, nonzero
from fdiff._solve.methods.barrier import Program, System, largest, row_sizes
from fdiff._solve.methods.linesearch import Direction, Filter, Found, Point, Search, to_boundary
from fdiff._solve.task import Task
from fdiff._tracing.lanes import choose, when
from fdiff._tracing.mesh import iterate

# The phases, and the endings.
STARTING, ESTIMATING, DESCENDING, RESTORING = 0, 1, 2, 3
ARRIVED, INFEASIBLE, DIVERGED, NON_FINITE, STALLED = 4, 5, 6, 7, 8

# The share of its unit by which a start keeps off a bound, and the first barrier over the value's.
_PUSH, _FIRST_BARRIER = 1e-2, 1e-2
# A barrier problem is solved when its residuals are within this many times the barrier.
_CENTRED = 10
# The barrier then falls by its own square root, but by a factor between these.
_SLOWEST, _FASTEST = 0.2, 0.01
# The least share of a gap that a step may close.
_TO_BOUNDARY = 0.99
# The first shift that corrects the inertia, its growth and decay, and the most that can help.
_FIRST_SHIFT, _GROWTH, _DECAY, _MOST_SHIFT = 1e-3, 8.0, 1 / 3, 1e12
# A multiplier stays within this factor of the barrier over its gap. An estimate above the second
# number, in units, comes from nearly dependent constraints and is dropped.
_SPREAD, _WILD = 1e10, 1e3
# So many steps in a row that are cut to less than this share begin a restoration.
_CRAWLS, _CRAWL = 6, 0.02
# It ends at this share of the violation, and no later step may go back beyond the second.
_RESTORED, _RELAPSE = 0.3, 0.9
# It gives up when its barrier is this share of the squared violation.
_CERTAIN = 1e-4
# The roundings that a residual is allowed.
_NOISE = 30


class Units(NamedTuple):
    # Of the unknowns at the start, of the constraints, of the value, and of that at the start.
    base: Array
    rows: Array
    size: Array
    first: Array


class State(NamedTuple):
    at: Point
    y: Array
    z: Array
    units: Units
    barrier: Array
    # The gaps and their multipliers before the barrier last fell.
    earlier: tuple[Array, Array]
    known: Filter
    # The shift to try, and the last one that was needed.
    shift: Array
    needed: Array
    # The barrier and the violation at which restoration began.
    suspended: tuple[Array, Array]
    # Whether the last step showed that this barrier problem is solved as far as it can be.
    settled: Array
    crawls: Array
    steps: Array
    phase: Array

    @property
    def unit(self) -> Array:
        return jnp.maximum(jnp.abs(self.at.x), self.units.base)

    @property
    def active(self) -> Array:
        """Tapia's test: which gaps fall with the barrier while their multipliers stay."""
        gaps, z = self.earlier
        return jnp.abs(jnp.log(self.z / z)) < jnp.log(gaps / self.at.gaps)


def begin(program: Program, x: Array, steps: Array) -> State:
    lower, upper, width = program.lower, program.upper, program.upper - program.lower
    x = jnp.clip(x, lower, upper)
    base = jnp.where(x != 0, jnp.abs(x), jnp.where((width > 0) & (width < jnp.inf), width, 1))
    push = _PUSH * jnp.minimum(base, width)
    x = jnp.clip(x, lower + push, upper - push)
    zero, rows = jnp.zeros((), x.dtype), jnp.ones(program.slack.size, x.dtype)
    gaps = jnp.where(program.present, jnp.concatenate([x - lower, upper - x, rows]), 1)
    at, units = Point(x, gaps, zero, rows * 0), Units(base, rows, zero + 1, zero + 1)
    progress = Filter.empty(zero), zero, zero, (zero, zero), zero > 0, jnp.int32(0)
    return State(
        at, rows * 0, gaps, units, zero, (gaps, gaps), *progress, steps, jnp.int32(STARTING)
    )


def run(task: Task, program: Program, start: State, level: Array) -> State:
    """Until the barrier is below `level`, in units of the value."""
    live = lambda s: (s.phase < ARRIVED) & (s.steps < task.max_steps)
    return iterate(live, lambda s: _turn(task, program, level, live(s), s), start)


def _turn(task: Task, program: Program, level: Array, live: Array, s: State) -> State:
    eps, present, x, unit = task.tolerance.eps, program.present, s.at.x, s.unit
    starting, estimating, restoring = (
        s.phase == STARTING,
        s.phase <= ESTIMATING,
        s.phase == RESTORING,
    )
    c, forward, backward = program.jacobian(x)
    # A row without a slope has only its value to go by.
    sizes = row_sizes(forward, unit)
    sizes = nonzero(jnp.where(sizes > eps * jnp.abs(c), sizes, jnp.abs(c)))
    rows = jnp.where(starting, sizes, s.units.rows)
    below, above, slack = program.parts(s.at.gaps)
    slack = jnp.where(starting & program.slack, jnp.maximum(jnp.abs(c), _PUSH * rows), slack)
    gaps, r = jnp.concatenate([below, above, slack]), c + slack * program.slack

    y = jnp.where(program.slack, program.parts(s.z)[2], s.y)
    y = jnp.where(restoring, r / rows * (s.units.size / rows), jnp.where(estimating, 0, y))
    pull, hessian, value = program.hessian(x, (~restoring).astype(x.dtype), y)
    pull = jnp.where(program.fixed, 0, pull)
    gradient = jnp.where(restoring, pull, pull - backward(y))
    bend = hessian(unit * Vector([x]).scattered().leaves[0] * ~program.fixed)
    size = largest(jnp.where(program.fixed, 0, (jnp.abs(gradient) + jnp.abs(bend)) * unit))
    finite = jnp.isfinite(size + value + largest(r))
    first = jnp.where(starting, nonzero(size), s.units.first)
    size = jnp.where(restoring, s.units.size, jnp.maximum(size, first * eps**2))
    size = jnp.where(starting, first, size)
    barrier = jnp.where(starting, _FIRST_BARRIER * size, s.barrier)
    z = jnp.where(estimating, barrier / gaps, s.z)
    at = Point(x, gaps, jnp.where(starting, value, s.at.objective), r)

    # Where the value flattens out, as for a constant, its unit at the start still sets an end.
    scale, violation = jnp.maximum(size, first * eps**0.5), largest(r / rows)
    on_lower, on_upper, _ = program.parts(z * present)
    dual = largest((pull - on_lower + on_upper) * unit)
    error = jnp.maximum(dual, largest((gaps * z - barrier) * present))
    centred = jnp.maximum(error, violation * scale) <= _CENTRED * barrier + _NOISE * eps * size
    solved = ~estimating & (s.settled | centred & ~restoring)
    arrived = solved & ~restoring & (barrier <= level * scale)
    least = _CERTAIN * size * jnp.minimum(violation, 1) ** 2
    infeasible = solved & restoring & (barrier <= least)
    far = (largest(x / s.units.base) > eps**-2) | ~starting & (size > first * eps**-3)
    far &= ~restoring & (violation <= task.tolerance.near)
    ending = jnp.select(
        [far, ~finite, arrived, infeasible], [DIVERGED, NON_FINITE, ARRIVED, INFEASIBLE]
    )
    falls = solved & (ending == 0)
    factor = jnp.where(restoring, _FASTEST, jnp.clip(jnp.sqrt(barrier / scale), _FASTEST, _SLOWEST))
    barrier = jnp.where(falls, barrier * factor, barrier)
    anew = falls & ~restoring | estimating
    rows = jnp.where(anew & (s.phase != ESTIMATING), sizes, rows)

    share = jnp.clip(1 - barrier / scale, _TO_BOUNDARY, 1 - eps**0.5)
    search = Search(program, unit, rows, size, barrier, restoring, share, eps)
    known = Filter.empty(search.violation(at))
    known = choose(s.phase == ESTIMATING, known._replace(ceiling=_RELAPSE * s.suspended[1]), known)
    s = s._replace(
        at=at,
        y=y,
        z=z,
        units=Units(s.units.base, rows, size, first),
        barrier=barrier,
        earlier=choose(anew, (gaps, z), s.earlier),
        known=choose(anew, known, s.known),
        settled=s.settled & ~solved,
        phase=jnp.where(ending > 0, ending, s.phase).astype(s.phase.dtype),
    )
    task.progress(s.steps, Vector([dual, violation]))

    def stepped() -> State:
        found, slope = _search(search, s, estimating, pull, gradient, hessian, forward, backward)
        return _after(task, search, s, estimating, found, slope)

    return when(live & (ending == 0), stepped, s)


def _search(search, s, estimating, pull, gradient, hessian, forward, backward):
    """The step, and the slope of the barrier problem's value along it.

    To estimate multipliers, the Hessian is one in units and the constraints count as met.
    """
    program, at, barrier, size = search.program, s.at, search.barrier, search.size
    present, shift = program.present, jnp.where(estimating, 1, s.shift)
    stiff_lower, stiff_upper, stiff_slack = program.parts(s.z / at.gaps * present)
    push_lower, push_upper, push_slack = program.parts(barrier / at.gaps * present)
    proximal = jnp.where(search.restoring, 1, program.softness) * search.rows * (search.rows / size)
    yielding = jnp.where(program.slack, 1 / stiff_slack, 0)
    give = proximal + yielding
    condensed = lambda v: jnp.where(estimating, 0, hessian(v)) + backward(forward(v) / give)
    diagonal = stiff_lower + stiff_upper + shift * size / search.unit / search.unit
    inverse = program.inverse(condensed, diagonal, program.fixed, search.unit / size**0.5)
    system = System(inverse, forward, backward, proximal, give)
    passive = estimating | search.restoring
    enough = jnp.where(passive, jnp.inf, jnp.maximum(barrier / size, _NOISE * search.eps))

    def direction(residual: Array) -> Direction:
        primal = jnp.where(passive, 0, residual) + (push_slack - s.y) * yielding
        dx, dy = system.step(pull - push_lower + push_upper, primal, search.rows, enough)
        ds = (push_slack - s.y - dy) * yielding
        return Direction(dx, jnp.concatenate([dx, -dx, ds]) * present, dy)

    first = direction(at.residual)
    slope = (gradient * first.x).sum() - barrier * (first.gaps / at.gaps).sum()
    slope += jnp.where(search.restoring, (s.y * program.parts(first.gaps)[2]).sum(), 0)
    no = jnp.zeros((), bool)
    nothing = Found(at, first, jnp.zeros_like(slope), no, no, jnp.int32(0))
    along = lambda: search.along(at, first, slope, s.known, direction)
    return when(~estimating & jnp.isfinite(slope), along, nothing), slope


def _after(
    task: Task, search: Search, s: State, estimating: Array, found: Found, slope: Array
) -> State:
    """With the step taken, the multipliers moved, and the next phase chosen."""
    at, new, barrier, restoring = s.at, found.point, s.barrier, search.restoring
    sound, step = jnp.isfinite(slope), found.direction
    moving = sound & ~estimating
    dz = jnp.where(search.program.present, (barrier - s.z * step.gaps) / at.gaps - s.z, 0)
    z = s.z + to_boundary(s.z, dz, search.share) * dz
    z = jnp.clip(z, barrier / new.gaps / _SPREAD, barrier / new.gaps * _SPREAD)
    tame = sound & (largest(step.y * search.rows) <= _WILD * search.size)
    y = jnp.where(moving, s.y + step.y * jnp.where(found.accepted, found.length, 1), s.y)
    y = jnp.where(estimating & tame, step.y, y)

    before, violation = search.violation(at), search.violation(new)
    worst = largest(new.residual / search.rows)
    feasible = worst <= task.tolerance.loose
    cut = (found.length < _CRAWL) & (largest((new.x - at.x) / search.unit) < 1)
    crawls = jnp.where(moving, (s.crawls + 1) * (cut & ~feasible & ~restoring), s.crawls)
    lost = moving & ~restoring & ~feasible & (~found.accepted | (crawls >= _CRAWLS))
    restored = moving & restoring & (feasible | (violation <= _RESTORED * s.suspended[1]))
    tiny = largest(step.x / search.unit) <= _NOISE * search.eps
    tiny &= largest(step.gaps / at.gaps) <= _PUSH
    # Newton's decrement measures a restoration's progress in any units.
    flat = restoring & (-slope <= _CENTRED * barrier * jnp.maximum(search.program.present.sum(), 1))
    settled = moving & ~lost & ~restored & (~found.accepted | tiny & feasible | flat)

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
        crawls=crawls * ~lost,
        steps=s.steps + moving,
        phase=phase.astype(s.phase.dtype),
    )
