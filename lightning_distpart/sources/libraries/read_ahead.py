"""Reading a Hugging Face task's samples of many steps in one call, for a mixture whose tasks share a batch.

Each call of such a dataset is slow, and a batch has only a few samples of each task. It is done only where no code of
the user's runs, so the samples are those that single reads would give.
"""

from collections.abc import Iterable
from typing import Any

from lightning_distpart.data import Sample

# A block of larger rows would take much memory, and gain little. As Python lists, numbers take up to 20 times the room.
_LARGEST_ROW_BYTES = 2048
_LARGEST_NESTED_ROW_BYTES = 256


def reads_ahead_safely(dataset: Any) -> bool:
    """Whether it is a Hugging Face dataset with small rows, each of which is the same in any batch."""
    kind = type(dataset)
    if (kind.__module__, kind.__name__) != ("datasets.arrow_dataset", "Dataset") or dataset.format["type"] is not None:
        return False
    from datasets.features.features import ClassLabel, Value, require_decoding

    features = dataset.features.values()
    is_flat = all(isinstance(feature, ClassLabel | Value) for feature in features)
    largest = _LARGEST_ROW_BYTES if is_flat else _LARGEST_NESTED_ROW_BYTES
    return dataset.data.nbytes <= largest * dataset.data.num_rows and not any(map(require_decoding, features))


class Block:
    """Rows that were read together. It gives each once, since a ``collate_fn`` may change it, and reads any other."""

    def __init__(self, dataset: Any, indices: Iterable[int]) -> None:
        wanted = sorted(set(indices))
        self._dataset = dataset
        self._fingerprint = dataset._fingerprint
        self._samples = dict(zip(wanted, dataset.__getitems__(wanted), strict=True))

    @property
    def is_current(self) -> bool:
        """Whether the dataset is as it was, and has not been given a transform or a format since."""
        return bool(self._fingerprint == self._dataset._fingerprint)

    def __getitem__(self, index: int) -> Sample:
        return self._samples.pop(index, None) or self._dataset[index]
