"""The integral and its derivatives, as constructs. Each derivative is an integral of its own."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from fdiff._compile import Construct
from fdiff._errors import ConvergenceError, NotDifferentiableError, Status
from fdiff._jaxpr.walker import at_each
from fdiff._ode.failures import SQRT_OF_ZERO
from fdiff._ode.problem import GRAZING
from fdiff._quad.adaptive import TORN, Outcome, integrate
from fdiff._quad.panels import Sample, Task
from fdiff._quad.segments import by_segments
from fdiff._switch.guard import OFFERED, SAMPLED, decided, may_decide, unlocated
from fdiff._tracing.closures import Closure, pruned, stage
from fdiff._tracing.packing import pack, unpack
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import is_finite, perturbed, push

# Status -> what happened, and what to try.
_CAUSES = {
    Status.MAX_STEPS: "it ran out of steps (max_steps={max_steps}), with an error of {error:.2g} "
    "in a value of {value:.6g}, mostly near x = {x:.6g}.\nIf it diverges there, or oscillates "
    "without end, it has no sum here. If f is singular there, list the place in points; otherwise "
    "raise max_steps or loosen rtol.",
    Status.STALLED: "rounding allows no finer steps near x = {x:.6g}, and leaves an error of "
    "{error:.2g} in a value of {value:.6g}.\nIt may diverge there. If not, list the place in "
    "points, shift x so that it lies at 0, loosen rtol or use float64.",
    Status.NON_FINITE: "it is not finite near x = {x:.6g}.\nIt may diverge there. Check the "
    "limits, and that f and any solve inside it are finite between them.",
}
_MOVING_END = (
    "\nIf f is singular at a limit or a point that moves, reverse mode needs f to close over that "
    "very value. Forward mode does not."
)
_ZERO_ROOT = "\nThe derivative of f must be finite too. " + SQRT_OF_ZERO

# A generic value of `u`, unlikely to be a special point of the integrand.
_PLACE = 0.707


class Settings(NamedTuple):
    max_steps: int
    roundoff: float


@dataclass(frozen=True)
class _Quadrature(Construct):
    settings: Settings
    # Once for the derivative, and once more for the speed of a switching function.
    differentiates = 2

    def sibling(self, kind: type, **fields: Any) -> Any:
        return kind(self.settings, site=self.site, **fields)

    def explained(self, subject: str, outcome: Outcome, hint: str = "") -> Exception:
        status, worst = Status(int(outcome.status)), outcome.error.argmax()
        figures = {"value": outcome.value[worst], "error": outcome.error[worst], "x": outcome.x}
        text = _CAUSES[status].format(max_steps=self.settings.max_steps, **figures)
        return ConvergenceError(f"quad at {self.site}: {subject} failed: {text}{hint}", status)


@dataclass(frozen=True)
class Integral(_Quadrature):
    """An `Outcome`. After a failure its value is the best that was found, with no derivative."""

    def is_nest(self, *args: Any) -> bool:
        return True

    def run(self, task: Task) -> Outcome:
        smooth = lambda task: integrate(task, *self.settings)
        return smooth(task) if task.search is None else by_segments(task, smooth)

    def result(self, task: Task) -> Outcome:
        values, x, *_ = task.sample.result
        count: Any = ShapeDtypeStruct((), jnp.int32)
        return Outcome(values, values, count, count, x, task.search and count)

    def truncation(self, args: tuple, outs: Outcome) -> Outcome:
        return jax.tree.map(lambda _: None, outs)._replace(value=outs.error)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Outcome, Outcome]:
        none = jax.tree.map(lambda _: None, outcome := self(*args))
        task, along = args[0], tangents[0].sample.consts
        if all(d is None for d in along):
            return outcome, none
        if not _is_subsumed(task):
            task = replace(task, live=task.live & (outcome.status == Status.CONVERGED))
        exact, live = self._by_limits(task, tangents[0].ends)
        task = replace(task, live=live, ends=None)
        # A jaxpr pass may change a closure's leaves, so the perturbed ones become arguments.
        sample = task.sample
        values, given, frame = perturbed(sample.consts, along)
        given_as = lambda u, side, values: Closure(sample.program, frame.fill(values))(u, side)
        opened = replace(task, sample=stage(given_as, *sample.parameters, values))
        change = self.sibling(Change)(opened, values, given)
        return outcome, none._replace(value=change if exact is None else change + exact)

    def _by_limits(self, task: Task, along: Any) -> tuple[Any, Array]:
        """If only the limits move, the derivative from `f` at them; and whether to integrate it.

        That is left for an `f` that is not finite there, as it cancels to noise where `f` is small.
        """
        moves = jax.tree.leaves
        if task.ends is None or moves((along.f, along.points)) or not moves(along.limits):
            return None, task.live
        f, _, limits, inside, sign = task.ends
        places, changes = zip(
            *((x, s * d) for x, s, d in zip(limits, (-1, 1), along.limits) if d is not None)
        )
        heights, finite = self.sibling(Heights)(f, jnp.stack(places), inside, task.live)
        return sum(sign * h * d for h, d in zip(heights, changes)), task.live & ~finite


@dataclass(frozen=True)
class Heights(_Quadrature):
    """`f` at the `places`, and if it is finite at all of them. If not, or at infinity, it is 0."""

    def run(self, f: Closure, places: Array, inside: Array, live: Array) -> tuple[Array, Array]:
        at = lambda f, used: at_each(f, jnp.where(used, places, inside), f)
        used = jnp.isfinite(places) & live
        finite = (jnp.isfinite(lax.stop_gradient(at(f, used))) | ~used[:, None]).all()
        return jnp.where((used & finite)[:, None], at(f, used & finite), 0), finite


@dataclass(frozen=True)
class Change(_Quadrature):
    """The tangent of an integral whose `sample` also takes `values`; or its transposed map."""

    transposed: bool = False

    def run(self, task: Task, values: list[Any], along: Any) -> Any:
        whole, scale = self._extended(task, values, along, [])
        outcome, size = self.sibling(Integral)(whole), task.sample.result.values.size
        accepted = self.sibling(Accepted, raises=False, subsumed=_is_subsumed(whole))
        found = scale * accepted(outcome)[size:]
        return unpack(found, values) if self.transposed else found

    def _extended(
        self, task: Task, values: list[Any], along: Any, sites: list[str]
    ) -> tuple[Task, Array]:
        """The task of the integrand and its derivative together, and the derivative's scale.

        The integrand makes the panels resolve features that its derivative does not show. The
        source lines of the guarded decisions are added to `sites`.
        """
        dtype = task.rtol.dtype
        largest = lax.stop_gradient(jnp.abs(pack(jax.tree.leaves(along), dtype)).max(initial=0))
        scale = jnp.where(largest == 0, 1, largest)
        along = jax.tree.map(lambda d: (d / scale).astype(d.dtype), along)

        def sample(u: Array, side: Array) -> Sample:
            at = lambda values: task.sample(u, side, values)
            if self.transposed:
                _, back, own = jax.vjp(lambda v: ((s := at(v)).values, s), values, has_aux=True)
                change = pack(back(along)[0], dtype)
            else:
                own, tangent = push(at, (values,), (along,))
                change = tangent.values
            return own._replace(values=jnp.append(own.values, change))

        with restated("quad"):
            both = stage(sample, *task.sample.parameters[:2])
        # `atol` is in the units of the value.
        atol = jnp.pad(task.atol, (0, both.result.values.size - task.atol.size))
        decide, point = None, task.sample.parameters[:2]
        if may_decide(task.sample.program.jaxpr):
            code = pruned(lambda *args: task.sample(*args).values, *point, values)
            hashed = lambda *point: decided(code, (*point, values), (False, False, True), sites)
            decide = lax.stop_gradient(pruned(hashed, *point))
        guard: Any = {"decide": decide if sites else None, "guarded": task.atol.size}
        return replace(task, sample=both, atol=atol, empty=jnp.bool(False), **guard), scale

    def result(self, task: Task, values: list[Any], along: Any) -> Any:
        like = lambda x: ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))
        return list(map(like, values)) if self.transposed else task.sample.result.values

    def transpose(self, args: tuple, cotangent: Any) -> Any:
        return self.sibling(Change, transposed=not self.transposed)(*args[:2], cotangent)

    def failed(self, args: tuple, outs: Any) -> Any:
        return is_finite(args[2]) & ~is_finite(outs)

    def error(self, args: tuple, outs: Any) -> Exception | None:
        (task, values, along), sites = args, list[str]()
        outcome = self.sibling(Integral)(self._extended(task, values, along, sites)[0])
        if not outcome.status:
            return None
        if outcome.status == GRAZING:
            return NotDifferentiableError(
                f"quad at {self.site}: a comparison in f barely reaches its threshold, so its "
                "switch moves too fast for the derivative to have any digits.\nIf f is continuous "
                "there, write it with maximum, minimum or abs. Otherwise use float64."
            )
        if outcome.status == TORN:
            return NotDifferentiableError(
                f"quad at {self.site}: f, or a lower derivative of it, jumps near x = "
                f"{outcome.x:.3g}, where the place or the limits move with a value being "
                f"differentiated, and {unlocated(sites)}, or list the place in points."
            )
        hint = _MOVING_END * self.transposed + _ZERO_ROOT * int(outcome.status == Status.NON_FINITE)
        return self.explained("the derivative's integral", outcome, hint)


@dataclass(frozen=True)
class Accepted(_Quadrature):
    """An outcome's value. After a failure it is NaN, and so are its derivatives."""

    subsumed: bool = False

    def run(self, outcome: Outcome) -> Array:
        return jnp.where(outcome.status == Status.CONVERGED, outcome.value, jnp.nan)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Array, Array | None]:
        value, change = self(*args), tangents[0].value
        if change is None or self.subsumed:
            return value, change
        failed = args[0].status != Status.CONVERGED
        return value, change * (1 + 0 * lax.stop_gradient(jnp.where(failed, value, 0)))

    def failed(self, args: tuple, outs: Array) -> Any:
        return args[0].status != Status.CONVERGED

    def error(self, args: tuple, outs: Array) -> Exception:
        return self.explained("the integral", args[0])


def _is_subsumed(task: Task) -> bool:
    """Whether this is a derivative's integral whose failure the next derivative would share.

    The next one includes this integrand, but not its guard against jumps. Without a guard it need
    not read this status, so a program that wants only the higher derivative compiles only that.
    """
    return bool(task.guarded) and task.decide is None


def typical(task: Task, number: int) -> tuple:
    """The arguments of `sample` at a generic point, which shows what holds on a whole side."""
    u, side = jnp.full((), _PLACE, task.rtol.dtype), jnp.int32(number)
    if task.search is None:
        return u, side
    return u, (side, task.search.whole(task.sample.parameters[1][1].edges.cells.shape[1]))


SAMPLED[Integral] = lambda args, _: args[0].sample(*typical(args[0], 0)).values
OFFERED[Integral] = lambda outcome: outcome.pattern
