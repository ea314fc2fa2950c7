"""Generators that a dataset, a transform or a collate_fn owns or uses are seeded like the global ones."""

import random
import sys
import types
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

from lightning_distpart import PartitionedLoader, Stream
from tests.seeding.stand_ins import AlbumentationsCompose, Draw
from tests.sweeps import slow_except
from tests.toys import flat

KINDS = {
    "default_rng": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "Random": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "Albumentations": lambda seed: AlbumentationsCompose([Draw()], seed),
}
GLOBAL = None
settings = sys.modules["settings"] = types.ModuleType("settings")


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, dtype=torch.float64).item()
    return generator([])[0] if callable(generator) else generator.random()


class Drawing(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return draw(self.generator())


class InAttribute(Drawing):
    def __init__(self, generator):
        self.own = generator

    def generator(self):
        return self.own


class InSlot:
    __slots__ = ("own",)
    __init__, generator = InAttribute.__init__, InAttribute.generator
    __len__, __getitem__ = Drawing.__len__, Drawing.__getitem__


class InLargeDict(Drawing):
    def __init__(self, generator):
        self.options = {**dict.fromkeys(range(500), "data"), "last": generator}

    def generator(self):
        return self.options["last"]


def in_class(generator):
    return type("InClass", (InAttribute,), {"own": generator, "__init__": Drawing.__init__})()


class InGlobal(Drawing):
    def __init__(self, generator):
        global GLOBAL
        GLOBAL = generator

    def generator(self):
        return GLOBAL


class InModule(Drawing):
    def __init__(self, generator):
        settings.augment = generator

    @staticmethod
    def generator():
        return settings.augment


class InStream(IterableDataset):
    def __init__(self, generator):
        self.own = generator

    def __iter__(self):
        return (draw(self.own) for _ in range(32))


def in_shards(generator):
    return Stream.from_shards(range(4), lambda shard: (draw(generator) for _ in range(8)), shuffle_buffer=8)


PLACES = {
    "an attribute": InAttribute,
    "a slot": InSlot,
    "a large dict": InLargeDict,
    "a class attribute": in_class,
    "a global that a helper names": InGlobal,
    "a module": InModule,
    "an IterableDataset": InStream,
    "a presplit stream": lambda generator: Stream(InStream(generator), presplit=True),
    "shards": in_shards,
    "a transform": lambda generator: Stream(range(32), transform=lambda number: draw(generator)),
}


def epochs_of(source, count=3, **options):
    loader = PartitionedLoader(source, batch_size=4, **options)
    return [flat(batch.tolist() for batch in loader) for _ in range(count)]


def assert_seeded(make):
    epochs = epochs_of(make())
    assert len(set(flat(epochs))) == 96
    assert list(map(sorted, epochs_of(make(), num_workers=2))) == list(map(sorted, epochs))
    stopped = PartitionedLoader(make(), batch_size=4)
    list(stopped)
    head = flat(batch.tolist() for batch in islice(stopped, 3))
    resumed = PartitionedLoader(make(), batch_size=4)
    resumed.load_state_dict(stopped.state_dict())
    assert head + flat(batch.tolist() for batch in resumed) == epochs[1]


@pytest.mark.parametrize("kind", slow_except(KINDS, "RandomState", "torch"))
def test_each_kind_gives_new_draws_that_are_the_same_with_workers_and_after_a_resume(kind):
    assert_seeded(lambda: InAttribute(KINDS[kind](0)))


@pytest.mark.parametrize("kind", slow_except(["default_rng", "Albumentations"], "default_rng"))
@pytest.mark.parametrize("place", slow_except(PLACES, "an IterableDataset", "shards"))
def test_so_it_does_in_each_place(place, kind):
    assert_seeded(lambda: PLACES[place](KINDS[kind](0)))


@pytest.mark.parametrize("place", PLACES)
def test_a_generator_is_found_in_each_place(place):
    first, again = (epochs_of(PLACES[place](np.random.default_rng(seed)), 1) for seed in (0, 1))
    assert (first == again) == (place != "a presplit stream")  # whose ranks may have been seeded apart


@pytest.mark.slow
def test_a_generator_for_each_sample_is_seeded():
    class OneForEach(Drawing):
        def __init__(self):
            self.generators = [np.random.default_rng(seed) for seed in range(200)]

        def __getitem__(self, index):
            return draw(self.generators[6 * index])

    assert_seeded(OneForEach)


def test_a_collate_fns_generator_is_seeded():
    def epochs(**options):
        uniform = np.random.default_rng(0).uniform
        return epochs_of(range(32), collate_fn=lambda samples: uniform(size=len(samples)), **options)

    assert len(set(flat(epochs()))) == 96 and epochs(num_workers=2) == epochs()


@pytest.mark.parametrize("kind", KINDS)
def test_those_with_equal_seeds_stay_in_step_and_others_apart(kind):
    class Three(Drawing):
        def __init__(self):
            self.generators = [KINDS[kind](seed) for seed in (5, 5, 6)]

        def __getitem__(self, index):
            return np.array(list(map(draw, self.generators)))

    image, mask, other = zip(*flat(epochs_of(Three())), strict=True)
    assert image == mask and len({*image, *other}) == 2 * 96


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "Albumentations"])
@pytest.mark.parametrize("place", [InAttribute, InStream])
def test_the_user_finds_a_generator_as_it_was(kind, place):
    batches = iter(PartitionedLoader(place(generator := KINDS[kind](0)), batch_size=4))
    next(batches)
    assert draw(generator) == draw(KINDS[kind](0))


def test_presplit_ranks_whose_generators_were_seeded_apart_stay_apart():
    def share(rank, seed, jumps=0):
        source = Stream(InStream(np.random.Generator(np.random.PCG64(seed).jumped(jumps))), presplit=True)
        return epochs_of(source, 1, mode="eval", rank=rank, world_size=2)

    assert share(0, 7) == share(1, 7) != share(1, 8) and share(0, 7) != share(1, 7, jumps=1)


@pytest.mark.slow
def test_a_hugging_face_shuffle_inside_a_stream_keeps_choosing_the_same_rows():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"id": range(40)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=8)
    held_out = [row["id"] for row in rows.take(8)]
    epochs = epochs_of(Stream(partial(lambda rest: (row["id"] for row in rest), rows.skip(8))))
    assert all(sorted([*epoch, *held_out]) == list(range(40)) for epoch in epochs)
