"""An epoch of collated batches."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.measure import Peer, Row, Run, drain, race
from lightning_distpart import PartitionedLoader


class Numbers(Dataset[int]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        return index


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


def rows(run: Run) -> Iterator[Row]:
    tensors = TensorDataset(torch.randn(200_000 * run.scale, 32), torch.arange(200_000 * run.scale))
    yield from epoch("TensorDataset of 200,000 x 32, batch 256", tensors, 8, batch_size=256)
    for workers in (0, 2):
        case = f"10,240 items of 200 µs, batch 64, {workers} workers, seeded"
        yield from epoch(case, Costly(10_240 * run.scale), 0.93, batch_size=64, num_workers=workers)
    for name, seeded in (("seeded", True), ("not seeded", False)):
        case = f"102,400 items that cost nothing, batch 64, {name}"
        yield from epoch(case, Numbers(102_400 * run.scale), None, seed_samples=seeded, batch_size=64)
