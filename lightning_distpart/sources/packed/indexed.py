"""Packing a dataset whose lengths are known."""

import copy
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from lightning_distpart.order.keys import Ints, Order, derive_key
from lightning_distpart.order.packing import Packing, Span
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.order.substitutes import of_similar_length
from lightning_distpart.runtime.datasets import DatasetView, Indexable, subset_indices
from lightning_distpart.runtime.fetch import Collate, Fetcher, Request, ToldEpoch
from lightning_distpart.runtime.seeding import generators_preserved, sample_key_preserved, stream_seeds
from lightning_distpart.runtime.source import Facts, Identity, Sample, Source, digest, source_repr
from lightning_distpart.runtime.tolerance import BadSample, Failure, Patch, Tolerance
from lightning_distpart.sources.indexed import IndexedSource
from lightning_distpart.sources.packed.documents import Document, as_document, fields_of, require_fields_of
from lightning_distpart.sources.packed.rows import Row, RowFormat, watching_for_a_mask
from lightning_distpart.sources.windows import UnfitSample

_MOST_INDICES = 2**62
Piece = tuple[Span, Sample]


class PackedRows(DatasetView):
    """The rows as a dataset. The index ``key * len(self) + row`` is that row with the documents shuffled by ``key``.

    So an index says all that a worker must know, also in a batch that holds rows of two passes. Key 0 does not shuffle.
    """

    def __init__(self, dataset: Indexable, lengths: Ints, packing: Packing, row_format: RowFormat) -> None:
        self.dataset, self._lengths, self._packing, self._format = dataset, lengths, packing, row_format
        self._fetcher = Fetcher(dataset, default_collate, True, ToldEpoch(fixed=True))

    def __len__(self) -> int:
        return self._packing.num_rows

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]

    def __iter__(self) -> Iterator[Row]:
        """Python would else go on for ever, since no index is too large."""
        return map(self.__getitem__, range(len(self)))

    def __getitems__(self, indices: list[int]) -> list[Row]:
        return self._rows(self._pieces(indices, tolerant=False))

    def read_or_patch(self, indices: list[int], tolerance: Tolerance) -> list[Row | Patch]:
        """A bad document gives way to one that is cut to its place. In evaluation, its place is padding."""
        rows, bad = self._pieces(indices, tolerant=True), dict[int, list[BadSample]]()
        for row, index in enumerate(indices):
            if any(type(sample) is Failure for _, sample in rows[row]):
                rows[row], bad[row] = self._patched(rows[row], index // len(self), tolerance)
        results: list[Any] = self._rows(rows)
        for row, of_row in bad.items():
            name = tolerance.in_task([span[0] for span, _ in rows[row]]) if rows[row] else None
            results[row] = Patch(tuple(of_row), name, results[row])
        return results

    def spans(self, indices: list[int]) -> list[list[Span]]:
        keys, rows = np.divmod(np.array(indices, np.int64), len(self))
        of_key = {key: iter(self._packing.spans(rows[keys == key], key or None)) for key in set(keys.tolist())}
        return [next(of_key[key]) for key in keys.tolist()]

    def _pieces(self, indices: list[int], *, tolerant: bool) -> list[list[Piece]]:
        rows = self.spans(indices)
        keys = [index // len(self) for index, row in zip(indices, rows, strict=True) for _ in row]
        samples = iter(self._samples([span[0] for row in rows for span in row], keys, tolerant=tolerant))
        return [[(span, next(samples)) for span in row] for row in rows]

    def _rows(self, rows: list[list[Piece]]) -> list[Any]:
        """A row without any piece is None."""
        documents: list[Document] = []
        for span, sample in chain.from_iterable(rows):
            try:
                documents.append(self._document(sample, *span))
                require_fields_of(documents[0], documents[-1])
            except UnfitSample as fault:
                raise ValueError(f"Sample {span[0]} {fault}") from None
        coming = iter(documents)
        return [self._format.row([next(coming) for _ in row]) if row else None for row in rows]

    def _patched(self, row: list[Piece], key: int, tolerance: Tolerance) -> tuple[list[Piece], list[BadSample]]:
        pieces, bad = list[Piece](), list[BadSample]()
        for span, sample in row:
            if type(sample) is not Failure:
                pieces.append((span, sample))
                continue
            patch = tolerance.patch(span[0], sample, self._substitutes(span, key))
            bad += patch.bad
            if patch.name is not None:
                pieces.append(patch.sample)
        return pieces, bad

    def _substitutes(self, span: Span, key: int) -> Iterator[tuple[int, Piece | Failure]]:
        document, wanted = span[0], span[2] - span[1]
        for other in of_similar_length(self._lengths, derive_key(key, "substitute", *span) >> 32, wanted):
            if other != document:
                (sample,) = self._samples([other], [key], tolerant=True)
                own_span = other, 0, min(wanted, int(self._lengths[other]))
                yield other, sample if type(sample) is Failure else (own_span, sample)

    def _samples(self, documents: list[int], keys: list[int], *, tolerant: bool) -> list[Sample]:
        """A document is seeded by its index, not its place, so that all the pieces of a split one fit together."""
        if not self._fetcher.needs_seeds:
            return self._fetcher.samples(documents, 0, None, None)
        seeds = stream_seeds(np.array(keys, np.uint64)[:, None], np.array(documents, np.int64))
        with sample_key_preserved(), generators_preserved():
            if tolerant:
                return self._fetcher.attempts(Request(documents, 0, seeds))
            return self._fetcher.samples(documents, 0, seeds, None)

    def _document(self, sample: Sample, index: int, start: int, stop: int) -> Document:
        fields, length = fields_of(sample)
        if length != self._lengths[index]:
            raise UnfitSample(
                f"has {length} tokens, but lengths gives {self._lengths[index]}. Measure the samples as the dataset "
                "returns them, with any special tokens. If their lengths vary from read to read, pack a Stream."
            )
        return as_document(fields, slice(start, stop))


class PackedDataset(IndexedSource):
    """What `Packed` stands for when its data is indexed. A sample is a row."""

    def __init__(self, dataset: Indexable, lengths: Ints, row_format: RowFormat, *, split: bool) -> None:
        self._documents, self._lengths, self._format, self._split = dataset, lengths, row_format, split
        self._packing = Packing(lengths, row_format.max_length, split=split)
        self._rows = PackedRows(dataset, lengths, self._packing, row_format)
        self._digest = digest(lengths)
        super().__init__(self._rows, None)

    def __repr__(self) -> str:
        data = f"<{type(self._documents).__name__} of {len(self._lengths)}>"
        return source_repr("Packed", data, max_length=self._format.max_length, rows=self._size)

    def _identity(self) -> Identity:
        identity: Identity = {"source": "Packed", "size": len(self._lengths), "num_samples": self._size}
        if (indices := subset_indices(self._documents)) is not None and indices.dtype.kind in "iu":
            identity["subset"] = digest(np.asarray(indices, dtype=np.int64))
        return identity | {"lengths": self._digest, "max_length": self._format.max_length, "split": self._split}

    def _describe(self) -> Facts:
        max_length, notice = self._format.max_length, None
        cut = self._lengths[self._lengths > max_length] - max_length
        if len(cut) and not self._split:
            notice = (
                f"on_oversize='truncate' cuts {cut.sum()} tokens from {len(cut)} documents longer than {max_length}."
            )
        facts = super()._describe()._replace(name="Packed", unit="rows", covers_dataset=True, notice=notice)
        return facts._replace(lengths=self._packing.tokens(), row_length=max_length)

    def _order(self, seed: int, epoch: int) -> Order:
        rows = Permutation(self._size, derive_key(seed, "packed rows", epoch))
        key = 1 + derive_key(seed, "packed documents", epoch) % (_MOST_INDICES // self._size - 1)
        return lambda positions: rows(positions) + key * self._size

    def _names_of(self, drawn: list[int]) -> list[list[int]]:
        return [[document for document, _, _ in row] for row in self._rows.spans(drawn)]

    def _watched(self, collate: Collate) -> Collate:
        return watching_for_a_mask(collate)

    def _without_data(self) -> Source:
        source = copy.copy(self)
        source.dataset = range(_MOST_INDICES)
        return source

    def _require_unchanged_size(self) -> None:
        if len(self._documents) != len(self._lengths):
            raise ValueError(
                f"The dataset had {len(self._lengths)} samples when it was packed, and has {len(self._documents)} now. "
                "Make a new source and loader; in a Trainer, set reload_dataloaders_every_n_epochs=1."
            )
