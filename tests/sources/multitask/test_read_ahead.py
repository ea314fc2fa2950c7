"""Hugging Face tasks that are read many steps ahead give what lists of the same rows do."""

import random

import datasets
import pyarrow as pa
import pytest

from lightning_distpart import MultiTask, PartitionedLoader
from tests.streams import numbered_shards

ROWS = {"small": [{"id": n} for n in range(7)], "large": [{"id": n} for n in range(100, 900)]}


def take_ids(samples):
    return [sample.pop("id") for sample in samples]  # a sample that was given twice would have none


def epochs(make, **options):
    tasks = {name: make(rows) for name, rows in ROWS.items()}
    tasks["shards"] = numbered_shards([9] * 8, transform=lambda number: {"id": number})
    source = MultiTask(tasks, weights=[1, 2, 1], steps_per_epoch=30, mix="sample")
    loader = PartitionedLoader(source, batch_size=8, collate_fn=take_ids, **options)
    return list(loader), list(loader)


class Copies(list):
    def __getitem__(self, index):
        return dict(super().__getitem__(index))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"virtual_devices": 2}], ids=str)
def test_the_same_batches(options):
    assert epochs(datasets.Dataset.from_list, **options) == epochs(Copies, **options)


def test_a_task_is_read_in_one_call_unless_it_has_a_transform(monkeypatch):
    sizes, read = [], datasets.Dataset.__getitems__
    monkeypatch.setattr(
        datasets.Dataset, "__getitems__", lambda self, keys: sizes.append(len(keys)) or read(self, keys)
    )
    epochs(datasets.Dataset.from_list)
    assert len(sizes) == 4 and max(sizes) == 120

    def noisy(rows):
        return datasets.Dataset.from_list(rows).with_transform(lambda b: {"id": [random.random() for _ in b["id"]]})

    sizes.clear()
    assert epochs(noisy) == epochs(noisy) and max(sizes) <= 8


def loader_of(task, **options):
    return PartitionedLoader(MultiTask({"a": task, "b": range(200)}, mix="sample"), collate_fn=list, **options)


def test_a_bad_row_is_named_or_replaced_in_its_own_batch():
    texts = pa.array([b"caf\xe9" if row == 17 else b"ok" for row in range(200)]).view(pa.string())
    task = datasets.Dataset(pa.table({"text": texts}))
    assert len(list(loader_of(task, batch_size=8, max_bad_samples=1))) == 50
    with pytest.raises(UnicodeDecodeError) as raised:
        list(loader_of(task, batch_size=8))
    assert "task 'a'" in raised.value.__notes__[0] and "17" in raised.value.__notes__[0]


def test_a_transform_that_is_set_during_an_epoch_takes_effect():
    batches = iter(loader_of(task := datasets.Dataset.from_dict({"id": range(200)}), batch_size=8))
    next(batches)
    task.set_transform(lambda rows: {"id": [-1] * len(rows["id"])})
    assert {sample["id"] for batch in batches for sample in batch["batch"] if type(sample) is dict} == {-1}
