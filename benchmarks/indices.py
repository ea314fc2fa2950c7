"""One rank's indices for an epoch."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from benchmarks.measure import Peer, Row, Run, drain, in_a_fork, lack_of_memory, megabytes, race
from lightning_distpart import DistributedWeightedSampler, PartitionedLoader, PartitionedSampler

GRAIN_INDICES = 50_000
STOCK_BYTES_AN_INDEX = 48


def with_grain(size: int) -> None:
    import grain

    share = grain.MapDataset.range(size).shuffle(seed=0)[::8]
    drain(map(share.__getitem__, range(GRAIN_INDICES)))


def with_ignite(weights: Any) -> None:
    from ignite.distributed import DistributedProxySampler

    drain(DistributedProxySampler(WeightedRandomSampler(weights, len(weights)), 8, 0))


def shuffled(size: int, ranks: int, floor: float, *more: Peer) -> list[Row]:
    def stock() -> None:
        drain(DistributedSampler(range(size), ranks, 0))

    return race(
        f"Shuffled epoch, N=10^{math.log10(size):.0f}, {ranks} rank{'s' * (ranks > 1)}",
        lambda: drain(PartitionedSampler(range(size), ranks, 0)),
        Peer("DistributedSampler", stock, floor, gigabytes=size * STOCK_BYTES_AN_INDEX / 1e9),
        *more,
    )


def our_first_batch(size: int) -> None:
    next(iter(PartitionedLoader(range(size), batch_size=256, rank=0, world_size=8)))


def stock_first_batch(size: int) -> None:
    next(iter(DataLoader(range(size), 256, sampler=DistributedSampler(range(size), 8, 0))))


def growth(first_batch: Callable[[int], None], size: int) -> float:
    first_batch(10**4)  # so that the libraries' own pages are not counted
    before = megabytes("VmRSS")
    first_batch(size)
    return megabytes("VmHWM") - before


def first_batch(size: int) -> Iterator[Row]:
    ours, stock, needed = partial(our_first_batch, size), partial(stock_first_batch, size), size * STOCK_BYTES_AN_INDEX
    yield from race("First batch, N=10^8", ours, Peer("DistributedSampler", stock, 1000, gigabytes=needed / 1e9))
    grown = in_a_fork(partial(growth, our_first_batch, size))
    theirs = lack_of_memory(needed / 1e9) or f"{in_a_fork(partial(growth, stock_first_batch, size)):,.0f} MB"
    yield Row("Its memory", "DistributedSampler", f"{grown:.1f} MB", theirs, floor="32 MB", missed=grown > 32)
    huge = partial(our_first_batch, size * 10**4)
    yield from race("First batch, N=10^12", huge, Peer("ours at 10^8", ours), repeats=50)


def rows(run: Run) -> Iterator[Row]:
    size = 10**7 * run.scale
    grain = Peer("grain", partial(with_grain, size), package="grain", part=GRAIN_INDICES * 8 / size)
    yield from shuffled(size, 8, 10, grain)
    yield from shuffled(size, 64, 60)
    yield from shuffled(size, 1, 2)
    yield from first_batch(10 * size)
    weights = np.random.default_rng(0).random(size)

    def wrapped() -> None:
        drain(DistributedSamplerWrapper(WeightedRandomSampler(weights, size), num_replicas=8, rank=0))

    yield from race(
        "Weighted epoch, N=10^7, 8 ranks, with set-up",
        lambda: drain(DistributedWeightedSampler(weights, size, num_replicas=8, rank=0)),
        Peer("Lightning's wrapper", wrapped, 20),
        Peer("ignite", partial(with_ignite, weights), package="ignite"),
    )
