"""Matrix products on a CPU, where every precision gives the same result but not in the same time.

XLA leaves its vectorised product of a matrix and a vector for one five times slower if that asks
for the highest precision, as those in a solver do.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from fdiff._jaxpr.walker import equations
from fdiff._tracing.closures import Closure

# With a smaller matrix, the time saved is not worth another pass over the code.
_LARGE = 2**14


def _is_slow(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not lax.dot_general_p:
        return False
    sizes = [getattr(x.aval, "size", 0) for x in eqn.invars]
    large = any(isinstance(size, int) and size >= _LARGE for size in sizes)
    return large and eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2


def has_slow_products(closures: Iterable[Closure]) -> bool:
    return any(_is_slow(eqn) for closure in closures for eqn in equations(closure.program.jaxpr))


def with_fast_products(f: Callable) -> Callable:
    """`f`, which takes and returns arrays, with the choice of its large products left to XLA."""
    return lambda *xs: jaxpr_as_fun(_relaxed(jax.make_jaxpr(f)(*xs)))(*xs)


def _relaxed(code: Any) -> Any:
    if type(code) is tuple:
        return tuple(map(_relaxed, code))
    if isinstance(code, Jaxpr) and any(map(_is_slow, equations(code))):
        return code.replace(eqns=list(map(_relaxed_equation, code.eqns)))
    if isinstance(code, ClosedJaxpr) and not isinstance(code, Jaxpr):
        return code.replace(jaxpr=_relaxed(code.jaxpr))
    return code


def _relaxed_equation(eqn: JaxprEqn) -> JaxprEqn:
    params = {key: _relaxed(value) for key, value in eqn.params.items()}
    precision = {"precision": lax.DotAlgorithmPreset.DEFAULT} if _is_slow(eqn) else {}
    return eqn.replace(params=params | precision)
