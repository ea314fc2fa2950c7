import pytest
import torch

from lightning_distpart import PartitionedDataModule
from lightning_distpart.testing import assert_same_run
from tests.ranks import errors_on_ranks
from tests.trainer.virtual.test_bits import ROWS, AllUsed, Model, data


class Counting(Model):
    calls = 0

    def loss(self, rows, ids):
        self.calls += 1
        return super().loss(rows, ids) * (2 if self.calls > 8 else 1)


class Tracking(Model):
    def on_train_batch_end(self, *_):
        self.average += self.trainer.world_size


class Drifting(Model):
    def on_train_batch_end(self, *_):
        self.spare.bias.data += self.trainer.world_size * (self.global_step == 2)


class Telling(Model):
    def on_train_batch_start(self, *_):
        self.log("ranks", float(self.trainer.world_size))


class Noisy(Model):
    def on_after_batch_transfer(self, batch, _):
        return batch[0] + self.global_rank, batch[1]


@pytest.mark.slow
def test_a_sound_model_passes_and_leaves_the_callers_generators_alone():
    state = torch.get_rng_state()
    assert_same_run(Model, data, devices=(1, 3), steps=4, precision="bf16-mixed")
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("model", "make_data", "message"),
    [
        (Counting, data, "step 2, in the gradient 'net.0.weight'"),
        (AllUsed, lambda: PartitionedDataModule(ROWS, batch_size=4), "step 0, in the samples"),
        (Noisy, data, "step 0, in the batches"),
        (Tracking, data, "step 0, in the buffer 'average'"),
        (Drifting, data, "step 1, in the weight 'spare.bias'"),
        (Telling, data, "step 0, in the logged value 'ranks'"),
    ],
)
@pytest.mark.sweep(every=6)
def test_the_first_difference_is_named(model, make_data, message):
    with pytest.raises(AssertionError, match=f"devices=1 and devices=2 first differ in {message}"):
        assert_same_run(model, make_data, steps=4)


def test_nothing_to_compare_is_refused():
    (error, _) = errors_on_ranks(2, lambda rank: assert_same_run(Model, data))
    assert "inside a process group" in str(error)
    with pytest.raises(ValueError, match="two or more"):
        assert_same_run(Model, data, devices=(2,))
    with pytest.raises(ValueError, match="no optimiser step"):
        assert_same_run(AllUsed, data, max_epochs=0)
