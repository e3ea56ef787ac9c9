"""An operator that is known only by its products."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from fdiff._linalg import krylov
from fdiff._linalg.operator import Inverse, Operator, Scaling
from fdiff._linalg.vector import Vector
from fdiff._tracing.closures import stage
from fdiff._tracing.mesh import iterate

# A row's terms may cancel in one random product. That they all but cancel in this many is rare.
_SAMPLES = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MatrixFree(Operator):
    matvec: Any = None
    transposable: bool = field(default=True, metadata={"static": True})
    explicit = False

    def of(self, matvec: Callable, like: Vector) -> "MatrixFree":
        return replace(self, matvec=stage(matvec, like))

    def __call__(self, v: Vector) -> Vector:
        return self.matvec(v)

    def transposed(self, like: Vector) -> "MatrixFree | None":
        if not self.transposable:
            return None
        return self.of(lambda v: jax.linear_transpose(self.matvec, like)(v)[0], like)

    def row_sizes(self, columns: Vector) -> Vector:
        def sample(state: tuple) -> tuple:
            sizes, seed = state
            return sizes.at_least(abs(self(columns * columns.scattered(seed)))), seed + 1

        return iterate(lambda state: state[1] <= _SAMPLES, sample, (columns * 0, 1))[0]

    def factor(self, scaling: Scaling, shift: Vector, definite: bool) -> Inverse:
        shrink = scaling.rows**-1
        scaled = lambda v: self(v * scaling.columns) * shrink + v * shift
        return lambda b, goal: krylov.solve(scaled, b, goal, definite)
