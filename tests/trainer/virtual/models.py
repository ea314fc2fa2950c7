"""A model and data in which everything that can depend on the devices does."""

import random

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_distpart import (
    Balanced,
    Bucketed,
    MultiTask,
    Packed,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    Scattered,
    Stream,
    Task,
    Uniform,
    Weighted,
)
from lightning_distpart.graph import Subgraph
from tests.documents import Documents, document, length_of, lengths_of, rows_as_numbers
from tests.released.cases import Strided, neighbors
from tests.streams import Shuffling, noisy, numbered_shards
from tests.toys import Noisy, make_trainer, sized
from tests.trainer.test_strategy import Triples
from tests.trainer.upgrading.test_datasets import InPlace

DEVICES = 4
UNEVEN = [9, 14, 3, 11, 7, 16, 8, 5, 12]


def mixup(samples):
    """Pads to two rows for BatchNorm, and mixes the rows at random."""
    if isinstance(samples, Subgraph):
        samples = [noisy(int(node)) for node in samples.n_id]
    rows = torch.stack([*samples, noisy(-1)])
    rows[:, 1:] += random.random() * rows[torch.randperm(len(rows)), 1:]
    return rows


class Net(L.LightningModule):
    def __init__(self, scheduler_frequency=1):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            # Spectral norm has a buffer that training reads as well as writes.
            layers = (
                nn.Linear(4, 8),
                nn.BatchNorm1d(8),
                nn.Tanh(),
                nn.Dropout(0.3),
                nn.utils.spectral_norm(nn.Linear(8, 1)),
            )
            self.net = nn.Sequential(*layers)
        self.batches, self.validated_at, self.scheduler_frequency = [], [], scheduler_frequency

    def on_after_batch_transfer(self, batch, dataloader_idx):
        rows = batch["batch"] if isinstance(batch, dict) else batch
        self.batches += [rows.tolist()] if self.trainer.training else []
        return (rows.sin() + (0.1 * torch.randn_like(rows) if self.trainer.training else 0)).float()

    def training_step(self, batch):
        return (self.net(batch) - batch[:, :1] * np.random.rand() * random.random()).square().mean()

    def validation_step(self, batch):
        pass

    def on_validation_end(self):
        self.validated_at.append(self.global_step)
        torch.rand(1 + self.trainer.world_size)

    def configure_optimizers(self):
        self.estimated = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step", "frequency": self.scheduler_frequency}]

    def numbers(self):
        return torch.cat([value.flatten().double() for value in self.state_dict().values()]).tolist()


class Batched(Noisy):
    """Draws once for a whole batch, as a Hugging Face dataset's transform may."""

    def __getitems__(self, indices):
        return [self[index] + torch.tensor([0, random.random(), 0, 0]) for index in indices]


def shards(counts=UNEVEN, **options):
    return numbered_shards(counts, shuffle_buffer=4, transform=noisy, **options)


def bucketed():
    return Bucketed(Noisy(47), [20 + index % 9 for index in range(47)], max_tokens=100)


def packed_tasks(mix):
    indexed = Packed(Documents(19), 16, lengths=lengths_of(range(19)))
    streamed = Packed(numbered_shards(UNEVEN, shuffle_buffer=4, transform=document), 16)
    tasks = {name: Task(source, collate_fn=rows_as_numbers) for name, source in enumerate([indexed, streamed])}
    if mix == "step":
        tasks["bucketed"] = Bucketed(shards(), length_of, max_tokens=60)
    return MultiTask(tasks, weights=[1] * len(tasks), steps_per_epoch=6, mix=mix)


def mixture(*others, **options):
    tasks = {"indexed": Noisy(29), **dict(enumerate(others))}
    return MultiTask(tasks, weights=[1] + [2] * len(others), steps_per_epoch=6, **options)


SOURCES = {
    "uniform": lambda: Uniform(Noisy(41)),
    "batched": lambda: Uniform(Batched(38)),
    "weighted": lambda: Weighted(Noisy(41), range(41)),
    "balanced": lambda: Balanced(Noisy(41), [index % 7 > 0 for index in range(41)]),
    "custom": lambda: Strided(Noisy(41)),
    "neighbors": neighbors,
    "bucketed": bucketed,
    "scattered": lambda: Scattered(lambda: list(range(41)), transform=noisy),
    "stream": lambda: Stream(Shuffling(38), transform=noisy, shuffle_buffer=8),
    "stream with steps": lambda: Stream(Shuffling(23), transform=noisy, steps_per_epoch=4),
    "shards": shards,
    "few shards": lambda: shards([25, 22]),
    "sized shards": lambda: shards(sizes="count"),
    "shards that repeat": lambda: shards(on_exhausted="repeat"),
    "shards with steps": lambda: shards(steps_per_epoch=6),
    "tasks": lambda: mixture(shards(), bucketed(), Task(Stream(range(23), transform=noisy), batch_size=2)),
    "packed tasks": lambda: packed_tasks("step"),
    "packed tasks mixed by sample": lambda: packed_tasks("sample"),
    "bucketed stream": lambda: Bucketed(Stream(range(47), transform=noisy), length_of, max_tokens=60),
    "loaders as tasks": lambda: MultiTask({"a": DataLoader(Noisy(38), 3, True, collate_fn=mixup)}),
    "mixed by sample": lambda: mixture(shards(), Stream(Shuffling(23), transform=noisy), mix="sample"),
    "few shards mixed by sample": lambda: mixture(shards([25, 22], sizes=[25, 22]), mix="sample"),
}
LOADERS = {
    "shuffled": lambda: {"dataset": Noisy(41), "batch_size": 3, "shuffle": True},
    "a weighted sampler": lambda: {
        "dataset": Noisy(41),
        "batch_size": 3,
        "sampler": WeightedRandomSampler(range(41), 47),
    },
    "a sampler with state": lambda: {"dataset": Noisy(41), "batch_size": 3, "sampler": InPlace(41)},
    "a batch sampler": lambda: {"dataset": Noisy(21), "batch_sampler": Triples()},
    "an IterableDataset": lambda: {"dataset": NoisyStream(41), "batch_size": 3},
}
CASES = [*SOURCES, *LOADERS]


class NoisyStream(Shuffling):
    def __iter__(self):
        return map(noisy, super().__iter__())


def train(name, workers=0, *, model=None, ckpt_path=None, val=False, data_options=None, **options):
    """Fit on all running ranks. Return the model."""
    model, loading = model or Net(), {"num_workers": workers, "collate_fn": mixup}
    options = {"max_epochs": 2} | options
    if name in LOADERS:
        trainer = make_trainer(strategy=PartitionedDDPStrategy(virtual_devices=DEVICES), **options)
        trainer.fit(model, DataLoader(**LOADERS[name](), **loading), ckpt_path=ckpt_path)
        return model
    settings = {"batch_size": 3, "virtual_devices": DEVICES, "drop_last": False} | loading | (data_options or {})
    data = sized(PartitionedDataModule, SOURCES[name](), Noisy(8) if val else None, **settings)
    make_trainer(**options).fit(model, data, ckpt_path=ckpt_path)
    return model


def in_virtual_order(batches_of_ranks):
    """In each step, rank r takes the virtual devices r, r + R, ... from the last to the first."""
    ranks = len(batches_of_ranks)
    of_ranks = list(map(iter, batches_of_ranks))
    steps = sum(map(len, batches_of_ranks)) // DEVICES
    backwards = ([next(of_ranks[device % ranks]) for device in reversed(range(DEVICES))] for _ in range(steps))
    return [batch for step in backwards for batch in reversed(step)]
