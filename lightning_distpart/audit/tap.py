"""Reading a loader together with the indices behind each batch."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_distpart.runtime.ids import as_ids


class TappedLoader:
    """Pairs each batch with the indices that the sampler gave for it, however far the workers have run ahead.

    The tap is in the loader only while a pass is started here, so the loader's other users never meet it.
    """

    def __init__(self, loader: Any, *, indexed: bool) -> None:
        self._loader = loader
        self._attribute = "batch_sampler" if indexed and loader.batch_sampler is not None else "sampler"
        # One for the loader's life, because persistent workers keep the sampler that they started with.
        self._tap = _Tap(getattr(loader, self._attribute), self._attribute != "sampler") if indexed else None

    def start(self) -> Iterator[tuple[Any, list[Any] | None]]:
        asked: deque[Any] = deque()
        with self._listening(asked):
            batches = iter(self._loader)
        return self._paired(batches, asked)

    def _paired(self, batches: Iterator[Any], asked: "deque[Any]") -> Iterator[tuple[Any, list[Any] | None]]:
        with self._listening(asked):  # a lazy loader reads its sampler only now
            batch = next(batches, _END)
        while batch is not _END:
            yield batch, asked.popleft() if asked else None
            batch = next(batches, _END)

    @contextmanager
    def _listening(self, asked: "deque[Any]") -> Iterator[None]:
        if self._tap is None:
            yield
            return
        self._tap.listener = asked
        vars(self._loader)[self._attribute] = self._tap
        try:
            yield
        finally:
            self._tap.listener = None
            vars(self._loader)[self._attribute] = self._tap.inner


_END = object()


class _Tap:
    def __init__(self, inner: Any, batched: bool) -> None:
        self.inner, self._batched = inner, batched
        self.listener: deque[Any] | None = None

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[Any]:
        keys, listener = iter(self.inner), self.listener
        return keys if listener is None else _passed_on(keys, listener, self._batched)


def _passed_on(keys: Iterator[Any], listener: "deque[Any]", batched: bool) -> Iterator[Any]:
    for key in keys:
        # A tuple from a plain sampler is one key, such as (epoch, index); a list is a batch for the dataset to read.
        listener.append(as_ids([key] if isinstance(key, tuple) and not batched else key))
        yield key
