"""Estimate a Weibull law of lifetimes by maximum likelihood, with two kinds of standard error.

Parts that still work when the trial ends are censored: only a lower bound on their life is known.
Run it with `python -m examples.likelihood [PLOT.png]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff

END = 6.0
years = np.minimum(5 * np.random.default_rng(0).weibull(1.8, size=200), END)
failed = years < END
times = np.linspace(0.01, 10, 200)


def log_survival(law, t):
    shape, scale = law
    return -((t / scale) ** shape)


def log_likelihood(law, counts):
    hazard = jax.vmap(fdiff.D(lambda t: -log_survival(law, t)))(years)
    return counts @ (failed * jnp.log(hazard) + log_survival(law, years))


def estimate(counts):
    """The likeliest shape and scale, if each part is counted as often as `counts` says."""
    return fdiff.argmax(lambda law: log_likelihood(law, counts), jnp.ones(2), bounds=(0.01, None))


@jax.jit
def analyse(counts):
    law, backprop = fdiff.vjp_J(estimate)(counts)
    influence = jax.vmap(backprop)(jnp.eye(2))  # d law / d counts
    covariance = jnp.linalg.inv(-fdiff.hessian(log_likelihood)(law, counts))
    survival = lambda law: jnp.exp(log_survival(law, times))
    slopes = fdiff.jacobian(survival)(law)
    return {
        "estimate": law,
        "error": jnp.sqrt(jnp.diag(covariance)),
        # How far each part moves the estimate gives errors that hold if the law is not Weibull.
        "robust error": jnp.linalg.norm(influence, axis=1),
        "survival": survival(law),
        "survival error": jnp.sqrt(jnp.sum(slopes @ covariance * slopes, axis=1)),  # delta method
    }


def plot(survival, margin, path):
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    axes.plot(times, survival, label="fit")
    axes.fill_between(times, survival - margin, survival + margin, alpha=0.3, label="95% interval")
    seen = times[times < END]
    axes.step(seen, (years > seen[:, None]).mean(axis=1), "k", lw=1, label="observed")
    axes.set(xlabel="years", ylabel="share still working")
    axes.legend()
    figure.savefig(path)


def main(path="likelihood.png"):
    found = jax.device_get(fdiff.checked(analyse)(np.ones(years.size)))
    for row in zip(("shape", "scale"), found["estimate"], found["error"], found["robust error"]):
        print("{} {:.3f}, standard error {:.3f} (robust {:.3f})".format(*row))
    plot(found["survival"], 1.96 * found["survival error"], path)
    return found


if __name__ == "__main__":
    main(*sys.argv[1:])
