"""What the ranks find out about a stream's shards before they train on them."""

from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
from tqdm.auto import tqdm

from lightning_distpart.errors import RankMismatchError
from lightning_distpart.order.keys import Ints
from lightning_distpart.order.shards import one_by_one
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import ReadSettings, Services
from lightning_distpart.runtime.isolation import Isolation, isolated
from lightning_distpart.runtime.pool import Call, Job
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.position import Position
from lightning_distpart.sources.stream.reading import HEAD_SAMPLES, ShardPass, ShardRef, open_pass, sample_digest

_SECONDS_BEFORE_PROGRESS = 2.0
_SHARDS_FOR_CLASSES = 8
_COMPARED = 3  # shards, in case the first are empty


def survey(stream: PlainStream, settings: ReadSettings, services: Services, position: Position) -> None:
    """Refuse a ``read`` that splits by rank, and shards that cannot be rebalanced. All ranks call it together.

    If there are workers, the user's code runs in one. Some libraries cannot be forked once they have been used.
    """
    order, pool, team = position.shards(stream, settings), services.pool, services.team
    unread = [order[piece.first] for piece in islice(one_by_one(position.unread), 0 if team.is_alone else _COMPARED)]
    if not (unread or stream.options.rebalance):
        return
    call = pool.submit(0, Call(settings.job, partial(partial, _first_records, settings), unread, reader="survey"))
    _, of_ranks = team.exchange(partial(pool.result, call), room=160)
    if differing := [rank for rank, theirs in enumerate(of_ranks) if theirs != of_ranks[0]]:
        raise RankMismatchError(
            f"Ranks 0 and {differing[0]} get different records from {stream.name(unread[0].shard)}. from_shards gives "
            "each shard to one rank, so read must yield all of it, in the same order on every rank. If it splits by "
            "rank itself, as litdata's StreamingDataset does, use Stream(dataset, presplit=True). If it shuffles, use "
            "the global generators or shuffle_buffer."
        )


def _first_records(settings: ReadSettings, job: Job, shards: list[ShardRef]) -> tuple[None, list[str]]:
    """Check the classes in some shards, and return the fingerprints of the first records of these."""
    stream: PlainStream = job.data
    opened = partial(ShardPass, stream.with_options(rebalance=None), settings)
    with Isolation():
        if stream.options.rebalance is not None and stream.num_shards > 1:
            numbers = range(0, stream.num_shards, -(-stream.num_shards // _SHARDS_FOR_CLASSES))
            stream.options.rebalance._require_mixed(
                {stream.name(n): opened(ShardRef(n, 0, n, 0)).read() for n in numbers}
            )
        records = chain.from_iterable(opened(ref._replace(buffer=0)).read() for ref in shards)
        return None, list(map(sample_digest, islice(records, HEAD_SAMPLES)))


def count_shards(stream: PlainStream, settings: ReadSettings, team: Team) -> Ints:
    """For ``sizes="count"``. Each rank reads a part of the shards, so all must call this together.

    The ``transform`` runs only where rows or batches are counted.
    """
    team.require_agreement("the shards to count", stream.agreement(), "Give every rank the same sorted list.")
    mine, settings = range(team.rank, stream.num_shards, team.size), replace(settings, training=False)

    def size_of(shard: int) -> int:
        return sum(1 for _ in open_pass(stream, settings, ShardRef(shard, 0, shard, 0)).read())

    with team.failing_together():
        if stream.grouping is not None and mine:
            stream.grouping.require_steady_count(stream, settings, mine[0])
        sizes = isolated(map(size_of, mine), samples_in_each=2**20)
        title = f"Counting samples, 1 of {team.size} parts"
        counted = list(
            tqdm(sizes, title, len(mine), unit="shard", delay=_SECONDS_BEFORE_PROGRESS, disable=team.rank > 0)
        )
    all_sizes = np.zeros(stream.num_shards, dtype=np.int64)
    for rank, theirs in enumerate(team.gather(counted)):
        all_sizes[rank :: team.size] = theirs
    if not all_sizes.any():
        raise ValueError(f"All {stream.num_shards} shards are empty. Check that read yields their samples.")
    return all_sizes
