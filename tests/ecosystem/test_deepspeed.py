"""Real DeepSpeed, on CPUs over gloo."""

import importlib
import importlib.util

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lightning_distpart import PartitionedDataModule
from tests.ecosystem.sharded import (
    TRAINING,
    Contract,
    Net,
    Normalised,
    WeighsTokens,
    require_uneven_steps_refused,
    train,
)
from tests.ranks import run_ranks
from tests.toys import make_trainer

# Only the "ecosystem" extra has it. With that, an import that fails is a failure and not a skip.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs the ecosystem extra")


class CpuDeepSpeed(DeepSpeedStrategy):
    """Lightning's strategy without its two checks for CUDA devices."""

    @property
    def root_device(self):
        return torch.device("cpu", 0)  # DeepSpeed is given the index, and cannot take None

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


@pytest.fixture(autouse=True)
def _on_cpu(monkeypatch):
    """Imported before the fork, to spare each rank that."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    # It would compile collectives over shared memory. Without those it uses gloo, and needs no compiler.
    monkeypatch.setattr(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)


def zero(stage):
    def make(**options):
        # The default buckets take gigabytes.
        buckets = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000}
        return make_trainer(strategy=CpuDeepSpeed(stage=stage, **buckets), **options)

    return make


class Divided(Net):
    """Lightning and DeepSpeed each divide the loss by the length of the window, with any loader."""

    def __init__(self, accumulated):
        super().__init__()
        self.accumulated = accumulated

    def loss(self, ids):
        return super().loss(ids) / self.accumulated


class TestDeepSpeed(Contract):
    @pytest.fixture(params=[2, 3], ids=["zero2", "zero3"])
    def make(self, request):
        return zero(request.param)

    def reference(self, accumulated):
        return Divided(accumulated)


def test_uneven_evaluation_is_refused_under_zero_3():
    require_uneven_steps_refused(zero(3))


def test_uneven_evaluation_is_exact_under_zero_2_whose_forward_pass_needs_no_other_rank():
    def job(rank):
        return zero(2)().test(Net(), PartitionedDataModule(test=range(5), batch_size=1), verbose=False)[0]["loss"]

    assert run_ranks(2, job) == [pytest.approx(Net().loss(torch.arange(5)).item(), rel=1e-5)] * 2


def test_more_virtual_devices_than_real_ones_are_refused_at_the_start():
    def job(rank):
        model = Net()
        with pytest.raises(ValueError, match=r"accumulates in its own way\. Use 4 devices, or give global_batch"):
            train(zero(2), {"train": range(48), "batch_size": 3, "virtual_devices": 4}, model)
        return model.trained

    assert run_ranks(2, job) == [[], []]


def test_virtual_devices_keep_the_buffers_of_a_last_short_window():
    def job(rank):
        data = {"train": range(42), "batch_size": 3, "virtual_devices": 2}
        train(zero(2), data, model := Normalised(), accumulate_grad_batches=3)
        return model.batches_seen()

    assert run_ranks(2, job) == [14, 14]


def test_token_weight_is_refused_with_accumulation():
    def job(rank):
        with pytest.raises(ValueError, match="token_weight cannot reach the gradients"):
            train(zero(2), TRAINING["bucketed"](), WeighsTokens(), accumulate_grad_batches=3)
        return train(zero(2), TRAINING["bucketed"](), WeighsTokens()).loss

    first, second = run_ranks(2, job)
    assert first == second
