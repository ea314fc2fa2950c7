"""One rank's epoch of indexed data."""

from collections.abc import Iterator

import numpy as np
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

from benchmarks.measure import Row, drain, peak_megabytes, race
from lightning_distpart import DistributedWeightedSampler, PartitionedLoader, PartitionedSampler

SIZE = 10**7


def shuffled(ranks: int) -> Row:
    return race(
        f"Shuffled indices, N=10^7, one of {ranks} ranks",
        lambda: drain(PartitionedSampler(range(SIZE), ranks, 0)),
        "DistributedSampler",
        lambda: drain(DistributedSampler(range(SIZE), ranks, 0)),
    )


def rows() -> Iterator[Row]:
    yield shuffled(8)
    yield shuffled(64)
    weights = np.random.default_rng(0).random(SIZE)
    yield race(
        "Weighted indices, N=10^7, one of 8 ranks, set-up included",
        lambda: drain(DistributedWeightedSampler(weights, SIZE, num_replicas=8, rank=0)),
        "Lightning's wrapped WeightedRandomSampler",
        lambda: drain(DistributedSamplerWrapper(WeightedRandomSampler(weights, SIZE), num_replicas=8, rank=0)),
    )
    tensors = TensorDataset(torch.randn(200_000, 32), torch.arange(200_000))
    yield race(
        "TensorDataset epoch, 200,000 x 32, batch 256",
        lambda: drain(PartitionedLoader(tensors, batch_size=256)),
        "DataLoader",
        lambda: drain(DataLoader(tensors, batch_size=256, shuffle=True, drop_last=True)),
    )
    peak = peak_megabytes(lambda: next(iter(PartitionedLoader(range(10**12), batch_size=256, rank=0, world_size=8))))
    yield Row("Memory for the first batch, N=10^12", f"{peak:.2f} MB", "", "")
