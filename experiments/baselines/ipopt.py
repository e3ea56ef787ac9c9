"""IPOPT through CasADi, on JAX's functions and their exact derivatives."""

import casadi
import jax
import jax.numpy as jnp
import numpy as np

QUIET = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": False}


class _Function(casadi.Callback):
    """`f` of dense vectors of these `sizes`, whose results have these `patterns`."""

    def __init__(self, f, sizes, patterns):
        super().__init__()
        self.f, self.sizes, self.patterns = jax.jit(f), sizes, patterns
        self.construct("f", {})

    def get_n_in(self):
        return len(self.sizes)

    def get_n_out(self):
        return len(self.patterns)

    def get_sparsity_in(self, i):
        return casadi.Sparsity.dense(self.sizes[i])

    def get_sparsity_out(self, i):
        return self.patterns[i]

    def eval(self, args):
        results = self.f(*(np.array(a).ravel() for a in args))
        shaped = lambda y, p: casadi.DM(np.reshape(np.array(y, float), p.shape))
        return [casadi.project(shaped(y, p), p) for y, p in zip(results, self.patterns)]


def by_ipopt(f, eq, ineq, start, bounds):
    """The point, whether IPOPT reports success, and its iterations."""
    g, dense = lambda x: jnp.concatenate([eq(x), ineq(x)]), casadi.Sparsity.dense
    n, m, equalities = start.size, *(jax.eval_shape(c, start).size for c in (g, eq))
    hessian = lambda x, _, w, y: [jax.hessian(lambda x: w[0] * f(x) + y @ g(x))(x)]
    values = _Function(lambda x: (f(x), g(x)), [n], [dense(1), dense(m)])
    derivatives = {
        "grad_f": _Function(lambda x, _: jax.value_and_grad(f)(x), [n, 0], [dense(1), dense(n)]),
        "jac_g": _Function(lambda x, _: (g(x), jax.jacfwd(g)(x)), [n, 0], [dense(m), dense(m, n)]),
        "hess_lag": _Function(hessian, [n, 0, 1, m], [casadi.Sparsity.upper(n)]),
    }
    x = casadi.MX.sym("x", n)
    options = QUIET | derivatives | {"no_nlp_grad": True, "calc_lam_p": False}
    options["show_eval_warnings"] = False
    solver = casadi.nlpsol("solver", "ipopt", dict(zip("xfg", (x, *values(x)))), options)
    lower = np.where(np.arange(m) < equalities, 0, -np.inf)
    found = solver(x0=start, lbx=bounds[0], ubx=bounds[1], lbg=lower, ubg=np.zeros(m))
    return np.array(found["x"]).ravel(), solver.stats()["success"], solver.stats()["iter_count"]
