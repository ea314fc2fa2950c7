"""Every sample is read once and seeded, unless its dataset only indexes, and so cannot draw."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from lightning_distpart import PartitionedLoader, Stream

SIZE = 400


def values(source, **options):
    return torch.cat(list(PartitionedLoader(source, mode="eval", batch_size=50, **options))).flatten().tolist()


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.rows[index]


class ScalesInPlace(Rows):
    """It draws only for a late sample, and changes each row that it reads."""

    def __getitem__(self, index):
        row = self.rows[index]
        np.divide(row, 255, row)
        return row + 0 * random.random() if index == SIZE - 1 else row


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Stream(range(SIZE), transform=data.__getitem__)])
def test_a_dataset_that_changes_a_row_in_place_gives_the_right_values(wrap):
    assert values(wrap(ScalesInPlace(np.full((SIZE, 1), 255.0)))) == [1.0] * SIZE


class Draws:
    def __getitem__(self, index):
        return random.random() if index >= SIZE - 10 else 0.0


class DrawingList(list):
    __getitem__ = Draws.__getitem__


class Nested(Rows):
    def __getitem__(self, index):
        return self.rows[0][index]


class InProperty(Rows):
    rows = property(lambda self: Draws())

    def __init__(self):
        pass


class Calls(Rows):
    def __getitem__(self, index):
        return self.rows[index]()


@pytest.mark.parametrize(
    "dataset",
    [
        Rows(Draws()),
        Rows(DrawingList()),
        Nested([Draws()]),
        InProperty(),
        Calls([float] * (SIZE - 10) + [random.random] * 10),
        Subset(Rows(list(range(SIZE))), range(SIZE)),
    ],
)
def test_the_draws_are_those_of_seeding_every_sample_and_the_models_are_untouched(dataset):
    before = random.getstate()
    assert values(dataset) == values(dataset, seed_samples=True)
    assert random.getstate() == before


def test_an_attribute_may_be_replaced_during_an_epoch():
    dataset = Rows([0.0] * SIZE)
    batches = iter(PartitionedLoader(dataset, mode="eval", batch_size=50))
    first = next(batches)
    dataset.rows = Draws()
    assert torch.cat([first, *batches]).tolist() == values(dataset, seed_samples=True)


class DrawsUnseen(Rows):
    def __getattribute__(self, name):
        return [random.random()] * SIZE if name == "rows" else super().__getattribute__(name)


def test_a_dataset_that_draws_after_all_is_refused_with_a_remedy_that_works():
    with pytest.raises(RuntimeError, match=r"DrawsUnseen seems only to index.*seed_samples=True"):
        values(DrawsUnseen([]))
    assert len(set(values(DrawsUnseen([]), seed_samples=True))) == SIZE


def test_an_interrupt_leaves_the_models_generators_alone():
    def interrupt():
        random.random()
        raise KeyboardInterrupt

    before = random.getstate()
    with pytest.raises(KeyboardInterrupt):
        values(Calls([interrupt] * SIZE))
    assert random.getstate() == before
