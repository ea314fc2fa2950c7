"""The two plans of a stream: every reader passes over all of it, or each rank reads a share of its own."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from lightning_distpart.order.shards import Piece
from lightning_distpart.order.steps import checked_steps, evaluation_steps
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import Feed, FeedPlan, ReadSettings, Services
from lightning_distpart.runtime.fetch import Collate, SeedSamples
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.plan import Adapted, Context, Plan, SavedData
from lightning_distpart.runtime.pool import Job
from lightning_distpart.runtime.rank_seeds import are_seeded_apart
from lightning_distpart.runtime.source import Source
from lightning_distpart.runtime.state import Cursor, Location
from lightning_distpart.sources.stream.assignment import ShardAssigner
from lightning_distpart.sources.stream.batching import origin_and_position
from lightning_distpart.sources.stream.counting import count_shards
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.lengths import longer_than_stated, shorter_than_stated
from lightning_distpart.sources.stream.order import PassOrder
from lightning_distpart.sources.stream.position import StreamPosition, WholeStream
from lightning_distpart.sources.stream.readers import readers_for_each_device
from lightning_distpart.sources.stream.records import shards_and_records
from lightning_distpart.sources.stream.remainder import ShardChange, Unread
from lightning_distpart.sources.stream.shard_list import ShardList
from lightning_distpart.sources.stream.split_feed import SplitFeed
from lightning_distpart.sources.stream.whole import WholeFeed

# A change in these leaves each shard's samples in their order, so the pass can go on with what it has not read.
_ASSIGNMENT_FACTS = {"shards", "shard names", "sizes", "on_exhausted"}
# After a change in these, a place counts other things.
_SHAPE_FACTS = {"source", "presplit", "max_length", "max_tokens", "on_oversize"}


class StreamPlan(FeedPlan):
    """What the two plans have in common."""

    hides_workers = True
    _is_longer_than_stated = False

    def __init__(self, source: Source, context: Context, stream: PlainStream) -> None:
        super().__init__(source, context)
        self._stream = stream

    @abstractmethod
    def _steps_left_in_pass(self, location: Location) -> int | None:
        """Return the steps that the pass has left, if they are known. A damaged or unfit location is refused."""

    @abstractmethod
    def _after_change(self, location: Location, change: ShardChange) -> Location | None:
        """Return the location in the present list of shards, or None if what is left cannot be given."""

    @property
    def runs_on(self) -> bool:
        return super().runs_on or self._stream.options.steps_per_epoch is not None

    def prepare(self) -> None:
        if self._stream.is_uncounted:
            self._stream.set_sizes(count_shards(self._stream, self.settings(), Plan.team(self)))

    def report_risks(self, ledger: Ledger) -> None:
        listed = self._stream.shard_list()
        if self.context.training and listed is not None and listed.is_ambiguous:
            line = (
                "These shards cannot be told apart, so another order of them on another rank or after a restart would "
                "go unnoticed. Give from_shards paths, numbers or tuples of those, and open each in read."
            )
            ledger.warn(line, rank=self.layout().rank, dropped=0)

    def _report_unused(self, ledger: Ledger) -> None:
        if self._stream.grouping is not None and self.context.task is None:  # a mixture's is for its other tasks
            self._stream.grouping.report_unused(self.context.placement, ledger, self.layout().rank)

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        return {self.context.task: Job(self._stream, self.source._watched(collate), seed_samples)}

    def length(self) -> int | None:
        self.layout()
        return self._stream.options.steps_per_epoch

    def steps_left(self, cursor: Cursor) -> int | None:
        self.prepare()
        if cursor.ended and not self.runs_on:
            return 0
        in_pass = None if cursor.location is None else self._steps_left_in_pass(cursor.location)
        if (steps_per_epoch := self._stream.options.steps_per_epoch) is not None:
            return 0 if cursor.ended else max(steps_per_epoch - cursor.position, 0)
        return self.length() if in_pass is None else in_pass

    def finish(self, feed: Feed, ledger: Ledger) -> None:
        if self._stream.stated_length is None:
            super().finish(feed, ledger)
        elif not self._is_longer_than_stated and feed.take() is not None:
            self._is_longer_than_stated = True  # looking again would only cost a batch in each epoch
            ledger.warn(
                longer_than_stated(self._stream.dataset), rank=self.layout().rank, dropped=0, loss_is_unknown=True
            )

    def report_early_end(self, steps: int, ledger: Ledger) -> None:
        if self._stream.stated_length is not None:
            ledger.warn(shorter_than_stated(self._stream.dataset), rank=self.layout().rank, dropped=0)

    def why_uneven(self) -> str | None:
        self.prepare()
        if self._stream.makes_batches:  # the last ones are divided; where that fails, the ledger says so in time
            return None
        layout, sizes = self.layout(), self._stream.sizes
        size = self._stream.stated_length if sizes is None else sizes.sum()
        divides = size is not None and size % layout.world_size == 0
        return None if layout.batch_size > 1 or layout.world_size == 1 or divides else layout.why_uneven("the stream")

    def count_pass(self, number: int, most: int) -> int | None:
        stream = self._stream.ungrouped() if self._stream.makes_batches else self._stream
        samples = isolated(iter(WholeStream(stream, self.settings(), StreamPosition(number))))
        size = sum(1 for _ in islice(samples, most + 1))
        return size if size <= most else None

    def names_of(self, ids: Sequence[Any]) -> list[Any] | None:
        return shards_and_records(ids)

    def shard_changes(self, saved: SavedData) -> list[str]:
        change = self._shard_change(saved)
        return [] if change is None or change.is_none else [change.description()]

    def adapt(self, location: Location, saved: SavedData, *, strict: bool) -> Adapted:
        changed, change = set(saved.changed_in(self.source._identity())), self._shard_change(saved)
        exact = saved.same_seed and changed <= _ASSIGNMENT_FACTS
        # With sizes a shard makes other groups than without.
        regrouped = self._stream.grouping is not None and ("sizes" in saved.identity) != self._stream.has_fixed_windows
        if regrouped or changed & _SHAPE_FACTS or ("shards" in saved.identity) != bool(self._stream.num_shards):
            return Adapted(None)
        moved: Location | None = location
        if changed & _ASSIGNMENT_FACTS or self.shard_changes(saved):
            if change is None and not changed & {"shards", "shard names"}:  # the same list, as far as is known
                change = ShardChange(list(range(self._stream.num_shards)), self._stream.num_shards)
            moved = self._after_change(location, change) if change and self._stream.num_shards else None
        if moved is None:
            return Adapted(None)
        return Adapted(moved if strict and exact else _with_lenient_marks(moved), exact)

    def location_for_restart(self, location: Location) -> Location | None:
        return location if self.runs_on else None

    def _shard_change(self, saved: SavedData) -> ShardChange | None:
        if (listed := self._stream.shard_list()) is None or saved.shards.get("") is None:
            return None
        positions = ShardList.from_dict(saved.shards[""]).positions_in(listed, same_folders=saved.same_folders)
        return None if positions is None else ShardChange(positions, self._stream.num_shards)


class WholePlan(StreamPlan):
    """Every reader passes over the whole stream, so the global batches are the same on any layout."""

    def repeats_ids(self) -> bool:
        # An id is a running position, except in a whole batch, where it is a place in a shard.
        return self.runs_on and self._stream.makes_batches

    def open(self, cursor: Cursor, services: Services) -> Feed:
        self._report_unused(services.ledger)
        start, common_steps = self.start(cursor), None
        if not self.context.training and (size := self._stated_size()) is not None:
            last_rank = replace(self.layout(), rank=self.layout().world_size - 1)
            common_steps = len(evaluation_steps(last_rank, size, start=start.offset))
        return WholeFeed(self._stream, self.settings(), services, start, common_steps)

    def length(self) -> int | None:
        return super().length() if self._stated_size() is None else self._stated_steps(0)

    def start(self, cursor: Cursor) -> StreamPosition:
        return StreamPosition.of(cursor.location, self.first_pass(cursor), self._stream.num_shards)

    def _steps_left_in_pass(self, location: Location) -> int | None:
        return self._stated_steps(self.start(Cursor(0, 0, location)).offset)

    def _stated_size(self) -> int | None:
        size = self._stream.stated_length
        return None if size is None or self.leaves_ranks_idle(size) else size

    def _stated_steps(self, offset: int) -> int | None:
        if (size := self._stated_size()) is None:
            return None
        context = self.context
        options: dict[str, Any] = {"training": context.training, "drop_last": context.drop_last, "pad": context.pads}
        return len(checked_steps(self.layout(), size, start=offset, **options))

    def _after_change(self, location: Location, change: ShardChange) -> Location | None:
        start, settings = StreamPosition.of(location, 0, len(change.new_index)), self.settings()
        if change.is_none:
            return location
        if start.place is None and start.offset:  # format version 1 does not say which shard was under way
            return None
        order = start.order
        if order is None:
            order = list(PassOrder(self._stream, settings, start.pass_number, len(change.new_index)))
        unread = [Unread(ref, Piece(0), []) for ref in order[start.place or 0 :]]
        if unread and start.mark is not None:
            unread[0].marks.append(start.mark)
        unread = change.applied(unread, PassOrder(self._stream, settings, start.pass_number))
        mark = unread[0].marks[0] if unread and unread[0].marks else None
        return start._replace(place=0, mark=mark, order=[one.ref for one in unread]).location()


class SplitPlan(StreamPlan):
    """Each rank reads its own shards, or its own presplit stream."""

    def check(self) -> None:
        if self._stream.presplit and len(self.devices()) > 1:
            raise ValueError(
                f"A presplit stream takes its share from the real rank, so {self.devices().step} devices cannot train "
                f"as virtual_devices={self.layout().world_size} would. Use Stream.from_shards, or that many devices."
            )
        super().check()

    def settings(self) -> ReadSettings:
        settings = super().settings()
        if not self.is_virtual:
            return settings
        return replace(settings, workers=readers_for_each_device(self._stream.num_shards, settings.layout.world_size))

    def repeats_ids(self) -> bool:
        return self.context.training and (self.runs_on or self._stream.options.on_exhausted == "repeat")

    def shard_of(self, sample_id: int) -> int | None:
        return None if self._stream.presplit else origin_and_position(sample_id)[0]

    def team(self) -> Team:
        team, world_size = super().team(), self.devices().step
        ends_by_agreement = self.context.training and self._stream.sizes is None and not self.context.peek
        if ends_by_agreement and team.is_alone and world_size > 1:
            raise ValueError(
                f"world_size={world_size}, but there is no process group. Ranks that read shares of "
                "unknown sizes need one to end together. Call torch.distributed.init_process_group first."
            )
        return team

    def open(self, cursor: Cursor, services: Services) -> Feed:
        self.report_risks(services.ledger)
        self._report_unused(services.ledger)
        settings = self.settings()
        if self._stream.presplit:
            settings = replace(settings, seeded_apart=are_seeded_apart(services.team))
        return SplitFeed(self._stream, settings, services, cursor.location, self.first_pass(cursor))

    def steps_left(self, cursor: Cursor) -> int | None:
        left = super().steps_left(cursor)
        return max(left - cursor.position, 0) if left and self._stream.stated_length is not None else left

    def length(self) -> int | None:
        self.prepare()
        if self._stream.stated_length is not None:
            return self._stream.stated_length
        if self._stream.sizes is None or self.runs_on:
            return super().length()
        samples, layout = int(self._stream.sizes.sum()), self.layout()
        if not self.context.training and samples < layout.world_size:
            raise layout.too_few_to_evaluate(samples)
        if not (steps := len(ShardAssigner(self._stream, self.settings()).steps(samples, layout.rank))):
            raise layout.too_few_for_a_batch(samples)
        return steps

    def why_uneven(self) -> str | None:
        if self._stream.presplit and self.layout().world_size > 1:
            return "a presplit stream may give the ranks different step counts. Use Stream.from_shards, or sync"
        return super().why_uneven()

    def _steps_left_in_pass(self, location: Location) -> int | None:
        assigner = ShardAssigner(self._stream, self.settings())
        samples = assigner.restore(location).samples
        return None if samples is None else len(assigner.steps(samples, self.layout().rank))

    def _after_change(self, location: Location, change: ShardChange) -> Location | None:
        return ShardAssigner(self._stream, self.settings()).after_change(location, change)


def _with_lenient_marks(location: Mapping[str, Any]) -> Location:
    """Return a location whose samples may read back differently, with a warning. A mark ends with its strictness."""
    if "ranks" not in location:
        return {**location, "last": [*location["last"][:-1], False]} if location.get("last") else location
    ranks = [{**rank, "last": [[*mark[:-1], False] for mark in rank.get("last", ())]} for rank in location["ranks"]]
    return {**location, "ranks": ranks}
