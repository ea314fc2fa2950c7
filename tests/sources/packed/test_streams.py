"""Packed and Bucketed over streams."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from lightning_distpart import (
    Bucketed,
    Packed,
    PartitionedLoader,
    PartitionWarning,
    RankMismatchError,
    ResumeError,
    Stream,
    StreamError,
    preview,
)
from tests.documents import all_tokens, document, length_of, lengths_of, log_normal, plain, tokens_in, tokens_of
from tests.streams import Shuffling, ids_in, numbered_shards, ranks_of
from tests.toys import flat, sized


def test_rows_are_full_and_memory_is_bounded():
    lengths, read = log_normal(8192).tolist(), []

    def shard(number):
        for length in lengths[1024 * number : 1024 * (number + 1)]:
            read.append(length)
            yield np.ones(length, np.int64)

    for stream in (Stream.from_shards(range(8), shard), Stream(lambda: itertools.chain(*map(shard, range(8))))):
        rows = torch.cat(
            [b["input_ids"] for b in PartitionedLoader(Packed(stream, 1024), batch_size=8, drop_last=False)]
        )
        assert rows.sum() == sum(lengths) and rows.sum() >= 0.99 * rows.numel()
    endless = Stream(lambda: ([1] * length for length in itertools.cycle(lengths)), steps_per_epoch=2)
    assert len(list(PartitionedLoader(Packed(endless, 1024), batch_size=2))) == 2


def test_budgeted_batches_are_mostly_real_tokens():
    lengths = log_normal(10_000).tolist()
    batches = list(PartitionedLoader(Bucketed(Stream(lengths), int, max_tokens=4096), collate_fn=list))
    assert sorted(flat(batches)) == sorted(lengths) and max(len(batch) * max(batch) for batch in batches) <= 4096
    assert sum(lengths) >= 0.85 * 4096 * len(batches)


@pytest.mark.parametrize("form", ["stream", list, np.array, torch.tensor])
def test_two_lengths_are_padded_apart(form):
    pairs = list(zip(log_normal(5000).tolist(), log_normal(5000, 1).tolist(), strict=True))
    data, lengths = (Stream(pairs), tuple) if form == "stream" else (pairs, form(pairs))
    source = Bucketed(data, lengths, max_tokens=4096)
    batches = list(PartitionedLoader(source, collate_fn=np.array))
    costs = [len(batch) * batch.max(0).sum() for batch in batches]
    assert sorted(map(tuple, flat(batches))) == sorted(pairs) and max(costs) <= 4096
    assert (real := np.sum(pairs) / sum(costs)) > 0.8
    assert preview(source, world_size=1).epochs[0].padding == pytest.approx(1 - real)


class Stateful(IterableDataset):
    """Has a state of its own, as torchdata's streams do."""

    read = 0

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 2000:
            Stateful.read += 1
            self.place += 1
            yield self.place - 1
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.slow
@pytest.mark.parametrize(("data", "buffer"), [(lambda: Shuffling(2000), 50), (Stateful, 0)])
@pytest.mark.sweep(every=2)
def test_a_resume_transforms_only_from_its_window_on(data, buffer):
    transformed = []

    def make():
        stream = Stream(data(), transform=lambda n: transformed.append(n) or document(n), shuffle_buffer=buffer)
        return PartitionedLoader(Packed(stream, 16), batch_size=64, drop_last=False)

    loader, batches, states = make(), [], []
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    tails = {token for token in all_tokens(range(2000)) if token % 100 == 17}  # alone in a piece, one has no label
    assert sorted({*tokens_in(batches), *tails}) == all_tokens(range(2000)) and len(batches) > 20
    for step in (0, 4, 5, len(batches) - 4):
        (resumed := make()).load_state_dict(states[step])
        transformed.clear()
        Stateful.read = 0
        assert plain(resumed) == plain(batches[step + 1 :])
    assert len(transformed) < 800 and Stateful.read < 1000


def unseeded_lengths(number):
    return [number] * random.SystemRandom().randint(1, 9)


@pytest.mark.slow
def test_lengths_that_cannot_be_repeated_are_noticed():
    def make(**options):
        return PartitionedLoader(Packed(Stream(range(99), transform=unseeded_lengths), 16), batch_size=2, **options)

    stopped = make()
    list(itertools.islice(stopped, 3))
    (resumed := make()).load_state_dict(stopped.state_dict())
    with pytest.raises(ResumeError, match="of the stream is not the one that was read"):
        list(resumed)
    (resumed := make(on_data_change="warn")).load_state_dict(stopped.state_dict())
    with pytest.warns(PartitionWarning, match="may repeat some and miss others"):
        assert list(resumed)
    with pytest.raises(RankMismatchError, match="the same lengths"):
        list(make(num_workers=2))
    shards = Stream.from_shards([99], range, transform=unseeded_lengths)
    with pytest.raises(RankMismatchError, match="the same lengths"):
        list(PartitionedLoader(Packed(shards, 16), batch_size=2, num_workers=2))


@pytest.mark.parametrize("sizes", ["count", [700, 30, 0, 410]])
def test_counted_shards_have_a_length_and_new_neighbours(sizes):
    source = Packed(numbered_shards([700, 30, 0, 410], sizes=sizes, transform=tokens_of, shuffle_buffer=16), 24)
    loader = PartitionedLoader(source, batch_size=16, drop_last=False)
    length, epochs = len(loader), [list(loader), list(loader)]
    assert all(tokens_in(e) == all_tokens(ids_in([700, 30, 0, 410])) and len(e) == length for e in epochs)
    first, second = ({frozenset(row) for batch in e for row in batch["input_ids"].tolist()} for e in epochs)
    assert len(first & second) < len(first) / 2


def test_counts_that_would_not_hold_are_refused():
    varying = numbered_shards([99], sizes="count", transform=lambda n: [n] * random.randint(1, 9))
    with pytest.raises(StreamError, match=r"differ from pass to pass.*leave sizes out"):
        len(PartitionedLoader(Packed(varying, 16), batch_size=2))
    with pytest.raises(StreamError, match="sizes gives 98 samples for shard 0, but it holds more"):
        len(PartitionedLoader(Packed(numbered_shards([99], sizes=[98], transform=tokens_of), 16), batch_size=2))
    data = [[1] * 8] * 20
    loader = PartitionedLoader(Packed(Stream.from_shards([0], lambda _: data, sizes="count"), 16), batch_size=2)
    assert len(loader) == 5
    data += data
    with pytest.raises(StreamError, match="shard 0 made 10 rows or batches when it was counted"):
        list(loader)


def test_what_an_option_leaves_out_is_counted(caplog):
    stream, lengths = Stream(range(99), transform=tokens_of), lengths_of(range(99))
    long = [length for length in lengths if length > 16]
    batches = list(
        sized(PartitionedLoader, Packed(stream, 16, on_oversize="truncate"), mode="eval", batch_size=4, num_workers=1)
    )
    assert tokens_in(batches) == [token for token in all_tokens(range(99)) if token % 100 <= 16]
    assert f"has cut {sum(long) - 16 * len(long)} tokens from {len(long)} documents in this epoch" in caplog.text
    skipping = Bucketed(stream, len, max_tokens=16, on_oversize="skip")
    assert len(flat(sized(PartitionedLoader, skipping, collate_fn=list))) == 99 - len(long)
    assert f"has left out {len(long)} samples with {sum(long)} tokens in this epoch" in caplog.text
    assert sized(preview, skipping, world_size=1).epochs[0].dropped == len(long)
    ending_in_long = Bucketed(Stream([4] * 193 + [99] * 7), int, max_tokens=16, on_oversize="skip")
    assert len(flat(sized(PartitionedLoader, ending_in_long, collate_fn=list))) == 193
    assert "has left out 7 samples with 693 tokens in this epoch" in caplog.text
    with pytest.raises(ValueError, match="'isolate' keeps them"):
        sized(PartitionedLoader, skipping, mode="eval")
    isolating = Bucketed(stream, len, max_tokens=16, on_oversize="isolate")
    assert sorted(len(b[0]) for b in sized(PartitionedLoader, isolating, collate_fn=list) if len(b[0]) > 16) == sorted(
        long
    )
    for refusing in (Packed(stream, 16, on_oversize="raise"), Bucketed(stream, len, max_tokens=16)):
        with pytest.raises(StreamError, match=r"Record 3 of the stream has .*22.*, over max_.*=16"):
            list(sized(PartitionedLoader, refusing, batch_size=1))


@pytest.mark.parametrize("world_size", [2, 3, 5])
@pytest.mark.sweep(every=2)
def test_budgeted_batches_give_equal_steps_and_each_sample_once(world_size):
    for size in range(world_size, 60, 3):

        def steps(size=size, **options):
            source = Bucketed(Stream(range(size)), length_of, max_tokens=120)
            ranks = [list(loader) for loader in ranks_of(lambda: source, world_size, collate_fn=list, **options)]
            assert len(set(map(len, ranks))) == 1 and all(flat(ranks))
            assert max(len(batch) * max(lengths_of(batch)) for batch in flat(ranks)) <= 120
            return sorted(flat(flat(ranks)))

        assert steps(mode="eval") == list(range(size))
        trained = steps(drop_last=False)
        assert set(trained) == set(range(size)) and len(trained) < size + world_size


def test_preview_counts_the_samples_in_dropped_batches():
    for stream in (Stream(range(90)), numbered_shards([20, 30, 40], sizes="count")):
        epoch = preview(Bucketed(stream, length_of, max_tokens=100), world_size=5).epochs[0]
        assert epoch.dropped and epoch.samples + epoch.dropped == 90


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        (lambda n: 1 if n < 5 else -1, "has the length -1"),
        (lambda n: 1 if n < 5 else [1, 2, 3], r"has the length \[1, 2, 3\]"),
        (lambda n: 1 if n < 5 else 1.5, "has the length 1.5"),
        (lambda n: 1 if n < 5 else (1, 2), r"has the length \(1, 2\), and another has 1"),
        (lambda n: 1 // (n - 5) ** 2, "made lengths fail with ZeroDivisionError"),
    ],
)
def test_a_wrong_length_names_the_record(lengths, message):
    with pytest.raises(StreamError, match=f"Record 5 of shard 0 {message}"):
        list(PartitionedLoader(Bucketed(Stream.from_shards([9], range), lengths, max_tokens=8)))


def test_the_order_is_pinned():
    """Checkpoints store positions in it."""
    rows = Packed(numbered_shards([900], transform=tokens_of, shuffle_buffer=8), 32)
    batches = Bucketed(numbered_shards([900], shuffle_buffer=8), length_of, max_tokens=64)
    pairs = Bucketed(numbered_shards([900]), lambda n: (length_of(n), n % 9), max_tokens=64)
    last = list(PartitionedLoader(rows, batch_size=1, seed=1))[-1]["input_ids"][0]
    found = [(last[last % 100 == 1] // 100).tolist()]
    found += [list(PartitionedLoader(source, seed=1))[-1].tolist() for source in (batches, pairs)]
    assert [ids[:4] for ids in found] == [[714, 875, 898, 806], [840, 817, 794, 807], [766, 559, 812, 605]]
