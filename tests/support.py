"""Helpers that many test files use."""

import contextlib
import itertools

import jax
import numpy as np

import fdiff

MODES = {"f": jax.jacfwd, "r": jax.jacrev}


def mode_mixes(order):
    """Every string of `order` letters from f and r, outermost mode first."""
    return ["".join(mix) for mix in itertools.product("fr", repeat=order)]


def derivative(f, modes):
    """Differentiate `f` once for each letter of `modes`, by JAX's own operators."""
    for mode in reversed(modes):
        f = MODES[mode](f)
    return f


def is_loud(thunk):
    """Whether `thunk()` raises one of fdiff's errors or returns something not finite."""
    try:
        result = thunk()
    except fdiff.FdiffError:
        return True
    return not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


def assert_lowers_for_accelerators(f, *args):
    """`f` and its gradient lower for CUDA and TPU, with no call to the host."""
    for g in (f, jax.grad(f)):
        traced = jax.jit(g).trace(*args)
        for platform in ("cuda", "tpu"):
            assert "callback" not in traced.lower(lowering_platforms=(platform,)).as_text()


@contextlib.contextmanager
def compilations():
    """Collect one entry for each XLA compilation inside the block."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
