"""Every tensor with a row for each node or edge reaches the batch."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

from lightning_distpart import PartitionedDataModule, PartitionedLoader
from lightning_distpart.graph import Graph, Neighbors
from tests.audit.projects import AnyBatch
from tests.ranks import run_ranks
from tests.toys import fit, flat


def with_fields(nodes=30, edges=200):
    """Each edge's fields name its ends and its number. Some edges are there twice."""
    edge_index = torch.randint(nodes, (2, edges))
    return Data(
        x=torch.randn(nodes, 2),
        edge_index=edge_index,
        edge_attr=edge_index.T.float(),
        edge_weight=torch.arange(edges) / 2,
        edge_type=torch.arange(edges),
        node_type=torch.arange(nodes) * 10,
        train_mask=torch.arange(nodes) < 20,
        of_the_whole=torch.ones(3),
    )


def check(batch, data):
    nodes, edges = batch.num_nodes - batch.num_padding_nodes, batch.num_edges - batch.num_padding_edges
    ends = batch.n_id[batch.edge_index[:, :edges]]
    assert batch.edge_attr[:edges].T.long().equal(ends) and data.edge_index[:, batch.edge_type[:edges]].equal(ends)
    assert (batch.edge_weight * 2).long().equal(batch.edge_type) and len(set(batch.edge_type[:edges].tolist())) == edges
    assert batch.node_type[:nodes].equal(batch.n_id[:nodes] * 10) and batch.train_mask[:nodes].equal(
        batch.n_id[:nodes] < 20
    )
    assert (len(batch.node_type), len(batch.edge_attr)) == (batch.num_nodes, batch.num_edges)
    assert not batch.edge_weight[edges:].any() and not hasattr(batch, "of_the_whole")


@pytest.mark.parametrize("pad", [None, "buckets"])
@pytest.mark.parametrize("edges", [200, 30])
def test_through_pyg_a_folder_a_pickle_and_sampling(pad, edges):
    data = with_fields(edges=edges)
    (graph := Graph.from_pyg(data)).save("graph")
    assert json.loads(Path("graph/graph.json").read_text())["version"] == 2
    for one in (graph, pickle.loads(pickle.dumps(Graph.open("graph", check_features=True)))):
        for batch in PartitionedLoader(Neighbors(one, range(20), [3, -1], pad=pad), batch_size=4):
            check(batch.to("cpu"), data)


def test_on_ranks_with_workers_and_in_lightnings_precision():
    data = with_fields()

    def job(rank):
        module = PartitionedDataModule(Neighbors(Graph.from_pyg(data), range(20), [3]), batch_size=5, num_workers=1)
        return fit(module, AnyBatch(), precision="64-true").batches

    batches = flat(run_ranks(2, job))
    assert [batch.edge_attr.dtype for batch in batches] == [torch.float64] * 4
    for batch in batches:
        check(batch, data)


def test_a_folder_without_fields_keeps_version_1():
    Graph([[0], [1]]).save("graph")
    assert json.loads(Path("graph/graph.json").read_text())["version"] == 1


def test_fields_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="edge_weight has 2 rows, but the graph has 1 edges"):
        Graph([[0], [1]], edge_fields={"edge_weight": [1, 2]})
    with pytest.raises(ValueError, match="cannot be named 'n_id'"):
        Graph([[0], [1]], node_fields={"n_id": [1, 2]})
