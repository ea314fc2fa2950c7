"""`Neighbors`: seed nodes as a source. For each batch, `sampling` draws the neighbours and `subgraph` gathers them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.utils.data import Subset

from lightning_distpart.arguments import one_of, whole_number
from lightning_distpart.core.source import Classes, Identity, source_repr
from lightning_distpart.data.datasets import WholeBatches
from lightning_distpart.graph.arrays import as_node_ids
from lightning_distpart.graph.graph import Graph
from lightning_distpart.graph.padding import padded_shapes
from lightning_distpart.graph.sampling import NeighborSampler, PaddedSize
from lightning_distpart.graph.subgraph import Subgraph, subgraph_of
from lightning_distpart.order.keys import Ints, int_array
from lightning_distpart.sources.columns import as_classes
from lightning_distpart.sources.uniform import Uniform

Pad = Literal["buckets", "max"] | None


class Neighbors(Uniform):
    """A source that splits seed nodes among the ranks, and samples the neighbourhood of each batch.

    Each of ``nodes`` goes to one rank in an epoch. Batch sizes count these seed nodes, and a batch is a `Subgraph`. A
    node's in-neighbours are drawn uniformly without replacement, as a function of the run's seed, the epoch, the step
    and the node. In evaluation they depend on the run's seed and the node alone.

    Padding nodes are rows of zeros at the end, with the first seed's ``n_id``, and the label -100, or 0 if labels are
    not integers. Padding edges are loops on the last row. The seeds' outputs do not change, unless a layer pools over
    all rows, as BatchNorm does. The five shapes are 0.5, 1.05, 1.3 and 2 times a usual batch, and the largest possible.
    A repeated edge counts as several.

    Args:
        graph: The `Graph` to sample from.
        nodes: The seed nodes, as distinct ids or a mask, such as ``graph.splits["train"]``.
        fanouts: For each hop, the number of neighbours to draw for a node, such as ``[25, 10]``. With -1 all are taken.
        pad: For compilers that need static shapes. ``"buckets"`` pads batches to one of five shapes, and ``"max"`` to
            the largest possible one. None does not pad.

    Raises:
        TypeError: If ``graph`` is not a `Graph`, or ``fanouts`` is not a list of ints.
        ValueError: If ``nodes`` is empty, repeats a node or has an id out of range. Also if ``fanouts`` is empty or has
            a count below -1, or ``pad`` is unknown.

    Examples:
        >>> from lightning_distpart import PartitionedLoader
        >>> from lightning_distpart.graph import Graph, Neighbors
        >>> chain = Graph([[1, 2, 3], [0, 1, 2]])  # 3 -> 2 -> 1 -> 0
        >>> (batch,) = PartitionedLoader(Neighbors(chain, nodes=[0], fanouts=[-1, -1]), batch_size=1)
        >>> batch.n_id.tolist(), batch.edge_index.tolist()
        ([0, 1, 2], [[1, 2], [0, 1]])
    """

    _made_its_own_subset = True

    def __init__(self, graph: Graph, nodes: Any, fanouts: Sequence[int], *, pad: Pad = None) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a Graph, not a {type(graph).__name__}. Use Graph(...) or Graph.from_pyg.")
        self._graph = graph
        self._nodes = as_node_ids("nodes", nodes, graph.num_nodes)
        if not len(self._nodes):
            raise ValueError("nodes is empty, or a mask that is false everywhere. Give at least one seed node.")
        self._fanouts = _checked_fanouts(fanouts)
        self._pad = one_of("pad", pad, (None, "buckets", "max"))
        all_nodes = _Nodes(NeighborSampler(graph, self._fanouts), self._nodes, pad)
        # As a Subset of all nodes, the audit compares seeds by their ids, and finds those that leak between splits.
        super().__init__(Subset(all_nodes, self._nodes))  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return source_repr(self, repr(self._graph), f"<{self._size} nodes>", fanouts=self._fanouts)

    def _identity(self) -> Identity:
        return {"source": "Neighbors", **self._sizes(), "edges": self._graph._digest, "fanouts": str(self._fanouts)}

    def _classes(self) -> Classes | None:
        labels = self._graph.labels
        if labels is None or labels.dtype.kind != "i" or labels.size != len(labels):
            return None
        return as_classes(labels[self._nodes], self._size)


@dataclass(eq=False, repr=False)
class _Nodes(WholeBatches):
    """All the nodes of a graph. A batch of them is read as one sampled subgraph."""

    _sampler: NeighborSampler
    _seeds: Ints
    _pad: Pad
    _shapes: dict[int, list[PaddedSize]] = field(default_factory=dict)
    """By the batch size."""

    def __len__(self) -> int:
        return self._sampler.graph.num_nodes

    def __getitem__(self, node: int) -> dict[str, Any]:
        """Return what the audit's probes compare between ranks."""
        graph = self._sampler.graph
        rows = {name: table[node] for name, table in (("x", graph.features), ("y", graph.labels)) if table is not None}
        return {"n_id": int(node), "in_neighbors": graph.in_neighbors(node), **rows}

    def read_batch(self, indices: list[int], step_key: int, batch_size: int) -> Subgraph:
        found = self._sampler(int_array(indices), step_key)
        shape = None
        if self._pad is not None:
            if batch_size not in self._shapes:
                seeds = self._seeds if self._pad == "buckets" else None
                self._shapes[batch_size] = padded_shapes(self._sampler, batch_size, seeds)
            shape = next(shape for shape in self._shapes[batch_size] if all(map(operator.ge, shape, found.shape)))
        return subgraph_of(self._sampler.graph, found, shape)


def _checked_fanouts(fanouts: Any) -> list[int]:
    if isinstance(fanouts, str | dict) or not hasattr(fanouts, "__len__"):
        raise TypeError(f"fanouts must be a list with a count for each hop, such as [25, 10], not {fanouts!r}.")
    if not len(fanouts):
        raise ValueError("fanouts is empty. Give a count for each hop, such as [25, 10].")
    return [whole_number(f"fanouts[{hop}]", fanout, minimum=-1) for hop, fanout in enumerate(fanouts)]
