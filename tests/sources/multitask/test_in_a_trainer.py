import random

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lightning_distpart import (
    Bucketed,
    DatasetDistributedNondeterministic,
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    RankMismatchError,
    Task,
    token_weight,
)
from tests.audit.projects import Listed, Rows, audited, verdicts
from tests.ranks import errors_on_ranks, run_ranks
from tests.sources.multitask.test_mixing import every_kind, samples_of
from tests.sources.test_bucketed import LENGTHS
from tests.streams import Counting, noisy, sharded, sweep, write_shards
from tests.toys import Noisy, Recorder, fit, flat, joined, make_trainer, sized
from tests.trainer.test_resume import Scheduled, assert_resumes_from_everywhere


class TwoHeads(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1) for name in "ab"})
        self.tasks, self.evaluated = [], []

    def training_step(self, batch):
        task = batch["task"]
        self.tasks.append(task)
        self.idle = self.heads["ab"[task == "a"]].weight
        self.before = self.idle.clone()
        self.log(task, float(task == "b"), on_step=False, on_epoch=True, sync_dist=True)
        return self.heads[task](batch["batch"].float()[:, None]).mean()

    def on_train_batch_end(self, *_):
        assert self.idle.equal(self.before)

    def validation_step(self, batch):
        self.evaluated.append(samples_of(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), weight_decay=0.1)


def test_two_heads_train_under_plain_ddp():
    def job(rank):
        tasks = {"a": DataLoader(range(900), batch_size=2, shuffle=True), "b": DataLoader(range(100), batch_size=3)}
        train, val = MultiTask(tasks, temperature=2, steps_per_epoch=400), MultiTask({"a": range(9), "b": Counting(5)})
        audit, model = PartitionAudit(), TwoHeads()
        trainer = make_trainer(callbacks=[audit], num_sanity_val_steps=0)
        trainer.fit(model, PartitionedDataModule(train, val, eval_batch_size=2, num_workers=1))
        assert not trainer.strategy._ddp_kwargs
        return model.tasks, {k: v.item() for k, v in trainer.callback_metrics.items()}, model.evaluated, audit.report

    tasks, logged, evaluated, (report, _) = zip(*run_ranks(2, job), strict=True)
    assert tasks[0] == tasks[1] and tasks[0].count("a") == 300 and logged[0] == {"a": 0.0, "b": 1.0}
    assert flat(joined(evaluated)) == [("a", index) for index in range(9)] + [("b", index) for index in range(5)]
    counts = {row.task: (row.wanted, row.actual, row.passes) for row in report.passes[-1].tasks}
    assert counts == {"a": pytest.approx((0.75, 0.75, 1200 / 900)), "b": pytest.approx((0.25, 0.25, 6))}
    assert not report.findings and verdicts(report)["tasks"] == verdicts(report)["agreement"] == "passed"
    assert "75.0%" in str(report)


def test_the_users_own_choice_of_find_unused_parameters_stands():
    def job(rank):
        data = PartitionedDataModule(MultiTask({"a": range(20), "b": range(20)}), batch_size=2)
        fit(data, TwoHeads(), strategy=DDPStrategy(find_unused_parameters=False))

    assert all("not used in producing the loss" in str(error) for error in errors_on_ranks(2, job))


def test_the_audit_warns_of_a_mixer_whose_ranks_are_on_different_tasks():
    def job(seed, rank):
        tasks = random.Random(seed).choices("ab", k=20)
        return audited(Listed({"task": task, "x": torch.tensor([2 * n + rank])} for n, task in enumerate(tasks))).warned

    warned, quiet = run_ranks(2, lambda rank: (job(rank, rank), job(0, rank)))[0]
    assert "Ranks 0 and 1 are on different tasks" in warned[0] and not quiet


@sweep(
    ("make", "error", "message"),
    [
        (lambda r: MultiTask({"a": Rows(), "b": Rows(8, first=r)}), DatasetDistributedNondeterministic, "('b', 0)"),
        (lambda r: Bucketed(Rows(first=r), [3] * 64, max_tokens=9), DatasetDistributedNondeterministic, "['id']"),
        (lambda r: MultiTask({"a": Rows(), "b": Rows()}, weights=[1, 1 + r]), RankMismatchError, "weights"),
        (
            lambda r: MultiTask({"a": Rows(), "b": Rows()}, weights=lambda e: [1, 1 + r * e]),
            RankMismatchError,
            "epoch 1",
        ),
    ],
    quick=[0],
)
def test_ranks_that_differ_all_raise(make, error, message):
    errors = errors_on_ranks(
        2, lambda r: audited(sized(PartitionedDataModule, make(r), batch_size=8), max_epochs=2), timeout=30
    )
    assert all(type(raised) is error and message in str(raised) for raised in errors), errors


@pytest.mark.slow
def test_token_budget_batches_over_three_epochs():
    def job(rank):
        train, val = (
            Bucketed(range(500), LENGTHS[:500], max_tokens=512),
            Bucketed(Noisy(31), LENGTHS[:31], max_tokens=512),
        )
        audit = PartitionAudit()
        model = fit(PartitionedDataModule(train, val, num_workers=2), max_epochs=3, callbacks=[audit])
        assert not audit.report.findings and verdicts(audit.report)["overlap"] == "passed"
        return model.trained, model.evaluated

    trained, evaluated = zip(*run_ranks(2, job), strict=True)
    assert len(joined(trained)) % 3 == 0 and max(len(batch) * LENGTHS[batch].max() for batch in flat(trained)) <= 512
    assert sorted(flat(joined(evaluated))) == sorted(list(range(31)) * 3)


class Unwrapping(Scheduled):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["batch"] if isinstance(batch, dict) else batch, batch_idx)


def with_shards(paths):
    tasks = {"shards": sharded(paths, transform=noisy), "long": Bucketed(Noisy(20), LENGTHS[:20], max_tokens=400)}
    return MultiTask(tasks, weights=lambda epoch: [2, 1 + epoch], steps_per_epoch=4)


SETTINGS = {
    "steps": (lambda _: every_kind(), {"accumulate_grad_batches": 2}),
    "samples": (lambda _: every_kind(mix="sample"), {"limit_train_batches": 3}),
    "shards": (with_shards, {}),
    "bucketed": (lambda _: Bucketed(Noisy(20), LENGTHS[:20], max_tokens=500), {}),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_resume_from_every_place_a_checkpoint_is_taken(name):
    paths, (make, options) = write_shards([7, 4, 9]), SETTINGS[name]

    def data():
        return PartitionedDataModule(make(paths), range(3), global_batch_size=4)

    assert_resumes_from_everywhere(2 if name == "shards" else 1, data, Unwrapping, **options)


@sweep("mix", ["step", "sample"], quick=[1])
def test_one_and_two_devices_reach_the_same_weights(mix):
    def run(workers):
        data = PartitionedDataModule(every_kind(mix=mix), global_batch_size=4, num_workers=workers)
        return fit(data, Unwrapping(), max_epochs=2).weights

    assert run_ranks(2, lambda rank: run(2))[0] == pytest.approx(run(0), abs=1e-12)


class Weighing(Recorder):
    def validation_step(self, batch):
        token_weight(len(batch))


@sweep(
    ("val", "message"),
    [
        (MultiTask({"a": Task(range(3), batch_size=1), "b": range(40)}), "different tasks"),
        (Bucketed(range(5), [60] * 5, max_tokens=100), "could hang"),
    ],
    quick=[0],
)
def test_what_would_hang_in_uneven_evaluation_is_refused(val, message):
    def job(rank):
        fit(PartitionedDataModule(range(8), val, batch_size=2), Weighing(), num_sanity_val_steps=2)

    assert all(message in str(error) for error in errors_on_ranks(2, job, timeout=30))
