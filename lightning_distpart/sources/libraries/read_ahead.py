"""Reading a task's samples of many steps in one call, where each call is slow and no code of the user's runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any

from lightning_distpart.runtime.activity import Activity
from lightning_distpart.runtime.source import Sample

# A block of larger rows would take much memory, and gain little. As Python lists, numbers take up to 20 times the room.
_LARGEST_ROW_BYTES, _LARGEST_NESTED_ROW_BYTES = 2048, 256


def _is_hugging_face(dataset: Any) -> bool:
    kind = type(dataset)
    return (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset")


def _reads_ahead_safely(dataset: Any) -> bool:
    """Whether a Hugging Face dataset has small rows, each of which is the same in any batch."""
    if dataset.format["type"] is not None:
        return False
    from datasets.features.features import ClassLabel, Value, require_decoding

    features = dataset.features.values()
    is_flat = all(isinstance(feature, ClassLabel | Value) for feature in features)
    largest = _LARGEST_ROW_BYTES if is_flat else _LARGEST_NESTED_ROW_BYTES
    return dataset.data.nbytes <= largest * dataset.data.num_rows and not any(map(require_decoding, features))


class _Block:
    """Gives each of its samples once, since a ``collate_fn`` may change it. Any other is read by itself."""

    def __init__(self, dataset: Any, indices: Iterable[int]) -> None:
        wanted = sorted(set(indices))
        self._dataset, self._samples = dataset, dict(zip(wanted, dataset.__getitems__(wanted), strict=True))

    def __getitem__(self, index: int) -> Sample:
        sample = self._samples.pop(index, None)
        return self._dataset[index] if sample is None else sample


class ReadAhead:
    """For those of a mixture's datasets that are Hugging Face's. ``plain`` are others that need only be indexed."""

    def __init__(self, datasets: Mapping[int, Any], plain: dict[int, Any]) -> None:
        self._datasets = {task: dataset for task, dataset in datasets.items() if _is_hugging_face(dataset)}
        self._fingerprints: list[str] = []
        self._safe_tasks: list[int] = []
        self._plain = self._indexable = plain

    def indexable(self, coming: Iterable[Any]) -> dict[int, Any]:
        """Return what each task's samples can be had from by indexing. The ``coming`` steps are read now."""
        if self._datasets and self._present_fingerprints() != self._fingerprints:  # as after set_transform
            self._safe_tasks = [task for task, dataset in self._datasets.items() if _reads_ahead_safely(dataset)]
            self._fingerprints, self._indexable = self._present_fingerprints(), self._plain
        if self._safe_tasks and coming:
            self._indexable = self._plain | self._blocks(coming)
        return self._indexable

    def _blocks(self, steps: Iterable[Any]) -> dict[int, _Block]:
        indices, blocks = defaultdict(list), {}
        for batch in chain.from_iterable(steps):
            for task, index in zip(batch.tasks, batch.indices, strict=True):
                indices[task].append(index)
        with Activity("reading its tasks' next samples"):
            for task in filter(indices.get, self._safe_tasks):
                with suppress(Exception):  # a bad sample is met again in its own batch, and named or replaced there
                    blocks[task] = _Block(self._datasets[task], indices[task])
        return blocks

    def _present_fingerprints(self) -> list[str]:
        return list(map(attrgetter("_fingerprint"), self._datasets.values()))
