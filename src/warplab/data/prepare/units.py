"""Find units: sets of images that must share a split, being duplicates or in one group."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from warplab.data.duplicates import IndexPairs
from warplab.data.prepare.decode_buffer import ImageRecord

Unit = list[int]  # indices of images that must share a split


def merge_duplicate_hashes(
    records: Sequence[ImageRecord], duplicate_pairs: IndexPairs
) -> list[ImageRecord]:
    """Return `records` with one pixel hash (`look`) per connected set of `duplicate_pairs`."""
    edges = [(records[a].pixel_hash, records[b].pixel_hash) for a, b in duplicate_pairs.tolist()]
    roots = find_connected_components(edges)
    return [
        record._replace(pixel_hash=roots[record.pixel_hash])
        if record.pixel_hash in roots
        else record
        for record in records
    ]


def hash_name(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def find_units(records: Sequence[ImageRecord]) -> list[Unit]:
    first_hashes: dict[str, int] = {}
    edges = [
        (record.pixel_hash, first_hashes.setdefault(record.group, record.pixel_hash))
        for record in records
        if record.group is not None
    ]
    roots, units = find_connected_components(edges), defaultdict[int, Unit](list)
    for i, record in enumerate(records):
        units[roots.get(record.pixel_hash, record.pixel_hash)].append(i)
    return list(units.values())


def find_connected_components(edges: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Map each node of `edges`, an unsigned 64-bit integer, to the lowest node in its component."""
    if not edges:
        return {}
    from scipy.sparse import coo_array  # deferred, as most sources have no edges
    from scipy.sparse.csgraph import connected_components

    endpoints = np.fromiter(chain.from_iterable(edges), np.uint64, 2 * len(edges))
    nodes, node_indices = np.unique(endpoints, return_inverse=True)
    adjacency = coo_array(
        (np.ones(len(edges), bool), (node_indices[::2], node_indices[1::2])), (len(nodes),) * 2
    )
    _, components = connected_components(adjacency, directed=False)
    _, first_indices = np.unique(components, return_index=True)  # `nodes` is sorted
    return dict(zip(nodes.tolist(), nodes[first_indices[components]].tolist(), strict=True))
