"""The few shapes that padded batches take."""

import numpy as np

from lightning_distpart.graph.sampling import NeighborSampler, PaddedSize
from lightning_distpart.order.keys import Ints, int_range
from lightning_distpart.order.permutation import Permutation

_TRIALS = 4
_BUCKETS = (0.5, 1.05, 1.3, 2.0)  # of a usual batch; the fifth is the largest possible


def _largest_shape(sampler: NeighborSampler, batch_size: int) -> PaddedSize:
    """Return a shape that holds any batch."""
    graph = sampler.graph
    most_neighbors = int(np.diff(graph._starts).max())
    hops = [batch_size]
    for fanout in sampler.fanouts:
        hops.append(hops[-1] * (most_neighbors if fanout < 0 else min(fanout, most_neighbors)))
    # Only a seed can be in a batch twice, where one pass of a mixture's task runs into the next.
    draws = sum(hops[1:])
    return batch_size + min(draws, graph.num_nodes) + 1, min(draws, graph.num_edges + hops[1])


def padded_shapes(sampler: NeighborSampler, batch_size: int, seeds: Ints | None) -> list[PaddedSize]:
    """Return the shapes from the smallest on. Without ``seeds``, that is the largest possible one alone.

    The others are fitted to a few trial batches of the seeds, which are the same in every process.
    """
    largest = _largest_shape(sampler, batch_size)
    if seeds is None:
        return [largest]
    positions = int_range(min(batch_size, len(seeds)))
    trials = [sampler(seeds[Permutation(len(seeds), key)(positions)], key).shape for key in range(_TRIALS)]
    buckets = np.ceil(np.outer(_BUCKETS, np.max(trials, axis=0))).astype(np.int64)
    return [*buckets.clip(max=largest).tolist(), largest]
