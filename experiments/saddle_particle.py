"""Saddle and particle

Pearlmutter and Siskind's two benchmarks of nested derivatives, from `examples/`, in float64. A mode
pair names the outer gradient and then the inner one. The time is the median of warm, compiled runs;
the first answer includes tracing and compiling. Every answer is checked.

The C++ baseline is the same algorithm on nested dual numbers, forward over forward, built with
`g++ -O2`. Plain JAX is the same Python with `lax.while_loop`, `jax.jacfwd` and `jax.grad`. It
cannot take the outer gradient in reverse mode.

In saddle the inner iterates do not depend on the outer variables. JAX's tracing finds that out, so
the compiled code has no derivative of the inner loop, while the dual numbers carry its zeros.
"""

import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import fdiff
from examples.descent import MODES
from examples.particle import particle
from examples.saddle import saddle
from experiments import harness

jax.config.update("jax_enable_x64", True)
SOURCE = Path(__file__).parent / "baselines" / "saddle_particle.cpp"
PLAIN_JAX = SimpleNamespace(
    grad=lambda f, mode: jax.jacfwd(f) if mode == "forward" else jax.grad(f),
    while_loop=jax.lax.while_loop,
)
# Name -> the program, its start and its answer.
PROBLEMS = {
    "saddle": (lambda s, *rest: saddle((s, s), *rest), 1.0, [8.246324826140356e-06] * 4),
    "particle": (particle, 0.0, [0.2071918746486116]),
}


def cpp_seconds(binary, name):
    _, start, expected = PROBLEMS[name]
    printed = subprocess.check_output([binary, name, str(start), "0.2"], text=True)
    seconds, *answer = map(float, printed.split())
    np.testing.assert_allclose(answer, expected, rtol=1e-9)
    return seconds


def compiled(name, pair, ad):
    """A warm run, and the seconds that its first answer took."""
    program, start, expected = PROBLEMS[name]
    run = partial(jax.jit(lambda s: program(s, *map(MODES.get, pair), ad)), jnp.array(start))
    first, answer = harness.timed(run)
    np.testing.assert_allclose(answer, expected, rtol=1e-9)
    return run, first


def table(binary, name):
    ours = {pair: compiled(name, pair, fdiff) for pair in ("ff", "fr", "rf", "rr")}
    plain = {f"JAX {pair}": compiled(name, pair, PLAIN_JAX) for pair in ("ff", "fr")}
    runs = {key: run for key, (run, _) in (ours | plain).items()}
    rounds = [harness.race(runs, 0.2) | {"C++": cpp_seconds(binary, name)} for _ in range(3)]
    ms = {key: 1e3 * statistics.median(times[key] for times in rounds) for key in rounds[0]}
    return [
        {
            "modes": pair,
            "fdiff (ms)": ms[pair],
            "C++ (ms)": ms["C++"],
            "ratio": ms[pair] / ms["C++"],
            "plain JAX (ms)": ms.get(f"JAX {pair}", "refuses"),
            "fdiff's first answer (s)": first,
        }
        for pair, (_, first) in ours.items()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        binary = Path(directory) / "baseline"
        subprocess.run(["g++", "-O2", "-std=c++20", SOURCE, "-o", binary], check=True)
        tables = {name.capitalize(): table(binary, name) for name in PROBLEMS}
    harness.report("saddle_particle", tables)
