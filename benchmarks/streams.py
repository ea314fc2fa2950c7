"""One of 8 ranks reading a stream, from raw items to collated batches."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from benchmarks.measure import Peer, Row, Run, drain, race, traced_megabytes
from lightning_distpart import PartitionedLoader, Stream

RANKS, BATCH = 8, 64
Transform = Callable[[Any], Any] | None


class Records(IterableDataset[Any]):
    """As users write it: the transform is part of the stream."""

    def __init__(self, size: int, transform: Transform = None) -> None:
        self.size, self.transform = size, transform

    def __iter__(self) -> Iterator[Any]:
        records = ({"id": number} for number in range(self.size))
        return records if self.transform is None else map(self.transform, records)


def slow(record: Any) -> Any:
    until = time.perf_counter() + 100e-6
    while time.perf_counter() < until:
        pass
    return record


def ours(size: int, transform: Transform = None, **options: Any) -> None:
    stream = Stream(Records(size), transform=transform, **options)
    drain(PartitionedLoader(stream, batch_size=BATCH, rank=0, world_size=RANKS))


def accelerate(size: int, transform: Transform) -> None:
    from accelerate.data_loader import IterableDatasetShard

    drain(DataLoader(IterableDatasetShard(Records(size, transform), BATCH, True, RANKS, 0), BATCH))


def hugging_face(size: int, transform: Transform) -> None:
    import datasets
    from datasets.distributed import split_dataset_by_node

    share = split_dataset_by_node(datasets.IterableDataset.from_generator(Records(size).__iter__), 0, RANKS)
    drain(DataLoader(share if transform is None else share.map(transform), BATCH))


def rows(run: Run) -> Iterator[Row]:
    cases = {
        "Stream of 10^6 raw items": (10**6, None, 0.9, 1),
        "Stream of 10^4, 100 µs transform": (10**4, slow, 3, None),
    }
    for case, (size, transform, floor, other_floor) in cases.items():
        arguments = size * run.scale, transform
        yield from race(
            case,
            partial(ours, *arguments),
            Peer("IterableDatasetShard", partial(accelerate, *arguments), floor, "accelerate"),
            Peer("split_dataset_by_node", partial(hugging_face, *arguments), other_floor, "datasets"),
            repeats=9,
        )
    peak = traced_megabytes(partial(ours, 10**5 * run.scale, shuffle_buffer=1000))
    yield Row("Memory of a stream of 10^5, shuffle buffer 1,000", ours=f"{peak:.2f} MB")
