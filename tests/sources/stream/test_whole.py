"""A plain Stream, which needs no process group."""

import itertools
import random
import tracemalloc
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import worker

from lightning_distpart import (
    PartitionedLoader,
    PartitionWarning,
    RankMismatchError,
    Rebalance,
    ResumeError,
    Stream,
    StreamError,
)
from tests.streams import Counting, Shuffling, SplitsByWorker, epoch_of, noisy, ranks_of, sweep
from tests.toys import flat, ids_of


@settings(max_examples=60)
@given(st.integers(1, 60), st.integers(1, 4), st.integers(2, 5), st.sampled_from(["train", "eval"]), st.booleans())
def test_steps_are_cut_as_for_indexed_data(size, world_size, batch_size, mode, drop_last):
    def ranks():
        return ranks_of(lambda: Counting(size), world_size, batch_size=batch_size, mode=mode, drop_last=drop_last)

    step = world_size * batch_size
    if size < (world_size if mode == "eval" else step * drop_last):
        with pytest.raises(ValueError, match=f"{size} samples"):
            epoch_of(ranks())
        return
    batches = epoch_of(ranks())
    kept = size - size % step if mode == "train" and drop_last else size
    repeats = max(world_size - size % step, 0) if mode == "train" and not drop_last and size % step else 0
    assert flat(batches)[:kept] == list(range(kept)) and len(flat(batches)) == kept + repeats
    assert len(batches) == -(-kept // step)


def cut_in_worker_init(_):
    info = get_worker_info()
    info.dataset.size //= info.num_workers


@pytest.mark.parametrize(("kind", "init"), [(Counting, None), (SplitsByWorker, None), (Counting, cut_in_worker_init)])
def test_a_stream_that_splits_itself_by_worker_comes_once(kind, init):
    ranks = ranks_of(lambda: kind(96), 2, batch_size=4, num_workers=2, worker_init_fn=init)
    assert epoch_of(ranks) == torch.arange(96).view(12, 8).tolist()


def test_torch_keeps_the_worker_info_where_it_is_hidden(monkeypatch):
    monkeypatch.setattr(worker, "_worker_info", "here")
    assert get_worker_info() == "here"


@sweep("options", [{}, {"num_workers": 2, "persistent_workers": True}], quick=[0])
def test_a_stream_that_shuffles_itself(options):
    state, alone = random.getstate(), ranks_of(lambda: Shuffling(48), 1, batch_size=8)
    ranks = ranks_of(lambda: Shuffling(48), 2, batch_size=4, **options)
    epochs = [flat(epoch_of(ranks)) for _ in range(3)]
    assert epochs == [flat(epoch_of(alone)) for _ in range(3)] and random.getstate() == state
    assert [sorted(ids) for ids in epochs] == [list(range(1000 * e, 1000 * e + 48)) for e in range(3)]
    assert len({tuple(number % 1000 for number in ids) for ids in epochs}) == 3


def cut_by_own_number(worker_id):
    get_worker_info().dataset.size -= 16 * (1 - worker_id)


@pytest.mark.parametrize(
    ("iterable", "init"), [(lambda: random.Random().sample(range(99), 99), None), (Counting(22), cut_by_own_number)]
)
def test_workers_that_read_different_streams(iterable, init):
    with pytest.raises(RankMismatchError, match="workers of rank 0 read different streams"):
        list(PartitionedLoader(Stream(iterable), batch_size=4, num_workers=2, worker_init_fn=init))


@pytest.mark.slow
def test_the_transform_runs_on_kept_samples_alone_and_not_on_skipped_ones():
    def make():
        return PartitionedLoader(
            Stream(range(40), transform=note, shuffle_buffer=8), batch_size=4, rank=1, world_size=2
        )

    def note(number):
        transformed.append(number)
        return number

    transformed, loader, resumed = [], make(), make()
    before = flat(epoch_of([loader], 2))
    resumed.load_state_dict(loader.state_dict())
    assert before + flat(epoch_of([resumed])) == transformed and len(transformed) == 20


def test_seeds_are_fresh_for_each_sample_and_epoch_and_fixed_in_evaluation():
    train, evaluation = (
        PartitionedLoader(Stream(range(64), transform=noisy), batch_size=8, mode=m) for m in ("train", "eval")
    )
    assert len(torch.cat([*train, *train])[:, 1:].unique()) == 2 * 64 * 3
    assert torch.cat([*evaluation]).equal(torch.cat([*evaluation]))


def test_the_shuffle_buffer_mixes_as_far_as_its_size():
    loader = PartitionedLoader(Stream(range(5000), shuffle_buffer=100), batch_size=50)
    first, second = flat(epoch_of([loader])), flat(epoch_of([loader]))
    assert sorted(first) == list(range(5000)) and first != second
    assert max(number - place for place, number in enumerate(first)) == 99
    assert sum(abs(number - place) for place, number in enumerate(first)) / 5000 == pytest.approx(200 / 2.718, rel=0.1)


@pytest.mark.slow
def test_memory_is_flat_in_the_length():
    def peak(size):
        tracemalloc.start()
        for _ in PartitionedLoader(Stream(lambda: map(str, range(size)), shuffle_buffer=100), batch_size=100):
            pass
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(60_000)[0] < 2**20


@sweep("workers", [0, 2], quick=[1])
def test_an_endless_stream_goes_on_without_reading_again(workers, tmp_path):
    def numbers():
        with open(tmp_path / "opened", "a") as log:
            log.write("x")
        return itertools.count()

    loader = PartitionedLoader(Stream(numbers, steps_per_epoch=3), batch_size=2, num_workers=workers)
    assert len(loader) == 3 and [flat(epoch_of([loader])) for _ in range(3)] == torch.arange(18).view(3, 6).tolist()
    assert len((tmp_path / "opened").read_text()) == max(workers, 1)


def test_with_steps_per_epoch_a_short_stream_starts_again():
    ranks = ranks_of(lambda: Stream(Shuffling(5), steps_per_epoch=2), 2, batch_size=6)
    drawn = flat(epoch_of(ranks) + epoch_of(ranks))
    assert sorted(drawn[:45]) == [1000 * lap + number for lap in range(9) for number in range(5)]


def mixed(size=10_000):
    return list(enumerate(random.Random(0).choices("abc", [50, 40, 10], k=size)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "shares", "length"),
    [
        ({}, [1, 1, 1], 3000),
        ({"method": "over"}, [1, 1, 1], 15_000),
        ({"method": "hybrid", "rate": 0.5}, [1, 1, 1], 5000),
        ({"proportions": {"a": 1, "b": 0, "c": 3}, "method": "hybrid"}, [1, 0, 3], 10_000),
    ],
)
def test_rebalancing(options, shares, length):
    loader = PartitionedLoader(Stream(mixed(), rebalance=Rebalance(1, **options)), batch_size=50, collate_fn=list)
    drawn = flat(loader)
    counts = Counter(label for _, label in drawn)
    assert [counts[label] / len(drawn) for label in "abc"] == pytest.approx([s / sum(shares) for s in shares], abs=0.01)
    assert len(drawn) == pytest.approx(length, rel=0.07)
    if not options:
        assert len(set(drawn)) == len(drawn) and set(drawn) != set(flat(loader))
    if options == {"method": "over"}:
        assert set(drawn) >= set(mixed()[:9900])


def used_up():
    generator = (number for number in range(8))
    loader = PartitionedLoader(Stream(lambda: generator), batch_size=2)
    return list(loader), list(loader)


def shortened():
    loader, resumed = (PartitionedLoader(Counting(size), batch_size=4) for size in (40, 10))
    epoch_of([loader], 5)
    resumed.load_state_dict(loader.state_dict())
    list(resumed)


def read(source, **options):
    return list(PartitionedLoader(source, batch_size=2, **options))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: Stream(number for number in range(3)), TypeError, "generator object can be read only once"),
        (lambda: Stream("data.jsonl"), TypeError, "str is not a stream"),
        (lambda: Stream(DataLoader([1])), TypeError, r"its \.dataset"),
        (lambda: Stream([1], on_exhausted="pad"), ValueError, "'stop', 'repeat'"),
        (lambda: read(Stream([])), ValueError, "stream is empty"),
        (lambda: read(Stream([], steps_per_epoch=2)), ValueError, "stream is empty"),
        (used_up, ValueError, "empty in pass 1.*used up"),
        (shortened, ResumeError, "Sample 19 of the stream .*ends before it"),
        (lambda: len(PartitionedLoader(Counting(9), batch_size=2)), TypeError, "steps_per_epoch"),
        (lambda: read(Stream([1], steps_per_epoch=2), mode="eval"), ValueError, "exact evaluation"),
        (lambda: read(Stream([1], rebalance=Rebalance(0)), mode="eval"), ValueError, "with rebalance"),
        (lambda: read(Stream([3, 2, 1, 0], transform=lambda n: 1 / n)), StreamError, "record 3 of the stream.*ZeroDiv"),
        (lambda: read(Stream(mixed(), rebalance=Rebalance(1, {"a": 1, "b": 1}))), StreamError, "the class 'c'"),
        (lambda: Rebalance(0, rate=0.5), ValueError, "needs method='hybrid'"),
        (lambda: Rebalance(0, {"a": -1}), ValueError, "negative"),
        (lambda: Stream.from_shards("*.tar", open), TypeError, r"sorted\(glob"),
        (lambda: Stream.from_shards([], open), ValueError, "shards is empty"),
        (lambda: Stream.from_shards(["a"]), TypeError, "read, which yields .* must be a function"),
        (lambda: Stream.from_shards(["a"], open, sizes=[1, 2]), ValueError, "one for each shard"),
        (lambda: read(Stream.from_shards([4], range), rank=0, world_size=2), ValueError, "no process group"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_one_line_gives_the_tail(caplog):
    loader = PartitionedLoader(Counting(21), batch_size=2, rank=0, world_size=2)
    assert [ids_of(batch) for batch in loader] == [ids_of(batch) for batch in loader]
    (tail,) = caplog.messages
    assert "last 1 of an epoch's 21" in tail


def test_repeats_are_copies_and_a_missed_share_is_reported():
    def rows():
        return ((torch.zeros(1), number % 4 == 0) for number in range(40))

    stream = Stream(rows, rebalance=Rebalance(1, method="over"), transform=lambda row: row[0].add_(1))
    assert torch.cat(read(stream)).flatten().tolist() == [1.0] * 60
    with pytest.warns(PartitionWarning, match="missed a class's share"):
        read(Stream([0] * 900 + [1] * 100, rebalance=Rebalance(int)))
