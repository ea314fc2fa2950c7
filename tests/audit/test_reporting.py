"""What the audit tells the user: the summary, the advice and the report."""

import contextlib
import copy
import csv
import io
import os
import pickle
import traceback
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.multiprocessing import ProcessRaisedException
from torch.overrides import TorchFunctionMode
from torch.utils.data import DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_distpart import PartitionAudit, PartitionedDataModule, ShardOverlapError, Stream, gather_predictions
from lightning_distpart.audit.checks.model import checksum
from lightning_distpart.audit.checks.passes import slow_ranks
from tests.audit.projects import (
    NO_INJECTION,
    AnyBatch,
    Flow,
    Listed,
    Rows,
    audited,
    load,
    on_two_ranks,
    shuffled,
    sweep,
)
from tests.ranks import run_ranks
from tests.toys import Recorder, make_trainer

STRATEGY = {"strategy": "ddp_partitioned"}


def test_rank_0_prints_a_summary():
    def job(rank):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            audited(load(Flow(range(rank, 96, 2))), load(Rows(21)), test=load(Rows(8)))
        return printed.getvalue()

    first, second = run_ranks(2, job)
    fit, test = first.split("PartitionAudit (")[1:]
    assert fit.startswith("fit): 1 finding.") and test.startswith("test): no findings.") and not second
    assert "train: passed steps, replicas" in fit and "val: WARNING padding: The val loader is padded" in fit
    (overlap,) = [line for line in fit.splitlines() if line.startswith("  train: not checked overlap")]
    assert "PartitionAudit(sample_id=...)" in overlap
    assert "peers" not in first and "train:" not in test


def own_split(rank, size=64):
    return Listed(shuffled(size, rank)[rank::2], rank=rank, num_replicas=2)


# The job, what the advice must say, and what it must not.
ADVICE = {
    "one stream on all ranks": (
        lambda r: audited(load(Flow(range(99)))),
        "Trainer(strategy='ddp_partitioned')",
        (),
    ),
    "a private shuffle": (
        lambda r: audited(load(Flow(range(200), shuffled=True))),
        "keep its own share, by trainer.global_rank",
        (),
    ),
    "said to be presplit": (
        lambda r: audited(PartitionedDataModule(Stream(range(99), presplit=True), batch_size=4)),
        "leave presplit=True out",
        ("ddp_partitioned", "PartitionedDataModule"),
    ),
    "no DataLoader": (lambda r: audited(Listed(torch.arange(80).split(4))), "global_rank", ()),
    "a seed for each rank": (
        lambda r: audited(load(Rows(), sampler=DistributedSampler(Rows(), seed=r))),
        "PartitionedDataModule",
        (),
    ),
    "a sampler that the Strategy would leave alone": (
        lambda r: audited(load(Rows(), sampler=SubsetRandomSampler(range(30 * r, 30 * r + 32))), **NO_INJECTION),
        "PartitionedDataModule",
        ("ddp_partitioned",),
    ),
    "a sampler that it has left alone": (
        lambda r: audited(load(Rows(), sampler=own_split(r)), **STRATEGY, **NO_INJECTION),
        "PartitionedDataModule",
        ("ddp_partitioned",),
    ),
    "datasets differ, with Lightning's sampler": (
        lambda r: audited(load(Rows(first=r))),
        "use_distributed_sampler=False",
        (),
    ),
    "datasets differ, without it": (
        lambda r: audited(load(Rows(first=r), sampler=DistributedSampler(Rows())), **NO_INJECTION),
        "no distributed sampler",
        (),
    ),
    "uneven, and limited already": (
        lambda r: audited(load(Rows(40 + 8 * r, first=100 * r)), limit_train_batches=11, **NO_INJECTION),
        "lower limit_train_batches",
        ("Trainer(limit_train_batches",),
    ),
}


class NanOnRank1(AnyBatch):
    def on_train_batch_end(self, _, __, batch_index):
        if self.global_rank and batch_index == 7:
            self.weight.data.fill_(float("nan"))


def mixed_tasks(rank):
    batches = ["aaaa", "aabb", "bbbb", "aaaa"]
    return Listed({"task": list(names), "x": torch.arange(4) + 4 * n + 16 * rank} for n, names in enumerate(batches))


def with_replacement(rank):
    sampler = WeightedRandomSampler([1.0] * 50, 48, generator=torch.Generator().manual_seed(rank))
    return audited(load(Rows(50), sampler=sampler), **NO_INJECTION).report


@pytest.mark.parametrize("name", sweep(ADVICE, "a private shuffle", "a sampler that the Strategy would leave alone"))
def test_the_advice_fits_the_run(name):
    job, wanted, unwanted = ADVICE[name]
    message = str(on_two_ranks(lambda rank: job(rank).warned))
    assert wanted in message and not [text for text in unwanted if text in message], message


def test_nan_weights_on_one_rank_are_reported():
    (warned,) = on_two_ranks(lambda rank: audited(load(Rows()), model=NanOnRank1()).warned)
    assert "weight differs between ranks 0 and 1, or is NaN" in warned


def test_a_rank_is_slow_only_if_it_is_so_throughout():
    quick = [0.001] * 4
    slow = [0.05] * 4
    assert slow_ranks([quick, slow, [0.001, 60, 0.001, 0.001], quick]) == (1,)
    assert slow_ranks([slow, slow]) == slow_ranks([quick, [0.005] * 4]) == ()


def test_a_checksum_makes_no_tensor_as_large_as_the_parameter():
    sizes, parameter = [], torch.ones(4000, 2000).T

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                sizes.append(0 if result.is_set_to(parameter) else result.numel())
            return result

    with Sizes():
        checksum(parameter)
    assert 0 < max(sizes) <= 2**20


def test_a_checksum_of_a_large_parameter_is_that_of_its_finite_values():
    values = torch.randn(3, 2**20, generator=torch.Generator().manual_seed(0)).T
    values[5, 1], values[-1, 2] = float("nan"), float("inf")
    finite = values[values.isfinite()].double()
    assert checksum(values) == pytest.approx((finite.sum().item(), finite.abs().sum().item(), 2))


def test_tasks_are_counted_where_some_batches_mix_them():
    report = on_two_ranks(lambda rank: audited(mixed_tasks(rank)).report)
    assert report.plot()[1][-1].get_title() == "train: tasks"
    counts = {task.task: (task.samples, task.actual) for task in report.passes[0].tasks}
    assert counts == {"a": (2 * 10, 10 / 16), "b": (2 * 6, 6 / 16)}


def test_the_table_separates_repeats_by_design_from_faults():
    def last_cells(report):
        header, row = str(report).splitlines()[:2]
        assert header.endswith("shared by design  overlap")
        return list(map(int, row.split()[-2:]))

    by_design = on_two_ranks(with_replacement)
    faulty = on_two_ranks(lambda rank: audited(load(Rows()), audit={"on_violation": "warn"}, **NO_INJECTION).report)
    shared = by_design.passes[0].ranks[0].overlap
    assert last_cells(by_design) == [shared, 0] and shared > 0
    assert last_cells(faulty) == [0, 64]


def test_an_audit_can_be_pickled_during_and_after_a_run():
    class Pickling(AnyBatch):
        def on_train_batch_end(self, *_):
            self.copies = pickle.loads(pickle.dumps(audit)), copy.deepcopy(audit)

    audit, model = PartitionAudit(skip="peers"), Pickling()
    make_trainer(callbacks=[audit]).fit(model, load(Rows(8)))
    make_trainer(callbacks=[audit]).fit(model, load(type("Local", (Rows,), {"__getitem__": lambda *_: 0})(8)))
    assert [len(one.report.passes) for one in model.copies] == [1, 1]
    assert pickle.loads(pickle.dumps(audit)).report == audit.report


def test_an_audit_that_the_first_release_pickled_loads_and_runs():
    """It had ``strict=True``, and had audited 8 samples and then 12 that were all equal, in batches of 4."""
    audit = pickle.loads((Path(__file__).parent / "released_audit.pickle").read_bytes())
    assert [entry.ranks[0].seen for entry in audit.report.passes] == [8, 12] and "determinism" in str(audit.report)
    make_trainer(callbacks=[audit]).fit(AnyBatch(), load(Rows(16)))
    assert audit.report.passes[-1].ranks[0].seen == 16
    with pytest.raises(AssertionError, match="strict=True"):
        make_trainer(callbacks=[audit]).fit(AnyBatch(), load(Rows(16, lambda _: torch.rand(()))))


def test_the_totals_are_logged_at_lightnings_own_step():
    class Logging(Recorder):
        def training_step(self, batch, batch_idx):
            self.log("trained", 1.0, on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch):
            self.log("validated", 1.0)

    trainer = make_trainer(logger=(logger := CSVLogger(".")), callbacks=[PartitionAudit()], max_epochs=2)
    trainer.fit(Logging(), load(range(16)), load(range(20, 28)))
    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    steps = {name: [row["step"] for row in rows if row[name]] for name in rows[0]}
    assert steps["audit/train/seen"] == steps["trained"] == steps["audit/val/seen"] == steps["validated"] == ["3", "7"]


def test_an_error_shows_its_cause_at_a_glance():
    def job(rank):
        try:
            make_trainer(callbacks=[PartitionAudit()], **NO_INJECTION).fit(Recorder(), load(range(64)))
        except ShardOverlapError:
            return traceback.format_exc().splitlines()

    assert all(len(lines) <= 15 and "same samples" in lines[-2] for lines in run_ranks(2, job))


def test_in_a_notebook_the_report_comes_back_with_an_error_and_no_predictions_do():
    def job(rank):
        del os.environ["LOCAL_RANK"]
        options = {"devices": 2, "strategy": "ddp_notebook"}
        with pytest.raises(ProcessRaisedException, match="same samples") as raised:
            make_trainer(callbacks=[audit := PartitionAudit()], **options, **NO_INJECTION).fit(
                Recorder(), load(range(64))
            )
        trainer = make_trainer(**options)
        with pytest.raises(ValueError, match="no outputs to gather"):
            gather_predictions(
                trainer, trainer.predict(Recorder(), PartitionedDataModule(predict=range(8), batch_size=2))
            )
        return str(raised.value).splitlines(), str(audit.report), str(audit.report)

    ((error, report, again),) = run_ranks(1, job)
    assert len(error) <= 35 and "Failed: Ranks 0 and 1 drew the same samples" in report == again
