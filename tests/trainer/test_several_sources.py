"""A batch of each of several sources in every step, from a DataModule's dict or the Strategy's loaders."""

import random

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Sampler

from lightning_distpart import (
    Bucketed,
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    ResumeError,
    Stream,
    Task,
    Weighted,
)
from tests.audit.projects import AnyBatch
from tests.ranks import run_ranks
from tests.resumes import Learner, assert_exact_resumes, train
from tests.streams import noisy
from tests.toys import Noisy, fit, flat, ids_of, joined


def semi_supervised(**options):
    train = {"labelled": Task(Noisy(9), global_batch_size=4), "unlabelled": Noisy(43)}
    return PartitionedDataModule(train, **{"global_batch_size": 8, "seed": 0} | options)


def test_the_longest_sets_the_epoch_and_the_others_go_round_in_new_orders():
    def job(rank):
        return fit(semi_supervised(), AnyBatch(), max_epochs=2, callbacks=[PartitionAudit()]).batches

    ranks = run_ranks(2, job)
    few, many = (
        joined([[ids_of(batch[name]) for batch in own] for own in ranks]) for name in ("labelled", "unlabelled")
    )
    assert list(map(len, few)) == [4] * 10 and len(set(flat(many[:5]))) == len(set(flat(many[5:]))) == 40
    laps = [tuple(few[step] + few[step + 1]) for step in (0, 2, 5, 7)]
    assert len(set(laps)) == 4 and all(len(set(lap)) == 8 for lap in laps)
    assert [ids_of(batch["labelled"]) for batch in run_ranks(1, job)[0]] == few


class Advancing(Sampler):
    """Its order depends on how often it has run."""

    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(self.generator.sample(range(8), 8))


def stream(size, **options):
    return Stream(range(size), transform=noisy, shuffle_buffer=4, **options)


SHORTER = {
    "dataset": lambda: Noisy(9),
    "stream": lambda: stream(9),
    "stream that runs on": lambda: stream(14, steps_per_epoch=2),
    "mixture": lambda: MultiTask({"a": Noisy(5), "b": Noisy(4)}, mix="sample"),
    "bucketed": lambda: Bucketed(Noisy(9), [5] * 9, max_tokens=10),
}


@pytest.mark.parametrize("longest", [lambda: Noisy(22), lambda: stream(22)], ids=["dataset", "stream"])
@pytest.mark.parametrize("shorter", SHORTER)
@pytest.mark.sweep(every=9)
def test_a_resume_on_another_count_has_the_same_bits(shorter, longest):
    def make():
        sources = {"short": SHORTER[shorter](), "long": longest()}
        data = PartitionedDataModule(sources, global_batch_size=4, virtual_devices=2, seed=0)
        return Learner(), data, {"max_epochs": 2}

    assert len(assert_exact_resumes(make, saved_on=2, resumed_on=1)) == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"accumulate_grad_batches": 2}, {"limit_train_batches": 3}, {"reload_dataloaders_every_n_epochs": 1}],
    ids=str,
)
def test_a_resume_under_the_trainers_options(options):
    def make():
        sources = {"short": Noisy(9), "on": stream(14, steps_per_epoch=2), "long": Noisy(22)}
        return (
            Learner(),
            PartitionedDataModule(sources, batch_size=2, seed=0),
            {"max_epochs": 2, **options},
        )

    assert_exact_resumes(make)


def test_without_virtual_devices_another_count_goes_on_with_the_same_global_batches():
    def batches(**options):
        return [torch.cat(list(batch.values())) for batch in fit(semi_supervised(), AnyBatch(), **options).batches]

    run_ranks(2, lambda _: fit(semi_supervised(), AnyBatch(), max_steps=3).trainer.save_checkpoint("three.ckpt"))
    assert torch.cat(batches(max_epochs=2, ckpt_path="three.ckpt")).equal(torch.cat(batches(max_epochs=2)[3:]))


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size", "max_size"])
@pytest.mark.parametrize("order", [lambda: {"shuffle": True}, lambda: {"sampler": Advancing()}], ids=["stock", "own"])
@pytest.mark.sweep(every=6)
@pytest.mark.filterwarnings("ignore:The resume is not exact")
def test_the_strategy_resumes_several_loaders_exactly(mode, order):
    def make():
        loaders = [DataLoader(Noisy(8), 2, **order()), DataLoader(Noisy(21), 2, shuffle=True)]
        return Learner(), CombinedLoader(loaders, mode), {"max_epochs": 2, "strategy": PartitionedDDPStrategy(seed=0)}

    assert_exact_resumes(make)


@pytest.mark.slow
def test_assigned_weights_of_one_of_them_wait_for_the_epoch_and_are_resumed():
    class Mining(Learner):
        def on_after_backward(self):
            self.trainer.datamodule.train["few"].weights = torch.eye(8)[(self.global_step + 1) % 8]

    def make():
        sources = {"few": Weighted(range(8), torch.eye(8)[0]), "many": range(20)}
        return Mining(), PartitionedDataModule(sources, batch_size=2, seed=0), {"max_epochs": 2}

    steps = assert_exact_resumes(make)
    assert [batches[0][2] for batches in steps.values()] == [
        str(torch.full((2,), n).double()) for n in [0] * 5 + [5] * 5
    ]


def test_other_sources_inside_an_epoch_are_refused():
    train(lambda: (Learner(), semi_supervised(), {"max_epochs": 2}), saves=True)
    for sources in (Noisy(43), {name: Noisy(43) for name in "abc"}, {"a": Noisy(10), "b": Noisy(43)}):
        with pytest.raises(ResumeError, match="on_data_change='restart'"):
            fit(PartitionedDataModule(sources, batch_size=8, seed=0), Learner(), "step 1.ckpt")
    three = PartitionedDataModule({name: Noisy(43) for name in "abc"}, batch_size=8, seed=0)
    assert list(fit(three, Learner(), "before epoch 1.ckpt", max_epochs=2).steps) == [5, 6, 7, 8, 9]


def test_without_a_trainer_the_datamodules_state_holds_each_loaders_place():
    data, resumed = semi_supervised(), semi_supervised()
    passes = {name: iter(loader) for name, loader in data.train_dataloader().items()}
    for name in ("labelled", "unlabelled", "unlabelled"):
        next(passes[name])
    resumed.load_state_dict(data.state_dict())
    for name, loader in resumed.train_dataloader().items():
        assert torch.cat(list(loader)).equal(torch.cat(list(passes[name])))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"x": torch.ones(8, 2), "y": torch.ones(8)}, "would be shuffled apart"),
        ({}, "Give the training data alone"),
        ([Noisy(3), Noisy(3)], "give a dict"),
        ({"a": Noisy(3), "b": None}, "Task 'b'"),
    ],
)
def test_a_dict_that_is_no_set_of_sources_is_refused(sources, message):
    with pytest.raises(TypeError, match=message):
        PartitionedDataModule(sources, batch_size=2)
