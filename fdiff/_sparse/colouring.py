"""Which passes to make: columns that share no row share a forward pass, and likewise for rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse


class Sweep(NamedTuple):
    """The passes of one mode. Pass `k` is seeded with 1 where `colours == k`.

    `entries` are the positions, in the pattern's row-major order, that these passes give. Each is
    found in the pass that `passes` names, at the element of its result that `elements` names.
    """

    mode: str
    size: int
    colours: np.ndarray
    entries: np.ndarray
    passes: np.ndarray
    elements: np.ndarray


class _Split(NamedTuple):
    """An estimate of the passes, and the entries that go to the other mode."""

    cost: float
    handed_over: np.ndarray


def sweeps(
    pattern: sparse.csr_array, can_forward: bool, can_reverse: Callable[[], bool]
) -> list[Sweep]:
    """Passes that give every entry, in the modes allowed. `can_reverse` is asked only if needed.

    A dense row would need a forward pass for each column, and a dense column a reverse pass for
    each row. So the long rows may go to reverse mode, or the long columns to forward mode.
    """
    rows, columns = coordinates(pattern)
    backward = np.full(pattern.nnz, not can_forward)
    if can_forward and pattern.nnz:
        by_rows, by_columns = _best_cut(rows, columns), _best_cut(columns, rows)
        # Reverse passes cost more, and must earn their place.
        cheaper = 1.25 * by_columns.cost < by_rows.cost
        wanted = ~by_columns.handed_over if cheaper else by_rows.handed_over
        if wanted.any() and can_reverse():
            backward = wanted
    both = [
        _sweep("forward", np.flatnonzero(~backward), rows, columns, pattern.shape),
        _sweep("reverse", np.flatnonzero(backward), columns, rows, pattern.shape[::-1]),
    ]
    return [sweep for sweep in both if len(sweep.entries)]


def coordinates(pattern: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each entry."""
    rows = np.arange(pattern.shape[0], dtype=np.int32).repeat(np.diff(pattern.indptr))
    return rows, pattern.indices.astype(np.int32, copy=False)


def _best_cut(rows: np.ndarray, columns: np.ndarray) -> _Split:
    """The best length above which to hand rows to the other mode, by lower bounds on the passes."""
    lengths = np.bincount(rows)[rows]
    limit = lengths.max()
    best = _Split(limit, np.zeros(len(rows), bool))
    while limit > 1:
        long = lengths > limit // 2
        limit = lengths.max(where=~long, initial=0)
        cost = limit + np.bincount(columns[long]).max() + 1
        if limit and cost < best.cost:
            best = _Split(cost, long)
    return best


def _sweep(
    mode: str, entries: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, ...]
) -> Sweep:
    """The sweep for `entries`. They make up whole rows or whole columns of the pattern."""
    # A column that is seeded shows in every row that is read, wanted there or not.
    read, seeded = np.zeros(shape[0], bool), np.zeros(shape[1], bool)
    read[rows[entries]] = seeded[columns[entries]] = True
    shows = read[rows] & seeded[columns]
    part = np.ones(np.count_nonzero(shows), bool), (rows[shows], columns[shows])
    colours = _colour_columns(sparse.csc_array(part, shape))
    count = int(colours.max(initial=-1)) + 1
    return Sweep(mode, count, colours, entries, colours[columns[entries]], rows[entries])


def _colour_columns(pattern: sparse.csc_array) -> np.ndarray:
    """Greedy colours, such that no row sees one twice; -1 for an empty column.

    A row's colours are the bits of one Python integer, so the work is two operations an entry,
    and the graph of the columns' conflicts is never built.
    """
    colours = np.full(pattern.shape[1], -1, np.int32)
    lengths = np.diff(pattern.indptr)
    # Much longer columns go first. Among the others the given order is kept, as it suits grids.
    typical = np.median(lengths[lengths > 0]) if pattern.nnz else 0
    order = np.argsort(-lengths * (lengths > 2 * typical), kind="stable")
    order = order[lengths[order] > 0]
    seen = [0] * pattern.shape[0]
    indices, starts = memoryview(pattern.indices), pattern.indptr.tolist()
    chosen = []
    for column in order.tolist():
        rows = indices[starts[column] : starts[column + 1]].tolist()
        taken = 0
        for row in rows:
            taken |= seen[row]
        free = ~taken & (taken + 1)
        for row in rows:
            seen[row] |= free
        chosen.append(free.bit_length() - 1)
    colours[order] = chosen
    return colours
