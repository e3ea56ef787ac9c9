"""JAX's refusals to trace or to differentiate, restated with the user's line and the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from jax import errors

from fdiff._errors import NotDifferentiableError
from fdiff._tracing.sites import error_site


class UntraceableError(NotDifferentiableError):
    """The function needs a concrete value where JAX has only a traced one."""


_BRANCHES = (
    "Python control flow depends on a traced value",
    "Use fdiff.math.where, jax.lax.cond or fdiff.while_loop there, "
    "or wrap the function in fdiff.blackbox",
)
_LEAVES_JAX = (
    "a traced value is handed to code outside JAX (NumPy, math, float)",
    "Use jax.numpy there, or wrap the function in fdiff.differentiable(f) or fdiff.blackbox(f) "
    "to take finite differences",
)
# What other libraries say when they are handed a traced value.
_FOREIGN = re.compile(
    r"JAX arrays are immutable|(format string passed to|could not convert|cannot create) .*Tracer"
)
_SPECIAL = (
    "JAX lacks this derivative of a special function",
    "Put fdiff.differentiable inside every derivative, as in grad(differentiable(f)), to take "
    "finite differences",
)
# A phrase in JAX's message -> the cause, and what to try.
_MODES = {
    "Reverse-mode differentiation does not work for lax.while_loop": (
        "reverse mode cannot pass through lax.while_loop or a fori_loop with traced bounds",
        "Put fdiff.differentiable inside every derivative, as in grad(differentiable(f)), or use "
        'fdiff.while_loop. Operators that have a mode also take mode="forward"',
    ),
    "forward-mode autodiff (jvp) to a custom_vjp": (
        "forward mode cannot pass through a custom_vjp function",
        'Pass mode="reverse", or give that function a custom_jvp rule',
    ),
    "callbacks do not support": (
        "a host callback has no derivative",
        "Put fdiff.differentiable inside every derivative, as in grad(differentiable(f)), or wrap "
        "the callback in fdiff.blackbox",
    ),
    "Betainc gradient": _SPECIAL,
    "rule for 'igamma_grad_a'": _SPECIAL,
    "rule for 'zeta'": _SPECIAL,
    "Differentiation rule for": (
        "JAX has no derivative rule for an operation",
        "Give it a jax.custom_jvp rule, or wrap it in fdiff.blackbox",
    ),
}


@contextmanager
def restated(who: str) -> Iterator[None]:
    """Turn JAX's refusals inside the block into `NotDifferentiableError`s that name `who`."""
    try:
        yield
    except (errors.TracerBoolConversionError, errors.TracerIntegerConversionError) as error:
        raise UntraceableError(_message(f"{who} cannot trace", error, *_BRANCHES)) from error
    except (errors.TracerArrayConversionError, errors.ConcretizationTypeError) as error:
        raise UntraceableError(_message(f"{who} cannot trace", error, *_LEAVES_JAX)) from error
    except (TypeError, ValueError, NotImplementedError) as error:
        for phrase, advice in _MODES.items():
            if phrase in str(error):
                failure = f"{who} cannot differentiate"
                raise NotDifferentiableError(_message(failure, error, *advice)) from error
        # NumPy wraps a failed `float()` in an error of its own.
        if isinstance(error.__cause__, errors.JAXTypeError) or _FOREIGN.search(str(error)):
            raise UntraceableError(_message(f"{who} cannot trace", error, *_LEAVES_JAX)) from error
        raise


def _message(failure: str, error: Exception, cause: str, fix: str) -> str:
    return f"{failure} the function at {error_site(error)}: {cause}.\n{fix}."
