"""Virtual devices, beside DDP with the same accumulation set by hand."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import lightning as L
import numpy as np
import torch
from torch.utils.data import TensorDataset

from benchmarks.measure import Row, Run, duration, timed
from benchmarks.ranks import on_ranks, quiet_trainer
from lightning_distpart import PartitionedDataModule

RANKS, VIRTUAL, BATCHES, BATCH = 2, 8, 100, 64
SECONDS_FOR_A_BATCH = 0.01
WIDTH, DEPTH, STEPS = 1024, 4, 6


class Paced(L.LightningModule):
    """Has dropout and BatchNorm, and computes until its batch has taken the set time."""

    def __init__(self, seconds: float = SECONDS_FOR_A_BATCH) -> None:
        super().__init__()
        self.seconds = seconds
        layers = torch.nn.Linear(32, 64), torch.nn.BatchNorm1d(64), torch.nn.Dropout(), torch.nn.Linear(64, 1)
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, batch: Any) -> torch.Tensor:
        until = time.perf_counter() + self.seconds
        loss = self.net(batch[0]).square().mean()
        while time.perf_counter() < until:
            pass
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Wide(L.LightningModule):
    """Has 4.2 million parameters."""

    def __init__(self) -> None:
        super().__init__()
        layers = [layer for _ in range(DEPTH) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, batch: Any) -> torch.Tensor:
        return (self.net(batch[0]) - batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def fit(model: L.LightningModule, dataset: TensorDataset, batch: int, devices: int, *, virtual: bool) -> float:
    trainer = quiet_trainer()
    if not virtual:
        trainer.accumulate_grad_batches = devices // RANKS
    data = PartitionedDataModule(dataset, batch_size=batch, virtual_devices=devices if virtual else None)
    return timed(lambda: trainer.fit(model, data))


def overhead(case: str, make_model: Callable[[], L.LightningModule], most: float, pairs: int, *data: Any) -> Row:
    def job() -> list[list[float]]:
        return [[fit(make_model(), *data, virtual=virtual) for virtual in (True, False)] for _ in range(pairs)]

    times = np.array(on_ranks(RANKS, job))
    ours, theirs = np.median(times, axis=0)
    slower = np.median(times[:, 0] / times[:, 1]) - 1
    peer = "DDP with accumulation"
    return Row(case, peer, duration(ours), duration(theirs), f"{slower:+.1%}", f"{most:+.0%}", slower > most)


def rows(run: Run) -> Iterator[Row]:
    dataset = TensorDataset(torch.randn(RANKS * BATCHES * BATCH, 32))
    case = f"Fit of {BATCHES} batches of 10 ms, as {VIRTUAL} devices on {RANKS}"
    yield overhead(case, Paced, 0.03, 11, dataset, BATCH, VIRTUAL)
    for devices, batch in ((2, 512), (8, 512), (8, 128)):
        dataset = TensorDataset(torch.randn(STEPS * devices * batch, WIDTH))
        case = f"Fit of 4.2 million parameters, batch {batch}, as {devices} devices on {RANKS}"
        yield overhead(case, Wide, 0.05, 5, dataset, batch, devices)
