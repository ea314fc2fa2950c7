"""A public source that stands for one of two others: one for indexed data, and one for a stream."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from lightning_distpart.runtime.plan import Context, Plan
from lightning_distpart.runtime.source import AnySource, Facts, Identity, Source
from lightning_distpart.sources.libraries import is_hugging_face_stream
from lightning_distpart.sources.stream import Stream


class Facade(Source):
    """Passes everything on to the source that its subclass has chosen."""

    _inner: Source

    @property
    def dataset(self) -> Any:
        """What the loader reads: a dataset (for `Packed`, that of the rows), or the `Stream`'s own ``dataset``."""
        return self._inner.dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._inner.dataset = dataset

    def __repr__(self) -> str:
        return repr(self._inner)

    def _facts(self) -> Facts:
        return self._inner._facts()

    def _identity(self) -> Identity:
        return self._inner._identity()

    def _agreement(self) -> Identity:
        return self._inner._agreement()

    def _plan(self, context: Context) -> Plan:
        return self._inner._plan(context)

    def _without_data(self) -> Source:
        return self._inner._without_data()

    def _for_peek(self) -> Source:
        return self._inner._for_peek()

    def _shard_lists(self) -> dict[str, dict[str, str]]:
        return self._inner._shard_lists()

    def _names_of(self, drawn: list[Any]) -> list[Any]:
        return self._inner._names_of(drawn)


def stream_in(name: str, data: Any) -> Stream | None:
    """Return the data as a stream, or None if it should be indexed. Other sources cannot go inside."""
    if isinstance(data, Stream):
        return data
    if isinstance(data, Source) and data._facts().tasks:
        raise TypeError(f"{name} cannot hold a MultiTask. Put a {name} in each task: MultiTask({{'a': {name}(...)}}).")
    if isinstance(data, AnySource):
        raise TypeError(
            f"{name} chooses the order itself, so it takes a dataset or a Stream, but got the source "
            f"{type(data).__name__}. Pass the data that was given to that. To draw some parts more often, make each a "
            f"{name} task of a MultiTask."
        )
    if (isinstance(data, Iterator) and not isinstance(data, IterableDataset)) or inspect.isroutine(data):
        raise TypeError(
            f"{name} takes a dataset or a Stream. For a function that yields samples, use {name}(Stream(f))."
        )
    return Stream(data) if isinstance(data, IterableDataset) or is_hugging_face_stream(data) else None
