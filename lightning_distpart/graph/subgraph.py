"""The batch that `Neighbors` gives."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_distpart.graph.arrays import NODE_FIELD
from lightning_distpart.graph.graph import Graph
from lightning_distpart.graph.sampling import Neighborhood, PaddedSize
from lightning_distpart.order.keys import Ints

_IGNORED_LABEL = -100  # cross_entropy's ignore_index


@dataclass(eq=False)
class Subgraph:
    """The batch that `Neighbors` gives: seed nodes and their sampled neighbourhood.

    Its fields have PyTorch Geometric's names, so that library's layers take them unchanged. Each argument below is an
    attribute. The seeds are the first rows, so take the loss over ``[:batch_size]``.

    Args:
        seeds: The ids of the seed nodes, which are ``n_id[:batch_size]``.
        x: The nodes' features, or None.
        y: The nodes' labels, or None.
        edge_index: The drawn edges, of shape ``(2, edges)``: from neighbour to node, as rows of ``x``.
        n_id: Each row's id in the graph.
        batch_size: The number of seed nodes.
        num_sampled_nodes: The number of seeds, then that of the new nodes in each hop. Padding counts towards the last
            hop, so it is trimmed first.
        num_sampled_edges: The number of edges drawn in each hop. Padding counts towards the last hop.
        num_padding_nodes: How many of the last rows are padding.
        num_padding_edges: How many of the last edges are padding.
        fields: The rows of the graph's other fields, by name. Each is an attribute too, as in ``batch.edge_weight``.

    Examples:
        >>> from lightning_distpart import PartitionedLoader
        >>> from lightning_distpart.graph import Graph, Neighbors
        >>> graph = Graph([[0, 1], [2, 2]], features=[[0.0], [1.0], [2.0]], labels=[5, 6, 7])
        >>> (batch,) = PartitionedLoader(Neighbors(graph, nodes=[2], fanouts=[-1]), batch_size=1)
        >>> batch.n_id.tolist(), batch.num_sampled_nodes, batch.y[: batch.batch_size].tolist()
        ([2, 0, 1], [1, 2], [7])
    """

    # First, because self.log takes its default batch size from a batch's first tensor.
    seeds: torch.Tensor
    # Any, not Tensor | None, so that a model that knows it has features need not narrow their type.
    x: Any
    y: Any
    edge_index: torch.Tensor
    n_id: torch.Tensor
    batch_size: int
    num_sampled_nodes: list[int]
    num_sampled_edges: list[int]
    num_padding_nodes: int = 0
    num_padding_edges: int = 0
    # Declared, so that Lightning's precision plugins find these tensors.
    fields: dict[str, torch.Tensor] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["fields"][name]
        except KeyError:
            raise AttributeError(f"The batch has no field {name!r}.") from None

    @property
    def num_nodes(self) -> int:
        """The number of rows, padding included."""
        return len(self.n_id)

    @property
    def num_edges(self) -> int:
        """The number of edges, padding included."""
        return self.edge_index.shape[1]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Subgraph":
        """Move the batch to a device. Lightning does this for you.

        Args:
            device: The device, as for ``Tensor.to``.
            non_blocking: Whether the copies may be asynchronous, as for ``Tensor.to``.

        Returns:
            A new `Subgraph` whose tensors are on that device.
        """
        return self._with_tensors(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Subgraph":
        """Copy the batch into pinned memory. A loader with ``pin_memory=True`` does this for you.

        Returns:
            A new `Subgraph` whose tensors are pinned.
        """
        return self._with_tensors(lambda tensor: tensor.pin_memory())

    def _with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Subgraph":
        changed = copy.copy(self)
        vars(changed).update({k: change(v) if isinstance(v, torch.Tensor) else v for k, v in vars(self).items()})
        changed.fields = {name: change(rows) for name, rows in vars(self).get("fields", {}).items()}
        return changed


def subgraph_of(graph: Graph, found: Neighborhood, shape: PaddedSize | None) -> Subgraph:
    """Gather the nodes' rows. Padding is rows of zeros, and loops on the last of them, so no real node hears of it."""
    seeds = found.nodes[0]
    nodes = np.concatenate(found.nodes)
    edge_index = found.edge_index
    nodes_by_hop = list(map(len, found.nodes))
    edges_by_hop = list(map(len, found.edges))
    spare_nodes = spare_edges = 0
    if shape is not None:
        spare_nodes = shape[0] - len(nodes)
        spare_edges = shape[1] - sum(edges_by_hop)
        nodes_by_hop[-1] += spare_nodes
        edges_by_hop[-1] += spare_edges
        edge_index = np.pad(edge_index, ((0, 0), (0, spare_edges)), constant_values=shape[0] - 1)
    no_label = _IGNORED_LABEL if graph.labels is not None and graph.labels.dtype == np.int64 else 0
    fields: dict[str, Any] = {}
    for name, table in graph._fields.items():
        is_of_nodes = name.startswith(NODE_FIELD)
        rows = _rows(table, nodes, spare_nodes) if is_of_nodes else _rows(table, np.hstack(found.edges), spare_edges)
        fields[name.partition("/")[2]] = rows
    return Subgraph(
        seeds=torch.from_numpy(seeds),
        x=_rows(graph.features, nodes, spare_nodes),
        y=_rows(graph.labels, nodes, spare_nodes, no_label),
        edge_index=torch.from_numpy(edge_index),
        n_id=torch.from_numpy(np.append(nodes, seeds[:1].repeat(spare_nodes))),  # a valid row of an embedding
        batch_size=len(seeds),
        num_sampled_nodes=nodes_by_hop,
        num_sampled_edges=edges_by_hop,
        num_padding_nodes=spare_nodes,
        num_padding_edges=spare_edges,
        fields=fields,
    )


def _rows(table: NDArray[Any] | None, places: Ints, spare: int, filler: int = 0) -> torch.Tensor | None:
    if table is None:
        return None
    rows = table.take(np.pad(places, (0, spare)), axis=0)
    rows[len(places) :] = filler
    return torch.from_numpy(rows)
