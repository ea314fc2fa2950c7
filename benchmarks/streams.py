"""One of 8 ranks reading a stream, from raw items to collated batches."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from benchmarks.measure import Row, drain, peak_megabytes, race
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


def rows() -> Iterator[Row]:
    peers = [("accelerate", "IterableDatasetShard", accelerate), ("datasets", "split_dataset_by_node", hugging_face)]
    for name, size, transform in (("10^6 raw items", 10**6, None), ("20,000 items, 100 µs transform", 20_000, slow)):
        case = f"Stream of {name}, one of {RANKS} ranks, batch {BATCH}"
        for package, peer_name, peer in peers:
            if importlib.util.find_spec(package) is None:
                yield Row(case, "", f"{peer_name}: not installed", "")
            else:
                yield race(case, partial(ours, size, transform), peer_name, partial(peer, size, transform))
    peaks = [peak_megabytes(partial(ours, size, shuffle_buffer=1000)) for size in (10**5, 10**6)]
    yield Row("Memory of a stream of 10^6, shuffle buffer 1,000", f"{peaks[1]:.2f} MB", f"10^5: {peaks[0]:.2f} MB", "")
