"""The 21-point Gauss-Kronrod rule on panels, with QUADPACK's estimate of its error."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import legendre

_GAUSS_POINTS = 10
# QUADPACK's constants. The two rules differ by Gauss's error, and Kronrod's error falls faster.
_SAFETY, _POWER = 200, 1.5
# Rounding alone may make the rules differ by this many epsilons of the panel's integral of |f|.
_ROUNDINGS = 8


def _rule(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes on [0, 1], and the weights of Kronrod's rule and of Gauss's."""
    gauss, gauss_weights = legendre.leggauss(n)
    # The new nodes are the zeros of Stieltjes's polynomial, which is orthogonal to all of lower
    # degree under the weight of Legendre's.
    x, w = legendre.leggauss(2 * n)
    basis = legendre.legvander(x, n + 1)
    products = basis[:, : n + 1].T @ ((w * basis[:, n])[:, None] * basis)
    stieltjes = np.append(np.linalg.solve(products[:, :-1], -products[:, -1]), 1)
    nodes = np.sort(np.append(gauss, legendre.legroots(stieltjes).real))
    weights = np.linalg.solve(legendre.legvander(nodes, 2 * n).T, np.eye(2 * n + 1)[0])
    return (nodes + 1) / 2, weights, np.insert(gauss_weights / 2, np.arange(n + 1), 0)


_NODES, _KRONROD, _GAUSS = _rule(_GAUSS_POINTS)
# A panel's ends are sampled too, and compared with the polynomial through its nodes: a peak or a
# jump could hide in the `GAP` between an end and the nearest node.
NODES, GAP = np.concatenate([[0], _NODES, [1]]), _NODES[0].item()
_basis = lambda u: legendre.legvander(2 * u - 1, 2 * _GAUSS_POINTS)
_AT_ENDS = _basis(np.arange(2)) @ np.linalg.inv(_basis(_NODES))
# The rule, its difference from Gauss's, and the polynomial's values at the two ends.
_LINEAR = np.vstack([_KRONROD, _KRONROD - _GAUSS, _AT_ENDS])
_BARYCENTRIC = 1 / np.prod(4 * (_NODES[:, None] - _NODES) + np.eye(_NODES.size), 1)


def interpolated(samples: Array, place: Array) -> Array:
    """The polynomial through one panel's samples, at a `place` between 0 and 1."""
    weights = (_BARYCENTRIC.astype(place.dtype) / (place - _NODES.astype(place.dtype)))[:, None]
    return (weights * samples[1:-1]).sum(0) / weights.sum()


class Sums(NamedTuple):
    """For each panel and element. `excess` is the `error`, or zero where that is only rounding."""

    value: Array
    error: Array
    excess: Array


def sums(samples: Array, grain: Array, width: Array, roundoff: float) -> Sums:
    """`samples` has axes for panels, nodes and elements. `grain` is a node's rounding error."""
    eps = max(float(jnp.finfo(samples.dtype).eps), roundoff)
    ends = width[:, None] * jnp.stack([samples[:, 0], samples[:, -1]])
    samples, grain = samples[:, 1:-1], grain[:, 1:-1]
    weighted = lambda w, x: width[:, None] * (w.astype(x.dtype)[..., None] * x).sum(-2)
    linear, magnitude = weighted(_LINEAR[:, None], samples), weighted(_KRONROD, jnp.abs(samples))
    value, difference, misses = linear[0], jnp.abs(linear[1]), jnp.abs(ends - linear[2:])
    spread = weighted(_KRONROD, jnp.abs(samples - (value / width[:, None])[:, None]))
    error = spread * jnp.fmin(1, (_SAFETY * difference / spread) ** _POWER)
    hidden = GAP * jnp.where(misses < jnp.inf, misses, 0).sum(0)
    error, difference = error + hidden, difference + hidden
    jitter = (jnp.abs(jnp.diff(samples, axis=1)) * grain[:, 1:, None]).sum(1)
    # Beside a singularity the jitter has no bound, and must not excuse a divergent integral.
    noise = _ROUNDINGS * eps * magnitude + jnp.fmin(jitter, eps**0.5 * magnitude)
    settled = difference <= noise
    return Sums(value, jnp.where(settled, difference, error), jnp.where(settled, 0, error))
