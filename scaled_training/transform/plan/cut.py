"""The cheapest set of values that separates two parts of a graph."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ..program import Node

_UNCUTTABLE = 2**30  # SciPy's capacities are 32-bit
_SOURCE, _SINK = 0, 1


def minimum_cut(costs: dict[Node, int], made_from: dict[Node, list[Node]], needed: list[Node]) -> set[Node]:
    """The nodes to save, to make the needed ones from. Among cuts of one cost, it leaves least to recompute.

    Each node is an edge that has its cost for a capacity, so the edges of a minimum cut are the nodes to save.
    """
    entrance = {node: 2 + 2 * index for index, node in enumerate(costs)}
    exit = {node: vertex + 1 for node, vertex in entrance.items()}
    unit = 1 << (2 * sum(costs.values()) // _UNCUTTABLE).bit_length()  # a power of two keeps ties among large tensors
    capacities = {}
    for node, cost in costs.items():
        capacities[entrance[node], exit[node]] = -(-cost // unit)
        if node not in made_from:
            capacities[_SOURCE, entrance[node]] = _UNCUTTABLE
        for source in made_from.get(node, ()):
            capacities[exit[source], entrance[node]] = _UNCUTTABLE
    for node in needed:
        capacities[exit[node], _SINK] = _UNCUTTABLE
    beyond = _beyond_the_cut(capacities, 2 + 2 * len(costs))
    return {node for node in costs if entrance[node] not in beyond and exit[node] in beyond}


def _beyond_the_cut(capacities: dict[tuple[int, int], int], size: int) -> set[int]:
    """The vertices that can still reach the sink under a maximum flow."""
    starts, ends = np.array(list(capacities), np.int32).T
    graph = sparse.csr_array((np.array(list(capacities.values()), np.int32), (starts, ends)), shape=(size, size))
    flow = csgraph.maximum_flow(graph, _SOURCE, _SINK).flow
    has_room = graph - flow > 0
    return set(csgraph.breadth_first_order(has_room.T, _SINK, return_predecessors=False).tolist())
