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


FAMILIES = {
    "valley": Family(parabolas, lambda xp, z: z**2 / 2, lambda xp, z: z, extent=1e3),
    "exponential": Family(
        cubic_chain, lambda xp, z: xp.exp(z) - z, lambda xp, z: xp.exp(z) - 1, extent=6
    ),
    "saturating": Family(
        diffusion, lambda xp, z: xp.logaddexp(z, -z), lambda xp, z: xp.tanh(z), extent=2.5
    ),
    "quartic": Family(waves, lambda xp, z: z**2 / 2 + z**4 / 4, lambda xp, z: z + z**3, extent=30),
}
