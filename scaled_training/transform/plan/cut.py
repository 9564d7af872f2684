"""The cheapest set of values that separates two parts of a graph."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ..program import Node

_UNCUTTABLE = 2**30  # SciPy's capacities are 32-bit


def minimum_cut(costs: dict[Node, int], made_from: dict[Node, list[Node]], needed: list[Node]) -> set[Node]:
    """The nodes to keep, to make the needed ones from. Among cuts of one cost, it leaves least to recompute."""
    entry = {node: 2 + 2 * index for index, node in enumerate(costs)}  # a node is an edge, from `entry` to `entry + 1`
    source, sink, unit = 0, 1, 1 + 2 * sum(costs.values()) // _UNCUTTABLE
    edges = {(entry[node], entry[node] + 1): -(-cost // unit) for node, cost in costs.items()}
    edges |= {(source, entry[node]): _UNCUTTABLE for node in costs if node not in made_from}
    edges |= {(entry[x] + 1, entry[node]): _UNCUTTABLE for node, sources in made_from.items() for x in sources}
    edges |= {(entry[node] + 1, sink): _UNCUTTABLE for node in needed}
    size = 2 + 2 * len(entry)
    starts, ends = np.array(list(edges), np.int32).T
    graph = sparse.csr_array((np.array(list(edges.values()), np.int32), (starts, ends)), shape=(size, size))
    unsaturated = graph - csgraph.maximum_flow(graph, source, sink).flow > 0
    late = set(csgraph.breadth_first_order(unsaturated.T, sink, return_predecessors=False).tolist())
    return {node for node, index in entry.items() if index not in late and index + 1 in late}
