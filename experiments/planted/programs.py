"""What is fixed when a solve is compiled, and a spread of such programs."""

import itertools
import random
from typing import NamedTuple

import numpy as np

from experiments.planted import development, held_out

SETS = {"development": development.FAMILIES, "held-out": held_out.FAMILIES}
FAMILIES = development.FAMILIES | held_out.FAMILIES
ARITHMETICS = ("float32", "tf32", "float64")
MODES = ("forward", "reverse")
# The default method has changed its linear algebra above 100, 500 and 1,000 unknowns.
SIZES = (1, 2, 3, 6, 12, 30, 100, 101, 500, 501, 1000, 1001, 5000)

_GENERAL = ("None", "newton", "newton-krylov", "newton-sparse", "callable")
_MINIMA = (*_GENERAL, "lbfgs", "gradient-descent", "optax")
METHODS = {
    "root": _GENERAL,
    "fixed_point": (*_GENERAL, "iterate", "anderson"),
    "stationary": _GENERAL,
    "argmin": _MINIMA,
    "argmax": _MINIMA,
    "least_squares": (*_MINIMA, "levenberg-marquardt"),
}
PAIRS = [(solver, method) for solver, methods in METHODS.items() for method in methods]


class Program(NamedTuple):
    family: str
    solver: str
    method: str
    size: int
    arithmetic: str
    mode: str

    def __str__(self):
        return ",".join(map(str, self))

    @property
    def dtype(self):
        return np.float64 if self.arithmetic == "float64" else np.float32

    @property
    def eps(self):
        """A solver's products run at full precision by default, so TF32 is held to float32's."""
        return float(np.finfo(self.dtype).eps)

    @property
    def is_dense(self):
        """Whether the solve ends in the certificate. The limits are those of the default method."""
        limit = {"fixed_point": 250, "argmin": 500, "argmax": 500}.get(self.solver, 1000)
        formed = self.size <= limit and self.method not in ("newton-krylov", "newton-sparse")
        return formed or self.size == 1 or self.method == "newton"

    @property
    def has_objective(self):
        return self.solver in ("stationary", "argmin", "argmax")


def plan(families, pairs=PAIRS, sizes=SIZES, arithmetics=ARITHMETICS, modes=MODES, seed=0):
    """A program for each (solver, method) in `pairs`, with the other choices dealt out evenly."""
    rng = random.Random(f"{seed} {list(families)} {sizes}")

    def deal(choices):
        choices = list(choices)
        decks = (rng.sample(choices, len(choices)) for _ in itertools.count())
        return itertools.chain.from_iterable(decks)

    hands = zip(pairs, *map(deal, (families, sizes, arithmetics, modes)))
    return [Program(family, *pair, *rest) for pair, family, *rest in hands]
