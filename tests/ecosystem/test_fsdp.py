"""Real FSDP with sharded checkpoints, on CPUs over gloo."""

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.ecosystem.sharded import (
    TRAINING,
    Contract,
    Normalised,
    WeighsTokens,
    by_hand,
    require_uneven_steps_refused,
    train,
)
from tests.ranks import run_ranks
from tests.toys import flat, make_trainer


class CpuFSDP(FSDPStrategy):
    """Lightning asks for CUDA only of its own class. It gives FSDP the device's index, which a CPU lacks."""

    def _setup_model(self, model):
        options = {"device_id": self.root_device, "sharding_strategy": self.sharding_strategy, **self.kwargs}
        return super()._setup_model(FullyShardedDataParallel(model, **options))


def fsdp(**options):
    return make_trainer(strategy=CpuFSDP(state_dict_type="sharded", auto_wrap_policy={torch.nn.Sequential}), **options)


class TestFSDP(Contract):
    @pytest.fixture
    def make(self):
        return fsdp

    def test_more_virtual_devices_than_real_ones_train_as_on_one_device(self, make):
        self.require_same_as_one_device(make, {"train": range(48), "batch_size": 3, "virtual_devices": 4})


def test_uneven_evaluation_is_refused():
    require_uneven_steps_refused(fsdp)


def test_a_checkpoint_inside_an_optimiser_step_does_not_update_buffers_twice():
    class Saves(Normalised):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (0, 2):
                self.trainer.save_checkpoint("inside.ckpt")

    def job(rank):
        data = {"train": range(48), "batch_size": 3, "virtual_devices": 4}
        train(fsdp, data, whole := Saves(), accumulate_grad_batches=2)
        train(fsdp, data, resumed := Normalised(), ckpt_path="inside.ckpt", accumulate_grad_batches=2)
        return whole.batches_seen(), resumed.batches_seen()

    assert run_ranks(2, job) == [(8, 8)] * 2


def test_token_weight_covers_accumulated_batches():
    ranks = run_ranks(2, lambda rank: train(fsdp, TRAINING["bucketed"](), WeighsTokens(), accumulate_grad_batches=3))
    epoch = len(ranks[0].batches) // 2
    cuts = [(first + start, first + min(start + 3, epoch)) for first in (0, epoch) for start in range(0, epoch, 3)]
    windows = [flat(ranks[0].batches[start:stop] + ranks[1].batches[start:stop]) for start, stop in cuts]
    assert ranks[0].loss == pytest.approx(by_hand(windows), rel=1e-5)
