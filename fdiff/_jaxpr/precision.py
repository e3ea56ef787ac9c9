"""The precision of a user's function: asking for it, and finding what it really is.

Unless told otherwise, accelerators round the float32 operands of a matrix product to 10 bits (TF32)
or to 7 (bfloat16).
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._device.matmul import Matmul
from fdiff._jaxpr.construct import Call
from fdiff._jaxpr.walker import Scan, Walker, While, equations, inner_jaxprs
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, closures_in

PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}
# Whole tiles of a GPU's tensor cores and of a TPU's matrix unit; small products may bypass them.
_PROBE_SIZE = 256
# The first word of a `lax.DotAlgorithmPreset` -> its operands' significant bits. The rest are F8.
_SIGNIFICANT_BITS = {"F64": 53, "F32": 24, "TF32": 11, "F16": 11, "BF16": 8}
_F8_BITS = 3
# The number of passes that an algorithm makes -> into how many terms it splits an operand.
_TERMS = {3: 2, 4: 2, 6: 3, 9: 3}
# What a value carries in place of an epsilon if it does not vary with the arguments.
_FIXED = -1.0


def check(who: str, precision: object) -> None:
    if not isinstance(precision, str) or precision not in ("highest", "default"):
        raise ValueError(f'{who}: precision must be "highest" or "default", not {precision!r}')


def products(precision: str) -> AbstractContextManager[None]:
    """Inside the block, products that name no precision take this one, or the user's own setting.

    Trace the user's function in it, and make the construct in it too: that carries the setting to
    the custom rules that JAX traces later.
    """
    setting = Matmul.in_force()
    return (setting if setting.is_users else Matmul(precision, is_users=False)).held()


def roundoff(closures: Iterable[Closure]) -> float:
    """The machine epsilon of the coarsest rounding between the closures' arguments and results.

    It is 0.0 if they only work in their arguments' dtypes. Data that are stored coarsely do not
    count, nor does a comparison of rounded values, nor the code of a custom derivative rule.
    """
    walker, worst = _Rounding(), 0.0
    for closure in closures:
        if any(map(_may_round, equations(closure.program.jaxpr))):
            worst = max(worst, walker.through(closure, [_FIXED] * len(closure.consts), 0.0))
    return worst


def product_eps(eqn: JaxprEqn) -> float:
    """The machine epsilon to which a product rounds its operands; 0.0 if it does not."""
    if not _is_product(eqn):
        return 0.0
    precision = eqn.params["precision"]
    return (_algorithm_eps if _is_algorithm(precision) else _measured_eps)(precision)


@cache
def _eps(dtype: Any) -> float:
    """A floating dtype's machine epsilon, and 0.0 for any other."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def _eps_of(atom: Any) -> float:
    return _eps(getattr(atom.aval, "dtype", bool))


def _is_product(eqn: JaxprEqn) -> bool:
    """Whether it is a product that may be coarser than its dtypes."""
    if eqn.primitive.name not in PRODUCTS:
        return False
    precision = eqn.params["precision"]
    single = _eps(np.float32) in map(_eps_of, eqn.invars)
    return _is_algorithm(precision) or (single and precision != (lax.Precision.HIGHEST,) * 2)


def _is_algorithm(precision: Any) -> bool:
    named = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return named and precision is not lax.DotAlgorithmPreset.DEFAULT


def _may_round(eqn: JaxprEqn) -> bool:
    """A quick test that spares most functions the walk."""
    if eqn.primitive.name == "reduce_precision" or _is_product(eqn):
        return True
    finest = min(filter(None, map(_eps_of, eqn.invars)), default=math.inf)
    return any(_eps_of(out) > finest for out in eqn.outvars)


def _algorithm_eps(algorithm: Any) -> float:
    if isinstance(algorithm, lax.DotAlgorithm):
        types: tuple = algorithm.lhs_precision_type, algorithm.rhs_precision_type
        operand = max(map(_eps, types))
        passes = algorithm.num_primitive_operations
    else:
        first, *_, last = algorithm.name.split("_")
        operand = 2.0 ** (1 - _SIGNIFICANT_BITS.get(first, _F8_BITS))
        passes = int(last[1:]) if last.startswith("X") else 1
    return max(operand ** _TERMS.get(passes, 1), _eps(algorithm.accumulation_type or bool))


@cache
def _probe_operands() -> tuple[np.ndarray, np.ndarray]:
    dense = np.random.default_rng(0).uniform(1, 2, (_PROBE_SIZE, _PROBE_SIZE))
    return dense.astype(np.float32), np.eye(_PROBE_SIZE, dtype=np.float32)


@partial(jax.jit, static_argnums=0)
def _probe(precision: Any, dense: jax.Array, identity: jax.Array) -> jax.Array:
    """The largest relative change that a product with the identity makes, from either side."""
    product = partial(lax.dot, precision=precision)
    copies = jnp.stack([product(dense, identity), product(identity, dense)])
    return jnp.max(jnp.abs(copies - dense) / dense)


def _measured_eps(precision: Any) -> float:
    """What the default device does to a float32 product. Its name would not tell."""
    with jax.core.eval_context():
        change = float(_probe(precision or lax.Precision.DEFAULT, *_probe_operands()))
    # Rounding to nearest changes a number by up to half an epsilon.
    return 2.0 ** (math.ceil(math.log2(change)) + 1) if change else 0.0


class _Rounding(Walker):
    """Each value is the coarsest epsilon on any path of floats from the arguments, or `_FIXED`."""

    def through(self, closure: Closure, consts: Sequence[float], arguments: float) -> float:
        return max(self.throughout(closure, consts, arguments), default=_FIXED)

    def lift(self, constant: Any) -> float:
        return _FIXED

    def equation(self, eqn: JaxprEqn, values: list[float]) -> list[float]:
        values = [v if _eps_of(x) else _FIXED for x, v in zip(eqn.invars, values)]
        if max(values, default=_FIXED) == _FIXED:
            return [_FIXED] * len(eqn.outvars)
        return super().equation(eqn, values)

    def default(self, eqn: JaxprEqn, values: list[float]) -> list[float]:
        worst = max(values)
        if eqn.primitive.name == "reduce_precision":
            worst = max(worst, 2.0 ** -eqn.params["mantissa_bits"])
        worst = max(worst, product_eps(eqn))
        for jaxpr in inner_jaxprs(eqn):
            # Which operand goes where is not known, so any of them may vary.
            code, consts = compat.opened(jaxpr)
            unbound = len(code.constvars) - len(consts) + len(code.invars)
            worst = max([worst, *self.run(jaxpr, [worst] * unbound)])
        finest = min(_eps_of(x) for x, v in zip(eqn.invars, values) if v != _FIXED)
        return [max(worst, eps) if eps > finest else worst for eps in map(_eps_of, eqn.outvars)]

    def custom(self, eqn: JaxprEqn, body: Any, values: list[float]) -> list[float]:
        return self.run(body, values)

    remat = custom

    def construct(self, eqn: JaxprEqn, call: Call, values: list[float]) -> list[float]:
        worst, closures = max(values), closures_in(call.in_tree.unflatten(values))
        inner = [self.through(closure, closure.consts, worst) for closure in closures]
        return [max([worst, *inner])] * len(eqn.outvars)

    def scan(self, eqn: JaxprEqn, loop: Scan) -> list[float]:
        return self._repeated(loop.body, loop.consts, loop.carry, loop.xs)

    def loop(self, eqn: JaxprEqn, loop: While, while_loop: Any = None) -> list[float]:
        return self._repeated(loop.body, loop.body_consts, loop.carry, [])

    def cond(self, eqn: JaxprEqn, branches: Any, index: float, values: list[float]) -> list[float]:
        return [max(outs) for outs in zip(*(self.run(branch, values) for branch in branches))]

    def _repeated(self, body: Any, consts: list, carry: list, xs: list) -> list[float]:
        while True:
            outs = self.run(body, [*consts, *carry, *xs])
            if (grown := list(map(max, carry, outs))) == carry:
                return carry + outs[len(carry) :]
            carry = grown
