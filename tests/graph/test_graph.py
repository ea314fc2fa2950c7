import hashlib
import json
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from torch_geometric.data import Data, HeteroData

from lightning_distpart import PartitionedLoader
from lightning_distpart.graph import Graph, Neighbors, read_reddit
from tests.graph.graphs import NODES, adjacency, drawn, skewed_edges, small_graph

EDGES = skewed_edges()
FEATURES, LABELS = np.random.default_rng(0).normal(size=(NODES, 4)), np.arange(NODES) % 5
KINDS = np.arange(NODES) % 4
BY_TARGET = np.argsort(EDGES[1], kind="stable")
INDPTR, INDICES = np.searchsorted(EDGES[1][BY_TARGET], np.arange(NODES + 1)), EDGES[0][BY_TARGET]


def assert_is_the_graph(graph, dtype=np.float64):
    expected = adjacency(EDGES)
    assert (graph.num_nodes, graph.num_edges) == (NODES, EDGES.shape[1])
    assert [sorted(graph.in_neighbors(node)) for node in range(NODES)] == [sorted(expected[n]) for n in range(NODES)]
    np.testing.assert_array_equal(graph.features, FEATURES.astype(dtype), strict=True)
    np.testing.assert_array_equal(graph.labels, LABELS, strict=True)
    assert graph.splits["val"].tolist() == list(range(2, NODES, 4))


def the_graph():
    return Graph(EDGES, features=FEATURES, labels=LABELS, splits={"val": KINDS == 2})


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, torch.tensor, np.asfortranarray, tuple, np.uint8, np.uint64, lambda a: a.astype(">i4")],
)
def test_from_an_edge_index_in_any_form(convert):
    rows = {"features": torch.tensor(FEATURES, requires_grad=True), "labels": LABELS.astype(np.int8)}
    assert_is_the_graph(Graph(convert(EDGES), splits={"val": range(2, NODES, 4)}, **rows))


def test_from_csr():
    assert_is_the_graph(Graph.from_csr(INDPTR, INDICES, features=FEATURES, labels=LABELS, splits={"val": KINDS == 2}))


def test_from_pyg():
    tensors = {"edge_index": EDGES, "x": FEATURES, "y": LABELS, "val_mask": KINDS == 2}
    assert_is_the_graph(Graph.from_pyg(Data(**{name: torch.tensor(array) for name, array in tensors.items()})))


def test_from_pyg_with_sparse_features_and_several_splits():
    masks = {"train_mask": torch.eye(2, dtype=torch.bool), "val_mask": np.array([[0], [1]])}
    graph = Graph.from_pyg(Data(torch.eye(2).to_sparse(), torch.tensor([[0], [1]]), **masks))
    assert graph.features.tolist() == [[1, 0], [0, 1]]
    assert {name: ids.tolist() for name, ids in graph.splits.items()} == {"train 0": [0], "train 1": [1], "val": [1]}


def test_assigned_rows_are_converted_and_checked():
    graph = the_graph()
    graph.features = torch.tensor(FEATURES)
    assert_is_the_graph(graph)
    with pytest.raises(ValueError, match="labels has 10 rows"):
        graph.labels = LABELS[:10]


def test_the_number_of_nodes():
    assert Graph([[0], [4]]).num_nodes == 5
    assert Graph([[0], [4]], labels=[0] * 7).num_nodes == 7
    assert repr(Graph([[], []], num_nodes=3)) == "Graph(num_nodes=3, num_edges=0)"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Graph([[0, 5], [1, 1]], num_nodes=5), "edge_index holds ids from 0 to 5, but the graph has 5 nodes"),
        (lambda: Graph([[0], [-1]]), "ids from -1 to 0"),
        (lambda: Graph([[0, 1], [1]]), "rows of different lengths"),
        (lambda: Graph(EDGES.T), r"Pass edge_index\.T"),
        (lambda: Graph(EDGES * 1.0), "must hold integers, not float64"),
        (lambda: Graph([[0], [2**40]]), "at most 2,147,483,647"),
        (lambda: Graph(EDGES, features=FEATURES, labels=LABELS[1:]), "labels has 59 rows, but the graph has 60"),
        (lambda: Graph(EDGES, num_nodes=61, features=FEATURES), "features has 60 rows"),
        (lambda: Graph(EDGES, labels=["a"] * NODES), "labels must be an array of numbers"),
        (lambda: Graph(EDGES, splits={"train": [True]}), r"splits\['train'\] is a mask of 1 values"),
        (lambda: Graph(EDGES, splits=[1]), "splits must be a dict"),
        (lambda: Graph(scipy.sparse.eye(3)), "Graph.from_csr"),
        (lambda: Graph(Data(edge_index=torch.tensor(EDGES))), "Graph.from_pyg"),
        (lambda: Graph.from_pyg(HeteroData()), "to_homogeneous"),
        (lambda: Graph.from_csr([0, 1], [0, 0]), "must run from 0 to the 2 indices"),
        (lambda: Graph.from_csr([0, 2, 1, 2], [0, 0]), "never fall"),
        (lambda: Graph.from_csr([0, 1], [1]), "indices holds ids from 1"),
        (lambda: the_graph().in_neighbors(-1), "not -1"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_saved_graph_opens_mapped_and_pickles_as_its_path(tmp_path, monkeypatch):
    the_graph().save("saved")
    graph = Graph.open("saved")
    assert_is_the_graph(graph)
    monkeypatch.chdir("/")
    assert len(pickle.dumps(graph)) < 1000 < FEATURES.nbytes
    assert_is_the_graph(pickle.loads(pickle.dumps(graph)))
    graph.features = FEATURES + 1
    assert pickle.loads(pickle.dumps(graph)).features[0, 0] == FEATURES[0, 0] + 1


def mapped_files(_):
    return [line.split("/")[-1] for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(".npy")]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.slow
def test_a_spawned_worker_maps_the_files():
    the_graph().save("saved")
    source, spawn = Neighbors(Graph.open("saved"), [0, 1], [2]), multiprocessing.get_context("spawn")
    (files,) = PartitionedLoader(
        source, batch_size=2, num_workers=1, multiprocessing_context=spawn, collate_fn=mapped_files
    )
    assert {"features.npy", "indices.npy"} <= set(files)


def test_a_saved_graph_gives_the_same_batches_and_takes_the_same_state():
    small_graph().save("saved")
    first, second = (
        PartitionedLoader(Neighbors(graph, range(20), [3, 2]), batch_size=5)
        for graph in (small_graph(), Graph.open("saved"))
    )
    assert list(map(drawn, first)) == list(map(drawn, second))
    assert first.state_dict() == second.state_dict()


def test_saving_over_an_open_graph_leaves_it_whole():
    the_graph().save("saved")
    graph = Graph.open("saved")
    graph.save("saved")
    assert_is_the_graph(pickle.loads(pickle.dumps(graph)))
    Graph(EDGES, num_nodes=NODES).save("saved")
    assert_is_the_graph(graph)
    assert Graph.open("saved").features is None
    with pytest.raises(ValueError, match="replaced since it was opened"):
        pickle.loads(pickle.dumps(graph))


def write_as_released():
    """The first release saved one digest of the edges, and one of everything."""

    def sha(data):
        return hashlib.sha256(data).hexdigest()[:16]

    arrays = {"indptr": INDPTR, "indices": INDICES.astype(np.int32), "features": FEATURES, "labels": LABELS}
    arrays["splits/val"] = np.arange(2, NODES, 4)
    entries = {name: {"file": f"{name.replace('/', '_')}.npy", "shape": array.shape} for name, array in arrays.items()}
    for name, array in arrays.items():
        np.save(entries[name]["file"], array)
    digests = {name: sha(array.tobytes()) for name, array in arrays.items()}
    edges, contents = digests["indptr"][:8] + digests["indices"][:8], sha(ascii(list(digests.items())).encode())
    Path("graph.json").write_text(json.dumps({"version": 1, "edges": edges, "contents": contents, "arrays": entries}))


def zero_half_of(file):
    array = np.load(file)
    array[len(array) // 2 :] = 0
    np.save(file, array)


@pytest.mark.parametrize("check_features", [False, True])
def test_a_version_1_folder_opens(tmp_path, check_features):
    write_as_released()
    assert_is_the_graph(Graph.open(tmp_path, check_features=check_features))


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("name", ["indptr", "indices", "labels", "splits/val", "features"])
def test_changed_values_are_found(name, released):
    write_as_released() if released else the_graph().save(".")
    zero_half_of(json.loads(Path("graph.json").read_text())["arrays"][name]["file"])
    with pytest.raises(ValueError, match="is damaged"):
        Graph.open(".", check_features=True)
    if name in ("indptr", "indices") or not (released or name == "features"):
        with pytest.raises(ValueError, match="is damaged"):
            Graph.open(".")
    else:
        assert Graph.open(".").num_nodes == NODES


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: Path("saved/graph.json").unlink(), "holds no saved graph"),
        (lambda: Path("saved/graph.json").write_text('{"version": 3}'), "format version 3"),
        (lambda: Path("saved/graph.json").write_text("{"), "damaged"),
        (lambda: Path("saved/features.npy").write_bytes(Path("saved/features.npy").read_bytes()[:200]), "damaged"),
        (lambda: np.save("saved/labels.npy", LABELS[1:]), r"labels.npy has shape \(59,\)"),
    ],
)
def test_a_damaged_folder(harm, message):
    the_graph().save("saved")
    harm()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Graph.open("saved")


def write_dgl(**changes):
    np.savez("reddit_data.npz", **{"feature": FEATURES, "label": LABELS.astype("i4"), "node_types": KINDS} | changes)
    matrix = scipy.sparse.coo_matrix((np.ones(EDGES.shape[1]), tuple(EDGES)), shape=(NODES, NODES))
    scipy.sparse.save_npz("reddit_graph.npz", matrix)


def write_dgl_with_self_loops():
    write_dgl()
    Path("reddit_graph.npz").rename("reddit_self_loop_graph.npz")


def write_with_mask(**changes):
    masks = {f"{name}_mask": (code == KINDS) * 1 for code, name in enumerate(("train", "val", "test"), 1)}
    arrays = {"adj_csr_indptr": INDPTR.astype("i4"), "adj_csr_indices": INDICES, "feat": FEATURES, **masks}
    np.savez_compressed("reddit_with_mask.npz", **{**arrays, "label": LABELS[:, None] * 1.0} | changes)


@pytest.mark.parametrize(
    ("write", "path"),
    [
        (write_dgl, "."),
        (write_dgl, "reddit_data.npz"),
        (write_dgl_with_self_loops, "."),
        (write_dgl_with_self_loops, "reddit_self_loop_graph.npz"),
        (write_with_mask, "."),
        (write_with_mask, "reddit_with_mask.npz"),
    ],
)
def test_reddits_layouts(write, path):
    write()
    graph = read_reddit(path)
    assert_is_the_graph(graph, np.float32)
    assert [graph.splits[name][0] for name in ("train", "val", "test")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: None, "There is no file reddit_data.npz"),
        (lambda: write_dgl(label=np.array([{}] * NODES)), "'label' in .* is not a readable array of numbers"),
        (lambda: write_dgl(feature=FEATURES[1:]), "has 59 nodes"),
        (lambda: write_with_mask(adj_csr_indices=INDICES + 2**32), "not a valid int32"),
        (lambda: write_with_mask(label=LABELS + 0.5), "holds 0.5"),
        (lambda: np.savez("reddit_with_mask.npz", feat=FEATURES), "lacks the arrays"),
        (lambda: Path("reddit_with_mask.npz").write_text("<html>"), "not an .npz archive"),
    ],
)
def test_bad_reddit_files(write, message):
    write()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_reddit(".")
