"""A plan holds all that depends on the program alone: the pattern and the passes that fill it."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from scipy import sparse

from fdiff._compile import Construct
from fdiff._errors import NotDifferentiableError
from fdiff._jaxpr.construct import Call
from fdiff._jaxpr.fingerprint import Fingerprint
from fdiff._jaxpr.walker import contains
from fdiff._sparse.colouring import Sweep, coordinates, sweeps
from fdiff._sparse.constants import is_numeric, unstaged
from fdiff._sparse.pattern import pattern_of
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.refusals import restated
from fdiff._tracing.trees import PyTree

# Passes run side by side until their seeds or results have this many elements.
_ELEMENTS_AT_ONCE = 1 << 23
_ELEMENTS_FOLDED = 1 << 20
_CAPACITY = 8
_recent: dict[Hashable, tuple["Plan | None"]] = {}

Leaves = list[Any]


class Plan:
    """The pattern of a Jacobian and its colouring. Plans that do the same work are equal."""

    def __init__(self, pattern: sparse.csr_array, passes: list[Sweep]) -> None:
        self.pattern, self.sweeps = pattern, passes

    @cached_property
    def indices(self) -> np.ndarray:
        """The row and column of each entry, in row-major order."""
        return np.stack(coordinates(self.pattern), axis=1)

    @cached_property
    def _key(self) -> Hashable:
        modes = tuple(sweep.mode for sweep in self.sweeps)
        arrays = [self.pattern.indptr, self.pattern.indices]
        return self.pattern.shape, modes, _digest(arrays + [s.entries for s in self.sweeps])

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._key == other._key

    def values(self, f: Callable[[Leaves], Leaves], xs: Leaves, dtype: Any) -> jax.Array:
        """The entries of the Jacobian of `f` at `xs`, in row-major order."""
        return self.entries(lambda mode: _linear_map(mode, f, xs), dtype)

    def entries(self, linear_map: Callable[[str], tuple[Callable, Leaves]], dtype: Any) -> Any:
        """The same, given for each mode one pass, and arrays like those that it takes."""
        parts = [_fill(sweep, *linear_map(sweep.mode), dtype) for sweep in self.sweeps]
        if len(parts) < 2:
            return parts[0] if parts else jnp.zeros(0, dtype)
        order = np.argsort(np.concatenate([sweep.entries for sweep in self.sweeps]), kind="stable")
        return _take(jnp.concatenate(parts), order)


def _linear_map(mode: str, f: Callable, xs: Leaves) -> tuple[Callable, Leaves]:
    """One pass of this mode, and arrays like those that it takes."""
    if mode == "forward":
        return lambda dxs: jax.jvp(f, (xs,), (dxs,))[1], xs
    ys, pullback = jax.vjp(f, xs)
    return lambda dys: pullback(dys)[0], ys


def _take(array: jax.Array, places: Any) -> jax.Array:
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    places = places.astype(np.int32)[:, None]
    return lax.gather(array, places, numbers, (1,), mode="promise_in_bounds")


def _fill(sweep: Sweep, linear: Callable, like: Leaves, dtype: Any) -> jax.Array:
    """The entries that one sweep gives."""
    cuts = np.cumsum([x.size for x in like])[:-1]

    def one(seeded: jax.Array) -> jax.Array:
        seeds = [s.reshape(x.shape).astype(x.dtype) for s, x in zip(jnp.split(seeded, cuts), like)]
        return jnp.concatenate([y.astype(dtype).ravel() for y in linear(seeds)])

    def group(first: Any, passes: np.ndarray) -> jax.Array:
        colours = first + np.arange(width, dtype=np.int32)
        seeded = colours[:, None] == sweep.colours
        # From constant seeds XLA works out the linear part of the function while it compiles.
        # That speeds up each call, but takes seconds for large ones.
        is_small = width * longest <= _ELEMENTS_FOLDED
        results = jax.vmap(one)(seeded if is_small else lax.optimization_barrier(seeded))
        return _take(results.ravel(), passes * results.shape[1] + sweep.elements)

    longest = max(len(sweep.colours), int(sweep.elements.max()) + 1)
    width = min(sweep.size, max(_ELEMENTS_AT_ONCE // longest, 1))
    if width == sweep.size:
        return group(0, sweep.passes)

    def step(values: jax.Array, first: jax.Array) -> tuple[jax.Array, None]:
        new = group(first, sweep.passes % width)
        return jnp.where(sweep.passes // width * width == first, new, values), None

    firsts = np.arange(0, sweep.size, width, dtype=np.int32)
    return lax.scan(jax.checkpoint(step), jnp.zeros(len(sweep.entries), dtype), firsts)[0]


def _staged(who: str, mode: str, f: Closure) -> Closure:
    """A pass of `f(xs, data)`, as a function of that pair and the seeds."""
    xs, data = f.parameters

    def linear(point: tuple[Leaves, PyTree], seeds: Leaves) -> Leaves:
        return _linear_map(mode, lambda xs: f(xs, point[1]), point[0])[0](seeds)

    with restated(who):
        return stage(linear, (xs, data), xs if mode == "forward" else f.result)


def _some_pass(who: str, f: Closure) -> tuple[str, Closure]:
    """A forward pass, or a reverse pass if `f` has no other."""
    try:
        linear = _staged(who, "forward", f)
        # JAX refuses forward mode through a custom_vjp only when it comes to run it.
        if not contains(linear.program.jaxpr, {"custom_lin"}):
            return "forward", linear
    except NotDifferentiableError:
        pass
    return "reverse", _staged(who, "reverse", f)


def _shape(f: Closure) -> tuple[int, int]:
    count = lambda leaves: sum(math.prod(leaf.shape) for leaf in leaves)
    return count(f.result), count(f.parameters[0])


def _pattern(who: str, f: Closure, mode: str, linear: Closure) -> sparse.csr_array:
    if not all(_shape(f)):
        return sparse.csr_array(_shape(f), dtype=bool)
    pattern = pattern_of(who, linear)
    return pattern if mode == "forward" else pattern.T.tocsr()


def pattern_for(who: str, f: Closure) -> sparse.csr_array:
    """The pattern of `f(xs, data)` in `xs`. Both `xs` and the result are lists of real arrays."""
    return _pattern(who, f, *_some_pass(who, f))


def plan_for(who: str, f: Closure) -> Plan:
    """The plan for such a function. The last few are kept, by the program and its constants."""
    plan = plan_within(who, f, math.inf)
    assert plan is not None
    return plan


def plan_within(who: str, f: Closure, entries: float) -> Plan | None:
    """The same, or `None` for a pattern with more `entries`, which spares its colouring."""
    mode, linear = _some_pass(who, f)
    key = mode, entries, _key(linear)
    if (kept := _recent.pop(key, None)) is None:
        pattern = _pattern(who, f, mode, linear)
        kept = (_plan(who, f, mode, pattern) if pattern.nnz <= entries else None,)
    _recent[key] = kept
    for stale in list(_recent)[:-_CAPACITY]:
        _recent.pop(stale, None)
    return kept[0]


def _plan(who: str, f: Closure, mode: str, pattern: sparse.csr_array) -> Plan:
    def can_reverse() -> bool:
        try:
            _staged(who, "reverse", f)
        except (NotDifferentiableError, NotImplementedError):
            return False
        return True

    return Plan(pattern, sweeps(pattern, mode == "forward", can_reverse))


def _key(linear: Closure) -> Hashable:
    fingerprint = Fingerprint()
    call = Call(Construct(), jax.tree.structure((linear,)), None, ())
    code = fingerprint.call(call, depth=0, hoist=True)
    constants = [c.val if isinstance(c, Literal) else c for c in fingerprint.hoisted]
    constants = list(map(unstaged, [*constants, *linear.consts]))
    is_known = lambda c: not isinstance(c, jax.core.Tracer) and is_numeric(jax.typeof(c))
    return code, tuple(map(is_known, constants)), _digest(filter(is_known, constants))


def _digest(arrays: Iterable[Any]) -> bytes:
    digest = hashlib.blake2b()
    for array in map(partial(np.asarray, order="C"), arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()
