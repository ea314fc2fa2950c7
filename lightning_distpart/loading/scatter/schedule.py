"""The schedule of `Scattered`: the usual steps, each rank's slice taken from its own part."""

from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from lightning_distpart.errors import ResumeError
from lightning_distpart.loading.feeds.base import Feed, Services
from lightning_distpart.loading.feeds.indexed import IndexFeed, Planned, fetcher_for, saved_position
from lightning_distpart.loading.feeds.schedule import FeedSchedule
from lightning_distpart.order.keys import derive_key
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.order.steps import Steps, checked_steps, share
from lightning_distpart.runtime.fetch import Collate, SeedSamples
from lightning_distpart.runtime.state import Bookmark, Cursor, OnDataChange, read_count
from lightning_distpart.runtime.workers import Job
from lightning_distpart.sources.scatter.transfer import scatter
from lightning_distpart.sources.scattered import Scattered


class ScatteredSchedule(FeedSchedule):
    """The first use sends the parts, so all ranks must come to it together."""

    source: Scattered
    checks_when_made = False

    def repeats(self) -> bool:
        return False

    def length(self) -> int:
        return len(self._steps(Cursor(0, 0)))

    def steps_left(self, cursor: Cursor) -> int:
        return 0 if cursor.ended else len(self._steps(cursor))

    def why_uneven(self) -> str | None:
        return self._steps(Cursor(0, 0)).why_uneven()

    def description(self) -> dict[str, Any]:
        self.length()
        return super().description()

    def bookmark(self, cursor: Cursor) -> Bookmark:
        self._part()
        return super().bookmark(cursor)

    def cursor_from(self, saved: Bookmark, on_data_change: OnDataChange) -> Cursor:
        self._part()
        return super().cursor_from(saved, on_data_change)

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        part, transform = self._part(), self.source._transform
        # Without the source itself, whose load function spawned workers could not take.
        local = SimpleNamespace(dataset=part if transform is None else _Transformed(part, transform))
        return {None: Job(local, collate, seed_samples)}

    def open_feed(self, cursor: Cursor, services: Services) -> Feed:
        seeded = fetcher_for(services.pool.jobs[None], training=self.training).needs_seeds
        return IndexFeed(self.setting(), services, self._plan(cursor, services), seeded=seeded)

    def _part(self) -> Any:
        source, layout = self.source, self.placement.layout()
        if source._delivered_for != (wanted := (layout.rank, layout.world_size, self.seed)):
            if (team := self.team()).is_alone and layout.world_size > 1:
                raise ValueError(f"Scattered needs a process group to reach {layout.world_size} ranks, and has none.")
            source.dataset, source._size = scatter(team, source._load, src=0, part=layout.rank, seed=self.seed)
            source._delivered_for = wanted
        return source.dataset

    def _steps(self, cursor: Cursor) -> Steps:
        self._part()
        layout, size, position = self.placement.layout(), self.source._size, saved_position(cursor.location)
        saved_on = layout.world_size if cursor.location is None else read_count(cursor.location, "world_size")
        if saved_on != layout.world_size and position < size:
            raise ResumeError(
                f"Scattered data was saved mid-epoch on {saved_on} devices, and cannot go on with {layout.world_size}: "
                f"each rank's part would be another. Resume on {saved_on}, or from the end of an epoch."
            )
        return checked_steps(layout, size, start=position, training=self.training, drop_last=self.drop_last)

    def _plan(self, cursor: Cursor, services: Services) -> Iterator[Planned]:
        steps, epoch, originals = self._steps(cursor), self.first_pass(cursor), self._part().original_indices
        layout, size = steps.layout, len(originals)
        if line := steps.tail_line():
            services.ledger.say(line, rank=layout.rank, dropped=steps.dropped, repeated=steps.repeated)
        shuffle = Permutation(size, derive_key(self.seed, "own part", epoch, layout.rank))
        offset, step = size - len(share(layout, 0, max(steps.size - steps.start, 0))), 0
        for block in steps.blocks():
            places = (offset + np.arange(block.size)) % size  # a rank with nothing for a last step starts again
            offset += block.size
            for rows in (shuffle(places) if self.training else places).reshape(block.shape):
                step += 1
                location = {"position": steps.position_after(step), "world_size": layout.world_size}
                ids = originals[rows]
                yield Planned(rows.tolist(), ids + (epoch << 40), epoch, location, ids.tolist())


class _Transformed(Dataset[Any]):
    def __init__(self, part: Any, transform: Callable[[Any], Any]) -> None:
        self._part, self._transform = part, transform

    def __len__(self) -> int:
        return len(self._part)

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._part[index])
