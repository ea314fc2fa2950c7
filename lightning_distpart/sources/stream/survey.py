"""What the ranks find out about a stream's shards before they train on them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
from tqdm.auto import tqdm

from lightning_distpart.errors import RankMismatchError
from lightning_distpart.order.keys import Ints
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import ReadSettings, Services
from lightning_distpart.runtime.isolation import Isolation, isolated
from lightning_distpart.runtime.pool import Call, Job, Reader
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.reading import HEAD_SAMPLES, ShardPass, ShardRef, open_pass, sample_digest

_SECONDS_BEFORE_PROGRESS = 2.0
_SHARDS_FOR_CLASSES = 8
Look = Callable[[PlainStream, list[ShardPass]], list[str]]


def compare_first_records(
    stream: PlainStream, settings: ReadSettings, services: Services, shards: list[ShardRef]
) -> None:
    """Have all ranks read the first records of these shards. A ``read`` that splits by rank would lose the others'."""

    def digests() -> tuple[None, list[str]]:
        return None, _in_a_worker(services, settings, _first_digests, shards)

    _, of_ranks = services.team.exchange(digests, room=160)
    if differing := [rank for rank, theirs in enumerate(of_ranks) if theirs != of_ranks[0]]:
        raise RankMismatchError(
            f"Ranks 0 and {differing[0]} get different records from {stream.name(shards[0].shard)}. from_shards gives "
            "each shard to one rank, so read must yield all of it, in the same order on every rank. If it splits by "
            "rank itself, as litdata's StreamingDataset does, use Stream(dataset, presplit=True). If it shuffles, use "
            "the global generators or shuffle_buffer."
        )


def require_mixed_classes(stream: PlainStream, settings: ReadSettings, services: Services) -> None:
    """Each shard is rebalanced by itself, which does nothing if the shards are sorted by class."""
    numbers = range(0, stream.num_shards, -(-stream.num_shards // _SHARDS_FOR_CLASSES))
    shards = [ShardRef(number, 0, number, 0) for number in numbers]
    services.team.exchange(lambda: (_in_a_worker(services, settings, _check_classes, shards), None))


def _in_a_worker(services: Services, settings: ReadSettings, look: Look, shards: list[ShardRef]) -> list[str]:
    """If there are workers, the user's code runs in one. Some libraries cannot be forked once they have been used."""
    call = Call(settings.job, partial(_looker, look, settings), shards, reader="survey")
    return services.pool.result(services.pool.submit(0, call))[1]  # type: ignore[no-any-return]


def _looker(look: Look, settings: ReadSettings, job: Job) -> Reader:
    def answer(shards: list[ShardRef]) -> tuple[None, list[str]]:
        records = job.data.with_options(rebalance=None)
        with Isolation():
            return None, look(job.data, [ShardPass(records, settings, ref._replace(buffer=0)) for ref in shards])

    return answer


def _first_digests(_: PlainStream, shards: list[ShardPass]) -> list[str]:
    return list(map(sample_digest, islice(chain.from_iterable(map(ShardPass.read, shards)), HEAD_SAMPLES)))


def _check_classes(stream: PlainStream, shards: list[ShardPass]) -> list[str]:
    stream.options.rebalance._require_mixed({shard.name: shard.read() for shard in shards})  # type: ignore[union-attr]
    return []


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
        options = {"unit": "shard", "delay": _SECONDS_BEFORE_PROGRESS, "disable": team.rank > 0}
        counted = list(tqdm(sizes, f"Counting samples, 1 of {team.size} parts", len(mine), **options))
    all_sizes = np.zeros(stream.num_shards, dtype=np.int64)
    for rank, theirs in enumerate(team.gather(counted)):
        all_sizes[rank :: team.size] = theirs
    if not all_sizes.any():
        raise ValueError(f"All {stream.num_shards} shards are empty. Check that read yields their samples.")
    return all_sizes
