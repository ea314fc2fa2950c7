"""Data that only rank 0 loads."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lightning_distpart.arguments import function
from lightning_distpart.order.steps import Layout, share
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.datasets import Indexable, indexable_length
from lightning_distpart.runtime.plan import Context, Plan
from lightning_distpart.runtime.source import Facts, Identity, Sample, Source, source_repr
from lightning_distpart.sources.partition import partition_order
from lightning_distpart.sources.scatter.plan import Part, PartPlan
from lightning_distpart.sources.scatter.transfer import scatter


class Scattered(Source):
    """Runs ``load()`` once, on global rank 0, and sends each rank its part of the dataset that it returns.

    A rank keeps its part and reshuffles it each epoch, so the global batches depend on the device count.

    Args:
        load: Returns a map-style dataset. Each sample is read once.
        transform: Runs on a sample each time it is used, seeded as ``__getitem__`` is. Put augmentation here.
    """

    def __init__(self, load: Callable[[], Indexable], *, transform: Callable[[Sample], Sample] | None = None) -> None:
        if not callable(load):
            raise TypeError(f"load must be a function that returns the dataset, not a {type(load).__name__}.")
        self._load = load
        self._transform = None if transform is None else function("transform", transform)
        self.dataset: Any = None
        """This rank's part, once it has come."""
        self._size = 0
        self._delivered_for: tuple[int, ...] | None = None

    def _identity(self) -> Identity:
        return {"source": "Scattered", "size": self._size}

    def __repr__(self) -> str:
        return source_repr(self, getattr(self._load, "__name__", type(self._load).__name__), size=self._size or None)

    def _facts(self) -> Facts:
        return Facts(
            type(self).__name__,
            self._size or None,
            self._size or None,
            slices_global_batches=False,
            own_share=True,
            not_a_task="A task cannot be Scattered. Give every rank the task's dataset, or use Stream.from_shards.",
        )

    def _plan(self, context: Context) -> Plan:
        return PartPlan(self, context, self._part)

    def _without_data(self) -> Source:
        return _PartIndices(self._size or indexable_length(self._load()))

    def _part(self, layout: Layout, seed: int, team: Team) -> Part:
        """Return this rank's part. The first call sends the parts, so all ranks must come to it together."""
        if self._delivered_for != (wanted := (layout.rank, layout.world_size, seed)):
            if team.is_alone and layout.world_size > 1:
                raise ValueError(f"Scattered needs a process group to reach {layout.world_size} ranks, and has none.")
            self.dataset, self._size = scatter(team, self._load, src=0, part=layout.rank, seed=seed)
            self._delivered_for = wanted
        samples = self.dataset if self._transform is None else _Transformed(self.dataset, self._transform)
        return Part(samples, self.dataset.original_indices, self._size)


class _PartIndices(Scattered):
    """The parts' indices in place of their samples. Each rank works out its own."""

    def __init__(self, size: int) -> None:
        super().__init__(list)
        self._size = size
        self._parts: dict[tuple[int, ...], Part] = {}

    def _facts(self) -> Facts:
        return super()._facts()._replace(own_share=False)

    def _part(self, layout: Layout, seed: int, team: Team) -> Part:
        if (key := (layout.rank, layout.world_size, seed)) not in self._parts:
            run = share(layout, 0, self._size)
            indices = partition_order(self._size, seed)(np.arange(run.start, run.stop))
            self._parts[key] = Part(indices.tolist(), indices, self._size)
        return self._parts[key]


class _Transformed(Dataset[Sample]):
    """A part whose samples are transformed each time they are read."""

    def __init__(self, part: Indexable, transform: Callable[[Sample], Sample]) -> None:
        self._part, self._transform = part, transform

    def __len__(self) -> int:
        return len(self._part)

    def __getitem__(self, index: int) -> Sample:
        return self._transform(self._part[index])
