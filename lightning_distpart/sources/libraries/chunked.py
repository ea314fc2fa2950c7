"""The ``StreamingDataset`` of litdata or Mosaic Streaming as shards.

Iterating one splits it by the real ranks and workers, in the library's own way. Both also give any sample by its index.
So each of their files becomes a shard, which is read by index, and which only its reader downloads.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_distpart.data import Sample
from lightning_distpart.data.foreign import is_from


def is_chunked(value: object) -> bool:
    return is_from(value, "litdata", "StreamingDataset") or is_from(value, "streaming", "StreamingDataset")


@dataclass
class Chunks:
    """The ``read`` function for shards that are each a start and a stop."""

    dataset: Any

    def sizes(self) -> list[int]:
        if is_from(self.dataset, "streaming"):
            return self.dataset.samples_per_shard.tolist()  # type: ignore[no-any-return]
        return [stop - start for start, stop in self.dataset.region_of_interest]

    def __call__(self, shard: tuple[int, int]) -> Iterator[Sample]:
        return map(self.dataset.__getitem__, range(*shard))
