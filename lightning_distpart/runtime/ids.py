"""Indices and sample ids as plain values."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.foreign import is_from


class TracedIds(Sequence[Any]):
    """A batch's ids, with whatever more its plan needs to name the samples later. See `Plan.names_of`."""

    __slots__ = ("_ids", "trace")

    def __init__(self, ids: Sequence[Any], trace: Any) -> None:
        self._ids, self.trace = ids, trace

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, row: Any) -> Any:
        return self._ids[row]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ids)


class TaskIds(Sequence[tuple[Any, Any]]):
    """Each row's task and that task's own id. The pairs are made only if someone asks for them."""

    __slots__ = ("_ids", "_tasks")

    def __init__(self, tasks: Sequence[Any], ids: Sequence[Any]) -> None:
        self._tasks, self._ids = tasks, ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, row: Any) -> Any:
        return list(self)[row] if isinstance(row, slice) else (self._tasks[row], self._ids[row])

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._tasks, self._ids, strict=True)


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
