"""One position for several training loaders, of which each step takes a batch.

Lightning iterates them, and starts a shorter one again when it runs out: a *lap*. The position counts steps, and its
location holds each loader's own state and lap. To the tracker, a `Lockstep` is a loader's schedule and its plan.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from lightning_distpart.core.changes import OnDataChange
from lightning_distpart.core.feeds import LazyLocation
from lightning_distpart.core.schedule import Schedule
from lightning_distpart.core.state import SEVERAL, START, Cursor, SavedState, read_count, read_field
from lightning_distpart.errors import ResumeError
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.sources.adapters.replay import SamplerRecord
from lightning_distpart.sources.adapters.samplers import Replayed


class Place(NamedTuple):
    """Where one of the loaders is."""

    state: SavedState
    lap: int = 0
    sampler: SamplerRecord | None = None

    def at(self, cursor: Cursor, lap: int) -> "Place":
        return Place(self.state.at(cursor), lap, self.sampler)

    def to_dict(self) -> dict[str, Any]:
        return {**self.state.to_dict(), "lap": self.lap, "sampler": self.sampler and self.sampler._asdict()}


class _Places(LazyLocation):
    """It keeps the cursors themselves, because a feed goes on without reading again only from its very own location."""

    def __init__(self, places: Iterable[Place]) -> None:
        self.places = places = list(places)
        super().__init__(lambda: {"loaders": [place.to_dict() for place in places]})


def places_in(cursor: Cursor) -> list[Place]:
    if isinstance(cursor.location, _Places):
        return cursor.location.places
    return [
        Place(
            SavedState.from_dict(one), read_count(one, "lap"), one.get("sampler") and SamplerRecord.of(one["sampler"])
        )
        for one in read_field(cursor.location, "loaders", list)
    ]


def sampler_record(schedule: Schedule) -> SamplerRecord | None:
    return schedule.source.replay.record() if isinstance(schedule.source, Replayed) else None


class Lockstep:
    """``epoch_length`` takes the loaders' numbers of steps, and returns that of all together."""

    runs_on = True

    def __init__(self, loaders: Sequence[PartitionedLoader], epoch_length: Callable[[list[Any]], int] = max) -> None:
        self._schedules = [loader.sampler for loader in loaders]
        self._epoch_length = epoch_length
        self.plan = self
        self.ledger = self._schedules[0].ledger

    def saved_state(self, cursor: Cursor) -> SavedState:
        """Describe the loaders' present data. Without a location, each is at the epoch's start."""
        places = places_in(cursor) if cursor.location else []
        at_the_start = [(Cursor(cursor.epoch, 0), 0)] * len(self._schedules)
        reached = [(state.cursor, lap) for state, lap, _ in places] or at_the_start
        pairs = zip(self._schedules, reached, strict=True)
        return self._state(cursor, (Place(one.saved_state(own), lap, sampler_record(one)) for one, (own, lap) in pairs))

    def state_from(self, states: Sequence[SavedState], cursor: Cursor) -> SavedState:
        """Return the state at a step, going by what the loaders have saved by themselves, if anything."""
        places = []
        for number, schedule in enumerate(self._schedules):
            lap, step = divmod(cursor.position - 1, schedule.plan.length() or cursor.position + 1)
            start = Cursor(cursor.epoch, 0)
            reached = (cursor.position and schedule.plan.cursor_at(start, step + 1)) or start
            state = states[number] if len(states) == len(self._schedules) else schedule.saved_state(reached)
            if not cursor.position and state.cursor.epoch < cursor.epoch:
                state = state.at(schedule.start_of(cursor.epoch, state.cursor))
            places.append(Place(state, max(lap, 0)))
        return self._state(cursor, places)

    def cursor_from(self, saved: SavedState, on_data_change: OnDataChange) -> Cursor:
        cursor = saved.cursor
        places = places_in(cursor) if saved.data["source"] == SEVERAL else []
        if len(places) != len(self._schedules):
            if cursor.position and not saved.epoch_finished and on_data_change == "raise":
                raise ResumeError(
                    f"Cannot resume inside epoch {cursor.epoch}: it was saved with {len(places) or 'a single one'} of "
                    f"training loaders, and there are {len(self._schedules)} now. Restore them, or pass "
                    "on_data_change='restart' to start that epoch again."
                )
            return self.saved_state(Cursor(cursor.epoch + saved.epoch_finished, 0)).cursor
        adapted = []
        for schedule, place in zip(self._schedules, places, strict=True):
            schedule.seek(START)  # which ends any lap, whose seed would count as a change
            adapted.append(place.at(schedule.cursor_from(place.state, on_data_change), place.lap))
        return cursor._replace(location=_Places(adapted))

    def seek(self, cursor: Cursor) -> None:
        for schedule, place in self._pairs(cursor):
            own = place.state.cursor
            for lap in range(1, place.lap + 1) if isinstance(schedule.source, Replayed) else ():
                schedule.enter_lap(own, lap)  # each earlier lap may have moved a state of the sampler's own
                schedule.source.replay(schedule.plan.context.seed, own.epoch)  # type: ignore[attr-defined]
            schedule.enter_lap(own, place.lap)

    def cursor_after(self, start: Cursor, steps: int) -> Cursor:
        places = []
        for schedule, place in self._pairs(start):
            given = schedule.given_by(steps)
            places.append(place if given is None else place.at(given.cursor, given.lap))
        return Cursor(start.epoch, start.position + steps, _Places(places))

    def start_of(self, epoch: int, after: Cursor) -> Cursor:
        places = []
        for schedule, (state, *_) in self._pairs(after):
            own_epoch = max(epoch, state.cursor.epoch + 1)  # the laps of data that runs on are epochs of its own
            places.append(Place(state.at(schedule.start_of(own_epoch, state.cursor)), 0, sampler_record(schedule)))
        return Cursor(epoch, 0, _Places(places))

    def at_end(self, cursor: Cursor) -> Cursor:
        places = (place.at(one.plan.at_end(place.state.cursor), place.lap) for one, place in self._pairs(cursor))
        return Cursor(cursor.epoch, cursor.position, _Places(places), ended=True)

    def length(self) -> int | None:
        lengths = [schedule.plan.length() for schedule in self._schedules]
        return None if None in lengths else self._epoch_length(lengths)

    def steps_left(self, cursor: Cursor) -> int:
        """Ask only if there is a length."""
        pairs = self._pairs(cursor)
        return self._epoch_length([0 if place.lap else one.plan.steps_left(place.state.cursor) for one, place in pairs])

    def steps_taken(self, cursor: Cursor) -> int:
        return cursor.position

    def report_tail(self, *_: object) -> None:
        """Each loader says what it leaves out."""

    def _pairs(self, cursor: Cursor) -> Iterable[tuple[Schedule, Place]]:
        return zip(self._schedules, places_in(cursor), strict=True)

    def _state(self, cursor: Cursor, places: Iterable[Place]) -> SavedState:
        first = self._schedules[0]
        cursor = cursor._replace(location=_Places(places))
        return SavedState(cursor, first.seed, {"source": SEVERAL}, as_ddp=first.plan.context.as_ddp)

    def with_present_weights(self, state: SavedState) -> SavedState:
        pairs = self._pairs(state.cursor)
        return self._state(state.cursor, (p._replace(state=one.with_present_weights(p.state)) for one, p in pairs))
