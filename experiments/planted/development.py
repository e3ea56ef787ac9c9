"""The families that the solvers are tuned on."""

from experiments.planted.family import Family, every, neighbour


def parabolas(xp, w, curvature):
    """Rosenbrock's valley in each pair of unknowns."""
    return w - curvature * every(xp, w, 2, 1) * neighbour(xp, w, -1) ** 2


def cubic_chain(xp, w, curvature):
    return w + curvature * w**3 / 3 - 0.4 * neighbour(xp, w, -1)


def diffusion(xp, w, curvature):
    return w - 0.3 * (neighbour(xp, w, -1) + neighbour(xp, w, 1)) + curvature * xp.tanh(w)


def waves(xp, w, curvature):
    return w + curvature * every(xp, w, 2, 0) * xp.sin(neighbour(xp, w, 1))


def spirals(xp, w, curvature):
    """Each pair turns by an angle that grows with its radius."""
    across = every(xp, w, 2, 1) * neighbour(xp, w, -1) - every(xp, w, 2, 0) * neighbour(xp, w, 1)
    paired = xp.arange(w.size) < w.size - w.size % 2
    angle = 0.3 * curvature * paired.astype(w.dtype) * xp.log(1 + w**2 + across**2)
    return xp.cos(angle) * w + xp.sin(angle) * across


def gates(xp, w, curvature):
    """The middle unknown of each three is scaled and moved by the other two."""
    left, right = neighbour(xp, w, -1), neighbour(xp, w, 1)
    gate = curvature * every(xp, w, 3, 1)
    return w * xp.sqrt(1 + gate * left**2) + 0.5 * gate * left * right


def transport(xp, w, curvature):
    """A flux that is carried one way, over short and long distances."""
    flux = w + curvature * xp.arcsinh(2 * w) / 2
    return flux - 0.35 * neighbour(xp, flux, 1) + 0.25 * neighbour(xp, flux, 4)


def folds(xp, w, curvature):
    """Two shears in a row: over a bump, then along a hyperbola."""
    w = w + curvature * every(xp, w, 2, 1) / (1 + neighbour(xp, w, -1) ** 2)
    return w + 0.3 * curvature * every(xp, w, 2, 0) * xp.sqrt(1 + neighbour(xp, w, 3) ** 2)


FAMILIES = {
    "valley": Family(parabolas, lambda xp, z: z**2 / 2, lambda xp, z: z, extent=1e3),
    "exponential": Family(
        cubic_chain, lambda xp, z: xp.exp(z) - z, lambda xp, z: xp.exp(z) - 1, extent=6
    ),
    "saturating": Family(
        diffusion, lambda xp, z: xp.logaddexp(z, -z), lambda xp, z: xp.tanh(z), extent=2.5
    ),
    "quartic": Family(waves, lambda xp, z: z**2 / 2 + z**4 / 4, lambda xp, z: z + z**3, extent=30),
    "spiral": Family(
        spirals, lambda xp, z: xp.sqrt(1 + z**2), lambda xp, z: z / xp.sqrt(1 + z**2), extent=8
    ),
    "gated": Family(gates, lambda xp, z: xp.cosh(z), lambda xp, z: xp.sinh(z), extent=8),
    "transport": Family(
        transport,
        lambda xp, z: z * xp.arctan(z) - xp.log1p(z**2) / 2,
        lambda xp, z: xp.arctan(z),
        extent=15,
        reach=4,
    ),
    "folded": Family(
        folds,
        lambda xp, z: z**2 / 2 - 0.2 * xp.cos(1.5 * z),
        lambda xp, z: z + 0.3 * xp.sin(1.5 * z),
        extent=100,
        reach=3,
    ),
}
