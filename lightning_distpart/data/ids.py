"""The ids of a batch's samples, and a sampler's keys, as plain values that can be compared and sent to other ranks."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.data.foreign import is_from


class TracedIds(list[Any]):
    """A batch's ids, with whatever more its plan needs to name the samples later. See `Plan.names_of`."""

    def __init__(self, ids: Iterable[Any], trace: Any) -> None:
        super().__init__(ids)
        self.trace = trace


def as_ids(values: object) -> list[Any]:
    """Return plain, hashable values: a tensor is hashed by its address."""
    plain = _plain(values)
    return list(plain) if isinstance(plain, tuple) else [plain]


def differ(values: Iterable[Hashable]) -> bool:
    """Whether any two of the values are unequal."""
    return len(set(values)) > 1


def _plain(value: object) -> Hashable:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) or is_from(value, "pandas", "Index", "Series"):
        value = value.tolist()  # type: ignore[attr-defined]
    if isinstance(value, list | tuple | range):
        return tuple(value) if set(map(type, value)) <= {int, str} else tuple(map(_plain, value))
    return value if isinstance(value, int | float | str | bytes) else fingerprint(value)
