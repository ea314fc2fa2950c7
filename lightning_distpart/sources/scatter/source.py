"""`Scattered`: data that only rank 0 loads. `transfer` sends each rank its part, and `plan` makes steps of it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from lightning_distpart.arguments import function
from lightning_distpart.core.plan import Context, Plan
from lightning_distpart.core.source import Facts, Identity, Source, source_repr
from lightning_distpart.data import Sample
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.sources.columns import indexable_length
from lightning_distpart.sources.scatter.plan import PartPlan
from lightning_distpart.sources.scatter.transfer import scatter


class Scattered(Source):
    """A source that loads a dataset on global rank 0 alone, and sends each rank its part.

    Use it when the ranks share no file system, or the data is too large for each to hold whole. A rank keeps its part
    and reshuffles it each epoch. So without virtual devices the global batches depend on the device count, and a resume
    in the middle of an epoch needs the same count. Evaluation is exact, but not in dataset order. It cannot be a task
    of a `MultiTask`.

    Samples travel over gloo in chunks of about 8 MB, and arrive on the CPU, detached. Tensors and a ``TensorDataset``
    go straight into the receiver's tensors. Of other data the sender copies its own part too, and an object that
    several samples share is sent with each. Iterating a loader before the data has been sent needs all ranks.

    Args:
        load: A function without arguments that returns a map-style dataset of picklable samples. It runs once, on
            global rank 0, and each sample is read once.
        transform: A function that runs on a sample each time it is used, seeded as ``__getitem__`` is. Put augmentation
            here. It must not change its argument in place.

    Attributes:
        dataset: This rank's part, or those of its virtual devices. It is None until the data has been sent.

    Raises:
        TypeError: If ``load`` or ``transform`` is not a function. The loader raises it if a sample cannot be pickled.
        ValueError: From the loader, if there are fewer samples than ranks, or several ranks and no process group.

    Examples:
        >>> from lightning_distpart import PartitionedLoader, Scattered
        >>> source = Scattered(lambda: [1, 2, 3, 4], transform=lambda number: 10 * number)
        >>> [sorted(batch.tolist()) for batch in PartitionedLoader(source, batch_size=4)]
        [[10, 20, 30, 40]]
    """

    _delivered: Sequence[Any] = ()

    def __init__(self, load: Callable[[], Any], *, transform: Callable[[Sample], Sample] | None = None) -> None:
        if not callable(load):
            raise TypeError(f"load must be a function that returns the dataset, not a {type(load).__name__}.")
        self._load = load
        self._transform = None if transform is None else function("transform", transform)
        self.dataset: Any = None
        """This rank's part, or those of its virtual devices, once it has come."""
        self._size = 0
        self._delivered_for: tuple[int, ...] | None = None

    def _identity(self) -> Identity:
        return {"source": "Scattered", "size": self._size}

    def __repr__(self) -> str:
        return source_repr(self, getattr(self._load, "__name__", type(self._load).__name__), size=self._size or None)

    def _facts(self) -> Facts:
        size = self._size or None
        return Facts(type(self).__name__, size, size, slices_global_batches=False, own_share=True)

    def _plan(self, context: Context) -> Plan:
        return PartPlan(self, context)

    def _without_data(self) -> Source:
        size = self._size or indexable_length(self._load())
        indices = Scattered(partial(np.arange, size), transform=int)
        indices._size = size
        return indices

    def _parts_of(self, devices: range, seed: int, team: Team) -> Sequence[Any]:
        """Return the parts of this rank's devices. The first call sends them, so all ranks must come to it together."""
        if self._delivered_for != (wanted := (devices.start, devices.stop, devices.step, seed)):
            if team.is_alone and devices.step > 1:
                raise ValueError(f"Scattered needs a process group to reach {devices.step} ranks, and has none.")
            send = partial(scatter, team, cache(self._load), src=0, seed=seed, num_parts=devices.stop)
            parts, sizes = zip(*map(send, devices), strict=True)
            if len(devices) * devices.step < devices.stop:  # it must take part in the other ranks' last round
                send(devices.start)
            vars(self)["dataset"] = parts[0] if len(parts) == 1 else ConcatDataset(parts)
            self._size = sizes[0]
            self._delivered = parts
            self._delivered_for = wanted
        return self._delivered
