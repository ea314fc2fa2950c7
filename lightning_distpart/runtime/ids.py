"""Indices and sample ids as plain values."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.foreign import is_from


def as_ids(values: object) -> list[Any]:
    """Return plain, hashable values: a tensor is hashed by its address."""
    plain = _plain(values)
    return list(plain) if isinstance(plain, tuple) else [plain]


def _plain(value: object) -> Hashable:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) or is_from(value, "pandas", "Index", "Series"):
        value = value.tolist()  # type: ignore[attr-defined]
    if isinstance(value, list | tuple | range):
        return tuple(value) if set(map(type, value)) <= {int, str} else tuple(map(_plain, value))
    return value if isinstance(value, int | float | str | bytes) else fingerprint(value)
