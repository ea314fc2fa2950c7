"""What the ranks find out about a stream's shards before they train on them.

The plan calls `survey` to refuse shards that would be read wrongly, and `count_shards` for ``sizes="count"``.
"""

from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import torch.distributed as dist
from tqdm.auto import tqdm

from lightning_distpart.core.feeds import ReadSettings, Services
from lightning_distpart.data.ids import differ
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import RankMismatchError
from lightning_distpart.order.keys import Ints
from lightning_distpart.order.shards import one_by_one
from lightning_distpart.seeding.isolation import Isolation, isolated
from lightning_distpart.sources.libraries.digests import sample_digest
from lightning_distpart.sources.stream.kinds import StreamKind
from lightning_distpart.sources.stream.position import Position
from lightning_distpart.sources.stream.reading import HEAD_SAMPLES, ShardPass, ShardRef
from lightning_distpart.sources.stream.windows import pass_class, require_steady_count
from lightning_distpart.workers.pool import Call, Job

_SECONDS_BEFORE_PROGRESS = 2.0
_SHARDS_FOR_CLASSES = 8
_COMPARED = 3  # shards, in case the first are empty


def survey(stream: StreamKind, settings: ReadSettings, services: Services, position: Position) -> None:
    """Refuse a ``read`` that splits by rank, and shards that cannot be rebalanced. All ranks call it together.

    If there are workers, the user's code runs in one. Some libraries cannot be forked once they have been used.
    """
    order = position.shards(stream, settings)
    pool, team, _ = services
    unread = [order[piece.first] for piece in islice(one_by_one(position.unread), 0 if team.is_alone else _COMPARED)]
    if not (unread or stream.rebalance):
        return
    call = pool.submit(0, Call(settings.job, partial(partial, _first_records, settings), unread, reader="survey"))
    _, of_ranks = team.exchange(partial(pool.result, call))
    if differ(of_ranks):
        raise RankMismatchError(
            f"The ranks get different records from {stream.name(unread[0].shard)}. from_shards gives "
            "each shard to one rank, so read must yield all of it, in the same order on every rank. If it splits by "
            "rank itself, use Stream(dataset, presplit=True), or for litdata from_shards(dataset). If it shuffles, use "
            "the global generators or shuffle_buffer."
        )


def _first_records(settings: ReadSettings, job: Job, shards: list[ShardRef]) -> tuple[None, tuple[str, ...]]:
    """Check the classes in some shards, and return the fingerprints of the first records of these."""
    stream: StreamKind = job.data
    opened = partial(ShardPass, stream.changed(rebalance=None), settings)
    with Isolation():
        if stream.rebalance and stream.num_shards > 1:
            numbers = range(0, stream.num_shards, -(-stream.num_shards // _SHARDS_FOR_CLASSES))
            stream.rebalance._require_mixed({stream.name(n): opened(ShardRef(n, 0, n)).read() for n in numbers})
        records = chain.from_iterable(opened(ref._replace(buffer=0)).read() for ref in shards)
        return None, tuple(map(sample_digest, islice(records, HEAD_SAMPLES)))


def count_shards(stream: StreamKind, settings: ReadSettings, team: Team) -> Ints:
    """For ``sizes="count"``. Each rank reads a part of the shards, so all must call this together.

    The ``transform`` runs only where rows or batches are counted.
    """
    team.require_agreement("the shards to count", stream.agreement(), "Give every rank the same sorted list.")
    mine = range(team.rank, stream.num_shards, team.size)
    settings = replace(settings, training=False)

    def size_of(shard: int) -> int:
        return sum(1 for _ in pass_class(stream)(stream, settings, ShardRef(shard, 0, shard)).read())

    all_sizes = np.zeros(stream.num_shards, np.int64)
    with team.failing_together():
        if stream.grouping is not None and mine:
            require_steady_count(stream, settings, mine[0])
        sizes = isolated(map(size_of, mine), at_once=1)
        all_sizes[mine] = list(
            tqdm(sizes, "Counting samples", len(mine), delay=_SECONDS_BEFORE_PROGRESS, disable=team.rank > 0)
        )
    team.combine(all_sizes, dist.ReduceOp.SUM)
    if not all_sizes.any():
        raise ValueError(f"All {stream.num_shards} shards are empty. Check that read yields their samples.")
    return all_sizes
