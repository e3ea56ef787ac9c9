"""Sparse matrices on the host, where their patterns and their factors are kept between calls.

Under `jit` the indices of a matrix are seldom constants, so both are recognised by their contents.
"""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from threadpoolctl import ThreadpoolController

# The bytes of earlier factors that are kept. Reverse mode needs them again, for each lane.
ROOM = 2**28
# What an entry of the store costs beside its numbers.
_OVERHEAD = 2**16
# So many patterns are kept, with their orderings.
PATTERNS = 16

_local, _turn = threading.local(), threading.Lock()


class Contents(bytes):
    """An array as a key. Python's own hash would take as long as a solve."""

    def __hash__(self) -> int:
        return int(np.frombuffer(self, np.uint32).sum(dtype=np.uint32))


class Pattern:
    """The places of some `given` entries, of their mirror images and of the diagonal, by rows.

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
        # Times the given entries: their sum at each place, in double precision.
        self.sums = csr_array(ones, (len(keys), len(indices)))
        self.probe = np.random.default_rng(0).normal(size=size)

    def matrix(self, entries: np.ndarray) -> csr_array:
        return csr_array((entries, self.columns, self.starts), (self.size, self.size))


def pattern_of(size: int, indices: np.ndarray) -> Pattern:
    return _pattern(size, Contents(np.ascontiguousarray(indices, np.int32)))


@lru_cache(PATTERNS)
def _pattern(size: int, indices: Contents) -> Pattern:
    return Pattern(size, np.frombuffer(indices, np.int32).reshape(-1, 2))


@cache
def _worker(number: int) -> ThreadPoolExecutor:
    empty = lambda: vars(_local).update(store={}, used=0)
    return ThreadPoolExecutor(1, f"fdiff-sparse-{number}", empty)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def side_by_side(*jobs: Callable, first: int = 0) -> list[Any]:
    """The results of these jobs, from the `first` worker and those after it.

    SciPy frees factors only in the thread that made them, and XLA calls from any of its own. BLAS
    gets no threads: on blocks this small they wait for each other, for minutes on a busy machine.
    """
    with _turn, _blas().limit(limits=1):
        quiet = (np.errstate(all="ignore")(job) for job in jobs)
        started = [_worker(k).submit(job) for k, job in enumerate(quiet, first)]
        return [future.result() for future in started]


def kept(make: Callable[[], Any], kind: Hashable, *arrays: np.ndarray, room: int = ROOM) -> Any:
    """`make()`, unless this worker still has that for these arrays. It must tell its `nbytes`."""
    store = _local.store
    key = kind, *((x.dtype, Contents(np.ascontiguousarray(x))) for x in arrays)
    if (found := store.pop(key, None)) is None:
        while _local.used > room:
            _local.used -= store.pop(next(iter(store)))[1]
        made = make()
        found = made, made.nbytes + sum(x.nbytes for x in arrays) + _OVERHEAD
        _local.used += found[1]
    store[key] = found
    return found[0]


def by_lane(f: Callable, results: list, depth: int, matrix: tuple, *more: Any) -> Callable:
    """The job `f(*matrix, *more)`, whose outputs are like `results`, in `depth` axes of lanes.

    `f` gets one matrix at a time, and `more` for all the lanes that share that.
    """
    matrix, more = tuple(map(np.asarray, matrix)), tuple(map(np.asarray, more))
    shape = np.broadcast_shapes(*(x.shape[:depth] for x in matrix))
    lanes = np.broadcast_shapes(shape, *(x.shape[:depth] for x in more))

    def job() -> list[np.ndarray]:
        outs = [np.empty(lanes + like.shape, like.dtype) for like in results]
        for lane in np.ndindex(shape):
            sharing = tuple(i if n != 1 else slice(None) for i, n in zip(lane, shape))
            own = (x[tuple(i % n for i, n in zip(lane, x.shape))] for x in matrix)
            theirs = (np.broadcast_to(x, lanes + x.shape[depth:])[sharing] for x in more)
            for out, found in zip(outs, f(*own, *theirs)):
                out[sharing] = found
        return outs

    return job
