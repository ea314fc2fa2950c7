"""Packing a stream. `sources.windows` reads a window of documents, and this packs it into rows."""

from typing import Any

from lightning_distpart.core.source import Facts, Identity
from lightning_distpart.data import Sample
from lightning_distpart.order.keys import Ints, derive_key, int_range
from lightning_distpart.order.packing import Concatenation, Packing
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.sources.packed.documents import Document, as_document, fields_of, require_fields_of
from lightning_distpart.sources.packed.rows import IGNORED_LABEL, Row, RowFormat, tokens_in
from lightning_distpart.sources.windows import Group, Member, Size, UnfitSample, WindowGrouping
from lightning_distpart.workers.pool import Shortfall, add_note

# A window's last row is half empty on average, which is then 0.2% of it. Checkpoints rely on this number.
_ROWS_IN_A_WINDOW = 256
_TRUNCATED = "on_oversize='truncate' has cut {tokens} tokens from {samples} documents"


class StreamPacking(WindowGrouping):
    """Packs each window of a stream into rows."""

    name = "Packed"

    def __init__(self, row_format: RowFormat, on_oversize: str) -> None:
        self._format = row_format
        self._on_oversize = on_oversize
        self._max_length = row_format.max_length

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
        packing = self._packing(sizes)
        rows = int_range(packing.num_rows)
        if key is not None:
            rows = Permutation(packing.num_rows, derive_key(key, "rows"))(rows)
        return packing.spans(rows, key)  # type: ignore[return-value]

    def _packing(self, sizes: Ints) -> Packing | Concatenation:
        return Packing(sizes, self._max_length, split=self._on_oversize == "split")

    def is_of_use(self, group: Group) -> bool:
        """A row is of none if it holds only pieces of split documents without any label. A piece's first has none."""
        for document, (_, start, stop) in zip(group.samples, group.members, strict=True):
            labels = document.get("labels")
            is_piece = labels is not None and stop - start < len(labels) and self._on_oversize == "split"
            if not is_piece or (labels[start + 1 : stop] != IGNORED_LABEL).any():
                return True
        return False

    def finish(self, group: Group) -> Row:
        pieces = []
        for document, (_, start, stop) in zip(group.samples, group.members, strict=True):
            cut = len(next(iter(document.values()))) - (stop - start)
            if cut and self._on_oversize == "truncate":
                add_note(Shortfall(_TRUNCATED, 1, cut, is_whole=False))
            pieces.append({name: values[start:stop] for name, values in document.items()})
        return self._format.row(pieces)


class StreamJoining(StreamPacking):
    """Joins each window of a stream, and cuts it into rows. What would not fill its last row begins the next window."""

    def options(self) -> Identity:
        return super().options() | {"method": "concatenate"}

    def overhang(self, tokens: int, size: Any) -> int | None:
        rest = tokens % self._max_length
        return rest if size and rest < size else None

    def tail(self, sample: Document, tokens: int) -> Document:
        return {name: values[-tokens:] for name, values in sample.items()}

    def is_of_use(self, group: Group) -> bool:
        return True

    def _packing(self, sizes: Ints) -> Concatenation:
        return Concatenation(sizes, self._max_length)
