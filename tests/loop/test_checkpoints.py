"""The reverse sweep: its order, its work and its memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fdiff import while_loop
from fdiff._loop import checkpoints
from fdiff._tracing.closures import stage


@pytest.fixture
def four_slots(monkeypatch, float32):
    """With 32-bit counts: for so few slots, the table that covers 64 bits would be huge."""
    monkeypatch.setattr(checkpoints, "slots_for", lambda state: 4)


def sweep_of_counter(steps, on_step=lambda: None):
    """Sweep the states 0, 1, ...; return the next state due, and how many came out of turn."""
    forward = stage(lambda x: (on_step(), [x[0] + 1])[1], [0])
    backward = stage(lambda x, due: ([x[0] - 1], [jnp.int32(x[0] != due[0])]), [0], [0])
    (due,), (out_of_turn,) = checkpoints.sweep(steps, forward, backward, [0], [steps - 1])
    return due, out_of_turn


def test_every_count_is_reversed_in_order(four_slots):
    counts = jnp.array([*range(150), 5000])
    alone = jax.lax.map(sweep_of_counter, counts)
    as_lanes = jax.jit(jax.vmap(jax.vmap(sweep_of_counter)))(counts[:-1].reshape(10, 15))
    for due, out_of_turn in (alone, as_lanes):
        assert np.all(due == -1)
        assert not np.any(out_of_turn)


def test_work_is_the_least_possible(four_slots):
    calls = []
    sweep = jax.jit(lambda n: sweep_of_counter(n, lambda: jax.debug.callback(calls.append, 0)))
    for steps, runs in [(4, 1), (9, 2), (17, 3), (56, 5)]:
        calls.clear()
        jax.block_until_ready(sweep(steps))
        jax.effects_barrier()
        # Griewank and Walther's bound, for four checkpoints of which one is the working state.
        assert len(calls) == runs * steps - math.comb(3 + runs, 4)


def decay(p, x, steps):
    step = lambda s: (s[0] + 1, p * s[1])
    return while_loop(lambda s: s[0] < steps, step, (0, x))[1].sum()


def test_more_steps_than_two_levels_hold():
    p, n = 1 - 1e-6, 200_000
    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(decay)))(p, 1.0, n)
    assert_allclose([slope, curvature], [n * p ** (n - 1), n * (n - 1) * p ** (n - 2)], rtol=1e-9)


def test_memory_does_not_depend_on_the_steps_or_multiply_with_the_order():
    second = jax.jit(jax.grad(jax.grad(decay))).lower(0.5, jnp.ones(1000), 10**6).compile()
    assert second.memory_analysis().temp_size_in_bytes < 5 * checkpoints.STACK_BYTES
