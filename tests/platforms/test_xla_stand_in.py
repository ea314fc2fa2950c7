"""A strategy that behaves as XLA's does, against plain DDP."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_distpart import PartitionAudit, PartitionedDataModule, Scattered, ShardOverlapError, gather_predictions
from tests.failures.faults import outcomes
from tests.platforms.runs import SOURCES, require_same_as_ddp, run_whole, run_whole_and_resumed
from tests.platforms.xla_stand_in import MpDeviceLoader, graphs_ended, xla_trainers
from tests.ranks import run_ranks
from tests.streams import Counting
from tests.toys import Recorder, flat, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


def on_xla(job):
    return outcomes(2, lambda rank: job(xla_trainers(rank), rank), starts_group=False)


def values_on_xla(job):
    results = on_xla(job)
    assert not any(result.trace for result in results), results[0].trace or results[1].trace
    return [result.value for result in results]


@pytest.mark.slow
@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_trains_all_its_steps_and_resumes_exactly(name):
    run_ranks(2, lambda _: run_whole(make_trainer, "ddp", name))
    values_on_xla(lambda trainers, _: run_whole_and_resumed(trainers, "xla", name))
    require_same_as_ddp("xla", name)


def test_the_graph_is_ended_before_each_batch_and_predictions_are_gathered():
    def job(trainers, rank):
        trainer = trainers()
        outputs = trainer.predict(Recorder(), PartitionedDataModule(predict=range(1000), batch_size=100))
        return len(graphs_ended), gather_predictions(trainer, outputs)

    assert values_on_xla(job) == [(5, list(range(1000))), (5, None)]


def test_ranks_compare_their_data():
    def job(trainers, rank):
        trainers().fit(Recorder(), PartitionedDataModule(range(10 + rank), batch_size=2))

    assert all("Ranks disagree on the train data" in str(result.error) for result in on_xla(job))


def test_the_audit_finds_a_stock_stream_that_every_rank_reads_whole():
    def job(trainers, rank):
        trainers(callbacks=[PartitionAudit()]).fit(Recorder(), DataLoader(Counting(40), batch_size=4))

    assert [type(result.error) for result in on_xla(job)] == [ShardOverlapError] * 2


@pytest.mark.slow
def test_ranks_that_are_threads_of_one_process_need_workers_for_a_stream():
    def thread(rank):
        trainers = xla_trainers(rank)
        with pytest.raises(ValueError, match="Several devices share one process"):
            trainers().fit(Recorder(), PartitionedDataModule(Counting(12), batch_size=2))
        trainers().fit(model := Recorder(), PartitionedDataModule(Counting(12), batch_size=2, num_workers=1))
        return flat(model.trained)

    (trained,) = run_ranks(1, lambda _: flat(ThreadPoolExecutor(2).map(thread, range(2))))
    assert sorted(trained) == list(range(12))


class Wrapping(PartitionedDataModule):
    options = {}  # noqa: RUF012

    def train_dataloader(self):
        return MpDeviceLoader(super().train_dataloader(), **self.options)


def test_a_loader_that_the_user_has_wrapped():
    def job(trainers, rank):
        trainers().fit(model := Recorder(), Wrapping(Counting(12), batch_size=2))
        return flat(model.trained)

    assert sorted(flat(values_on_xla(job))) == list(range(12))


def sharded_inputs():
    data = Wrapping(range(12), batch_size=2)
    data.options = {"input_sharding": object()}
    return data


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PartitionedDataModule(Scattered(lambda: torch.arange(8)), batch_size=2), "Scattering data needs"),
        (sharded_inputs, "with input_sharding"),
    ],
)
def test_what_is_refused_before_any_step(make, message):
    for result in on_xla(lambda trainers, _: trainers().fit(Recorder(), make())):
        assert message in str(result.error), result.trace
