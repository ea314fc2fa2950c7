import itertools
import random
import threading
import time
from collections import Counter
from datetime import timedelta

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset, Subset, TensorDataset

from lightning_distpart import (
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    RankMismatchError,
    ResumeError,
    Scattered,
    distribute,
    gather_predictions,
    partition_dataset,
)
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.distributed import agreement
from lightning_distpart.sources.scatter import packing, transfer
from tests.audit.projects import verdicts
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import noisy
from tests.toys import Recorder, fit, flat, ids_of, joined, make_trainer
from tests.trainer.test_resume import assert_resumes_from_everywhere, stop_after


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@given(st.lists(st.integers(0, 3), min_size=7, max_size=60), st.integers(1, 7), st.booleans(), st.booleans())
def test_parts_are_disjoint_even_and_stratified(labels, count, shuffle, stratified):
    state = torch.get_rng_state(), random.getstate()
    parts = partition_dataset(labels, count, shuffle=shuffle, stratify=labels if stratified else None)
    assert sorted(flat(part.indices for part in parts)) == list(range(len(labels)))
    for counts in [list(map(len, parts))] + [[Counter(part)[c] for part in parts] for c in range(4 * stratified)]:
        assert len(counts) == count and max(counts) - min(counts) <= 1
    assert state[0].equal(torch.get_rng_state()) and state[1] == random.getstate()


def test_the_seed_chooses_the_parts():
    first, again, other = (partition_dataset(range(50), 2, seed=seed)[0].indices for seed in (1, 1, 2))
    assert first == again and set(first) != set(other)


@pytest.mark.parametrize(("size", "count", "message"), [(0, 1, "empty"), (3, 0, "at least 1"), (3, 4, "at most 3")])
def test_impossible_parts(size, count, message):
    with pytest.raises(ValueError, match=message):
        partition_dataset(range(size), count)


class Reusing(Dataset):
    def __init__(self):
        self.buffers = itertools.cycle(torch.zeros(3, 2))

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"x": next(self.buffers).fill_(index)}


GRID = torch.arange(11 * 40).view(11, 40)
DATASETS = {
    "tensor": GRID.T.bfloat16(),
    "TensorDataset": Subset(TensorDataset(GRID.float(), GRID[:, 0] > 99, torch.zeros(11, 0)), [-1, *range(8)]),
    "ragged": [(GRID[n, :n], {"text": "é" * n, "array": np.arange(n), "one": GRID[n, 0]}) for n in range(11)],
    "array": GRID.numpy(),
    "reused buffers": Reusing(),
}


def network(seed, width=3):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, width, 2), torch.nn.BatchNorm2d(width))
    model(torch.randn(2 + seed, 2, 3, 3))
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize(("world_size", "src"), [slow(1, 0), (2, 0), slow(3, 1)])
@pytest.mark.parametrize("name", DATASETS)
def test_each_rank_gets_the_model_and_its_part(name, world_size, src, monkeypatch):
    for module in (packing, transfer):
        monkeypatch.setattr(module, "CHUNK_BYTES", 400)

    def job(rank):
        model = network(rank)
        part = distribute(model, DATASETS[name] if rank == src else None, src=src, seed=4)
        assert isinstance(part, Dataset)
        return (
            fingerprint(model.state_dict()),
            [fingerprint(part[n]) for n in range(len(part))],
            part.original_indices.tolist(),
        )

    parts = partition_dataset(DATASETS[name], world_size, seed=4)
    weights = fingerprint(network(src).state_dict())
    assert run_ranks(world_size, job) == [
        (weights, [fingerprint(p[n]) for n in range(len(p))], p.indices) for p in parts
    ]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, slow(Tagged)])
def test_a_row_travels_without_the_tensor_behind_it_and_long_transfers_show_progress(kind, monkeypatch, capfd):
    monkeypatch.setattr(transfer, "_SECONDS_BEFORE_PROGRESS", 0)
    rows = list(torch.zeros(100, 1000).as_subclass(kind))
    sizes = run_ranks(2, lambda rank: distribute(None, None if rank else rows)[0].untyped_storage().nbytes())
    assert sizes == [4000, 4000] and "Sending" in capfd.readouterr().err


class Fragile:
    def __reduce__(self):
        return int, ("not a number",)


def with_last(sample):
    """The sample falls to the last of three ranks."""
    samples = list(range(30))
    samples[partition_dataset(samples, 3)[2].indices[-1]] = sample
    return samples


def only_on_first(rank, dataset):
    return None if rank else dataset


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (lambda r: distribute(network(0, 3 + (r == 2)), only_on_first(r, GRID)), RankMismatchError, "0.bias is '(3,)"),
        slow(
            lambda r: distribute(only_on_first(r, network(0)), only_on_first(r, GRID)), RankMismatchError, "None on all"
        ),
        (lambda r: distribute(None, only_on_first(r, with_last(threading.Lock()))), TypeError, "cannot be sent"),
        (lambda r: distribute(None, only_on_first(r, with_last(Fragile()))), TypeError, "Rank 2 cannot rebuild"),
        slow(lambda r: distribute(None, only_on_first(r, Subset(GRID, [0, 99, 99]))), IndexError, "index 99"),
        slow(lambda r: distribute(None, only_on_first(r, torch.ones(4, requires_grad=True))), ValueError, "Detach"),
        slow(lambda r: distribute(None, only_on_first(r, (GRID, GRID[:, 0]))), TypeError, "TensorDataset(X, y)"),
        slow(lambda r: distribute(None, only_on_first(r, [1, 2])), ValueError, "at most 2"),
        slow(lambda r: distribute(None, None), ValueError, "Rank 0 passed a NoneType"),
        slow(lambda r: distribute(None, GRID), ValueError, "would be ignored"),
        (lambda r: fit(PartitionedDataModule(Scattered(lambda: open("nowhere")), batch_size=2)), OSError, "nowhere"),  # noqa: SIM115
    ],
)
def test_a_fault_reaches_every_rank(job, error, message):
    for raised in errors_on_ranks(3, job, timeout=30):
        assert isinstance(raised, error) and message in str(raised), raised


@pytest.mark.slow
def test_a_slow_load_does_not_time_the_others_out():
    def job(rank):
        channel = agreement._channel()
        channel.timeouts = channel.timeouts._replace(collective=timedelta(seconds=1))
        return len(PartitionedLoader(Scattered(lambda: time.sleep(2.5) or range(8)), batch_size=2))

    assert run_ranks(2, job) == [2, 2]


@pytest.mark.parametrize(("world_size", "workers"), [slow(2, 2), (3, 0)])
def test_scattered_in_a_trainer(world_size, workers):
    def job(rank):
        loads, audit, model = [], PartitionAudit(), Recorder()
        train = Scattered(lambda: loads.append(rank) or list(range(50)), transform=noisy)
        held_out = Scattered(lambda: torch.arange(13))
        data = PartitionedDataModule(train, held_out, predict=held_out, batch_size=4, num_workers=workers)
        trainer = make_trainer(max_epochs=2, callbacks=[audit])
        trainer.fit(model, data)
        assert not audit.report.findings and verdicts(audit.report)["overlap"] == "passed"
        assert loads == [0] * (rank == 0) and audit.report.passes[-1].ranks[0].dropped == 2
        return model.trained, model.evaluated, gather_predictions(trainer, trainer.predict(model, data))

    trained, evaluated, predicted = zip(*run_ranks(world_size, job), strict=True)
    drawn = flat(joined(trained))
    assert len(set(drawn[:48])) == len(set(drawn[48:])) == len(drawn) / 2 and drawn[:48] != drawn[48:]
    assert all(
        set(flat(mine)) <= set(part.indices)
        for mine, part in zip(trained, partition_dataset(range(50), world_size), strict=True)
    )
    assert sorted(flat(joined(evaluated))) == sorted(list(range(13)) * 2) and predicted[0] == list(range(13))


def test_a_short_last_step_and_another_batch_size():
    def job(rank):
        first, second = (PartitionedLoader(Scattered(lambda: range(25)), batch_size=n, drop_last=False) for n in (4, 2))
        batches = [ids_of(next(iter(first)))]
        second.load_state_dict(first.state_dict())
        return batches + list(map(ids_of, second))

    drawn = flat(joined(run_ranks(3, job)))
    assert set(drawn) == set(range(25)) and len(drawn) == 27


def scattered():
    return PartitionedDataModule(Scattered(lambda: list(range(22)), transform=noisy), range(4), global_batch_size=6)


@pytest.mark.slow
def test_resume_is_exact_on_the_same_devices():
    assert_resumes_from_everywhere(2, scattered)


@pytest.mark.slow
def test_on_other_devices_it_resumes_from_an_epochs_end_alone():
    run_ranks(2, lambda rank: stop_after(2, scattered()) and None)
    for error in errors_on_ranks(3, lambda rank: fit(scattered(), None, "stopped.ckpt")):
        assert isinstance(error, ResumeError) and "mid-epoch on 2 devices" in str(error)
    run_ranks(2, lambda rank: stop_after(3, scattered()) and None)
    resumed = run_ranks(3, lambda rank: fit(scattered(), None, "stopped.ckpt", max_epochs=2).trained)
    assert len(set(flat(joined(resumed)))) == 18
