"""Looking at a loader, reloading it, and optimisers that Lightning does not see, all leave a run as it is."""

import gc
import itertools
import multiprocessing
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_distpart import (
    Bucketed,
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    Scattered,
    Stream,
)
from tests.ranks import run_ranks
from tests.streams import Shuffling, count_read, numbered_shards, numbers, reads
from tests.toys import Recorder, fit, flat, ids_of, make_trainer, sized
from tests.trainer.test_resume import assert_resumes_from_everywhere


class OnAnything(Recorder):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["batch"] if isinstance(batch, dict) else batch, batch_idx)


class Told(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return 100 * self.epoch + index


class CountsInItself(IterableDataset):
    def __iter__(self):
        self.next = 0
        return self

    def __next__(self):
        if self.next == 192:
            raise StopIteration
        self.next += 1
        return self.next


class NestedState(IterableDataset):
    def __init__(self):
        self.place = {"next": 0}

    def __iter__(self):
        while self.place["next"] < 192:
            self.place["next"] += 1
            yield self.place["next"]
        self.place["next"] = 0

    def state_dict(self):
        return dict(self.place)

    def load_state_dict(self, state):
        self.place.update(state)


SOURCES = {
    "stream with a state": (NestedState, 48),
    "indexed": (lambda: range(24), 6),
    "stream": (lambda: Shuffling(24), 6),
    "stream with a counter": (CountsInItself, 48),
    "stream with steps": (lambda: Stream(Shuffling(22), steps_per_epoch=4), 4),
    "shards": (lambda: numbered_shards([6] * 4), 6),
    "counted shards": (lambda: numbered_shards([5, 7, 12], sizes="count"), 6),
    "bucketed": (lambda: Bucketed(range(24), [5] * 24, max_tokens=10), 6),
    "scattered": (lambda: Scattered(lambda: range(24)), 6),
    "tasks": (lambda: MultiTask({"a": Told(), "b": numbered_shards([9, 4])}, weights=[3, 1], steps_per_epoch=8), 8),
}


class Looks(OnAnything):
    """Rank 0 alone reads the training data, from every kind of hook."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def look(self, loader):
        if self.global_rank == 0:
            next(iter(loader))
            self.counts.append(sum(1 for _ in loader))

    def configure_optimizers(self):
        self.look(self.trainer.datamodule.train_dataloader())
        _ = self.trainer.estimated_stepping_batches
        self.look(self.trainer.train_dataloader)
        return super().configure_optimizers()

    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            self.look(self.trainer.train_dataloader)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_start(self):
        self.look(self.trainer.train_dataloader)

    on_train_epoch_end = on_train_epoch_start


@pytest.mark.slow
@pytest.mark.sweep(every=5)
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in SOURCES]
    + [
        pytest.param(name, {"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow)
        for name in ("indexed", "tasks")
    ],
)
def test_one_rank_sees_a_whole_pass_from_any_hook_and_moves_nothing(name, options):
    make, length = SOURCES[name]

    def job(rank):
        expected = fit(sized(PartitionedDataModule, make(), batch_size=2), OnAnything(), max_epochs=2).trained
        model, data = Looks(), sized(PartitionedDataModule, make(), batch_size=2, **options)
        (trainer := make_trainer(max_epochs=2, callbacks=[PartitionAudit(skip=["determinism"])])).fit(model, data)
        state = data.state_dict()
        model.look(trainer.train_dataloader)
        model.look(data.train_dataloader())
        assert model.trained == expected and data.state_dict() == state
        return model.counts

    assert run_ranks(2, job, timeout=60) == [[length] * 10, []]


def test_one_rank_may_list_uncounted_shards_or_look_from_a_thread():
    class Looking(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.is_global_zero:
                with ThreadPoolExecutor(1) as thread:
                    assert len(thread.submit(list, trainer.train_dataloader).result()) == 2
                assert len(list(trainer.datamodule.test_dataloader())) == 3

    def job(rank):
        data = PartitionedDataModule(Stream(range(8)), test=numbered_shards([5, 7], sizes="count"), batch_size=2)
        return len(fit(data, callbacks=[Looking()]).trained)

    assert run_ranks(2, job, timeout=30) == [2, 2]


def test_a_peek_does_not_run_a_users_sampler_again():
    class Rotating:
        def __init__(self):
            self.order = list(range(12))

        def __len__(self):
            return 12

        def __iter__(self):
            random.shuffle(self.order)
            return iter(self.order)

    class Looking(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            assert len(list(trainer.train_dataloader)) == 3

        on_train_epoch_end = on_train_epoch_start

    def trained(*callbacks):
        loader = DataLoader(range(12), 4, sampler=Rotating())
        return fit(loader, strategy="ddp_partitioned", max_epochs=3, callbacks=list(callbacks)).trained

    assert run_ranks(1, lambda rank: trained(Looking())) == run_ranks(1, lambda rank: trained())


def test_after_a_fit_its_loader_serves_another_trainer_or_a_loop_that_sets_the_epoch():
    fit(data := PartitionedDataModule(range(8), batch_size=8))
    unbroken = fit(PartitionedDataModule(range(8), batch_size=8), max_epochs=3).trained
    assert fit(data.train_dataloader(), max_epochs=3).trained == unbroken
    loader = data.train_dataloader()
    assert [ids_of(batch) for _ in range(2) for batch in loader] == unbroken[:1] * 2
    loader.set_epoch(1)
    assert [ids_of(batch) for _ in range(2) for batch in loader] == unbroken[1:]


class ByHand(Recorder):
    def __init__(self, optimiser):
        super().__init__()
        self.automatic_optimization, self.optimiser = False, optimiser

    def configure_optimizers(self):
        return None if self.optimiser == "none" else super().configure_optimizers()

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        if self.optimiser == "raw":
            self.optimizers(use_pl_optimizer=False).step()
        elif self.optimiser == "every other batch" and batch_idx % 2:
            self.optimizers().step()


class SavesAfter(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if len(module.trained) == 4:
            trainer.save_checkpoint("fourth.ckpt")


@pytest.mark.filterwarnings("ignore:.*configure_optimizers")
@pytest.mark.parametrize(("optimiser", "kept"), [("raw", 4), ("none", 4), ("every other batch", 3), ("unused", 3)])
def test_only_a_restart_replays_an_unfinished_window(optimiser, kept):
    def trained(path=None, **options):
        data = PartitionedDataModule(Stream(range(100), steps_per_epoch=3), batch_size=2)
        return flat(fit(data, ByHand(optimiser), path, max_epochs=3, **options).trained)

    assert trained(callbacks=[SavesAfter()]) == list(range(18))
    assert trained("fourth.ckpt") == list(range(2 * kept, 18))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("as_task", [False, True])
def test_reloading_keeps_no_old_workers_or_datasets(as_task):
    datasets, counts = weakref.WeakSet(), []

    class Reloaded(PartitionedDataModule):
        def train_dataloader(self):
            datasets.add(dataset := Told())
            self.train = MultiTask({"a": dataset}) if as_task else dataset
            return super().train_dataloader()

    class Counts(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 0:
                workers = len(multiprocessing.active_children())
                gc.collect()
                counts.append((workers, len(datasets)))

    def job(rank):
        data, callbacks = Reloaded(batch_size=2, num_workers=2, persistent_workers=True), [Counts(), PartitionAudit()]
        gc.freeze()  # so that collecting is quick
        fit(data, OnAnything(), max_epochs=6, reload_dataloaders_every_n_epochs=1, callbacks=callbacks)
        return counts

    assert run_ranks(1, job) == [[(2, 1)] * 6]


def endless():
    for number in itertools.count():
        count_read()
        yield number


class Shift:
    by = 0

    def __call__(self, number):
        return number + self.by


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("as_task", [False, True])
def test_the_same_source_is_not_read_again_after_a_reload(as_task, workers):
    class Reloaded(PartitionedDataModule):
        def train_dataloader(self):
            if self.train is None and as_task:
                self.train = MultiTask({"a": Stream(endless)}, weights=[1], steps_per_epoch=10)
            elif self.train is None:
                self.train = Stream(endless, steps_per_epoch=10)
            return super().train_dataloader()

    data = Reloaded(batch_size=200, num_workers=workers)
    model = fit(data, OnAnything(), max_epochs=10, reload_dataloaders_every_n_epochs=1)
    assert flat(model.trained) == list(range(20_000)) and reads() < 26_000


LEVEL = 0


class Curriculum(PartitionedDataModule):
    """Adds 100 for each epoch to its samples, in one of many ways."""

    def __init__(self, way, workers):
        super().__init__(batch_size=2, num_workers=workers)
        self.way, self.shift, self.array = way, Shift(), np.zeros(1, int)

    def train_dataloader(self):
        global LEVEL
        LEVEL = self._level = self.shift.by = self.array[0] = self.hparams["level"] = 100 * self.trainer.current_epoch
        transforms = {
            "object": self.shift,
            "trainer": lambda number: number + 100 * self.trainer.current_epoch,
            "hparams": lambda number: number + self.hparams.level,
            "private": lambda number: number + self._level,
            "global": lambda number: number + LEVEL,
            "array": lambda number: number + int(self.array[0]),
        }
        if self.way == "stream":
            self.train = Stream(lambda: itertools.count(self._level), steps_per_epoch=1)
        else:
            self.train = Stream(range(99), transform=transforms[self.way], steps_per_epoch=1)
        return super().train_dataloader()


@pytest.mark.sweep(every=4)
@pytest.mark.filterwarnings("ignore:Sample . of the stream is not the one")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("way", ["object", "trainer", "hparams", "private", "global", "array", "stream"])
def test_a_reload_takes_up_what_was_changed_in_place(way, workers):
    model = fit(Curriculum(way, workers), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert model.trained == [[0, 1], [102, 103], [204, 205]]


class Anew(PartitionedDataModule):
    def __init__(self, make, workers=0):
        super().__init__(batch_size=2, num_workers=workers)
        self.make = make

    def train_dataloader(self):
        self.train = self.make(self.trainer.current_epoch)
        return super().train_dataloader()


def trained_anew(make, workers=0):
    return fit(Anew(make, workers), max_epochs=3, reload_dataloaders_every_n_epochs=1).trained


@pytest.mark.filterwarnings("ignore:Sample . of .* is not the one")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_reload_takes_up_a_stream_with_another_generator(workers):
    def make(epoch):
        generator = random.Random(epoch)  # we seed it for each pass, so only its identity tells the streams apart
        epochs[generator] = epoch
        return Stream(lambda: itertools.count(100 * epochs[generator]), steps_per_epoch=1)

    epochs, expected = {}, [[0, 1], [102, 103], [204, 205]]
    assert trained_anew(make, workers) == expected


@pytest.mark.filterwarnings("ignore:Sample . of .* is not the one")
@pytest.mark.parametrize(
    ("sizes", "expected"), [((9, 9, 9), [[102, 103], [204, 205]]), ((9, 1, 9), [[100, 100], [200, 201]])]
)
def test_a_reload_takes_up_a_file_that_was_replaced(sizes, expected):
    def make(epoch):
        Path("new").write_text(" ".join(str(100 * epoch + number) for number in range(sizes[epoch])))
        Path("new").replace("part")
        return Stream.from_shards(["part"], lambda path: map(int, Path(path).read_text().split()), steps_per_epoch=1)

    assert trained_anew(make) == [[0, 1], *expected]


def test_a_reloaded_transform_may_close_over_an_unset_variable():
    def make(epoch):
        if epoch < 0:
            unset = 0
        return Stream(range(99), transform=lambda number: unset if number < 0 else number, steps_per_epoch=1)

    assert trained_anew(make) == [[0, 1], [2, 3], [4, 5]]


def test_ranks_agree_on_keeping_their_readers():
    class Reloaded(PartitionedDataModule):
        noted = 0

        def train_dataloader(self):
            self.noted += self.trainer.is_global_zero
            self.train = Stream.from_shards([0, 1], self.read, steps_per_epoch=2)
            return super().train_dataloader()

        def read(self, shard):
            return range(100 * shard, 100 * shard + 50 + 0 * self.noted)

    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    assert len(set(flat(flat(run_ranks(2, lambda rank: fit(Reloaded(batch_size=2), **options).trained))))) == 24


def test_a_reload_onto_other_files_of_the_same_names_reads_them_whole():
    class Phases(PartitionedDataModule):
        def train_dataloader(self):
            paths = [f"/{self.trainer.current_epoch}/part"]
            self.train = Stream.from_shards(paths, lambda path: range(10 * int(path[1]), 99), steps_per_epoch=1)
            return super().train_dataloader()

    assert fit(Phases(batch_size=2), max_epochs=2, reload_dataloaders_every_n_epochs=1).trained == [[0, 1], [10, 11]]


@pytest.mark.slow
def test_a_run_whose_shards_change_at_each_reload_resumes_from_everywhere():
    class Rotating(PartitionedDataModule):
        def train_dataloader(self):
            shards = [(number, 7) for number in range(self.trainer.current_epoch, self.trainer.current_epoch + 3)]
            self.train = Stream.from_shards(shards, numbers, steps_per_epoch=4, shuffle_buffer=4)
            return super().train_dataloader()

    assert_resumes_from_everywhere(2, lambda: Rotating(batch_size=2), reload_dataloaders_every_n_epochs=1)


def test_a_reload_with_a_shard_added_repeats_nothing():
    class Growing(PartitionedDataModule):
        def train_dataloader(self):
            self.train = numbered_shards([8] * (2 + self.trainer.current_epoch), steps_per_epoch=5)
            return super().train_dataloader()

    trained = torch.tensor(fit(Growing(batch_size=2), max_epochs=3, reload_dataloaders_every_n_epochs=1).trained)
    assert len(trained.unique()) == 30
