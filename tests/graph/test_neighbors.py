import json
from collections import Counter
from math import comb
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch_geometric.nn import GCN, GraphSAGE, SAGEConv

from lightning_distpart import MultiTask, PartitionedLoader, ResumeError, testing
from lightning_distpart.examples.graphsage import SageLayer
from lightning_distpart.graph import Graph, Neighbors
from tests.graph.graphs import NODES, adjacency, drawn, skewed_edges, small_graph

GRAPH = small_graph()
PADS = [None, "buckets", "max"]


def loader(fanouts, nodes=range(NODES), pad=None, graph=GRAPH, **options):
    return PartitionedLoader(Neighbors(graph, nodes, fanouts, pad=pad), **{"drop_last": False} | options)


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=80),
    st.lists(st.integers(-1, 5), min_size=1, max_size=3),
    st.integers(1, 13),
    st.sampled_from(PADS),
)
def test_a_batch_is_a_breadth_first_sample(pairs, fanouts, batch_size, pad):
    edges = np.array(pairs, dtype=int).reshape(-1, 2).T
    graph, lists = Graph(edges, features=np.arange(1.0, 25).reshape(12, 2), labels=range(12)), adjacency(edges)
    for batch in loader(fanouts, range(12), pad, graph, batch_size=batch_size):
        got, ids = drawn(batch), batch.n_id.tolist()[: batch.num_nodes - batch.num_padding_nodes]
        hops, edge_counts = [batch.seeds.tolist()], []
        for fanout in fanouts:
            taken = [got.pop(node, []) for node in hops[-1]]
            for node, neighbors in zip(hops[-1], taken, strict=True):
                assert Counter(neighbors) <= Counter(lists[node])
                assert len(neighbors) == (len(lists[node]) if fanout < 0 else min(fanout, len(lists[node])))
            known = sum(map(len, hops))
            new = set().union(*taken) - set(ids[:known])
            hops.append(ids[known : known + len(new)])
            assert set(hops[-1]) == new
            edge_counts.append(sum(map(len, taken)))
        assert not got and ids == [node for hop in hops for node in hop] and batch.batch_size == len(hops[0])
        assert batch.num_sampled_nodes == [*map(len, hops[:-1]), len(hops[-1]) + batch.num_padding_nodes]
        assert batch.num_sampled_edges == [*edge_counts[:-1], edge_counts[-1] + batch.num_padding_edges]
        assert batch.n_id.tolist() == ids + ids[:1] * batch.num_padding_nodes
        assert bool(batch.num_padding_nodes) == bool(pad)
        assert batch.y.tolist() == ids + [-100] * batch.num_padding_nodes
        assert batch.x[:, 0].tolist() == [2 * node + 1 for node in ids] + [0] * batch.num_padding_nodes


def star_draws(degree, fanout, centres, **options):
    """Each centre has the same few in-neighbours."""
    sources, targets = np.meshgrid(np.arange(degree) + centres, np.arange(centres))
    return loader([fanout], range(centres), graph=Graph([sources.ravel(), targets.ravel()]), **options)


@pytest.mark.parametrize(
    ("degree", "fanout"), [(2, 1), (6, 3), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(7, 6), (12, 2)])]
)
def test_every_set_of_neighbours_is_equally_likely(degree, fanout):
    (batch,) = star_draws(degree, fanout, 20_000, batch_size=20_000)
    counts = Counter(map(tuple, drawn(batch).values()))
    assert len(counts) == comb(degree, fanout) and chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.slow
def test_one_node_draws_independently_in_each_epoch():
    epochs = star_draws(4, 2, 1, batch_size=1)
    sets = [tuple(drawn(batch)[0]) for _ in range(1500) for batch in epochs]
    pairs = Counter(zip(sets[::2], sets[1::2], strict=True))
    assert len(pairs) == 36 and chisquare(list(pairs.values())).pvalue > 1e-3


def test_a_draw_depends_on_seed_epoch_and_step_but_not_on_the_rank():
    hub = Graph([[*range(1, 200), *[0] * 8], [*[0] * 199, *range(1, 9)]])  # nodes 1 to 8 hear of node 0 alone

    def hubs_draws(epoch=0, rank=0, world_size=1, **options):
        one = loader([1, 5], range(1, 9), graph=hub, global_batch_size=4, rank=rank, world_size=world_size, **options)
        one.set_epoch(epoch)
        return [tuple(drawn(batch)[0]) for batch in one]

    assert hubs_draws() == hubs_draws(rank=1, world_size=2) == hubs_draws(rank=2, world_size=4, num_workers=2)
    assert len({*hubs_draws(), *hubs_draws(epoch=1), *hubs_draws(seed=1)}) == 6
    assert len({*hubs_draws(mode="eval"), *hubs_draws(epoch=1, rank=1, world_size=2, mode="eval")}) == 1


def test_4097_seeds_on_4_ranks():
    graph = Graph(skewed_edges(5000, 20_000))
    for options, steps, total in (({"drop_last": True}, 1, 4096), ({"mode": "eval"}, 2, 4097)):
        ranks = [
            loader([3], range(4097), graph=graph, batch_size=1024, rank=r, world_size=4, **options) for r in range(4)
        ]
        shards = [[batch.seeds.tolist() for batch in rank] for rank in ranks]
        seeds = [seed for shard in shards for batch in shard for seed in batch]
        assert set(map(len, shards)) == {steps} and len(seeds) == len(set(seeds)) == total


def test_seeds_come_from_a_mask_and_are_reshuffled():
    epochs = loader([2], torch.arange(NODES) % 2 == 1, batch_size=30)
    first, second = (batch.seeds.tolist() for _ in range(2) for batch in epochs)
    assert first != second and sorted(first) == sorted(second) == list(range(1, NODES, 2))


@pytest.mark.parametrize("pad", ["buckets", *(pytest.param(pad, marks=pytest.mark.slow) for pad in (None, "max"))])
def test_conformance(pad):
    testing.assert_source_conforms(lambda: Neighbors(GRAPH, range(5, 58), [3, 2], pad=pad))


def test_a_task_draws_anew_at_each_step():
    star = Graph([range(1, 100), [0] * 99])
    steps = PartitionedLoader(MultiTask({"graph": Neighbors(star, [0], [5])}, steps_per_epoch=3), batch_size=1)
    assert len({tuple(drawn(step["batch"])[0]) for _ in range(2) for step in steps}) == 6


@pytest.mark.slow
def test_conformance_as_a_task():
    tasks = {"graph": Neighbors(GRAPH, range(17), [3, 2], pad="max"), "other": range(20)}
    testing.assert_source_conforms(lambda: MultiTask(tasks, steps_per_epoch=5))
    with pytest.raises(ValueError, match="'graph' is Neighbors, which cannot share a batch"):
        MultiTask(tasks, mix="sample")


def test_a_seed_that_a_task_has_twice_in_a_batch_gets_its_neighbours_twice():
    task = MultiTask({"graph": Neighbors(GRAPH, [0, 1], [-1], pad="max")}, steps_per_epoch=1)
    (step,) = PartitionedLoader(task, batch_size=40)
    degrees = torch.bincount(step["batch"].edge_index[1])[:40]
    assert degrees.tolist() == [len(adjacency(skewed_edges())[seed]) for seed in step["batch"].seeds.tolist()]


def pinned_loader():
    sources, targets = np.divmod(np.arange(400), 20)
    return loader([3, 2], range(3, 15), graph=Graph([sources, targets]), batch_size=4, seed=1)


def test_a_version_1_state_goes_on_with_the_same_neighbours():
    saved = json.loads((Path(__file__).parent.parent / "fixtures" / "graph_v1.json").read_text())
    resumed = pinned_loader()
    resumed.load_state_dict(saved["state"])
    assert [sorted(map(list, drawn(batch).items())) for batch in resumed] == saved["continuation"]


@pytest.mark.parametrize(
    ("change", "name"),
    [({"fanouts": [3]}, "fanouts"), ({"nodes": range(1, 21)}, "subset"), ({"graph": small_graph(edges=499)}, "edges")],
)
def test_a_resume_notices_other_data(change, name):
    given = {"fanouts": [2], "nodes": range(20), "batch_size": 4}
    state = loader(**given).state_dict() | {"position": 4}
    loader(**given, pad="max").load_state_dict(state)
    with pytest.raises(ResumeError, match=f"{name} was"):
        loader(**given | change).load_state_dict(state)


@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("trimmed", [False, True])
def test_pygs_model_gives_the_whole_graphs_outputs(pad, trimmed):
    model = GraphSAGE(3, 8, 2, 4).double()
    expected = model(torch.tensor(GRAPH.features), torch.tensor(skewed_edges()))
    for batch in loader([-1, -1], pad=pad, batch_size=7):
        hops = {
            "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
            "num_sampled_edges_per_hop": batch.num_sampled_edges,
        }
        outputs = model(batch.x, batch.edge_index, **hops if trimmed else {})
        torch.testing.assert_close(outputs[: batch.batch_size], expected[batch.n_id[: batch.batch_size]])


def test_gcn_gives_the_whole_graphs_outputs_with_one_more_hop():
    model = GCN(3, 8, 2, 4).double()
    expected = model(torch.tensor(GRAPH.features), torch.tensor(skewed_edges()))
    for batch in loader([-1, -1, -1], batch_size=2):
        torch.testing.assert_close(model(batch.x, batch.edge_index)[:2], expected[batch.seeds])


def test_the_examples_layer_is_sageconv():
    ours, theirs = SageLayer(3, 2).double(), SAGEConv(3, 2).double()
    weights = {"lin_l.weight": ours.neighbors.weight, "lin_l.bias": ours.own.bias, "lin_r.weight": ours.own.weight}
    theirs.load_state_dict(weights)
    batch = next(iter(loader([3, 2], batch_size=9)))
    torch.testing.assert_close(ours(batch.x, batch.edge_index), theirs(batch.x, batch.edge_index))


@pytest.mark.slow
def test_padding_takes_few_shapes_and_keeps_every_edge():
    graph = small_graph(3000, 30_000)
    epochs = {
        pad: [
            b for mode in ("train", "eval") for b in loader([8, 8], range(3000), pad, graph, batch_size=16, mode=mode)
        ]
        for pad in PADS
    }
    shapes = {pad: {(b.x.shape, b.edge_index.shape) for b in batches} for pad, batches in epochs.items()}
    assert len(shapes["max"]) == 1 < len(shapes["buckets"]) <= 5 < 100 < len(shapes[None])
    assert list(map(drawn, epochs[None])) == list(map(drawn, epochs["buckets"])) == list(map(drawn, epochs["max"]))
    rows = {pad: sum(batch.num_nodes for batch in batches) for pad, batches in epochs.items()}
    assert rows["buckets"] < 1.5 * rows[None] < rows["max"]


@pytest.mark.slow
def test_max_padding_compiles_once():
    graphs = []
    layer = SageLayer(3, 2).double()
    compiled = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False, fullgraph=True
    )
    for batch in loader([3, 2], pad="max", batch_size=7):
        compiled(batch.x, batch.edge_index)
    assert len(graphs) == 1


def test_a_batch_moves():
    batch = next(iter(loader([2], graph=Graph(skewed_edges(), labels=range(NODES)), batch_size=4)))
    moved = batch.to("meta")
    assert all(tensor.is_meta for tensor in (moved.y, moved.edge_index, moved.n_id, moved.seeds))
    assert moved.x is None and moved.batch_size == 4 and not batch.y.is_meta


def test_torchs_pinning_reaches_each_tensor(monkeypatch):
    """Real pinned memory needs an accelerator, so a move to the meta device stands in for it."""
    from torch.utils.data._utils.pin_memory import pin_memory

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    pinned = pin_memory(next(iter(loader([2], batch_size=4))))
    assert all(tensor.is_meta for tensor in (pinned.x, pinned.y, pinned.edge_index, pinned.n_id, pinned.seeds))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_batch_pins_and_moves_to_a_gpu():
    batch = next(iter(loader([2], batch_size=4, pin_memory=True, num_workers=1)))
    assert batch.x.is_pinned() and batch.to("cuda", non_blocking=True).edge_index.is_cuda


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((skewed_edges(), [0], [1]), "graph must be a Graph"),
        ((GRAPH, [0, NODES], [1]), "nodes holds ids from 0 to 60"),
        ((GRAPH, [0, 1, 0], [1]), "holds node 0 more than once"),
        ((GRAPH, [True, False], [1]), "mask of 2 values, but the graph has 60"),
        ((GRAPH, [False] * NODES, [1]), "false everywhere"),
        ((GRAPH, [0.0], [1]), "must hold integers"),
        ((GRAPH, [0], 10), "a count for each hop"),
        ((GRAPH, [0], []), "fanouts is empty"),
        ((GRAPH, [0], [5, -2]), r"fanouts\[1\] must be at least -1"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Neighbors(*arguments)
