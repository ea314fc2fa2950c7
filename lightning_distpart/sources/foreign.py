"""What other libraries' streams need. None of those libraries is imported."""

import copy
from typing import Any


def is_hugging_face_stream(value: Any) -> bool:
    kinds = type(value).__mro__
    return any(kind.__module__.startswith("datasets.") and kind.__name__ == "IterableDataset" for kind in kinds)


class HuggingFaceShards:
    """Reads one of the dataset's own shards by its number."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __call__(self, index: int) -> Any:
        return self.dataset.shard(num_shards=self.dataset.num_shards, index=index)


def without_single_node_check(iterable: Any) -> Any:
    """A WebDataset refuses several ranks unless told how to split among them, which a `Stream` does for it."""
    stages = getattr(iterable, "pipeline", None)
    if not isinstance(stages, list) or not any(map(_is_single_node_check, stages)):
        return iterable
    iterable = copy.copy(iterable)
    iterable.pipeline = [stage for stage in stages if not _is_single_node_check(stage)]
    return iterable


def _is_single_node_check(stage: Any) -> bool:
    return getattr(stage, "__name__", "") == "single_node_only" and stage.__module__.startswith("webdataset")
