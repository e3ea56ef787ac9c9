"""From a dependence graph to a pattern, by eliminating the nodes between inputs and outputs.

Each round removes a set of nodes that are not neighbours, with one sparse product. A recurrence
of any length thus takes a logarithmic number of rounds.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fdiff._sparse.graph import FIRST, MAX_ENTRIES, Graph, Labels, TooDenseError

# A layer is a hub, and goes last, if eliminating it would multiply its edges by more than this.
_HUB_GROWTH = 16


def reachable(graph: Graph, outputs: Labels) -> sparse.csr_array:
    """Which inputs each of the flat `outputs` depends on."""
    n, results = graph.inputs, graph.fresh(outputs.shape)
    graph.link(results, outputs)
    edges = _adjacency(graph, results)
    random = np.random.default_rng(0)
    # From here on the nodes are the inputs, then those in between, then the results.
    needed = _needed(edges, n, results, random)
    edges, layers = edges[needed][:, needed], np.concatenate(graph.layers)[needed]
    layers, is_link = layers[n : len(layers) - len(results)], np.array(graph.is_link)
    while len(layers):
        between = slice(n, n + len(layers))
        kept = np.ones(edges.shape[0], bool)
        kept[between] = _postponed(edges, between, layers, is_link, random)
        users = edges[kept]
        edges = users[:, kept] + _product(users[:, ~kept], edges[~kept][:, kept])
        layers = layers[kept[between]]
        if edges.nnz > 2 * MAX_ENTRIES:
            raise TooDenseError
    pattern = edges[n:, :n]
    pattern.sort_indices()
    return pattern


def _adjacency(graph: Graph, results: Labels) -> sparse.csr_array:
    """The edges, without cycles. Node 0, otherwise unused, depends on all the results."""
    edges = [*graph.edges, (np.zeros_like(results), results)]
    nodes, sources = map(np.concatenate, zip(*edges))
    matrix = lambda i, j: sparse.csr_array((np.ones(len(i), bool), (i, j)), (graph.size,) * 2)
    whole = matrix(nodes, sources)
    count, cycle = csgraph.connected_components(whole, connection="strong")
    if count == graph.size and not np.any(nodes == sources):
        return whole
    # The nodes of a cycle depend on the same things, so one of them can stand for all.
    member = np.empty(count, np.int32)
    member[cycle] = np.arange(graph.size)
    nodes, sources = member[cycle[nodes]], member[cycle[sources]]
    return matrix(nodes[nodes != sources], sources[nodes != sources])


def _needed(
    edges: sparse.csr_array, n: int, results: Labels, random: np.random.Generator
) -> np.ndarray:
    """The inputs, and the nodes that a result depends on. Refuses at once what is far too dense."""
    weighted = edges.astype(float)
    below = lambda node: csgraph.breadth_first_order(weighted, node, return_predecessors=False)
    if n * len(results) > MAX_ENTRIES:
        lengths = [np.count_nonzero(below(node) < FIRST + n) for node in random.choice(results, 15)]
        # The median, because a few dense rows are no reason to refuse.
        if np.median(lengths) * len(results) > 2 * MAX_ENTRIES:
            raise TooDenseError
    needed = np.zeros(edges.shape[0], bool)
    needed[below(0)] = True
    needed[:FIRST], needed[FIRST : FIRST + n] = False, True
    return needed


def _postponed(
    edges: sparse.csr_array,
    between: slice,
    layers: np.ndarray,
    is_link: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """Which nodes wait for a later round: of any two neighbours, the one of higher rank."""
    sources = np.diff(edges.indptr)[between].astype(float)
    users = np.bincount(edges.indices, minlength=edges.shape[0])[between]
    total = lambda weights: np.bincount(layers, weights, len(is_link))
    is_hub = total(sources * users) > _HUB_GROWTH * total(sources + users)
    # A recurrence's links outlast the work between them, which keeps its steps apart.
    layer_rank = (2 * is_hub + is_link) << 30 | random.integers(1 << 30, size=len(is_link))
    rank = layer_rank[layers] << 30 | random.integers(1 << 30, size=len(layers))
    inner = edges[between, between].tocoo()
    waits = np.zeros(len(layers), bool)
    waits[np.where(rank[inner.row] > rank[inner.col], inner.row, inner.col)] = True
    return waits


def _product(users: sparse.csr_array, sources: sparse.csr_array) -> sparse.csr_array:
    """`users @ sources`, refused before it outgrows the limit."""
    work = np.bincount(users.indices, minlength=users.shape[1]) * np.diff(sources.indptr)
    if work.sum() <= MAX_ENTRIES:
        return users @ sources
    if work.max() > MAX_ENTRIES:
        raise TooDenseError
    # Paths that coincide make the product smaller than the work, by an amount that only doing
    # it tells.
    by_row = np.minimum(users @ np.diff(sources.indptr).astype(np.int64), sources.shape[1]).cumsum()
    cuts = np.searchsorted(by_row, np.arange(0, by_row[-1], MAX_ENTRIES // 8)[1:])
    blocks, entries = [], 0
    for start, stop in zip([0, *cuts], [*cuts, len(by_row)]):
        blocks.append(users[start:stop] @ sources)
        entries += blocks[-1].nnz
        if entries > MAX_ENTRIES:
            raise TooDenseError
    return sparse.vstack(blocks, format="csr")
