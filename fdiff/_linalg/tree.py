"""The elimination tree of a symmetric pattern, as batches of small dense matrices.

Each of these *fronts* eliminates some unknowns, its *pivots*. That changes only the entries among
their neighbours, its *boundary*, all of which belong to one later front, its *parent*.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from fdiff._linalg.host import PATTERNS, Pattern

# A round's candidates are this fraction of the unknowns with the lowest degree, and any others with
# up to this many times the minimum degree. Stricter choices mean less fill, but more rounds.
_SHARE, _SLACK = 0.25, 1.5
# A front absorbs its children until it has this many pivots for each unknown of its boundary.
_PIVOTS = 0.5
# The last this many unknowns make one front, since further rounds would cost more than they save.
_LAST = 64
# The most elements in a batch, unless one front has more, so that it fits in a processor's cache.
_BATCH = 2**18


class Batch(NamedTuple):
    """Mutually independent fronts, padded to one size with the index past the last unknown."""

    pivots: np.ndarray
    boundary: np.ndarray
    # The pattern's entries that these fronts take in, and their places in the stack of fronts.
    entries: np.ndarray
    places: np.ndarray
    # Where that stack lies in the workspace. Fronts without children need no room there.
    span: slice
    # Where each unknown of the boundary has its row in the workspace, and its column in that row.
    rows: np.ndarray
    columns: np.ndarray

    @property
    def shape(self) -> tuple[int, int, int]:
        width = self.pivots.shape[1] + self.boundary.shape[1]
        return len(self.pivots), width, width

    @property
    def in_parents(self) -> np.ndarray:
        return self.rows[:, :, None] + self.columns[:, None, :]


def _grouping(labels: Any) -> tuple[np.ndarray, csr_array]:
    """The distinct labels, and the matrix that merges the rows with the same label."""
    distinct, groups = np.unique(labels, return_inverse=True)
    return distinct, csr_array((np.ones(len(groups), bool), (groups, np.arange(len(groups)))))


def _fronts(graph: csr_array) -> tuple[csr_array, csr_array]:
    """Each front's pivots and boundary, as rows, by minimum degree with multiple elimination."""
    members, pivots, boundaries = sparse.eye_array(graph.shape[0], dtype=bool, format="csr"), [], []
    marks = np.random.default_rng(0).integers(2**40, size=graph.shape[0])
    while count := graph.shape[0]:
        if members.nnz <= _LAST:
            graph = csr_array(np.ones((count, count), bool))
        # Unknowns with the same neighbours become one node.
        _, firsts, kinds = np.unique(graph @ marks[:count], return_index=True, return_inverse=True)
        joined = _grouping(firsts[kinds])[1]
        graph, members = (joined @ graph @ joined.T).tocsr(), joined @ members
        sizes = np.diff(members.indptr)
        degrees = graph @ sizes - sizes
        most = max(np.quantile(degrees, _SHARE), _SLACK * degrees.min())
        free, chosen = np.ones(len(sizes), bool), np.zeros(len(sizes), bool)
        for node in np.argsort(degrees, kind="stable")[: (degrees <= most).sum()].tolist():
            if free[node]:
                chosen[node] = True
                free[graph.indices[graph.indptr[node] : graph.indptr[node + 1]]] = False
        edges = graph[chosen][:, ~chosen]
        pivots.append(members[chosen])
        boundaries.append(edges @ (members := members[~chosen]))
        graph = (graph[~chosen][:, ~chosen] + edges.T @ edges).tocsr()
    return sparse.vstack(pivots, "csr"), sparse.vstack(boundaries, "csr")


def _parents(pivots: csr_array, boundaries: csr_array) -> np.ndarray:
    """The parent of each front. A root is its own parent."""
    parents, inner = np.arange(pivots.shape[0]), np.diff(boundaries.indptr) > 0
    owners = (pivots.T @ parents)[boundaries.indices]
    parents[inner] = np.minimum.reduceat(owners, boundaries.indptr[:-1][inner])
    return parents


def _amalgamated(pivots: csr_array, boundaries: csr_array) -> tuple[csr_array, csr_array]:
    """Merge small fronts into their parents: they would move much data for little arithmetic."""
    own, around = (np.diff(x.indptr).tolist() for x in (pivots, boundaries))
    into = list(range(len(own)))
    for front, parent in enumerate(_parents(pivots, boundaries).tolist()):
        if own[front] + own[parent] <= _PIVOTS * around[parent]:
            into[front] = parent
            own[parent] += own[front]
    for front in reversed(range(len(own))):
        into[front] = into[into[front]]
    left, joined = _grouping(into)
    return joined @ pivots, boundaries[left]


def _batched(parents: np.ndarray, widths: np.ndarray) -> list[tuple[np.ndarray, bool]]:
    """Group the fronts into batches of equal height in the tree and similar width, from the leaves
    up. Each batch comes with whether its fronts have children."""
    heights = [0] * len(parents)
    for front, parent in enumerate(parents.tolist()):
        heights[parent] = max(heights[parent], heights[front] + (parent != front))
    kinds = _grouping(np.array(heights) * 64 + np.log2(widths).astype(int))[1]
    return [
        (fronts, heights[fronts[0]] > 0)
        for kind in np.split(kinds.indices, kinds.indptr[1:-1])
        for fronts in np.array_split(kind, min(len(kind), (widths[kind] ** 2).sum() // _BATCH + 1))
    ]


def _padded(sets: csr_array) -> np.ndarray:
    lengths = np.diff(sets.indptr)
    rows = np.full((len(lengths), lengths.max()), sets.shape[1])
    rows[np.arange(lengths.max()) < lengths[:, None]] = sets.indices
    return rows


@lru_cache(PATTERNS)
def batches_of(pattern: Pattern) -> list[Batch]:
    """The batches in elimination order. The last one's `span` ends where the workspace does."""
    pivots, boundaries = _amalgamated(*_fronts(pattern.matrix(np.ones(len(pattern.rows), bool))))
    parents, count = _parents(pivots, boundaries), pivots.shape[0]
    number, offset, start, width = np.zeros((4, count), int)
    drafts, members, end = list[tuple](), [], 0
    widths = np.diff(pivots.indptr).astype(int) + np.diff(boundaries.indptr)
    for fronts, inner in _batched(parents, widths):
        both = _padded(pivots[fronts]), _padded(boundaries[fronts])
        front, column = np.nonzero((unknowns := np.hstack(both)) < pattern.size)
        members.append([column, fronts[front], unknowns[front, column]])
        number[fronts], start[fronts], width[fronts] = len(drafts), end, unknowns.shape[1]
        offset[fronts] = np.arange(len(fronts)) * unknowns.shape[1] ** 2
        span = slice(end, end := end + inner * len(fronts) * unknowns.shape[1] ** 2)
        drafts.append((parents[fronts, None], *both, span))
    column, front, unknown = np.hstack(members)
    table = csr_array((column, (front, unknown)), (count, pattern.size + 1))
    within = lambda f, u: table[np.broadcast_to(f, u.shape).ravel(), u.ravel()].reshape(u.shape)
    owners = pivots.T @ np.arange(count)
    owner = np.minimum(owners[pattern.rows], owners[pattern.columns])
    places = offset[owner] + within(owner, pattern.rows) * width[owner]
    places += within(owner, pattern.columns)
    taken = np.split(np.argsort(number[owner]), np.cumsum(np.bincount(number[owner]))[:-1])
    batches = []
    for entries, (parent, own, boundary, span) in zip(taken, drafts):
        columns = within(parent, boundary) if boundary.size else boundary
        rows = start[parent] + offset[parent] + columns * width[parent]
        rows[boundary == pattern.size] = 0
        batches.append(Batch(own, boundary, entries, places[entries], span, rows, columns))
    return batches
