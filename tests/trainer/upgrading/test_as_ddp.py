"""What plain "ddp" gets right with map-style data, the Strategy gets right too."""

import os
import random
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchmetrics import CatMetric, MeanMetric

from lightning_distpart import (
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    RankMismatchError,
    ShardOverlapError,
)
from tests.audit.projects import AnyBatch, Listed
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import Counting, SplitsByWorker
from tests.toys import Noisy, Recorder, fit, flat, joined, make_trainer
from tests.trainer.upgrading.runs import NO_INJECTION, OURS, Noting, SavesAt, ids_of_all, run, under_both


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


@pytest.mark.slow
def test_data_that_is_sorted_by_class_is_learnt_as_well_as_under_ddp():
    labels = torch.arange(800) // 200
    features = 3 + torch.eye(4)[labels] + 0.2 * torch.randn(800, 4)

    def accuracy(strategy, **options):
        torch.manual_seed(0)
        loader = DataLoader(TensorDataset(features / 3, labels), 20)
        model = fit(loader, Classifier(), strategy=strategy, max_epochs=8, **options)
        return (model.layer(features / 3).argmax(1) == labels).float().mean().item()

    stock, ours, unshuffled = run_ranks(2, lambda r: (accuracy("ddp"), accuracy(OURS), accuracy(OURS, **NO_INJECTION)))[
        0
    ]
    assert unshuffled < 0.5 and stock > 0.9 and ours > 0.9


class InPairs(BatchSampler):
    def __iter__(self):
        yield from super().__iter__()


class Curriculum(Listed):
    def set_epoch(self, epoch):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "sampler": random.Random(0).sample(range(48), 48)},
        {"batch_size": 4, "sampler": Curriculum(range(48))},
        {"batch_sampler": InPairs(SequentialSampler(range(48)), 4, False)},
    ],
)
def test_a_loader_that_ddp_shuffles_has_other_batches_in_each_epoch(options):
    steps = joined(one.trained for one in run_ranks(2, lambda r: run(DataLoader(range(48), **options), max_epochs=2)))
    assert sorted(flat(steps[:6])) == sorted(flat(steps[6:])) == list(range(48))
    assert not set(map(frozenset, steps[:6])) & set(map(frozenset, steps[6:]))


def test_a_sampler_that_draws_its_own_order_keeps_it():
    class Pairs(Listed):
        def __iter__(self):
            return (2 * pair + half for pair in random.sample(range(12), 12) for half in (0, 1))

    runs = run_ranks(2, lambda rank: run(DataLoader(range(24), 2, sampler=Pairs(range(24)))))
    assert all(second == first + 1 for one in runs for first, second in one.trained)


@pytest.mark.parametrize(
    "samplings",
    [
        lambda: [{}, {}],
        lambda: [{}, {"sampler": list(range(24))}],
        lambda: [{"sampler": DistributedSampler(range(24))} for _ in range(2)],
        lambda: [{"shuffle": True, "generator": torch.Generator().manual_seed(4)} for _ in range(2)],
    ],
)
def test_loaders_that_were_given_one_order_stay_paired_as_under_ddp_and_draw_apart(samplings):
    def job(rank):
        return fit([DataLoader(Noisy(24), 3, **options) for options in samplings()], AnyBatch(), strategy=OURS).batches

    first, second = (torch.cat(views) for views in zip(*flat(run_ranks(2, job)), strict=True))
    assert first[:, 0].equal(second[:, 0]) and (first[:, 1:] != second[:, 1:]).all()


@pytest.mark.parametrize("dataset", [range(80), Counting(80)])
def test_a_model_that_splits_each_batch_itself_gets_all_of_them(dataset):
    class Slicing(Noting):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[self.global_rank :: 2], batch_idx)

    def job(rank):
        L.seed_everything(0, verbose=False)
        return run(DataLoader(dataset, 8, shuffle=isinstance(dataset, range)), model=Slicing(), **NO_INJECTION)

    runs = run_ranks(2, job)
    assert ids_of_all(runs) == list(range(80)) and len(runs[0].warned) == 1


def test_the_audits_error_names_that_case_and_a_remedy_that_works():
    def job(rank, **options):
        L.seed_everything(0, verbose=False)
        return run(DataLoader(range(80), 8, shuffle=True), callbacks=[PartitionAudit(**options)], **NO_INJECTION)

    for error in errors_on_ranks(2, job, 60):
        assert isinstance(error, ShardOverlapError) and "If the model itself takes" in str(error)
        assert 'skip=("overlap",)' in str(error) and OURS not in str(error)
    assert len(run_ranks(2, lambda rank: job(rank, skip=("overlap",)))[0].ids) == 80


def test_a_weighted_sampler_is_still_split_without_lightnings_samplers():
    def job(rank):
        L.seed_everything(0, verbose=False)
        return run(DataLoader(range(40), 4, sampler=WeightedRandomSampler(range(1, 41), 40, False)), **NO_INJECTION)

    assert ids_of_all(run_ranks(2, job)) == list(range(40))


class Collecting(Recorder):
    """Three in four samples are right, and all the wrong ones are on one rank of a split."""

    def test_step(self, batch, batch_idx):
        self.evaluated.append(batch.tolist())
        self.log("accuracy", (batch % 4 != 0).float().mean(), batch_size=len(batch))


@pytest.mark.parametrize("stage", ["test", "predict"])
@pytest.mark.parametrize(("dataset", "options"), [(Counting(160), {}), (range(160), NO_INJECTION)])
def test_what_ddp_gives_whole_to_every_rank_stays_whole(dataset, options, stage):
    def job(rank):
        trainer, model = make_trainer(strategy=OURS, **options), Collecting()
        if stage == "predict":
            return flat(trainer.predict(model, DataLoader(dataset, 8))), 0.75
        accuracy = trainer.test(model, DataLoader(dataset, 8), verbose=False)[0]["accuracy"]
        return flat(model.evaluated), accuracy

    assert run_ranks(2, job) == [(list(range(160)), 0.75)] * 2


@pytest.mark.parametrize("ranks", [2, 3])
def test_gathered_rows_go_back_into_dataset_order_as_under_ddp(ranks):
    class Gathering(Recorder):
        def test_step(self, batch, batch_idx):
            self.evaluated.append(batch)
            self.trained += self.all_gather(batch).T.flatten().tolist()

        def on_test_epoch_end(self):
            self.rows = self.all_gather(torch.cat(self.evaluated)).T.flatten().tolist()

    def job(rank):
        for size, batch_size in ((160, 8), (25, 4), (29, 4), (13, 2), (7, 1)):
            make_trainer(strategy=OURS).test(model := Gathering(), DataLoader(range(size), batch_size), verbose=False)
            assert model.rows[:size] == model.trained[:size] == list(range(size)), (size, batch_size)
        make_trainer(strategy=OURS).test(model := Recorder(), DataLoader(range(25), 4), verbose=False)
        return flat(model.evaluated)

    assert run_ranks(ranks, job) == [list(range(rank, 25, ranks)) for rank in range(ranks)]


def test_a_list_with_an_item_for_each_step_is_padded_for_all_gather_as_under_ddp():
    class Listing(Recorder):
        def test_step(self, batch):
            self.evaluated.append({"id": batch})

        def on_test_epoch_end(self):
            gathered = self.all_gather({"outputs": self.evaluated})["outputs"]
            self.rows = torch.cat([step["id"] for step in gathered]).flatten().tolist()

    def job(rank):
        make_trainer(strategy=OURS).test(model := Listing(), DataLoader(range(5)), verbose=False)
        with pytest.raises(ValueError, match=r"lists of one length, but the ranks have \[3, 2\]"):
            make_trainer().test(Listing(), PartitionedDataModule(test=range(5), batch_size=1), verbose=False)
        return model.rows[:5], "all_gather" in vars(model)

    assert run_ranks(2, job, 60) == [(list(range(5)), False)] * 2


def test_evaluation_that_drops_its_last_batch_keeps_batches_of_one_size():
    def job(rank):
        return run(DataLoader(range(4), 2), DataLoader(range(21), 4, drop_last=True))

    first, second = run_ranks(2, job)
    assert set(map(len, first.evaluated + second.evaluated)) == {4} and "Set it to False" in first.warned[0]


@pytest.mark.parametrize(("dataset", "workers"), [(range(101), 0), (Counting(101), 0), (SplitsByWorker(101), 2)])
def test_a_direct_collective_meets_equal_shapes_in_the_last_training_step(dataset, workers):
    class Direct(Noting):
        def training_step(self, batch, batch_idx):
            dist.all_gather(parts := [torch.empty_like(batch) for _ in range(2)], batch)
            return super().training_step(torch.cat(parts), batch_idx)

    first, second = run_ranks(2, lambda rank: run(DataLoader(dataset, 8, num_workers=workers), model=Direct()))
    assert first.ids == second.ids and set(first.ids) == set(range(101))
    assert len(first.ids) == (106 if workers else 102)  # whole batches are dealt, so the last one goes to both ranks


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_repeat_that_a_sync_forces_counts_for_nothing(ranks):
    class Syncing(Recorder):
        def __init__(self):
            super().__init__()
            self.mean, self.all = MeanMetric(), CatMetric()

        def test_step(self, batch):
            right = (batch >= 3).float().mean()
            self.log("accuracy", right, on_step=True, on_epoch=True, sync_dist=True)
            self.log("count", 1.0, reduce_fx="sum", sync_dist=True)
            self.mean(right), self.all(batch)
            self.log("metric", self.mean)

    def job(rank):
        (logged,) = make_trainer(strategy=OURS).test(model := Syncing(), DataLoader(range(5)), verbose=False)
        return logged, sorted(model.all.compute().tolist())

    expected = {"accuracy_epoch": pytest.approx(0.4), "count": 5, "metric": pytest.approx(0.4)}
    assert run_ranks(ranks, job) == [(expected, list(range(5)))] * ranks


class Epochal:
    """Gives the epoch that it was told last."""

    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.epoch


class EpochalStream(Counting):
    epoch, set_epoch = -1, Epochal.set_epoch

    def __iter__(self):
        yield from [self.epoch] * self.size


class Setting(Noting):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def on_train_epoch_start(self):
        self.target.set_epoch(30 + self.current_epoch)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("make", "load"),
    [
        (Epochal, lambda data: DataLoader(data, 2)),
        (Epochal, lambda data: DataLoader(data, 2, num_workers=1, persistent_workers=True)),
        (Epochal, lambda data: DataLoader(data, batch_sampler=Listed([[0, 1]] * 4), num_workers=1)),
        (Epochal, lambda data: PartitionedDataModule(torch.utils.data.Subset(data, range(8)), batch_size=2)),
        (lambda: EpochalStream(8), lambda data: DataLoader(data, 2)),
        (lambda: EpochalStream(8), lambda data: PartitionedDataModule(data, batch_size=2, num_workers=1)),
    ],
)
def test_the_users_own_set_epoch_wins(make, load):
    def job(rank):
        overridden = run(load(dataset := make()), model=Setting(dataset), max_epochs=2)
        return overridden.ids, run(load(make()), max_epochs=2).ids, "set_epoch" in vars(dataset)

    assert run_ranks(2, job) == [([30] * 4 + [31] * 4, [0] * 4 + [1] * 4, False)] * 2


@pytest.mark.parametrize(("hook", "epochs"), [("on_train_start", (30, 30)), ("on_train_epoch_end", (0, 30))])
def test_so_it_does_from_other_hooks_and_no_checkpoint_holds_our_stand_in(hook, epochs):
    def job(rank):
        model, dataset = Noting(), Epochal()
        setattr(model, hook, lambda: dataset.set_epoch(30))
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(stands_in="set_epoch" in vars(dataset))
        ids = run(DataLoader(dataset, 2), model=model, max_epochs=2, callbacks=[SavesAt(1)]).ids
        return ids, torch.load("saved.ckpt", weights_only=True)["stands_in"]

    assert run_ranks(2, job) == [([epochs[0]] * 4 + [epochs[1]] * 4, False)] * 2


def test_so_it_does_for_a_sampler():
    class Told(Epochal):
        def __iter__(self):
            return iter([self.epoch] * 8)

    def job(rank):
        return run(DataLoader(range(40), 2, sampler=(told := Told())), model=Setting(told), max_epochs=2).ids

    assert run_ranks(2, job) == [[30] * 4 + [31] * 4] * 2


class Resizing:
    def __init__(self, sizes, batch_size=None):
        self.sizes, self.batch_size, self.epoch = sizes, batch_size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.sizes[self.epoch] // (self.batch_size or 1)

    def __iter__(self):
        order = range(self.sizes[self.epoch])
        return iter(BatchSampler(order, self.batch_size, False) if self.batch_size else order)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("sizes", [(100, 400, 200), (400, 100, 200)])
@pytest.mark.parametrize("batched", [False, True])
def test_a_samplers_changing_length_is_followed_and_resumed(sizes, batched):
    def load():
        sampling = {"batch_sampler": Resizing(sizes, 10)} if batched else {"sampler": Resizing(sizes), "batch_size": 10}
        return DataLoader(range(400), **sampling), DataLoader(range(4), 2)

    def job(rank):
        unbroken = run(*load(), max_epochs=3, callbacks=[SavesAt(step := sizes[0] // 20 + 2)])
        resumed = run(*load(), max_epochs=3, ckpt_path="saved.ckpt")
        assert resumed.trained == unbroken.trained[step:] and not resumed.warned and not unbroken.warned
        return unbroken

    runs = run_ranks(2, job)
    for epoch, size in enumerate(sizes):
        batches = [
            batch for one in runs for batch, place in zip(one.trained, one.places, strict=True) if place[0] == epoch
        ]
        assert sorted(flat(batches)) == list(range(size))
    assert runs[0].lengths == {size // 20 for size in sizes} and len(runs[0].evaluated) == 3


def test_so_is_that_of_a_weighted_sampler_and_of_validation():
    def job(rank):
        class Growing(Noting):
            def on_train_epoch_end(self):
                weighted.num_samples, listed.items = 24, range(12)

        weighted, listed = WeightedRandomSampler([1] * 24, 8, False), Listed(range(4))
        loaders = DataLoader(range(24), 2, sampler=weighted), DataLoader(range(12), 2, sampler=listed)
        return run(*loaders, model=Growing(), max_epochs=2)

    runs = run_ranks(2, job)
    assert len(ids_of_all(runs)) == 32 and sorted(flat(flat(one.evaluated for one in runs))) == sorted(
        [*range(4), *range(12)]
    )


class Files:
    def __init__(self, rank):
        self.paths = sorted(Path().glob("*.txt"))
        random.Random(rank).shuffle(self.paths)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return int(self.paths[index].read_text())


@pytest.mark.parametrize(
    "load",
    [
        lambda files: DataLoader(files, 4, shuffle=True),
        lambda files: DataLoader(files, 4, num_workers=1),
        lambda files: PartitionedDataModule(files, batch_size=4),
        lambda files: PartitionedDataModule(range(64), files, batch_size=4),
        lambda files: PartitionedDataModule(MultiTask({"a": range(64), "b": files}), batch_size=4),
    ],
)
def test_files_that_each_rank_lists_in_another_order_are_refused_before_a_step(load):
    for number in range(64):
        Path(f"{number}.txt").write_text(str(number))

    class Refusing(Recorder):
        def training_step(self, batch):
            os._exit(1)

    def job(rank):
        data = load(Files(rank))
        fit(data, Refusing(), strategy=OURS if isinstance(data, DataLoader) else "ddp")

    for error in errors_on_ranks(2, job, 60):
        assert isinstance(error, RankMismatchError) and "differs between ranks 0 and 1" in str(error)


def test_that_errors_last_remedy_works():
    def job(rank):
        loader, callbacks = DataLoader(torch.arange(16) + rank, 4), [PartitionAudit(skip=("agreement",))]
        predicted = make_trainer(strategy=OURS, callbacks=callbacks).predict(Recorder(), loader)
        return len(run(loader, callbacks=callbacks).ids), len(flat(predicted))

    assert run_ranks(2, job) == [(8, 8)] * 2


def test_samples_that_name_each_machines_own_folder_are_not_refused():
    def job(rank):
        samples = [{"id": number, "path": f"/scratch/node{rank}/{number}.png"} for number in range(16)]
        return run(DataLoader(samples, 4, collate_fn=lambda some: torch.tensor([one["id"] for one in some])))

    assert ids_of_all(run_ranks(2, job)) == list(range(16))


def test_datasets_that_only_draw_differently_are_not_refused():
    class Drawing(Noisy):
        def __getitem__(self, index):
            return super().__getitem__(index) + torch.tensor([0, self.own.random(), random.SystemRandom().random(), 0])

    def make(rank):
        (dataset := Drawing(16)).own = random.Random(rank)
        return DataLoader(dataset, 4)

    stock, ours = under_both(make)
    assert ids_of_all(ours) == ids_of_all(stock) == list(range(16))
