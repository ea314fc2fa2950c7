"""`sample_ids` against samples that carry their own ids."""

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from lightning_distpart import (
    Balanced,
    Bucketed,
    MultiTask,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    Rebalance,
    Scattered,
    Stream,
    Uniform,
    sample_ids,
)
from tests.documents import Documents, document, documents_in, length_of, lengths_of
from tests.ranks import run_ranks
from tests.streams import Counting, numbered_shards
from tests.toys import Recorder, flat, make_trainer, sized

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = [23, 5, 0, 40, 17, 31, 9, 12]
EVEN = {"rows": 1, "plain": 1, "shards": 1}


def value_of(id_):
    """The sample that an id names. A shard's samples begin at 1000 times its index."""
    if not isinstance(id_, tuple):
        return id_
    return value_of(id_[1]) if isinstance(id_[0], str) else 1000 * id_[0] + id_[1]


def require_match(ids, batch):
    if isinstance(batch, dict) and "task" in batch:
        tasks = batch["task"]
        assert [task for task, _ in ids] == ([tasks] * len(ids) if isinstance(tasks, str) else tasks)
        require_match(ids, batch["batch"])
    elif isinstance(batch, dict) and "seq_idx" in batch:
        rows = [row[1] if isinstance(row, tuple) else row for row in ids]
        assert [list(map(value_of, row)) for row in rows] == documents_in(batch)
    elif isinstance(batch, dict | list):
        assert type(ids) is type(batch) and len(ids) == len(batch)
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            require_match(ids[key], batch[key])
    elif batch is None:
        assert ids is None
    else:
        assert list(map(value_of, ids)) == batch.tolist()


class Checks:
    """Compares the ids with the batch in every step, and in hooks before and after it."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, batch_idx=0, dataloader_idx=0):
        require_match(ids := sample_ids(self.trainer), batch)
        self.seen.append(ids)
        return self.weight.square()

    validation_step = test_step = predict_step = training_step

    def on_after_batch_transfer(self, batch, dataloader_idx):
        require_match(sample_ids(self.trainer), batch)
        return batch

    def on_train_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        ids = sample_ids(self.trainer)
        if self.trainer.training and getattr(self.trainer.datamodule, "virtual_devices", None):
            own, ids = ids, self.seen[-1]  # those of the other virtual devices follow
            assert own[: len(ids)] == ids
        require_match(ids, batch)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Checking(Checks, L.LightningModule):
    pass


def is_rare(value):
    return value % 5 == 0


def tasks():
    return {
        "rows": range(30),
        "plain": Stream(Counting(37), shuffle_buffer=6),
        "shards": numbered_shards(SIZES, shuffle_buffer=8),
    }


SOURCES = {
    "indices": lambda: range(50),
    "balanced": lambda: Balanced(range(40), [0] * 30 + [1] * 10),
    "bucketed": lambda: Bucketed(range(40), np.arange(40) % 7 + 1, max_tokens=16),
    "scattered": lambda: Scattered(lambda: list(range(40))),
    "stream": lambda: Stream(Counting(50)),
    "shuffled stream": lambda: Stream(Counting(50), shuffle_buffer=7),
    "endless stream": lambda: Stream(Counting(13), shuffle_buffer=20, steps_per_epoch=7),
    "rebalanced stream": lambda: Stream(Counting(60), shuffle_buffer=7, rebalance=Rebalance(is_rare, method="over")),
    "shards": lambda: numbered_shards(SIZES),
    "sized shards": lambda: numbered_shards(SIZES, sizes=SIZES, shuffle_buffer=12),
    "repeated shards": lambda: numbered_shards(SIZES, shuffle_buffer=12, on_exhausted="repeat"),
    "endless shards": lambda: numbered_shards([7, 9, 5], shuffle_buffer=6, steps_per_epoch=9),
    "one shard": lambda: numbered_shards([60], shuffle_buffer=6),
    "rebalanced shards": lambda: numbered_shards(
        SIZES, shuffle_buffer=8, rebalance=Rebalance(is_rare, method="hybrid")
    ),
    "packed": lambda: Packed(Documents(50), 16, lengths=lengths_of(range(50))),
    "packed stream": lambda: Packed(Stream(Counting(50), transform=document, shuffle_buffer=7), 16),
    "packed shards": lambda: Packed(numbered_shards(SIZES, transform=document, shuffle_buffer=12), 32),
    "packed rebalanced shards": lambda: Packed(
        numbered_shards(SIZES, transform=document, rebalance=Rebalance(is_rare, method="hybrid")), 32
    ),
    "bucketed stream": lambda: Bucketed(Stream(Counting(90), shuffle_buffer=7), length_of, max_tokens=50),
    "bucketed shards": lambda: Bucketed(numbered_shards(SIZES, shuffle_buffer=12), length_of, max_tokens=50),
    "packed tasks by sample": lambda: MultiTask(
        {"rows": SOURCES["packed"](), "plain": Packed(Stream(Counting(37), transform=document), 16)},
        weights={"rows": 1, "plain": 1},
        steps_per_epoch=12,
        mix="sample",
    ),
    "tasks by step": lambda: MultiTask(tasks(), weights=EVEN, steps_per_epoch=12),
    "tasks by sample": lambda: MultiTask(tasks(), weights=EVEN, steps_per_epoch=12, mix="sample"),
}


def fit_and_resume(name, **options):
    """Return the ids of an unbroken run, having checked that a resumed one has the same."""

    def fit(model, ckpt_path=None, **limits):
        trainer = make_trainer(max_epochs=2, **limits)
        trainer.fit(model, sized(PartitionedDataModule, SOURCES[name](), batch_size=3, **options), ckpt_path=ckpt_path)
        return trainer

    fit(whole := Checking())
    fit(first := Checking(), max_steps=2).save_checkpoint("two.ckpt")
    fit(rest := Checking(), "two.ckpt")
    assert len(rest.seen) > 3 and first.seen + rest.seen == whole.seen, name
    return whole.seen


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_before_and_after_a_resume(name):
    assert fit_and_resume(name)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"virtual_devices": 4}, {"num_workers": 2}], ids=str)
def test_every_source_on_ranks(options):
    first, second = run_ranks(2, lambda _: [fit_and_resume(name, drop_last=False, **options) for name in SOURCES], 300)
    assert all(mine != theirs for mine, theirs in zip(first, second, strict=True))


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", ["indices", "shuffled stream", "sized shards", "tasks by sample"])
def test_virtual_devices(name):
    assert fit_and_resume(name, virtual_devices=2)


@pytest.mark.slow
def test_a_resume_on_another_number_of_ranks():
    def fit(name, ckpt_path=None, **limits):
        trainer, model = make_trainer(max_epochs=2, **limits), Checking()
        trainer.fit(model, sized(PartitionedDataModule, SOURCES[name](), global_batch_size=6), ckpt_path=ckpt_path)
        trainer.save_checkpoint(f"{name}.ckpt")
        return len(model.seen)

    names = [name for name in SOURCES if name != "scattered"]
    run_ranks(2, lambda _: [fit(name, max_steps=3) for name in names])
    assert all(fit(name, f"{name}.ckpt") for name in names)


def test_a_long_rebalanced_stream_keeps_only_its_latest_records():
    source = Stream(Counting(30_000), shuffle_buffer=100, rebalance=Rebalance(is_rare, method="hybrid"))
    make_trainer().fit(model := Checking(), sized(PartitionedDataModule, source, batch_size=1000))
    assert len(model.seen) >= 29


def evaluate_everywhere():
    def sets():
        return [Uniform(range(7)), Stream(Counting(9)), numbered_shards(SIZES, sizes=SIZES), MultiTask(tasks())]

    counts = []
    for stage in ("fit", "validate", "test", "predict"):
        data, model = PartitionedDataModule(range(16), sets(), sets(), sets(), batch_size=8), Checking()
        getattr(make_trainer(num_sanity_val_steps=2), stage)(model, datamodule=data)
        counts.append(sum(map(len, model.seen)))
    return counts[1:]


def test_the_divided_last_batches_of_a_bucketed_stream():
    def job(rank):
        data = sized(
            PartitionedDataModule, test=Bucketed(Stream(Counting(7)), lambda _: 1, max_tokens=50), batch_size=1
        )
        make_trainer().test(model := Checking(), data)
        return flat(model.seen)

    assert sorted(flat(run_ranks(2, job))) == [(0, record) for record in range(7)]


class PerRank(IterableDataset):
    def __iter__(self):
        first = 1000 * torch.distributed.get_rank()
        return iter(range(first, first + 12))


@pytest.mark.slow
def test_evaluation_upgraded_loaders_and_presplit_streams_on_ranks():
    def job(rank):
        loaders = [
            DataLoader(range(20), 3, shuffle=True),
            DataLoader(range(20), batch_sampler=[[1, 5], [2, 7, 9], [3], [19, 0]]),
            DataLoader(torch.arange(20), None, sampler=BatchSampler(RandomSampler(range(20)), 5, False)),
            DataLoader(Counting(20), 3),
            PartitionedLoader(Stream(PerRank(), presplit=True, shuffle_buffer=4), batch_size=3),
        ]
        for loader in loaders:
            make_trainer(strategy="ddp_partitioned", max_epochs=2).fit(model := Checking(), loader)
            assert model.seen
        make_trainer(strategy="ddp_partitioned").predict(model := Checking(), DataLoader(range(9), 2))
        data = PartitionedDataModule(SOURCES["shards"](), Stream(Counting(9)), batch_size=8)
        make_trainer(callbacks=[PartitionAudit(skip="leakage")]).fit(Checking(), data)
        return sum(map(len, model.seen)), *evaluate_everywhere()

    total = 7 + 9 + sum(SIZES) + 30 + 37 + sum(SIZES)
    assert np.sum(run_ranks(2, job), axis=0).tolist() == [9, total, total, total]


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
@pytest.mark.parametrize("sizes", [(4, 10, 6), (10, 4, 2), (2, 6, 10)])
@pytest.mark.parametrize("streamed", [False, True])
def test_several_training_loaders(mode, sizes, streamed):
    a, b, c = (
        PartitionedLoader(Stream(Counting(n), shuffle_buffer=3) if streamed else range(n), batch_size=2) for n in sizes
    )
    make_trainer(max_epochs=2).fit(model := Checking(), CombinedLoader({"a": a, "more": [b, c]}, mode))
    assert len(model.seen) == (min(sizes) if mode == "min_size" else max(sizes))


def test_workers_and_the_other_namespace():
    class Other(Checks, pl.LightningModule):
        pass

    data = PartitionedDataModule(range(9), Stream(Counting(5)), batch_size=3, num_workers=1, persistent_workers=True)
    pl.Trainer(accelerator="cpu", barebones=True, max_epochs=2, limit_train_batches=2).fit(model := Other(), data)
    assert len(model.seen) == 8


def test_a_step_that_takes_an_iterator():
    class Taking(Recorder):
        def training_step(self, dataloader_iter):
            batch = next(dataloader_iter)[0]
            require_match(sample_ids(self.trainer), batch)
            self.trained.append(batch)
            return self.loss(batch)

        validation_step = training_step

    data = PartitionedDataModule(range(6), [Stream(Counting(4)), Stream(Counting(2))], batch_size=2)
    make_trainer().fit(model := Taking(), data)
    assert len(model.trained) == 6


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_start", "on_validation_epoch_end"])
def test_outside_a_batch(hook):
    callback = L.Callback()
    setattr(callback, hook, lambda trainer, _: sample_ids(trainer))
    with pytest.raises(RuntimeError, match="no batch in hand"):
        make_trainer(callbacks=[callback]).fit(Checking(), PartitionedDataModule(range(4), range(4), batch_size=2))


def test_where_ids_are_not_known():
    with pytest.raises(RuntimeError, match=r"samples are not known.*PartitionedDataModule"):
        make_trainer().fit(Checking(), DataLoader(range(4)))
    with pytest.raises(RuntimeError, match="no batch in hand"):
        sample_ids(make_trainer())
    with pytest.raises(TypeError, match=r"not a Checking.*self\.trainer"):
        sample_ids(Checking())
