"""A whole ``Trainer.fit`` of a small model on two ranks, set-up included."""

from collections.abc import Iterator
from itertools import cycle, islice, permutations
from typing import Any

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.loading import Counts, Pairs
from benchmarks.measure import Row, Run, compared, timed
from benchmarks.ranks import on_ranks, quiet_trainer
from lightning_distpart import PartitionAudit, PartitionedDataModule

STEPS, BATCH = 200, 128


class Small(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def training_step(self, batch: Any) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Stock(L.LightningDataModule):
    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self.dataset = dataset

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.dataset, BATCH, shuffle=True, drop_last=True)


def stock(dataset: Any) -> float:
    return timed(lambda: quiet_trainer().fit(Small(), Stock(dataset)))


def ours(dataset: Any, *callbacks: L.Callback) -> float:
    data = PartitionedDataModule(dataset, batch_size=BATCH)
    return timed(lambda: quiet_trainer(*callbacks).fit(Small(), data))


def fits(name: str, dataset: Any, floor: float | None, turns: int) -> Iterator[Row]:
    kinds = lambda: ours(dataset), lambda: ours(dataset, PartitionAudit()), lambda: stock(dataset)

    def job() -> list[Any]:
        times: list[list[float]] = [[] for _ in kinds]
        for order in islice(cycle(permutations(range(len(kinds)))), turns):  # so that none always follows another
            for kind in order:
                times[kind].append(kinds[kind]())
        return times

    plain, audited, theirs = np.median(on_ranks(2, job), axis=1)
    yield compared(f"Fit of {STEPS} steps, {name}", "stock Lightning", plain, theirs, floor)
    yield compared(f"Audited fit, {name}", "stock Lightning", audited, theirs)


def rows(run: Run) -> Iterator[Row]:
    size, turns = 2 * STEPS * BATCH * run.scale, 24 if run.scale == 1 else 6
    yield from fits("rows with an int", Pairs(size), 0.9, turns)
    yield from fits("those rows, from a dataset that does more than index", Counts(size), None, turns // 2)
    yield from fits("TensorDataset", TensorDataset(torch.randn(size, 32), torch.arange(size) % 10), 1, turns // 2)
