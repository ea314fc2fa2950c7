"""The plan of `Scattered`: the usual steps, with each rank's slice taken from its own part."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lightning_distpart.core.feeds import Feed, FeedPlan, Services
from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.state import START, Cursor, read_count
from lightning_distpart.data import Sample
from lightning_distpart.data.datasets import Indexable
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import ResumeError
from lightning_distpart.order.keys import derive_key, int_range
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.order.steps import Steps, checked_steps, share
from lightning_distpart.sources.index_feed import IndexFeed, PlannedBatch, ledgers, saved_position
from lightning_distpart.workers.fetch import Collate, SeedSamples
from lightning_distpart.workers.pool import Job
from lightning_distpart.workers.tolerance import Tolerance


@dataclass(eq=False)
class _Transformed(Dataset[Sample]):
    """Samples that are transformed each time they are read."""

    samples: Indexable
    transform: Callable[[Sample], Sample]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.transform(self.samples[index])


class PartPlan(FeedPlan):
    """A position counts the samples that all ranks have taken from their parts."""

    source: Any
    """A `Scattered`, whose module imports this one."""

    def check(self) -> None:
        """Nothing is known until the parts have been sent."""

    def prepare(self) -> None:
        self._parts()

    def length(self) -> int:
        return len(self._steps(START))

    def steps_left(self, cursor: Cursor) -> int:
        return 0 if cursor.ended else len(self._steps(cursor))

    def why_uneven(self) -> str | None:
        return self._steps(START).why_uneven()

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        limit = self.context.max_bad_samples
        names = np.concatenate([part.original_indices for part in self._parts()])
        tolerance = Tolerance(limit, self.context.training, names=names) if limit else None
        samples = self.source.dataset
        if (transform := self.source._transform) is not None:
            samples = _Transformed(samples, transform)
        return {None: Job(samples, collate, seed_samples, tolerance=tolerance)}

    def open(self, cursor: Cursor, services: Services) -> Feed:
        parts = self._parts()
        starts = accumulate(map(len, parts), initial=0)
        of_devices = zip(self.devices(), parts, starts, ledgers(services.ledger), strict=False)
        return IndexFeed(self.settings(), services, [self._planned(cursor, *arguments) for arguments in of_devices])

    def _parts(self) -> Sequence[Any]:
        """Return a dataset with ``original_indices`` for each of this rank's devices."""
        self.layout()  # which refuses a wrong batch size before anything is sent
        devices = self.devices()
        # Even a peek needs the other ranks while the parts have not been sent.
        team = Team(devices.step) if self.context.peek else self.team()
        return self.source._parts_of(devices, self.context.seed, team)  # type: ignore[no-any-return]

    def _steps(self, cursor: Cursor, device: int | None = None) -> Steps:
        context = self.context
        self.prepare()
        size = self.source._size
        layout = self.layout() if device is None else replace(self.layout(), rank=device)
        position = saved_position(cursor)
        saved_on = layout.world_size if cursor.location is None else read_count(cursor.location, "world_size")
        if saved_on != layout.world_size and position < size:
            raise ResumeError(
                f"Scattered data was saved mid-epoch on {saved_on} devices, and cannot go on with {layout.world_size}: "
                f"each rank's part would be another. Resume on {saved_on}, with virtual_devices={saved_on}, or from "
                "the end of an epoch."
            )
        return checked_steps(layout, size, start=position, training=context.training, drop_last=context.drop_last)

    def _planned(self, cursor: Cursor, device: int, part: Any, start: int, ledger: Ledger) -> Iterator[PlannedBatch]:
        """Yield one device's batches. ``start`` is where its part begins among this rank's samples."""
        steps = self._steps(cursor, device)
        layout = steps.layout
        epoch = self.first_pass(cursor)
        size = len(part)
        if line := steps.tail_line():
            ledger.say(line, dropped=steps.dropped, repeated=steps.repeated)
        shuffle = Permutation(size, derive_key(self.context.seed, "own part", epoch, layout.rank))
        offset = size - len(share(layout, 0, max(steps.size - steps.start, 0)))  # what it has taken before a resume
        taken = 0
        for block in steps.blocks():
            # A rank with nothing for a last step starts again.
            places = (offset + int_range(block.size)) % size
            offset += block.size
            if self.context.training:
                places = shuffle(places)
            for rows in places.reshape(block.shape):
                taken += 1
                ids = part.original_indices[rows]
                yield PlannedBatch(
                    indices=(start + rows).tolist(),
                    seed_ids=ids + (epoch << 40),
                    pass_number=epoch,
                    location={"position": steps.position_after(taken), "world_size": layout.world_size},
                    ids=ids.tolist(),
                    beside=range(start, start + size),
                )
