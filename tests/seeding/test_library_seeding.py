"""Transforms that own their generators. tests/ecosystem/test_transforms.py has the real libraries."""

import sys
import types
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_distpart import (
    Bucketed,
    MultiTask,
    PartitionedDataModule,
    PartitionedLoader,
    Scattered,
    Stream,
)
from tests.ranks import run_ranks
from tests.seeding.stand_ins import (
    AlbumentationsCompose,
    ArrayDataset,
    Draw,
    MonaiCompose,
    Noise,
    RandDraw,
    RandNoise,
    Randomizable,
)
from tests.seeding.test_seeding import RecordsDraws
from tests.sweeps import slow_except
from tests.toys import Noisy, fit, flat, joined, sized


@pytest.fixture(autouse=True)
def _libraries_are_imported(monkeypatch):
    for name in ("monai", "albumentations"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))


def monai(seed=None):
    return MonaiCompose([RandDraw(), MonaiCompose([RandDraw(), RandDraw()])], seed)


def albumentations(seed=None):
    return AlbumentationsCompose([Draw(), AlbumentationsCompose([Draw(), Draw()])], seed)


both_libraries = pytest.mark.parametrize("pipeline", [monai, albumentations])


class Augmented(Dataset):
    """Gives its index, and then its transforms' draws."""

    def __init__(self, *transforms, size=12):
        self.transforms, self.size = transforms, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.array([index, *flat(transform([]) for transform in self.transforms)])


class BuiltAtFirstRead(Augmented):
    def __init__(self, make, size=12):
        super().__init__(size=size)
        self.make = make

    def __getitem__(self, index):
        self.transforms = self.transforms or [self.make()]
        return super().__getitem__(index)


class RebuiltEachEpoch(BuiltAtFirstRead):
    def set_epoch(self, epoch):
        self.transforms = [self.make()]


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


class HasOneTransform(Augmented):
    def __getitem__(self, index):
        return np.array(self.transform([index]))


def closure(pipeline):
    return lambda draws: pipeline(draws)


def of_number(pipeline, number):
    return np.array(pipeline([number]))


def rows_of(batch):
    return (batch["batch"] if isinstance(batch, dict) else batch).tolist()


def epochs_of(source, count=2, **options):
    loader = sized(PartitionedLoader, source, **{"batch_size": 4} | options)
    return [flat(map(rows_of, loader)) for _ in range(count)]


def assert_all_differ(epochs):
    draws = [draw for row in flat(epochs) for draw in row[1:]]
    assert draws and len(set(draws)) == len(draws)


def tasks(pipeline):
    return {"indexed": Augmented(pipeline()), "stream": Stream(range(12), transform=partial(of_number, pipeline()))}


SOURCES = {
    "dataset": lambda pipeline: Augmented(pipeline()),
    "seeded": lambda pipeline: Augmented(pipeline(137)),
    "two pipelines": lambda pipeline: Augmented(pipeline(), pipeline()),
    "closure": lambda pipeline: Augmented(closure(pipeline())),
    "inside another's function": lambda pipeline: Augmented(MonaiCompose([RandDraw(), closure(pipeline())])),
    "subset": lambda pipeline: Subset(Augmented(pipeline()), range(1, 9)),
    "many parts": lambda pipeline: Subset(
        ConcatDataset([Subset(Augmented(pipeline(0)), [3]) for _ in range(120)]), range(-12, 0)
    ),
    "wrapped parts": lambda pipeline: Wrapper(
        Subset(ConcatDataset([Augmented(size=1)] * 120 + [Augmented(pipeline())]), range(120, 132))
    ),
    "built at the first read": BuiltAtFirstRead,
    "parts built at the first read": lambda pipeline: ConcatDataset([BuiltAtFirstRead(pipeline, 3) for _ in range(4)]),
    "rebuilt in each epoch": RebuiltEachEpoch,
    "Bucketed": lambda pipeline: Bucketed(Augmented(pipeline()), [1, 2] * 6, max_tokens=4),
    "Stream": lambda pipeline: Stream(range(12), transform=partial(of_number, pipeline())),
    "shards": lambda pipeline: Stream.from_shards([12], range, transform=partial(of_number, pipeline())),
    "Scattered": lambda pipeline: Scattered(lambda: range(12), transform=partial(of_number, pipeline())),
    "tasks by step": lambda pipeline: MultiTask(tasks(pipeline), weights=[1, 1], steps_per_epoch=4),
    "tasks by sample": lambda pipeline: MultiTask(tasks(pipeline), weights=[1, 1], steps_per_epoch=4, mix="sample"),
}


@both_libraries
@pytest.mark.parametrize("name", slow_except(SOURCES, "dataset", "parts built at the first read", "Stream"))
def test_draws_are_fresh_and_the_same_with_workers_and_after_a_resume(name, pipeline):
    make = partial(SOURCES[name], pipeline)
    epochs = epochs_of(make())
    assert_all_differ(epochs)
    with_workers = epochs_of(make(), num_workers=2, persistent_workers=True)
    assert list(map(sorted, with_workers)) == list(map(sorted, epochs))  # workers read shards in another order
    stopped, resumed = sized(PartitionedLoader, make(), batch_size=4), sized(PartitionedLoader, make(), batch_size=4)
    list(stopped)
    head = flat(map(rows_of, islice(stopped, 1)))
    resumed.load_state_dict(stopped.state_dict())
    assert head + flat(map(rows_of, resumed)) == epochs[1]


@pytest.mark.slow
def test_draws_are_the_same_on_any_number_of_ranks():
    def job(rank):
        data = PartitionedDataModule(Augmented(monai(rank), albumentations()), global_batch_size=4)
        return fit(data, RecordsDraws(), max_epochs=2).trained

    assert joined(run_ranks(2, job)) == joined(run_ranks(1, job))


@both_libraries
def test_a_collate_fn_is_seeded(pipeline):
    def run(source):
        transform = pipeline()
        return epochs_of(source, collate_fn=lambda numbers: torch.tensor([transform([n]) for n in numbers]))

    for source in (range(12), Stream(range(12))):
        assert_all_differ(run(source))
        assert run(source) == run(source)


@both_libraries
@pytest.mark.parametrize("source", [lambda data: data, lambda data: MultiTask({"a": data}, steps_per_epoch=1)])
def test_a_transform_may_be_switched_on_and_replaced_between_epochs(pipeline, source):
    def run():
        loader, epochs = PartitionedLoader(source(dataset := HasOneTransform(size=40)), batch_size=4), []
        for dataset.transform in (list, pipeline(), pipeline()):
            epochs.append(flat(map(rows_of, loader)))
        return epochs

    assert_all_differ(run())
    assert run() == run()


def test_a_library_may_be_imported_by_the_first_read():
    def import_and_build():
        sys.modules["monai"] = types.ModuleType("monai")
        return monai()

    del sys.modules["monai"], sys.modules["albumentations"]
    assert epochs_of(BuiltAtFirstRead(import_and_build)) == epochs_of(Augmented(monai()))


def test_transforms_that_share_monais_default_generator_are_not_tied():
    epochs = epochs_of(Augmented(RandDraw(), RandDraw()))
    assert_all_differ(epochs)
    assert epochs == epochs_of(Augmented(RandDraw(), RandDraw()), num_workers=1)


TIED = {
    "MONAI": lambda: Augmented(MonaiCompose([RandDraw(), RandNoise()], 5), MonaiCompose([RandDraw()], 5)),
    "ArrayDataset": lambda: ArrayDataset(12, MonaiCompose([RandDraw(), RandNoise()]), MonaiCompose([RandDraw()])),
    "Albumentations": lambda: Augmented(
        AlbumentationsCompose([Draw(), Noise()], 5), AlbumentationsCompose([Noise(), Noise(), Draw()], 5)
    ),
}


@pytest.mark.parametrize("name", TIED)
def test_an_image_and_its_mask_stay_in_step(name):
    dataset = TIED[name]()
    dataset[0]  # a look at the data first does not untie them
    epochs = epochs_of(dataset)
    assert all(row[1] == row[-1] for row in flat(epochs))
    assert_all_differ([[row[:3] for row in flat(epochs)]])
    assert epochs_of(TIED[name](), num_workers=2) == epochs_of(dataset) == epochs


def test_a_dataset_that_shuffles_itself_keeps_its_generator():
    class SmartCache(Randomizable, Augmented):
        pass

    dataset = SmartCache(monai(0)).set_random_state(0)
    assert epochs_of(dataset) == epochs_of(SmartCache(monai()).set_random_state(0))
    assert dataset.R.rand() == np.random.RandomState(0).rand()


@both_libraries
def test_seed_samples_false_leaves_them_alone(pipeline):
    stock = pipeline(3)
    expected = [stock([number]) for number in range(12)]
    [indexed] = epochs_of(Augmented(pipeline(3)), 1, seed_samples=False, mode="eval")
    [streamed] = epochs_of(Stream(range(12), transform=partial(of_number, pipeline(3))), 1, seed_samples=False)
    assert indexed == streamed == expected


def test_other_datasets_are_read_once():
    epochs_of(dataset := Noisy(12))
    assert len(dataset.loaded) == 24
