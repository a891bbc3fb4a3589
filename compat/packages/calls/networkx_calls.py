"""Calls into networkx, as its users write them."""

import networkx as nx

PACKAGE = "networkx"
FIELD = "network science"

_EDGES = [(0, 1), (0, 2), (1, 2), (1, 3), (2, 3)]


def _graph(weights):
    graph = nx.Graph()
    graph.add_weighted_edges_from((a, b, w) for (a, b), w in zip(_EDGES, weights, strict=True))
    return graph


def mean_travel_time(x=(1.0, 1.9, 1.2, 2.1, 1.5)):
    """Mean weighted length of the shortest paths."""
    return nx.average_shortest_path_length(_graph(x), weight="weight")


def page_rank(x=(1.0, 2.6, 1.2, 3.4, 1.5)):
    """PageRank of one node by the edge weights."""
    return nx.pagerank(_graph(x), alpha=0.85, tol=1e-13, max_iter=500)[3]


def connectivity(x=(1.0, 2.6, 1.2, 3.4, 1.5)):
    """Second eigenvalue of the weighted Laplacian."""
    return nx.laplacian_spectrum(_graph(x))[1]
