"""Reducing a function of pytrees to a few functions from one number to one number."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._tracing.trees import PyTree, is_inexact, split

# Each side is probed number by number up to this many, and leaf by leaf up to this many leaves.
_PARTS = 8


class Probe(NamedTuple):
    """A line through the arguments and a weighting of the results.

    `operands` is the point, the direction and the weights; `size` is the weighted results' size.
    """

    label: str
    operands: tuple[list, list, list]
    size: float

    def shown(self, derivative: float, order: int) -> str:
        """A derivative along this probe; where it is a single partial, without random factors."""
        _, direction, weights = jax.device_get(self.operands)
        return f"{derivative / (_length(weights) * _length(direction) ** order) + 0:.7g}"


def along(f: Callable, args: tuple) -> Callable:
    """The function `(t, probe.operands) -> weights · f(point + t · direction)`."""
    _, frame = split(args)

    def weighted(t: Any, operands: tuple[list, list, list]) -> Any:
        point, direction, weights = operands
        moved = [x + (t * v).astype(x.dtype) for x, v in zip(point, direction)]
        ys, _ = split(f(*frame.fill(moved)))
        return sum(jnp.sum(jnp.real(w * y).astype(t.dtype)) for w, y in zip(weights, ys))

    return weighted


def probes(args: tuple, result: PyTree) -> list[Probe]:
    """One for each part of the arguments and of the result, and one for all together.

    Apart, an error in a small derivative cannot hide behind a large one; together, they cover the
    mixed partials.
    """
    random = np.random.default_rng(0)
    inputs, outputs = _named("args", args), _named("result", result)
    for side, named in (("arguments", inputs), ("result", outputs)):
        if not sum(leaf.size for leaf in named.values()):
            raise TypeError(f"check_derivatives: there is no floating number in f's {side}")
    point = list(inputs.values())
    direction = [_draw(random, x, _typical(x)) for x in point]
    weights = [_draw(random, y, 1.0) for y in outputs.values()]

    def probe(label: str, direction: list, weights: list) -> Probe:
        terms = [np.abs(w * y).astype(float) for w, y in zip(weights, outputs.values())]
        size = sum(np.nan_to_num(term, posinf=0).sum() for term in terms)
        return Probe(label, jax.device_put((point, direction, weights)), float(size))

    each = [probe(f"in {name}", part, weights) for name, part in _parts(inputs, direction)]
    each += [probe(f"of {name}", direction, part) for name, part in _parts(outputs, weights)]
    everything = next(iter(inputs)) if len(inputs) == 1 else "all arguments at once"
    return [*each, probe(f"in {everything}", direction, weights)]


def _named(root: str, tree: PyTree) -> dict[str, np.ndarray]:
    return {
        root + jax.tree_util.keystr(path): np.asarray(jnp.asarray(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree)
        if is_inexact(leaf)
    }


def _typical(x: np.ndarray) -> float:
    """The size of a large leaf, whose derivatives for a unit step would be lost in rounding."""
    return float(np.abs(x[np.isfinite(x)]).max(initial=1))


def _length(vector: list[np.ndarray]) -> float:
    """The only non-zero entry of a real vector; 1 if there are several."""
    entries = np.concatenate([leaf[leaf != 0][:2] for leaf in vector])
    return float(entries[0]) if len(entries) == 1 and np.isrealobj(entries) else 1.0


def _draw(random: np.random.Generator, like: np.ndarray, scale: float) -> np.ndarray:
    """Random entries that are never small. With 1, a rule could ignore its tangent unseen."""
    entries = random.uniform(0.5, 1.5, like.shape) * random.choice([-1, 1], like.shape)
    if np.iscomplexobj(like):
        entries = entries * np.exp(1j * random.uniform(0.5, 1.0, like.shape))
    return np.asarray(scale * entries, like.dtype)


def _parts(named: dict[str, np.ndarray], vector: list[np.ndarray]) -> Iterator[tuple[str, list]]:
    """`vector` with all but one part zeroed, for each part; nothing if there is only one."""
    names, total = list(named), sum(leaf.size for leaf in vector)
    zeros = [np.zeros_like(leaf) for leaf in vector]
    if 1 < total <= _PARTS:
        for i, leaf in enumerate(vector):
            for index in np.ndindex(leaf.shape):
                part = [zero.copy() for zero in zeros]
                part[i][index] = leaf[index]
                yield names[i] + "".join(f"[{k}]" for k in index), part
    elif total > 1 and len(vector) > 1:
        for group in np.array_split(range(len(vector)), min(len(vector), 4 * _PARTS)):
            part = [leaf if i in group else zeros[i] for i, leaf in enumerate(vector)]
            yield " to ".join(dict.fromkeys([names[group[0]], names[group[-1]]])), part
