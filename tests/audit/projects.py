"""The parts of ordinary Lightning projects, sound and broken."""

import itertools
import random
import warnings

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from lightning_distpart import AuditError, PartitionAudit, PartitionWarning
from tests.ranks import run_ranks
from tests.toys import make_trainer

NO_INJECTION = {"use_distributed_sampler": False}


class AnyBatch(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.batches = []

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight * torch.rand(())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Rows(Dataset):
    """Row ``i`` is its id, and ``value(i)``."""

    def __init__(self, size=64, value=float, first=0):
        self.size, self.value, self.first = size, value, first

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"id": self.first + index, "x": self.value(index)}


class Flow(IterableDataset):
    """Splits its items among the workers, unless told not to."""

    def __init__(self, items, by_worker=True, shuffled=False):
        self.items, self.by_worker, self.shuffled = list(items), by_worker, shuffled

    def __iter__(self):
        info = get_worker_info()
        items = self.items[info.id :: info.num_workers] if info and self.by_worker else self.items
        if self.shuffled:
            items = random.Random(dist.get_rank() * 10 + (info.id if info else 0)).sample(items, len(items))
        return ({"id": item, "x": str(item)} for item in items)


class Endless(IterableDataset):
    def __init__(self, start, step):
        self.start, self.step = start, step

    def __iter__(self):
        return ({"id": number} for number in itertools.count(self.start, self.step))


class Listed:
    """A sampler or batch sampler of the user's own."""

    def __init__(self, items, length=None, **attributes):
        self.items, self.length = list(items), length
        vars(self).update(attributes)

    def __len__(self):
        return self.length or len(self.items)

    def __iter__(self):
        return iter(self.items)


def augmented(_):
    return torch.rand(()).item() + np.random.rand() + random.random()


def shuffled(size, seed):
    return random.Random(seed).sample(range(size), size)


def load(dataset, **options):
    return DataLoader(dataset, **({} if "batch_sampler" in options else {"batch_size": 4}) | options)


def audited(train=None, val=None, *, test=None, audit=None, model=None, ckpt_path=None, callbacks=(), **options):
    """Fit and test under the audit. Return it, with ``warned`` and ``model`` added."""
    callback, model = PartitionAudit(**audit or {}), model or AnyBatch()
    trainer = make_trainer(callbacks=[callback, *callbacks], **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if train is not None:
                trainer.fit(model, train, val, ckpt_path=ckpt_path)
            if test is not None:
                trainer.test(model, test, verbose=False)
        except Exception as error:
            error.steps = len(model.batches)
            raise
    callback.warned = [str(warning.message) for warning in caught if warning.category is PartitionWarning]
    callback.model = model
    return callback


def on_two_ranks(case):
    """Return what the case gave on rank 0, or the audit's error that it raised. Rank 1 must fare alike."""

    def job(rank):
        L.seed_everything(0, verbose=False)
        try:
            return case(rank)
        except AuditError as error:
            return error

    first, second = run_ranks(2, job)
    assert type(first) is type(second)
    return first


def sweep(cases, *quick):
    """Return the cases' names as parameters. All but the ``quick`` ones are marked as slow."""
    assert set(quick) <= set(cases)
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in cases]


def verdicts(report, loader="train"):
    last = [entry for entry in report.passes if entry.loader == loader][-1]
    return {check: verdict.status for check, verdict in last.checks.items()}
