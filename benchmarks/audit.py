"""What the audit adds to a step of 50 ms, on two ranks."""

import time
from collections.abc import Iterator
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.measure import Row, Run, duration
from benchmarks.ranks import on_ranks, quiet_trainer
from lightning_distpart import PartitionAudit

STEPS = 40
BATCH = 64


class FiftyMilliseconds(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.step_times: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        self.step_times.append(time.perf_counter())
        time.sleep(0.047)  # Lightning, DDP and loading take the rest
        return self.weight * 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class OwnShare(IterableDataset[Any]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[Any]:
        return ((torch.full((32,), number), number) for number in range(dist.get_rank(), self.size, 2))


def fit(dataset: Any, *callbacks: L.Callback) -> tuple[float, float]:
    """Return the median step, and the time before the first."""
    trainer = quiet_trainer(*callbacks)
    model = FiftyMilliseconds()
    start = time.perf_counter()
    trainer.fit(model, DataLoader(dataset, batch_size=BATCH))
    return float(np.median(np.diff(model.step_times))), model.step_times[0] - start


def overhead(name: str, dataset: Any, count: int, **options: Any) -> Iterator[Row]:
    turns = on_ranks(2, lambda: [(fit(dataset, PartitionAudit(**options)), fit(dataset)) for _ in range(count)])
    (step, start), (plain_step, plain_start) = np.median(turns, axis=0)
    more = float(np.median([audited[0] / plain[0] for audited, plain in turns])) - 1
    yield Row(
        f"A step of 50 ms, {name}", "no audit", duration(step), duration(plain_step), f"{more:+.1%}", "+3%", more > 0.03
    )
    later = f"{(start - plain_start) * 1e3:+.0f} ms"
    yield Row(f"The time to the first step, {name}", "no audit", duration(start), duration(plain_start), later)


def rows(run: Run) -> Iterator[Row]:
    size = 2 * STEPS * BATCH * run.scale
    count = 5 if run.scale == 1 else 3
    yield from overhead("map-style", TensorDataset(torch.randn(size, 32), torch.arange(size)), count)
    yield from overhead("a stream with sample_id", OwnShare(size), count, sample_id=1)
    yield from overhead("a stream without ids", OwnShare(size), count)
