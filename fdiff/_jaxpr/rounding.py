"""Rounding errors as a derivative.

To first order, the error of a result is the sum of each operation's own error times the result's
sensitivity to it. So if every operation adds a pseudo-random error to its tangent, the tangent of
the result is one draw of its rounding error. The draws keep correlations: noise that entered before
a matrix is not amplified by that matrix's inverse.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from fdiff._jaxpr.construct import Call
from fdiff._jaxpr.precision import PRODUCTS, product_eps
from fdiff._jaxpr.walker import Walker, bind
from fdiff._tracing.closures import Closure
from fdiff._tracing.scattered import scattered
from fdiff._tracing.trees import PyTree, is_inexact

# The random numbers of one draw. Operations take turns through it, and a larger array repeats it
# with other signs. It is a prime, so that arrays of round sizes seldom get the same stretch.
POOL = 127

_EXACT = """abs broadcast_in_dim ceil clamp complex concatenate conj copy cummax cummin device_put
    dynamic_slice dynamic_update_slice fdiff_shake floor gather imag iota max min name neg
    optimization_barrier pad pvary real reduce_max reduce_min reduce_window_max reduce_window_min
    reshape reshard rev round scatter select_n sharding_constraint sign slice sort split squeeze
    stack stop_gradient tile top_k transpose unstack""".split()  # noqa: SIM905
# These are correct to half an ulp, and any other function is taken to be good to one.
_ARITHMETIC = {"add", "add_any", "convert_element_type", "div", "mul", "sqrt", "square", "sub"}
# These round their terms, which may be far larger than their result.
SUMS = {*PRODUCTS, "cumsum", "polynomial", "reduce_sum", "scatter-add"}
# XLA adds this many terms side by side. The measured error of longer sums, of up to 3e5 terms,
# grows about as the cube root of their length.
_SHORT_SUM = 16
# A copy of a larger matrix's magnitudes costs more than many products with it. The other operand
# gets random signs instead.
_LARGE_OPERAND = 2**16
# Underflow is an error of `tiny`. Half of it must not underflow itself.
_TINY = 4

# The identity on its first operand. Where its second, the pool, has a tangent, the result's tangent
# is `rule(operands, tangents)`. Any other derivative passes through and leaves it in place.
shake_p = Primitive("fdiff_shake")
shake_p.def_impl(lambda y, *_, rule: y)
shake_p.def_abstract_eval(lambda y, *_, rule: y)
mlir.register_lowering(shake_p, lambda ctx, y, *_, rule: [y])
batching.primitive_batchers[shake_p] = lambda xs, axes, rule: (xs[0], axes[0])
ad.primitive_transposes[shake_p] = lambda ct, y, *others, rule: [ct, *[None] * len(others)]


def _shake_jvp(operands: tuple, tangents: tuple, *, rule: Callable) -> tuple[Array, Any]:
    if type(tangents[1]) is ad.Zero:
        return shake_p.bind(*operands, rule=rule), tangents[0]
    return operands[0], rule(operands, tangents)


ad.primitive_jvps[shake_p] = _shake_jvp


def pools(count: int, dtype: Any, smooth: int = 0) -> np.ndarray:
    """The tangents of `shaken`'s pool for so many draws.

    A pool's second half serves the errors that constructs estimate for their own results. Those
    change erratically from point to point, so the first `smooth` draws leave them to the others.
    """
    draws = np.tile(scattered(np.empty((count, POOL), dtype)), 2)
    shares = (np.arange(count) >= smooth) * (count / (count - smooth))
    return np.hstack([draws, draws * shares[:, None].astype(dtype)])


def shaken(f: Closure, pool: Array, *args: PyTree) -> PyTree:
    """`f(*args)`. Its derivative in `pool`, along a row of `pools`, is a draw of its error.

    The arguments must be differentiated too, if only along zero. They count as rounded.
    """
    return Shaking(pool).apply(f, *args)


@jax.jit
def structural_zero(x: Array) -> Array:
    """Zero, with the derivatives of `x` but none of its rounding errors.

    `Shaking` knows it by the name of its `jit`, which derivatives of it keep.
    """
    return x - lax.stop_gradient(x)


def half_ulps(count: float, y: Array) -> Array:
    limits = jnp.finfo(y.dtype)
    # Only a conversion to float16 keeps subnormal numbers.
    least = limits.smallest_subnormal if y.dtype == jnp.float16 else _TINY * limits.tiny
    return lax.abs(y) * (count * float(limits.eps) / 2) + float(least)


def estimated(y: Array, error: Array) -> Array:
    """The size of an error that a construct has estimated."""
    return error


def error_of(eqn: JaxprEqn, y: Array, *operands: Array) -> Array:
    """The size of the error that an operation makes in each element of its result `y`."""
    name = eqn.primitive.name
    if name == "reduce_precision":
        return lax.abs(y) * 2.0 ** -(eqn.params["mantissa_bits"] + 1)
    if name == "fft":  # Each element has the error of a typical one.
        return half_ulps(2, lax.abs(y) + lax.abs(y).mean(-1, keepdims=True))
    if name not in SUMS:
        return half_ulps(1 if name in _ARITHMETIC else 2, y)
    n = max(length(eqn), 1)
    # About the root of the terms' squares, for the partial sums of those that cancel.
    spread = _typical_sum(eqn, n, list(map(jnp.asarray, operands))) + lax.abs(y)
    growth = max(n / _SHORT_SUM, 1) ** (1 / 3)
    return half_ulps(growth + product_eps(eqn) / float(jnp.finfo(y.dtype).eps), spread)


def _typical_sum(eqn: JaxprEqn, n: float, operands: list[Array]) -> Array:
    sizes = [x.size if isinstance(x.size, int) else 0 for x in operands]
    if eqn.primitive.name in PRODUCTS and max(sizes) > _LARGE_OPERAND:
        k = sizes.index(min(sizes))
        operands[k] *= jnp.sign(scattered(operands[k]))
        return lax.abs(bind(eqn, operands)[0])
    magnitudes = [jnp.abs(x).astype(x.dtype) if is_inexact(x) else x for x in operands]
    return lax.abs(bind(eqn, magnitudes)[0]) * n**-0.5


def length(eqn: JaxprEqn) -> float:
    """How many terms each element of a sum has."""
    shape, name = getattr(eqn.invars[0].aval, "shape", ()), eqn.primitive.name
    if name == "dot_general":
        axes = eqn.params["dimension_numbers"][0][0]
    else:
        axes = eqn.params["axes"] if name == "reduce_sum" else ()
    return math.prod(n for n in (shape[axis] for axis in axes) if isinstance(n, int))


def _random(pool: Array, like: Array, offset: int, turn: Array | None) -> Any:
    """A stretch of the pool, shaped like `like`. On each `turn` of a loop it is another."""
    fits = isinstance(like.size, int) and like.size <= POOL
    count = like.size if fits else POOL
    if turn is None and not isinstance(pool, jax.core.Tracer) and fits:  # As literals.
        return np.asarray(pool)[offset % POOL :][:count].reshape(like.shape).astype(like.dtype)
    if turn is None:
        u = lax.slice(pool, (offset % POOL,), (offset % POOL + count,))
    else:
        mixed = scattered(np.float32(0), turn + offset)
        start = (lax.abs(mixed) * 2 * POOL).astype(np.int32) - POOL
        u = lax.dynamic_slice(pool, (start,), (count,)) * lax.sign(mixed).astype(pool.dtype)
    if fits:
        return lax.reshape(u, like.shape).astype(like.dtype)
    repeated = jnp.tile(u, -(-like.size // POOL))[: like.size].reshape(like.shape)
    return repeated.astype(like.dtype) * lax.sign(scattered(like, offset))


class Shaking(Walker):
    """`state` counts the turns of loops, whose errors would otherwise all have one sign."""

    # Whether what does not depend on the arguments is data, and so exact.
    spares_data = True

    def __init__(self, pool: Array) -> None:
        super().__init__()
        self.pool, self.used, self.state = pool, 0, np.int32(0)

    def apply(self, f: Closure, *args: PyTree) -> PyTree:
        leaves = [self.shake(x, partial(half_ulps, 1)) for x in jax.tree.leaves(args)]
        return f.program.out_tree.unflatten(self.run(f.program.jaxpr, [*f.consts, *leaves]))

    def shake(self, y: Array, size: Callable, *operands: Array) -> Array:
        """`y` with an error of `size(y, *operands)`."""
        if not is_inexact(y) or not isinstance(y, jax.core.Tracer):
            return y
        parts = (1, 1j) if jnp.iscomplexobj(y) else (1,)
        count = min(y.size, POOL + 1) if isinstance(y.size, int) else 1
        offsets = [self.used + k * count for k in range(len(parts))]
        self.used += len(parts) * count
        looping = any(eqn.primitive.name in ("scan", "while") for eqn in self.stack)
        spares_data = self.spares_data  # The rule must not hold the walker, which holds tracers.

        def rule(primals: tuple, tangents: tuple) -> Any:
            (y, _, turn, *operands), (dy, pool, *_) = primals, tangents
            if type(dy) is ad.Zero and spares_data:
                return dy
            sizes, pool = size(y, *operands), pool[2 * POOL :] if size is estimated else pool
            real, *imaginary = (
                _random(pool, sizes, offset, turn if looping else None) * sizes
                for offset in offsets
            )
            return ad.instantiate_zeros(dy) + (lax.complex(real, *imaginary) if imaginary else real)

        return shake_p.bind(y, self.pool, self.state, *operands, rule=rule)

    def default(self, eqn: JaxprEqn, values: list[Array]) -> list[Array]:
        outs, operands = bind(eqn, values), values if eqn.primitive.name in SUMS else []
        if is_exact(eqn):
            return outs
        return [self.shake(y, partial(error_of, eqn), *operands) for y in outs]

    def call(self, eqn: JaxprEqn, body: Any, values: list[Array]) -> list[Array]:
        if eqn.params.get("name") == "structural_zero":
            return lax.stop_gradient(bind(eqn, values))
        return super().call(eqn, body, values)

    def remat(self, eqn: JaxprEqn, body: Any, values: list[Array]) -> list[Array]:
        return self.run(body, values)

    def construct(self, eqn: JaxprEqn, call: Call, values: list[Array]) -> list[Array]:
        return self.uncertain(call, bind(eqn, values))

    def uncertain(self, call: Call, outs: list[Array]) -> list[Array]:
        """A construct's results, with the errors that it estimated for them."""
        known = call.construct.uncertainty(call.out_tree.unflatten(outs))
        errors = [None] * len(outs) if known is None else call.out_tree.flatten_up_to(known)
        return [
            self.shake(y, partial(half_ulps, 2)) if e is None else self.shake(y, estimated, e)
            for y, e in zip(outs, errors)
        ]

    def _from(self, state: Any, jaxpr: Any, values: list[Array]) -> tuple[Any, list[Array]]:
        return super()._from(state + 1, jaxpr, values)


def is_exact(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return eqn.primitive.name in _EXACT
    x, y = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    eps = lambda aval: float(jnp.finfo(aval.dtype).eps)
    return not (is_inexact(x) and is_inexact(y)) or eps(y) <= eps(x)
