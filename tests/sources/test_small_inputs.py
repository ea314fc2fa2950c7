"""Inputs that are nearly right."""

import sys
import tracemalloc

import numpy as np
import pytest
from torch.utils.data import DataLoader, DistributedSampler, Subset

from lightning_distpart import (
    Balanced,
    Bucketed,
    DistributedWeightedSampler,
    Grouped,
    MultiTask,
    PartitionedDataModule,
    PartitionedLoader,
    PartitionedSampler,
    Stream,
    Uniform,
    Weighted,
    preview,
)
from tests.streams import Counting


def test_a_list_of_hugging_face_datasets_is_several_loaders():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"id": [0, 1, 2]})
    loaders = PartitionedDataModule(val=[dataset, dataset], batch_size=3).val_dataloader()
    assert [[batch["id"].tolist() for batch in loader] for loader in loaders] == [[[0, 1, 2]]] * 2
    with pytest.raises(TypeError, match="MultiTask or ConcatDataset"):
        PartitionedDataModule([dataset, dataset], batch_size=1)
    with pytest.raises(TypeError, match="one dataset for each"):
        PartitionedDataModule(val={"both": [dataset, dataset]}, batch_size=1)


def test_a_list_of_loaders_is_refused():
    with pytest.raises(TypeError, match=r"DataLoader\. Pass its \.dataset"):
        PartitionedDataModule(val=[DataLoader(range(4))] * 2, batch_size=1)


@pytest.mark.parametrize("form", ["list", "rows", "bytes", "polars", "hugging face"])
def test_one_long_label_takes_little_memory(form):
    labels = ["a", "b"] * 5000 + ["c" * 2000]
    forms = {
        "list": lambda: labels,
        "rows": lambda: [[label] for label in labels],
        "bytes": lambda: [label.encode() for label in labels],
        "polars": lambda: pytest.importorskip("polars").Series(labels),
        "hugging face": lambda: pytest.importorskip("datasets").Dataset.from_dict({"label": labels})["label"],
    }
    column = forms[form]()
    tracemalloc.start()
    try:
        source = Balanced(range(len(labels)), column)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20
    assert source._identity() == Balanced(range(len(labels)), [0, 1] * 5000 + [2])._identity()


@pytest.mark.parametrize("kind", [set, frozenset, lambda items: dict.fromkeys(items)])
def test_keys_that_cannot_be_sorted_are_refused_with_a_remedy(kind):
    labels = [kind({1}), kind({2}), kind({1}), kind({2})]
    with pytest.raises(TypeError, match=r"str\(sorted\(label\)\)"):
        Grouped(range(4), labels)
    assert Grouped(range(4), [str(sorted(label)) for label in labels])._classes()[1].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("labels", [[2**63, 2**63 + 1, -1], [np.uint64(2**63), np.uint64(2**63 + 1), -1]])
def test_huge_labels_are_their_own_classes(labels):
    classes, codes = Balanced(range(3), labels)._classes()
    assert (classes, codes.tolist()) == ([-1, 2**63, 2**63 + 1], [1, 2, 0])


@pytest.mark.timeout(10)
@pytest.mark.parametrize(
    "make",
    [
        lambda: Stream(range(4), steps_per_epoch=sys.maxsize),
        lambda: Stream.from_shards([4], range, steps_per_epoch=sys.maxsize),
        lambda: Stream.from_shards([4], range, sizes=[10**30]),
        lambda: MultiTask({"a": range(4)}, steps_per_epoch=sys.maxsize),
        lambda: PartitionedLoader(MultiTask({"a": range(4)}, steps_per_epoch=10**18, mix="sample"), batch_size=64),
        lambda: Uniform(range(4), num_samples=10**30),
        lambda: Weighted(range(2), [1, 2], num_samples=10**30),
        lambda: Balanced(range(2), [0, 0], num_samples=sys.maxsize),
        lambda: DistributedWeightedSampler([1, 2], 10**30),
        lambda: preview(range(10**12), world_size=10**9, batch_size=1),
        lambda: preview(range(4), world_size=1, batch_size=1, epochs=10**9),
    ],
)
def test_huge_numbers_are_refused_with_the_limit(make):
    with pytest.raises(ValueError, match=r"must be at most [\d,]+"):
        make()


@pytest.mark.parametrize("wrap", [Stream, lambda dataset: dataset])
def test_the_advice_for_a_bucketed_stream_works(wrap):
    with pytest.raises(TypeError, match="a function of the sample, such as len"):
        Bucketed(wrap(Counting(4)), [1] * 4, max_tokens=2)
    assert len(PartitionedLoader(Bucketed(list(Counting(4)), [1] * 4, max_tokens=2))) == 2
    assert len(list(PartitionedLoader(Bucketed(wrap(Counting(4)), lambda _: 1, max_tokens=2)))) == 2


@pytest.mark.parametrize("name", ["batch_size", "global_batch_size"])
def test_a_batch_size_for_bucketed_is_refused_unless_other_data_takes_it(name):
    source = Bucketed(range(8), [1] * 8, max_tokens=4)
    assert len(PartitionedLoader(MultiTask({"a": source, "b": range(8)}), **{name: 2})) == 6
    assert len(PartitionedDataModule(source, range(8), **{name: 2}).train_dataloader()) == 2
    for refused in (
        lambda: PartitionedLoader(source, **{name: 2}),
        PartitionedDataModule(source, source, **{name: 2}).train_dataloader,
        PartitionedDataModule(source, range(8), eval_batch_size=4, **{name: 2}).train_dataloader,
    ):
        with pytest.raises(ValueError, match="batch size would have no effect on Bucketed"):
            refused()


def test_a_samplers_options_may_be_assigned():
    ours, theirs = PartitionedSampler(range(9), 2, 1), DistributedSampler(range(9), 2, 1)
    shuffled = list(ours)
    ours.shuffle = theirs.shuffle = False
    assert list(ours) == list(theirs)
    ours.shuffle = True
    assert list(ours) == shuffled
    weighted = DistributedWeightedSampler([1] * 20, 20)
    weighted.replacement = False
    assert sorted(weighted) == list(range(20))


@pytest.mark.parametrize("size", [3, 5])
def test_a_sampler_refuses_a_dataset_whose_size_has_changed(size):
    sampler = PartitionedSampler(dataset := [0] * 4)
    dataset[:] = [0] * size
    with pytest.raises(ValueError, match=f"had 4 samples .* has {size} now. Make a new sampler"):
        list(sampler)


@pytest.mark.parametrize("wrap", [lambda table: table, lambda table: Subset(table, [0, 1])])
def test_a_table_whose_index_gives_columns_is_not_a_dataset(wrap):
    arrow, columns = pytest.importorskip("pyarrow"), {"a": [0, 1], "b": [2, 3]}
    frames = pytest.importorskip("pandas").DataFrame(columns), pytest.importorskip("polars").LazyFrame(columns)
    for table in (arrow.table(columns), arrow.record_batch(columns), *frames):
        with pytest.raises(TypeError, match=r"Stream\(table\)"):
            PartitionedLoader(wrap(table), batch_size=1)
