"""Where a loader's seed comes from, under the DataModule and the Strategy."""

import os

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from lightning_distpart import PartitionedDataModule
from tests.audit.projects import AnyBatch
from tests.ranks import run_ranks
from tests.toys import Noisy, Recorder, fit, flat, make_trainer
from tests.trainer.upgrading.runs import OURS, Noting, SavesAt, run

WAYS = {
    "Strategy": (lambda data: DataLoader(data, 4, shuffle=True), OURS),
    "DataModule": (lambda data: PartitionedDataModule(data, batch_size=4), "ddp"),
}


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_training_loader_has_its_own_order_and_draws(ranks):
    def job(rank):
        loaders = [DataLoader(Noisy(64), 4, shuffle=True) for _ in range(2)]
        return fit(loaders, AnyBatch(), strategy=OURS).batches, fit(loaders[0], AnyBatch(), strategy=OURS).batches

    both, alone = zip(*run_ranks(ranks, job), strict=True)
    first, second = (torch.cat(views) for views in zip(*flat(both), strict=True))
    assert first.equal(torch.cat(flat(alone)))
    assert (first[:, 0] == second[:, 0]).sum() < 8 and not set(first[:, 1].tolist()) & set(second[:, 1].tolist())


def test_two_loaders_resume_with_their_seeds_though_none_was_given():
    def job(rank):
        def batches(**options):
            torch.seed()
            loaders = [DataLoader(Noisy(32), 4, shuffle=True) for _ in range(2)]
            return torch.cat(flat(fit(loaders, AnyBatch(), strategy=OURS, **options).batches))

        return batches(callbacks=[SavesAt(2)])[16:].equal(batches(ckpt_path="saved.ckpt"))

    assert run_ranks(2, job) == [True, True]


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("way", WAYS)
def test_torchs_seed_on_rank_zero_chooses_the_data(way):
    load, strategy = WAYS[way]

    def job(rank):
        runs = []
        for seed in (0, 1, 2, 1):
            torch.manual_seed(seed + 100 * rank)
            runs.append(run(load(Noisy(32)), strategy=strategy))
        L.seed_everything(1, verbose=False)
        return [*runs, run(load(Noisy(32)), strategy=strategy)]

    first, second = run_ranks(2, job)
    assert (
        len({tuple(one.ids) for one in first[:3]}) == 3 and first[1].contents == first[3].contents == first[4].contents
    )
    assert all(sorted(mine.ids + theirs.ids) == list(range(32)) for mine, theirs in zip(first, second, strict=True))


@pytest.mark.parametrize(
    "sampling",
    [
        lambda seed: {"shuffle": True, "generator": torch.Generator().manual_seed(seed)},
        lambda seed: {"sampler": WeightedRandomSampler([1] * 32, 32, generator=torch.Generator().manual_seed(seed))},
        lambda seed: {"sampler": DistributedSampler(range(32), seed=seed)},
    ],
)
def test_so_does_the_loaders_own_seed(sampling):
    def job(rank):
        return [tuple(run(DataLoader(range(32), 4, **sampling(seed))).ids) for seed in (1, 2, 3, 1)]

    orders, _ = run_ranks(2, job)
    assert len(set(orders)) == 3 and orders[0] == orders[3]


@pytest.mark.parametrize("way", WAYS)
def test_a_run_that_was_never_seeded_resumes_with_the_saved_seed(way):
    load, strategy = WAYS[way]

    def job(rank):
        runs = []
        for options in ({"callbacks": [SavesAt(2)]}, {"ckpt_path": "saved.ckpt"}, {}):
            torch.seed()
            runs.append(run(load(Noisy(32)), strategy=strategy, max_epochs=2, **options))
        return runs

    for unbroken, resumed, another in run_ranks(2, job):
        assert resumed.contents == unbroken.contents[2:] and not resumed.warned and another.ids != unbroken.ids


class Viewing(Recorder):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch[:, 1].tolist()

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.evaluated.append(batch[:, 1].tolist())


def for_evaluation(way, count):
    datasets = [Noisy(8) for _ in range(count)]
    if way == "Strategy":
        return [DataLoader(dataset, 4) for dataset in datasets]
    return PartitionedDataModule(test=datasets, predict=datasets, batch_size=4)


@pytest.mark.slow
@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("way", WAYS)
def test_each_call_of_predict_and_each_loader_has_a_view_of_its_own_and_repeatably(way):
    def views(rank):
        L.seed_everything(0, verbose=False)
        model, trainer = Viewing(), make_trainer(strategy=WAYS[way][1])
        calls = [flat(trainer.predict(model, for_evaluation(way, 1))) for _ in range(3)]
        calls += [flat(make_trainer(strategy=WAYS[way][1]).predict(model, for_evaluation(way, 1))) for _ in range(2)]
        calls += map(flat, trainer.predict(model, for_evaluation(way, 5)))
        return flat(calls)

    for first, again in run_ranks(2, lambda rank: (views(rank), views(rank))):
        assert len(set(first)) == len(first) == 10 * 4 and first == again


def test_so_it_has_where_each_call_forks_its_ranks():
    class Writing(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            with open("views.txt", "a") as file:
                print(*prediction, file=file)

    def job(rank):
        del os.environ["LOCAL_RANK"]
        trainer = make_trainer(devices=2, strategy="ddp_partitioned_notebook", callbacks=[Writing()])
        for _ in range(2):
            trainer.predict(Viewing(), DataLoader(Noisy(8), 4), return_predictions=False)

    run_ranks(1, job)
    with open("views.txt") as file:
        assert len(set(file.read().split())) == 16


@pytest.mark.parametrize("way", WAYS)
def test_each_call_of_test_keeps_its_draws(way):
    def job(rank):
        model, trainer = Viewing(), make_trainer(strategy=WAYS[way][1])
        for _ in range(2):
            trainer.test(model, for_evaluation(way, 2), verbose=False)
        return model.evaluated

    for first, second, first_again, second_again in run_ranks(2, job):
        assert first == first_again != second == second_again


def test_a_seed_that_a_hook_gives_the_model_does_not_change_a_reloaded_loaders():
    class Reseeding(Noting):
        def train_dataloader(self):
            return DataLoader(range(32), 4, shuffle=True)

        def on_train_epoch_end(self):
            torch.manual_seed(99)

    def job(rank):
        plain = run(DataLoader(range(32), 4, shuffle=True), max_epochs=2)
        return plain.ids == run(None, model=Reseeding(), max_epochs=2, reload_dataloaders_every_n_epochs=1).ids

    assert run_ranks(2, job) == [True, True]
