"""Joining batches of outputs into one result for each sample."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_distpart.data.ids import differ


class Single(list[object]):
    """The output for one unbatched sample, which is never taken apart."""


def join_in_order(batches: Sequence[object], ids: Sequence[Sequence[Any]], *, padding: int) -> Any:
    """Join the batches' fields in the order of their samples' ids. Up to ``padding`` repeats are left out."""
    rows: dict[Any, int] = {}
    for row, id_ in enumerate(id_ for batch_ids in ids for id_ in batch_ids):
        rows.setdefault(id_, row)
    if (repeats := sum(map(len, ids)) - len(rows)) > padding:
        raise ValueError(
            f"The loader gave {repeats} indices again, so there is no one result for each sample. "
            "Predict each sample once, or collect the outputs with a BasePredictionWriter."
        )
    return _join(batches, [len(batch_ids) for batch_ids in ids], [rows[id_] for id_ in sorted(rows)], "")


def _join(parts: Sequence[Any], counts: list[int], rows: list[int], path: str) -> Any:
    """Join one field, given by its value in each batch. ``rows`` are places in the concatenated batches."""
    first = parts[0]
    if all(part is None for part in parts) and path:
        return None
    if isinstance(first, Mapping):
        return {key: _join([part[key] for part in parts], counts, rows, f"{path}[{key!r}]") for key in first}
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        joined = copy.copy(first)
        for name in (field.name for field in dataclasses.fields(first)):
            object.__setattr__(joined, name, _join([getattr(p, name) for p in parts], counts, rows, f"{path}.{name}"))
        return joined
    if isinstance(first, list | tuple) and not isinstance(first, Single) and _holds_fields(parts, counts):
        fields = [_join(field, counts, rows, f"{path}[{n}]") for n, field in enumerate(zip(*parts, strict=True))]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    for part, count in zip(parts, counts, strict=True):
        if _rows_in(part) != count:
            found = f"shape {tuple(part.shape)}" if hasattr(part, "shape") else f"a {type(part).__name__}"
            raise ValueError(
                f"For a batch of {count} samples, predict_step's output{path} has {found}. "
                "Return one row or item for each sample."
            )
    if isinstance(first, torch.Tensor | np.ndarray) and len({part.shape[1:] for part in parts}) == 1:
        whole = torch.cat(list(parts)) if isinstance(first, torch.Tensor) else np.concatenate(parts)
        return whole[rows]
    samples = [sample for part in parts for sample in part]
    return [samples[row] for row in rows]


def _holds_fields(parts: Sequence[Any], counts: list[int]) -> bool:
    """Tell a tuple of fields from a list of samples. Fields are as many in each batch, and each has its rows."""
    if differ(map(len, parts)):
        return False
    pairs = list(zip(parts, counts, strict=True))
    if hasattr(parts[0], "_fields") or any(len(part) != count for part, count in pairs):
        return not all(isinstance(item, str | int | float) for item in parts[0])
    # As many items as samples: they are fields if those that have rows have one for every sample.
    return all({_rows_in(item) for item in part} - {None} == {count} for part, count in pairs)


def _rows_in(value: object) -> int | None:
    if isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0):
        return len(value)
    return None
