"""The real torch_xla on its CPU runtime, against plain DDP.

That runtime's collectives hang between two devices, also in stock Lightning. So each rank is a process with one XLA
device, real lazy tensors and the real ``MpDeviceLoader``, and the strategy's collectives go over gloo.
"""

import os
from functools import partial

import pytest
import torch
import torch_xla
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from lightning.pytorch.strategies import XLAStrategy
from torch_xla._internal import tpu
from torch_xla.debug import metrics
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from lightning_distpart import PartitionedDataModule, PartitionedLoader, PartitionWarning, SkipBadSteps
from lightning_distpart.distributed.channels.tensors import TensorChannel
from tests.failures.faults import outcomes
from tests.platforms.runs import SOURCES, Writes, require_same_as_ddp, run_whole, run_whole_and_resumed
from tests.platforms.xla_stand_in import WithoutAProcessGroup, trainers_with
from tests.ranks import run_ranks
from tests.toys import make_trainer

# Looking for TPUs would ask the cloud's metadata server, and these tests stay on loopback.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
tpu.num_available_devices = lambda: 2
tpu._get_metadata = lambda key: pytest.fail(f"torch_xla asked the metadata server for {key}")
pytestmark = pytest.mark.filterwarnings("ignore")


class OnXLA(WithoutAProcessGroup, XLAStrategy):
    """Lightning's strategy, apart from the launch and the collectives."""

    root_device, process_dataloader = XLAStrategy.root_device, XLAStrategy.process_dataloader
    model_to_device = XLAStrategy.model_to_device

    def __init__(self, group):
        super().__init__(group)
        self._launched = True

    def _configure_launcher(self):
        pass


def xla_trainers(rank, ranks):
    return partial(trainers_with(OnXLA, rank, ranks), accelerator="tpu", devices=2)


def on_xla(job, ranks=2):
    """The runtime cannot be forked once it has started, so only the ranks ever start it."""
    return outcomes(ranks, lambda rank: job(xla_trainers(rank, ranks)), starts_group=False)


def value_on_xla(job, ranks=2):
    results = on_xla(job, ranks)
    assert not any(result.trace for result in results), results[0].trace or results[-1].trace
    return results[0].value


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_trains_all_its_steps_and_resumes_exactly(name, workers):
    run_ranks(2, lambda _: run_whole(make_trainer, "ddp", name, num_workers=workers))
    value_on_xla(lambda trainers: run_whole_and_resumed(trainers, "xla", name, num_workers=workers))
    require_same_as_ddp("xla", name)


def test_each_evaluation_batch_is_a_graph_of_its_own():
    class Sums(Writes):
        def test_step(self, batch):
            assert batch.device.type == "xla"
            self.total = getattr(self, "total", 0) + batch.sum()

    def job(trainers):
        trainers().test(Sums("sums"), PartitionedDataModule(test=range(200), batch_size=5))
        return metrics.counter_value("MarkStep"), metrics.metric_data("CompileTime")[0]

    graphs, compilations = value_on_xla(job)
    assert graphs >= 20 and compilations < 8


@pytest.mark.parametrize(
    ("options", "callbacks", "message"),
    [
        ({"virtual_devices": 4}, [], "do not work on XLA"),
        ({"seed_model": True}, [], "do not work on XLA"),
        ({}, [SkipBadSteps()], "SkipBadSteps cannot skip a step under"),
    ],
)
def test_what_is_refused_before_any_step(options, callbacks, message):
    data = PartitionedDataModule(range(40), batch_size=2, **options)
    for result in on_xla(lambda trainers: trainers(callbacks=callbacks).fit(Writes("refused"), data)):
        assert message in str(result.error), result.trace
    assert not os.listdir()


@pytest.mark.parametrize("size", [0, 3, 2044, 2045, 100_000])
def test_any_bytes_pass_through_the_real_strategys_all_gather(size):
    def job(_):
        strategy = XLAStrategy()
        strategy._launched = True
        return TensorChannel(strategy.all_gather, 0, 1).gather(message)

    message = os.urandom(size)
    assert value_on_xla(job, ranks=1) == [message]


def read_in_own_loop(_):
    with pytest.raises(ValueError, match=r"XLA runs 2 ranks.*rank=xr.global_ordinal\(\)"):
        len(PartitionedLoader(range(8), batch_size=2))
    loader = PartitionedLoader(range(8), mode="eval", batch_size=2, rank=xr.global_ordinal(), world_size=2)
    batches = [batch.tolist() for batch in MpDeviceLoader(loader, torch_xla.device())]
    assert batches == (torch.tensor([[0, 1], [4, 5]]) + 2 * xr.global_ordinal()).tolist()


def test_a_loader_in_a_loop_of_ones_own_must_be_told_its_rank(monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    run_ranks(1, lambda _: xmp.spawn(read_in_own_loop, start_method="fork"))


def test_the_state_of_a_loader_that_is_read_ahead_comes_with_a_warning():
    def job(_):
        loader = PartitionedLoader(range(100), batch_size=2)
        next(iter(MpDeviceLoader(loader, torch_xla.device())))
        with pytest.warns(PartitionWarning, match="read by another thread"):
            loader.state_dict()

    value_on_xla(job, ranks=1)
