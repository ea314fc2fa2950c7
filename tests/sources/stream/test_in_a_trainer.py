import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torchmetrics import CatMetric

from lightning_distpart import (
    PartitionAudit,
    PartitionedDataModule,
    RankMismatchError,
    Rebalance,
    Stream,
)
from tests.audit.projects import verdicts
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import Counting, Shuffling, epoch_of, noisy, ranks_of, sharded, sweep, write_shards
from tests.toys import Recorder, fit, flat, joined, make_trainer
from tests.trainer.test_resume import (
    OneCycle,
    Scheduled,
    assert_resumes_from_everywhere,
    stop_after,
)


def trained(world_size, make_data, **options):
    return joined(run_ranks(world_size, lambda rank: fit(make_data(), **options).trained))


def test_each_id_comes_once_and_the_audit_agrees():
    def job(rank):
        audit = PartitionAudit()
        data = PartitionedDataModule(Counting(99), Counting(9), batch_size=4, num_workers=2)
        return fit(data, callbacks=[audit], num_sanity_val_steps=1).trained, audit.report

    batches, (report, _) = zip(*run_ranks(2, job), strict=True)
    assert joined(batches) == torch.arange(96).view(12, 8).tolist()
    assert not report.findings and verdicts(report)["overlap"] == verdicts(report, "val")["overlap"] == "passed"
    assert [(rank.unique, rank.dropped) for rank in report.passes[-1].ranks] == [(48, 3)] * 2


def test_uneven_ranks_with_accumulation_step_and_validate_together():
    def job(rank):
        stream, audit = Stream(range(100 * rank, 104 * rank + 28), presplit=True), PartitionAudit()
        data, model = PartitionedDataModule(stream, range(4), batch_size=4), Recorder()
        trainer = make_trainer(accumulate_grad_batches=4, max_epochs=2, callbacks=[audit])
        trainer.fit(model, data)
        return len(model.trained), trainer.global_step, len(model.evaluated), audit.report.passes[-1].ranks[0].dropped

    assert run_ranks(2, job) == [(14, 4, 2, 4)] * 2


@pytest.mark.parametrize(("context", "world_size"), [("fork", 2), ("spawn", 1)])
@pytest.mark.slow
def test_persistent_workers_give_the_epochs_of_a_run_without_them(context, world_size):
    options = {"num_workers": world_size, "persistent_workers": True, "multiprocessing_context": context}
    alone = ranks_of(lambda: Stream(Shuffling(24), shuffle_buffer=4), 1, batch_size=8)
    data = PartitionedDataModule(Stream(Shuffling(24), shuffle_buffer=4), global_batch_size=8, **options)
    assert trained(world_size, lambda: data, max_epochs=3) == flat(epoch_of(alone) for _ in range(3))


class Scoring(Recorder):
    def __init__(self):
        super().__init__()
        self.labels, self.norm = CatMetric(), torch.nn.BatchNorm1d(1)

    def test_step(self, batch):
        self.labels.update(batch)
        self.log("one", 1.0, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(batch))

    def on_test_epoch_end(self):
        self.scored = sorted(self.labels.compute().long().tolist())


@sweep(
    ("size", "workers", "make"),
    [
        (101, 0, lambda size, paths: Counting(size)),
        (33, 0, lambda size, paths: Stream(range(size), shuffle_buffer=8)),
        (50, 2, lambda size, paths: sharded(paths)),
        (50, 2, lambda size, paths: sharded(paths, sizes=[50])),
    ],
    quick=[3],
)
def test_evaluation_on_four_ranks_is_exact(size, workers, make):
    paths = write_shards([50])

    def job(rank):
        model, data = Scoring(), PartitionedDataModule(test=make(size, paths), batch_size=8, num_workers=workers)
        (logged,) = make_trainer().test(model, data, verbose=False)
        return model.scored, logged["one_epoch"]

    assert run_ranks(4, job) == [(list(range(size)), pytest.approx(1.0))] * 4


@sweep(
    ("make", "batch_size", "remedy"),
    [
        (lambda rank: Stream(range(3 * rank, 3 + 8 * rank), presplit=True), 2, "presplit"),
        (lambda rank: Counting(11), 1, "eval_batch_size"),
        (lambda rank: Stream.from_shards([range(4), range(4, 11)], iter, sizes=[4, 7]), 1, "eval_batch_size"),
    ],
    quick=[0],
)
def test_uneven_evaluation_is_exact_and_refuses_a_sync_in_each_step(make, batch_size, remedy):
    def data(rank):
        return PartitionedDataModule(range(4), make(rank), make(rank), batch_size=batch_size)

    scored = run_ranks(2, lambda rank: flat(fit(data(rank), limit_val_batches=6).evaluated))
    assert sorted(flat(scored)) == list(range(11))
    errors = errors_on_ranks(2, lambda rank: make_trainer().test(Scoring(), data(rank)), timeout=30)
    assert all(remedy in str(error) for error in errors)


def test_predictions_come_with_their_positions():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            assert prediction == batch_indices
            module.evaluated.append(batch_indices)

    def job(rank):
        model, data = Recorder(), PartitionedDataModule(predict=Counting(9), batch_size=4, num_workers=2)
        make_trainer(callbacks=[Writer()]).predict(model, data)
        return model.evaluated

    assert flat(joined(run_ranks(2, job))) == list(range(9))


SIZES = [7, 4, 9, 3, 5]
SETTINGS = {
    "whole": (lambda _: Stream(Shuffling(22), shuffle_buffer=6, transform=noisy), Scheduled, {"val_check_interval": 2}),
    "accumulation": (lambda _: Counting(22), Scheduled, {"accumulate_grad_batches": 3}),
    "limit": (lambda _: Stream(range(99), shuffle_buffer=6), Scheduled, {"limit_train_batches": 3}),
    "steps": (lambda _: Stream(Shuffling(22), steps_per_epoch=4), OneCycle, {"reload_dataloaders_every_n_epochs": 2}),
    "shards": (lambda paths: sharded(paths, shuffle_buffer=4, transform=noisy), Scheduled, {}),
    "sizes": (lambda paths: sharded(paths, sizes=SIZES), OneCycle, {"accumulate_grad_batches": 2}),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_resume_from_every_place_a_checkpoint_is_taken(name):
    paths, (make, model, options) = write_shards(SIZES), SETTINGS[name]

    def data():
        return PartitionedDataModule(make(paths), Counting(3), global_batch_size=4)

    assert_resumes_from_everywhere(2 if name in ("shards", "sizes") else 1, data, model, **options)


@sweep("rebalance", [None, Rebalance(lambda number: number % 4 == 0, method="hybrid")], quick=[0])
def test_a_shuffled_stream_resumes_on_another_layout(rebalance):
    def data(workers):
        stream = Stream(range(200), shuffle_buffer=32, rebalance=rebalance)
        return PartitionedDataModule(stream, global_batch_size=8, num_workers=workers)

    unbroken = fit(data(0), max_epochs=2).trained
    run_ranks(2, lambda rank: stop_after(5, data(2)) and None)
    assert trained(4, lambda: data(1), ckpt_path="stopped.ckpt", max_epochs=2) == unbroken[5:]
    assert rebalance or sorted(flat(unbroken[:25])) == list(range(200))


def test_one_rank_may_look_at_the_data_in_a_callback():
    class Looking(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.is_global_zero:
                assert len(next(iter(trainer.train_dataloader))) == len(next(iter(trainer.datamodule.val_dataloader())))

    paths = write_shards([8] * 4)
    batches = trained(
        2, lambda: PartitionedDataModule(sharded(paths), Counting(9), batch_size=4), callbacks=[Looking()]
    )
    assert sorted(flat(batches)) == list(range(32))


@pytest.mark.slow
def test_shards_listed_in_another_order_are_refused():
    paths = write_shards([4, 4])
    errors = errors_on_ranks(2, lambda rank: fit(PartitionedDataModule(sharded(paths[:: 1 - 2 * rank]), batch_size=2)))
    assert all(isinstance(error, RankMismatchError) and "shard names" in str(error) for error in errors)


def hugging_face(tmp_path):
    datasets = pytest.importorskip("datasets")
    files = list(map(str, write_shards([12] * 8)))
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=tmp_path / "cache")


REAL = {
    "Hugging Face": lambda tmp: hugging_face(tmp),
    "Hugging Face, shuffled": lambda tmp: hugging_face(tmp).shuffle(seed=0, buffer_size=8),
    "Hugging Face shards": lambda tmp: Stream.from_shards(hugging_face(tmp)),
    "Hugging Face shards, shuffled": lambda tmp: Stream.from_shards(hugging_face(tmp).shuffle(seed=0, buffer_size=8)),
}


@sweep("name", REAL, quick=[3])
def test_hugging_face_streams_come_once_each(name, tmp_path):
    def collate(samples):
        return torch.tensor([sample["id"] for sample in samples])

    data = PartitionedDataModule(REAL[name](tmp_path), batch_size=4, num_workers=2, collate_fn=collate)
    drawn = flat(trained(2, lambda: data, max_epochs=2))
    assert sorted(drawn[:96]) == sorted(drawn[96:]) == list(range(96))


@pytest.mark.parametrize("cut", [lambda data: data.skip(8).map(dict), lambda data: data.take(8)])
def test_a_hugging_face_dataset_that_counts_across_shards_is_not_taken_apart(cut, tmp_path):
    with pytest.raises(ValueError, match=r"(skip|take)\(\).*Stream\(dataset\)"):
        Stream.from_shards(cut(hugging_face(tmp_path)))


def test_reloaded_shards_start_from_their_beginning():
    class Changing(PartitionedDataModule):
        def train_dataloader(self):
            self.train = Stream.from_shards([[8, 9, 10], [7]][self.trainer.current_epoch], range, steps_per_epoch=3)
            return super().train_dataloader()

    model = fit(Changing(batch_size=2), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert flat(model.trained) == list(range(6)) * 2


@pytest.mark.slow
def test_one_rank_may_look_at_the_validation_data_after_a_fit():
    def job(rank):
        fit(data := PartitionedDataModule(Counting(8), Counting(8), batch_size=2))
        return rank or next(iter(data.val_dataloader())).tolist()

    assert run_ranks(2, job, timeout=30) == [[0, 1], 1]
