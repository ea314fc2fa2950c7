"""A project's datasets and samplers are no worse off under the Strategy than under "ddp"."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from lightning_distpart import (
    DistributedWeightedSampler,
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedSampler,
    RankMismatchError,
    Stream,
)
from tests.audit.projects import AnyBatch, Listed
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import Counting, noisy
from tests.toys import Noisy, Recorder, fit, flat, joined, make_trainer
from tests.trainer.test_resume import assert_resumes_from_everywhere
from tests.trainer.test_strategy import OwnIterator, Triples
from tests.trainer.upgrading.runs import (
    NO_INJECTION,
    OURS,
    Noting,
    SavesAt,
    ids_of_all,
    run,
    unbroken_and_resumed,
    under_both,
)


class OwnNoise:
    """Every field is augmented by a generator that the dataset owns."""

    def __init__(self, ids):
        self.ids, self.generator = ids, np.random.default_rng()

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return self.ids[index] + self.generator.random() / 2


class Opaque(OwnNoise):
    def __getitem__(self, index):
        return lambda: self.ids[index]


@pytest.mark.parametrize("kind", [OwnNoise, Opaque])
def test_datasets_that_cannot_be_compared_are_not_split_again(kind):
    collate_fn = (lambda samples: torch.tensor([sample() for sample in samples])) if kind is Opaque else None
    stock, ours = under_both(
        lambda r: DataLoader(kind(range(r, 32, 2)), 4, sampler=range(16), collate_fn=collate_fn), **NO_INJECTION
    )
    assert ids_of_all(ours) == ids_of_all(stock) == list(range(32))
    assert len(ours[0].warned) == 1 and "left to Lightning" in ours[0].warned[0]


def test_one_such_dataset_on_all_ranks_is_known_by_seeding_its_generator():
    runs = run_ranks(2, lambda rank: run(DataLoader(OwnNoise(range(32)), 4, sampler=range(32)), **NO_INJECTION))
    assert ids_of_all(runs) == list(range(32)) and not runs[0].warned


def test_ranks_that_draw_for_themselves_keep_all_their_draws():
    def job(rank):
        torch.manual_seed(rank)
        samplers = WeightedRandomSampler([1] * 40, 20), RandomSampler(range(40), num_samples=20)
        runs = [run(DataLoader(range(40), 4, sampler=sampler), **NO_INJECTION) for sampler in samplers]
        masked = WeightedRandomSampler([index % 2 == rank for index in range(40)], 40)
        return [*runs, run(DataLoader(range(40), 4, sampler=masked))]

    first, second = run_ranks(2, job)
    assert [len(one.ids) for one in first + second] == [20] * 6
    assert all("left to Lightning" in one.warned[0] for one in first)
    assert {index % 2 for index in second[2].ids} == {1}


def test_one_of_our_samplers_reaches_only_the_samples_that_it_was_made_for():
    def job(rank):
        samplers = PartitionedSampler(range(10)), DistributedWeightedSampler([1] * 10, 200)
        return [run(DataLoader(range(20), 5, sampler=sampler)) for sampler in samplers]

    uniform, weighted = zip(*run_ranks(2, job), strict=True)
    assert ids_of_all(uniform) == sorted(set(ids_of_all(weighted))) == list(range(10))


@pytest.mark.slow
@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("drop_last", [False, True])
def test_each_rank_has_batches_of_the_sizes_that_ddp_gives_it(drop_last):
    def job(rank):
        loaders = [DataLoader(range(size), 4, drop_last=drop_last) for size in range(7, 25)]
        return [[run(loader, strategy=name).trained for name in ("ddp", OURS)] for loader in loaders]

    for size, ranks in enumerate(zip(*run_ranks(2, job), strict=True), 7):
        stock, ours = zip(*ranks, strict=True)
        assert list(map(len, flat(ours))) == list(map(len, flat(stock))), size
        assert len(set(flat(flat(ours)))) >= len(set(flat(flat(stock)))), size


def test_a_run_that_was_saved_without_padding_goes_on_without_it():
    def job(rank):
        loader = DataLoader(range(15), 4, shuffle=True, drop_last=True)
        run(loader, callbacks=[SavesAt(2)])
        checkpoint = torch.load("saved.ckpt", weights_only=True)
        state = checkpoint["lightning_distpart"]["lightning_distpart"]
        del state["padded"], state["as_ddp"]  # which the first release did not write
        torch.save(checkpoint, f"released-{rank}.ckpt")
        return [run(loader, ckpt_path=path, max_epochs=2).lengths for path in ("saved.ckpt", f"released-{rank}.ckpt")]

    assert run_ranks(2, job) == [[{2}, {1}]] * 2


def test_too_little_data_for_one_batch_is_no_error():
    stock, ours = under_both(lambda rank: DataLoader(range(5), 4, drop_last=True))
    assert ids_of_all(ours) == ids_of_all(stock) == [] and "smaller than one global batch" in ours[0].warned[0]


class InPlace:
    """Shuffles its own list, so each order follows from all the earlier ones."""

    def __init__(self, size, shuffle=np.random.shuffle):
        self.indices, self.shuffle = list(range(size)), shuffle

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.shuffle(self.indices)
        return iter(self.indices)


class GrowingBatches(InPlace):
    """A batch sampler with a seeded generator of its own, whose batches vary in number."""

    def __iter__(self):
        cuts = sorted(random.Random(next(super().__iter__())).sample(range(1, 16), 4 + self.indices[1] % 3))
        return (part.tolist() for part in np.split(self.indices, cuts))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Noisy(16), 3, sampler=InPlace(16)),
        lambda: DataLoader(Noisy(16), batch_sampler=GrowingBatches(16, random.Random(0).shuffle)),
    ],
)
@pytest.mark.filterwarnings("error::lightning_distpart.PartitionWarning")
@pytest.mark.slow
def test_a_sampler_with_state_resumes_from_everywhere(make):
    assert_resumes_from_everywhere(2, make, strategy=OURS)


@pytest.mark.slow
@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("keeps_sampler", [False, True])
def test_so_it_does_when_the_loader_is_made_anew_in_each_epoch(keeps_sampler):
    class Reloading(Noting):
        sampler = None

        def train_dataloader(self):
            self.sampler = self.sampler if keeps_sampler and self.sampler else InPlace(32)
            return DataLoader(Noisy(32), 4, sampler=self.sampler)

    def job(rank):
        options = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 1}
        for step in (8, 10):
            unbroken = run(None, model=Reloading(), callbacks=[SavesAt(step)], **options)
            resumed = run(None, model=Reloading(), ckpt_path="saved.ckpt", **options)
            assert resumed.contents == unbroken.contents[step:] and not resumed.warned
        return len(resumed.contents)

    assert run_ranks(2, job) == [6, 6]


@pytest.mark.parametrize("options", [{}, NO_INJECTION])
def test_an_unseeded_sampler_gets_one_order_and_a_warning_at_a_resume(options):
    def make(rank):
        return DataLoader(range(32), 4, sampler=InPlace(32, np.random.default_rng(None).shuffle))

    unbroken, resumed = zip(*unbroken_and_resumed(make, 6, max_epochs=3, **options), strict=True)
    steps = joined(one.trained for one in unbroken)
    assert [sorted(flat(steps[first : first + 4])) for first in (0, 4, 8)] == [list(range(32))] * 3
    assert not unbroken[0].warned and len(resumed[0].warned) == 1 and "resume is not exact" in resumed[0].warned[0]


def test_an_unseeded_sampler_gives_exact_evaluation():
    def job(rank):
        val = DataLoader(range(9), 2, sampler=InPlace(9, np.random.default_rng(None).shuffle))
        return flat(run(DataLoader(range(4), 2), val, max_epochs=2).evaluated)

    assert sorted(flat(run_ranks(2, job))) == sorted([*range(9)] * 2)


def test_a_sampler_that_splits_by_rank_is_not_replaced_by_rank_zeros():
    stock, ours = under_both(lambda rank: DataLoader(range(48), 3, sampler=Listed(range(rank, 48, 2))))
    assert ids_of_all(ours) == ids_of_all(stock) and "already splits by rank" in ours[0].warned[0]


def test_a_sampler_whose_length_is_wrong_or_changes():
    class Growing(Noting):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.sampler.items = range(24)

    runs = run_ranks(
        2, lambda r: run(DataLoader(range(24), 5, sampler=Listed(range(20), 18)), model=Growing(), max_epochs=2)
    )
    assert ids_of_all(runs) == sorted([*range(20), *range(24)]) and not runs[0].warned


def test_a_resume_is_exact_when_the_dataset_has_a_generator_of_its_own():
    (unbroken, resumed), _ = unbroken_and_resumed(lambda rank: DataLoader(OwnNoise(range(32)), 4, True), 2)
    assert resumed.contents == unbroken.contents[2:] and not resumed.warned and not unbroken.warned


@pytest.mark.parametrize(
    "short",
    [
        lambda: DataLoader(Noisy(8), 4, True),
        lambda: DataLoader(Stream(range(8), transform=noisy), 4),
        lambda: DataLoader(Stream(range(12), transform=noisy, steps_per_epoch=2), 4),
        lambda: DataLoader(MultiTask({"only": Noisy(8)}), 4),
    ],
)
def test_a_loader_that_is_cycled_has_fresh_augmentation_in_each_pass(short):
    def job(rank):
        batches = fit(
            {"short": short(), "long": DataLoader(range(40), 4)}, AnyBatch(), strategy=OURS, max_epochs=3
        ).batches
        rows = [batch["short"] for batch in batches]
        return flat((row["batch"] if isinstance(row, dict) else row)[:, 1].tolist() for row in rows)

    draws = flat(run_ranks(2, job))
    assert len(set(draws)) == len(draws) == 120


def test_a_cycled_loader_is_told_the_trainers_epoch():
    class Told(Counting):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch] * 4)

    def job(rank):
        loaders = [DataLoader(range(3), 2, sampler=Listed([0] * 12)), DataLoader(Told(4), 2)]
        return [told[0].item() for _, told in fit(loaders, AnyBatch(), strategy=OURS, max_epochs=2).batches]

    assert run_ranks(2, job) == [[0, 0, 0, 1, 1, 1]] * 2


def test_the_trainer_still_leads_to_the_users_own_attributes():
    class Named(DataLoader):
        name = "mine"

    class Curriculum(Triples):
        def keep(self, count):
            self.count = count

    class Reaching(Noting):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.batch_sampler.keep(self.trainer.train_dataloader.name)

    def job(rank):
        run(Named(range(21), batch_sampler=(sampler := Curriculum())), model=Reaching(), **NO_INJECTION)
        return sampler.count

    assert run_ranks(2, job) == ["mine"] * 2


class Gathering(Noting):
    def validation_step(self, batch, batch_idx):
        self.evaluated.append(self.all_gather(batch).flatten().tolist())
        self.log("step", batch.float().mean(), on_step=True, sync_dist=True)


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_evaluation_that_syncs_in_each_step_is_padded_as_under_ddp(batch_size):
    def job(rank):
        options = {"model": Gathering(), "max_epochs": 2, "num_sanity_val_steps": -1}
        return run(DataLoader(range(4), 2), DataLoader(range(7), batch_size), **options)

    first, second = run_ranks(2, job)
    assert first.evaluated == second.evaluated and len(flat(first.evaluated)) == 3 * 8
    assert set(flat(first.evaluated)) == set(range(7)) and len(first.warned) == 1 and "those twice" in first.warned[0]


def test_a_training_step_may_gather_its_last_batch():
    class Contrastive(Noting):
        def training_step(self, batch, batch_idx):
            return super().training_step(self.all_gather(batch).flatten(), batch_idx)

    first, second = run_ranks(2, lambda rank: run(DataLoader(range(13), 4), model=Contrastive()))
    assert first.trained == second.trained and set(first.ids) == set(range(13)) and len(first.ids) == 14


def test_the_datamodule_still_refuses_an_all_gather_of_unequal_shares():
    class AtTheEnd(Recorder):
        def on_test_epoch_end(self):
            self.all_gather(torch.tensor(flat(self.evaluated)))

    def job(rank):
        make_trainer().test(AtTheEnd(), PartitionedDataModule(test=range(7), batch_size=3), verbose=False)

    assert all("[(4,), (3,)]" in str(error) for error in errors_on_ranks(2, job, 30))


def test_ranks_of_unequal_length_that_stop_early_may_gather():
    class Gathers(Noting):
        def training_step(self, batch, batch_idx):
            return super().training_step(self.all_gather(batch).flatten(), batch_idx)

    def job(rank):
        loader = DataLoader(range(100 * rank, 100 * rank + 8 + 2 * rank), 2)
        return len(run(loader, model=Gathers(), max_steps=4, **NO_INJECTION).trained)

    assert run_ranks(2, job, timeout=30) == [4, 4]


class Unsynced(Noting):
    def validation_step(self, batch, batch_idx):
        self.log("mean", batch.double().mean(), batch_size=len(batch))


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_validation_that_each_rank_ran_whole_without_a_sync_stays_whole(sanity_steps):
    def job(rank):
        found = []
        for val, options in ((range(8), NO_INJECTION), (Counting(8), {})):
            model, loaders = Unsynced(), (DataLoader(range(4), 2, sampler=range(4)), DataLoader(val, 2))
            options = options | {"max_epochs": 2, "num_sanity_val_steps": sanity_steps, "callbacks": [PartitionAudit()]}
            found.append((run(*loaders, model=model, **options).warned, model.trainer.callback_metrics["mean"].item()))
        return found

    for (warned, mean), (_, other_mean) in zip(*run_ranks(2, job), strict=True):
        assert mean == other_mean == 3.5 and "each rank evaluates" in warned[0]


def test_shares_that_a_hook_gives_the_sampler_are_refused_with_a_remedy_that_works():
    class Sharing(Noting):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.sampler.items = range(self.global_rank, 24, 2)

    def job(rank):
        sampler = Listed(range(24))
        with pytest.raises(RankMismatchError, match="rank and num_replicas"):
            run(DataLoader(range(24), 3, sampler=sampler), model=Sharing(), **NO_INJECTION)
        sampler.rank, sampler.num_replicas = rank, 2
        return run(DataLoader(range(24), 3, sampler=sampler), model=Sharing(), **NO_INJECTION)

    assert ids_of_all(run_ranks(2, job)) == list(range(24))


def test_a_checkpoint_opens_when_its_loader_is_no_longer_upgraded():
    def job(rank):
        run(DataLoader(range(24), 3), callbacks=[SavesAt(2)])
        checkpoint = torch.load("saved.ckpt", weights_only=True)
        state = checkpoint["lightning_distpart"]["lightning_distpart"]
        checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [state]  # as the release wrote it
        torch.save(checkpoint, f"released-{rank}.ckpt")
        left_alone = run(OwnIterator(range(24), 3), ckpt_path=f"released-{rank}.ckpt")
        return left_alone, run(DataLoader(range(24), 3), strategy="ddp", ckpt_path="saved.ckpt")

    left_alone, stock = run_ranks(2, job)[0]
    assert len(left_alone.trained) == len(stock.trained) == 2 and "resume is Lightning's own" in left_alone.warned[-1]


def test_what_plain_ddp_puts_up_with_is_no_error():
    class Scheduled(list):
        def set_epoch(self, epoch, epochs):
            raise AssertionError("nobody calls this")

    class Growing(Noting):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.append(0)
            sampler = self.trainer.train_dataloader.sampler
            self.evaluated.append((sampler.rank, sampler.num_replicas, sampler.num_samples, sampler.total_size))

    def job(rank):
        growing = run(DataLoader(Scheduled(range(12)), 3, sampler=Listed(range(12))), model=Growing(), max_epochs=2)
        return growing, run(DataLoader(range(8 + 8 * rank), 2 + 2 * rank))

    growing, uneven = run_ranks(2, job)[1]
    assert growing.evaluated == [(1, 2, 6, 12)] * 2 and list(map(len, uneven.trained)) == [4, 4]
