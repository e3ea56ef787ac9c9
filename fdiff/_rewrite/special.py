"""Special functions that JAX cannot differentiate in some of their operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from fdiff._compile import Construct
from fdiff._tracing.closures import pruned
from fdiff._tracing.trees import push
from fdiff.numerical._blackbox import blackbox

# Primitive -> the places of those operands.
UNRULED = {"igamma_grad_a": (0, 1), "regularized_incomplete_beta": (0, 1), "zeta": (0, 1)}


@dataclass(frozen=True)
class Special(Construct):
    """The primitive, with finite differences in those operands. `report()` announces them."""

    primitive: Primitive
    report: Callable

    def run(self, *xs: Any) -> Any:
        return self.primitive.bind(*xs)

    def jvp(self, args: tuple, tangents: tuple) -> tuple[Any, Any]:
        unruled = UNRULED[self.primitive.name]
        if all(tangents[k] is None for k in unruled):
            # The rule's own value would refuse a later derivative in another operand.
            return self(*args), pruned(lambda: push(self.run, args, tangents)[1])()
        self.report()
        y = self(*args)
        box = blackbox(jax.jit(self.run), result=jax.ShapeDtypeStruct((), y.dtype))
        return y, push(jnp.vectorize(box), args, tangents)[1]
