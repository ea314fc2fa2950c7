"""What other libraries' streams need. None of those libraries is imported."""

import copy
from typing import Any

_ACROSS_SHARDS = {"SkipExamples": "skip()", "TakeExamples": "take()", "CyclingMultiSources": "interleave_datasets()"}


def is_hugging_face_stream(value: Any) -> bool:
    kinds = type(value).__mro__
    return any(kind.__module__.startswith("datasets.") and kind.__name__ == "IterableDataset" for kind in kinds)


class HuggingFaceShards:
    """Reads one of the dataset's own shards by its number."""

    def __init__(self, dataset: Any) -> None:
        if step := _step_across_shards(getattr(dataset, "_ex_iterable", None)):
            raise ValueError(
                f"This dataset was made with {step}, which acts differently on each shard alone, so from_shards would "
                "give other samples. Use Stream(dataset), or split it by files."
            )
        self.dataset = dataset

    def __call__(self, index: int) -> Any:
        return self.dataset.shard(num_shards=self.dataset.num_shards, index=index)


def shard_names(read: object, shards: list[Any]) -> list[Any]:
    """Return what each shard is, such as a path or a tuple, where the list holds only a stand-in for that."""
    return shards


def _step_across_shards(stage: Any) -> str | None:
    """Search a Hugging Face dataset's stages for one that counts samples over all shards."""
    for mark, step in _ACROSS_SHARDS.items():
        if mark in type(stage).__name__:
            return step
    if getattr(stage, "with_indices", False):
        return "with_indices=True"
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return next(filter(None, (_step_across_shards(part) for part in inner if part is not None)), None)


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
