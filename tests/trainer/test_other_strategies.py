"""Models that ModelParallelStrategy shards."""

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_distpart import PartitionAudit, PartitionedDataModule
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import make_trainer

pytestmark = pytest.mark.needs(torch="2.6")
ROWS = torch.linspace(-1, 1, 4 * 21).view(21, 4)


class Sharded(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        if self.device_mesh is not None and not getattr(self, "configured", False):
            self.configured = True
            if self.device_mesh["tensor_parallel"].size() > 1:
                plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
                parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def test_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, foreach=False)


def run(eval_batch_size=4, **options):
    audit, model = PartitionAudit(strict=True), Sharded()
    data = PartitionedDataModule(ROWS, test=ROWS, global_batch_size=4, eval_batch_size=eval_batch_size)
    trainer = make_trainer(callbacks=[audit], **options)
    trainer.fit(model, data)
    (metrics,) = trainer.test(model, data, verbose=False)
    assert not audit.report.findings
    return metrics["loss"]


@pytest.mark.parametrize("tensor_ranks", [1, 2])
def test_a_sharded_model_trains_and_scores_an_odd_test_set_as_one_device_does(tensor_ranks):
    def job(rank):
        return run(strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=tensor_ranks))

    assert run_ranks(2 * tensor_ranks, job) == [pytest.approx(run(), rel=1e-5)] * 2 * tensor_ranks


def test_uneven_evaluation_of_a_sharded_model_is_refused():
    def job(rank):
        run(1, strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1))

    assert all(
        "model is sharded" in str(e) and "eval_batch_size" in str(e) for e in errors_on_ranks(2, job, timeout=60)
    )


@pytest.mark.slow
def test_virtual_devices_on_a_sharded_model_with_peers_that_draw_the_same_noise():
    class Noisy(Sharded):
        def training_step(self, batch):
            self.draws.append(torch.rand(()).item())
            return super().training_step(batch * self.draws[-1])

        def test_step(self, batch):
            self.log("loss", super().training_step(batch), sync_dist=True, batch_size=len(batch))

    def run(**options):
        model, data = Noisy(), PartitionedDataModule(ROWS, test=ROWS, batch_size=2, virtual_devices=4)
        model.draws = []
        (trainer := make_trainer(max_epochs=2, **options)).fit(model, data)
        return model.draws, trainer.test(model, data, verbose=False)[0]["loss"]

    draws, loss = run()
    ranks = run_ranks(4, lambda rank: run(strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)))
    assert (
        ranks == [(draws[1 - rank // 2 :: 2], pytest.approx(loss, rel=1e-5)) for rank in range(4)]
        and len(set(draws)) == 16
    )
