"""JSON Lines shards of token lists: one of four ranks by itself, and a fit on two real ranks."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.audit import FiftyMilliseconds
from benchmarks.measure import Peer, Row, Run, drain, duration, fastest, race
from benchmarks.packing import BATCH, SHARD, lengths_of, lines_of, write_shards
from benchmarks.ranks import on_ranks, quiet_trainer
from lightning_distpart import PartitionedDataModule, PartitionedLoader, Stream, preview

RANKS, STEPS = 4, 40


def ours(paths: list[Path], collate: Callable[[list[Any]], Any] = list) -> None:
    stream = Stream.from_shards(paths, lines_of, transform=json.loads, sizes=[SHARD] * len(paths))
    drain(PartitionedLoader(stream, batch_size=BATCH, collate_fn=collate, rank=0, world_size=RANKS))


def from_files(paths: list[Path]) -> None:
    stream = Stream.from_files(paths, sizes=[SHARD] * len(paths))
    drain(PartitionedLoader(stream, batch_size=BATCH, collate_fn=list, rank=0, world_size=RANKS))


def zephon(folder: Path) -> None:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    # Ranks take whole chunks, so with the default size this one would get twice its share.
    datasets, mixture = [Dataset.from_path("text", str(folder))], MixtureSpec({"text": 1.0})
    work = StaticMixtureWorkSource(datasets, mixture, chunk_size=SHARD, seed=0)
    with tempfile.TemporaryDirectory() as states:
        options = {"runner": "inline", "world_size": RANKS, "global_rank": 0, "aggregate_dir": states}
        drain(Pipeline(work).batch(BATCH).options(**options))


def bare_loop(paths: list[Path]) -> None:
    samples = (json.loads(line) for path in paths[::RANKS] for line in lines_of(path))
    drain(map(list, zip(*[samples] * BATCH, strict=True)))


class OwnShards(IterableDataset[Any]):
    """Split by hand, with nothing to keep the ranks in step."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[Any]:
        return (json.loads(line) for path in self.paths[dist.get_rank() :: 2] for line in lines_of(path))


class Lists(FiftyMilliseconds):
    def transfer_batch_to_device(self, batch: Any, *_: Any) -> Any:
        """Lightning would go through every token."""
        return batch


def step_time(data: Any, steps: int) -> float:
    quiet_trainer(max_steps=steps).fit(model := Lists(), data)
    return float(np.mean(np.diff(model.step_times)))


def on_real_ranks(paths: list[Path], run: Run) -> Row:
    def pair() -> tuple[float, float]:
        stream = Stream.from_shards(paths, lines_of, transform=json.loads)
        data = PartitionedDataModule(stream, batch_size=BATCH, collate_fn=list)
        stock = DataLoader(OwnShards(paths), BATCH, collate_fn=list)
        return step_time(data, STEPS * run.scale), step_time(stock, STEPS * run.scale)

    times = np.array(on_ranks(2, lambda: [pair() for _ in range(9 if run.scale == 1 else 3)]))
    more, medians = np.median(times[:, 0] / times[:, 1]) - 1, map(duration, np.median(times, axis=0))
    case = "A step of 50 ms on 2 real ranks, which agree over gloo"
    return Row(case, "shards split by hand", *medians, f"{more:+.1%}", "+3%", more > 0.03)


def previewed(ranks: int, size: int) -> None:
    preview(Stream.from_shards(range(4 * ranks), lambda shard: range(size + shard % 7)), world_size=ranks, batch_size=8)


def rows(run: Run) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        paths = write_shards(Path(folder), lengths_of(32 * SHARD * run.scale))
        yield from race(
            "32 shards of 1,024 token lists, batch 8, one of 4 ranks, CPU time",
            partial(from_files, paths),
            Peer("Zephon, inline", partial(zephon, Path(folder)), 1.7, "zephon"),
            Peer("a bare loop", partial(bare_loop, paths)),
            clock=time.process_time,
        )
        yield from race(
            "The same from shards, with a transform that is seeded",
            partial(ours, paths),
            Peer("Zephon, inline", partial(zephon, Path(folder)), package="zephon"),
            clock=time.process_time,
        )
        yield from race(
            "The same, with a collate_fn that is seeded",
            partial(ours, paths, lambda samples: samples),
            Peer("Zephon, inline", partial(zephon, Path(folder)), package="zephon"),
            clock=time.process_time,
        )
        yield on_real_ranks(paths, run)
    many, few = fastest(*(partial(previewed, ranks, 40 * run.scale) for ranks in (512, 64)), repeats=3)
    case, ratio = "preview of 4 shards for each of 512 ranks", many / few
    yield Row(case, "ours at 64", duration(many), duration(few), f"{ratio:.1f} times", "12 times", ratio > 12)
