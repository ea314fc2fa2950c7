"""Packing a dataset whose lengths are known.

`order.packing` decides which documents share a row. `PackedRows` shows those rows as a dataset, so that they are split,
read and resumed like any other samples.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
from torch.utils.data import default_collate

from lightning_distpart.core.source import Facts, Identity, Source
from lightning_distpart.data import Sample
from lightning_distpart.data.copies import copy_with
from lightning_distpart.data.datasets import DatasetView, Indexable
from lightning_distpart.data.fingerprint import digest
from lightning_distpart.order.draws import Groups, all_grouped
from lightning_distpart.order.keys import Ints, Order, bounds_of, derive_key, int_array, int_range
from lightning_distpart.order.packing import Concatenation, Packing, Span, WithoutSingles
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.order.substitutes import of_similar_length
from lightning_distpart.seeding.generators import generators_preserved, stream_seeds
from lightning_distpart.sources.batcher import Batcher
from lightning_distpart.sources.indexed import IndexedSource
from lightning_distpart.sources.packed.documents import Document, as_document, fields_of, require_fields_of
from lightning_distpart.sources.packed.rows import Row, RowFormat
from lightning_distpart.sources.windows import UnfitSample
from lightning_distpart.workers.fetch import Fetcher, Request, ToldEpoch
from lightning_distpart.workers.tolerance import BadSample, Failure, Patch, Tolerance

_MOST_INDICES = 2**62
# Checkpoints rely on these two numbers.
_FEWEST_ROWS_IN_A_WINDOW = 256
_MOST_WINDOWS = 64
Piece = tuple[Span, Sample]


class DrawnRows(Groups):
    """One pass's rows of a source's draws. It answers as a `Packing` does."""

    @property
    def num_rows(self) -> int:
        return len(self.bounds) - 1

    def spans(self, rows: Ints, key: int | None) -> list[list[Span]]:
        return [index.spans for index in self.indices(rows, 0)]

    def tokens(self) -> Ints:
        return np.add.reduceat(self.members[:, 2] - self.members[:, 1], self.bounds[:-1])

    def indices(self, rows: Ints, key: int) -> Any:
        indices = np.empty(len(rows), object)
        for place, row in enumerate(rows.tolist()):
            draws, starts, stops = self.members[self.bounds[row] : self.bounds[row + 1]].T.tolist()
            indices[place] = index = DrawnIndex(key * self.num_rows + row)
            index.spans = list(zip(self.draws[draws].tolist(), starts, stops, strict=True))
            index.draws = draws
        return indices


class DrawnIndex(int):
    """A row's index that brings its documents along. A worker could not know them, since the weights may change."""

    spans: list[Span]
    draws: list[int]
    """Each one's place among the pass's draws."""


AnyPacking = Packing | Concatenation | WithoutSingles | DrawnRows


class PackedRows(DatasetView):
    """The rows as a dataset. The index ``key * len(self) + row`` is that row with the documents shuffled by ``key``.

    So an index says all that a worker must know, also in a batch that holds rows of two passes. Key 0 does not shuffle.
    """

    def __init__(self, dataset: Indexable, lengths: Ints, packing: AnyPacking, row_format: RowFormat) -> None:
        self.dataset = dataset
        self._lengths = lengths
        self._packing = packing
        self._format = row_format
        self._fetcher = Fetcher(dataset, default_collate, True, ToldEpoch(fixed=True))

    def __len__(self) -> int:
        return self._packing.num_rows

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]

    def __iter__(self) -> Iterator[Row]:
        """Python would else go on for ever, since no index is too large."""
        return map(self.__getitem__, range(len(self)))

    def __getitems__(self, indices: list[int]) -> list[Row]:
        return list(map(self._row, self._pieces(indices, tolerant=False)))

    def read_or_patch(self, indices: list[int], tolerance: Tolerance) -> list[Row | Patch]:
        """A bad document gives way to one that is cut to its place. In evaluation, its place is padding."""
        rows = zip(self._pieces(indices, tolerant=True), indices, strict=True)
        return [self._patched(row, index // len(self), tolerance) for row, index in rows]

    def spans(self, indices: list[int]) -> list[list[Span]]:
        """Return each row's pieces, as a document with its first token and its end."""
        if indices and isinstance(indices[0], DrawnIndex):
            return [index.spans for index in cast(list[DrawnIndex], indices)]
        keys, rows = np.divmod(int_array(indices), len(self))
        of_key = {key: iter(self._packing.spans(rows[keys == key], key or None)) for key in set(keys.tolist())}
        return [next(of_key[key]) for key in keys.tolist()]

    def _pieces(self, indices: list[int], *, tolerant: bool) -> list[list[Piece]]:
        rows = self.spans(indices)
        keys = [
            index // len(self) + draw  # so that a document which is drawn twice is augmented anew
            for index, row in zip(indices, rows, strict=True)
            for draw in getattr(index, "draws", [0] * len(row))
        ]
        samples = iter(self._samples([span[0] for row in rows for span in row], keys, tolerant=tolerant))
        return [[(span, next(samples)) for span in row] for row in rows]

    def _row(self, pieces: list[Piece]) -> Row:
        documents: list[Document] = []
        for (index, start, stop), sample in pieces:
            try:
                fields, length = fields_of(sample)
                if length != self._lengths[index]:
                    raise UnfitSample(
                        f"has {length} tokens, but lengths gives {self._lengths[index]}. Measure the samples as the "
                        "dataset returns them, with any special tokens. If their lengths vary from read to read, pack "
                        "a Stream."
                    )
                documents.append(as_document(fields, slice(start, stop)))
                require_fields_of(documents[0], documents[-1])
            except UnfitSample as fault:
                raise ValueError(f"Sample {index} {fault}") from None
        return self._format.row(documents)

    def _patched(self, row: list[Piece], key: int, tolerance: Tolerance) -> Row | Patch:
        pieces = []
        bad: tuple[BadSample, ...] = ()
        for span, sample in row:
            if type(sample) is not Failure:
                pieces.append((span, sample))
                continue
            patch = tolerance.patch(span[0], sample, self._substitutes(span, key, tolerance))
            bad += patch.bad
            if patch.name is not None:
                pieces.append(patch.sample)
        if not pieces:
            return Patch(bad)
        patched = self._row(pieces)
        return Patch(bad, tolerance.in_task([span[0] for span, _ in pieces]), patched) if bad else patched

    def _substitutes(self, span: Span, key: int, tolerance: Tolerance) -> Iterator[tuple[int, Piece | Failure]]:
        document, start, stop = span
        wanted = stop - start
        for other in of_similar_length(self._lengths, derive_key(key, "substitute", *span) >> 32, wanted):
            if other != document and tolerance.allows(other):
                (sample,) = self._samples([other], [key], tolerant=True)
                own_span = other, 0, min(wanted, int(self._lengths[other]))
                yield other, sample if type(sample) is Failure else (own_span, sample)

    def _samples(self, documents: list[int], keys: list[int], *, tolerant: bool) -> list[Sample]:
        """A document is seeded by its index, not its place, so that all the pieces of a split one fit together."""
        seeds = stream_seeds(np.array(keys, np.uint64)[:, None], int_array(documents))
        with generators_preserved():
            if tolerant:
                return self._fetcher.attempts(Request(documents, 0, seeds))
            return self._fetcher.samples(documents, 0, seeds, None)


class _Indices:
    """Gives each index back as it is, with any documents that it brings."""

    def __getitem__(self, index: int) -> int:
        return index


class PackedDataset(Batcher, IndexedSource):
    """What `Packed` stands for when its data is indexed. A sample is a row."""

    def __init__(
        self,
        dataset: Indexable,
        drawn: IndexedSource | None,
        lengths: Ints,
        row_format: RowFormat,
        *,
        split: bool,
        joins: bool,
    ) -> None:
        self._drawn = drawn
        self._lengths = lengths
        self._max_length = row_format.max_length
        self._split = split
        self._joins = joins
        if drawn is None:
            self._packing: AnyPacking = self._packed(lengths, dataset, int_range(len(lengths)))
        else:
            draws = self._reference()
            draws_in_a_row = self._max_length / np.minimum(lengths[draws], self._max_length).mean()
            self._window = max(int(_FEWEST_ROWS_IN_A_WINDOW * draws_in_a_row), drawn.num_samples // _MOST_WINDOWS + 1)
            self._packing = DrawnRows(*all_grouped(draws, self._arranged, self._window))
        self._rows = PackedRows(dataset, lengths, self._packing, row_format)
        self._digest = digest(lengths)
        super().__init__(self._rows, None)
        self._num_groups = self._size

    def _packed(self, lengths: Ints, dataset: Indexable, documents: Ints) -> Packing | Concatenation | WithoutSingles:
        if self._joins:
            return Concatenation(lengths, self._max_length)
        packing = Packing(lengths, self._max_length, split=self._split)
        leave_one = np.flatnonzero(self._split & (lengths > self._max_length) & (lengths % self._max_length == 1))
        if len(leave_one) and len(kept := packing.rows_beyond_singles()) < packing.num_rows:
            with generators_preserved(), suppress(Exception):  # a bad sample is named when its row is read
                if "labels" in fields_of(dataset[int(documents[leave_one[0]])])[0]:
                    return WithoutSingles(packing, kept)
        return packing

    def _arranged(self, draws: Ints) -> tuple[Ints, Ints]:
        packing = self._packed(self._lengths[draws], self._drawn.dataset, draws)  # type: ignore[union-attr]
        rows = packing.spans(int_range(packing.num_rows), None)
        return int_array(list(chain(*rows))), bounds_of(list(map(len, rows)))

    def __repr__(self) -> str:
        return self._repr_with(max_length=self._max_length, rows=self._size)

    def _given(self) -> tuple[Indexable, int]:
        return self._rows.dataset, len(self._lengths)

    def _identity(self) -> Identity:
        return {
            "source": "Packed",
            **self._sizes(),
            "lengths": self._digest,
            "max_length": self._max_length,
            "split": self._split,
            **self._of_draws(),
            **({"method": "concatenate"} if self._joins else {}),
        }

    def _describe(self) -> Facts:
        max_length = self._max_length
        notice = None
        cut = self._lengths[self._lengths > max_length] - max_length
        if len(cut) and not self._split:
            notice = (
                f"on_oversize='truncate' cuts {cut.sum()} tokens from {len(cut)} documents longer than {max_length}."
            )
        facts = super()._describe()._replace(name="Packed", unit="rows", covers_dataset=True, notice=notice)
        return facts._replace(lengths=self._packing.tokens(), row_length=max_length)

    def _order(self, seed: int, epoch: int) -> Order:
        all_rows = getattr(self._packing, "packing", self._packing).num_rows
        key = 1 + derive_key(seed, "packed documents", epoch) % (_MOST_INDICES // all_rows - 1)
        if self._drawn:
            return partial(DrawnRows(*self._groups(seed, epoch)).indices, key=key)
        rows: Order = Permutation(self._size, derive_key(seed, "packed rows", epoch))
        if isinstance(self._packing, WithoutSingles):
            order, is_kept = self._with_singles(self._packing, seed, epoch)
            rows = np.searchsorted(self._packing.kept, order[is_kept]).take
        return lambda positions: rows(positions) + key * self._size

    def _with_singles(self, packing: WithoutSingles, seed: int, epoch: int) -> tuple[Ints, Any]:
        """Return the order that earlier releases had, and which of its rows are kept."""
        size = packing.packing.num_rows
        rows = Permutation(size, derive_key(seed, "packed rows", epoch))(int_range(size))
        return rows, np.isin(rows, packing.kept)

    def _migrated(self, data: Identity, seed: int, first_pass: int, position: int) -> int | None:
        packing = self._packing
        if not isinstance(packing, WithoutSingles) or data != self._identity() | {
            "num_samples": packing.packing.num_rows
        }:
            return None
        passes, offset = divmod(position, packing.packing.num_rows)
        return passes * self._size + int(self._with_singles(packing, seed, first_pass + passes)[1][:offset].sum())

    def _classes(self) -> None:
        """A row has no one class."""

    def _names_of(self, drawn: list[int]) -> list[list[int]]:
        return [[document for document, _, _ in row] for row in self._rows.spans(drawn)]

    def _without_data(self) -> Source:
        return copy_with(self, dataset=_Indices())
