"""Groupings of rows: integer arrays in which rows with equal non-negative codes form a cluster.

>>> merge_groupings(np.array([7, 7, -1, -1, 2]), np.array([-1, 0, 0, -1, -1]))
array([0, 0, 0, 1, 2])
"""

import numpy as np

from ..torchless import Array


def find_first_rows(codes: Array) -> Array:
    """Return the first row of each row's cluster. A row with a negative code is a singleton."""
    first_rows = np.arange(len(codes))
    rows = np.flatnonzero(codes >= 0)
    first_row_by_code = np.full(codes.max(initial=0) + 1, len(codes))
    np.minimum.at(first_row_by_code, codes[rows], rows)
    first_rows[rows] = first_row_by_code[codes[rows]]
    return first_rows


def renumber_clusters(codes: Array) -> Array:
    """Number the clusters from 0 in order of first appearance. Negative codes are singletons."""
    first_rows = find_first_rows(codes)
    is_first = first_rows == np.arange(len(codes))
    return (np.cumsum(is_first) - 1)[first_rows]


def factorize(ids: Array) -> Array:
    """Replace `ids` by 0, 1, 2, ... in order of first appearance, which anonymizes them."""
    return renumber_clusters(np.unique(ids, return_inverse=True)[1])


def find_connected_components(edges: Array, node_count: int) -> Array:
    """Return each node's component in the undirected graph with `edges`, of shape (count, 2)."""
    edges = edges[edges[:, 0] != edges[:, 1]]
    if not len(edges):  # Importing scipy takes longer than a small audit.
        return np.arange(node_count)
    from scipy.sparse import coo_array, csgraph

    adjacency = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count))
    _, components = csgraph.connected_components(adjacency, directed=False)
    return renumber_clusters(components)


def merge_groupings(grouping: Array, *other_groupings: Array) -> Array:
    """Return the finest grouping that keeps every cluster of every given grouping together.

    Its clusters are numbered from 0 in order of first appearance.
    """
    cluster_ids = renumber_clusters(grouping)
    for other in other_groupings:
        edges = np.column_stack([cluster_ids, cluster_ids[find_first_rows(other)]])
        components = find_connected_components(edges, cluster_ids.max(initial=0) + 1)
        cluster_ids = components[cluster_ids]
    return cluster_ids


def has_repeats(codes: Array) -> bool:
    """Return whether any of the non-negative integers `codes` occurs more than once."""
    return bool(np.bincount(codes).max(initial=0) > 1)


def is_nested_in(fine: Array, coarse: Array) -> bool:
    """Return whether each cluster of `fine` lies in one cluster of `coarse`, ignoring negatives."""
    is_known = (fine >= 0) & (coarse >= 0)
    parents = np.zeros(fine.max() + 1, np.int64)
    parents[fine[is_known]] = coarse[is_known]
    return np.array_equal(parents[fine[is_known]], coarse[is_known])
