"""A resume checks itself, follows a changed list of shards, and uses a stream's own state."""

import io
import itertools
import json
import random
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from lightning_distpart import (
    MultiTask,
    PartitionedDataModule,
    PartitionedLoader,
    PartitionWarning,
    RankMismatchError,
    Rebalance,
    ResumeError,
    Stream,
    StreamError,
)
from lightning_distpart.sources.libraries.digests import sample_digest
from lightning_distpart.sources.stream.shard_list import list_shards
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import count_read, ids_in, numbered_shards, numbers, reads, sweep
from tests.toys import fit, flat, ids_of


def samples_of(batch):
    if not isinstance(batch, dict):
        return ids_of(batch)
    tasks = batch["task"] if isinstance(batch["task"], list) else itertools.repeat(batch["task"])
    return list(zip(tasks, ids_of(batch["batch"]), strict=False))


def run(make, state=None, steps=None, world_size=1, **options):
    """Return the samples of all ranks in so many steps, and the state after them."""

    def job(rank):
        loader = PartitionedLoader(make(), **{"batch_size": 4} | options)
        if state is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The data has changed")
                loader.load_state_dict(state)
        batches = loader if steps is None else itertools.islice(flat_epochs(loader), steps)
        return flat(map(samples_of, batches)), json.loads(json.dumps(loader.state_dict()))

    results = [job(0)] if world_size == 1 else run_ranks(world_size, job)
    return flat(samples for samples, _ in results), results[0][1]


def as_version_1(state):
    """Return the state as the first release would have saved it: without fingerprints or a list of the shards."""

    def old(place):
        if "tasks" in place:
            return {
                **place,
                "tasks": {name: {**task, "place": old(task["place"])} for name, task in place["tasks"].items()},
            }
        if not place["batch_size"]:
            return {"pass": place["pass"], "offset": place["devices"][0]["queues"][0][0][2], "position": place["count"]}
        ranks = [
            {"lap": 0, "turn": one["turn"], "lanes": [[piece[:-1] for piece in queue] for queue in one["queues"]]}
            for one in place["devices"]
        ]
        return {"pass": place["pass"], "batch_size": place["batch_size"], "by_sample": False, "ranks": ranks}

    return {**state, "version": 1, "shards": {}, "location": old(state["location"])}


def flat_epochs(loader):
    while True:
        yield from loader


def of_task(name, samples):
    return [number for task, number in samples if task == name]


@pytest.mark.parametrize("mix", ["step", "sample"])
@sweep(("steps", "policy"), [(7, "warn"), (10, "raise"), (7, "restart")], quick=[0])
def test_a_shard_added_to_one_task_sends_no_task_back(mix, steps, policy):
    def mixture(count):
        tasks = {"a": numbered_shards([40] * count, shuffle_buffer=16), "b": numbered_shards([40] * 4)}
        return MultiTask(tasks, weights=[1, 1], steps_per_epoch=10, mix=mix)

    before, state = run(lambda: mixture(3), steps=steps, world_size=2)
    after, _ = run(lambda: mixture(4), state, steps=16, world_size=2, on_data_change=policy)
    assert len(set(before + after)) == len(before + after)
    assert any(number >= 3000 for number in of_task("a", run(lambda: mixture(4), state, 80, on_data_change=policy)[0]))


@pytest.mark.parametrize("sized", [False, True])
@sweep("seed", range(3), quick=[0])
def test_what_is_left_of_a_pass_follows_the_list_through_two_restarts(sized, seed):
    chance, shards, seen, state = random.Random(seed), [(number, 9 + number) for number in range(6)], [], None

    def make():
        return Stream.from_shards(
            shards, numbers, sizes=[size for _, size in shards] if sized else None, shuffle_buffer=8
        )

    options = {"on_data_change": "warn", "drop_last": False, "seed": seed}
    for restart, steps in enumerate([3, 4, None]):
        more, state = run(make, state, steps, num_workers=restart, **options)
        assert {number // 1000 for number in more} <= {number for number, _ in shards}
        seen, wanted = seen + more, flat(map(numbers, shards))
        shards = [*chance.sample(shards, 5), (10 + restart, 7)]
    assert len(set(seen)) == len(seen) and set(wanted) <= set(seen)


def test_a_log_line_says_what_has_changed(caplog):
    _, state = run(lambda: numbered_shards([8] * 3), steps=1)
    run(lambda: Stream.from_shards([(0, 8), (5, 8), (6, 8)], numbers), state, on_data_change="warn")
    assert "2 of the 3 shards are new, and 2 of the saved ones are gone" in caplog.text


def test_a_days_shards_can_have_the_names_of_the_day_before():
    def make(*days):
        paths = [f"/data/{day}/part-{part}" for day in days for part in range(2)]
        return Stream.from_shards(paths, lambda path: numbers((int(path[6]) * 2 + int(path[-1]), 8)))

    before, state = run(lambda: make(1), steps=3)
    assert sorted(before + run(lambda: make(0, 1), state, on_data_change="warn")[0]) == ids_in([8] * 4)


SHAPES = {
    "tuples": (lambda number, folder: (f"{folder}/all.tar", number), lambda shard: shard[1]),
    "dicts": (lambda number, folder: {"file": Path(folder, "all.tar"), "part": number}, lambda shard: shard["part"]),
    "ints": (lambda number, folder: number, int),
    "folders": (lambda number, folder: (f"{folder}/{number}/all.tar",), lambda shard: int(Path(shard[0]).parent.name)),
}


def shaped(name, order, folder="/here"):
    make, number_of = SHAPES[name]
    return Stream.from_shards([make(number, folder) for number in order], lambda shard: numbers((number_of(shard), 24)))


@sweep("name", SHAPES, quick=[0])
def test_shards_are_known_by_what_they_are(name):
    before, state = run(lambda: shaped(name, range(6)), steps=15)
    assert sorted(before + run(lambda: shaped(name, range(6), "/moved"), state)[0]) == ids_in([24] * 6)
    with pytest.raises(ResumeError, match="listed in another order"):
        run(lambda: shaped(name, range(6)[::-1]), state)
    after, _ = run(lambda: shaped(name, range(6)[::-1]), state, on_data_change="warn")
    assert sorted(before + after) == ids_in([24] * 6)


def test_ranks_compare_what_the_shards_are_but_not_their_folder():
    def job(rank, order):
        return len(fit(PartitionedDataModule(shaped("folders", order, f"/rank{rank}"), batch_size=12)).trained)

    assert run_ranks(2, lambda rank: job(rank, [0, 1])) == [2, 2]
    errors = errors_on_ranks(2, lambda rank: job(rank, [rank, 1 - rank]))
    assert all(isinstance(error, RankMismatchError) for error in errors)


def test_a_version_1_state_restarts_the_changed_task_alone():
    def mixture(count):
        tasks = {"a": numbered_shards([40] * count), "b": numbered_shards([40] * 4)}
        return MultiTask(tasks, weights=[1, 1], steps_per_epoch=10)

    before, state = run(lambda: mixture(3), steps=7)
    loader = PartitionedLoader(mixture(4), batch_size=4, on_data_change="warn")
    with pytest.warns(PartitionWarning, match="The task 'a' starts again from its beginning"):
        loader.load_state_dict(as_version_1(state))
    after = flat(map(samples_of, itertools.islice(flat_epochs(loader), 13)))
    assert len(set(of_task("b", before + after))) == 40


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.Random().sample(range(400), 400))


class ShufflesByItsCount(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(40), 40))


UNREPEATABLE = {
    "plain": lambda: Stream(Unseeded()),
    "carried": lambda: Stream(ShufflesByItsCount()),
    "buffered": lambda: Stream(Unseeded(), shuffle_buffer=16, steps_per_epoch=13),
    "presplit": lambda: Stream(Unseeded(), presplit=True),
    "shards": lambda: Stream.from_shards(range(3), lambda _: Unseeded(), shuffle_buffer=8),
    "task": lambda: MultiTask({"a": Stream(Unseeded())}, weights=[1], steps_per_epoch=50),
    "mixed": lambda: MultiTask({"a": Stream(Unseeded())}, weights=[1], steps_per_epoch=50, mix="sample"),
}


@sweep("name", UNREPEATABLE, quick=[0])
def test_a_stream_that_reads_back_differently_is_refused(name):
    # One fingerprint in 400 is the same by chance, so one of two tries must notice.
    states = [run(UNREPEATABLE[name], steps=13)[1] for _ in range(2)]
    with pytest.raises(ResumeError, match=r"not the one that was read.*unseeded generator.*on_data_change='warn'"):
        [run(UNREPEATABLE[name], state, 2) for state in states]
    with pytest.warns(PartitionWarning, match="not the one that was read"):
        [run(UNREPEATABLE[name], state, 2, on_data_change="warn") for state in states]
    assert len(run(UNREPEATABLE[name], as_version_1(states[0]), 2)[0]) == 8


def test_a_shard_that_has_changed_on_one_rank_ends_every_rank():
    def make(missing):
        return Stream.from_shards([0, 1], lambda n: (i for i in numbers((n, 40)) if i != missing))

    def job(rank):
        (loader := PartitionedLoader(make(1006), batch_size=4, num_workers=1)).load_state_dict(state)
        list(loader)

    _, state = run(lambda: make(None), steps=3, world_size=2)
    assert all(type(e) is ResumeError and "shard 1" in str(e) for e in errors_on_ranks(2, job, timeout=30))


class Resumable(IterableDataset):
    """As in torchdata's manual: a loaded state holds for the next pass alone."""

    size, done, first = 2000, 0, 0

    def __iter__(self):
        while self.done < self.size:
            count_read()
            self.done += 1
            yield self.first + self.done - 1
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class OwnShare(Resumable):
    def __init__(self):
        self.first = 10**4 * dist.get_rank()


class StatefulIterator(IterableDataset):
    class Iterator(Resumable):
        def __next__(self):
            return next(vars(self).setdefault("numbers", super().__iter__()))

    def __iter__(self):
        return self.Iterator()


class KeepsItsLoadedStart(Resumable):
    start = 0

    def __iter__(self):
        for number in range(self.start, self.size):
            count_read()
            self.done = number + 1
            yield number

    def load_state_dict(self, state):
        self.start = state["done"]


class Wraps(IterableDataset):
    def __init__(self):
        self.inner = KeepsItsLoadedStart()

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class CountsItsPasses(Resumable):
    def __iter__(self):
        yield from super().__iter__()
        self.first += 10**4


class OffByOne(Resumable):
    def __iter__(self):
        while self.done < self.size:
            count_read()
            yield self.done
            self.done += 1
        self.done = 0


class DrawsAtRandom(Resumable):
    def __iter__(self):
        return (number for number in super().__iter__() if random.random() < 0.99)


class NotPlain(Resumable):
    def state_dict(self):
        return {"done": self.done, "path": Path()}


def mixed(stream):
    return MultiTask({"a": stream}, weights=[1], steps_per_epoch=100, mix="sample")


@sweep(
    ("make", "is_used", "options"),
    [
        (Resumable, True, {}),
        (Resumable, True, {"num_workers": 2}),
        (StatefulIterator, True, {}),
        (KeepsItsLoadedStart, None, {}),  # used, but the next pass must read the last one
        (Wraps, None, {}),
        (CountsItsPasses, None, {}),
        (lambda: mixed(Stream(Resumable())), True, {}),
        (lambda: Stream(OwnShare(), presplit=True), True, {"world_size": 2}),
        (OffByOne, False, {}),
        (DrawsAtRandom, False, {}),
        (NotPlain, False, {}),
        (lambda: Stream(Resumable(), shuffle_buffer=8), False, {}),
    ],
    quick=[0, 8],
)
def test_a_streams_own_state_is_used_where_it_gives_the_same_batches(make, is_used, options):
    options = {"batch_size": 20, **options}
    readers = options.get("world_size", 1) * options.get("num_workers", 1)
    unbroken, _ = run(make, steps=110, **options)
    before, state = run(make, steps=90, **options)
    torch.save(state, saved := io.BytesIO())
    reads()
    after, _ = run(make, torch.load(io.BytesIO(saved.getvalue()), weights_only=True), 20, **options)
    assert Counter(before + after) == Counter(unbroken) and (readers > 1 or before + after == unbroken)
    assert is_used in (None, reads() < 1500 * readers)


def test_a_transform_that_changes_rows_in_place_does_not_change_the_stream():
    def tokenized(row):
        row["ids"] = [row["n"]]
        return row["ids"][0]

    def make():
        return Stream([{"n": number} for number in range(16)], transform=tokenized)

    assert run(make, run(make, steps=6)[1])[0] == list(range(8, 16))


def test_shards_that_cannot_be_told_apart_give_a_warning_and_are_never_matched():
    def make(count):
        return Stream.from_shards([lambda n=n: numbers((n, 8)) for n in range(count)], lambda shard: shard())

    with pytest.warns(PartitionWarning, match="cannot be told apart"):
        _, state = run(lambda: make(2), steps=2)
        assert sorted(run(lambda: make(3), state, on_data_change="warn")[0]) == ids_in([8] * 3)
    _, state = run(lambda: Stream.from_shards([partial(range, 8), partial(range, 9)], lambda shard: shard()), steps=2)
    with pytest.raises(ResumeError, match="another order"):
        run(lambda: Stream.from_shards([partial(range, 9), partial(range, 8)], lambda shard: shard()), state)


def test_files_of_one_name_that_have_moved_and_changed_are_not_matched():
    def make(root, days):
        return Stream.from_shards([f"{root}/{day}/part" for day in days], lambda path: numbers((int(path[3]), 8)))

    loader = PartitionedLoader(make("/b", [1, 2]), batch_size=4, on_data_change="warn")
    with pytest.warns(PartitionWarning, match="Epoch 0 starts again"):
        loader.load_state_dict(run(lambda: make("/a", [0, 1]), steps=2)[1])


def test_a_position_without_its_location_is_damaged():
    _, state = run(lambda: Stream(range(40)), steps=3)
    with pytest.raises(ResumeError, match="at step 3 of its epoch, but 'location' is None"):
        run(lambda: Stream(range(40)), {**state, "location": None})


def fails_at_57(number):
    return 1 / (number - 57)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stream.from_shards([200], range, transform=fails_at_57, shuffle_buffer=1000), "record 57 of shard 0"),
        (lambda: Stream(range(200), transform=fails_at_57, shuffle_buffer=1000), "record 57 of the stream"),
        (lambda: Stream(range(999), transform=fails_at_57, shuffle_buffer=16), "record 57 of the stream"),
        (
            lambda: Stream(
                range(200), transform=fails_at_57, shuffle_buffer=16, rebalance=Rebalance(bool, method="over")
            ),
            "record 57 of the stream",
        ),
        (lambda: mixed(Stream.from_shards([9, 99], range, transform=fails_at_57)), "record 57 of shard 1"),
        (
            lambda: Stream.from_shards([200], lambda size: map(fails_at_57, range(size)), shuffle_buffer=1000),
            "shard 0 failed with ZeroDivisionError, at record 57",
        ),
    ],
)
def test_a_corrupt_record_is_named_by_its_place_in_the_shard(make, message):
    with pytest.raises(StreamError, match=message):
        run(make)


def test_the_digests_in_a_saved_state_are_pinned():
    """A change here would make every saved stream look as if its data had changed."""
    samples = [7, "seven", {"b": 1, "a": "x"}, {"x": torch.arange(3), "__url__": "/here"}, (1.5, [2, 3]), b"raw"]
    shards = ["/data/part-0", ("/data/part-1", 5), {"file": Path("/data/part-2")}, 3]
    found = {"samples": list(map(sample_digest, samples)), **list_shards(shards).to_dict()}
    assert found == json.loads((Path(__file__).parents[2] / "fixtures" / "digests_v2.json").read_text())
