"""Patterns, one kind of operation at a time, against dense Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO, BCSR
from scipy import linalg, sparse

import fdiff
from fdiff._sparse import loops

N = 12
BAND = np.eye(N) + np.eye(N, k=2)
INDEX = np.array([3, 0, 3, 11, 7])
POINTS = np.random.default_rng(0).uniform(-1, 1, (64, N))


def seen(f, points=POINTS, jacobian=jax.jacfwd):
    """Where the dense Jacobian is nonzero at one of the points."""
    dense = np.asarray(jax.jit(jax.vmap(jacobian(f)))(points))
    return (dense != 0).any(0).reshape(-1, points[0].size)


def grid(x):
    return x.reshape(3, 4)


def convolve(image, kernel, **options):
    return lax.conv_general_dilated(image, kernel, [2], [(2, -1)], **options)


def recurrence(x, length, reverse=False):
    """Each result depends on its own slice and on the two before."""
    step = lambda c, t: ((c[1], t), c[0] * jnp.sin(t) + c[1])
    return lax.scan(step, (x[0], 1.0), jnp.resize(x, length), reverse=reverse)[1]


def fill_in(x, steps):
    step = lambda i, y: y.at[i % N].set(x[i % N] * x[(i + 5) % N])
    return lax.fori_loop(0, steps, step, x)


@jax.custom_jvp
def mirrored(x):
    return x


mirrored.defjvp(lambda x, dx: (x[0], dx[0][::-1]))

EXACT = {
    "slices": lambda x: x[1:9:2] * x[::-3],
    "pad": lambda x: lax.pad(x[1:], x[0], [(-2, 3, 1)]),
    "roll": lambda x: jnp.roll(grid(x), (1, -1), (0, 1)).T * grid(x).T,
    "reshape": lambda x: lax.reshape(grid(x), (N,), (1, 0)),
    "split and stack": lambda x: jnp.stack(jnp.unstack(grid(x))[::-1], 1) * jnp.split(x, 4)[1],
    "tile and repeat": lambda x: jnp.tile(x, 2) * jnp.repeat(x, 2),
    "edge padding": lambda x: jnp.pad(grid(x), 2, "reflect") * jnp.pad(grid(x), 2, "wrap"),
    "gather": lambda x: x[INDEX] * x[jnp.argsort(INDEX) - 3],
    "gather of rows": lambda x: grid(x)[np.array([[2], [0]]), 1:3],
    "batched gather": lambda x: jnp.take_along_axis(grid(x), np.array([[1], [3], [0]]), 1),
    "out of bounds": lambda x: x.at[INDEX + 3].get(mode="fill", fill_value=0) * x[INDEX + 4],
    "scatter": lambda x: x.at[INDEX].set(x[5:10]),
    "scatter of rows": lambda x: grid(x).at[:, np.array([0, 9])].set(grid(x)[::-1, 1:3]),
    "segments": lambda x: jax.ops.segment_sum(x[:5] ** 2, INDEX, 8),
    "scatter max": lambda x: x.at[INDEX].max(x[5:10]),
    "dynamic slices": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, [11], [3]), [2]),
    "reductions": lambda x: grid(x).sum(0) * grid(x).max(1)[:, None] + grid(x).prod(0),
    "cumulative": lambda x: lax.cumsum(grid(x), 1, reverse=True) + jnp.cumprod(grid(x), 0),
    "matrix": lambda x: BAND @ jnp.sin(x @ BAND),
    "made matrix": lambda x: (jnp.eye(N, k=1) + jnp.diag(jnp.arange(N) % 2.0)) @ x,
    "varying matrix": lambda x: (jnp.diag(x) + x[0] * jnp.eye(N, k=1)) @ x,
    "batched product": lambda x: jnp.einsum("bi,bj,ij->bi", grid(x), grid(x), BAND[:4, :4]),
    "BCOO": jax.grad(lambda x: jnp.sin(BCOO.from_scipy_sparse(sparse.coo_array(BAND)) @ x).sum()),
    "BCSR": lambda x: BCSR.from_scipy_sparse(sparse.csr_array(BAND[:4, :3])) @ grid(x),
    "diagonal": lambda x: jnp.diagonal(grid(x)),
    "convolution": lambda x: jnp.convolve(x, jnp.array([1.0, 0.0, 0.0, 2.0]), "same"),
    "groups": lambda x: convolve(
        x.reshape(1, 2, 6), BAND[:4, None, :3], feature_group_count=2, lhs_dilation=[3]
    ),
    "kernel": lambda x: convolve(BAND[:2, None], x.reshape(4, 1, 3), rhs_dilation=[2]),
    "kernel gradient": jax.grad(
        lambda x: jnp.sum(
            convolve(BAND[None, :2], x.reshape(4, 1, 3), feature_group_count=2) ** 2,
        )
    ),
    "pool": lambda x: lax.reduce_window(grid(x), -jnp.inf, lax.max, (2, 2), (1, 2), "SAME"),
    "pool gradient": jax.grad(lambda x: lax.reduce_window(x, 0.0, lax.add, [3], [2], "SAME").var()),
    "mask": lambda x: jnp.where(np.arange(N) % 3 == 0, x, x[::-1]) * (jnp.arange(N) < 9),
    "where": lambda x: jnp.where(x[0] > 0, x, x[::-1]),
    "cond": lambda x: lax.cond(x[0] > 0, lambda: x * x, lambda: jnp.roll(x, 1)),
    "constant cond": lambda x: lax.switch(2, [jnp.flip, jnp.cumsum, jnp.sin], x),
    "sort": lambda x: jnp.sort(grid(x), 1),
    "traced index": lambda x: grid(x)[jnp.argmax(x[:3]), 1:],
    "traced update": lambda x: grid(x).at[jnp.argmax(x[:3])].add(x[:4]),
    "half traced": lambda x: grid(x).at[np.arange(3), grid(x).argmax(1)].set(grid(x)[:, 0] ** 2),
    "determinants": jax.grad(lambda x: jnp.exp(jnp.linalg.det(x.reshape(3, 2, 2))).sum()),
    "traced window": lambda x: lax.dynamic_update_slice(
        grid(x), x[None, :2], [jnp.argmax(x[:3]), 1]
    ),
    "interpolation": lambda x: jnp.interp(np.array([0.5, 7.25]), np.arange(12.0), x),
    "fft": lambda x: jnp.abs(jnp.fft.rfft(grid(x))),
    "batch of solves": lambda x: jax.vmap(lambda r: jnp.linalg.solve(jnp.eye(4) + r, r))(grid(x)),
    "short scan": lambda x: recurrence(x, 9, reverse=True),
    "long scan": lambda x: recurrence(x, 40),
    "long reverse scan": lambda x: recurrence(x, 40, reverse=True),
    "short fori_loop": lambda x: fill_in(x, 5),
    "long fori_loop": lambda x: fill_in(x, 21),
    "map": lambda x: lax.map(lambda i: x[i % N] * x[i // 3], jnp.arange(30)),
    "while_loop": lambda x: lax.while_loop(
        lambda c: c[0] < 3 * x[0], lambda c: (c[0] + 1, jnp.roll(c[1], 4) * 2), (0.0, x)
    )[1],
    "stop_gradient": lambda x: x * lax.stop_gradient(x[::-1]) + jnp.floor(x[0]),
    "custom rule": lambda x: jax.checkpoint(mirrored)(jax.nn.relu(x)),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_pattern_is_what_some_point_shows(name):
    pattern = fdiff.sparsity(EXACT[name])(POINTS[0])
    np.testing.assert_array_equal(pattern.toarray(), seen(EXACT[name]))


def test_entries_that_happen_to_be_zero_stay():
    pattern = fdiff.sparsity(lambda x: x[:-1] * x[1:])(jnp.zeros(5))
    assert isinstance(pattern, sparse.csr_array)
    assert (pattern.dtype, pattern.shape, pattern.nnz) == (bool, (4, 5), 8)


def test_an_operation_without_a_rule_is_a_dense_block():
    solve = lambda b: lax.linalg.tridiagonal_solve(jnp.zeros(3), jnp.ones(3), jnp.zeros(3), b)
    pattern = fdiff.sparsity(lambda x: (solve(x[:3, None]), x[3:]))(jnp.ones(5))
    np.testing.assert_array_equal(pattern.toarray(), linalg.block_diag(np.ones((3, 3)), 1, 1))


def test_dependence_through_a_mutable_array_is_not_lost():
    def f(x):
        store = jax.new_ref(jnp.zeros(N))
        store[...] = x[::-1]
        return store[...] * x

    assert (fdiff.sparsity(f)(POINTS[0]).toarray() >= np.eye(N) + np.eye(N)[::-1]).all()


def test_fdiff_s_constructs_keep_lanes_and_elements_apart():
    looped = lambda x: fdiff.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] ** 2), (0, x))
    on_host = lambda x: jax.vmap(fdiff.blackbox(np.sin))(grid(x))
    patterns = [fdiff.sparsity(f)(POINTS[0]).toarray() for f in (looped, on_host)]
    np.testing.assert_array_equal(patterns, [np.eye(N), np.kron(np.eye(3), np.ones((4, 4)))])


def test_a_custom_vjp_is_read_from_its_backward_rule():
    f = jax.custom_vjp(lambda x: x[:3])
    f.defvjp(lambda x: (x[:3], None), lambda _, g: (jnp.pad(g, (N - 3, 0)),))
    pattern = fdiff.sparsity(f)(POINTS[0])
    np.testing.assert_array_equal(pattern.toarray(), seen(f, jacobian=jax.jacrev))


def test_traced_values_may_be_anything_but_keep_the_zeros_around_them():
    counts = []

    def count(matrix, index, scale):
        for f in (lambda x: matrix @ x, lambda x: x[index], lambda x: (scale * BAND) @ x):
            counts.append(fdiff.sparsity(f)(POINTS[0]).nnz)

    count(BAND, INDEX, 0.0)
    jax.eval_shape(count, BAND, INDEX, 0.0)
    assert counts == [22, 5, 0, N * N, 5 * N, 22]


def test_integer_arrays_in_the_argument_may_be_anything():
    f = lambda p: p["x"][p["at"]] if p["on"] else p["x"]
    assert fdiff.sparsity(f)({"x": jnp.ones(4), "at": jnp.array([1]), "on": True}).nnz == 4


@pytest.mark.parametrize("patience", [0, np.inf])
def test_a_scan_too_large_to_lay_out_is_stepped_or_overestimated(monkeypatch, patience):
    monkeypatch.setattr(loops, "MAX_ENTRIES", 200)
    monkeypatch.setattr(loops, "_PATIENCE_IF_INDEXED", patience)
    monkeypatch.setattr(loops, "_PATIENCE", patience)
    smooth = lambda x: lax.scan(lambda c, _: (c + jnp.roll(c, 3), c), x, length=30)[1]
    for f, exact in ((lambda x: fill_in(x, 21), patience > 0), (smooth, False)):
        pattern, truth = fdiff.sparsity(f)(POINTS[0]).toarray(), seen(f)
        assert (pattern >= truth).all()
        assert (pattern == truth).all() == exact


def test_a_long_recurrence_and_a_dense_intermediate_cost_no_square():
    n = 100_000
    total = lambda x: lax.scan(lambda c, t: (c + t * t, t), 0.0, x)
    f = lambda x: (total(x), jnp.var(x), jnp.cumsum(x)[-1], jax.nn.softmax(x)[0])
    assert fdiff.sparsity(f)(jax.ShapeDtypeStruct((n,), float)).nnz == 5 * n


def test_a_pattern_past_the_limit_is_refused_with_the_cause():
    x = jax.ShapeDtypeStruct((100_000,), float)
    with pytest.raises(fdiff.FdiffError, match="more than 50,000,000 entries"):
        fdiff.sparsity(lambda x: x - x.mean())(x)
    with pytest.raises(ValueError, match=r"gather with an index that is traced at .*test_sparsity"):
        fdiff.sparsity(lambda x: x[jnp.argsort(x)])(x)


def test_reading_a_pattern_runs_no_effect():
    calls = []

    def f(x):
        jax.debug.callback(calls.append, 1.0)
        return x * jax.pure_callback(lambda: calls.append(2) or np.ones(3), jnp.ones(3))

    assert fdiff.sparsity(f)(jnp.ones(3)).nnz == 3
    assert not calls


def _on_a_clock(x):
    step = lambda t, a: (t + 0.1, jnp.where(3 * t - 0.3 <= jnp.round(10 * t) * 0.3 - 0.3, *a))
    return lax.scan(step, 0.0, (x, x[::-1]))[1]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[jnp.floor(jnp.arange(60) * 49.0 / 49).astype(int)],
        lambda x: jnp.where(jnp.arange(60) / 10 == jnp.arange(60) * 0.1, x, x[::-1]),
        jax.grad(lambda x: x[(jnp.arange(60) * 49.0 / 49).astype(int)] @ x),
        _on_a_clock,
    ],
)
def test_constants_that_rounding_decides_give_both_outcomes(f):
    x = np.linspace(1, 2, 60)
    found = jax.jit(fdiff.sparse_jacobian(f))(x)
    np.testing.assert_array_equal(found.todense(), jax.jit(jax.jacfwd(f))(x))
    assert found.nse <= 3 * 60


def test_constants_that_do_not_round_stay_exact():
    halves = lambda x: x[jnp.floor((jnp.arange(N) + 1.0) / 2).astype(int)]
    clear = lambda x: jnp.where(jnp.linspace(0, 1, N) < 0.5, x, x[::-1])
    assert [fdiff.sparsity(f)(POINTS[0]).nnz for f in (halves, clear)] == [N, N]


def test_indices_that_become_an_array_under_jit_are_constants():
    def picked(u, order):
        k = jnp.array(order)
        assert fdiff.sparsity(lambda u: u[k])(u).nnz == 1000
        return fdiff.sparse_jacobian(lambda u: u[k])(u) @ u

    for seed in range(2):
        order = np.random.default_rng(seed).permutation(1000)
        found = jax.jit(lambda u, order=order: picked(u, order))(jnp.arange(1000.0))
        np.testing.assert_array_equal(found, order)
