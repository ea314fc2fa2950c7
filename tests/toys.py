"""Small datasets and a model that writes down what it is given."""

import random

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Dataset


class Noisy(Dataset):
    """Gives its index, and one draw from each global generator."""

    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert type(index) is int
        self.loaded.append(index)
        return torch.tensor([index, torch.rand(()).item(), np.random.rand(), random.random()], dtype=torch.float64)


def ids_of(batch):
    return (batch[:, 0] if batch.ndim == 2 else batch).long().tolist()


class Recorder(L.LightningModule):
    """Fits a line to a function of the batch, so that its weights depend on every batch and on their order."""

    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1).double()
        torch.nn.init.constant_(self.line.weight, 0.5)
        torch.nn.init.zeros_(self.line.bias)
        self.trained, self.evaluated, self.places = [], [], []

    def loss(self, batch):
        inputs = batch.double().reshape(len(batch), -1).sum(1, keepdim=True).sin()
        return (self.line(inputs) - inputs**2).square().mean()

    def training_step(self, batch, batch_idx):
        self.trained.append(ids_of(batch))
        self.places.append((self.current_epoch, batch_idx, self.global_step))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.evaluated.append(ids_of(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return ids_of(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    @property
    def weights(self):
        return [self.line.weight.item(), self.line.bias.item()]


def make_trainer(**options):
    """A quiet Trainer with plain "ddp" on all running ranks."""
    devices = dist.get_world_size() if dist.is_initialized() else 1
    defaults = {
        "accelerator": "cpu",
        "devices": devices,
        "strategy": "ddp" if devices > 1 else "auto",
        "max_epochs": None if "max_steps" in options else 1,
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(**defaults | options)


def fit(data, model=None, ckpt_path=None, **options):
    model = Recorder() if model is None else model
    make_trainer(**options).fit(model, data, ckpt_path=ckpt_path)
    return model


def joined(batches_of_ranks):
    """The global batches. Fails unless all ranks took the same number of steps."""
    return [flat(step) for step in zip(*batches_of_ranks, strict=True)]


def flat(lists):
    return [item for items in lists for item in items]


def sized(make, *data, **options):
    """Call ``make`` for any source. It goes without the batch size if all the data is Bucketed, which refuses one."""
    given = [*data, *(options[split] for split in ("train", "val", "test", "predict") if split in options)]
    if all(type(one).__name__ == "Bucketed" for one in given if one is not None):
        options = {name: value for name, value in options.items() if name not in ("batch_size", "global_batch_size")}
    return make(*data, **options)
