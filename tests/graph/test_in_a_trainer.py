import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_distpart import (
    DataLeakError,
    DatasetDistributedNondeterministic,
    PartitionAudit,
    PartitionedDataModule,
    RankMismatchError,
    gather_predictions,
)
from lightning_distpart.examples.graphsage import GraphSage, load, train_and_test
from lightning_distpart.graph import Graph, Neighbors
from tests.graph.graphs import NODES, drawn, skewed_edges, small_graph
from tests.ranks import ROOT, errors_on_ranks, run_python, run_ranks
from tests.toys import Recorder, fit, make_trainer
from tests.trainer.test_resume import assert_resumes_from_everywhere

GRAPH = small_graph()
CORA = Path(os.environ.get("CORA", ROOT.parent / "shared" / "data" / "cora.npz"))


class Sage(GraphSage):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 3, hidden=4, drop=0.0)
        self.double()

    def test_step(self, batch):
        loss = self.training_step(batch)
        self.log("loss", loss, sync_dist=True, batch_size=batch.batch_size)
        self.log("loss by the inferred size", loss, sync_dist=True)

    def predict_step(self, batch):
        return batch.seeds


def splits(graph=GRAPH, fanouts=(3, 3), **options):
    train, held_out = Neighbors(graph, range(37), fanouts), Neighbors(graph, range(59, 36, -1), fanouts)
    return PartitionedDataModule(train, held_out, held_out, held_out, **{"global_batch_size": 6} | options)


def weights_of(model):
    return torch.cat([parameter.detach().ravel() for parameter in model.parameters()]).tolist()


@pytest.mark.slow
def test_with_equal_fanouts_any_layout_reaches_the_same_weights_and_metrics():
    def job(workers):
        model = fit(splits(num_workers=workers), Sage(), max_epochs=3)
        return weights_of(model), make_trainer().test(model, splits(eval_batch_size=5), verbose=False)[0]["loss"]

    ((weights, loss),) = run_ranks(1, lambda _: job(0))
    assert weights != pytest.approx(weights_of(Sage()), abs=1e-2)
    for other_weights, other_loss in run_ranks(2, lambda _: job(1)) + run_ranks(3, lambda _: job(0)):
        assert other_weights == pytest.approx(weights, abs=1e-9) and other_loss == pytest.approx(loss, rel=1e-6)


@pytest.mark.filterwarnings("ignore:Trying to infer the `batch_size`")
def test_evaluation_is_that_of_the_whole_graph():
    model, edge_index = Sage(), torch.tensor(skewed_edges())
    x = torch.nn.functional.normalize(torch.tensor(GRAPH.features))
    logits = model.second(model.first(x, edge_index).relu(), edge_index)
    expected = torch.nn.functional.cross_entropy(logits[37:], torch.tensor(GRAPH.labels[37:])).item()

    def job(rank):
        trainer, data = make_trainer(), splits(fanouts=[-1, -1])
        (metrics,) = trainer.test(Sage(), data, verbose=False)
        seeds = gather_predictions(trainer, trainer.predict(Sage(), data))
        return list(metrics.values()), seeds if seeds is None else seeds.tolist()

    (losses, seeds), _ = run_ranks(2, job)
    assert losses == pytest.approx([expected] * 2, rel=1e-6) and seeds == list(range(59, 36, -1))


class Draws(Recorder):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch.n_id.sort().values, batch_idx)
        self.trained[-1] = drawn(batch)
        return loss


@pytest.mark.slow
def test_resume_from_everywhere():
    assert_resumes_from_everywhere(
        2, lambda: PartitionedDataModule(Neighbors(GRAPH, range(18), [3, 2]), global_batch_size=4), Draws
    )


def test_the_strategy_takes_it_in_a_dataloader():
    def job(rank):
        stock = DataLoader(Neighbors(GRAPH, range(36), [3, 2]), batch_size=3)
        ours = PartitionedDataModule(stock.dataset, batch_size=3)
        return fit(stock, Draws(), strategy="ddp_partitioned").trained, fit(ours, Draws()).trained

    for upgraded, expected in run_ranks(2, job):
        assert len(expected) == 6 and upgraded == expected


@pytest.mark.slow
def test_the_audit_counts_seeds_and_ignores_shared_neighbours():
    def job(rank):
        audit = PartitionAudit()
        fit(splits(fanouts=[-1, -1], num_workers=1), Sage(), callbacks=[audit], max_epochs=2)
        return audit.report

    report, _ = run_ranks(2, job)
    passes = {entry.loader: entry for entry in report.passes}
    assert not report.findings
    assert [(counts.seen, counts.overlap, counts.dropped) for counts in passes["train"].ranks] == [(18, 0, 1)] * 2
    assert {passes["train"].checks[name].status for name in ("agreement", "overlap", "reshuffle")} == {"passed"}
    assert passes["val"].checks["leakage"].status == "passed"


def leaking(rank):
    return PartitionedDataModule(Neighbors(GRAPH, range(40), [2]), Neighbors(GRAPH, range(38, 60), [-1]), batch_size=4)


@pytest.mark.parametrize(
    ("make_data", "kind", "message"),
    [
        (leaking, DataLeakError, "2 samples .* 38, 39"),
        pytest.param(
            lambda rank: splits(small_graph(edges=500 + rank)), RankMismatchError, "edges", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda rank: splits(Graph(skewed_edges(), features=np.full((NODES, 3), rank), labels=GRAPH.labels)),
            DatasetDistributedNondeterministic,
            "'x'",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_faults_reach_every_rank(make_data, kind, message):
    for error in errors_on_ranks(2, lambda rank: fit(make_data(rank), Sage(), callbacks=[PartitionAudit()])):
        assert isinstance(error, kind) and re.search(message, str(error)), error


@pytest.mark.slow
def test_the_example_learns_from_the_edges_of_its_generated_graph():
    code, output = run_python("-m", "lightning_distpart.examples.graphsage", "--epochs", 20)
    assert code == 0, output
    # The best that the features alone allow is 0.49.
    assert float(re.search(r"Test accuracy (\S+)", output)[1]) > 0.8 and not os.listdir()


@pytest.mark.skipif(not CORA.exists(), reason="needs cora.npz; give its path in CORA")
@pytest.mark.slow
def test_cora():
    def job(rank):
        options = {"fanouts": [25, 10], "global_batch_size": 1024}
        trainers = [make_trainer(max_epochs=60, limit_val_batches=0) for _ in range(3)]
        return [train_and_test(load(CORA), trainer, seed=seed, **options) for seed, trainer in enumerate(trainers)]

    first, second = run_ranks(2, job)
    assert first == second and np.mean(first) >= 0.78
