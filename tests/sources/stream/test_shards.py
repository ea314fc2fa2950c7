"""Shards and presplit streams, in hand-written loops on real ranks."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from lightning_distpart import PartitionedLoader, RankMismatchError, Rebalance, ResumeError, Stream, StreamError
from lightning_distpart.order.shards import Piece, SizedShards, assign, one_by_one
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import epoch_of, noisy, opened, ranks_of, read_shard, sharded, sweep, write_shards
from tests.toys import flat, joined

UNEVEN = [9, 0, 14, 3, 11, 7, 1, 16, 5]


def contents(queue, sizes):
    return [
        (piece.first, position)
        for piece in one_by_one(queue)
        for position in range(sizes[piece.first])[piece.start : piece.stop]
        if piece.holds(position)
    ]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=9), st.lists(st.integers(1, 7), min_size=3, max_size=3))
def test_dealing_again_and_again_keeps_each_sample_once(sizes, counts):
    everything = contents([Piece(0, len(sizes))], sizes)
    unsized, sized, ruler = [Piece(0, len(sizes))], [Piece(0, len(sizes))], SizedShards(np.array(sizes))
    for count in counts:
        queues = flat(assign(unsized, count, 2))
        unsized = flat(queues)
        assert all(queues) and sorted(contents(unsized, sizes)) == everything
        queues = ruler.assign(sized, [len(everything) // count] * count)
        assert [len(contents(queue, sizes)) for queue in queues[:-1]] == [len(everything) // count] * (count - 1)
        sized = flat(queues)
        assert contents(sized, sizes) == everything


def on_ranks(world_size, make_source, epochs=1, **options):
    """Each epoch's global batches, and what the last one dropped and repeated."""

    def job(rank):
        loader = PartitionedLoader(make_source(), **{"batch_size": 4} | options)
        return [epoch_of([loader]) for _ in range(epochs)], loader.sampler.ledger

    results, ledgers = zip(*run_ranks(world_size, job), strict=True)
    return [joined(epoch) for epoch in zip(*results, strict=True)], ledgers[0]


def test_each_shard_is_opened_once_and_dealt_anew():
    paths = write_shards([6] * 12)
    (first, second), ledger = on_ranks(2, lambda: sharded(paths), epochs=2, num_workers=2)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(72)) and not ledger.logged
    assert {n for step in first for n in step[:4]} != {n for step in second for n in step[:4]}
    # At the start, both ranks compare the first records of one shard.
    assert sorted(Counter(opened()).values()) == [2] * 11 + [4]


@sweep(("shards", "world_size", "workers"), [(1, 4, 0), (3, 2, 2)], quick=[1])
def test_few_shards_are_shared_by_sample(shards, world_size, workers):
    paths = write_shards([48] * shards)
    (batches,), _ = on_ranks(world_size, lambda: sharded(paths, shuffle_buffer=8), num_workers=workers)
    assert sorted(flat(batches)) == list(range(48 * shards))


def test_the_shuffle_buffer_mixes_shards():
    (batches,), _ = on_ranks(1, lambda: sharded(write_shards([40] * 4), shuffle_buffer=32))
    assert all(sorted(number // 40 for number in batch) == [0, 1, 2, 3] for batch in batches)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("drop_last", [True, False])
@sweep(("world_size", "workers"), [(1, 0), (4, 0), (2, 3)], quick=[1])
def test_with_sizes_ranks_are_balanced_and_the_length_is_true(world_size, workers, drop_last, mode):
    paths, options = write_shards(UNEVEN), {"batch_size": 4, "num_workers": workers, "drop_last": drop_last}
    ranks = ranks_of(lambda: sharded(paths, sizes=UNEVEN, shuffle_buffer=8), world_size, mode=mode, **options)
    batches = epoch_of(ranks)
    kept = 66 - 66 % (4 * world_size) if drop_last and mode == "train" else 66
    assert len(set(flat(batches))) == len(flat(batches)) == kept
    assert {len(loader) for loader in ranks} == {len(batches)}
    assert len(opened()) < len(paths) + world_size * max(workers, 1)


@pytest.mark.parametrize(("error", "word"), [(1, "fewer"), (-1, "more")])
def test_a_wrong_size_names_its_shard(error, word):
    paths = write_shards([8, 8])
    with pytest.raises(StreamError, match=f"{8 + error} samples for shard 1 .*shard-01.jsonl.*holds {word}"):
        list(PartitionedLoader(sharded(paths, sizes=[8, 8 + error]), batch_size=1))


def test_stop_ends_all_together_and_reports_the_loss():
    paths = write_shards([8, 30])
    (batches,), ledger = on_ranks(2, lambda: sharded(paths, on_exhausted="stop"))
    assert len(batches) == 2 and len(set(flat(batches))) == 16
    assert "the rest of the stream on 1 of 2 ranks" in "".join(ledger.logged)


@sweep("workers", [0, 2], quick=[0])
def test_repeat_sees_everything_and_counts_the_repeats(workers):
    paths = write_shards(UNEVEN)
    (batches,), ledger = on_ranks(3, lambda: sharded(paths, on_exhausted="repeat"), num_workers=workers)
    assert set(flat(batches)) == set(range(66)) and {len(batch) for batch in batches} == {12}
    assert ledger.repeated == len(flat(batches)) - 66 and f"repeated {ledger.repeated} " in "".join(ledger.logged)


@sweep("on_exhausted", ["share", "stop", "repeat"], quick=[1])
def test_a_rank_with_tiny_shards_alone_shares_the_others(on_exhausted):
    paths = write_shards([0, 32])
    (batches,), ledger = on_ranks(2, lambda: sharded(paths, on_exhausted=on_exhausted), num_workers=2)
    assert sorted(flat(batches)) == list(range(32)) and not ledger.logged


def own_share(sizes):
    return lambda: range(100 * dist.get_rank(), 100 * dist.get_rank() + sizes[dist.get_rank()])


@sweep("workers", [0, 3], quick=[1])
def test_a_presplit_stream_keeps_its_order_and_ends_with_the_shortest(workers):
    (batches,), ledger = on_ranks(
        2, lambda: Stream(own_share([10, 15]), presplit=True), batch_size=5, num_workers=workers
    )
    assert batches == [[*range(5), *range(100, 105)], [*range(5, 10), *range(105, 110)]]
    assert ledger.dropped == 5 and "5 samples" in "".join(ledger.logged)


SOURCES = {
    "shards": lambda paths: sharded(paths, shuffle_buffer=8, transform=noisy),
    "few shards": lambda paths: sharded([paths[4], paths[2], paths[7]], shuffle_buffer=4, transform=noisy),
    "sizes": lambda paths: sharded(paths, sizes=UNEVEN, shuffle_buffer=8, transform=noisy),
    "repeat": lambda paths: sharded(paths, on_exhausted="repeat", shuffle_buffer=4, transform=noisy),
    "stop": lambda paths: sharded(paths, on_exhausted="stop", shuffle_buffer=4, transform=noisy),
    "uneven presplit": lambda paths: Stream(own_share([7, 36]), presplit=True, transform=noisy),
    "presplit with steps": lambda paths: Stream(own_share([7, 16]), presplit=True, steps_per_epoch=5, transform=noisy),
    "steps": lambda paths: sharded(paths, steps_per_epoch=5, transform=noisy),
    "rebalanced": lambda paths: sharded(
        paths, rebalance=Rebalance(lambda n: n % 3 > 0, method="over"), transform=noisy
    ),
    "presplit": lambda paths: Stream(
        own_share([14, 23]), presplit=True, shuffle_buffer=5, on_exhausted="repeat", transform=noisy
    ),
}


@pytest.mark.parametrize(("workers", "drop_last"), [(0, True), pytest.param(2, False, marks=pytest.mark.slow)])
@sweep("name", SOURCES, quick=[0, 5, 9])
def test_restore_at_every_step(name, workers, drop_last):
    paths = write_shards(UNEVEN)

    def job(rank):
        def make():
            return PartitionedLoader(SOURCES[name](paths), batch_size=5, num_workers=workers, drop_last=drop_last)

        unbroken, resumed = make(), make()
        list(unbroken)
        states, second = [unbroken.state_dict()], []
        for batch in unbroken:
            second.append(batch.tolist())
            states.append(json.loads(json.dumps(unbroken.state_dict())))
        third = [batch.tolist() for batch in unbroken]
        for step, state in enumerate(states):
            resumed.load_state_dict(state)
            assert [batch.tolist() for batch in resumed] == second[step:], step
            assert step % 3 or [batch.tolist() for batch in resumed] == third
        return states

    first, second = run_ranks(2, job)
    assert first == second and len(first) > 2


def go_on(state, make_source, world_size, workers, batch_size, steps):
    def job(rank):
        loader = PartitionedLoader(make_source(), batch_size=batch_size, num_workers=workers, drop_last=False)
        if state:
            loader.load_state_dict(state)
        return flat(epoch_of([loader], steps)), loader.state_dict()

    drawn, states = zip(*run_ranks(world_size, job), strict=True)
    return flat(drawn), states[0]


@sweep(("sizes", "known"), [(UNEVEN, False), (UNEVEN, True), ([40, 26], False)], quick=[0])
def test_other_layouts_lose_and_repeat_nothing(sizes, known):
    paths, state, drawn = write_shards(sizes), None, []

    def source():
        return sharded(paths, sizes=sizes if known else None, shuffle_buffer=8)

    for layout in [(2, 0, 3, 3), (3, 2, 2, 2), (2, 1, 1, 4), (1, 3, 5, None)]:
        ids = {path.name: set(read_shard(path)) for path in paths}
        opened()
        more, state = go_on(state, source, *layout)
        assert not [name for name in opened() if ids[name] and ids[name] <= set(drawn)], "a finished shard was reopened"
        drawn += more
    assert sorted(drawn) == list(range(66))


def test_a_presplit_stream_resumes_with_other_workers_but_not_other_ranks():
    def source():
        return Stream(own_share([20, 20]), presplit=True)

    _, state = go_on(None, source, 2, 2, 3, 3)
    assert go_on(state, source, 2, 3, 4, None)[0] == [*range(9, 20), *range(109, 120)]
    with pytest.raises(ResumeError, match="saved mid-pass on 2 ranks"):
        PartitionedLoader(source(), batch_size=4).load_state_dict(state)


def test_changed_shards_and_damaged_locations():
    paths = write_shards(UNEVEN)
    _, state = go_on(None, lambda: sharded(paths), 1, 0, 4, 2)
    moved = [path.parent / "elsewhere" / path.name for path in paths]
    PartitionedLoader(sharded(moved), batch_size=4).load_state_dict(state)
    with pytest.raises(ResumeError, match="shards was 9 and is now 8"):
        PartitionedLoader(sharded(paths[1:]), batch_size=4).load_state_dict(state)
    restarted = PartitionedLoader(sharded(paths[1:]), batch_size=3, on_data_change="restart")
    with pytest.warns(match="starts again"):
        restarted.load_state_dict(state)
    assert sorted(flat(epoch_of([restarted]))) == list(range(9, 66))
    for lanes in ([[[99]]], [["x"]], []):
        state["location"]["devices"][0]["queues"] = lanes
        with pytest.raises(ResumeError, match="damaged"):
            PartitionedLoader(sharded(paths), batch_size=4).load_state_dict(state)


def test_shards_are_rebalanced():
    def read(seed):
        return random.Random(seed).choices(range(3), [50, 40, 10], k=1000)

    (batches,), _ = on_ranks(2, lambda: Stream.from_shards(range(10), read, rebalance=Rebalance(int)), batch_size=20)
    assert [n / len(flat(batches)) for n in Counter(flat(batches)).values()] == pytest.approx([1 / 3] * 3, abs=0.02)


def breaks_in(shard):
    return itertools.chain(range(9), map(int, ["oops"] if shard == "b" else [9]))


@sweep("workers", [0, 2], quick=[0])
@sweep(
    ("source", "error", "message"),
    [
        (
            lambda: Stream.from_shards(list("abcd"), breaks_in),
            StreamError,
            "Reading shard 1 (b) failed with ValueError",
        ),
        (
            lambda: Stream.from_shards([9, 8], range, transform=lambda n: 1 / (n - 8)),
            StreamError,
            "record 8 of shard 0",
        ),
        (lambda: Stream(range(99), transform=lambda n: 1 / (n - 40)), StreamError, "record 40 of the stream"),
        (lambda: Stream(own_share([20, 20])), RankMismatchError, "presplit=True"),
        (lambda: Stream(range(20 + dist.get_rank())), RankMismatchError, "Ranks 0 and 1 read different"),
        (
            lambda: Stream.from_shards([1], lambda _: random.Random().sample(range(99), 99)),
            RankMismatchError,
            "different records from shard 0",
        ),
        (lambda: Stream(own_share([0, 0]), presplit=True), ValueError, "The stream is empty"),
    ],
    quick=[0, 1, 4],
)
def test_a_fault_ends_every_rank(source, error, message, workers):
    def job(rank):
        list(PartitionedLoader(source(), batch_size=2, num_workers=workers, drop_last=False))

    for raised in errors_on_ranks(2, job, timeout=30):
        assert type(raised) is error and message in str(raised), raised


@sweep("seed", range(2, 4), quick=[0])
def test_repeat_sees_the_rest_on_another_layout_where_a_rank_is_dealt_an_empty_shard(seed):
    paths = write_shards([0, 0, 30, 30])

    def make():
        return PartitionedLoader(sharded(paths, on_exhausted="repeat"), batch_size=3, seed=seed)

    def job(rank):
        (resumed := make()).load_state_dict(stopped.state_dict())
        return flat(epoch_of([resumed]))

    before = flat(epoch_of([stopped := make()], 1))
    assert set(before + flat(run_ranks(3, job))) == set(range(60))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Stream.from_shards([1000], range, sizes=[10]), "holds more"),
        (Stream.from_shards([9], lambda size: [memoryview(b"x")] * size), "must be picklable"),
        (Stream.from_shards(["text"], str), "one str"),
    ],
)
def test_faults_that_would_otherwise_pass_unseen(source, message):
    with pytest.raises(StreamError, match=message):
        list(PartitionedLoader(source, batch_size=4, num_workers=1, collate_fn=len))
