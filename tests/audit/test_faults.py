"""Each fault is planted on real ranks, and must be raised alike on all of them."""

import random
import re
import time
from random import seed as imported_seed

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import (
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    random_split,
)

from lightning_distpart import (
    DataLeakError,
    DatasetDistributedNondeterministic,
    DatasetLocallyNondeterministic,
    PartitionedDataModule,
    PeerMismatchError,
    ShardOverlapError,
    UnevenStepsError,
)
from tests.audit.projects import NO_INJECTION, Endless, Flow, Listed, Rows, audited, augmented, load, shuffled, sweep
from tests.ranks import errors_on_ranks, run_ranks

Distributed, Local = DatasetDistributedNondeterministic, DatasetLocallyNondeterministic
IDS = {"sample_id": "id"}


def unseeded_split(rank):
    torch.manual_seed(rank)
    return map(load, random_split(Rows(100), [0.8, 0.2]))


def private_noise(offset=0):
    generator = np.random.default_rng(0)
    return Rows(value=lambda _: generator.random(), first=offset)


def reseeding(reseed):
    return load(Rows(value=lambda index: (reseed(index) and 0) or 0))


def same_weighted_draws(rank):
    torch.manual_seed(0)
    return audited(load(Rows(1000), sampler=WeightedRandomSampler([1.0] * 1000, 1000)), **NO_INJECTION)


def wrapped_without_replacement(rank):
    torch.manual_seed(rank)
    return audited(load(Rows(), sampler=WeightedRandomSampler([1.0] * 64, 64, replacement=False)))


def resplit_for_testing(rank):
    first, second = (random_split(Rows(100), [0.8, 0.2], torch.Generator().manual_seed(seed)) for seed in (0, 1))
    return audited(load(first[0]), test=load(second[1]))


def batches(count):
    return [[index] for index in range(count)]


class AllPeers(DDPStrategy):
    """Has the data-parallel layout of pure tensor parallelism."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}


def augmented_peers(rank):
    torch.manual_seed(rank)
    return audited(load(Rows(value=augmented)), strategy=AllPeers())


# The job, the error, a pattern of its message, and the most steps that may come before it.
FAULTS = {
    "unseeded split": (lambda r: audited(*unseeded_split(r)), Distributed, r"dataset\[\d+\]\['id'\].*0 and 1", 0),
    "one swapped pair in a Subset": (
        lambda r: audited(load(Subset(Rows(9000), [0, 1 + r, 2 - r, *range(3, 9000)]))),
        Distributed,
        "indices of its Subset",
        0,
    ),
    "file order late in the data": (
        lambda r: audited(load(Rows(1000, lambda i: -i if r and i > 800 else i), num_workers=1)),
        Distributed,
        r"\['x'\] differs between ranks 0 and 1",
        0,
    ),
    "sizes": (lambda r: audited(load(Rows(64 + r))), Distributed, "64 samples on rank 0 and 65", 0),
    "second validation loader": (
        lambda r: audited(load(Rows()), {"a": load(Rows(8)), "b": load(Rows(8, first=r))}),
        Distributed,
        "val/b loader",
        0,
    ),
    "in our DataModule": (
        lambda r: audited(PartitionedDataModule(Rows(first=r), batch_size=4)),
        Distributed,
        "differs between ranks",
        0,
    ),
    "private generator, under strict": (
        lambda r: audited(load(private_noise()), audit={"strict": True}),
        Local,
        r"(?s)\['x'\].*generator of its own.*sample_seed\(\).*skip",
        0,
    ),
    "clock on one rank": (
        lambda r: audited(load(Rows(value=lambda _: time.time_ns() * r), num_workers=2)),
        Local,
        "on rank 1",
        0,
    ),
    "stable fields, with determinism skipped": (
        lambda r: audited(load(private_noise(r)), audit={"skip": ["determinism"]}),
        Distributed,
        r"\['id'\] differs",
        0,
    ),
    "strict": (lambda r: audited(load(Rows(value=augmented)), audit={"strict": True}), Local, "strict=True", 0),
    "reseeds torch": (lambda r: audited(reseeding(torch.manual_seed)), Distributed, "generator of torch,", 0),
    "reseeds CUDA": (lambda r: audited(reseeding(torch.cuda.manual_seed)), Distributed, "generator of CUDA,", 0),
    "reseeds NumPy": (lambda r: audited(reseeding(np.random.seed)), Distributed, "generator of NumPy,", 0),
    "reseeds NumPy from entropy": (lambda r: audited(reseeding(lambda _: np.random.seed())), Distributed, "NumPy", 0),
    "reseeds random": (lambda r: audited(reseeding(imported_seed)), Distributed, "generator of random,", 0),
    "reseeds NumPy from torch": (
        lambda r: audited(reseeding(lambda _: np.random.seed(torch.initial_seed()))),
        Distributed,
        "of NumPy,",
        0,
    ),
    "shuffled stream in each worker, cut short": (
        lambda r: audited(load(Flow(range(r, 400, 2), False, True), num_workers=2), audit=IDS, limit_train_batches=70),
        ShardOverlapError,
        "Workers of rank 0 drew",
        64,
    ),
    "streams that overlap a little": (
        lambda r: audited(load(Flow(range(37 * r, 37 * r + 40))), audit=IDS),
        ShardOverlapError,
        "3 repeats",
        10,
    ),
    "no splitting, with determinism skipped": (
        lambda r: audited(load(private_noise()), audit={"skip": "determinism"}, **NO_INJECTION),
        ShardOverlapError,
        "nothing splits",
        4,
    ),
    "lists as samplers": (
        lambda r: audited(*(load(Rows(), sampler=list(ids)) for ids in (range(40), range(30, 64)))),
        DataLeakError,
        "10 samples",
        0,
    ),
    "a seed for each rank": (
        lambda r: audited(load(Rows(), sampler=DistributedSampler(Rows(), seed=r))),
        ShardOverlapError,
        r"(?s)Ranks 0 and 1.*e\.g\. \d+.*its own seed",
        8,
    ),
    "a seed for each rank, found at the end": (
        lambda r: audited(load(Rows(20_000), batch_size=2500, sampler=DistributedSampler(Rows(20_000), seed=r))),
        ShardOverlapError,
        "its own seed",
        4,
    ),
    "own shuffle in a sampler of the user's": (
        lambda r: audited(load(Rows(), sampler=Listed(shuffled(64, r)[r::2])), **NO_INJECTION),
        ShardOverlapError,
        "With Listed, the ranks do not take different parts",
        8,
    ),
    "one shared index": (
        lambda r: audited(load(Rows(), sampler=SubsetRandomSampler(range(30 * r, 30 * r + 32))), **NO_INJECTION),
        ShardOverlapError,
        r"2 repeats \(e\.g\. (30, 31|31, 30)\)",
        8,
    ),
    "no splitting": (lambda r: audited(load(Rows(1000)), **NO_INJECTION), ShardOverlapError, "nothing splits", 4),
    "local rank": (
        lambda r: audited(load(Rows(), sampler=DistributedSampler(Rows(), 2, 0))),
        ShardOverlapError,
        "nothing splits the data by the global rank",
        4,
    ),
    "identical weighted draws": (same_weighted_draws, ShardOverlapError, r"(?s)steps 0-3.*WeightedRandomSampler", 4),
    "Lightning's wrapper": (wrapped_without_replacement, ShardOverlapError, "WeightedRandomSampler.*its own seed", 8),
    "overlapping Subsets": (
        lambda r: audited(load(Subset(Rows(), range(20 * r, 20 * r + 40))), **NO_INJECTION),
        ShardOverlapError,
        r"e\.g\. 20, 21, 22",
        10,
    ),
    "own datasets with shared ids": (
        lambda r: audited(load(Rows(40, first=20 * r)), audit=IDS, **NO_INJECTION),
        ShardOverlapError,
        "20 repeats",
        10,
    ),
    "second training loader": (
        lambda r: audited([load(Flow(range(r, 200, 2))), load(Flow(range(100)))]),
        ShardOverlapError,
        "train/1 loader",
        4,
    ),
    "evaluation": (
        lambda r: audited(test=load(Rows(), sampler=DistributedSampler(Rows(), 2, 0)), **NO_INJECTION),
        ShardOverlapError,
        "test loader",
        0,
    ),
    "stream on each rank": (lambda r: audited(load(Endless(0, 1))), ShardOverlapError, "Ranks 0 and 1 drew", 4),
    "stream in each worker": (
        lambda r: audited(load(Flow(range(r, 400, 2), by_worker=False), num_workers=2)),
        ShardOverlapError,
        "Workers of rank 0 drew",
        4,
    ),
    "stream that is no DataLoader": (
        lambda r: audited(Listed(torch.arange(80).split(4))),
        ShardOverlapError,
        "Ranks 0 and 1 drew the same.*\n.*an iterable such as Listed",
        4,
    ),
    "shuffled stream, with ids": (
        lambda r: audited(load(Flow(range(100), shuffled=True)), audit=IDS),
        ShardOverlapError,
        "does not split an iterable",
        16,
    ),
    "shuffled stream in each worker, with ids": (
        lambda r: audited(load(Flow(range(r, 100, 2), False, True), num_workers=2), audit=IDS),
        ShardOverlapError,
        "Workers of rank 0 drew",
        26,
    ),
    "uneven lengths": (
        lambda r: audited(load(Rows(40 + 8 * r, first=100 * r)), **NO_INJECTION),
        UnevenStepsError,
        "10 on rank 0 and 12 on rank 1",
        0,
    ),
    "an empty rank": (lambda r: audited(load(Rows(8 * r)), **NO_INJECTION), UnevenStepsError, "0 on rank 0", 0),
    "uneven streams, under warn": (
        lambda r: audited(
            load(Flow(range(100 * r, 104 * r + 28))), accumulate_grad_batches=4, audit={"on_violation": "warn"}
        ),
        UnevenStepsError,
        "after 7 steps on rank 0",
        7,
    ),
    "a length that is untrue": (
        lambda r: audited(load(Rows(first=100 * r), batch_sampler=Listed(batches(9 - r), 9)), **NO_INJECTION),
        UnevenStepsError,
        "after 8 steps on rank 1",
        8,
    ),
    "overlapping splits": (
        lambda r: audited(load(Subset(Rows(), range(50))), load(Subset(Rows(), range(48, 64)))),
        DataLeakError,
        r"2 samples of the val loader.*48, 49",
        0,
    ),
    "training on the whole": (
        lambda r: audited(load(Rows()), load(Subset(Rows(), range(48, 64))), num_sanity_val_steps=2),
        DataLeakError,
        "16 samples",
        0,
    ),
    "another rank's training samples": (
        lambda r: audited(
            load(Rows(), sampler=Listed(range(32 * r, 32 * r + 24))),
            load(Rows(), sampler=SubsetRandomSampler([24 + r, 32 - 32 * r])),
            **NO_INJECTION,
        ),
        DataLeakError,
        "0, 32",
        6,
    ),
    "a new split for testing": (resplit_for_testing, DataLeakError, "test loader", 10),
    "peers split by global rank": (
        lambda r: audited(load(Rows(), sampler=DistributedSampler(Rows())), strategy=AllPeers()),
        PeerMismatchError,
        r"Ranks 0 and 1.*batch\['id'\] at step 0",
        4,
    ),
    "peers augmented apart": (augmented_peers, PeerMismatchError, r"batch\['x'\] at step 0", 4),
    "a sample_id that fails on one rank": (
        lambda r: audited(load(Endless(r, 2)), audit={"sample_id": "name" if r else "id"}),
        ValueError,
        "sample_id failed.*rank 1.*KeyError",
        4,
    ),
}
QUICK = (
    "unseeded split",
    "private generator, under strict",
    "reseeds torch",
    "reseeds NumPy",
    "a seed for each rank",
    "streams that overlap a little",
    "overlapping Subsets",
    "stream in each worker",
    "uneven lengths",
    "uneven streams, under warn",
    "overlapping splits",
    "another rank's training samples",
    "peers augmented apart",
    "a sample_id that fails on one rank",
)


@pytest.mark.parametrize("name", sweep(FAULTS, *QUICK))
def test_the_fault_is_raised_on_all_ranks(name):
    job, kind, pattern, most_steps = FAULTS[name]
    first, second = errors_on_ranks(2, job, timeout=30)
    assert type(first) is type(second) is kind, first
    assert str(first) == str(second) and re.search(pattern, str(first)), first
    assert first.steps <= most_steps


def test_the_ranks_that_overlap_are_named_among_three():
    def job(rank):
        indices = random.Random(rank).sample(range([0, 100, 25][rank], [0, 100, 25][rank] + 28), 28)
        audited(load(Rows(128), batch_size=14, sampler=SubsetRandomSampler(indices)), **NO_INJECTION)

    (message,) = {str(error) for error in errors_on_ranks(3, job)}
    assert "Ranks 0 and 2" in message and "3 repeats (e.g. 25, 26, 27)" in message


def test_evaluation_that_every_rank_runs_whole_on_purpose_is_a_warning():
    (warned,), _ = run_ranks(2, lambda rank: audited(test=load(Rows()), **NO_INJECTION).warned)
    assert "Every rank evaluates all of the test loader" in warned
