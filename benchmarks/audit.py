"""What the audit adds to a step of 10 ms, on two ranks."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.measure import Row, duration, fastest
from benchmarks.ranks import on_ranks
from lightning_distpart import PartitionAudit

STEPS, BATCH = 300, 64


class TenMilliseconds(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch: Any) -> torch.Tensor:
        time.sleep(0.007)  # Lightning, DDP and loading take the rest
        return self.weight * 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class OwnShare(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return ((torch.full((32,), number), number) for number in range(dist.get_rank(), 2 * STEPS * BATCH, 2))


def fit(dataset: Any, callbacks: Callable[[], list[L.Callback]]) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, callbacks=callbacks(), **quiet)
    trainer.fit(TenMilliseconds(), DataLoader(dataset, batch_size=BATCH))


def overhead(name: str, dataset: Any, **options: Any) -> Row:
    works = partial(fit, dataset, lambda: [PartitionAudit(**options)]), partial(fit, dataset, list)
    audited, plain = on_ranks(2, lambda: fastest(*works, repeats=8))
    return Row(
        f"Audited step, {name}, batch {BATCH}, 2 ranks; a fit of {STEPS} steps, probes included",
        duration(audited / STEPS),
        f"no audit: {duration(plain / STEPS)}",
        f"{audited / plain - 1:+.1%}",
    )


def rows() -> Iterator[Row]:
    size = 2 * STEPS * BATCH
    yield overhead("map-style", TensorDataset(torch.randn(size, 32), torch.arange(size)))
    yield overhead("stream with sample_id", OwnShare(), sample_id=1)
