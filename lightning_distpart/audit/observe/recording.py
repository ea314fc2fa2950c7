"""Finding out which indices a loader's sampler has given for each batch."""

from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_distpart.data.ids import as_ids

Indices = list[Hashable]
IndexedBatches = Iterator[tuple[object, Indices | None]]
"""Each batch, with its indices where they are known."""

_END = object()


class IndexRecorder:
    """Stands in for a loader's sampler, and passes its keys on.

    It is in the loader only while a pass is started, so the loader's other users never meet it. Keep one for the
    loader's life, because persistent workers keep the sampler that they started with.
    """

    listener: deque[Indices] | None = None
    """An iterator that begins while there is one appends each batch's indices to it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._inner = getattr(loader, self._attribute)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[object]:
        keys = iter(self._inner)
        return keys if self.listener is None else self._passed_on(keys, self.listener)

    @contextmanager
    def listening(self, asked: deque[Indices]) -> Iterator[None]:
        """Have a pass that begins in the block append its indices to ``asked``."""
        vars(self._loader)[self._attribute] = self
        self.listener = asked
        try:
            yield
        finally:
            self.listener = None
            vars(self._loader)[self._attribute] = self._inner

    def start(self) -> IndexedBatches:
        """Begin a pass over the loader that pairs each batch with its indices, however far the workers run ahead."""
        asked: deque[Indices] = deque()
        with self.listening(asked):
            return self._paired(iter(self._loader), asked)

    def _paired(self, batches: Iterator[object], asked: deque[Indices]) -> IndexedBatches:
        with self.listening(asked):  # a lazy loader reads its sampler only now
            batch = next(batches, _END)
        while batch is not _END:
            yield batch, asked.popleft() if asked else None
            batch = next(batches, _END)

    def _passed_on(self, keys: Iterator[object], listener: deque[Indices]) -> Iterator[object]:
        for key in keys:
            # A tuple from a plain sampler is one key, such as (epoch, index). A list is a whole batch.
            listener.append(as_ids([key] if isinstance(key, tuple) and self._attribute == "sampler" else key))
            yield key
