"""Trains a two-layer GraphSAGE on several ranks, on a generated graph or on one from disk.

path is a saved Graph's folder, Reddit's files, or an .npz of edge_index, features, labels, train_nodes, val_nodes and
test_nodes.
"""

from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch.nn.functional import cross_entropy, dropout, normalize
from torchmetrics.classification import MulticlassAccuracy

from lightning_distpart import PartitionedDataModule
from lightning_distpart.examples.common import command_line, leave_other_ranks, make_trainer
from lightning_distpart.graph import Graph, Neighbors, Subgraph, read_reddit
from lightning_distpart.graph.graph import USUAL_SPLITS as SPLITS
from lightning_distpart.graph.readers import read_arrays


class SageLayer(torch.nn.Module):
    """A node's own row and the mean of its neighbours' rows, each through a linear map, as in PyG's SAGEConv."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.own = torch.nn.Linear(inputs, outputs)
        self.neighbors = torch.nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        sources, targets = edge_index
        messages = self.neighbors(x)
        sums = torch.zeros_like(messages).index_add(0, targets, messages[sources])
        counts = targets.new_zeros(len(x)).index_add(0, targets, torch.ones_like(targets))
        return self.own(x) + sums / counts.clamp(min=1)[:, None]


class GraphSage(L.LightningModule):
    """Classifies a subgraph's seed nodes from two hops of their neighbours."""

    def __init__(self, features: int, classes: int, *, hidden: int = 64, drop: float = 0.5) -> None:
        super().__init__()
        self.first = SageLayer(features, hidden)
        self.second = SageLayer(hidden, classes)
        self.drop = drop
        self.accuracy = MulticlassAccuracy(classes, average="micro")

    def forward(self, batch: Subgraph) -> torch.Tensor:
        """Return the seeds' logits."""
        hidden = self.first(normalize(batch.x.to(self.dtype)), batch.edge_index).relu()
        return self.second(dropout(hidden, self.drop, self.training), batch.edge_index)[: batch.batch_size]

    def training_step(self, batch: Subgraph) -> torch.Tensor:
        return cross_entropy(self(batch), batch.y[: batch.batch_size].ravel())

    def validation_step(self, batch: Subgraph) -> None:
        self.accuracy.update(self(batch), batch.y[: batch.batch_size].ravel())
        self.log("accuracy", self.accuracy, prog_bar=True, batch_size=batch.batch_size)

    test_step = validation_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01, weight_decay=5e-4)


def communities(nodes: int = 4000, classes: int = 5) -> Graph:
    """Return a graph whose 16 features say little of a node's class, and whose edges mostly stay within it."""
    random = np.random.default_rng(0)
    node_ids = np.arange(nodes, dtype=np.int64)
    labels = node_ids % classes
    targets = np.repeat(node_ids, 6)
    same_class = random.integers(nodes // classes, size=len(targets)) * classes + labels[targets]
    sources = np.where(random.random(len(targets)) < 0.7, same_class, random.integers(nodes, size=len(targets)))
    x = random.normal(np.eye(classes, 16)[labels])
    splits = dict(zip(SPLITS, np.split(random.permutation(nodes), [nodes // 2, 3 * nodes // 4]), strict=True))
    edge_index = np.concatenate([[sources, targets], [targets, sources]], axis=1)
    return Graph(edge_index, features=x.astype(np.float32), labels=labels, splits=splits)


def load(path: Path) -> Graph:
    if (path / "graph.json").is_file():
        return Graph.open(path)
    if path.is_dir() or path.name.startswith("reddit_"):
        return read_reddit(path)
    nodes = {f"{name}_nodes": np.int64 for name in SPLITS}
    edges, x, y, *splits = read_arrays(path, edge_index=np.int64, features=np.float32, labels=np.int64, **nodes)
    return Graph(edges, features=x, labels=y, splits=dict(zip(SPLITS, splits, strict=True)))


def train_and_test(graph: Graph, trainer: L.Trainer, *, fanouts: list[int], global_batch_size: int, seed: int) -> float:
    if graph.features is None or graph.labels is None or not set(SPLITS) <= graph.splits.keys():
        raise ValueError(f"The example needs features, labels and the splits train, val and test, but got {graph}.")
    L.seed_everything(seed, verbose=False)
    train, val, test = (Neighbors(graph, graph.splits[name], fanouts) for name in SPLITS)
    data = PartitionedDataModule(train, val, test, global_batch_size=global_batch_size, drop_last=False)
    model = GraphSage(graph.features.shape[1], int(graph.labels.max()) + 1)
    trainer.fit(model, data)
    return float(trainer.test(model, data, verbose=False)[0]["accuracy"])


def main() -> None:
    parser = command_line(__doc__, epochs=60, global_batch_size=1024, seed=0)
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--fanouts", type=int, nargs=2, default=[25, 10])
    options = parser.parse_args()
    graph = load(options.path) if options.path else communities()
    trainer = make_trainer(options, max_epochs=options.epochs, check_val_every_n_epoch=10)
    accuracy = train_and_test(
        graph, trainer, fanouts=options.fanouts, global_batch_size=options.global_batch_size, seed=options.seed
    )
    leave_other_ranks(trainer)
    print(f"{graph}\nTest accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
