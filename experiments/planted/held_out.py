"""The families that are only reported on. Whoever tunes a solver should not read or run them."""

from experiments.planted.family import Family, every, neighbour


def hyperbolas(xp, w, curvature):
    """Each pair slides along its hyperbola, by an amount that depends on the product it keeps."""
    first, second = every(xp, w, 2, 0), every(xp, w, 2, 1)
    product = w * (first * neighbour(xp, w, 1) + second * neighbour(xp, w, -1))
    return w * xp.exp(0.4 * xp.log1p(curvature) * (first - second) * xp.arctan(product))


def corners(xp, w, curvature):
    """In each three, an unknown turns a corner when the one before it, once moved, passes 0."""
    for phase in (1, 2):
        before = neighbour(xp, w, -1)
        w = w + 0.3 * curvature * every(xp, w, 3, phase) * before * (1 + xp.tanh(before))
    return w


def springs(xp, w, curvature):
    """The gradient of a convex energy: springs to second neighbours, stiff only when stretched."""

    def tension(stretch):
        return 0.2 * stretch + 0.25 * curvature * (stretch + xp.sqrt(0.25 + stretch**2))

    return w + tension(w - neighbour(xp, w, -2)) - tension(neighbour(xp, w, 2) - w)


def lenses(xp, w, curvature):
    """Each four shrink by a factor that grows with their radius, and then leak into the next."""
    sums = sum(neighbour(xp, w, k) ** 2 for k in range(4)) * every(xp, w, 4, 0)
    squared_radius = sum(neighbour(xp, sums, -k) for k in range(4))
    w = w / (1 + curvature * squared_radius / 4) ** 0.25
    return w + 0.4 * neighbour(xp, w, -1)


def ramp(xp, z):
    """Quadratic on the right, and linear on the left."""
    angle = xp.arcsinh(z)
    return xp.exp(2 * angle) / 4 + angle / 2 - z


STAIRS = (-2.5, 0, 2.5)  # Where a slope rises, with plateaus in between.

FAMILIES = {
    "squeezed": Family(hyperbolas, ramp, lambda xp, z: xp.exp(xp.arcsinh(z)) - 1, extent=12),
    "cornered": Family(
        corners,
        lambda xp, z: (1 + z**2) ** 0.75 / 1.5,
        lambda xp, z: z / (1 + z**2) ** 0.25,
        extent=100,
        reach=2,
    ),
    "sprung": Family(
        springs,
        lambda xp, z: sum(xp.logaddexp(z - stair, stair - z) for stair in STAIRS),
        lambda xp, z: sum(xp.tanh(z - stair) for stair in STAIRS),
        extent=5,
        reach=2,
    ),
    "lensed": Family(
        lenses,
        lambda xp, z: 2 * xp.exp(z**2 / 4),
        lambda xp, z: z * xp.exp(z**2 / 4),
        extent=4.5,
        reach=4,
    ),
}
