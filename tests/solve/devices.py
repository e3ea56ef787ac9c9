"""Run by `test_devices.py` in processes of their own, since devices are fixed at start-up."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fdiff

jax.config.update("jax_enable_x64", True)
C = np.linspace(1, 2, 2048)


def spread(mesh, values):
    return jax.make_array_from_callback(
        values.shape, NamedSharding(mesh, P("i")), values.__getitem__
    )


def sharded_unknowns(axis_type, solvers):
    mesh = jax.make_mesh((jax.device_count(),), ("i",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        for solve in solvers:
            both = jax.jit(jax.value_and_grad(lambda c, x0, solve=solve: solve(c, x0).sum()))
            args = spread(mesh, C), spread(mesh, np.ones_like(C))
            compiled = both.lower(*args).compile()
            assert "all-gather" not in compiled.as_text()
            total, slopes = compiled(*args)
            np.testing.assert_allclose(total, np.log(C).sum(), rtol=1e-10)
            for shard in slopes.addressable_shards:
                assert shard.data.size == C.size // jax.device_count()
                np.testing.assert_allclose(shard.data, 1 / C[shard.index], rtol=1e-8)
        np.testing.assert_allclose(solvers[0](*args).sum(), np.log(C).sum(), rtol=1e-10)


def inside_shard_map():
    mesh = jax.make_mesh((jax.device_count(),), ("i",), axis_types=(AxisType.Auto,))
    c = spread(mesh, C)

    def own_problem(c):
        scalar = fdiff.root(lambda x: jnp.exp(x) - c[0], 0.0)
        return scalar + by_argmin(c[:3], jnp.zeros(3)) + by_root(c, jnp.zeros(c.shape))[:3]

    def shared_problem(c):
        loss = lambda w: jax.lax.psum(((w[0] - c) ** 2 + (w[1] - c * c) ** 2).sum(), "i")
        return fdiff.argmin(loss, jnp.zeros(2))

    def slopes(f, out):
        mapped = jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=out)
        return jax.jit(jax.grad(lambda c: mapped(c).sum()))(c)

    weights = np.tile(
        np.r_[5, 2, 2, np.zeros(C.size // jax.device_count() - 3)], jax.device_count()
    )
    np.testing.assert_allclose(slopes(own_problem, P("i")), weights / C, atol=1e-9)
    np.testing.assert_allclose(slopes(shared_problem, P()), (1 + 2 * C) / C.size, rtol=1e-9)


def constrained_on_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("i",), (AxisType.Explicit,))):
        c = jax.device_put(C[:8], P("i"))
        x = fdiff.argmin(lambda x: ((x - c) ** 2).sum(), c, eq=jnp.sum)
    assert x.sharding == c.sharding
    np.testing.assert_allclose(x, C[:8] - C[:8].mean(), atol=1e-12)


def scalar_nests():
    """Many in sharded lanes, and one beside sharded data."""
    square = lambda p: fdiff.root(lambda y: fdiff.root(lambda x: x * x - y, 1.0) - p, 1.0)
    both = jax.jit(lambda c: (jax.vmap(square)(c), square(c.mean()) * c))
    for kind in (AxisType.Auto, AxisType.Explicit):
        c = spread(jax.make_mesh((jax.device_count(),), ("i",), axis_types=(kind,)), C)
        np.testing.assert_allclose(both(c), [C**2, 2.25 * C], rtol=1e-10)


def by_root(c, x0):
    return fdiff.root(lambda x: jnp.exp(x) - c, x0, method="newton-krylov")


def by_argmin(c, x0, method=None):
    return fdiff.argmin(lambda x: (jnp.exp(x) - c * x).sum(), x0, method=method, bounds=(-1, 9))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    if sys.argv[1:]:
        jax.distributed.initialize(sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))
        sharded_unknowns(AxisType.Auto, [by_argmin])
    else:
        sharded_unknowns(AxisType.Auto, [by_root])
        sharded_unknowns(AxisType.Explicit, [by_root, lambda c, x0: by_argmin(c, x0, "lbfgs")])
        inside_shard_map()
        scalar_nests()
        constrained_on_an_explicit_mesh()
