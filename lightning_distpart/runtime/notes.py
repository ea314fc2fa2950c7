"""What a reader has to tell the training process besides a batch. Notes travel with the batch that they are about."""

import threading
from typing import NamedTuple

from lightning_distpart.runtime.tolerance import BadSample


class Shortfall(NamedTuple):
    """Data that an option of the user's has left out."""

    line: str
    """Says so, with ``{samples}`` and ``{tokens}`` for the counts."""
    samples: int
    tokens: int
    is_whole: bool
    """Whether the samples were left out, and not only cut short."""


Note = Shortfall | BadSample


class _Collecting(threading.local):
    """The notes of the call that this thread is answering."""

    notes: list[Note] | None = None


_collecting = _Collecting()


def add_note(note: Note) -> None:
    if _collecting.notes is not None:
        _collecting.notes.append(note)


class CollectedNotes:
    """Gives the list of the notes that are made in a block. Each batch enters one, and a generator would be slower."""

    __slots__ = ("_outer",)

    def __enter__(self) -> list[Note]:
        self._outer, _collecting.notes = _collecting.notes, []
        return _collecting.notes

    def __exit__(self, *_: object) -> None:
        _collecting.notes = self._outer
