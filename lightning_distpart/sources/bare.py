"""What a dataset means when it is given without a source."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from lightning_distpart.runtime.source import Source
from lightning_distpart.sources.custom import CustomOrder, CustomSource
from lightning_distpart.sources.libraries import is_hugging_face_stream
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.uniform import Uniform


def as_source(data: Any) -> Source:
    """Return a source as it is, an ``IterableDataset`` as a `Stream`, and anything else as `Uniform`."""
    if isinstance(data, Source):
        return data
    if isinstance(data, CustomSource):
        return CustomOrder(data)
    is_stream = isinstance(data, IterableDataset | Iterator) or is_hugging_face_stream(data)
    return Stream(data) if is_stream else Uniform(data)
