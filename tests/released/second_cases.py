"""Runs that the release 817df4b has fixed, beyond those in `cases`. They too use the public API alone."""

import random

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    get_worker_info,
)

from lightning_distpart import (
    Balanced,
    Bucketed,
    DistributedWeightedSampler,
    Grouped,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    PartitionedSampler,
    Stream,
    Uniform,
)
from tests.released import cases
from tests.streams import Counting, Shuffling, SplitsByWorker, noisy
from tests.toys import Noisy, make_trainer

LAYOUTS = [(1, 0), (2, 0), (2, 2), (3, 0)]
LOPSIDED = [40, 4, 5, 3]
"""So uneven that the ranks are soon in different passes."""


def document(number):
    return [number] * (1 + number % 5)


def ids_of_row(sample):
    return sample if isinstance(sample, list) else sample["input_ids"].tolist()


def collate_documents(samples):
    return {"ids": list(map(ids_of_row, samples)), "draws": [random.random()]}


def document_shards(**options):
    return Stream.from_shards(
        list(enumerate(cases.UNEVEN)), cases.read, transform=document, on_exhausted="stop", **options
    )


class OwnShuffle(IterableDataset):
    """Shuffles with a generator that it holds."""

    def __init__(self, size):
        self.size, self.generator = size, np.random.default_rng(0)

    def __iter__(self):
        return map(noisy, self.generator.permutation(self.size).tolist())


DOCUMENTS = {
    "packed": lambda: Packed(list(map(document, range(60))), 8, lengths=[1 + number % 5 for number in range(60)]),
    "packed stream": lambda: Packed(Stream(range(1, 61), transform=document), max_length=8),
    "packed shards": lambda: Packed(document_shards(), max_length=6),
    "bucketed stream": lambda: Bucketed(Stream(range(1, 61), transform=document), len, max_tokens=12),
}
SOURCES = {
    **cases.SOURCES,
    **DOCUMENTS,
    "grouped": lambda: Grouped(Noisy(47), [index % 2 for index in range(47)]),
    "lopsided shards": lambda: cases.shards(LOPSIDED, steps_per_epoch=7),
    "lopsided shards as a task": lambda: cases.mixture(cases.shards(LOPSIDED)),
    "lopsided shards mixed by sample": lambda: cases.mixture(cases.shards(LOPSIDED), mix="sample"),
}
TRAINING_ONLY = {*cases.TRAINING_ONLY, "lopsided shards"}
VIRTUAL = ["uniform", "balanced", "bucketed", "stream", "shards", "lopsided shards", "packed", "mixed by sample"]
NAMES = [*SOURCES, *(f"{name} on virtual devices" for name in VIRTUAL)]


def make_loader(name, workers, mode="train", source=None):
    name, virtual, _ = name.partition(" on virtual devices")
    source = SOURCES[name]() if source is None else source
    loader = cases.make_loader(name, workers, mode, source, virtual_devices=6 if virtual else None)
    if name in DOCUMENTS:
        loader.collate_fn = collate_documents
    return loader


def run_source(name, workers):
    runs = {"train": cases.run_loader(make_loader(name, workers), 2)}
    if name in SOURCES and name not in TRAINING_ONLY:
        runs["eval"] = cases.run_loader(make_loader(name, workers, "eval"), 1, with_states=False)
    return runs


def state_in_second_epoch(name, workers):
    """After two batches, or after the one step of a rank's three virtual devices."""
    loader = make_loader(name, workers)
    list(loader)
    batches = iter(loader)
    for _ in range(cases.SAVED_AFTER if name in SOURCES else 3):
        next(batches)
    return cases.plain(loader.state_dict())


def continuation(name, workers, state):
    loader = make_loader(name, workers)
    loader.load_state_dict(state)
    return cases.run_loader(loader, 2, with_states=False)


class OfRank(IterableDataset):
    def __iter__(self):
        info, rank = get_worker_info(), dist.get_rank()
        numbers = range(100 * rank, 100 * rank + 24)
        return iter(numbers[info.id :: info.num_workers] if info else numbers)


class SizedCounting(Counting):
    def __len__(self):
        return self.size


def as_rows(samples):
    return cases.collate([torch.as_tensor(sample).reshape(-1) for sample in samples])


def load(dataset, **options):
    return DataLoader(dataset, collate_fn=as_rows, **{"batch_size": 1 if "batch_sampler" in options else 3} | options)


UNDER_THE_STRATEGY = {
    "unshuffled": lambda: load(Noisy(42)),
    "shuffled": lambda: load(Noisy(42), shuffle=True),
    "shuffled, with a short last step": lambda: load(Noisy(41), shuffle=True),
    "shuffled, with a padded last step": lambda: load(Noisy(39), shuffle=True),
    "shuffled, drop_last": lambda: load(Noisy(41), shuffle=True, drop_last=True),
    "shuffled, virtual": lambda: load(Noisy(48), shuffle=True),
    "shuffled, no injection": lambda: load(Noisy(42), shuffle=True),
    "shuffled, unseeded": lambda: load(Noisy(42), shuffle=True),
    "replacement": lambda: load(Noisy(41), sampler=RandomSampler(range(41), True, 30)),
    "DistributedSampler": lambda: load(Noisy(42), sampler=DistributedSampler(range(42))),
    "PartitionedSampler": lambda: load(Noisy(42), sampler=PartitionedSampler(range(42))),
    "DistributedWeightedSampler": lambda: load(Noisy(41), sampler=DistributedWeightedSampler(range(41), 30)),
    "a list of indices": lambda: load(Noisy(41), sampler=list(range(5, 35))),
    **{name: lambda make=make: load(Noisy(41), **make()) for name, make in cases.USERS_LOADERS.items()},
    "a source": lambda: load(Balanced(Noisy(42), [index % 3 // 2 for index in range(42)])),
    "two loaders": lambda: [load(Noisy(42), shuffle=True), load(Noisy(42), shuffle=True)],
    "stream": lambda: load(Counting(42)),
    "stream with a length": lambda: load(SizedCounting(42)),
    "stream with workers": lambda: load(Counting(42), num_workers=2),
    "stream that shuffles": lambda: load(Shuffling(42)),
    "stream that shuffles, unseeded": lambda: load(Shuffling(42)),
    "stream with its own generator": lambda: load(OwnShuffle(42), num_workers=2),
    "stream that splits by worker": lambda: load(SplitsByWorker(42), num_workers=2),
    "stream that splits by rank": lambda: load(OfRank()),
    "stream that splits by rank, declared": lambda: load(OfRank(), num_workers=2),
    "stream that splits by rank and worker": lambda: load(OfRank(), num_workers=2),
}
IN_A_DATAMODULE = {
    "packed": lambda: PartitionedDataModule(SOURCES["packed"](), batch_size=3, collate_fn=collate_documents),
    "grouped": lambda: PartitionedDataModule(SOURCES["grouped"](), batch_size=3, collate_fn=as_rows),
    "lopsided shards": lambda: PartitionedDataModule(SOURCES["lopsided shards"](), batch_size=3, collate_fn=as_rows),
    "shards, virtual": lambda: PartitionedDataModule(
        SOURCES["shards"](), batch_size=2, virtual_devices=4, collate_fn=as_rows
    ),
    "uniform, unseeded": lambda: PartitionedDataModule(Uniform(Noisy(41)), batch_size=3, collate_fn=as_rows),
}
IN_A_TRAINER = [*UNDER_THE_STRATEGY, *IN_A_DATAMODULE]


class Noting(cases.Noting):
    def note(self, mode, batch):
        for part in batch if isinstance(batch, list) else [batch]:
            super().note(mode, part)


class Saving(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if self.path and trainer.global_step == cases.SAVED_AFTER:
            trainer.save_checkpoint(self.path)
            self.path = None


def run_trainer(name, *, keep=None, ckpt_path=None):
    """Return this rank's ids and draws in two epochs of training. Call it in a process of its own."""
    if "unseeded" in name:
        torch.seed()
        random.seed()
        np.random.seed()
    else:
        L.seed_everything(5, verbose=False)
    options = {"max_epochs": 2, "callbacks": [Saving(keep)], "use_distributed_sampler": "no injection" not in name}
    if name in UNDER_THE_STRATEGY:
        virtual_devices = 4 if "virtual" in name else None
        options["strategy"] = PartitionedDDPStrategy(virtual_devices=virtual_devices, presplit="declared" in name)
    model = Noting()
    make_trainer(**options).fit(model, (UNDER_THE_STRATEGY | IN_A_DATAMODULE)[name](), ckpt_path=ckpt_path)
    found = {field: model.runs["train"][field] for field in ("ids", "draws")}
    if "virtual" in name and (turns := 4 // model.trainer.world_size) > 1:  # a rank now takes its own device last
        starts = range(0, len(found["ids"]), turns)
        return {field: [one for at in starts for one in seen[at : at + turns][::-1]] for field, seen in found.items()}
    return found


def objects_of_a_run():
    """Return what ``save_hyperparameters`` may pickle, after it has been used."""
    L.seed_everything(5, verbose=False)
    data = PartitionedDataModule(SOURCES["balanced"](), Noisy(7), batch_size=3, collate_fn=as_rows)
    unused = PartitionedDataModule(SOURCES["balanced"](), Noisy(7), batch_size=3, collate_fn=as_rows)
    audit = PartitionAudit()
    make_trainer(callbacks=[audit]).fit(Noting(), data)
    return {"DataModule": unused, "audit": audit, "sampler": DistributedWeightedSampler(range(41), 30, seed=5)}


def digests(runs_of_ranks):
    """Return one digest for each field, over all steps of all ranks."""
    return {field: cases.digest([run[field] for run in runs_of_ranks]) for field in runs_of_ranks[0]}
