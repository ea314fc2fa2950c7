"""A scheduler that goes by a training value which the ranks have not synced."""

import torch

from lightning_distpart import PartitionedDataModule
from tests.ranks import run_ranks
from tests.toys import Recorder, fit


class OnPlateau(Recorder):
    def training_step(self, batch, batch_idx):
        self.log("first", batch[0].float(), on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "first"}}


def test_all_ranks_and_device_counts_take_the_same_learning_rates():
    def job(_):
        model = fit(PartitionedDataModule(range(8), batch_size=2, virtual_devices=2), OnPlateau(), max_epochs=8)
        return model.weights, model.trainer.optimizers[0].param_groups[0]["lr"]

    (alone,) = run_ranks(1, job)
    assert run_ranks(2, job) == [alone, alone] and alone[1] < 0.1
