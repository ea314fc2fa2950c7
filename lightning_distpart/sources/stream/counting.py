"""Counting the samples in each shard, for ``sizes="count"``."""

from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from lightning_distpart.order.keys import Ints
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.order import ShardRef
from lightning_distpart.sources.stream.reading import ShardPass

_SECONDS_BEFORE_PROGRESS = 2.0


def count_shards(stream: PlainStream, settings: ReadSettings, team: Team) -> Ints:
    """Each rank reads a part of the shards, without ``transform``. All ranks must call this together."""
    team.require_agreement("the shards to count", stream.agreement(), "Give every rank the same sorted list.")
    mine, settings = range(team.rank, stream.num_shards, team.size), replace(settings, training=False)

    def size_of(shard: int) -> int:
        return sum(1 for _ in ShardPass(stream, settings, ShardRef(shard, 0, shard, 0)).read())

    with team.failing_together():
        sizes = isolated(map(size_of, mine), samples_in_each=2**20)
        options = {"unit": "shard", "delay": _SECONDS_BEFORE_PROGRESS, "disable": team.rank > 0}
        counted = list(tqdm(sizes, f"Counting samples, 1 of {team.size} parts", len(mine), **options))
    all_sizes = np.zeros(stream.num_shards, dtype=np.int64)
    for rank, theirs in enumerate(team.gather(counted)):
        all_sizes[rank :: team.size] = theirs
    if not all_sizes.any():
        raise ValueError(f"All {stream.num_shards} shards are empty. Check that read yields their samples.")
    return all_sizes
