"""An epoch of collated batches, and the cost of seeding a sample."""

import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.measure import Peer, Row, Run, drain, duration, fastest, race, times
from lightning_distpart import PartitionedLoader

MOST_FOR_SEEDING = 1.3


class Numbers(Dataset[int]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        return index


class Pairs(Numbers):
    """The usual cheap dataset: a tensor's row, and an int."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.rows, self.labels = torch.randn(size, 32), [index % 10 for index in range(size)]

    def __getitem__(self, index: int) -> Any:
        return self.rows[index], self.labels[index]


class Noisy(Pairs):
    def __getitem__(self, index: int) -> Any:
        return self.rows[index] + torch.randn(32), self.labels[index]


class Counts(Pairs):
    """It does more than index, so each sample is seeded."""

    reads = 0

    def __getitem__(self, index: int) -> Any:
        self.reads += 1
        return self.rows[index], self.labels[index]


class Costly(Numbers):
    def __getitem__(self, index: int) -> int:
        until = time.thread_time() + 200e-6  # not the wall clock, which goes on while a worker waits for a core
        while time.thread_time() < until:
            pass
        return index


def epoch(case: str, dataset: Any, floor: float | None, *, seed_samples: Any = "auto", **options: Any) -> list[Row]:
    return race(
        case,
        lambda: drain(PartitionedLoader(dataset, seed_samples=seed_samples, **options)),
        Peer("DataLoader", lambda: drain(DataLoader(dataset, shuffle=True, drop_last=True, **options)), floor),
    )


def seeding(size: int) -> Row:
    """Compare what seeding adds to an epoch with the three calls that no seeding can do without."""
    dataset = Counts(size)

    def bare_calls() -> None:
        for seed in range(size):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)

    seeded, unseeded, bare = fastest(
        lambda: drain(PartitionedLoader(dataset, batch_size=128)),
        lambda: drain(PartitionedLoader(dataset, batch_size=128, seed_samples=False)),
        bare_calls,
        clock=time.thread_time,
    )
    added = seeded - unseeded
    return Row(
        "Seeding a sample, batch 128",
        peer="the three bare seeding calls",
        ours=duration(added / size),
        theirs=duration(bare / size),
        result=f"{times(added / bare)} the time",
        floor=f"at most {times(MOST_FOR_SEEDING)}",
        missed=added > MOST_FOR_SEEDING * bare,
    )


def rows(run: Run) -> Iterator[Row]:
    tensors = TensorDataset(torch.randn(200_000 * run.scale, 32), torch.arange(200_000 * run.scale))
    yield from epoch("TensorDataset of 200,000 x 32, batch 256", tensors, 8, batch_size=256)
    size = 51_200 * run.scale
    yield from epoch("51,200 rows with an int, batch 128", Pairs(size), None, batch_size=128)
    yield from epoch("Those rows, with noise from torch", Noisy(size), None, batch_size=128)
    yield from epoch("Those rows, from a dataset that is seeded", Counts(size), None, batch_size=128)
    yield from epoch("The last, with seed_samples=False", Counts(size), None, seed_samples=False, batch_size=128)
    yield seeding(size)
    for workers in (0, 2):
        case = f"5,120 items of 200 µs, batch 64, {workers} workers"
        yield from epoch(case, Costly(5_120 * run.scale), 0.95, batch_size=64, num_workers=workers)
    yield from epoch("102,400 items that cost nothing, batch 64", Numbers(102_400 * run.scale), None, batch_size=64)
