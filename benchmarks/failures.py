"""What it costs to be able to name a stuck rank and to survive a bad sample, when nothing goes wrong."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.audit import BATCH, STEPS, FiftyMilliseconds
from benchmarks.measure import Row, Run, duration
from benchmarks.ranks import on_ranks, quiet_trainer
from lightning_distpart import PartitionedDataModule, Stream
from lightning_distpart.distributed import agreement
from lightning_distpart.distributed.activity import Activity, Collating, WorkerSlots
from lightning_distpart.distributed.watching import Watch

MOST = 0.01


class Rows(Dataset[Any]):
    def __init__(self, size: int) -> None:
        self.rows = torch.randn(size, 32)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index]


def nothing(*_: object) -> None:
    pass


def unwatched() -> ExitStack:
    """Take out the watchdog, and all that notes what a rank or a worker is doing. Users have no such switch."""
    stack = ExitStack()
    for owner in (Activity, Collating):
        stack.enter_context(patch.multiple(owner, __enter__=nothing, __exit__=nothing))
    stack.enter_context(patch.object(agreement, "waiting", lambda *_, **__: nullcontext()))
    stack.enter_context(patch.object(Watch, "start", nothing))
    stack.enter_context(patch.object(WorkerSlots, "claim", nothing))
    return stack


def step_time(source: Any, workers: int, *, watched: bool) -> float:
    """Return the mean step. The median would leave out the few steps in which the watchdog wakes."""
    model = FiftyMilliseconds()
    data = PartitionedDataModule(source, batch_size=BATCH, num_workers=workers, max_bad_samples=10 if watched else 0)
    with ExitStack() if watched else unwatched():
        quiet_trainer().fit(model, data)
    return float(np.mean(np.diff(model.step_times)))


def overhead(name: str, source: Any, workers: int, count: int) -> Row:
    def job() -> list[tuple[float, float]]:
        return [
            (step_time(source, workers, watched=True), step_time(source, workers, watched=False)) for _ in range(count)
        ]

    times = np.array(on_ranks(2, job))
    (ours, theirs), more = np.median(times, axis=0), float(np.median(times[:, 0] / times[:, 1])) - 1
    return Row(
        f"A step of 50 ms, {name}",
        "not watched",
        duration(ours),
        duration(theirs),
        f"{more:+.1%}",
        f"{MOST:+.0%}",
        more > MOST,
    )


def rows(run: Run) -> Iterator[Row]:
    size, count = 2 * STEPS * BATCH * run.scale, 5
    dataset = Rows(size)
    yield overhead("map-style", dataset, 0, count)
    yield overhead("map-style, with a worker", dataset, 1, count)
    yield overhead("shards", Stream.from_shards(range(8), lambda shard: dataset.rows[shard::8]), 0, count)
