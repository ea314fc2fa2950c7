"""Streams whose samples are their own ids."""

import io
import itertools
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lightning_distpart import PartitionedLoader, Stream
from tests.toys import ids_of, joined, sized


class Counting(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class SplitsByWorker(Counting):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, self.size, info.num_workers) if info else range(self.size))


class Shuffling(Counting):
    """Shuffles as it goes, with all three global generators and the epoch that it is told."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        left = list(range(self.size))
        while left:
            place = random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))
            yield left.pop(place % len(left)) + 1000 * self.epoch


def noisy(number):
    return torch.tensor([number, torch.rand(()).item(), np.random.rand(), random.random()], dtype=torch.float64)


def write_shards(sizes):
    """Real JSON Lines files, which hold the ids 0, 1, 2, ... between them."""
    paths, ids = [Path(f"shard-{number:02}.jsonl").absolute() for number in range(len(sizes))], itertools.count()
    for path, size in zip(paths, sizes, strict=True):
        path.write_text("".join(json.dumps({"id": next(ids)}) + "\n" for _ in range(size)))
    return paths


def write_tars(shards, size):
    """WebDataset's tar files, which hold the ids 0, 1, 2, ... between them."""
    for shard in range(shards):
        with tarfile.open(f"{shard}.tar", "w") as tar:
            for number in range(size * shard, size * (shard + 1)):
                member, text = tarfile.TarInfo(f"{number}.json"), json.dumps(number).encode()
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text))
    return [f"{shard}.tar" for shard in range(shards)]


def read_shard(path):
    with open(path.with_name("opened.log"), "a") as log:
        print(path.name, file=log)
    with open(path) as lines:
        yield from (json.loads(line)["id"] for line in lines)


def opened():
    """The shards opened since the last call."""
    log = Path("opened.log")
    names = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return sorted(names)


def sharded(paths, **options):
    return Stream.from_shards(paths, read_shard, **options)


def ranks_of(make_source, world_size, **options):
    return [
        sized(PartitionedLoader, make_source(), rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def epoch_of(ranks, steps=None):
    return joined([[ids_of(batch) for batch in itertools.islice(loader, steps)] for loader in ranks])


def numbers(shard):
    """Reads the shard ``(number, size)``, whose ids begin at 1000 times its number."""
    return range(1000 * shard[0], 1000 * shard[0] + shard[1])


def numbered_shards(counts, **options):
    return Stream.from_shards(list(enumerate(counts)), numbers, **options)


def ids_in(counts):
    return [number for shard in enumerate(counts) for number in numbers(shard)]


def count_read():
    """Counts in a file, which workers and ranks share."""
    with open("reads.log", "ab") as log:
        log.write(b".")


def reads():
    """The reads since the last call."""
    log = Path("reads.log")
    count = log.stat().st_size if log.exists() else 0
    log.unlink(missing_ok=True)
    return count


def sweep(names, cases, *, quick):
    """Parametrize a test, and leave all cases but those at the ``quick`` places to the slow tests."""
    cases = [case if isinstance(names, tuple) else (case,) for case in cases]
    marks = [() if place in quick else pytest.mark.slow for place in range(len(cases))]
    return pytest.mark.parametrize(
        names, [pytest.param(*case, marks=mark) for case, mark in zip(cases, marks, strict=True)]
    )
