"""The gradient through a long loop

Each loop takes 10,000 steps in float64, a number that neither library knows when it compiles. The
time is that of a warm, compiled `value_and_grad` in the parameters and the first state. The peer
is equinox's `while_loop(kind="checkpointed")`. It is given as many checkpoints as fdiff's stack
holds, then a quarter and a sixteenth as many, and its fastest run counts. The memory columns are
the compiler's figures for temporaries. The gradients are checked against `lax.scan`, which stores
every step.

The last table is the peak resident memory of a fresh process, Python and JAX included, that takes
the gradient through a million steps of a 1,000-element state, checked against its closed form.
"""

import resource
from functools import partial

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fdiff
from experiments import harness
from fdiff._loop.checkpoints import slots_for

jax.config.update("jax_enable_x64", True)
STEPS, DT = 10_000, 1e-3


def pendulum(p, x):
    return x[0] + DT * x[1], x[1] - DT * p * jnp.sin(x[0])


def relaxation(p, x):
    return x + DT * (jnp.tanh(p * x) - x)


def network(p, x):
    return x + DT * (jnp.tanh(p @ x) - x)


def problems():
    """Name -> the step, its parameters and the first state."""
    draw = lambda *shape: jnp.asarray(np.random.default_rng(0).normal(size=shape))
    return {
        "pendulum, 2 scalars": (pendulum, jnp.array(9.81), (jnp.array(1.0), jnp.array(0.0))),
        "relaxation, 10 elements": (relaxation, 1 + draw(10) ** 2, draw(10)),
        "relaxation, 1,000 elements": (relaxation, 1 + draw(1000) ** 2, draw(1000)),
        "network, 32 elements": (network, draw(32, 32) / 4, draw(32)),
    }


def gradient(while_loop, step, *args):
    """The compiled gradient of the last state's squared norm; `args` end with the step count."""

    def loss(p, x, steps):
        _, x = while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, step(p, s[1])), (0, x))
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(x))

    return jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*args).compile()


def compare(name, step, p, x):
    args, slots = (p, x, jnp.array(STEPS)), slots_for([0, *jax.tree.leaves(x)])
    counts = (slots, slots // 4, slots // 16)
    peers = {n: partial(eqxi.while_loop, kind="checkpointed", checkpoints=n) for n in counts}
    loops = {"fdiff": fdiff.while_loop, **peers}
    runs = {who: gradient(loop, step, *args) for who, loop in loops.items()}
    scan = lambda cond, body, s: lax.fori_loop(0, STEPS, lambda _, s: body(s), s)
    expected = jax.tree.leaves(gradient(scan, step, *args)(*args))
    for run in runs.values():
        for found, wanted in zip(jax.tree.leaves(run(*args)), expected):
            np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-12)
    times = harness.race({who: partial(run, *args) for who, run in runs.items()})
    best = min(counts, key=times.get)
    kilobytes = lambda who: runs[who].memory_analysis().temp_size_in_bytes // 1000
    return {
        "loop": name,
        "checkpoints (fdiff, equinox)": f"{slots}, {best}",
        "kB (fdiff, equinox)": f"{kilobytes('fdiff')}, {kilobytes(best)}",
        "fdiff (ms)": 1e3 * times["fdiff"],
        "equinox (ms)": 1e3 * times[best],
        "ratio": times["fdiff"] / times[best],
    }


def million_steps():
    steps, p, x = 10**6, jnp.full(1000, 1 - 1e-6), jnp.ones(1000)
    run = gradient(fdiff.while_loop, jnp.multiply, p, x, steps)
    seconds, (_, (slope, _)) = harness.timed(lambda: run(p, x, steps))
    np.testing.assert_allclose(slope, 2 * steps * p ** (2 * steps - 1), rtol=1e-8)
    return {
        "time (s)": seconds,
        "temporaries (MB)": run.memory_analysis().temp_size_in_bytes / 1e6,
        "peak of the process (MB)": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-6,
    }


if __name__ == "__main__":
    # First, since a child process starts from its parent's peak.
    memory = harness.in_fresh_process("experiments.loop_gradient", "million_steps")
    rows = [compare(name, *problem) for name, problem in problems().items()]
    harness.report("loop_gradient", {"10,000 steps": rows, "A million steps": [memory]})
