"""Draws of the rounding error of a whole program, by the pass that the solvers' certificate uses.

A certificate asks how noisy a function is near one point. Here every operation counts, whether or
not it depends on the arguments, and an error follows the values wherever derivatives are cut off.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from fdiff._device.fusion import Chains
from fdiff._errors import FdiffError
from fdiff._jaxpr.construct import Call, Construct
from fdiff._jaxpr.precision import PRODUCTS
from fdiff._jaxpr.rounding import SUMS, Shaking, error_of, half_ulps, is_exact, pools, shake_p
from fdiff._jaxpr.walker import CALLBACKS, ELEMENTWISE, Rewriter, bind, by_platform, contains
from fdiff._loop.counted import Repeat, RepeatTangent, Sweep, SweepTangent
from fdiff._loop.loop import Loop
from fdiff._taylor import taylor
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, is_closure, stage, struct
from fdiff._tracing.trees import is_concrete, is_inexact, is_real, split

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
_LOOPS = Loop | Repeat | RepeatTangent | Sweep | SweepTangent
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
        given = [walker.typed(x) if was or jax.typeof(x).weak_type else x for x, was in leaves]
        return split(walker.run(f.program.jaxpr, given))[0]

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
        outs = [y if e is None else self.shake(y, lambda y, e: e, e) for y, e in zip(outs, errors)]
        return self.uncertain(call, outs)


class _Whole(_Inside):
    """For the program itself, whose tangents are never transposed and so need not be linear."""

    def __init__(self, pool: Array, line: Any, lines: dict[str, int]) -> None:
        super().__init__(pool, line, lines)
        self.chains = Chains(_LONGEST_CHAIN, lax.optimization_barrier)

    def equation(self, eqn: JaxprEqn, values: list[Array]) -> list[Array]:
        outs, name = super().equation(eqn, values), eqn.primitive.name
        if name not in ELEMENTWISE and not is_exact(eqn):
            return outs
        cut = partial(self.chains.extended, values, not is_exact(eqn))
        return [cut(y) if is_inexact(y) and not is_concrete(y) else y for y in outs]

    def shake(self, y: Array, size: Callable, *operands: Array, keys: tuple = ()) -> Array:
        """Equal `keys` give equal errors, as equal operands do. Without any, each has its own."""
        if not is_inexact(y):
            return y
        self.used = salt = self.used + 1
        count = len(operands)

        def rule(primals: tuple, tangents: tuple) -> Array:
            y, _, counts, turn, *rest = map(jnp.asarray, primals)
            places = turn * y.size + lax.iota(np.int32, y.size).reshape(y.shape)
            noise = partial(_noise, tangents[1], rest[count:] or [places])
            sizes = jnp.where(counts, size(y, *rest[:count]), 0)
            u = noise(salt) + 1j * noise(-salt) if jnp.iscomplexobj(y) else noise(salt)
            dy = ad.instantiate_zeros(tangents[0]) + u.astype(y.dtype) * sizes.astype(y.dtype)
            # An infinite mask, say, has no error, and zero times an infinite one would be NaN.
            return jnp.where(jnp.isfinite(y), dy, 0)

        return shake_p.bind(y, self.pool, self.counts(), self.state, *operands, *keys, rule=rule)

    def typed(self, x: Any) -> Any:
        """A number that was given its dtype was rounded, unless it is as short as 0.5 or 100."""
        size = lambda x: jnp.where(_is_short(x), 0, half_ulps(1, x))
        return self.shake(x, size, keys=(x,)) if is_real(x) else x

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
        if not any(is_inexact(out.aval) for out in eqn.outvars):
            return bind(eqn, lax.stop_gradient(values))
        if name in ELEMENTWISE and all(is_real(x.aval) for x in (*eqn.invars, *eqn.outvars)):
            return [self._elementwise(eqn, values)]
        if name == "convert_element_type" and jnp.result_type(values[0]).kind in "iu":
            size = lambda y: half_ulps(1, y) * (abs(y) >= 2 / float(jnp.finfo(y.dtype).eps))
            return [self.shake(bind(eqn, values)[0], size, keys=tuple(values))]
        if name in _LONG_SUMS:
            return [self.shake(bind(eqn, values)[0], partial(_LONG_SUMS[name], eqn), *values)]
        if name in ("pallas_call", "shard_map"):
            raise FdiffError(
                f"rounding errors cannot be followed through the {name} at {self.site}.\n"
                "Estimate them for the function inside it."
            )
        if not (is_exact(eqn) or name in _FORWARD):
            values = [self.shake(x, partial(_backward_error, name in _ORTHOGONAL)) for x in values]
        return super().default(eqn, values)

    def _elementwise(self, eqn: JaxprEqn, values: list[Array]) -> Array:
        name = eqn.primitive.name
        # JAX's slope in an exponent is NaN for a negative base.
        (y,) = bind(eqn, [values[0], lax.stop_gradient(values[1])] if name == "pow" else values)
        if name in _BEYOND_SLOPES:
            y = self._ruled(partial(_BEYOND_SLOPES[name], eqn), y, *values)
        if is_exact(eqn):
            return y
        if name not in ("add", "add_any", "sub"):
            return self.shake(y, partial(error_of, eqn), keys=tuple(values))
        # The error of a sum is known, and in a long one it may have the same sign at each step.
        # The whole of it could cancel the noise beside it.
        lost = partial(_lost, -1 if name == "sub" else 1)
        biased = lambda y, dy, xs, _: dy + jnp.where(xs[0], lost(y, *xs[1:]) / 2, 0)
        size = lambda y, a, b: jnp.where(lost(y, a, b) == 0, 0, error_of(eqn, y))
        y = self._ruled(biased, y, self.counts(), *values)
        return self.shake(y, size, *values, keys=tuple(values))

    def _ruled(self, rule: Callable, y: Array, *xs: Any) -> Array:
        """`y` with the tangent `rule(y, dy, xs, dxs)`, where `None` is an operand's zero."""

        def on_lists(primals: tuple, tangents: tuple) -> Array:
            dxs = [None if type(dx) is ad.Zero else dx for dx in tangents[2:]]
            return rule(primals[0], ad.instantiate_zeros(tangents[0]), primals[2:], dxs)

        return shake_p.bind(y, self.pool, *xs, rule=on_lists)

    def custom(self, eqn: JaxprEqn, body: Any, values: list[Array]) -> list[Array]:
        """Errors follow the code, whatever its rule says. Past a search, only the rule knows."""
        code = compat.opened(body)[0]
        if not contains(code, _OPAQUE):
            return self.run(body, values)
        still = lax.stop_gradient(values)
        outs = self.default(eqn, still) if contains(code, CALLBACKS) else self.run(body, still)

        def carried(k: int, y: Array, dy: Array, xs: tuple, dxs: list) -> Array:
            if all(dx is None for dx in dxs):
                return dy
            return dy + taylor(lambda xs: bind(eqn, xs)[k], 1)(list(xs), dxs)[1]

        ruled = lambda k, y: self._ruled(partial(carried, k), y, *values) if is_inexact(y) else y
        return [ruled(k, y) for k, y in enumerate(outs)]

    hidden = custom

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Array]) -> list[Array]:
        if isinstance(call.construct, _LOOPS) or type(call.construct).jvp is Construct.jvp:
            code = stage(call.run, *values)
            return self.run(code.program.jaxpr, [*code.consts, *values])
        # A function of a matrix, say, is exact for one that is a rounding away.
        nearby = lambda x: x if is_closure(x) else self.shake(x, partial(_backward_error, False))
        args = jax.tree.map(nearby, call.in_tree.unflatten(values), is_leaf=is_closure)
        return super().construct(eqn, call, jax.tree.leaves(args))


def _is_short(x: Any) -> Any:
    """Whether it needs no more than half the digits of its dtype."""
    limits = jnp.finfo(jnp.result_type(x))
    return lax.reduce_precision(x, limits.nexp, limits.nmant // 2) == x


def _noise(pool: Array, keys: list[Any], salt: int) -> Array:
    """Numbers of either sign and of magnitude 1/2 to 1: a hash of the keys, for each draw."""
    bits: Any = np.uint32(salt * _MIX % 2**32)
    for word in (word for key in keys for word in _words(key)):
        bits = (bits ^ word) * np.uint32(_MIX)
    (seed,) = _words(pool[0].astype(np.float32))
    bits = (bits ^ (bits >> 15)) * (seed * np.uint32(_MIX) | 1)
    sign_and_mantissa, half = np.uint32(0x807F_FFFF), np.float32(0.5).view(np.uint32)
    return lax.bitcast_convert_type(bits & sign_and_mantissa | half, np.float32)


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


def _product_error(eqn: JaxprEqn, y: Array, *operands: Array) -> Array:
    return _IN_TURN * error_of(eqn, y, *operands)


def _running_error(eqn: JaxprEqn, y: Array, x: Array) -> Array:
    """Terms of either sign leave partial sums of about the root of their squares."""
    (total,), (n,) = bind(eqn, [abs(x)]), bind(eqn, [jnp.ones_like(x.real)])
    return half_ulps(3, abs(y) + total * lax.rsqrt(n))


def _scattered_error(eqn: JaxprEqn, y: Array, x: Array, indices: Array, updates: Array) -> Array:
    """Its terms are added in turn, and most elements may get none."""
    n = bind(eqn, [jnp.zeros_like(x), indices, jnp.ones_like(updates)])[0].real
    return jnp.minimum(n, 1) * (1 + jnp.sqrt(n) / 4) * error_of(eqn, y, x, indices, updates)


def _lost(sign: int, y: Array, a: Array, b: Array) -> Array:
    """`y - (a + sign * b)`, exactly (Dekker's Fast2Sum)."""
    b, ordered = sign * b, jnp.abs(a) > jnp.abs(b)
    return (y - jnp.where(ordered, a, b)) - jnp.where(ordered, b, a)


def _second_order(eqn: JaxprEqn, y: Array, dy: Array, xs: tuple, dxs: list) -> Array:
    """A product of factors that have cancelled to zero has no slope."""
    if any(dx is None for dx in dxs) or eqn.params.get("y", 2) < 2:
        return dy
    return dy + bind(eqn, dxs)[0]


def _near_tie(eqn: JaxprEqn, y: Array, dy: Array, xs: tuple, dxs: list) -> Array:
    """Without rounding, the other operand of a maximum might have won."""
    given = [dx for dx in dxs if dx is not None]
    if not given:
        return dy
    larger = reduce(lambda a, b: jnp.where(abs(a) > abs(b), a, b), given)
    return jnp.where(abs(xs[0] - xs[1]) < abs(larger), larger, dy)


def _near_step(eqn: JaxprEqn, y: Array, dy: Array, xs: tuple, dxs: list) -> Array:
    if dxs[0] is None:
        return dy
    to_whole = abs(xs[0] - jnp.round(xs[0]))
    distance = 0.5 - to_whole if eqn.primitive.name == "round" else to_whole
    return jnp.where(distance < abs(dxs[0]), jnp.sign(dxs[0]), 0)


def _steep(eqn: JaxprEqn, y: Array, dy: Array, xs: tuple, dxs: list) -> Array:
    if dxs[0] is None:
        return dy
    most = _ROOTS[eqn.primitive.name](2 * abs(dxs[0]))
    return jnp.where(abs(dy) <= most, dy, most)


def _power(eqn: JaxprEqn, y: Array, dy: Array, xs: tuple, dxs: list) -> Array:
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
# Primitive -> its result's error, where an operand's may reach a special point.
_BEYOND_SLOPES: dict[str, Callable] = {
    **dict.fromkeys(["integer_pow", "mul", "square"], _second_order),
    **dict.fromkeys(["max", "min"], _near_tie),
    **dict.fromkeys(["ceil", "floor", "round"], _near_step),
    **dict.fromkeys(_ROOTS, _steep),
    "pow": _power,
}
