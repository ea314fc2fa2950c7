"""Weights that are assigned during a run, partial balancing, and several labels for a sample."""

import json
import pickle
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from lightning_distpart import (
    Balanced,
    Bucketed,
    CustomSource,
    Grouped,
    MultiTask,
    Packed,
    PartitionedDataModule,
    PartitionedLoader,
    RankMismatchError,
    ResumeError,
    Stream,
    Task,
    Uniform,
    Weighted,
    preview,
    testing,
)
from tests.documents import Documents, lengths_of
from tests.ranks import errors_on_ranks
from tests.resumes import Learner, assert_exact_resumes
from tests.sources.test_composition import drawn_in
from tests.toys import Noisy, Recorder, fit, flat, sized

SIZE = 24
PARITY = np.arange(SIZE) % 2
LENGTHS = lengths_of(range(SIZE))


def weighted(data=None):
    source = Weighted(data or Noisy(SIZE), 1 - PARITY)
    return source, lambda odd: setattr(source, "weights", np.where(PARITY, odd, 1 - odd))


def balanced():
    source = Balanced(Noisy(SIZE), PARITY, proportions=[1, 0])
    return source, lambda odd: setattr(source, "proportions", {0: 1 - odd, 1: odd})


def mixed(**options):
    halves = [torch.utils.data.Subset(Noisy(SIZE), range(first, SIZE, 2)) for first in (0, 1)]
    source = MultiTask({"even": halves[0], "odd": halves[1]}, weights=[1, 0], **options)
    return source, lambda odd: setattr(source, "weights", [1 - odd, odd])


def inside(wrap, made):
    return wrap(made[0]), made[1]


# Each gives a source that draws even samples alone, and a function that sets the share of odd ones.
SOURCES = {
    "weighted": weighted,
    "balanced": balanced,
    "mixture": mixed,
    "mixed by sample": lambda: mixed(mix="sample"),
    "nested": lambda: inside(lambda source: MultiTask({"all": source}), mixed()),
    "a task": lambda: inside(lambda source: MultiTask({"only": source}, steps_per_epoch=4), weighted()),
    "bucketed": lambda: inside(lambda source: Bucketed(source, LENGTHS, max_tokens=60), balanced()),
    "packed": lambda: inside(lambda source: Packed(source, 24, lengths=LENGTHS), weighted(Documents(SIZE))),
    "grouped": lambda: inside(lambda source: Grouped(source, np.arange(SIZE) // 12), weighted()),
}


def parities(batches):
    unwrapped = (batch["batch"] if isinstance(batch, dict) and "task" in batch else batch for batch in batches)
    return {index % 2 for index in flat(map(drawn_in, unwrapped))}


def loader_of(source, **options):
    return sized(PartitionedLoader, source, batch_size=2, **options)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_assignment_applies_from_the_next_epoch(name, workers):
    source, assign = SOURCES[name]()
    loader = loader_of(source, num_workers=workers, persistent_workers=workers > 0)
    length = len(loader)
    batches = iter(loader)
    next(batches)
    assign(1)
    assert parities(batches) == {0}
    epochs = [list(loader), list(loader)]
    assert [(parities(epoch), len(epoch)) for epoch in epochs] == [({1}, length)] * 2


@pytest.mark.parametrize("name", SOURCES)
def test_a_state_or_a_pickle_holds_those_in_force_and_those_waiting(name):
    source, assign = SOURCES[name]()
    loader = loader_of(source)
    assert "weights" not in loader.state_dict() and loader.state_dict()["version"] < 5
    list(loader)
    assign(0.5)
    batches = iter(loader)
    next(batches)
    assign(1)
    state = json.loads(json.dumps(loader.state_dict()))
    fresh, unpickled = loader_of(SOURCES[name]()[0]), loader_of(pickle.loads(pickle.dumps(source)))
    expected = str([list(batches), list(loader)])
    for resumed in (fresh, unpickled, loader):
        resumed.load_state_dict(state)
        assert str([list(resumed), list(resumed)]) == expected
    assert state["version"] == 5


class Mining(Learner):
    def __init__(self, assign):
        super().__init__()
        self.assign = assign

    def training_step(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (0, 1):
            self.assign(0.75)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        if self.current_epoch == 1:
            self.assign(self.weight.item() % 1)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.sweep(every=9)
def test_a_resume_needs_no_code_of_the_users(name):
    def make():
        source, assign = SOURCES[name]()
        data = sized(PartitionedDataModule, source, global_batch_size=4, virtual_devices=2, seed=0)
        return Mining(assign), data, {"max_epochs": 3}

    assert_exact_resumes(make, saved_on=2, resumed_on=1, every=2)


def test_an_assignment_at_an_epochs_start_counts_for_it():
    class Curriculum(Recorder):
        def on_train_epoch_start(self):
            assign(self.current_epoch == 0)

    source, assign = weighted()
    trained = fit(PartitionedDataModule(source, batch_size=SIZE), Curriculum(), max_epochs=2).trained
    assert [{index % 2 for index in batch} for batch in trained] == [{1}, {0}]


@pytest.mark.parametrize("shares", [(0.25, 0.5), (None, 0.5)], ids=["other values", "one rank alone"])
def test_ranks_with_different_values_are_refused_before_a_step(shares):
    def job(rank):
        class Unlike(Recorder):
            def on_train_epoch_end(self):
                shares[rank] and assign(shares[rank])

            def on_train_batch_start(self, *_):
                assert self.current_epoch == 0

        source, assign = weighted()
        fit(PartitionedDataModule(source, batch_size=4), Unlike(), max_epochs=2)

    for error in errors_on_ranks(2, job, timeout=40):
        assert isinstance(error, RankMismatchError) and "the weights for epoch 1" in str(error)


def test_ranks_in_a_loop_of_their_own_compare_too():
    def job(rank):
        source, assign = mixed()
        assign(0.25 * rank)
        list(loader_of(source))

    assert all(isinstance(error, RankMismatchError) for error in errors_on_ranks(2, job, timeout=40))


def test_preview_shows_what_waits_and_leaves_it_waiting():
    source, assign = balanced()
    batches = iter(loader_of(source))
    next(batches)
    assign(0.75)
    assert preview(source, world_size=2, batch_size=2).epochs[0].shares == {0: 0.25, 1: 0.75}
    assert parities(batches) == {0} and source.proportions == {0: 0.25, 1: 0.75}


def test_each_class_goes_on_where_it_stopped_when_the_proportions_change():
    source = Balanced(range(1010), [0] * 1000 + [1] * 10, num_samples=100)
    loader = PartitionedLoader(source, batch_size=100)
    drawn = []
    for share in (1, 9, 3, 5, 7, 2, 8):
        source.proportions = [share, 10 - share]
        drawn += [index for index in next(iter(list(loader))).tolist() if index < 1000]
    assert len(set(drawn)) == len(drawn) == 350


def test_a_resume_gives_way_to_new_arguments_and_refuses_an_earlier_assignment():
    source, assign = mixed()
    assign(0.5)
    loader = loader_of(source)
    list(loader)
    other = loader_of(MultiTask(dict(source.tasks), weights=[0, 1]))
    other.load_state_dict(loader.state_dict())
    assert parities(other) == {1}
    source, assign = mixed()
    assign(1)
    with pytest.raises(ResumeError, match="assigned new weights before the resume"):
        loader_of(source).load_state_dict(loader.state_dict())


def test_bad_values_and_changes_in_place_raise_at_once():
    source, mixture = weighted()[0], mixed()[0]
    with pytest.raises(ValueError, match="Got 2 weights, but need 24"):
        source.weights = [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        source.weights[0] = 5
    with pytest.raises(TypeError, match="does not support item assignment"):
        mixture.weights["odd"] = 5
    with pytest.raises(TypeError, match="not function"):
        mixture.weights = lambda epoch: [1, 1]
    assert source.weights.tolist() == (1 - PARITY).tolist() and mixture.weights == {"even": 1, "odd": 0}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Uniform(range(3)), "dataset"),
        (lambda: pickle.loads(pickle.dumps(Uniform(range(3)))), "shuffle"),
        (lambda: weighted()[0], "num_samples"),
        (lambda: balanced()[0], "weights"),
        (lambda: SOURCES["bucketed"]()[0], "proportions"),
        (lambda: mixed()[0], "temperature"),
        (lambda: Stream.from_shards([1], range), "shards"),
        (lambda: Task(range(3)), "batch_size"),
    ],
)
def test_any_other_assignment_raises(make, name):
    with pytest.raises(AttributeError, match=f"Assigning {name} would not change"):
        setattr(make(), name, 2)


def test_a_custom_source_that_is_resized_is_refused():
    class InOrder(CustomSource):
        def order(self, seed, epoch):
            return range(self.num_samples)

    loader = PartitionedLoader(source := InOrder(range(8)), batch_size=2)
    source.num_samples = 4
    with pytest.raises(ValueError, match="has been assigned since"):
        list(loader)


def test_other_data_in_the_middle_of_a_fit_is_taken_or_refused():
    class Swapping(Recorder):
        def on_train_epoch_end(self):
            self.trainer.datamodule.train = range(10, 12)

    with pytest.raises(AttributeError, match="reload_dataloaders_every_n_epochs=1"):
        fit(data := PartitionedDataModule(range(2), batch_size=2), Swapping(), max_epochs=2)
    trained = fit(data, Swapping(), max_epochs=2, reload_dataloaders_every_n_epochs=1).trained
    assert list(map(sorted, trained)) == [[0, 1], [10, 11]]


def draws(source):
    return next(iter(PartitionedLoader(source, batch_size=source.num_samples))).numpy()


@pytest.mark.parametrize(("temperature", "rare"), [(1, 100), (2, 250), (float("inf"), 500), (None, 500)])
def test_temperature_balances_in_part(temperature, rare):
    assert (draws(Balanced(range(1000), [0] * 900 + [1] * 100, temperature=temperature)) >= 900).sum() == rare


TAGS = [["a"]] * 80 + [["a", "b"]] * 10 + [["b"]] * 5 + [["c", "a"]] * 5
HOT = np.array([[tag in tags for tag in "abc"] for tags in TAGS])


@pytest.mark.parametrize(
    "labels",
    [
        TAGS,
        list(map(set, TAGS)),
        pd.Series(TAGS),
        pd.Series(HOT.astype(int).tolist()),
        pd.DataFrame(HOT, columns=list("abc")),
        scipy.sparse.csr_matrix(HOT),
        datasets.Dataset.from_dict({"tags": TAGS})["tags"],
        HOT,
        HOT.astype(int).tolist(),
        torch.tensor(HOT).float(),
        list(torch.tensor(HOT)),
    ],
    ids=[
        "lists",
        "sets",
        "a Series",
        "a Series of rows",
        "a DataFrame",
        "sparse",
        "a Hugging Face column",
        "an array",
        "rows",
        "a tensor",
        "tensors",
    ],
)
def test_several_labels_draw_a_class_and_then_one_of_its_samples(labels):
    source = Balanced(range(100), labels, num_samples=3 * 95 * 15)
    # Each class has 95 * 15 draws, which its 95, 15 or 5 samples share equally.
    expected = HOT @ (95 * 15 / HOT.sum(0))
    assert np.bincount(draws(source)).tolist() == expected.tolist()
    assert draws(pickle.loads(pickle.dumps(source))).tolist() == draws(source).tolist()


def test_samples_without_a_label_are_a_class():
    source = Balanced(range(4), [[1, 0], [1, 0], [1, 0], [0, 0]], num_samples=12)
    assert source.proportions == {0: 1, None: 1} and Counter(draws(source).tolist()) == {0: 2, 1: 2, 2: 2, 3: 6}


@pytest.mark.slow
def test_several_labels_conform():
    testing.assert_source_conforms(lambda: Balanced(Noisy(100), HOT, temperature=2, num_samples=50))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [[0.2, 0.8], [1.0, 0.0]]}, "labels > 0.5"),
        ({"labels": [[-1, 1], [1, 0]]}, "neither multi-hot nor lists"),
        ({"labels": [["a"], "b"]}, "a list for every sample"),
        ({"labels": [[0, 1]] * 3}, "one value for each sample|need 2"),
        ({"labels": [0, 1], "temperature": 2, "proportions": [1, 1]}, "Give one of them"),
        ({"labels": [[1, 0], [0, 0]], "proportions": [1]}, "but need 2: one for each class"),
        ({"labels": [0, 1], "temperature": 0}, "positive"),
    ],
)
def test_unclear_labels_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Balanced(range(2), **arguments)
