"""From what the user passed to a `Problem`: pytrees to vectors, dtypes, and checks of both."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._device.mesh import vary, varying
from fdiff._jaxpr import checks
from fdiff._jaxpr.precision import roundoff
from fdiff._jaxpr.walker import equations, has_custom_rule
from fdiff._linalg.vector import Vector
from fdiff._solve.problem import Box, Problem
from fdiff._tracing import compat
from fdiff._tracing.closures import Closure, stage
from fdiff._tracing.trees import Frame, PyTree, is_array, is_concrete, is_inexact, promote, split

# Solver -> the kind of problem that it poses.
KINDS = {
    **dict.fromkeys(("root", "linalg.solve", "fixed_point", "complementarity"), "root"),
    **dict.fromkeys(("argmin", "argmax", "min_value", "max_value"), "minimum"),
    "stationary": "stationary",
    "least_squares": "squares",
}
VALUES = ("min_value", "max_value")
MAXIMA = ("argmax", "max_value")


class Layout:
    """How the user's pytree maps to a `Vector` of one working dtype, and back.

    For a method that joins its arrays, the vector is `gathered` from the axes of an explicit mesh.
    """

    def __init__(self, name: str, x0: PyTree, gathered: bool) -> None:
        self.name, self.gathered = name, gathered
        self.given, self.frame = split(promote(x0))
        types = [jax.typeof(leaf) for leaf in self.given]
        self.shapes = [t.shape for t in types]
        self.dtypes = [t.dtype for t in types]
        self.weak = [t.weak_type for t in types]
        self.size = sum(t.size for t in types)
        if not self.size:
            raise ValueError(f"{name}: x0 has no floating numbers to solve for")
        if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in self.dtypes):
            raise TypeError(f"{name}: x0 is complex; solve for its real and imaginary parts")
        self.kept = [i for i, t in enumerate(types) if t.size]
        # "eq" or "ineq" -> the frame of what it returns, and the shapes of its floating leaves.
        self.constraints: dict[str, tuple[Frame, list[tuple]]] = {}
        # "eq" or "ineq" -> the name of each of those leaves, for messages.
        self.labels: dict[str, list[str]] = {}

    @property
    def dtype(self) -> Any:
        return max([*self.dtypes, np.dtype("float32")], key=lambda dtype: dtype.itemsize)

    @property
    def names(self) -> tuple[tuple[str, tuple], ...]:
        """What the user would call each leaf of the vector, and its shape."""
        paths = jax.tree.leaves_with_path(self.frame.blank().fill(self.given))
        return tuple(("x" + jax.tree_util.keystr(paths[i][0]), self.shapes[i]) for i in self.kept)

    def adopt(self, dtype: Any) -> bool:
        """Give Python scalars this dtype, and return whether that changed any."""
        before = self.dtypes
        self.dtypes = [dtype if weak else own for own, weak in zip(before, self.weak)]
        self.weak = [False] * len(self.weak)
        return before != self.dtypes

    def worked(self, leaf: Any) -> Any:
        """`leaf` in the working dtype, and replicated if the vector is `gathered`."""
        leaf = _cast(leaf, self.dtype)
        if self.gathered and any((sharding := jax.typeof(leaf).sharding).spec):
            return jax.sharding.reshard(leaf, sharding.update(spec=jax.P()))
        return leaf

    def vector(self, leaves: list[Any]) -> Vector:
        """Leaves like the user's as a vector. One unknown is a scalar, whatever its shape."""
        x = Vector(self.worked(leaves[i]) for i in self.kept)
        return x.map(lambda leaf: _shaped(leaf, ())) if self.size == 1 else x

    def leaves(self, x: Vector) -> list[Any]:
        found = dict(zip(self.kept, x.leaves))
        if self.gathered:
            found = {i: _sharded_like(leaf, self.given[i]) for i, leaf in found.items()}
        return [
            _cast(_shaped(found[i], shape), dtype) if i in found else self.given[i]
            for i, (shape, dtype) in enumerate(zip(self.shapes, self.dtypes))
        ]

    def unpack(self, x: Vector) -> PyTree:
        return self.frame.fill(self.leaves(x))

    def floats(self, x: Vector) -> PyTree:
        """The user's pytree with `None` for what is held fixed, as in a gradient."""
        return self.frame.blank().fill(self.leaves(x))

    def pack(self, tree: PyTree) -> Vector:
        leaves = self.frame.pick(tree)
        shapes = [np.shape(leaf) if is_array(leaf) else leaf for leaf in leaves]
        # SciPy makes one unknown an array of one.
        if shapes != self.shapes and (self.shapes, shapes) != ([()], [(1,)]):
            raise ValueError(f"{self.name}: expected the shapes of x0, {self.shapes}, not {shapes}")
        return self.vector(leaves)


def _shaped(leaf: Any, shape: tuple[int, ...]) -> Any:
    return leaf if leaf.shape == shape else leaf.reshape(shape)


def _cast(leaf: Any, dtype: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf if leaf.dtype == dtype else leaf.astype(dtype)
    return np.asarray(leaf, dtype)


def _outputs(name: str, what: str, y: PyTree) -> list[Any]:
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(promote(y)) if is_inexact(leaf)]
    if any(map(jnp.iscomplexobj, leaves)):
        cure = "start from a complex x0, or " if KINDS[name] == "root" else ""
        raise TypeError(
            f"{name}: {what} returns complex numbers; {cure}return real and imaginary parts"
        )
    if not sum(leaf.size for leaf in leaves):
        raise TypeError(f"{name}: {what} must return floating numbers, not {y!r}")
    return [leaf for leaf in leaves if leaf.size]


def _keys(tree: PyTree) -> list[Any]:
    paths = (path for path, leaf in jax.tree.leaves_with_path(promote(tree)) if is_inexact(leaf))
    return [key.key for path in paths for key in path if isinstance(key, jax.tree_util.DictKey)]


def _posed(layout: Layout, x: Vector, y: PyTree) -> tuple[Any, list[Any]]:
    """Convert the user's result `y` to what `Problem.f` returns. Also returns the leaves of `y`."""
    name = layout.name
    leaves = _outputs(name, "f", y)
    out = Vector(map(layout.worked, leaves))
    if KINDS[name] == "squares":
        return out, leaves
    if KINDS[name] != "root":
        if not is_array(y) or jnp.ndim(y):
            found = f"shape {jnp.shape(y)}" if is_array(y) else f"a {type(y).__name__}"
            hint = "Sum it, or pass has_aux=True if it is a pair (value, aux)"
            raise TypeError(f"{name}: f must return a scalar, not {found}. {hint}.")
        return -out.leaves[0] if name in MAXIMA else out.leaves[0], leaves
    shapes = [leaf.shape for leaf in leaves]
    if name == "fixed_point" and shapes != [layout.shapes[i] for i in layout.kept]:
        raise ValueError(f"{name}: f must return the shapes of x0, {layout.shapes}, not {shapes}")
    if name == "fixed_point" and (keys := _keys(y)) != (wanted := _keys(layout.floats(x))):
        raise ValueError(f"{name}: f must return the keys of x0, {wanted}, not {keys}")
    if out.size != x.size:
        raise ValueError(
            f"{name}: f returns {out.size} numbers (shapes {shapes}) for {x.size} unknowns. "
            "They must be as many; use least_squares for more equations than unknowns."
        )
    if [leaf.size for leaf in leaves] == [leaf.size for leaf in x.leaves]:
        out = out.map(lambda leaf, like: _shaped(leaf, like.shape), x)
    else:
        out = x.unravel(out.ravel())
    return x - out if name == "fixed_point" else out, leaves


def pose(
    layout: Layout, f: Callable, extras: dict[str, Callable | None], bounds: Any
) -> tuple[Problem, Vector, float]:
    """The problem, its start, and the machine epsilon of its least precise arithmetic.

    `extras` are the user's `eq`, `ineq` and `prox`.
    """
    outputs: list[Any] = []

    def posed(x: Vector) -> Any:
        out, leaves = _posed(layout, x, f(layout.unpack(x)))
        outputs[:] = map(jax.typeof, leaves)
        return out

    def others(x: Vector) -> dict[str, Closure]:
        given = {key: g for key, g in extras.items() if g and key != "prox"}
        found = {key: stage(partial(_constraint, layout, key, g), x) for key, g in given.items()}
        return {key: g for key, g in found.items() if g.result.leaves}

    # The first trace keeps Python scalars weakly typed, to see what dtype `f` makes of them. Most
    # often it is also the last: a second would double the work at each level of a nest.
    weak = Vector(layout.weak[i] for i in layout.kept)
    placed = layout.vector(layout.given).map(_weakened, weak)
    closure = stage(posed, placed)
    strong = [t.dtype for t in outputs if not t.weak_type]
    retyped = layout.adopt(jnp.result_type(*strong) if strong else layout.dtype)
    constraints = others(placed)
    box = _box(layout, bounds)
    start = _spread(layout, layout.vector(layout.given), closure, [*constraints.values()], box)
    box = Box(*(side and side.map(_sharded_like, start) for side in box))
    if retyped or _placement(start) != _placement(placed):
        closure, constraints = stage(posed, start), others(start)
    if prox := extras.get("prox"):
        step = jax.ShapeDtypeStruct((), start.dtype)
        constraints["prox"] = stage(partial(_proximal, layout, prox), start, step)
    eps = max(float(jnp.finfo(t).eps) for t in [*layout.dtypes, *(t.dtype for t in outputs)])
    closures, name = [closure, *constraints.values()], layout.name
    problem = Problem(
        closure,
        constraints.get("eq"),
        box,
        KINDS[name],
        _modes(closures),
        name == "fixed_point",
        constraints.get("ineq"),
        constraints.get("prox"),
        name == "complementarity",
        (*layout.labels.get("eq", ()), *layout.labels.get("ineq", ())),
        layout.names,
    )
    return problem, start, max(eps, roundoff(closures))


def _constraint(layout: Layout, key: str, g: Callable, x: Vector) -> Vector:
    if (y := promote(g(layout.unpack(x)))) is None:
        raise TypeError(f"{layout.name}: {key} returned None. For no constraints, return ().")
    leaves, frame = split(y)
    layout.constraints[key] = frame.blank(), list(map(jnp.shape, leaves))
    named = jax.tree.leaves_with_path(y)
    kept = [path for path, leaf in named if is_inexact(leaf) and jnp.size(leaf)]
    layout.labels[key] = [f"{key}(x){jax.tree_util.keystr(path)}" for path in kept]
    if len(leaves) == len(named) and not kept:
        return Vector([])
    return Vector(map(layout.worked, _outputs(layout.name, key, y)))


def _proximal(layout: Layout, prox: Callable, v: Vector, step: Any) -> Vector:
    try:
        inspect.signature(prox).bind(v, step)
    except TypeError:
        raise TypeError(f"{layout.name}: prox is called as prox(x, step)") from None
    x = prox(layout.unpack(v), step)
    try:
        return layout.pack(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{layout.name}: prox must return a pytree like x0. {error}") from None


def _weakened(leaf: Any, weak: bool) -> Any:
    if weak and not varying(leaf) and not any(jax.typeof(leaf).sharding.spec):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=True)
    return leaf


def _placement(x: Vector) -> list[Any]:
    return [(varying(leaf), jax.typeof(leaf).sharding) for leaf in x.leaves]


def _spread(layout: Layout, start: Vector, f: Closure, others: list[Closure], box: Box) -> Vector:
    """The start, placed on the device mesh as the solution will be."""
    axes = varying((f.result, [g.result for g in others], box))
    if varying(start) - axes:
        raise ValueError(
            f"{layout.name}: inside shard_map, x0 differs between devices while f sums over them. "
            "Shard the unknowns with jax.sharding outside shard_map instead."
        )
    for other in (f.result if KINDS[layout.name] == "root" else None, *box):
        start = start if other is None else start.map(_sharded_like, other)
    return vary(start, axes)


def _sharded_like(x: Any, other: Any) -> Any:
    """On a mesh with explicit axes, arrays that meet in a loop must be split alike."""
    sharding = jax.typeof(other).sharding
    return jax.sharding.reshard(x, sharding) if any(sharding.spec) else x


def _modes(closures: list[Closure]) -> str:
    outside_rules = lambda eqn: not has_custom_rule(eqn)
    found = [e for c in closures for e in equations(c.program.jaxpr, outside_rules)]
    if any(map(compat.is_reverse_only, found)):
        return "reverse"
    loops = (eqn for eqn in found if eqn.primitive.name == "while" and not checks.is_shown(eqn))
    return "forward" if any(loops) else "both"


def _box(layout: Layout, bounds: Any) -> Box:
    if bounds is None:
        return Box()
    is_pair = lambda item: isinstance(item, tuple | list) and len(item) == 2
    if isinstance(bounds, list) and bounds and all(map(is_pair, bounds)):
        raise TypeError(
            f"{layout.name}: a list of pairs is ambiguous as bounds, which are (lower, upper) and "
            "not SciPy's pair for each unknown. Pass a tuple of all the lower bounds and all the "
            "upper ones, each like x0."
        )
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"{layout.name}: bounds must be a pair (lower, upper), not {bounds!r}")
    box = Box(_side(layout, bounds[0], -np.inf), _side(layout, bounds[1], np.inf))
    if is_concrete(box) and not holds(lambda: is_ordered(box)):
        raise ValueError(f"{layout.name}: bounds are crossed or NaN: lower must not exceed upper")
    return box


def is_ordered(box: Box) -> Any:
    sides = [side for side in box if side is not None]
    return not sides or ~sides[0].map(lambda a, b: ~(a <= b), sides[-1]).any()


def is_finite(x: Vector) -> bool:
    """For concrete values. Those that are still on the host are not sent to the device."""
    on_host = all(isinstance(leaf, np.ndarray) for leaf in x.leaves)
    return all(np.isfinite(leaf).all() for leaf in x.leaves) if on_host else holds(x.finite)


def holds(test: Callable[[], Any]) -> bool:
    """A test of concrete values, made now even if a trace is under way."""
    with jax.ensure_compile_time_eval():
        return bool(test())


def _side(layout: Layout, bound: PyTree, unbounded: float) -> Vector | None:
    if bound is None:
        return None
    x0 = layout.frame.fill(layout.given)
    try:
        if isinstance(bound, list) and is_array(x0):
            bound = jnp.asarray(bound)
        cover = lambda b, part: jax.tree.map(lambda _: unbounded if b is None else b, part)
        leaves = layout.frame.pick(jax.tree.map(cover, bound, x0, is_leaf=lambda b: b is None))
        spread = lambda b, shape: (jnp if isinstance(b, jax.Array) else np).broadcast_to(b, shape)
        return layout.vector(list(map(spread, leaves, layout.shapes)))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{layout.name}: each of bounds must be None, a scalar or a pytree like x0. {error}"
        ) from None
