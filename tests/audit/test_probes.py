"""What the probes make of datasets with generators or state of their own, and that they leave no trace."""

import itertools
import multiprocessing
import os
import random
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from lightning_distpart import DataLeakError, DatasetLocallyNondeterministic, PartitionAudit
from lightning_distpart.audit.observe import copies
from lightning_distpart.audit.observe.probes import probe_loader
from lightning_distpart.workers import child
from tests.audit.projects import NO_INJECTION, AnyBatch, Rows, audited, load, on_two_ranks, sweep, verdicts
from tests.toys import make_trainer

NO_PROBES = ("agreement", "determinism", "reseeding")


class Noise:
    """A transform that owns a generator, as MONAI's and Albumentations' do."""

    def __init__(self, generator, chance=1.0):
        self.generator, self.chance = generator, chance

    def __call__(self, index):
        if isinstance(self.generator, torch.Generator):
            return index + torch.rand((), generator=self.generator).item()
        return index + (self.generator.random() if self.generator.random() < self.chance else 0.0)


class NoiseOfTheClass:
    generator = np.random.RandomState()

    def __call__(self, _):
        return self.generator.random()


class LateNoise:
    generator = None

    def __call__(self, _):
        self.generator = self.generator or np.random.default_rng()
        return self.generator.random()


class Cached(Rows):
    """Keeps each sample from its first read on, at a lower precision."""

    def __init__(self, value):
        super().__init__(value=value)
        self.cache = {}

    def __getitem__(self, index):
        if index in self.cache:
            return self.cache[index]
        sample = super().__getitem__(index)
        self.cache[index] = sample | {"x": float(np.float32(sample["x"]))}
        return sample


class Patches(Rows):
    """Ignores the index and pops from a queue that it refills, as TorchIO's Queue does."""

    def __init__(self, first=0):
        super().__init__()
        self.queue, self.next = deque(), first

    def __getitem__(self, _):
        if not self.queue:
            self.queue.extend(random.sample(range(self.next, self.next + 200), 200))
            self.next += 200
        number = self.queue.pop()
        return {"x": number, "subject": number // 200}


class OnlyValues(Rows):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def __getitem__(self, index):
        return self.rows[index]["x"]


def owning(make):
    return lambda rank: audited(load(Rows(value=Noise(make(137 + rank)))))


OWNED = {
    "RandomState": owning(np.random.RandomState),
    "Generator": owning(np.random.default_rng),
    "Random": owning(random.Random),
    "torch": owning(lambda seed: torch.Generator().manual_seed(seed)),
    "unseeded, but kept": owning(lambda _: np.random.default_rng()),
    "in a class": lambda r: audited(load(Rows(value=NoiseOfTheClass()))),
    "made at the first read": lambda r: audited(load(Rows(value=LateNoise()), num_workers=1)),
}
QUIET = {
    "cached": lambda r: audited(load(Cached(Noise(np.random.RandomState(137 + r))))),
    "queue": lambda r: audited(load(Patches(1000 * r))),
    "queue without a sampler": lambda r: audited(load(Patches(1000 * r)), **NO_INJECTION),
}
OTHERS = {
    "clock": lambda r: audited(load(Rows(value=lambda _: time.time_ns()))),
    "fresh generator": lambda r: audited(load(Rows(value=lambda _: np.random.default_rng().random()))),
    "one queue on all ranks": lambda r: audited(load(Patches())),
    "one queue, unprobed": lambda r: audited(load(OnlyValues(from_another_process()))),
    "one generator on all ranks": lambda r: audited(load(OnlyValues(Rows(value=lambda _: torch.rand(()))))),
    "leak, unprobed": lambda r: audited(
        load(Subset(rows := Rows(), range(50))), load(Subset(rows, range(48, 64))), audit={"skip": NO_PROBES}
    ),
}


def outcome(name):
    """Return the verdicts and the warnings, or the error."""

    def job(rank):
        audit = (OWNED | QUIET | OTHERS)[name](rank)
        return verdicts(audit.report), audit.warned

    return on_two_ranks(job)


@pytest.mark.parametrize("name", sweep(OWNED, "Generator"))
def test_a_generator_that_the_dataset_owns_is_a_warning(name):
    checks, (warned,) = outcome(name)
    assert (checks["determinism"], checks["agreement"], checks["overlap"]) == ("warning", "passed", "passed")
    assert "['x'] of the train loader, on rank 0, is drawn from a generator that the dataset owns" in warned


@pytest.mark.parametrize("name", sweep(QUIET, "cached"))
def test_caches_and_queues_are_healthy(name):
    checks, warned = outcome(name)
    assert not warned and checks["determinism"] == "not checked"


@pytest.mark.parametrize("name", sweep(["clock", "fresh generator"], "clock"))
def test_what_no_run_can_repeat_is_an_error(name):
    error = outcome(name)
    assert type(error) is DatasetLocallyNondeterministic and "the clock" in str(error)


def test_equal_queues_on_all_ranks_are_a_warning():
    checks, (warned,) = outcome("one queue on all ranks")
    assert checks["overlap"] == "warning" and "ignores the index" in warned


@pytest.mark.parametrize("name", sweep(["one queue, unprobed", "one generator on all ranks"], "one queue, unprobed"))
def test_different_indices_do_not_hide_equal_samples(name):
    checks, (warned,) = outcome(name)
    assert checks["overlap"] == "warning" and "different indices, but mostly the same samples" in warned


def test_a_leak_is_found_without_probes():
    assert type(outcome("leak, unprobed")) is DataLeakError


def probes_of(dataset, **options):
    return probe_loader(load(dataset, **options), keyed=True)[0]


def test_rare_draws_from_each_ranks_seed_do_not_make_datasets_differ():
    ranks = [probes_of(Rows(value=Noise(np.random.RandomState(seed), chance=0.2))) for seed in range(3)]
    assert ranks[0].samples == ranks[1].samples == ranks[2].samples


def test_unstable_fields_include_generators_and_queues():
    rows = Rows(value=Noise(random.Random(0)))
    assert list(probe_loader(load(rows), keyed=False)[0].unstable) == ["['x']"]
    assert not probes_of(rows).unstable  # our loaders seed it
    queue = probes_of(Patches())
    assert set(queue.unstable) == {"['x']", "['subject']"} and queue.signature is None


def from_a_file():
    with open("numbers", "wb") as file:
        file.write(bytes(range(256)) * 4)
    file = open("numbers", "rb", buffering=0)  # noqa: SIM115
    return Rows(value=lambda _: file.read(1)[0])


def from_another_process():
    queue = multiprocessing.SimpleQueue()
    for number in range(500):
        queue.put(number)
    return Rows(value=lambda _: queue.get())


def from_a_closure():
    numbers = itertools.count()
    return Rows(value=lambda _: next(numbers))


STATEFUL = [Patches, lambda: Cached(Noise(random.Random(0))), from_a_file, from_another_process, from_a_closure]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("workers", "can_fork"), [(0, True), pytest.param(1, True, marks=pytest.mark.slow), (0, False)]
)
def test_the_batches_are_as_without_the_audit(workers, can_fork, monkeypatch):
    def batches(make, callbacks):
        L.seed_everything(0)
        make_trainer(callbacks=callbacks).fit(model := AnyBatch(), load(make(), num_workers=workers))
        return [batch["x"].tolist() for batch in model.batches]

    monkeypatch.setattr(child, "CAN_FORK", can_fork)
    for make in STATEFUL:
        assert batches(make, [PartitionAudit()]) == batches(make, [])


def test_skipped_checks_read_nothing():
    def note(index):
        with open("reads", "a") as file:
            file.write(".")
        return index

    audited(load(Rows(64, note)), audit={"skip": NO_PROBES})
    assert os.path.getsize("reads") == 64


class OnCuda(Rows):
    """Fails in a forked process, as a CUDA tensor does."""

    def __init__(self):
        super().__init__()
        self.owner, self.reads = os.getpid(), 0

    def __getitem__(self, index):
        if os.getpid() != self.owner:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        self.reads += 1
        return super().__getitem__(index)


def test_a_dataset_that_a_fork_cannot_read_is_copied_if_it_is_small():
    dataset = OnCuda()
    assert probes_of(dataset).samples == probes_of(Rows()).samples and not dataset.reads
    dataset.images = torch.zeros(1).expand(2**30)
    assert "too large to copy" in probes_of(dataset).failure and not dataset.reads


def test_a_dataset_that_would_hang_in_a_fork_is_given_up(monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        assert "SimpleQueue" in probes_of(Rows(value=lambda index: pool.submit(float, index).result())).failure
    monkeypatch.setitem(copies.on_copy.__kwdefaults__, "seconds", 1)
    assert "takes over 1 s" in probes_of(Rows(value=lambda _: threading.Event().wait())).failure
