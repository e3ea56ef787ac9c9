"""The 27 nonlinear regressions of NIST's Statistical Reference Datasets."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    model: Callable
    x: np.ndarray  # A row for each predictor.
    y: np.ndarray
    starts: np.ndarray
    certified: np.ndarray
    sum_of_squares: float

    def residual(self, b):
        return self.model(b, *self.x) - self.y


def saturation(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


def damped_hyperbola(b, x):
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def three_decays(b, x):
    return sum(b[k] * jnp.exp(-b[k + 1] * x) for k in (0, 2, 4))


def two_peaks(b, x):
    peaks = (b[k] * jnp.exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))
    return b[0] * jnp.exp(-b[1] * x) + sum(peaks)


def rational(b, x):
    degree = len(b) // 2
    above = sum(b[k] * x**k for k in range(degree + 1))
    return above / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def three_cycles(b, x):
    angles = {1: 2 * jnp.pi * x / 12, 4: 2 * jnp.pi * x / b[3], 7: 2 * jnp.pi * x / b[6]}
    return b[0] + sum(b[k] * jnp.cos(a) + b[k + 1] * jnp.sin(a) for k, a in angles.items())


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": damped_hyperbola,
    "Chwirut2": damped_hyperbola,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": three_cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": two_peaks,
    "Gauss2": two_peaks,
    "Gauss3": two_peaks,
    "Hahn1": rational,
    "Kirby2": rational,
    "Lanczos1": three_decays,
    "Lanczos2": three_decays,
    "Lanczos3": three_decays,
    "MGH09": lambda b, x: b[0] * (x**2 + b[1] * x) / (x**2 + b[2] * x + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-b[3] * x) + b[2] * jnp.exp(-b[4] * x),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, time, heat: b[0] - b[1] * time * jnp.exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / jnp.pi,
    "Thurber": rational,
}


def load(name, numbers):
    arrays = {key: np.float64(value) for key, value in numbers.items()}
    if name == "Nelson":  # Its model is of the response's logarithm.
        arrays["y"] = np.log(arrays["y"])
    return Problem(MODELS[name], **arrays)


DATA = json.loads(Path(__file__).with_name("nist_data.json").read_text())
PROBLEMS = {name: load(name, numbers) for name, numbers in DATA["problems"].items()}
