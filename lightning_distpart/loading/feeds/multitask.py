"""The schedule of a `MultiTask`."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from lightning_distpart.loading.feeds.base import Feed, Services
from lightning_distpart.loading.feeds.bucketed import BucketedSchedule
from lightning_distpart.loading.feeds.indexed import TaskSchedule
from lightning_distpart.loading.feeds.menu import Menu, make_menu, saved_places, turns_done
from lightning_distpart.loading.feeds.mixers import EachInTurn, StepMixer, Tasks
from lightning_distpart.loading.feeds.samplemix import SampleMixer
from lightning_distpart.loading.feeds.schedule import FeedSchedule
from lightning_distpart.loading.feeds.streams import StreamSchedule
from lightning_distpart.loading.feeds.whole import Place
from lightning_distpart.order.keys import Floats, derive_key
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.datasets import beneath_subsets
from lightning_distpart.runtime.fetch import Collate, SeedSamples
from lightning_distpart.runtime.state import Cursor, read_count, read_field
from lightning_distpart.runtime.workers import Job
from lightning_distpart.sources.bucketed import Bucketed
from lightning_distpart.sources.multitask import MultiTask, Task
from lightning_distpart.sources.stream import Stream


class MultiTaskSchedule(FeedSchedule):
    source: MultiTask
    sizes_its_own_batches = True
    shares: Floats | None = None
    """Those of the epoch that was begun last."""

    @cached_property
    def parts(self) -> list[FeedSchedule]:
        return [self._part(name, task) for name, task in self.source.tasks.items()]

    @property
    def runs_on(self) -> bool:
        return self.training

    @property
    def mixes_samples(self) -> bool:
        return self.training and self.source._mix == "sample"

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        jobs: dict[Hashable, Job] = {}
        told: dict[int, list[int]] = {}
        for name, task in self.source.tasks.items():
            shared = told.setdefault(id(beneath_subsets(task.source.dataset)), [-1])
            jobs[name] = Job(task.source, task.collate_fn or collate, seed_samples, shared)
        return {None: next(iter(jobs.values()))._replace(source=self.source, told=None)} if self.mixes_samples else jobs

    def repeats(self) -> bool:
        return self.training

    def has_true_ids(self) -> bool:
        return all(part.has_true_ids() for part in self.parts)

    def team(self) -> Team:
        if not self.training and self.why_uneven():  # a rank could be a task ahead of the others
            return Team(1)
        for part in () if self.mixes_samples else self.parts:
            part.team()
        return super().team()

    def description(self) -> dict[str, Any]:
        sizes = ", ".join(str(part.placement.layout().batch_size) for part in self.parts)
        return {**super().description(), "batch size": sizes}

    def length(self) -> int | None:
        if not self.training:
            return self.steps_left(Cursor(0, 0))
        self.source._require_trainable()
        steps, _ = self.source._steps_per_epoch, self.parts
        if steps is None:
            exact = round(math.fsum(self._steps_for_a_pass()), 6)
            steps = max(math.floor(exact) if self.drop_last else math.ceil(exact), 1)
        if self.source._max_repeats is not None:
            self.source._shares(0, steps, self._steps_for_a_pass)
        return steps

    def steps_left(self, cursor: Cursor) -> int | None:
        if not self.training:
            first, cursors = self._evaluation_cursors(cursor)
            left = [part.steps_left(at) for part, at in zip(self.parts[first:], cursors[first:], strict=True)]
            return 0 if cursor.ended else None if None in left else sum(filter(None, left))
        for part, place in zip(self.parts, saved_places(cursor.location, self._names), strict=True):
            if self.mixes_samples and isinstance(part.source, Stream):
                Place.of(place, 0)
            else:
                part.steps_left(Cursor(0, 0, place))  # which refuses a damaged place
        total, in_a_step = self._turns()
        return 0 if cursor.ended else (total - turns_done(cursor.location, cursor.epoch, total, in_a_step)) // in_a_step

    def why_uneven(self) -> str | None:
        return next(filter(None, (part.why_uneven() for part in self.parts)), None)

    def open_feed(self, cursor: Cursor, services: Services) -> Feed:
        if self.training:
            return self.next_feed(cursor, services, None)
        first, cursors = self._evaluation_cursors(cursor)
        tasks = Tasks(list(self.source.tasks), partial(_open, self.parts, cursors, services), [])
        return EachInTurn(tasks, first, as_list=self.source._mix == "sample")

    def next_feed(self, cursor: Cursor, services: Services, last: Any) -> Feed:
        menu, places = self._menu(cursor, services.team), saved_places(cursor.location, self._names)
        if not self.mixes_samples:
            cursors = [Cursor(cursor.epoch, 0, place) for place in places]
            fresh = Tasks(list(self.source.tasks), partial(_open, self.parts, cursors, services), places)
            return StepMixer(menu, fresh if last is None else last.tasks)
        sources = {name: task.source for name, task in self.source.tasks.items()}
        if any(isinstance(source, Stream) for source in sources.values()):
            line = "With mix='sample', every reader passes over the whole of each stream, and of all its shards."
            services.ledger.say(line, rank=self.placement.layout().rank)
        readers = last.readers if last is not None and last.is_drained else None
        return SampleMixer(menu, sources, [part.setting() for part in self.parts], services, places, readers)

    @property
    def _names(self) -> list[str]:
        return list(map(str, self.source.tasks))

    def _part(self, name: Any, task: Task) -> FeedSchedule:
        placement, source = self.given_placement, task.source
        if task.batch_size is not None or task.global_batch_size is not None:
            placement = replace(placement, batch_size=task.batch_size, global_batch_size=task.global_batch_size)
        kind: Any = TaskSchedule
        if isinstance(source, Stream | Bucketed):
            kind = StreamSchedule if isinstance(source, Stream) else BucketedSchedule
        options = {option: getattr(self, option) for option in ("training", "drop_last", "frozen", "workers")}
        try:
            return kind(source, placement, seed=derive_key(self.seed, f"task {name}"), task=name, **options)  # type: ignore[no-any-return]
        except ValueError as error:
            raise ValueError(f"Task {name!r}: {error}") from None

    def _steps_for_a_pass(self) -> Floats:
        return np.array([part.steps_for_a_pass() for part in self.parts])

    def _turns(self) -> tuple[int, int]:
        """Return an epoch's turns, and a step's."""
        in_a_step = self.parts[0].placement.layout().global_batch_size if self.mixes_samples else 1
        return (self.length() or 0) * in_a_step, in_a_step

    def _menu(self, cursor: Cursor, team: Team) -> Menu:
        (total, in_a_step), epoch = self._turns(), self.first_pass(cursor)
        if not callable(self.source._weights):
            team = Team(1)
        with team.failing_together():
            self.shares = self.source._shares(epoch, total // in_a_step, self._steps_for_a_pass)
        facts = dict(zip(self._names, self.shares.tolist(), strict=True))
        team.require_agreement(f"the shares in epoch {epoch}", facts, "weights must return the same on all ranks.")
        done = turns_done(cursor.location, epoch, total, in_a_step)
        return make_menu(self.seed, epoch, self._names, self.shares, total, done, cursor.location)

    def _evaluation_cursors(self, cursor: Cursor) -> tuple[int, list[Cursor]]:
        cursors, first = [Cursor(0, 0)] * len(self.parts), 0
        if cursor.location is not None:
            first = min(read_count(cursor.location, "task"), len(cursors) - 1)
            cursors[first] = Cursor(0, 0, read_field(cursor.location, "place", dict))
        return first, cursors


def _open(parts: list[FeedSchedule], cursors: list[Cursor], services: Services, task: int) -> Feed:
    return parts[task].open_feed(cursors[task], services)
