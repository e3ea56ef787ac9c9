"""The beam and the mixed models, in float32, against SciPy in float64."""

from functools import partial

import jax
import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import splu

from examples import beam, mixed


def compliance_by_scipy(density):
    """With its gradient, which for a compliance needs no second solve."""
    element, size = beam.element_stiffness(), 2 * beam.nodes.size
    entries = (beam.VOID + density.reshape(-1, 1) ** 3) * element.ravel()
    places = beam.freedoms.repeat(8, 1).ravel(), np.tile(beam.freedoms, 8).ravel()
    stiffness = sparse.csc_array((entries.ravel(), places))[beam.free][:, beam.free]
    u = np.zeros(size)
    u[beam.free] = splu(stiffness).solve(beam.load)
    energies = np.einsum("ei,ij,ej->e", u[beam.freedoms], element, u[beam.freedoms])
    return beam.load @ u[beam.free], -3 * density**2 * energies.reshape(density.shape)


def test_the_beam_s_compliance_and_gradient(float32):
    density = np.full((20, 60), 0.5)
    value, slope = jax.jit(jax.value_and_grad(beam.compliance))(density)
    exact = compliance_by_scipy(density)[1]
    assert value == pytest.approx(1007.02, abs=0.005)
    assert np.linalg.norm(slope - exact) < 0.01 * np.linalg.norm(exact)


def test_the_beam_becomes_a_truss(tmp_path, float32):
    density, history = beam.main(tmp_path / "plot.png")
    assert history[-1] == pytest.approx(compliance_by_scipy(density.astype(float))[0], rel=1e-2)
    assert history[-1] < 240 and density.mean() == pytest.approx(0.5, abs=1e-3)
    assert (abs(density - 0.5) > 0.4).mean() > 0.6 and imread(tmp_path / "plot.png").std() > 0


def precision(name, p):
    if name == "series":
        phi, n = np.tanh(p[2]), 2000
        own = np.r_[np.sqrt(1 - phi**2), np.ones(n - 1)]
        shocks = sparse.diags_array([own, np.full(n - 1, -phi)], offsets=[0, -1])
        return shocks.T @ shocks * np.exp(-2 * p[1])
    steps = sparse.csr_array(np.diff(np.eye(50), axis=0))
    roughness = sparse.kronsum(steps.T @ steps, steps.T @ steps)
    return (roughness + sparse.eye_array(2500) * np.exp(-2 * p[2])) * np.exp(-2 * p[1])


def laplace_by_scipy(name, counts, p):
    q, counts = precision(name, p).tocsc(), counts.ravel()
    u, logdet = np.log(counts + 0.5) - p[0], lambda lu: np.log(abs(lu.U.diagonal())).sum()
    for _ in range(7):
        hessian = splu((q + sparse.diags_array(mean := np.exp(p[0] + u))).tocsc())
        u = u - hessian.solve(q @ u + mean - counts)
    joint = u @ q @ u / 2 + np.sum(np.exp(p[0] + u) - counts * (p[0] + u))
    return joint + (logdet(hessian) - logdet(splu(q))) / 2


def slope_and_curvature(f, p, h=1e-3):
    steps = h * np.eye(len(p))
    slope = lambda p: np.array([f(p + s) - f(p - s) for s in steps]) / (2 * h)
    return slope(p), np.array([slope(p + s) - slope(p - s) for s in steps]) / (2 * h)


@pytest.mark.sweep
def test_the_laplace_approximation_has_the_right_curvature(float32):
    model, p = mixed.series(np.random.default_rng(0)), np.array([0.9, -1, 1])
    exact = slope_and_curvature(lambda p: laplace_by_scipy("series", model.counts, p), p)[1]
    found = jax.jit(jax.hessian(lambda p: mixed.laplace(model, p)[0]))(p)
    assert_allclose(found, exact, atol=1e-3 * abs(exact).max())


@pytest.mark.sweep
def test_the_mixed_models_estimates_and_standard_errors(tmp_path, float32):
    models, fits = mixed.main(tmp_path / "plot.png")
    for name, (best, errors, _) in fits.items():
        exact = partial(laplace_by_scipy, name, models[name].counts)
        slope, curvature = slope_and_curvature(exact, best)
        assert_allclose(errors, np.sqrt(np.linalg.inv(curvature).diagonal()), rtol=5e-3)
        assert (abs(np.linalg.solve(curvature, slope)) < 0.02 * errors).all()
        assert (abs(best - list(models[name].truth.values())) < 3 * errors).all()
    assert imread(tmp_path / "plot.png").std() > 0
