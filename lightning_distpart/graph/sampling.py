"""Drawing in-neighbours hop by hop, for all of a hop's nodes at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_distpart.graph.graph import Graph
from lightning_distpart.order.keys import Ints, int_range, random_bits, random_table

PaddedSize = tuple[int, int]
"""The numbers of nodes and edges that a batch is padded to."""


class Neighborhood(NamedTuple):
    """The nodes and edges drawn for some seeds, in the order of the hops. The seeds are the first nodes."""

    nodes: list[Ints]  # the seeds, and then the new ones of each hop
    edge_index: Ints  # (2, edges), as places among all those nodes
    edges: list[Ints]  # for each hop, as places among the graph's

    @property
    def shape(self) -> PaddedSize:
        """The least that it can be padded to. One node must be left over, for the spare edges."""
        return sum(map(len, self.nodes)) + 1, self.edge_index.shape[1]


@dataclass(eq=False)
class NeighborSampler:
    """Draws the neighbourhood of some seeds. As in PyTorch Geometric, a node draws once, at its first hop."""

    graph: Graph
    fanouts: Sequence[int]
    _spare_tables: list[NDArray[np.int32]] = field(default_factory=list)

    def __call__(self, seeds: Ints, key: int) -> Neighborhood:
        # Each node's place plus one, or 0. Clearing a used table is quicker than making one, or than np.unique.
        places = self._spare_tables.pop() if self._spare_tables else np.zeros(self.graph.num_nodes, np.int32)
        places[seeds] = int_range(1, len(seeds) + 1)
        hops = [seeds]
        count = len(seeds)
        sources = []
        targets = []
        edges = []
        for fanout in self.fanouts:
            chosen, drawn = self._draw(hops[-1], fanout, key)
            edges.append(chosen)
            neighbors = self.graph._sources.take(chosen).astype(np.int64)
            targets.append(np.repeat(int_range(count - len(drawn), count), drawn))
            hops.append(_number_new_nodes(neighbors, places, count))
            sources.append(places.take(neighbors))
            count += len(hops[-1])
        places[np.concatenate(hops)] = 0
        self._spare_tables.append(places)
        edge_index = np.stack([np.concatenate(sources) - 1, np.concatenate(targets)])
        return Neighborhood(hops, edge_index, edges)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_spare_tables": []}

    def _draw(self, nodes: Ints, fanout: int, key: int) -> tuple[Ints, Ints]:
        """Return the nodes' drawn edges one node after another, and how many each has."""
        starts = self.graph._starts.take(nodes)
        degrees = self.graph._starts.take(nodes + 1) - starts
        counts = degrees if fanout < 0 else np.minimum(degrees, fanout)
        firsts = np.cumsum(counts, dtype=np.int64) - counts
        edges = np.repeat(starts - firsts, counts)
        edges += int_range(len(edges))
        if (crowded := np.flatnonzero(counts < degrees)).size:
            picks = _distinct_below(degrees[crowded], fanout, nodes[crowded], key)
            edges[firsts[crowded] + int_range(fanout)[:, None]] = starts[crowded] + picks
        return edges, counts


def _distinct_below(sizes: Ints, count: int, nodes: Ints, key: int) -> NDArray[np.uint32]:
    """Floyd's algorithm: for each size, ``count`` distinct numbers below it, with every set equally likely."""
    bounds = (sizes - count + 1).view(np.uint64) + np.arange(count, dtype=np.uint64)[:, None]  # (count, nodes)
    bits = random_table(random_bits(key, nodes), count)
    bits >>= 32
    bits *= bounds
    bits >>= 32
    picks = bits.astype(np.uint32)
    for turn in range(1, count):
        taken = np.flatnonzero((picks[:turn] == picks[turn]).any(axis=0))
        picks[turn, taken] = bounds[turn, taken] - 1
    return picks


def _number_new_nodes(neighbors: Ints, places: NDArray[np.int32], count: int) -> Ints:
    """Give the next places to the neighbours that have none, and return them."""
    unplaced = neighbors.compress(places.take(neighbors) == 0)
    tickets = np.arange(len(unplaced), dtype=np.int32)
    places[unplaced] = tickets  # of a node's several tickets, one stays
    new = unplaced.compress(places.take(unplaced) == tickets)
    places[new] = np.arange(count + 1, count + 1 + len(new), dtype=np.int32)
    return new
