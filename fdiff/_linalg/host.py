"""Sparse matrices on the host, where their patterns and their factors are kept between calls.

Under `jit` the indices of a matrix are seldom constants, so both are recognised by their contents.
"""

import copy
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from scipy.sparse import csgraph, csr_array
from threadpoolctl import ThreadpoolController

from fdiff._device.callbacks import callback
from fdiff._device.mesh import vary, varying

# Earlier factors are kept up to this many bytes, since reverse mode needs them again for each lane.
ROOM = 2**28
# The bytes added to each cached factorisation's size, to allow for its Python objects.
_OVERHEAD = 2**16
# This many patterns are kept, with their orderings.
PATTERNS = 16

_lock = threading.Lock()
# Two threads own the factors, so that a stiff step's two matrices are factored concurrently.
_owners = itertools.cycle([ThreadPoolExecutor(1, "fdiff-factors") for _ in range(2)])


class Contents(bytes):
    """An array as a dictionary's key. Python's hash of its bytes would take as long as a solve."""

    def __hash__(self) -> int:
        return int(np.frombuffer(self, np.uint32).sum(dtype=np.uint32))


class Pattern:
    """A symmetric sparsity pattern, by rows: the `given` entries, their mirrors and the diagonal.

    As in a `BCOO`, entries in one place add up, and those outside the matrix are padding.
    """

    def __init__(self, size: int, indices: np.ndarray) -> None:
        indices = np.where(indices < 0, indices + size, indices).astype(np.int64)
        self.size, self.inside = size, np.flatnonzero(((indices >= 0) & (indices < size)).all(1))
        i, j = self.given = indices[self.inside].T.copy()
        keys = np.concatenate([i * size + j, j * size + i, np.arange(size) * (size + 1)])
        keys, places = np.unique(keys, return_inverse=True)
        self.rows, self.columns = np.divmod(keys, size)
        self.starts = np.searchsorted(self.rows, np.arange(size + 1))
        self.diagonal = places[2 * len(i) :].copy()
        self.mirror = np.lexsort((self.rows, self.columns))
        ones = np.ones(len(i)), (places[: len(i)], self.inside)
        # Multiplying the given entries by this matrix sums their duplicates, in double precision.
        self.sums = csr_array(ones, (len(keys), len(indices)))
        self.probe = np.random.default_rng(0).normal(size=size)
        blank = csr_array((np.ones(len(keys), bool), self.columns, self.starts), (size, size))
        self._blanks = blank, blank.T

    def matrix(self, entries: np.ndarray, transposed: bool = False) -> Any:
        """A SciPy matrix. It is copied from a blank, as its constructor is slow at small sizes."""
        matrix = copy.copy(self._blanks[transposed])
        matrix.data = entries
        return matrix

    def times(self, entries: np.ndarray, x: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The products of the matrix with the rows of `x`."""
        return (self.matrix(entries, transposed) @ x.T).T


def band_of(pattern: csr_array) -> tuple[np.ndarray, int]:
    """The place of each unknown in the reverse Cuthill-McKee order, and the band's half width."""
    place = np.argsort(csgraph.reverse_cuthill_mckee(pattern.astype(np.int8)))
    rows, columns = pattern.nonzero()
    return place, int(np.abs(place[rows] - place[columns]).max(initial=0))


def pattern_of(size: int, indices: np.ndarray) -> Pattern:
    return _pattern(size, Contents(np.ascontiguousarray(indices, np.int32)))


@lru_cache(PATTERNS)
def _pattern(size: int, indices: Contents) -> Pattern:
    return Pattern(size, np.frombuffer(indices, np.int32).reshape(-1, 2))


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def turn() -> Iterator[None]:
    """A lock, so that one caller at a time uses the cached factors.

    BLAS is held to one thread: on such small blocks, threads wait for minutes under load.
    """
    with _lock, _blas().limit(limits=1), np.errstate(all="ignore"):
        yield


class Owned:
    """Creates and frees `box[0]` on the same thread. Otherwise SciPy leaks SuperLU's factors."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.owner, box = next(_owners), list[Any]()
        self.box = box
        self.owner.submit(lambda: box.append(make())).result()

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.owner.submit(self.box.clear)
        except (RuntimeError, TypeError):
            pass  # The interpreter is exiting.


class Store:
    """A cache of the latest factors, and older ones up to `room` bytes. Not thread-safe."""

    def __init__(self, room: int) -> None:
        self.room, self.used, self.held = room, 0, dict[Hashable, tuple]()

    def kept(self, make: Callable[[], Any], kind: Hashable, *arrays: np.ndarray) -> Any:
        """The result of `make()`, cached by `kind` and `arrays`. It must have an `nbytes`."""
        key = kind, *((x.dtype, Contents(np.ascontiguousarray(x))) for x in arrays)
        if (found := self.held.pop(key, None)) is None:
            while self.used > self.room:
                self.used -= self.held.pop(next(iter(self.held)))[1]
            made = make()
            found = made, made.nbytes + sum(x.nbytes for x in arrays) + _OVERHEAD
            self.used += found[1]
        self.held[key] = found
        return found[0]


kept = Store(ROOM).kept


def by_lane(f: Callable, results: list, matrix: tuple, *more: Any) -> list[jax.Array]:
    """`f(*matrix, *more)` on the host, whose outputs are like `results`.

    Under `vmap`, `f` gets one matrix at a time, with `more` for all the lanes that share it.
    """
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    count, rank = len(matrix), matrix[0].ndim

    def filled(outs: list | None, *arrays: Any) -> list[np.ndarray]:
        xs, depth = list(map(np.asarray, arrays)), len(arrays[0].shape) - rank
        shape = np.broadcast_shapes(*(x.shape[:depth] for x in xs[:count]))
        lanes = np.broadcast_shapes(*(x.shape[:depth] for x in xs))
        outs = outs or [np.empty(lanes + like.shape, like.dtype) for like in results]
        with turn():
            for lane in np.ndindex(shape):
                sharing = tuple(i if n != 1 else slice(None) for i, n in zip(lane, shape))
                own = (x[tuple(i % n for i, n in zip(lane, x.shape))] for x in xs[:count])
                theirs = (np.broadcast_to(x, lanes + x.shape[depth:])[sharing] for x in xs[count:])
                for out, found in zip(outs, f(*own, *theirs)):
                    out[sharing] = found
        return outs

    # On a CPU the host works in XLA's own buffers, which saves most of a small call's time.
    in_place: Any = lambda _, outs, *xs: filled(list(map(np.asarray, outs)), *xs) and None
    direct = buffer_callback(in_place, results, vmap_method="expand_dims")
    on_cpu = lambda *xs: vary(direct(*xs), varying(xs))
    elsewhere = lambda *xs: callback(partial(filled, None), results, *xs)
    return jax.lax.platform_dependent(*matrix, *more, cpu=on_cpu, default=elsewhere)
