"""``max_bad_samples`` in evaluation and prediction, where a bad sample is left out."""

from functools import partial

import pytest
import torch
from torchmetrics import MeanMetric

from lightning_distpart import (
    Bucketed,
    MultiTask,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    PartitionWarning,
    Stream,
    gather_predictions,
)
from tests.documents import all_tokens, document, length_of, lengths_of, tokens_in
from tests.failures.faults import Corrupt, decode, outcomes
from tests.ranks import run_ranks
from tests.streams import Counting, ids_in, numbered_shards
from tests.sweeps import slow_except
from tests.toys import Recorder, fit, flat, make_trainer, sized

BAD = (0, 7, 8, 21, 1003)
SIZES = [23, 9, 17]
transform = partial(decode, BAD, int)
SOURCES = {
    "indices": (lambda: Corrupt(47, BAD), range(47)),
    "bucketed": (lambda: Bucketed(Corrupt(47, BAD), lengths_of(range(47)), max_tokens=150), range(47)),
    "stream": (lambda: Stream(Counting(47), transform=transform), range(47)),
    "shards": (lambda: numbered_shards(SIZES, sizes=SIZES, transform=transform), ids_in(SIZES)),
    "bucketed stream": (
        lambda: Bucketed(Stream(Counting(47), transform=transform), length_of, max_tokens=60),
        range(47),
    ),
}


def readable(values, bad=BAD):
    return [value for value in values if value not in bad]


class Means(Recorder):
    def __init__(self, **log_options):
        super().__init__()
        self.metric, self.log_options = MeanMetric(), log_options

    def test_step(self, batch):
        self.evaluated.append(batch.tolist())
        self.log("logged", batch.double().mean(), sync_dist=True, **self.log_options)
        self.metric.update(batch)
        self.log("metric", self.metric)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch["batch"] if isinstance(batch, dict) else batch


def evaluate(source, batch_size, model=None, **options):
    data = sized(PartitionedDataModule, test=source, batch_size=batch_size, max_bad_samples=9)
    return make_trainer(**options).test(model or Means(), data, verbose=False)[0]


def test_metrics_are_those_of_the_readable_samples_and_the_audit_counts_the_rest():
    def job(rank):
        results = []
        for make, _ in SOURCES.values():
            metrics = evaluate(make(), 4, callbacks=[audit := PartitionAudit()])
            (entry,) = audit.report.passes
            results.append((metrics, len(entry.bad_samples), sum(counts.seen for counts in entry.ranks)))
        return results

    for results in run_ranks(2, job):
        for (metrics, bad, seen), (_, values) in zip(results, SOURCES.values(), strict=True):
            kept = readable(values)
            assert metrics == pytest.approx(dict.fromkeys(("logged", "metric"), sum(kept) / len(kept)))
            assert (bad, seen) == (len(values) - len(kept), len(kept))


def test_packed_rows_keep_every_other_token():
    source = Packed(Corrupt(47, BAD, document), 32, lengths=lengths_of(range(47)))
    loader = sized(PartitionedLoader, source, batch_size=2, mode="eval", max_bad_samples=4)
    assert tokens_in(loader) == all_tokens(readable(range(47)))


@pytest.mark.parametrize(("limit", "size"), [(None, 10), pytest.param(3, 6, marks=pytest.mark.slow)])
def test_a_batch_of_only_bad_samples_is_skipped(limit, size):
    results = run_ranks(2, lambda _: evaluate(Corrupt(10, (2, 9)), 1, limit_test_batches=limit))
    kept = readable(range(size), (2, 9))
    assert [metrics["logged"] for metrics in results] == pytest.approx([sum(kept) / len(kept)] * 2)


@pytest.mark.parametrize("bad", slow_except([0, 4], 4))
def test_it_is_an_error_on_every_rank_if_the_steps_sync(bad):
    for result in outcomes(2, lambda _: evaluate(Corrupt(10, (bad,)), 1, Means(on_step=True))):
        assert "No sample in a batch of rank 0 can be read" in str(result.error), result.trace


def test_so_it_is_if_the_step_calls_torch_distributed():
    class Direct(Means):
        def test_step(self, batch):
            torch.distributed.all_reduce(torch.ones(1))

    for result in outcomes(2, lambda _: evaluate(Corrupt(10, (4,)), 1, Direct())):
        assert "No sample in a batch of rank 0 can be read" in str(result.error), result.trace


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda decoded: Stream(Counting(16), transform=decoded), marks=pytest.mark.slow),
        lambda decoded: numbered_shards([8, 8], transform=decoded),
        pytest.param(lambda decoded: MultiTask({"a": Stream(Counting(16), transform=decoded)}), marks=pytest.mark.slow),
    ],
)
def test_an_unreadable_first_batch_does_not_hang_the_broadcast_of_buffers(make):
    class Model(Recorder):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(1)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.norm(batch[:, None].float()).sum()

        def validation_step(self, batch, batch_idx):
            self.evaluated.append((batch["batch"] if isinstance(batch, dict) else batch).tolist())

    def job(rank):
        data = PartitionedDataModule(range(8), make(partial(decode, (2, 3), int)), batch_size=2, max_bad_samples=9)
        return flat(fit(data, Model()).evaluated)

    first, second = run_ranks(2, job, timeout=30)
    assert (len(first), len(second)) == (8, 6) and not {2, 3} & set(second)


def test_a_rank_that_can_read_nothing():
    for result in outcomes(2, lambda _: evaluate(Corrupt(4, (1, 3)), 1)):
        assert "Rank 1 can read none of its samples" in str(result.error), result.trace


def predict(source, batch_size, **options):
    trainer, data = (
        make_trainer(),
        sized(PartitionedDataModule, predict=source, batch_size=batch_size, max_bad_samples=9),
    )
    return gather_predictions(trainer, trainer.predict(Means(), datamodule=data), **options)


@pytest.mark.parametrize("batch_size", slow_except([1, 4], 1))
def test_predictions_are_in_order_and_name_the_missing(batch_size):
    def job(rank):
        results = [predict(make(), batch_size, return_missing=True) for make, _ in SOURCES.values()]
        return [(None if rank else rows.tolist(), missing) for rows, missing in results]

    first, second = run_ranks(2, job)
    assert second == [(None, None)] * len(SOURCES)
    records = [(0, 0), (0, 7), (0, 8), (0, 21)]
    assert [rows for rows, _ in first] == [readable(values) for _, values in SOURCES.values()]
    assert [missing for _, missing in first] == [[0, 7, 8, 21]] * 2 + [records, [*records, (1, 3)], records]


def test_missing_predictions_are_a_warning_unless_they_are_asked_for():
    with pytest.warns(PartitionWarning, match=r"2 samples could not be read(.|\n)*sample 7: OSError"):
        assert predict(Corrupt(8, BAD), 4).tolist() == [1, 2, 3, 4, 5, 6]


def test_the_missing_of_tasks_and_of_several_loaders():
    tasks = MultiTask({"a": Corrupt(8, BAD), "b": Stream(Counting(3), transform=transform)})
    (by_task, rows), missing = predict([tasks, Corrupt(3, (1,))], 2, return_missing=True)
    assert missing == [[("a", 0), ("a", 7), ("b", (0, 0))], [1]]
    assert flat(map(torch.Tensor.tolist, [by_task["a"], by_task["b"], rows])) == [1, 2, 3, 4, 5, 6, 1, 2, 0, 2]
