"""Compiling a program once, and running cases through it."""

import contextlib
from functools import partial

import jax
import numpy as np
import optax

import fdiff
from experiments.planted.cases import LARGE, draw
from experiments.planted.judging import judge
from experiments.planted.problems import pose
from experiments.rounding import rounded_products

METHODS = {"None": None, "callable": lambda f, x0: x0, "optax": optax.sgd(0.5, momentum=0.5)}
FIRST_ORDER = ("lbfgs", "gradient-descent", "optax", "iterate", "anderson")
# On a large problem or on the host, a second-order method would take minutes to give up.
LARGE_STEPS, HUGE, HUGE_STEPS = 200, 2000, 20


@contextlib.contextmanager
def arithmetic(name):
    # The global setting, because host callbacks run in other threads.
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", name == "float64")
    try:
        with rounded_products(name) if name == "tf32" else contextlib.nullcontext():
            yield
    finally:
        jax.config.update("jax_enable_x64", before)


def solve(program, data, start, **options):
    """`(x, info)`. The options go to the solver."""
    settings = {"method": METHODS.get(program.method, program.method), "full_output": True}
    if program.method == "newton-sparse" or (
        program.size >= LARGE and program.method not in FIRST_ORDER
    ):
        settings["max_steps"] = HUGE_STEPS if program.size > HUGE else LARGE_STEPS
    return getattr(fdiff, program.solver)(pose(program, data), start, **settings | options)


def differentiate(program, data, start, probe):
    def in_planted_units(b):
        x, info = solve(program, data._replace(b=b), start)
        return x / data.unit, (x, info)

    if program.mode == "forward":
        return jax.jvp(in_planted_units, (data.b,), (probe,), has_aux=True)[1:]
    _, pull_back, found = jax.vjp(in_planted_units, data.b, has_aux=True)
    return pull_back(probe)[0], found


def run(program, seeds):
    """The outcome of each seed's case."""
    compiled, outcomes = jax.jit(partial(differentiate, program)), []
    with arithmetic(program.arithmetic):
        for seed in seeds:
            case = draw(program, seed)
            derivative, (x, info) = compiled(case.data, case.start, case.probe)
            status, steps = fdiff.Status(int(info.status)).name, int(info.steps)
            outcomes.append(judge(case, np.asarray(x), np.asarray(derivative), status, steps))
    jax.clear_caches()
    return outcomes
