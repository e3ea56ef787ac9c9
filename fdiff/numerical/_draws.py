"""Draws of the rounding error of a whole program, by the pass that the solvers' certificate uses.

A certificate asks how noisy a function is near one point. Here every operation counts, whether or
not it depends on the arguments, and an error follows the values wherever derivatives are cut off.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from fdiff._device.fusion import Chains
from fdiff._device.lanes import spread
from fdiff._errors import FdiffError
from fdiff._jaxpr.construct import Call, Construct
from fdiff._jaxpr.precision import PRODUCTS
from fdiff._jaxpr.rounding import (
    SUMS,
    Shaking,
    error_of,
    estimated,
    half_ulps,
    is_exact,
    length,
    pools,
    shake_p,
)
from fdiff._jaxpr.walker import (
    CALLBACKS,
    ELEMENTWISE,
    Rewriter,
    Walker,
    While,
    bind,
    by_platform,
    contains,
)
from fdiff._loop.counted import Repeat, RepeatTangent, Sweep, SweepTangent
from fdiff._loop.loop import Loop
from fdiff._taylor import taylor
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, is_closure, stage, struct
from fdiff._tracing.trees import is_concrete, is_inexact, is_real, split
from fdiff.numerical._jumps import (
    MARGIN,
    boxed,
    given,
    is_repeatable,
    jump,
    jumped,
    plain,
    ruled,
    unknown,
)

# The error of these is told from their result. Any other operation, such as a factorisation, is
# also taken to be exact for operands that are a rounding away.
_FORWARD = ELEMENTWISE | SUMS | CALLBACKS | {"bitcast_convert_type"}
# A product of two matrices adds its terms in turn, which loses so much more than other sums.
_IN_TURN = 1.5
# These mix a matrix's elements, so that each has the backward error of a typical row.
_ORTHOGONAL = {"eig", "eigh", "geqrf", "hessenberg", "qr", "schur", "svd", "tridiagonal"}
# The derivative of code with one of these may not be the sensitivity of its result.
_OPAQUE = CALLBACKS | {"bitcast_convert_type", "scan", "while"}
# Where the slope is infinite, an operand's error moves the result by at most this root of twice it.
_ROOTS = {**dict.fromkeys(["acos", "acosh", "asin", "sqrt"], lax.sqrt), "cbrt": lax.cbrt}
_ADDITIONS = {"add", "add_any", "sub"}
_POLES = {"div", "integer_pow", "log", "log2", "pow", "rsqrt"}
# These reach their limit at infinity too slowly for the largest number to stand in for it.
_VANISHING = {"atan2", "bessel_i0e", "bessel_i1e", "div", "pow", "rsqrt"}
# XLA's logarithm of the gamma function is a difference of terms about this large, or larger.
_LANCZOS = 10
# From this length on, the drift of a product of like terms outgrows the error of random ones.
_DRIFTING = 2048
# Any factor that changes every digit and cannot overflow.
_UNIT = 0.7
_COUNTED = Repeat | RepeatTangent | Sweep | SweepTangent
# Each operation that rounds becomes dozens, so XLA fuses no more than this many in a row.
_LONGEST_CHAIN = 8
# Any odd number with no pattern in its bits: that of the golden ratio.
_MIX = 0x9E3779B9


def draws(
    f: Closure, args: list[Any], narrowed: Sequence[bool], count: int, line: Any
) -> tuple[list[Array], list[str]]:
    """So many draws of the error of each floating result, and the user's lines that round.

    The `narrowed` arguments were rounded on their way in, as Python numbers are. Unless `line` is
    `None`, only the line with that index counts, or all if it is negative.
    """
    lines: dict[str, int] = {}
    consts, args = lax.stop_gradient((list(f.consts), args))

    def shaken(pool: Array) -> list[Array]:
        walker = _Whole(pool, line, lines)
        leaves = zip([*consts, *args], [*[False] * len(consts), *narrowed])
        typed = [walker.typed(x) if was or jax.typeof(x).weak_type else x for x, was in leaves]
        return split(list(map(plain, walker.run(f.program.jaxpr, typed))))[0]

    rows = pools(count, jnp.result_type(float))
    return jax.vmap(lambda row: jax.jvp(shaken, (rows[0] * 0,), (row,))[1])(rows), list(lines)


class _Inside(Shaking, Rewriter):
    """For the functions inside a construct. Its rule needs errors that are smooth and linear."""

    spares_data = False

    def __init__(self, pool: Array, line: Any, lines: dict[str, int]) -> None:
        super().__init__(pool)
        self.line, self.lines = line, lines

    def counts(self) -> Any:
        """Whether the current line's errors do."""
        index = self.lines.setdefault(self.site, len(self.lines))
        return True if self.line is None else (self.line < 0) | (self.line == index)

    def shake(self, y: Array, size: Callable, *operands: Array) -> Array:
        counted = lambda y, counts, *operands: jnp.where(counts, size(y, *operands), 0)
        return super().shake(y, counted, self.counts(), *operands)

    def rewritten(self, f: Closure) -> Closure:
        inside = _Inside(self.pool, self.line, self.lines)
        inside.stack, inside.used = self.stack, self.used
        shaken = Rewriter.rewritten(inside, f)
        self.used = inside.used
        return shaken

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Array]) -> list[Array]:
        outs = Rewriter.construct(self, eqn, call, values)

        def allowed(operands: list[Any], results: list[Any]) -> list[Any]:
            errors = call.construct.truncation(*call.unflatten(operands, results))
            return [None] * len(outs) if errors is None else call.out_tree.flatten_up_to(errors)

        operands, results = lax.stop_gradient((values, outs))
        errors = call.per_lane(allowed, operands, outs=(results,))
        outs = [y if e is None else self.shake(y, estimated, e) for y, e in zip(outs, errors)]
        return self.uncertain(call, outs)


class _Whole(_Inside):
    """For the program itself, whose tangents are never transposed and so need not be linear."""

    def __init__(self, pool: Array, line: Any, lines: dict[str, int]) -> None:
        super().__init__(pool, line, lines)
        self.chains = Chains(_LONGEST_CHAIN, lax.optimization_barrier)

    plain, settle = staticmethod(plain), staticmethod(boxed)  # type: ignore[assignment]

    def equation(self, eqn: JaxprEqn, values: list[Array]) -> list[Array]:
        outs, name = super().equation(eqn, values), eqn.primitive.name
        if name not in ELEMENTWISE and not is_exact(eqn):
            return outs
        cut = partial(self.chains.extended, values, not is_exact(eqn))
        return [y if is_concrete(y) else cut(y) for y in outs]

    def shake(
        self, y: Array, size: Callable, *operands: Array, keyed: bool = False, infinite: Any = None
    ) -> Array:
        """If `keyed`, equal operands give equal errors. `infinite` is a rule like `_overflow`."""
        if not is_inexact(y):
            return y
        self.used = salt = self.used + 1

        def rule(primals: tuple, tangents: tuple) -> Array:
            y, _, counts, turn, *xs = map(jnp.asarray, primals)
            places = turn * y.size + lax.iota(np.int32, y.size).reshape(y.shape)
            noise = partial(_noise, tangents[1], xs if keyed else [places])
            sizes, dy = jnp.where(counts, size(y, *xs), 0), ad.instantiate_zeros(tangents[0])
            u = noise(salt) + 1j * noise(-salt) if jnp.iscomplexobj(y) else noise(salt)
            bound = infinite(y, dy, xs, given(tangents[4:])) if infinite else abs(dy) + 1
            return jnp.where(jnp.isfinite(y), dy + u.astype(y.dtype) * sizes.astype(y.dtype), bound)

        return shake_p.bind(y, self.pool, self.counts(), self.state, *operands, rule=rule)

    def nearby(self, x: Any, mixes: bool = False) -> Any:
        """An operand, a rounding away."""
        exact_or_nan = lambda y, dy, *_: jnp.where(dy == 0, dy, jnp.nan)
        return self.shake(x, partial(_backward_error, mixes), infinite=exact_or_nan)

    def typed(self, x: Any) -> Any:
        """A number that was given its dtype was rounded, unless it is as short as 0.5 or 100."""
        size = lambda x, _: jnp.where(_is_short(x), 0, half_ulps(1, x))
        return self.shake(x, size, x, keyed=True, infinite=lambda *_: 0) if is_real(x) else x

    def literal(self, literal: Literal) -> Any:
        x = literal.val
        if not is_real(x) or np.ndim(x):
            return x
        with jax.ensure_compile_time_eval():
            exact = _is_short(np.asarray(x, struct(literal.aval).dtype))
        return x if exact else self.typed(x)

    def default(self, eqn: JaxprEqn, values: list[Array]) -> list[Array]:
        name = eqn.primitive.name
        if name == "stop_gradient":
            return values
        if name == "custom_vmap_call":  # Its rule would take the draws for lanes.
            return self.run(eqn.params["call"], values)
        if name == "cond":
            run = lambda branch: self._from(self.state, branch, values[1:])[1]
            return by_platform(eqn, eqn.params["branches"], run)
        return jumped(self.pool, eqn, values, self._rounded(eqn, list(map(plain, values))))

    def _rounded(self, eqn: JaxprEqn, values: list[Array]) -> list[Array]:
        name = eqn.primitive.name
        if not any(is_inexact(out.aval) for out in eqn.outvars):
            return bind(eqn, lax.stop_gradient(values))
        if name in ELEMENTWISE and all(is_real(x.aval) for x in (*eqn.invars, *eqn.outvars)):
            return [self._elementwise(eqn, values)]
        if name == "convert_element_type" and jnp.result_type(values[0]).kind in "iu":
            size = lambda y, _: half_ulps(1, y) * (abs(y) >= 2 / float(jnp.finfo(y.dtype).eps))
            return [self.shake(bind(eqn, values)[0], size, *values, keyed=True)]
        if name in _LONG_SUMS:
            return [self.shake(bind(eqn, values)[0], partial(_LONG_SUMS[name], eqn), *values)]
        if name in ("pallas_call", "shard_map"):
            raise FdiffError(
                f"rounding errors cannot be followed through the {name} at {self.site}.\n"
                "Estimate them for the function inside it."
            )
        if not (is_exact(eqn) or name in _FORWARD):
            values = [self.nearby(x, name in _ORTHOGONAL) for x in values]
        return super().default(eqn, values)

    def _elementwise(self, eqn: JaxprEqn, values: list[Array]) -> Array:
        name = eqn.primitive.name
        # JAX's slope in an exponent is NaN for a negative base.
        (y,) = bind(eqn, [values[0], lax.stop_gradient(values[1])] if name == "pow" else values)
        if name in _BEYOND_SLOPES:
            y = ruled(self.pool, partial(_BEYOND_SLOPES[name], eqn), y, *values)
        if name in _VANISHING or eqn.params.get("y", 0) < 0:
            y = ruled(self.pool, partial(_vanished, eqn), y, *values)
        if is_exact(eqn):
            return y
        if name in _ADDITIONS:
            # The error of a sum is known, and in a long one it may have the same sign at each step.
            # The whole of it could cancel the noise beside it.
            biased = lambda y, dy, xs, _: dy + jnp.where(xs[0], _lost(eqn, y, *xs[1:3]) * 0.75, 0)
            y = ruled(self.pool, biased, y, self.counts(), *values, self.pool)
        size = partial(_sum_error if name in _ADDITIONS else _function_error, eqn)
        return self.shake(y, size, *values, keyed=True, infinite=partial(_overflow, name))

    def custom(self, eqn: JaxprEqn, body: Any, values: list[Array]) -> list[Array]:
        """Errors follow the code, whatever its rule says. Past a search, only the rule knows."""
        code = compat.opened(body)[0]
        if not contains(code, _OPAQUE):
            return self.run(body, values)
        still = lax.stop_gradient(values)
        outs = self.default(eqn, still) if contains(code, CALLBACKS) else self.run(body, still)

        def carried(k: int, y: Array, dy: Array, xs: list, dxs: list) -> Array:
            return dy + taylor(lambda xs: bind(eqn, xs)[k], 1)(xs, dxs)[1]

        moved = lambda k, y: ruled(self.pool, partial(carried, k), y, *map(plain, values))
        outs = [moved(k, y) if is_inexact(y) else y for k, y in enumerate(outs)]
        return unknown(self.pool, values, outs)

    hidden = custom

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Array]) -> list[Array]:
        if isinstance(call.construct, Loop | _COUNTED) or type(call.construct).jvp is Construct.jvp:
            code = stage(call.run, *(operands := list(map(plain, values))))
            if isinstance(call.construct, _COUNTED):  # Their count steers which states they keep.
                outs = self.run(code.program.jaxpr, [*code.consts, *operands])
                return jumped(self.pool, eqn, values, outs)
            return self.run(code.program.jaxpr, [*code.consts, *values])
        # A function of a matrix, say, is exact for one that is a rounding away.
        nearby = lambda x: x if is_closure(x) else self.nearby(x)
        args = jax.tree.map(nearby, call.in_tree.unflatten(map(plain, values)), is_leaf=is_closure)
        return unknown(self.pool, values, super().construct(eqn, call, jax.tree.leaves(args)))

    def cond(self, eqn: JaxprEqn, branches: Any, index: Any, values: list[Any]) -> list[Any]:
        return unknown(self.pool, [index], super().cond(eqn, branches, index, values))

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Callable = lax.while_loop) -> list[Any]:
        """Where the test is in doubt, so is the step that follows it, even after the last."""

        def doubted(last: bool, state: Any, before: list, ys: list, others: list) -> list:
            _, (going,) = self._from(state, loop.cond, [*loop.cond_consts, *before])
            others = lax.stop_gradient(list(map(plain, others)))
            rule = partial(_one_step, last)
            return [ruled(self.pool, rule, y, going, other) for y, other in zip(ys, others)]

        def step(body: Callable, carry: tuple) -> tuple:
            state, outs = body(carry)
            return state, doubted(False, state, carry[1], outs, carry[1])

        ys = super().loop(eqn, loop, lambda cond, body, x: while_loop(cond, partial(step, body), x))
        if not is_repeatable(eqn):
            return unknown(self.pool, self.run(loop.cond, [*loop.cond_consts, *ys]), ys)
        operands = lax.stop_gradient(list(map(plain, [*loop.body_consts, *ys])))
        return doubted(True, self.state, ys, ys, Walker().run(loop.body, operands))


def _is_short(x: Any) -> Any:
    """Whether it needs no more than half the digits of its dtype."""
    limits = jnp.finfo(jnp.result_type(x))
    return lax.reduce_precision(x, limits.nexp, limits.nmant // 2) == x


def _noise(pool: Array, keys: list[Any], salt: int) -> Array:
    """Numbers of either sign and of magnitude 1/2 to 2: a hash of the keys, for each draw.

    In a narrower range, two errors of one size would too often cancel in every draw.
    """
    bits: Any = np.uint32(salt * _MIX % 2**32)
    for word in (word for key in keys for word in _words(key)):
        bits = (bits ^ word) * np.uint32(_MIX)
    (seed,) = _words(pool[0].astype(np.float32))
    bits = (bits ^ (bits >> 15)) * (seed * np.uint32(_MIX) | 1)
    sign_and_digits, half = np.uint32(0x80FF_FFFF), np.float32(0.5).view(np.uint32)
    return lax.bitcast_convert_type(bits & sign_and_digits | half, np.float32)


def _words(x: Any) -> list[Array]:
    """32-bit words that tell numbers apart. Not every device can give the bits of a float64."""
    x, parts = jnp.asarray(x), []
    if x.dtype == np.float64:
        parts = [(x - lax.reduce_precision(x, 11, 23)) / x]
    narrow = lambda x: x.astype(np.float32 if is_inexact(x) else np.int32)
    return [lax.bitcast_convert_type(narrow(part), np.uint32) for part in (x, *parts)]


def _backward_error(mixes: bool, x: Array) -> Array:
    row = abs(x).mean((-2, -1), keepdims=True) * x.shape[-1] ** 0.5 if mixes and x.ndim > 1 else 0
    return half_ulps(2, abs(x) + row)


def _product_error(eqn: JaxprEqn, y: Array, a: Array, b: Array) -> Array:
    size = _IN_TURN * error_of(eqn, y, a, b)
    if length(eqn) < _DRIFTING:
        return size
    # Like terms all round one way. The same product in other units shows how far that goes.
    return jnp.maximum(size, 2 * abs(y - bind(eqn, [a * _UNIT, b])[0] / _UNIT))


def _running_error(eqn: JaxprEqn, y: Array, x: Array) -> Array:
    """Terms of either sign leave partial sums of about the root of their squares."""
    (total,), (n,) = bind(eqn, [abs(x)]), bind(eqn, [jnp.ones_like(x.real)])
    return half_ulps(3, abs(y) + total * lax.rsqrt(n))


def _scattered_error(eqn: JaxprEqn, y: Array, x: Array, indices: Array, updates: Array) -> Array:
    """Its terms are added in turn, and like ones all round one way. Most elements may get none."""
    wide, layout = jnp.promote_types(y.dtype, np.float32), eqn.params["dimension_numbers"]
    summed = lambda terms: lax.scatter_add(
        jnp.zeros_like(x, terms.dtype), indices, terms, layout, mode=eqn.params["mode"]
    )
    n, terms = summed(jnp.ones_like(updates, np.int32)).astype(wide), updates.astype(wide)
    # What the terms exceed their computed mean by adds up to the error, and loses little itself.
    (means,) = jax.linear_transpose(summed, terms)((y.astype(wide) - x) / jnp.maximum(n, 1))
    typical = jnp.minimum(n.real, 1) * error_of(eqn, y, x, indices, updates)
    return typical + abs(summed(terms - means))


def _function_error(eqn: JaxprEqn, y: Array, *xs: Array) -> Array:
    name, size = eqn.primitive.name, error_of(eqn, y)
    if name in ("div", "mul"):  # A zero factor leaves nothing to underflow.
        return jnp.where((xs[0] == 0) | (xs[1] == 0), 0, size)
    if name == "integer_pow":  # Each squaring doubles the error so far.
        return size * max(abs(eqn.params["y"]) / 4, 1)
    return size + half_ulps(1, _INNER[name](y, *xs)) if name in _INNER else size


def _incomplete(y: Array, is_direct: Array, *logarithms: Array) -> Array:
    """It is the exponential of a sum of logarithms that cancel, or one minus that."""
    total = sum(_LANCZOS + jnp.nan_to_num(abs(x), posinf=0) for x in logarithms)
    return total * jnp.where(is_direct, y, 1 - y)


def _gamma(upper: bool, y: Array, a: Array, x: Array) -> Array:
    return _incomplete(y, (x > jnp.maximum(a, 1)) == upper, a * jnp.log(x), x, lax.lgamma(a))


def _beta(y: Array, a: Array, b: Array, x: Array) -> Array:
    logarithms = a * jnp.log(x), b * jnp.log1p(-x), *map(lax.lgamma, (a, b, a + b))
    return _incomplete(y, x < (a + 1) / (a + b + 2), *logarithms)


def _sum_error(eqn: JaxprEqn, y: Array, a: Array, b: Array) -> Array:
    return jnp.where(_lost(eqn, y, a, b) == 0, 0, error_of(eqn, y))


def _lost(eqn: JaxprEqn, y: Array, a: Array, b: Array) -> Array:
    """What a sum or difference `y` is off by, exactly (Dekker's Fast2Sum)."""
    b, ordered = -b if eqn.primitive.name == "sub" else b, jnp.abs(a) > jnp.abs(b)
    return (y - jnp.where(ordered, a, b)) - jnp.where(ordered, b, a)


def _overflow(name: str, y: Array, dy: Array, xs: list, dxs: list) -> Array:
    """In place of an error, an infinite `y` carries the least size that it may truly have.

    That is NaN if it is unknown, and zero for a true infinity, such as a mask or an exact pole.
    """
    causes = [~jnp.isfinite(x) | (name in _POLES) & (x == 0) for x in xs]
    carried = sum(jnp.where(c, abs(dx), 0) for c, dx in zip(causes, dxs) if dx is not None)
    bound = carried if name in _ADDITIONS else jnp.where(carried == 0, 0, jnp.nan)
    return jnp.where(reduce(or_, causes), bound, float(jnp.finfo(y.dtype).max)).astype(y.dtype)


def _vanished(eqn: JaxprEqn, y: Array, dy: Array, xs: list, dxs: list) -> Array:
    """A quotient by what has overflowed is bounded. The others' errors are unknown."""
    bound: Any = jnp.nan
    if eqn.primitive.name == "div" and dxs[1] is not None:
        limits = jnp.finfo(y.dtype)
        bound = jnp.where(abs(dxs[1]) >= limits.max, xs[0] * limits.tiny, jnp.nan)
    over = [jnp.isinf(x) & (dx != 0) for x, dx in zip(xs, dxs) if dx is not None]
    return jnp.where(reduce(or_, over), bound, dy)


def _one_step(last: bool, y: Array, dy: Array, xs: list, dxs: list) -> Array:
    """Steps too many add up. One too few, after the `last`, must not cancel them."""
    if dxs[0] is None:
        return dy
    step = jnp.where(spread(dxs[0] != 0, y), jump(y, xs[1]), 0)
    return jnp.where(abs(step) <= abs(dy), dy, step + 0 * dy) if last else dy + step


def _second_order(eqn: JaxprEqn, y: Array, dy: Array, xs: list, dxs: list) -> Array:
    """A product of factors that have cancelled to zero has no slope."""
    if any(dx is None for dx in dxs) or eqn.params.get("y", 2) < 2:
        return dy
    return dy + bind(eqn, dxs)[0]


def _near_tie(eqn: JaxprEqn, y: Array, dy: Array, xs: list, dxs: list) -> Array:
    """Without rounding, the other operand of a maximum might have won."""
    moving = [dx for dx in dxs if dx is not None]
    larger = reduce(lambda a, b: jnp.where(abs(a) > abs(b), a, b), moving)
    return jnp.where(abs(xs[0] - xs[1]) < abs(larger), larger, dy)


def _near_wrap(eqn: JaxprEqn, y: Array, dy: Array, xs: list, dxs: list) -> Array:
    nearest = jnp.where(abs(xs[0]) < abs(xs[1]) / 2, jnp.inf, abs(y))
    return jnp.where(jnp.minimum(nearest, abs(xs[1]) - abs(y)) < MARGIN * abs(dy), xs[1], dy)


def _steep(eqn: JaxprEqn, y: Array, dy: Array, xs: list, dxs: list) -> Array:
    most = _ROOTS[eqn.primitive.name](2 * abs(dxs[0]))
    return jnp.where(abs(dy) <= most, dy, most)


def _power(eqn: JaxprEqn, y: Array, dy: Array, xs: list, dxs: list) -> Array:
    (x, p), (dx, dp) = xs, dxs
    if dx is not None:
        dy = jnp.where((x == 0) & (p > 0), abs(dx) ** p, dy)
    return dy if dp is None else dy + y * jnp.log(jnp.where(x == 0, 1, abs(x))) * dp


# Primitive -> the size of its own error, where that of a typical sum would be far off.
_LONG_SUMS: dict[str, Callable] = {
    **dict.fromkeys(PRODUCTS, _product_error),
    "cumsum": _running_error,
    "scatter-add": _scattered_error,
}
# Primitive -> the size of what XLA rounds on the way to its result `y`, if that can be far larger.
_INNER: dict[str, Callable] = {
    **dict.fromkeys(["cosh", "exp2", "sinh"], lambda y, x: x * y),
    "digamma": lambda y, x: _LANCZOS + 0 * y,
    "erf_inv": lambda y, x: x * jnp.exp(y * y) / 2,
    "erfc": lambda y, x: jnp.maximum(x, 0) * y * x,
    "igamma": partial(_gamma, False),
    "igammac": partial(_gamma, True),
    "lgamma": lambda y, x: _LANCZOS + lax.lgamma(1 - jnp.minimum(x, 0)),
    "polygamma": lambda y, n, x: (_LANCZOS + 2 * lax.lgamma(n + 1)) * y,
    "regularized_incomplete_beta": _beta,
}
# Primitive -> its result's error, where an operand's may reach a special point.
_BEYOND_SLOPES: dict[str, Callable] = {
    **dict.fromkeys(["integer_pow", "mul", "square"], _second_order),
    **dict.fromkeys(["max", "min"], _near_tie),
    **dict.fromkeys(_ROOTS, _steep),
    "pow": _power,
    "rem": _near_wrap,
}
