"""What is to be solved, and the condition that holds at its solution."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fdiff._device.mesh import vary, varying
from fdiff._jaxpr.simplify import simplified
from fdiff._linalg.vector import Vector, nonzero
from fdiff._tracing.closures import Closure
from fdiff._tracing.trees import PyTree, perturbed, push

# A root's `eq` borders its Jacobian with gradients, which usually lie outside its range. Up to this
# many are perturbed by `_TILT` to make sure. More are left alone, to keep the system sparse.
_DENSE_BORDER, _TILT = 8, 0.05

static = lambda **options: field(metadata={"static": True}, **options)


class Box(NamedTuple):
    """Bounds, each `None` or shaped like the unknowns."""

    lower: Vector | None = None
    upper: Vector | None = None

    @property
    def absent(self) -> bool:
        return self.lower is None and self.upper is None

    def closed(self, like: Vector) -> tuple[Vector, Vector]:
        """Both sides, infinite where there is none."""
        return self.lower or like.full(-jnp.inf), self.upper or like.full(jnp.inf)

    def clip(self, x: Vector) -> Vector:
        x = x if self.lower is None else x.map(lax.max, self.lower)
        return x if self.upper is None else x.map(lax.min, self.upper)

    def pressed(self, x: Vector, gradient: Vector, reach: Any = 0.0) -> Vector | None:
        """-1 or 1 where descent presses on the lower or upper bound, within `reach`; else 0."""
        if self.absent:
            return None
        side = x.full(0, jnp.int8)
        if self.lower is not None:
            held = (x - self.lower).map(lambda d, g, r: (d <= r) & (g > 0), gradient, reach)
            side = held.where(jnp.int8(-1), side)
        if self.upper is not None:
            held = (self.upper - x).map(lambda d, g, r: (d <= r) & (g < 0), gradient, reach)
            side = held.where(jnp.int8(1), side)
        if self.lower is not None and self.upper is not None:
            side = side.map(lambda s, a, b: jnp.where((s == 0) & (a == b), -1, s), *self)
        return side

    def pin(self, x: Vector, side: Vector | None) -> Vector:
        """`x` with the held components replaced by their bounds, and so differentiable in them."""
        for sign, bound in zip((-1, 1), self):
            if side is not None and bound is not None:
                x = side.map(lax.eq, jnp.int8(sign)).where(bound, x)
        return x

    def on(self, x: Vector) -> Vector:
        """Which components lie on a bound."""
        sides = [bound for bound in self if bound is not None]
        return x.map(lambda x, a, b: (x == a) | (x == b), sides[0], sides[-1])

    def touches(self, x: Vector, side: Vector) -> Array:
        """Whether a component lies on a bound that does not hold it: a kink of the solution."""
        return free(side, self.on(x), False).any()


def _unit(x: Vector) -> Vector:
    """A scalar's unit tangent, as a literal where its type allows, so `simplified` can fold it."""
    return x.full(1) if varying(x) else Vector([x.dtype.type(1)])


def free(side: Vector | None, yes: Vector, no: Any) -> Vector:
    """`yes` in the components that no bound holds, `no` in the others."""
    return yes if side is None else side.map(lambda s, a, b: jnp.where(s == 0, a, b), yes, no)


def masked(matvec: Callable, side: Vector | None) -> Callable:
    """The operator on the free components, and zero on the held ones."""
    return lambda v: free(side, matvec(free(side, v, 0)), 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """`f` takes a `Vector`, and returns by `kind`:

    "root": a `Vector` like its argument. "minimum", "stationary": a scalar. "squares": any
    `Vector`. `modes` says which of JAX's modes can pass through `f`: "both", "forward" (it holds a
    `lax.while_loop`) or "reverse" (a `custom_vjp`).
    """

    f: Closure
    eq: Closure | None
    box: Box
    kind: str = static()
    modes: str = static()
    # Whether a root's `f` is `x - g(x)` for the user's map `g`.
    is_fixed_point: bool = static(default=False)
    ineq: Closure | None = None
    # `(v, t) -> x`. The solution is then `v`, followed by `t`.
    prox: Closure | None = None
    # Whether a root's `f` may be nonzero where the unknown is on a bound.
    is_complementarity: bool = static(default=False)
    # What the user would call each leaf of `constraints`.
    labels: tuple[str, ...] = static(default=())
    # The name and shape of each leaf of the unknowns.
    names: tuple[tuple[str, tuple], ...] = static(default=())

    @property
    def minimises(self) -> bool:
        return self.kind in ("minimum", "squares")

    @property
    def is_constrained(self) -> bool:
        return self.eq is not None or self.ineq is not None

    @property
    def is_plain(self) -> bool:
        """Whether the solution is the unknowns alone."""
        return not self.is_constrained and self.prox is None

    @property
    def is_symmetric(self) -> bool:
        return self.kind != "root" and self.prox is None

    @property
    def has_sides(self) -> bool:
        """Whether components of the solution may be held fixed, as by an active bound."""
        bounded = self.minimises and not self.box.absent
        return bounded or self.is_complementarity or (self.minimises and not self.is_plain)

    @property
    def functions(self) -> list[Closure]:
        return [f for f in (self.f, self.eq, self.ineq, self.prox) if f is not None]

    def values(self, z: Vector) -> tuple:
        """`f` and the constraints, evaluated at the answer for `z`."""
        return self.f(x := self.answer(z, None)), self.constraints(x)

    def constraints(self, x: Vector) -> Vector:
        """`eq`, then `ineq`. An `ineq` of `-inf`, from an infinite limit, becomes a finite -1."""
        limited = lambda c: jnp.where(c == -jnp.inf, -1, c)
        ineq = self.ineq(x).map(limited).leaves if self.ineq else ()
        return Vector((self.eq(x).leaves if self.eq else ()) + ineq)

    @property
    def multipliers(self) -> Vector:
        """The shapes of what follows the unknowns in a solution."""
        leaves = [c for f in (self.eq, self.ineq) if f for c in f.result.leaves]
        return Vector(leaves + ([self.prox.parameters[1]] if self.prox else []))

    def answer(self, z: Vector, side: Vector | None) -> Vector:
        """The user's unknowns at the solution `z`."""
        if self.prox is not None:
            return self.prox(self.unknowns(z), z.leaves[-1])
        return self.box.pin(self.unknowns(z), side and self.unknowns(side))

    def lagrangian(self, z: Vector, side: Vector | None) -> Array:
        x = self.answer(z, side)
        if not self.is_constrained:
            return self.objective(x)
        return self.objective(x) + Vector(z.leaves[len(x.leaves) :]).dot(self.constraints(x))

    def objective(self, x: Vector) -> Array:
        y = self.f(x)
        return y.dot(y) / 2 if self.kind == "squares" else y

    def with_gradient(self, f: Callable, x: Vector) -> tuple[Vector, Array]:
        """The gradient of a scalar function made from this problem's, and its value."""
        if self.modes != "reverse" and x.size == 1:
            value, slope = simplified(lambda x: jax.jvp(f, (x,), (_unit(x),)), x)
            return Vector([slope]), value
        if self.modes == "forward":
            return jax.jacfwd(lambda x: (f(x),) * 2, has_aux=True)(x)
        return jax.value_and_grad(f)(x)[::-1]

    def evaluate(self, x: Vector) -> tuple[Vector, Array]:
        """The residual or the gradient, which vanishes at a free solution, and the value."""
        if self.kind == "root":
            return self.f(x), jnp.zeros((), x.dtype)
        return self.with_gradient(self.objective, x)

    def unknowns(self, z: Vector) -> Vector:
        """`z` without the multipliers, which follow the unknowns in it."""
        return Vector(z.leaves[: len(self.f.parameters[0].leaves)])

    def condition(self, z: Vector, side: Vector | None) -> Vector:
        """The optimality condition, whose free components vanish at the solution `z`.

        The multipliers are those of `constraints`; that of an inactive inequality is held at zero.
        For unconstrained least squares, the multipliers, if there are any, are the residuals.
        """
        x = self.answer(z, side)
        multipliers = Vector(z.leaves[len(x.leaves) :])
        if not multipliers.leaves:
            return self.evaluate(x)[0]
        if self.prox is not None:
            subgradient = (self.unknowns(z) - x) / z.leaves[-1]
            return Vector((self.evaluate(x)[0] + subgradient).leaves + (multipliers * 0).leaves)
        if not self.is_constrained:
            gradient, _ = self.with_gradient(lambda x: multipliers.dot(self.f(x)), x)
            return gradient.join(self.f(x) - multipliers)
        if self.kind == "root" and (eq := self.eq):
            return Vector((self.f(x) + self.border(eq, x, multipliers)).leaves + eq(x).leaves)
        value = lambda x: self.objective(x) + multipliers.dot(self.constraints(x))
        return Vector(self.with_gradient(value, x)[0].leaves + self.constraints(x).leaves)

    def border(self, eq: Closure, x: Vector, weights: Vector) -> Vector:
        """A weighted sum of directions that are unlikely to lie in a singular Jacobian's range."""
        normal = self.with_gradient(lambda x: weights.dot(eq(x)), x)[0]
        if weights.size <= _DENSE_BORDER:
            slopes = self.linearized(lambda x: (eq(x), None), x)[1](x.scattered())
            sizes = (weights * lax.stop_gradient(slopes)).ravel() * (_TILT / x.size**0.5)
            normal = sum((x.scattered(k + 1) * size for k, size in enumerate(sizes)), normal)
        if not self.is_fixed_point:
            return normal
        # The weights are zero up to rounding. Spread evenly, that rounding would swamp the
        # equations of small unknowns, such as the tail of a distribution.
        size = abs(lax.stop_gradient(x))
        return normal * (size / nonzero(size.largest()) + float(jnp.finfo(x.dtype).eps) ** 0.5)

    def linearized(self, f: Callable, x: Vector) -> tuple[Vector, Callable, Any]:
        """`jax.linearize` of an `f` that returns a `Vector` and something else."""
        if self.modes == "reverse":
            y, backward, aux = jax.vjp(f, x, has_aux=True)
            forward = jax.linear_transpose(lambda ct: backward(ct)[0], y)
            return y, lambda v: forward(v)[0], aux
        if x.size > 1:
            return jax.linearize(f, x, has_aux=True)
        y, slope, aux = simplified(lambda x: jax.jvp(f, (x,), (_unit(x),), has_aux=True), x)
        return y, lambda v: slope * v.leaves[0], aux

    def along(self, f: Callable, args: tuple, rows: tuple, batched: bool = True) -> tuple:
        """`f(*args)` and its directional derivatives: one for each row of tangents if `batched`."""
        axes = varying(args)
        args, rows = vary((args, rows), axes)
        each = partial(jax.vmap, out_axes=(None, 0)) if batched else lambda g: g
        if self.modes != "reverse":
            return each(lambda *row: jax.jvp(f, args, row))(*rows)
        y, backward = jax.vjp(f, *args)
        return each(lambda *row: (y, jax.linear_transpose(backward, y)(row)[0]))(*rows)

    def pushed(self, f: Callable, tangent: PyTree) -> Vector:
        """The change of `f(self)` for a change of the closed-over values and the bounds."""
        if self.modes != "reverse":
            return push(f, (self,), (tangent,))[1]
        leaves, directions, frame = perturbed(self, tangent)
        y, backward = jax.vjp(lambda leaves: f(frame.fill(leaves)), leaves)
        return jax.linear_transpose(backward, y)((directions,))[0]
