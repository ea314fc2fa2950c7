"""Sound runs raise nothing, warnings are given where due, and the audit leaves no trace."""

import json
import pickle
import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)

from lightning_distpart import Balanced, PartitionAudit, PartitionedDataModule, PartitionedSampler, sample_seed
from tests.audit.projects import (
    NO_INJECTION,
    AnyBatch,
    Endless,
    Flow,
    Listed,
    Rows,
    audited,
    augmented,
    load,
    shuffled,
    sweep,
    verdicts,
)
from tests.ranks import run_ranks
from tests.toys import make_trainer

IDS = {"sample_id": lambda batch: batch["id"]}
YES, NO = "passed", "not checked"


def seeded_split(rank):
    train, val = random_split(Rows(100, augmented), [0.8, 0.2], torch.Generator().manual_seed(0))
    options = {"num_workers": 2, "persistent_workers": True}
    return audited(load(train, **options), load(val, **options), max_epochs=2, num_sanity_val_steps=1)


def own_draws(make_sampler, size=50):
    def job(rank):
        torch.manual_seed(rank)
        return audited(load(Rows(size), sampler=make_sampler(rank)), **NO_INJECTION)

    return job


def resumed(make_data):
    def job(rank):
        trainer = make_trainer(max_steps=3)
        trainer.fit(AnyBatch(), make_data())
        trainer.save_checkpoint("stopped.ckpt")
        return audited(make_data(), ckpt_path="stopped.ckpt", max_epochs=2)

    return job


def forked_seed(index):
    with torch.random.fork_rng():
        torch.manual_seed(index)
        return torch.rand(())


class Peeking(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            assert type(trainer.train_dataloader) is DataLoader
            next(iter(trainer.train_dataloader))


class TwoAtOnce(AnyBatch):
    def training_step(self, dataloader_iter):
        return super().training_step([next(dataloader_iter), next(dataloader_iter)])


class ByPair(Rows):
    def __getitem__(self, key):
        return super().__getitem__(key[1])


class OpensLate(Rows):
    def __getitem__(self, index):
        assert get_worker_info() is not None, "a file opened before the fork would be shared by the workers"
        return super().__getitem__(index)


# The job, and verdicts that it must reach on the train loader.
HEALTHY = {
    "seeded split": (seeded_split, dict.fromkeys(("agreement", "overlap", "coverage", "reshuffle", "replicas"), YES)),
    "padding in training": (lambda r: audited(load(Rows(61))), {"overlap": YES, "coverage": YES, "steps": YES}),
    "a dropped tail": (lambda r: audited(load(Rows(62), drop_last=True)), {"coverage": YES}),
    "replacement": (own_draws(lambda r: WeightedRandomSampler(range(1, 51), 100)), {"overlap": YES}),
    "random with replacement": (own_draws(lambda r: RandomSampler(range(50), True)), {"overlap": YES}),
    "replacement in a sampler of the user's": (
        own_draws(lambda r: Listed(random.Random(r).choices(range(50), k=60))),
        {"overlap": NO},
    ),
    "one sample has nearly all the weight": (own_draws(lambda r: WeightedRandomSampler([1e6, 1], 40), 2), {}),
    "wrapped weights": (lambda r: audited(load(Rows(), sampler=WeightedRandomSampler([1.0] * 64, 64))), {}),
    "our sampler": (lambda r: audited(load(Rows(61), sampler=PartitionedSampler(range(61)))), {"overlap": YES}),
    "our DataModule": (
        lambda r: audited(PartitionedDataModule(Rows(41, augmented), Rows(9, first=50), batch_size=4, drop_last=False)),
        {"overlap": YES, "coverage": YES, "agreement": YES},
    ),
    "balanced": (
        lambda r: audited(PartitionedDataModule(Balanced(Rows(), [0] * 60 + [1] * 4), batch_size=4, num_workers=1)),
        {"overlap": YES},
    ),
    "strict, with sample_seed": (
        lambda r: audited(
            PartitionedDataModule(Rows(value=lambda _: sample_seed()), batch_size=4), audit={"strict": True}
        ),
        {"determinism": YES},
    ),
    "own datasets": (
        lambda r: audited(load(Rows(first=100 * r), shuffle=True), **NO_INJECTION),
        {"agreement": NO, "overlap": NO, "determinism": YES},
    ),
    "own Subsets": (lambda r: audited(load(Subset(Rows(), range(r, 64, 2))), **NO_INJECTION), {"overlap": YES}),
    "synthetic data": (
        lambda r: audited(load(type("Noise", (Rows,), {"__getitem__": lambda *_: augmented(0)})()), **NO_INJECTION),
        {"overlap": NO},
    ),
    "a split stream": (
        lambda r: audited(load(Flow(range(r, 96, 2)), num_workers=2)),
        {"overlap": NO, "steps": YES, "determinism": NO},
    ),
    "a split stream with ids": (
        lambda r: audited(load(Flow(range(r, 96, 2)), num_workers=2), audit=IDS),
        {"overlap": YES},
    ),
    "a stream of one row": (lambda r: audited(load(Flow([7] * 80), num_workers=2)), {"overlap": NO}),
    "a stream with duplicate rows": (lambda r: audited(load(Flow([i // 4 for i in range(r, 200, 2)]))), {}),
    "a stream of few values": (lambda r: audited(load(Flow([i % 5 for i in range(100)]))), {}),
    "a stream drawn with replacement": (
        lambda r: audited(load(Flow(random.Random(r).choices(range(300), k=200))), audit=IDS),
        {"overlap": NO},
    ),
    "chance repeats across ranks alone": (
        lambda r: audited(load(Flow([5, 6, *range(1000 + r, 20_000, 200)][:100])), audit=IDS),
        {"overlap": NO},
    ),
    "padding to whole batches": (
        lambda r: audited(
            load(Rows(801), batch_size=128, sampler=Listed([i % 801 for i in range(r, 1024, 2)])), **NO_INJECTION
        ),
        {"overlap": YES},
    ),
    "a sampler that leaves samples out": (lambda r: audited(load(Rows(), sampler=Listed(range(50)))), {"coverage": NO}),
    "own shuffled Subsets, read in order": (
        lambda r: audited(load(Subset(Rows(), shuffled(64, 0)[r::2])), max_epochs=2, **NO_INJECTION),
        {"reshuffle": NO},
    ),
    "uneven, but limited": (
        lambda r: audited(load(Rows(40 + 8 * r, first=100 * r)), limit_train_batches=10, **NO_INJECTION),
        {"steps": YES},
    ),
    "uneven, but stopped in time": (
        lambda r: audited(load(Rows(40 + 8 * r, first=100 * r)), max_steps=10, **NO_INJECTION),
        {"steps": YES},
    ),
    "uneven evaluation": (lambda r: audited(load(Rows()), load(Flow(range(100 * r, 109 * r + 5)))), {}),
    "limits": (
        lambda r: audited(load(Rows()), load(Rows(first=99)), limit_train_batches=0.5, limit_val_batches=1),
        {"coverage": NO, "overlap": YES},
    ),
    "overfitting": (lambda r: audited(*[load(Subset(Rows(), range(40)))] * 2, overfit_batches=3, max_epochs=2), {}),
    "validation on the training data": (lambda r: audited(load(Rows()), load(Rows())), {}),
    "a split by samplers": (
        lambda r: audited(
            *(load(Rows(), sampler=SubsetRandomSampler(range(a + r, b, 2))) for a, b in [(0, 48), (48, 64)]),
            **NO_INJECTION,
        ),
        {"overlap": YES, "coverage": YES},
    ),
    "resumed": (resumed(lambda: load(Rows(), num_workers=1)), {"overlap": YES}),
    "resumed in our DataModule": (resumed(lambda: PartitionedDataModule(Rows(), batch_size=4)), {"overlap": YES}),
    "a short loader that cycles": (
        lambda r: audited(CombinedLoader([load(Rows()), load(Rows(16))], "max_size_cycle")),
        None,
    ),
    "reloaded": (
        lambda r: audited(load(Rows()), max_epochs=2, reload_dataloaders_every_n_epochs=1),
        {"reshuffle": YES},
    ),
    "unshuffled": (
        lambda r: audited(load(Rows(), sampler=DistributedSampler(Rows(), shuffle=False)), max_epochs=2),
        {"reshuffle": NO},
    ),
    "a seed inside fork_rng": (lambda r: audited(load(Rows(value=forked_seed))), {"reseeding": YES}),
    "a callback reads the loader": (lambda r: audited(load(Rows()), callbacks=[Peeking()]), {"coverage": YES}),
    "dataloader_iter": (lambda r: audited(load(Rows()), model=TwoAtOnce()), {"coverage": YES}),
    "no batching": (lambda r: audited(load(Rows(16), batch_size=None)), {"coverage": YES}),
    "keys that are pairs": (
        lambda r: audited(load(ByPair(), sampler=Listed([(0, i) for i in range(64)]))),
        {"determinism": NO, "overlap": YES},
    ),
    "files opened in workers": (lambda r: audited(load(OpensLate(), num_workers=1)), {"determinism": YES}),
    "skipped": (lambda r: audited(load(Rows()), audit={"skip": "overlap"}, **NO_INJECTION), {"overlap": NO}),
}


def outcome(job):
    def on_rank(rank):
        audit = job(rank)
        return audit.report, audit.warned

    return on_rank


@pytest.mark.parametrize(
    "name",
    sweep(
        HEALTHY,
        "seeded split",
        "replacement in a sampler of the user's",
        "our DataModule",
        "a split stream with ids",
        "uneven evaluation",
        "a short loader that cycles",
        "a callback reads the loader",
    ),
)
def test_it_stays_quiet(name):
    job, expected = HEALTHY[name]
    (report, warned), (other, _) = run_ranks(2, outcome(job), timeout=30)
    assert report == other and report.passes
    assert not report.findings and not warned
    assert expected is None or expected.items() <= verdicts(report).items(), report


class Drifting(AnyBatch):
    def on_train_batch_end(self, *_):
        self.weight.data += self.global_rank


WARNINGS = {
    "coverage": (
        lambda r: audited(load(Rows(), sampler=Listed(range(r, 64, 2), rank=r, num_replicas=2))),
        "No rank saw 32 samples of the train loader. If Listed splits by rank and Lightning splits each share again",
    ),
    "reshuffle": (
        lambda r: audited(load(Rows(), sampler=Listed(shuffled(64, 0)[r::2])), max_epochs=3, **NO_INJECTION),
        "same shuffle",
    ),
    "padding": (lambda r: audited(test=load(Rows(21))), "1 of its samples are counted twice (e.g. 0)"),
    "replicas": (lambda r: audited(load(Rows()), model=Drifting()), "weight differs between ranks 0 and 1"),
    "overlap": (lambda r: audited(load(Rows()), audit={"on_violation": "warn"}, **NO_INJECTION), "nothing splits"),
}


@pytest.mark.parametrize("check", WARNINGS)
def test_a_warning_is_given_once_and_kept_in_the_report(check):
    job, text = WARNINGS[check]
    (report, (warned,)), (_, on_rank_1) = run_ranks(2, outcome(job))
    assert text in warned and not on_rank_1
    assert text in report.passes[-1].checks[check].detail and text in str(report)


def test_one_device():
    audit = audited(load(Rows(), shuffle=True), load(Rows(9, first=70)))
    assert not audit.report.findings
    assert {"agreement": NO, "overlap": NO, "determinism": YES, "coverage": YES}.items() <= verdicts(
        audit.report
    ).items()


def test_the_counts_are_of_what_was_consumed():
    def job(rank):
        sampler = Listed(random.Random(rank).choices(range(50), k=48), replacement=True)
        audit = audited(load(Rows(50), sampler=sampler, num_workers=2), limit_train_batches=5, **NO_INJECTION)
        return audit.report, {index for batch in audit.model.batches for index in batch["id"].tolist()}

    reports, seen = zip(*run_ranks(3, job), strict=True)
    for counts, mine in zip(reports[0].passes[0].ranks, seen, strict=True):
        others = set().union(*(ids for ids in seen if ids is not mine))
        assert (counts.steps, counts.seen, counts.unique, counts.repeated) == (5, 20, len(mine), 20 - len(mine))
        assert counts.overlap == len(mine & others) > 0


def test_the_batch_that_lightning_prefetches_is_not_counted():
    (counts,) = audited(load(Endless(0, 1)), audit=IDS, max_steps=5).report.passes[0].ranks
    assert (counts.steps, counts.seen, counts.unique) == (5, 20, 20)


def test_the_report_as_text_html_json_and_logged_values():
    def job(rank):
        logger = CSVLogger(".", version=0)
        return audited(PartitionedDataModule(Rows(43), batch_size=4), logger=logger).report

    report = run_ranks(2, job)[0]
    assert ["0", "train", "1", "5", "20", "20", "0", "3", "0", "0"] in map(str.split, str(report).splitlines())
    assert "<th>dropped</th>" in report._repr_html_() and "<td>20</td>" in report._repr_html_()
    (entry,) = json.loads(report.to_json())["passes"]
    assert entry["ranks"][1]["dropped"] == 3 and entry["checks"]["overlap"]["status"] == "passed"
    with open("lightning_logs/version_0/metrics.csv") as lines:
        logged = dict(zip(*(line.strip().split(",") for line in lines), strict=True))
    assert (logged["audit/train/seen"], logged["audit/train/dropped"]) == ("40.0", "3.0")


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_data_and_random_state_are_as_without_the_audit(workers):
    def run(callbacks):
        L.seed_everything(0)
        private, model = np.random.default_rng(0), AnyBatch()
        rows = Rows(value=lambda index: augmented(index) + private.random())
        loaders = CombinedLoader(load(rows, shuffle=True, num_workers=workers), "max_size_cycle")
        trainer = make_trainer(callbacks=callbacks, max_epochs=2, num_sanity_val_steps=1)
        trainer.fit(model, loaders, load(Rows(8, augmented, first=99)))
        assert type(loaders) is CombinedLoader and "process_dataloader" not in vars(trainer.strategy)
        return [batch["x"].tolist() for batch in model.batches], model.weight.item(), augmented(0)

    audit = PartitionAudit(skip=["determinism"])
    assert run([audit]) == run([])
    assert pickle.loads(pickle.dumps(audit.report)) == audit.report


@pytest.mark.needs(torch="2.4")
def test_two_data_by_two_tensor_ranks():
    class Unsharded(AnyBatch):
        def configure_model(self):
            pass

    def job(rank):
        torch.manual_seed(rank)
        data = PartitionedDataModule(Rows(value=augmented), Rows(9, first=70), batch_size=4, seed=0)
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        audit = audited(data, model=Unsharded(), strategy=strategy)
        return audit.report, [batch["x"].tolist() for batch in audit.model.batches]

    reports, batches = zip(*run_ranks(4, job), strict=True)
    assert batches[0] == batches[1] != batches[2] == batches[3]
    assert not reports[0].findings and verdicts(reports[0])["peers"] == verdicts(reports[0])["overlap"] == YES


@pytest.mark.parametrize(
    ("options", "error"),
    [({"skip": ["overlaps"]}, ValueError), ({"on_violation": "log"}, ValueError), ({"sample_id": [1]}, TypeError)],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=next(iter(options))):
        PartitionAudit(**options)
