"""Fit a population's drug kinetics: daily oral doses, absorbed after a lag, under `vmap`."""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import fdiff

DOSE = 100.0
HOURS = np.array([0, 1.5, 2.5, 4, 8, 23, 49.5, 50.5, 52, 56, 71])
NAMES = ("absorption, 1/h", "clearance, L/h", "volume, L", "lag, h")
TRUTH = np.array([1.1, 3.0, 30.0, 0.8])
NOISE = 0.05


def concentration(parameters, weight, hours=HOURS):
    """One patient's blood levels. Each dose reaches the gut `lag` hours after it is taken."""
    absorption, clearance, volume, lag = parameters
    clearance, volume = clearance * (weight / 70) ** 0.75, volume * weight / 70

    def kinetics(y, t):
        gut, blood = y
        return -absorption * gut, absorption * gut - clearance / volume * blood

    due = lambda y, t: jnp.sin(2 * jnp.pi * (t - lag) / 24)
    dose = fdiff.Event(due, lambda y, t: (y[0] + DOSE, y[1]), direction=1)
    return fdiff.odeint(kinetics, (0.0, 0.0), hours, events=[dose])[1] / volume


def fit(weights, levels):
    """The population's parameters, and their standard errors from the Jacobian."""

    def residual(logs):
        predicted = jax.vmap(concentration, (None, 0))(jnp.exp(logs), weights)
        return jnp.log(predicted[:, 1:] / levels).ravel()

    logs = fdiff.least_squares(residual, jnp.log(jnp.array([0.6, 5.0, 20.0, 0.4])))
    jacobian, misfit = fdiff.jacobian(residual)(logs), residual(logs)
    variance = misfit @ misfit / (misfit.size - logs.size)
    errors = jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)))
    return jnp.exp(logs), jnp.exp(logs) * errors


def closed_form(parameters, weights):
    """The same levels as a sum of Bateman's curves, to simulate the trial with."""
    absorption, clearance, volume, lag = parameters
    sizes = weights[:, None] / 70
    decay = clearance / volume * sizes**-0.25
    since = np.maximum(HOURS[1:] - lag - 24 * np.arange(3)[:, None, None], 0)
    shape = (np.exp(-decay * since) - np.exp(-absorption * since)).sum(0)
    return DOSE / (volume * sizes) * absorption / (absorption - decay) * shape


def trial(patients):
    rng = np.random.default_rng(0)
    weights = rng.uniform(45, 110, patients)
    levels = closed_form(TRUTH, weights)
    return weights, levels * np.exp(NOISE * rng.normal(size=levels.shape))


def main(plot="dosing.png", patients=40):
    weights, levels = trial(patients)
    parameters, errors = jax.jit(fit)(weights, levels)
    for name, value, error, truth in zip(NAMES, parameters, errors, TRUTH):
        print(f"{name:16} {value:7.3f} ± {error:.3f}   (simulated with {truth})")
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    hours = np.linspace(0, 72, 400)
    for i in np.argsort(weights)[[0, patients // 2, -1]]:
        curve = concentration(parameters, weights[i], hours)
        (line,) = axes.plot(hours, curve, label=f"{weights[i]:.0f} kg")
        axes.plot(HOURS[1:], levels[i], "o", color=line.get_color(), markersize=4)
    axes.set(xlabel="hours", ylabel="concentration (mg/L)", title="Three of the patients")
    axes.legend()
    figure.savefig(plot)
    return parameters, errors


if __name__ == "__main__":
    main(*sys.argv[1:])
