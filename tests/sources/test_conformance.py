"""What every source guarantees. A new source adds itself to SOURCES, or to those of test_conformance_on_ranks.py."""

import itertools
import json
import pickle
from pathlib import Path

import pytest

from lightning_distpart import (
    Balanced,
    Bucketed,
    CustomSource,
    MultiTask,
    Packed,
    PartitionedLoader,
    Rebalance,
    Stream,
    Uniform,
    Weighted,
    testing,
)
from tests.documents import Documents, document, length_of, lengths_of
from tests.streams import Shuffling, noisy
from tests.sweeps import slow_except
from tests.toys import Noisy, flat, ids_of, joined, sized


class Strided(CustomSource):
    def order(self, seed, epoch):
        return lambda positions: (positions * 7 + seed + epoch) % len(self.dataset)


SIZE = 53
SOURCES = {
    "uniform": Uniform,
    "unshuffled": lambda data: Uniform(data, shuffle=False),
    "several passes": lambda data: Uniform(data, num_samples=2 * len(data) + 1),
    "weighted": lambda data: Weighted(data, [index % 4 for index in range(len(data))]),
    "weighted once": lambda data: Weighted(data, range(1, len(data) + 1), replacement=False),
    "balanced": lambda data: Balanced(data, [min(index % 7, 2) for index in range(len(data))]),
    "custom": Strided,
}
FIXTURES = Path(__file__).parent.parent / "fixtures"
PINNED = json.loads((FIXTURES / "orders.json").read_text())


@pytest.fixture(params=SOURCES)
def name(request):
    return request.param


def loaders(name, world_size, **options):
    options = {"global_batch_size": 12, "seed": 5} | options
    return [
        PartitionedLoader(SOURCES[name](Noisy(SIZE)), rank=r, world_size=world_size, **options)
        for r in range(world_size)
    ]


def one_pass(ranks, steps=None):
    """The global batches, with each sample's random draws."""
    return joined([[batch.tolist() for batch in itertools.islice(loader, steps)] for loader in ranks])


@pytest.mark.parametrize(("world_size", "workers"), slow_except([(2, 0), (3, 1), (1, 2), (12, 0)], (2, 0), (1, 2)))
def test_same_global_batches_on_any_layout(name, world_size, workers):
    alone, ranks = loaders(name, 1), loaders(name, world_size, num_workers=workers)
    for _ in range(2):
        batches = one_pass(ranks)
        assert batches == one_pass(alone)
        assert {len(loader) for loader in ranks} == {len(batches)}


def test_ranks_take_disjoint_positions_that_cover_the_epoch(name):
    ranks = loaders(name, 2, drop_last=False)
    samples = flat(one_pass(ranks))
    # The draws are a function of the position, so they tell positions apart where indices repeat.
    assert len({tuple(sample) for sample in samples}) == len(samples) == ranks[0].source.num_samples
    if name in ("uniform", "unshuffled", "weighted once"):
        assert sorted(sample[0] for sample in samples) == list(range(SIZE))


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.sweep(every=5)
def test_restore_at_every_step(name, world_size, drop_last):
    unbroken = loaders(name, world_size, drop_last=drop_last)
    _, second, third = (one_pass(unbroken) for _ in range(3))
    for step in range(len(second) + 1):
        stopped, resumed = loaders(name, 2, drop_last=drop_last), loaders(name, world_size, drop_last=drop_last)
        one_pass(stopped)
        one_pass(stopped, step)
        assert stopped[0].state_dict() == stopped[1].state_dict()
        for loader in resumed:
            loader.load_state_dict(json.loads(json.dumps(stopped[0].state_dict())))
        assert one_pass(resumed) == second[step:]
        assert sum(len(loader.dataset.loaded) for loader in resumed) == len(flat(second[step:]))
        assert one_pass(resumed) == third


@pytest.mark.parametrize("name", slow_except(SOURCES, "uniform", "balanced"))
def test_another_global_batch_goes_on_with_the_same_samples(name):
    stopped, resumed = loaders(name, 2), loaders(name, 1, global_batch_size=5, drop_last=False, num_workers=1)
    before = one_pass(stopped, 2)
    resumed[0].load_state_dict(stopped[0].state_dict())
    assert flat(before + one_pass(resumed)) == flat(one_pass(loaders(name, 1, drop_last=False)))


def test_a_pickled_loader_goes_on_alike(name):
    ranks = loaders(name, 2)
    one_pass(ranks)
    assert one_pass(pickle.loads(pickle.dumps(ranks))) == one_pass(ranks)


@pytest.mark.parametrize("size", [20, 5000])
def test_the_order_is_pinned(name, size):
    """Checkpoints store positions in these orders. A failure here means that saved runs would resume wrongly."""
    loader = PartitionedLoader(SOURCES[name](range(size)), batch_size=20, seed=1)
    loader.set_epoch(3)
    assert ids_of(list(loader)[-1]) == PINNED[f"{name}, {size}"]["last batch"]
    assert loader.state_dict()["data"] == PINNED[f"{name}, {size}"]["data"]


@pytest.mark.parametrize("name", slow_except(SOURCES, "weighted", "custom"))
def test_the_suite_that_users_run(name):
    testing.assert_source_conforms(lambda: SOURCES[name](Noisy(SIZE)))


STREAMS = {
    "stream": lambda size: Stream(Shuffling(size), transform=noisy, shuffle_buffer=8),
    "stream with steps": lambda size: Stream(Shuffling(size), transform=noisy, steps_per_epoch=3),
    "rebalanced": lambda size: Stream(range(size), rebalance=Rebalance(is_rare, method="over"), shuffle_buffer=8),
    "packed": lambda size: Packed(Stream(Shuffling(size), transform=document, shuffle_buffer=8), 16),
    "packed with steps": lambda size: Packed(Stream(range(size), transform=document, steps_per_epoch=3), 16),
    "bucketed": lambda size: Bucketed(Stream(Shuffling(size), transform=noisy), length_of, max_tokens=120),
}


def is_rare(number):
    return number % 5 == 0


@pytest.mark.parametrize("name", slow_except(STREAMS, "stream", "packed"))
def test_streams_conform(name):
    testing.assert_source_conforms(lambda: STREAMS[name](SIZE))


def test_packed_rows_conform():
    testing.assert_source_conforms(lambda: Packed(Documents(SIZE), 16, lengths=lengths_of(range(SIZE))))


def saved_feeds():
    shards = {"shuffle_buffer": 8, "transform": noisy}
    return {
        "stream": Stream(range(60), rebalance=Rebalance(is_rare, method="hybrid"), **shards),
        "tasks": MultiTask({"a": Noisy(30), "b": Stream(range(9), **shards)}, weights=[2, 1], steps_per_epoch=6),
        "mixed": MultiTask(
            {"a": Noisy(30), "b": Stream(range(9), **shards)}, weights=[2, 1], steps_per_epoch=6, mix="sample"
        ),
        "bucketed": Bucketed(Noisy(30), [20 + index % 7 for index in range(30)], max_tokens=100),
        "shards": Stream.from_shards([9, 14, 3, 11, 7, 16], range, **shards),
        "sized shards": Stream.from_shards([9, 14, 3, 11, 7, 16], range, sizes=[9, 14, 3, 11, 7, 16], **shards),
    }


@pytest.mark.parametrize("name", saved_feeds())
def test_a_feeds_version_1_state_goes_on_with_the_same_samples(name):
    saved = json.loads((FIXTURES / "feeds_v1.json").read_text())[name]
    loader = sized(PartitionedLoader, saved_feeds()[name], batch_size=10, num_workers=2)
    loader.load_state_dict(saved["state"])
    batches = [batch["batch"] if isinstance(batch, dict) else batch for batch in loader]
    assert [ids_of(batch) for batch in batches] == saved["continuation"]
    assert batches[0][0, 3] == saved["first draw"]
