"""The cost of resuming, and of seeding each sample."""

from collections.abc import Iterator

from torch.utils.data import Dataset

from benchmarks.measure import Row, drain, duration, fastest, race
from lightning_distpart import PartitionedLoader


class Numbers(Dataset[int]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        return index


def first_batch(position: int) -> None:
    loader = PartitionedLoader(Numbers(10**9), batch_size=256, rank=0, world_size=8)
    loader.load_state_dict({**loader.state_dict(), "position": position})
    next(iter(loader))


def seeding(batch_size: int) -> Row:
    size = 51_200
    seeded, unseeded = fastest(
        lambda: drain(PartitionedLoader(Numbers(size), batch_size=batch_size, seed_samples=True)),
        lambda: drain(PartitionedLoader(Numbers(size), batch_size=batch_size, seed_samples=False)),
        repeats=5,
    )
    return Row(
        f"Time for a sample with seeding, batch {batch_size}, no workers",
        duration(seeded / size),
        f"seed_samples=False: {duration(unseeded / size)}",
        f"+{duration((seeded - unseeded) / size)}",
    )


def rows() -> Iterator[Row]:
    yield race(
        "First batch after resuming at 90% of 10^9",
        lambda: first_batch(9 * 10**8),
        "starting at 0",
        lambda: first_batch(0),
        repeats=50,
    )
    yield seeding(256)
    yield seeding(32)
