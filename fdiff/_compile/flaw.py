"""A NaN that knows its cause: how anything that is not itself a construct fails."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from fdiff._jaxpr.construct import Construct
from fdiff._tracing.closures import struct


@dataclass(frozen=True)
class Flaw(Construct):
    """A function of `x`: NaN under its first mask, and else 0. Each derivative adds a mask.

    Its error is `describe(site, *details)`.
    """

    describe: Callable[..., Exception]
    details: tuple = ()

    def run(self, x: Any, mask: Any, *later: Any) -> Any:
        return jnp.where(mask, jnp.nan, jnp.zeros_like(x))

    def result(self, x: Any, *masks: Any) -> Any:
        return struct(jax.typeof(x))

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, Any]:
        return self(*args), self.after(1, *args) * tangents[0]

    def after(self, times: int, x: Any, *masks: Any) -> Any:
        return self(x, reduce(jnp.logical_or, masks[: times + 1]), *masks[times + 1 :])

    def failed(self, args: tuple, outs: Any) -> Any:
        return jnp.any(args[1])

    def error(self, args: tuple, outs: Any) -> Exception:
        return self.describe(self.site, *self.details)
