"""Small graphs, and their batches in plain Python terms."""

from collections import defaultdict

import numpy as np

from lightning_distpart.graph import Graph

NODES = 60


def skewed_edges(nodes=NODES, edges=500, seed=0):
    """With hubs, self-loops and repeated edges. The last node is isolated."""
    random = np.random.default_rng(seed)
    return np.stack([random.integers(nodes - 1, size=edges), ((nodes - 1) * random.random(edges) ** 3).astype(int)])


def small_graph(nodes=NODES, edges=500):
    features = np.random.default_rng(1).normal(size=(nodes, 3))
    return Graph(skewed_edges(nodes, edges), features=features, labels=np.arange(nodes) % 3)


def adjacency(edge_index):
    lists = defaultdict(list)
    for source, target in np.asarray(edge_index).T.tolist():
        lists[target].append(source)
    return lists


def drawn(batch):
    """For each node that has edges in the batch, the sorted ids of their sources."""
    real = batch.edge_index[:, : batch.num_edges - batch.num_padding_edges]
    return {target: sorted(sources) for target, sources in adjacency(batch.n_id[real]).items()}
