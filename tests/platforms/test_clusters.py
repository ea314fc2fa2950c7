"""Habits of cluster jobs: checkpoints on a signal, Fabric with tensor parallelism, and a DataLoader's rarer options."""

import lightning as L
import pytest
from lightning.fabric.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

from lightning_distpart import PartitionedDataModule, PartitionedLoader
from tests.failures.faults import outcomes
from tests.ranks import run_ranks
from tests.toys import Recorder, fit, flat


@pytest.mark.parametrize("at", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_checkpoint_inside_an_uneven_validation(at):
    """Only rank 0 has batch 2."""

    class Saves(Recorder):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == at and self.current_epoch == 0:
                self.trainer.save_checkpoint("signal.ckpt")

    def job(rank):
        def data():
            return PartitionedDataModule(range(8), range(5), batch_size=2, eval_batch_size=1)

        whole, resumed = fit(data(), Saves(), max_epochs=2), fit(data(), None, "signal.ckpt", max_epochs=2)
        assert (resumed.trained, resumed.weights) == (whole.trained[2:], whole.weights)
        return flat(resumed.evaluated)

    assert sorted(flat(run_ranks(2, job, timeout=30))) == sorted([*range(5)] * 2)


@pytest.mark.needs(torch="2.4")
def test_the_manuals_arguments_give_tensor_parallel_peers_one_batch_under_fabric():
    def job(rank):
        strategy = ModelParallelStrategy(lambda model, _: model, data_parallel_size=2, tensor_parallel_size=2)
        (fabric := L.Fabric(accelerator="cpu", devices=4, strategy=strategy)).launch()
        mesh = fabric.strategy.device_mesh["data_parallel"]
        loader = PartitionedLoader(range(8), batch_size=2, rank=mesh.get_local_rank(), world_size=mesh.size())
        return flat(batch.tolist() for batch in fabric.setup_dataloaders(loader))

    first, its_peer, second, other_peer = run_ranks(4, job)
    assert (first, second) == (its_peer, other_peer) and sorted(first + second) == list(range(8))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.needs(torch="2.6")
def test_the_strategy_says_which_options_have_no_effect():
    def job(rank):
        loader = DataLoader(range(8), in_order=False, pin_memory_device="cuda")
        fit(loader, strategy="ddp_partitioned")

    said = [line.split()[4] for line in outcomes(2, job)[0].log if "loader's" in line]
    assert said == ["in_order=False", "pin_memory_device"]
