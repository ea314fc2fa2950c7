"""Joining documents into a row, and rows into a batch, in the conventions of Hugging Face transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data._utils.collate import default_collate_fn_map

from lightning_distpart.order.keys import bounds_of, int_range
from lightning_distpart.sources.packed.documents import Document

IGNORED_LABEL = -100
PadValue = int | float | Mapping[str, int | float]


class Row(dict[str, torch.Tensor]):
    """One packed row. ``default_collate`` knows this type, and adds the documents' boundaries to a batch of them."""


@dataclass(frozen=True)
class RowFormat:
    """The arguments of `Packed` that decide what a row looks like."""

    max_length: int
    pad_value: PadValue

    def row(self, documents: Sequence[Document]) -> Row:
        """The padding counts as one more document, so that it is never taken for the last one's end."""
        sizes = [len(next(iter(document.values()))) for document in documents]
        sizes.append(self.max_length - sum(sizes))
        starts = bounds_of(sizes)[:-1]
        fields = {
            name: _padded([document[name] for document in documents], sizes[-1], value)
            for name, value in self._pad_values(documents[0]).items()
        }
        if "labels" in fields:
            # A model shifts the labels, so each document's first would be predicted from the end of another.
            fields["labels"][starts[:-1]] = IGNORED_LABEL
        fields["position_ids"] = int_range(self.max_length) - np.repeat(starts, sizes)
        fields["seq_idx"] = np.repeat(np.array([*range(len(documents)), -1], np.int32), sizes)
        return Row({name: torch.from_numpy(values) for name, values in fields.items()})

    def _pad_values(self, document: Document) -> dict[str, int | float]:
        """A padding token's id would be wrong in a loss mask or in token types, so a number pads the tokens alone."""
        given = self.pad_value if isinstance(self.pad_value, Mapping) else {next(iter(document)): self.pad_value}
        if unknown := given.keys() - document.keys():
            raise ValueError(f"pad_value names {sorted(unknown)}, but the documents' fields are {list(document)}.")
        return {name: IGNORED_LABEL if name == "labels" else given.get(name, 0) for name in document}


def _padded(parts: list[NDArray[Any]], padding: int, value: int | float) -> NDArray[Any]:
    dtype = np.int64 if parts[0].dtype.kind == "b" and value == IGNORED_LABEL else parts[0].dtype
    return np.concatenate([*parts, np.full((padding, *parts[0].shape[1:]), value, dtype)])


def tokens_in(row: Row) -> int:
    return int((row["seq_idx"] >= 0).sum())


def collate_rows(rows: list[Row], *, collate_fn_map: object = None) -> dict[str, Any]:
    first = rows[0]
    for row in rows:
        if not isinstance(row, Row) or row.keys() != first.keys() or len(row["seq_idx"]) != len(first["seq_idx"]):
            raise ValueError(
                f"Rows in one batch need the same fields and max_length, but not all have {list(first)} of length "
                f"{len(first['seq_idx'])}. Give all documents the same fields; in a MultiTask, use mix='step'."
            )
    batch: dict[str, Any] = {name: torch.stack([row[name] for row in rows]) for name in first}
    numbers = batch["seq_idx"].numpy()
    positions = batch["position_ids"].numpy()
    counts = numbers.max(axis=1, keepdims=True) + 1
    numbers += (numbers >= 0) * (np.cumsum(counts, axis=0, dtype=np.int32) - counts)
    bounds = torch.from_numpy(np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32))
    longest = int(positions.max()) + 1
    return batch | {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


default_collate_fn_map[Row] = collate_rows
