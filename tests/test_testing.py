import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_distpart import AuditError, ShardOverlapError, UnevenStepsError, testing
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.testing import DatasetDistributedNondeterministic, DatasetLocallyNondeterministic
from tests.audit.projects import Rows, augmented
from tests.ranks import ROOT


class ByEpoch(Rows):
    def __getitem__(self, key):
        return {"x": torch.tensor(np.random.default_rng(key).random()), "name": "row"}


def test_approximate_equality():
    testing.assert_dict_tensors_approx_equal({"a": torch.ones(2)}, {"a": torch.ones(2) + 1e-7})
    for other in ({"a": torch.zeros(2)}, {"b": torch.ones(2)}, torch.ones(2), {"a": "text"}):
        with pytest.raises(AssertionError):
            testing.assert_dict_tensors_approx_equal({"a": torch.ones(2)}, other)


def test_megatron_compatibility_with_any_key():
    state = random.getstate()
    testing.assert_dataset_elements_not_equal(ByEpoch(), (0, 3), (1, 3))
    with pytest.raises(AuditError, match="are equal"):
        testing.assert_dataset_elements_not_equal(ByEpoch(), (0, 3), (0, 3))
    testing.assert_dataset_compatible_with_megatron(Rows(value=augmented), assert_elements_equal=lambda *_: None)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("dataset", "error"),
    [
        ([], AuditError),
        (Rows(value=augmented), DatasetLocallyNondeterministic),
        (Rows(value=lambda _, buffer=torch.zeros(1): buffer.add_(1)), DatasetLocallyNondeterministic),  # noqa: B008
        (
            Rows(value=lambda index: torch.rand(2, generator=torch.manual_seed(index))),
            DatasetDistributedNondeterministic,
        ),
        (Rows(value=np.random.seed), DatasetDistributedNondeterministic),
        (Rows(value=torch.cuda.manual_seed_all), DatasetDistributedNondeterministic),
    ],
)
def test_megatron_incompatibility(dataset, error):
    with pytest.raises(error) as raised:
        testing.assert_dataset_compatible_with_megatron(dataset)
    assert raised.type is error


def words_in_set_order():
    return [{"digest": fingerprint({"a", "b", "c"}), "word": word} for word in {f"word {n}" for n in range(20)}]


def sound_dataset():
    assert os.environ["WORLD_SIZE"] == "2"
    return Rows(value=lambda index: (augmented(index), {"a", "b", "c"}))


@pytest.mark.slow
def test_fresh_processes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    testing.assert_dataset_same_across_processes(sound_dataset)
    with pytest.raises(DatasetDistributedNondeterministic, match=r"\['word'\] differs"):
        testing.assert_dataset_same_across_processes(words_in_set_order)
    assert "RANK" not in os.environ


def test_shards():
    def stock(rank, world_size):
        return BatchSampler(DistributedSampler(range(10), world_size, rank), 2, drop_last=False)

    testing.assert_shards_disjoint_and_complete(stock, 10, world_size=4, padding=2)
    for make, error, message in [
        (stock, ShardOverlapError, "2 repeats"),
        (lambda rank, size: range(rank, 8, size), AuditError, r"such as \[8, 9\]"),
        (lambda rank, size: range(rank, 12, size), AuditError, "not indices below 10"),
        (lambda rank, size: range(rank, 10, size), UnevenStepsError, "from 2 to 3"),
    ]:
        with pytest.raises(error, match=message):
            testing.assert_shards_disjoint_and_complete(make, 10, world_size=4)


def test_conformance_fails_a_dataset_with_state_of_its_own():
    def counting():
        reads = itertools.count()
        return Rows(30, lambda _: next(reads))

    with pytest.raises(AuditError, match="differs from an unbroken run"):
        testing.assert_source_conforms(counting)


def test_a_source_does_not_conform_on_no_device_count():
    with pytest.raises(ValueError, match="world_sizes is empty"):
        testing.assert_source_conforms(lambda: range(24), world_sizes=())
