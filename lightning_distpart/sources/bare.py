"""What a dataset means when it is given without a source."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from lightning_distpart.core.source import Source
from lightning_distpart.sources.custom import CustomOrder, CustomSource
from lightning_distpart.sources.libraries import is_hugging_face_stream
from lightning_distpart.sources.libraries.chunked import is_chunked
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.uniform import Uniform


def as_given(source: Source) -> Source | CustomSource:
    """Return what the user knows a source as. A pickle holds that, so that it names no internal class."""
    return source._custom if isinstance(source, CustomOrder) else source


def as_source(data: Any) -> Source:
    """Return a source as it is, an ``IterableDataset`` as a `Stream`, and anything else as `Uniform`."""
    if isinstance(data, Source):
        return data
    if isinstance(data, CustomSource):
        return CustomOrder(data)
    if is_chunked(data):
        raise TypeError(
            f"A {type(data).__name__} splits itself by the real ranks and workers. Pass Stream.from_shards(dataset, "
            "shuffle_buffer=1000), which reads each sample once on any of those, and resumes."
        )
    is_stream = isinstance(data, IterableDataset | Iterator) or is_hugging_face_stream(data)
    return Stream(data) if is_stream else Uniform(data)
