import importlib
import logging
import random
import warnings
from collections import Counter

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_distpart import (
    Balanced,
    DistributedWeightedSampler,
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    PartitionedLoader,
    PartitionWarning,
    RankMismatchError,
    ShardOverlapError,
)
from tests.audit.projects import AnyBatch, Listed
from tests.ranks import errors_on_ranks, run_ranks
from tests.sources.multitask.test_in_a_trainer import TwoHeads
from tests.streams import Counting
from tests.toys import Noisy, Recorder, fit, flat, joined, make_trainer
from tests.trainer.test_resume import assert_resumes_from_everywhere

OURS = {"strategy": "ddp_partitioned"}
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def load(dataset=range(24), **options):
    return DataLoader(dataset, **({} if "batch_sampler" in options else {"batch_size": 3}) | options)


def epochs(make_loader, **options):
    def job(rank):
        torch.manual_seed(rank)
        random.seed(rank)
        return fit(make_loader(), max_epochs=2, **OURS | options).trained

    batches = joined(run_ranks(2, job))
    return flat(batches[: len(batches) // 2]), flat(batches[len(batches) // 2 :])


class Backwards:
    """A sampler of the user's, which turns by the epoch that it is told."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 24

    def __iter__(self):
        return ((self.epoch - index) % 24 for index in range(24))


class Triples:
    """A batch sampler of the user's, which shuffles with a global generator."""

    sampler = None  # Lightning 2.5.0 asks an evaluation loader's batch sampler for one

    def __len__(self):
        return 7

    def __iter__(self):
        return ([3 * n, 3 * n + 1, 3 * n + 2] for n in random.sample(range(7), 7))


def reshuffled(ids):
    return lambda first, second: sorted(first) == sorted(second) == list(ids) and first != second


def in_order(first, second):
    return first == second == list(range(24))


def only(ids, count):
    return lambda first, second: set(first + second) == set(ids) and len(first) == count and first != second


MEANINGS = {
    "sequential": (load, reshuffled(range(24))),
    "shuffled": (lambda: load(shuffle=True, num_workers=1), reshuffled(range(24))),
    "replacement": (lambda: load(range(4), sampler=RandomSampler(range(4), True, 48)), only(range(4), 48)),
    "num_samples": (
        lambda: load(sampler=RandomSampler(range(24), num_samples=6)),
        lambda a, b: len(set(a)) == len(b) == 6,
    ),
    "subset": (lambda: load(sampler=SubsetRandomSampler(range(6, 18))), reshuffled(range(6, 18))),
    "distributed": (lambda: load(sampler=DistributedSampler(range(24), shuffle=False)), in_order),
    "distributed, drop_last": (
        lambda: load(range(25), sampler=DistributedSampler(range(25), shuffle=False, drop_last=True)),
        in_order,
    ),
    "weighted": (lambda: load(sampler=WeightedRandomSampler([0, 1, 1] + [0] * 21, 30)), only([1, 2], 30)),
    "our sampler": (lambda: load(range(3), sampler=DistributedWeightedSampler([0, 1, 1], 30)), only([1, 2], 30)),
    "drop_last": (lambda: load(range(28), drop_last=True), lambda a, b: len(set(a)) == len(set(b)) == len(a) == 24),
    "collate_fn": (lambda: load(range(1, 25), collate_fn=lambda ids: torch.tensor(ids) - 1), reshuffled(range(24))),
    "stream": (lambda: load(Counting(24), num_workers=2), in_order),
    "no batching": (lambda: load(list(torch.arange(24).split(3)), batch_size=None), reshuffled(range(24))),
    "batches as keys": (
        lambda: load(torch.arange(24), batch_size=None, sampler=BatchSampler(range(24), 3, False)),
        reshuffled(range(24)),
    ),
    "our source": (lambda: load(Balanced(range(24), [0] * 23 + [1])), lambda a, b: Counter(a)[23] == 12),
    "our loader": (lambda: PartitionedLoader(range(24), batch_size=3), reshuffled(range(24))),
    "own sampler": (
        lambda: load(sampler=Backwards()),
        lambda a, b: (a[:3], b[:3], sorted(a)) == ([0, 23, 22], [1, 0, 23], list(range(24))),
    ),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", MEANINGS)
def test_a_loader_keeps_its_meaning(name):
    make, holds = MEANINGS[name]
    assert holds(*epochs(make))


@pytest.mark.parametrize("inject", [True, False])
def test_a_batch_samplers_batches_are_dealt_whole(inject, caplog):
    def job(rank):
        random.seed(rank)
        model, loader = Recorder(), load(batch_sampler=Triples())
        make_trainer(max_epochs=2, use_distributed_sampler=inject, **OURS).fit(model, loader, loader)
        return model.trained, model.evaluated, caplog.messages

    trained, evaluated, (lines, _) = zip(*run_ranks(2, job), strict=True)
    steps = joined(trained)
    assert all(batch == [batch[0], batch[0] + 1, batch[0] + 2] for batch in flat(trained + evaluated))
    assert len(steps) == 8 and steps[:4] != steps[4:] and sorted(flat(steps[:4])[:21]) == list(range(21))
    # Without Lightning's samplers, each rank evaluates everything.
    assert sorted(flat(flat(evaluated))) == sorted(list(range(21)) * (2 if inject else 4))
    assert sum("ddp_partitioned: the" in line for line in lines) == (2 if inject else 1)
    assert any("1 of Triples's" in line for line in lines)


def changing(sampler, name, value, **options):
    class Changing(Recorder):
        def on_train_epoch_end(self):
            setattr(sampler, name, value)

    return fit(load(range(12), sampler=sampler), Changing(), max_epochs=2, **OURS | options).trained


def test_changes_to_a_sampler_are_followed():
    weights = torch.eye(12, dtype=torch.float64)
    subset = run_ranks(2, lambda rank: changing(SubsetRandomSampler(range(6)), "indices", range(6, 12)))
    assert list(map(sorted, joined(subset))) == [list(range(6)), list(range(6, 12))]
    weighted = run_ranks(2, lambda rank: changing(WeightedRandomSampler(weights[1], 6), "weights", weights[7]))
    assert joined(weighted) == [[1] * 6, [7] * 6]
    apart = run_ranks(2, lambda rank: changing(Listed(range(6)), "items", range(rank, 6 + rank)))
    assert list(map(sorted, joined(apart))) == [list(range(6))] * 2
    own = run_ranks(2, lambda rank: changing(WeightedRandomSampler(weights[1], 6), "weights", weights[rank]))
    assert joined(own) == [[1] * 6, [0, 0, 0, 1, 1, 1]]


def test_evaluation_keeps_its_shuffle():
    def job(rank):
        make_trainer(**OURS).test(model := Recorder(), load(shuffle=True), verbose=False)
        return model.evaluated

    order = flat(joined(run_ranks(2, job)))
    assert order != sorted(order) == list(range(24))


def test_several_loaders_and_a_subclass():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=torch.full((2, 1), n), y=n) for n in range(12)]

    def job(rank):
        loaders = {"graphs": geometric.loader.DataLoader(graphs, 2, shuffle=True), "rest": [load(Counting(18))]}
        batches = fit(CombinedLoader(loaders, "min_size"), AnyBatch(), **OURS).batches
        return flat(b["graphs"].y.tolist() for b in batches), flat(b["rest"][0].tolist() for b in batches)

    graph_ids, stream_ids = zip(*run_ranks(2, job), strict=True)
    assert sorted(flat(graph_ids)) == list(range(12)) and sorted(flat(stream_ids)) == list(range(18))


def test_a_multitask_in_a_dataloader_trains_its_heads():
    def job(rank):
        return fit(DataLoader(MultiTask({"a": range(20), "b": range(20)}), 2), TwoHeads(), **OURS).tasks

    first, second = run_ranks(2, job)
    assert first == second and Counter(first) == {"a": 5, "b": 5}


class OwnIterator(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    ("make", "inject", "reason"),
    [
        (lambda r: OwnIterator(range(24), 3), True, "iterator of its own"),
        (lambda r: load(sampler=SubsetRandomSampler(range(r, 24, 2))), False, "different indices"),
        (lambda r: Listed(torch.arange(r, 24, 2).split(3)), True, "not a DataLoader"),
        (lambda r: load(sampler=Listed(range(r, 24, 2), rank=r, num_replicas=2)), False, "already splits by rank"),
        (lambda r: load(sampler=Listed(range(r, 24, 2))), False, "different indices"),
        (lambda r: load(range(12 * r, 12 * r + 12)), False, "no sampler of its own"),
        (lambda r: load(range(12 * r, 12 * r + 12), sampler=range(12)), False, "different datasets"),
    ],
)
def test_what_cannot_be_upgraded_is_left_to_lightning_with_a_warning(make, inject, reason):
    def job(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trained = fit(make(rank), use_distributed_sampler=inject, **OURS).trained
        return trained, [str(w.message) for w in caught if w.category is PartitionWarning]

    trained, ((warned,), _) = zip(*run_ranks(2, job), strict=True)
    assert sorted(flat(joined(trained))) == list(range(24)) and reason in warned


def test_subsets_that_differ_between_ranks_are_refused_on_all():
    for raised in errors_on_ranks(2, lambda rank: fit(load(Subset(range(30), range(rank, 24 + rank))), **OURS), 30):
        assert type(raised) is RankMismatchError and "subset" in str(raised)


@pytest.mark.parametrize(
    "make",
    [
        lambda: load(Noisy(22), shuffle=True),
        lambda: load(Noisy(21), batch_sampler=Triples()),
        lambda: load(Counting(20)),
    ],
)
@pytest.mark.slow
def test_resume_from_every_place_a_checkpoint_is_taken(make):
    assert_resumes_from_everywhere(2, make, epochs=1, **OURS)


def test_a_checkpoint_saved_after_the_run_goes_on_in_the_datamodule():
    def job(rank):
        trainer = make_trainer(max_steps=2, **OURS)
        trainer.fit(Recorder(), load(shuffle=True))
        trainer.save_checkpoint("stopped.ckpt")
        assert "_prepare_dataloader" not in vars(trainer._data_connector)

    run_ranks(2, job)
    unbroken = fit(PartitionedDataModule(range(24), batch_size=6)).trained
    assert fit(PartitionedDataModule(range(24), batch_size=6), None, "stopped.ckpt").trained == unbroken[2:]


def ordinary_project(pl):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.transferred = torch.nn.Parameter(torch.ones(())), 0

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.transferred += 1
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            self.transferred += 1
            return batch

        def training_step(self, batch):
            return self.weight * batch.sum()

        def validation_step(self, batch):
            pass

        def test_step(self, batch):
            self.log("mean", batch.double().mean(), sync_dist=True, batch_size=len(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(Counting(40), 4, num_workers=1)

        def val_dataloader(self):
            return DataLoader(range(200, 230), 4, num_workers=1)

        def test_dataloader(self):
            return DataLoader(range(100, 121), 4)

    return Model(), Data()


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("namespace", ["lightning.pytorch", "pytorch_lightning"])
def test_an_ordinary_script_fails_the_audit_under_ddp_and_passes_with_one_word(namespace):
    pl = importlib.import_module(namespace)

    def run(strategy):
        logging.getLogger(namespace).setLevel(logging.ERROR)
        audit, (model, data) = PartitionAudit(), ordinary_project(pl)
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, callbacks=[audit], **QUIET)
        trainer.fit(model, data)
        return trainer.test(model, data, verbose=False), audit.report.findings, len(audit.report.passes)

    assert all(isinstance(error, ShardOverlapError) for error in errors_on_ranks(2, lambda rank: run("ddp")))
    assert run_ranks(2, lambda rank: run("ddp_partitioned")) == [([{"mean": pytest.approx(110)}], [], 5)] * 2


def test_the_datamodule_in_a_pytorch_lightning_trainer():
    pl = importlib.import_module("pytorch_lightning")

    def job(rank):
        (model, _), weights = ordinary_project(pl), []
        data = PartitionedDataModule(range(40), test=range(100, 121), batch_size=4)
        for steps, path in ((3, None), (7, "stopped.ckpt"), (7, None)):
            model, strategy = ordinary_project(pl)[0], PartitionedDDPStrategy.for_pytorch_lightning(seed=0)
            trainer = pl.Trainer(
                accelerator="cpu", devices=2, strategy=strategy if path else "ddp", max_steps=steps, **QUIET
            )
            trainer.fit(model, data, ckpt_path=path)
            trainer.save_checkpoint("stopped.ckpt")
            weights.append(model.weight.item())
        assert weights[1] == weights[2] and model.transferred == 14
        return trainer.test(model, data, verbose=False)

    assert run_ranks(2, job) == [[{"mean": pytest.approx(110)}]] * 2


def test_a_users_sampler_may_count_from_the_end_of_a_tensor():
    def job(rank):
        return fit(DataLoader(torch.arange(10), batch_size=2, sampler=[-1, 0, -2, 1]), **OURS).trained

    assert sorted(flat(joined(run_ranks(2, job)))) == [0, 1, 8, 9]


def test_a_users_sampler_that_gives_fractions_is_not_rounded():
    def job(rank):
        fit(DataLoader(torch.arange(10), batch_size=2, sampler=[0.5, 1.5, 2.5, 3.5]), **OURS)

    assert all("as an integer" in str(error) for error in errors_on_ranks(2, job))
