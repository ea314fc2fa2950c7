"""Packing a stream."""

import numpy as np

from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.order.packing import Packing
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.runtime.fetch import Collate
from lightning_distpart.runtime.pool import Shortfall, add_note
from lightning_distpart.runtime.source import Facts, Identity, Sample
from lightning_distpart.sources.packed.documents import Document, as_document, fields_of, require_fields_of
from lightning_distpart.sources.packed.rows import Row, RowFormat, tokens_in, watching_for_a_mask
from lightning_distpart.sources.stream.records import Group
from lightning_distpart.sources.windows import Member, Size, UnfitSample, WindowGrouping

# A window's last row is half empty on average, which is then 0.2% of it. Checkpoints rely on this number.
_ROWS_IN_A_WINDOW = 256
_TRUNCATED = "on_oversize='truncate' has cut {tokens} tokens from {samples} documents"


class StreamPacking(WindowGrouping):
    """Packs each window of a stream into rows."""

    name = "Packed"

    def __init__(self, row_format: RowFormat, on_oversize: str) -> None:
        self._format, self._on_oversize, self._max_length = row_format, on_oversize, row_format.max_length

    def options(self) -> Identity:
        return {"max_length": self._max_length, "on_oversize": self._on_oversize}

    def facts(self, of_stream: Facts) -> Facts:
        return of_stream._replace(unit="rows", lengths=tokens_in, row_length=self._max_length)

    def window_tokens(self, size: Size, groups: int) -> int:
        return (groups or _ROWS_IN_A_WINDOW) * self._max_length

    def measure(self, sample: Sample, first: tuple[Document, Size] | None) -> tuple[Document, int]:
        fields, length = fields_of(sample)
        if length > self._max_length and self._on_oversize == "raise":
            raise UnfitSample(
                f"has {length} tokens, over max_length={self._max_length}. Raise max_length, or pass "
                "on_oversize='split' or 'truncate'."
            )
        document = as_document(fields)
        if first is not None:
            require_fields_of(first[0], document)
        return document, length

    def tokens_of(self, size: Size) -> int:
        tokens = super().tokens_of(size)
        return tokens if self._on_oversize == "split" else min(tokens, self._max_length)

    def arrange(self, sizes: Ints, key: int | None) -> list[list[Member]]:
        packing = Packing(sizes, self._max_length, split=self._on_oversize == "split")
        rows = np.arange(packing.num_rows, dtype=np.int64)
        if key is not None:
            rows = Permutation(packing.num_rows, derive_key(key, "rows"))(rows)
        return packing.spans(rows, key)  # type: ignore[return-value]

    def watched(self, collate: Collate) -> Collate:
        return watching_for_a_mask(collate)

    def finish(self, group: Group) -> Row:
        pieces = []
        for document, (_, start, stop) in zip(group.samples, group.members, strict=True):
            cut = len(next(iter(document.values()))) - (stop - start)
            if cut and self._on_oversize == "truncate":
                add_note(Shortfall(_TRUNCATED, 1, cut, is_whole=False))
            pieces.append({name: values[start:stop] for name, values in document.items()} if cut else document)
        return self._format.row(pieces)
