"""What the audit adds to a step of 10 ms, on two ranks."""

import logging
import time
import warnings
from collections.abc import Iterator
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.measure import Row, duration
from benchmarks.ranks import on_ranks
from lightning_distpart import PartitionAudit

STEPS, BATCH = 100, 64


class TenMilliseconds(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.step_times: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        self.step_times.append(time.perf_counter())
        time.sleep(0.007)  # Lightning, DDP and loading take the rest
        return self.weight * 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class OwnShare(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return ((torch.full((32,), number), number) for number in range(dist.get_rank(), 2 * STEPS * BATCH, 2))


def fit(dataset: Any, callbacks: list[L.Callback]) -> tuple[float, float]:
    """Return the median step, and the time before the first."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, callbacks=callbacks, **quiet)
    model, start = TenMilliseconds(), time.perf_counter()
    trainer.fit(model, DataLoader(dataset, batch_size=BATCH))
    return float(np.median(np.diff(model.step_times))), model.step_times[0] - start


def overhead(name: str, dataset: Any, **options: Any) -> Iterator[Row]:
    turns = on_ranks(2, lambda: [(fit(dataset, [PartitionAudit(**options)]), fit(dataset, [])) for _ in range(25)])
    (step, start), (plain_step, plain_start) = np.median(turns, axis=0)
    yield Row(
        f"Audited step, {name}, batch {BATCH}, 2 ranks",
        duration(step),
        f"no audit: {duration(plain_step)}",
        f"{step / plain_step - 1:+.1%}",
    )
    yield Row(
        f"Time to the first audited step, {name}",
        duration(start),
        f"no audit: {duration(plain_start)}",
        f"{(start - plain_start) * 1e3:+.0f} ms",
    )


def rows() -> Iterator[Row]:
    size = 2 * STEPS * BATCH
    yield from overhead("map-style", TensorDataset(torch.randn(size, 32), torch.arange(size)))
    yield from overhead("stream with sample_id", OwnShare(), sample_id=1)
