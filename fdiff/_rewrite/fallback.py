"""The numerical half of `differentiable`: black boxes in place of what has no derivative rule."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from fdiff._errors import NotDifferentiableError, NumericalFallbackWarning
from fdiff._jaxpr.walker import CALLBACKS, bind
from fdiff._rewrite.special import Special
from fdiff._tracing.closures import struct
from fdiff._tracing.sites import error_site
from fdiff._tracing.trees import PyTree, is_inexact
from fdiff.numerical._blackbox import blackbox


def is_callback(eqn: JaxprEqn) -> bool:
    """Whether this is a call to the host that a derivative could reach."""
    return eqn.primitive.name in CALLBACKS and _any_floating(eqn.invars)


def _any_floating(atoms: Sequence[Any]) -> bool:
    return any(is_inexact(atom.aval) for atom in atoms)


class Fallback:
    """The replacements for one function. Each line is reported once, however often it is called."""

    def __init__(self, f: Callable, allowed: bool) -> None:
        self.box, self.allowed = blackbox(f), allowed
        self.reported: set[str] = set()

    def callback(self, eqn: JaxprEqn, site: str, values: list[Any]) -> list[Any]:
        """The outputs of a callback's equation, with numerical derivatives."""
        if not _any_floating(eqn.outvars):
            # A log or an index passes no derivative on, but JAX refuses to hand it one.
            return bind(eqn, lax.stop_gradient(values))
        self._report(site, "a host callback has no derivative rule")
        host = eqn.params["callback"]

        def callback(*operands: Any) -> list[Any]:
            return list(host(*map(np.asarray, operands)))

        result = [struct(out.aval) for out in eqn.outvars]
        return blackbox(callback, result=result)(*values)

    def special(self, eqn: JaxprEqn, site: str, values: list[Any]) -> list[Any]:
        """A special function, with numerical derivatives where JAX has no rule."""
        cause = f"JAX has no rule for this derivative of {eqn.primitive.name}"
        return [Special(eqn.primitive, partial(self._report, site, cause), site=site)(*values)]

    def whole(self, refusal: Exception, args: tuple, kwargs: dict[str, Any]) -> PyTree:
        """The result of a function whose trace ended in `refusal`, with numerical derivatives."""
        site, cause = error_site(refusal.__cause__ or refusal), "the function cannot be traced"
        if not self.allowed and not isinstance(refusal, NotDifferentiableError):
            raise refusal
        # If the function is simply wrong, it raises here too, and no warning is due.
        result = self.box(*args, **kwargs) if self.allowed else None
        self._report(site, cause, refusal)
        return result

    def _report(self, site: str, cause: str, refusal: Exception | None = None) -> None:
        if not self.allowed:
            raise NotDifferentiableError(
                f"differentiable: {cause} at {site}, and numerical=False forbids finite "
                "differences.\nWrite that part with jax.numpy, or give it a jax.custom_jvp rule."
            ) from refusal
        if site in self.reported:
            return
        message = (
            f"differentiable: {cause} at {site}, so its derivatives are finite differences. "
            "Wrap that part in fdiff.blackbox to choose how, and to silence this warning."
        )
        file, _, line = site.rpartition(":")
        if not line.isdigit():
            file, line = __file__, "0"
        warnings.warn_explicit(message, NumericalFallbackWarning, file, int(line))
        self.reported.add(site)
