"""What a step sends between the ranks and to the store, as the kernel counts it on each connection."""

import math
import os
import socket
import stat
import struct
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest
import torch.distributed as dist

from lightning_distpart import PartitionedDataModule, SkipBadSteps, Stream, token_weight
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.distributed.watchdog import team_progress
from tests.ranks import run_ranks
from tests.toys import Recorder, fit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's TCP_INFO")
SLOT, ROUNDS = 1024, 20


def received():
    """The bytes that have come in on each connection, by this end's address and the other's."""
    counts = Counter()
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                with socket.socket(fileno=os.dup(number)) as one:
                    info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                    counts[one.getsockname()[1], one.getpeername()[1]] = struct.unpack_from("Q", info, 128)[0]
    return counts


@pytest.mark.parametrize("size", [4, *(pytest.param(size, marks=pytest.mark.slow) for size in (8, 16))])
def test_an_agreement_takes_one_hop_up_and_a_tree_down(size):
    def job(rank):
        Team(size).gather(None)
        dist.barrier()
        before = received()
        dist.barrier()
        for _ in range(ROUNDS):
            Team(size).gather(rank)
        return set(before), received() - before

    ranks = run_ranks(size, job)
    owners = {ends: rank for rank, (connections, _) in enumerate(ranks) for ends in connections}
    messages = [
        (owners[ends[::-1]], rank, count // ROUNDS // SLOT)
        for rank, (_, counts) in enumerate(ranks)
        for ends, count in counts.items()
        if count >= ROUNDS * SLOT
    ]
    assert sorted(one for one in messages if one[1] == 0) == [(rank, 0, 1) for rank in range(1, size)]
    parents = {rank: sender for sender, rank, slots in messages if slots == size}

    def depth(rank):
        return rank and 1 + depth(parents[rank])

    assert len(messages) == 2 * (size - 1) and max(map(depth, range(size))) == math.log2(size)


class Counts(Recorder):
    def __init__(self, weights_tokens):
        super().__init__()
        self.weights_tokens, self.counts = weights_tokens, []

    def on_train_batch_end(self, *_):
        to_store = sum(count for (_, port), count in received().items() if port == int(os.environ["MASTER_PORT"]))
        self.counts.append((team_progress.count, to_store, time.monotonic()))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (token_weight(len(batch)) if self.weights_tokens else 1)


@pytest.mark.parametrize("size", [pytest.param(size, marks=pytest.mark.slow) for size in (4, 8, 16)])
def test_the_agreements_in_a_step_and_the_looks_at_the_store_do_not_grow_with_the_ranks(size):
    def job(rank):
        def per_step(source, *, tokens=False, virtual_devices=None, **options):
            data = PartitionedDataModule(source, batch_size=1, virtual_devices=virtual_devices)
            counts = fit(data, Counts(tokens), max_steps=8, **options).counts
            agreements, answered, seconds = (last - first for first, last in zip(counts[2], counts[7], strict=True))
            assert answered / 8 <= 2 * seconds + 1  # each look's answer is a number of 8 bytes
            return agreements / 5

        return (
            per_step(range(400)),
            per_step(Stream.from_shards([20] * 16, range)),
            per_step(range(400), tokens=True),
            per_step(range(400), callbacks=SkipBadSteps()),
            per_step(range(400), tokens=True, virtual_devices=16),
        )

    assert set(run_ranks(size, job)) == {(0, 1, 1, 2, 2)}
