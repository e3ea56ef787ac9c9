"""A black box on the host: its values and its derivatives, on NumPy arrays."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fdiff._tracing.trees import Frame, PyTree, is_inexact
from fdiff.numerical._lines import axis, parts
from fdiff.numerical._mixed import derivatives
from fdiff.numerical._options import Options
from fdiff.numerical._sampler import Sampler, as_numbers, flat, fresh, invoke

Shapes = tuple[tuple[tuple[int, ...], Any], ...]


@dataclass(frozen=True, eq=False)
class Settings:
    """The arguments of one call of `blackbox`. Equal ones share compiled code."""

    f: Callable
    jacobian: Callable | None
    nan_on: tuple
    options: Options

    @cached_property
    def _key(self) -> Hashable:
        return tuple(
            map(Constant, (self.f, self.jacobian, self.nan_on, *vars(self.options).values()))
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self._key == other._key


@dataclass(frozen=True)
class Layout:
    """The structure of a result, and the shape and dtype of each leaf."""

    tree: Any
    shapes: Shapes

    @property
    def structs(self) -> list[jax.ShapeDtypeStruct]:
        canonical = jax.dtypes.canonicalize_dtype
        return [jax.ShapeDtypeStruct(shape, canonical(dtype)) for shape, dtype in self.shapes]


class Constant:
    """A leaf that is handed over unchanged. If it cannot be hashed, it equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self.key: Any = type(value), hash(value), value
        except TypeError:
            self.key = id(value)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key


class Slot(NamedTuple):
    """One differentiation: in which operands, and whether along a tangent or along every axis."""

    operands: tuple[int, ...]
    open: bool = False


@dataclass(frozen=True)
class Box:
    """A function with all but its operands fixed. Those are the floating and the traced leaves."""

    settings: Settings
    tree: Any
    taken: tuple[bool, ...]
    constants: tuple[Constant, ...]
    inputs: Shapes
    layout: Layout = Layout(None, ())
    unused: frozenset[int] = frozenset()  # Leaves of the result whose derivatives nothing reads.

    @property
    def name(self) -> str:
        return getattr(self.settings.f, "__name__", "f")

    def size(self, operands: Sequence[int]) -> int:
        return sum(math.prod(self.inputs[i][0]) for i in operands)

    def call(self, operands: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
        """`(args, kwargs)`, with copies of all that the function might modify."""
        frame = Frame(self.tree, self.taken, [fresh(c.value) for c in self.constants])
        copied = lambda x, t: x if jnp.issubdtype(t, jax.dtypes.prng_key) else np.array(x, t)[()]
        return frame.fill([copied(x, dtype) for x, (_, dtype) in zip(operands, self.inputs)])

    def clipped(self, operands: Sequence[Any]) -> list[Any]:
        """The nearest operands that are within the bounds."""
        options = self.settings.options
        bounds = dict(enumerate(options.limits(self.call(operands)[0])))
        sides = [bounds.get(i, (None, None)) for i, taken in enumerate(self.taken) if taken]
        return [
            np.clip(x, *options.fitted(x, *pair)) if _is_real(dtype) else x
            for x, pair, (_, dtype) in zip(operands, sides, self.inputs)
        ]

    def attempt(self, operands: Sequence[Any]) -> Any:
        """The function's result, or the exception that stands for NaN."""
        return _attempt(self.settings.f, self.settings.nan_on, self._admitted(operands))

    def _admitted(self, operands: Sequence[Any]) -> Any:
        call = self.call(operands)
        return self.settings.options.outside(call[0]) or call

    def values(self, points: Sequence[Sequence[Any]]) -> list[list[np.ndarray]]:
        """The outputs at each of several points."""
        f, nan_on, workers = self.settings.f, self.settings.nan_on, self.settings.options.workers
        apply = workers.map if workers and len(points) > 1 else map
        results = apply(partial(_attempt, f, nan_on), map(self._admitted, points))
        return list(map(self.conform, results))

    def conform(self, result: Any) -> list[np.ndarray]:
        """The leaves of a result in the dtypes that JAX was promised."""
        structs = self.layout.structs
        if isinstance(result, Exception):
            return [np.full(s.shape, np.nan if is_inexact(s) else 0, s.dtype) for s in structs]
        return [out.astype(s.dtype) for out, s in zip(self._leaves(result), structs)]

    def _leaves(self, result: PyTree) -> list[np.ndarray]:
        try:
            outs = [np.asarray(out) for out in self.layout.tree.flatten_up_to(as_numbers(result))]
        except ValueError as error:
            raise self._mismatch(str(error)) from None
        for out, (shape, dtype) in zip(outs, self.layout.shapes):
            lossy = out.dtype.kind in "fO" and not jnp.issubdtype(dtype, jnp.inexact)
            if out.shape != shape or lossy or out.dtype == object:
                raise self._mismatch(
                    f"Expected {dtype}{list(shape)}, not {out.dtype}{list(out.shape)}."
                )
        return outs

    def _mismatch(self, detail: str) -> TypeError:
        return TypeError(
            f"blackbox: the result of {self.name} must have the same structure and shapes at every "
            f"point, and those of result= if that is given. {detail}"
        )

    def floats(self, result: PyTree) -> list[np.ndarray]:
        """The leaves to differentiate, in the precision that the function gave them."""
        leaves = self._leaves(result)
        return [leaves[k] for k in self.widths]

    @cached_property
    def widths(self) -> dict[int, int]:
        """The size of each leaf of the result that is differentiated, by its position."""
        return {k: size for k, size in self._sizes.items() if k not in self.unused}

    @property
    def _sizes(self) -> dict[int, int]:
        shapes = enumerate(self.layout.shapes)
        return {k: math.prod(shape) for k, (shape, dtype) in shapes if _is_real(dtype)}

    @property
    def outputs(self) -> int:
        return sum(self.widths.values())

    def derivative(
        self, slots: Sequence[Slot], operands: Sequence[Any], lanes: Sequence[Sequence[np.ndarray]]
    ) -> np.ndarray:
        """Values and errors at one point, as `[lane, value or error, *open slots, output]`.

        A lane holds a flat tangent for each slot that is not open.
        """
        sizes = [self.size(slot.operands) for slot in slots if slot.open]
        tables = np.full((len(lanes), 2, *sizes, self.outputs), np.nan)
        sound = [k for k, lane in enumerate(lanes) if all(np.isfinite(v).all() for v in lane)]
        if sound and tables.size:
            method = self._numerical if self.settings.jacobian is None else self._from_jacobian
            found = method(slots, operands, [lanes[k] for k in sound])
            if found is not None:
                tables[sound] = found.reshape(len(sound), *tables.shape[1:])
        return tables

    def _numerical(
        self, slots: Sequence[Slot], operands: Sequence[Any], lanes: Sequence[Sequence[np.ndarray]]
    ) -> np.ndarray | None:
        return self._differences(self.settings.f, self.floats, slots, operands, lanes)

    def _differences(
        self,
        f: Callable,
        read: Callable,
        slots: Sequence[Slot],
        operands: Sequence[Any],
        lanes: Sequence[Sequence[np.ndarray]],
    ) -> np.ndarray | None:
        """`[lane, value or error, entry, output]` for `f`, or `None` if it is NaN at the point."""
        options, nan_on = self.settings.options, self.settings.nan_on
        result = _attempt(f, nan_on, self._admitted(operands))
        if isinstance(result, Exception):
            return None
        if not slots:
            exact = flat(read(result))
            return np.tile(np.array([[exact], [0 * exact]]), (len(lanes), 1, 1, 1))
        moved = sorted({i for slot in slots for i in slot.operands})
        places = np.flatnonzero(self.taken)[moved].tolist()
        sampler = Sampler(f, self.call(operands), places, read, options, nan_on)
        sampler.centre_on(result)

        def vectors(slot: Slot, tangent: np.ndarray | None) -> list:
            index = self._positions(slot.operands, moved)
            if tangent is None:
                return [[axis(i)] for i in index]
            vector = np.zeros(sampler.point.x.size)
            vector[index] = tangent
            return [parts(sampler.point, vector)]

        entries = [
            entry for lane in lanes for entry in product(*map(vectors, slots, _spaced(slots, lane)))
        ]
        budget = options.max_evals and options.max_evals * len(lanes) - 1
        tables = np.array(derivatives(sampler, entries, len(slots), budget))
        return tables.reshape(2, len(lanes), -1, tables.shape[-1]).swapaxes(0, 1)

    def _from_jacobian(
        self, slots: Sequence[Slot], operands: Sequence[Any], lanes: Sequence[Sequence[np.ndarray]]
    ) -> np.ndarray | None:
        """The known Jacobian serves one slot: the last open one, which would cost the most."""
        known = max(range(len(slots)), key=lambda k: (slots[k].open, k))
        slot, others = slots[known], [*slots[:known], *slots[known + 1 :]]
        rows = np.repeat([k in self.widths for k in self._sizes], list(self._sizes.values()))
        columns = self._positions(slot.operands, self._real)
        read = lambda result: [self._matrix(result)[rows][:, columns]]
        rest = lanes if slot.open else [lane[:-1] for lane in lanes]
        assert self.settings.jacobian is not None
        tables = self._differences(self.settings.jacobian, read, others, operands, rest)
        if tables is None:
            return None
        tables = tables.reshape(*tables.shape[:3], self.outputs, -1)
        if slot.open:
            return tables.swapaxes(-1, -2)
        tangents = np.array([(lane[-1], abs(lane[-1])) for lane in lanes])[:, :, None, None]
        with np.errstate(invalid="ignore"):
            return np.where(tangents == 0, 0, tables * tangents).sum(-1)

    @property
    def _real(self) -> list[int]:
        return [i for i, (_, dtype) in enumerate(self.inputs) if _is_real(dtype)]

    def _positions(self, operands: Sequence[int], among: Sequence[int]) -> np.ndarray:
        """Where some operands' numbers lie in the flat vector of more of them."""
        return np.flatnonzero(
            np.repeat([i in operands for i in among], [self.size([i]) for i in among])
        )

    def _matrix(self, result: PyTree) -> np.ndarray:
        """What `jacobian` returned, with a row for each output and a column for each input."""
        blocks = [np.asarray(block) for block in jax.tree.leaves(as_numbers(result))]
        ins = [self.inputs[i][0] for i in self._real]
        outs = [shape for shape, dtype in self.layout.shapes if _is_real(dtype)]
        matrix = (sum(self._sizes.values()), self.size(self._real))
        squeezed = lambda shape: [n for n in shape if n != 1]
        found = [squeezed(block.shape) for block in blocks]
        if found == [squeezed((*y, *x)) for y in outs for x in ins]:
            each = iter(blocks)
            grid = [[next(each).reshape(math.prod(y), math.prod(x)) for x in ins] for y in outs]
            return np.block(grid)
        # One matrix, or nested lists of its rows or its entries.
        if found in (
            [squeezed(matrix)],
            [squeezed(matrix[1:])] * matrix[0],
            [[]] * math.prod(matrix),
        ):
            return np.array(blocks).reshape(matrix)
        raise TypeError(
            f"blackbox: jacobian must return one matrix of shape {matrix}, or a block for each "
            f"floating output and input, of shapes {[(*y, *x) for y in outs for x in ins]}; it "
            f"returned {[block.shape for block in blocks]}"
        )


def _attempt(f: Callable, caught: tuple, call: Any) -> Any:
    return call if isinstance(call, Exception) else invoke(f, caught, call)


def _spaced(slots: Sequence[Slot], tangents: Sequence[np.ndarray]) -> list[np.ndarray | None]:
    """The tangents, with `None` for each open slot."""
    each = iter(tangents)
    return [None if slot.open else next(each) for slot in slots]


def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)
