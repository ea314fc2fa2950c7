"""Our collation gives what PyTorch's does."""

from collections import namedtuple
from enum import IntEnum

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from lightning_distpart import PartitionedLoader, Stream
from lightning_distpart.runtime.collation import quick_default_collate

Pair = namedtuple("Pair", "row label")
Colour = IntEnum("Colour", "red green")
OTHERS = True, 2.5, np.int32(2), np.float32(0.5), np.array(0.5), torch.tensor(2), torch.tensor(0.5)


@pytest.mark.parametrize(
    "values",
    [[3], [-(2**63), 2**63 - 1], [True, False], [True, 2], list(Colour), *([1, other] for other in OTHERS)],
    ids=str,
)
@pytest.mark.parametrize("sample", [lambda n: n, lambda n: Pair(torch.ones(2), n), lambda n: {"a": [n, 0.5]}])
def test_the_same_values_types_and_containers(values, sample):
    ours, theirs = (collate(list(map(sample, values))) for collate in (quick_default_collate, default_collate))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert type(ours) is type(theirs)


@pytest.mark.parametrize("values", [[1, 2**63], [1, None], [1, "2"]], ids=str)
def test_the_same_errors(values):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        default_collate(values)
    with pytest.raises(expected.type) as raised:
        quick_default_collate(values)
    assert str(raised.value) == str(expected.value)


def test_a_batch_follows_the_default_device_and_owns_its_memory():
    assert quick_default_collate([1, 2]).resize_(100).shape == (100,)
    with torch.device("meta"):
        assert quick_default_collate([1, 2]).is_meta


@pytest.mark.parametrize("data", [range(4), Stream(range(4))], ids=["indexed", "stream"])
def test_a_users_own_rule_for_ints_is_followed(monkeypatch, data):
    loader = PartitionedLoader(data, batch_size=4)
    monkeypatch.setitem(default_collate_fn_map, int, lambda values, **_: sorted(values))
    assert list(loader) == [[0, 1, 2, 3]]
