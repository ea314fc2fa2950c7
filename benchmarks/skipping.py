"""What `SkipBadSteps` and `sample_ids` cost a fit in which nothing goes wrong."""

from collections.abc import Callable, Iterator
from typing import Any

import lightning as L
import numpy as np
import torch
from torch.utils.data import TensorDataset

from benchmarks.measure import Row, Run, duration, timed
from benchmarks.ranks import on_ranks, quiet_trainer
from benchmarks.virtual import Paced
from lightning_distpart import PartitionedDataModule, SkipBadSteps, sample_ids

RANKS, BATCHES, BATCH = 2, 40, 64
SECONDS_FOR_A_STEP = 0.05


class AsksForIds(L.Callback):
    """Calls `sample_ids` in every step."""

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        sample_ids(trainer)


def fit(dataset: TensorDataset, *callbacks: L.Callback) -> float:
    trainer, data = quiet_trainer(*callbacks), PartitionedDataModule(dataset, batch_size=BATCH)
    return timed(lambda: trainer.fit(Paced(SECONDS_FOR_A_STEP), data))


def row(name: str, make_callback: Callable[[], L.Callback], most: float, run: Run) -> Row:
    dataset, pairs = TensorDataset(torch.randn(RANKS * BATCHES * BATCH * run.scale, 32)), 7
    times = np.array(on_ranks(RANKS, lambda: [(fit(dataset, make_callback()), fit(dataset)) for _ in range(pairs)]))
    (ours, theirs), slower = np.median(times, axis=0), np.median(times[:, 0] / times[:, 1]) - 1
    case = f"Fit of {BATCHES} steps of {duration(SECONDS_FOR_A_STEP)} on {RANKS} ranks, {name}"
    return Row(case, "without it", duration(ours), duration(theirs), f"{slower:+.1%}", f"{most:+.0%}", slower > most)


def rows(run: Run) -> Iterator[Row]:
    yield row("with SkipBadSteps", SkipBadSteps, 0.03, run)
    yield row("with sample_ids in each", AsksForIds, 0.01, run)
