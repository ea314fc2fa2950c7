"""Ordinary projects, drawn at random: under the Strategy each is right, or as under "ddp" with a warning.

To try more, set the environment variable PROJECTS to a number.
"""

import os
import random
from collections import Counter
from dataclasses import dataclass, field

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from tests.ranks import run_ranks
from tests.toys import flat
from tests.trainer.upgrading.runs import OURS, Noting, SavesAt, run

PROJECTS = int(os.environ.get("PROJECTS", 80))
EPOCHS = 2
SAMPLERS = ["none", "shuffle", "subset", "weighted", "list", "own", "distributed"]
STREAMS = ["stream", "stream by worker", "stream by rank", "shuffling stream"]


@dataclass
class Project:
    """``seed`` chooses all the rest."""

    seed: int
    choices: dict = field(default_factory=dict)

    def __post_init__(self):
        pick = random.Random(self.seed).choice
        self.choices = {
            "ranks": pick([2, 2, 3]),
            "train": pick([*SAMPLERS, *STREAMS]),
            "size": pick(range(48, 88)),
            "batch_size": pick([1, 2, 3, 4, 8]),
            "drop_last": pick([False, False, True]),
            "workers": pick([0, 0, 0, 1, 2]),
            "injects": pick([True, True, False]),
            "seeding": pick(["seed_everything", "workers", "by rank", "torch"]),
            "val": pick(["none", "none", "distributed", "stream"]),
            "val_size": pick(range(5, 30)),
            "val_batch_size": pick([1, 2, 5]),
            "gathers": pick([False, True]),
            "syncs": pick(["at the end", "each step"]),
        }
        vars(self).update(self.choices)

    def loaders(self, rank):
        options = {"batch_size": self.batch_size, "drop_last": self.drop_last, "num_workers": self.workers}
        val = loader(self.val, self.val_size, rank, self.ranks, batch_size=self.val_batch_size)
        return loader(self.train, self.size, rank, self.ranks, **options), val

    def fit(self, rank, strategy, **options):
        os.environ.pop("PL_GLOBAL_SEED", None), os.environ.pop("PL_SEED_WORKERS", None)
        L.seed_everything(3 + rank * (self.seeding == "by rank"), workers=self.seeding == "workers", verbose=False)
        if self.seeding == "torch":
            del os.environ["PL_GLOBAL_SEED"]
        model = Habits(self)
        options |= {"strategy": strategy, "max_epochs": EPOCHS, "use_distributed_sampler": self.injects}
        result = run(*self.loaders(rank), model=model, **options)
        result.mean = model.trainer.callback_metrics["mean"].item() if model.evaluated else None
        return result


class Numbers(IterableDataset):
    def __init__(self, kind, size, rank, ranks):
        self.kind, self.size, self.rank, self.ranks = kind, size, rank, ranks

    def __iter__(self):
        numbers, info = list(range(self.size)), get_worker_info()
        if self.kind == "shuffling stream":
            random.shuffle(numbers)
        if self.kind == "stream by rank":  # into equal shares, or plain DDP would hang
            numbers = numbers[: self.size // self.ranks * self.ranks][self.rank :: self.ranks]
        return iter(numbers[info.id :: info.num_workers] if info and " by " in self.kind else numbers)


class OwnSampler:
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.size), self.size))


def loader(kind, size, rank, ranks, **options):
    if kind in STREAMS:
        return DataLoader(Numbers(kind, size, rank, ranks), **options)
    samplers = {
        "subset": lambda: SubsetRandomSampler(range(size)),
        "weighted": lambda: WeightedRandomSampler(range(1, size + 1), size, replacement=False),
        "list": lambda: list(range(size)),
        "own": lambda: OwnSampler(size),
        "distributed": lambda: DistributedSampler(range(size)),
    }
    return DataLoader(range(size), shuffle=kind == "shuffle", sampler=samplers.get(kind, lambda: None)(), **options)


class Habits(Noting):
    def __init__(self, project):
        super().__init__()
        self.project = project

    def training_step(self, batch, batch_idx):
        if self.project.gathers:
            dist.all_gather([torch.empty_like(batch) for _ in range(self.project.ranks)], batch)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        on_step = self.project.syncs == "each step"
        self.log("mean", batch.float().mean(), on_step=on_step, on_epoch=True, sync_dist=True, batch_size=len(batch))


def epoch_of(runs, epoch):
    """Return each rank's batches."""
    return [[batch for batch, place in zip(one.trained, one.places, strict=True) if place[0] == epoch] for one in runs]


def assert_split(project, stock, ours):
    """Each sample comes once, apart from the last step of the epoch, or of each worker."""
    step = project.ranks * project.batch_size
    for epoch in range(EPOCHS):
        batches = epoch_of(ours, epoch)
        counts = Counter(flat(flat(batches)))
        assert len(set(map(len, batches))) == 1
        assert project.size - len(counts) < (step * (1 + project.workers) if project.drop_last else 1)
        assert counts.total() - len(counts) < (step if project.train in STREAMS and project.workers else project.ranks)
        if project.train in SAMPLERS and (project.injects or project.train == "distributed"):
            assert list(map(len, flat(batches))) == list(map(len, flat(epoch_of(stock, epoch))))
    if epoch_of(stock, 0) != epoch_of(stock, 1):
        assert epoch_of(ours, 0) != epoch_of(ours, 1)


@pytest.mark.slow
@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] if seed >= 12 else []) for seed in range(PROJECTS)]
)
def test_a_project_is_no_worse_off(seed):
    project = Project(seed)

    def job(rank):
        stock = project.fit(rank, "ddp")
        ours = project.fit(rank, OURS, callbacks=[SavesAt(2)])
        return stock, ours, project.fit(rank, OURS, ckpt_path="saved.ckpt")

    stock, ours, resumed = zip(*run_ranks(project.ranks, job, timeout=60), strict=True)
    print(project)
    of_training = [line for line in ours[0].warned if "train loader" in line]
    if of_training:
        # Later epochs draw from where a stock validation loader has left the generators.
        assert len(of_training) == 1 and epoch_of(ours, 0) == epoch_of(stock, 0)
        assert [len(one.ids) for one in ours] == [len(one.ids) for one in stock]
    else:
        assert_split(project, stock, ours)
        assert [one.trained for one in resumed] == [one.trained[2:] for one in ours]
    if any("val loader" in line for line in ours[0].warned):
        assert [one.evaluated for one in ours] == [one.evaluated for one in stock]
    assert [one.mean for one in ours] == [pytest.approx((project.val_size - 1) / 2)] * project.ranks
