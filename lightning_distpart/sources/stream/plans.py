"""The two plans of a stream: every reader passes over all of it, or each rank reads a share of its own."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from lightning_distpart.order.steps import checked_steps, evaluation_steps
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import Feed, FeedPlan, ReadSettings, Services
from lightning_distpart.runtime.fetch import Collate, SeedSamples
from lightning_distpart.runtime.isolation import Isolation
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.plan import Adapted, Context, Plan, SavedData
from lightning_distpart.runtime.pool import Job
from lightning_distpart.runtime.rank_seeds import are_seeded_apart
from lightning_distpart.runtime.source import Source
from lightning_distpart.runtime.state import Cursor, Location
from lightning_distpart.sources.stream.assignment import Assigner, after_change, whole_pass
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reader import Reader, size_of, unread_after
from lightning_distpart.sources.stream.reading import longer_than_stated, shorter_than_stated
from lightning_distpart.sources.stream.records import POSITION_BITS, shards_and_records
from lightning_distpart.sources.stream.shard_list import ShardChange, ShardList
from lightning_distpart.sources.stream.split import SplitFeed
from lightning_distpart.sources.stream.survey import count_shards, survey
from lightning_distpart.sources.stream.whole import WholeFeed

# With virtual devices these numbers decide the batches. All readers together open at most so many shards, unless there
# are more devices than that. An open shard of a packed mixture holds a window of tokens, so it has fewer, and smaller.
_MOST_READERS_OF_A_DEVICE = 4
_MOST_OPEN_SHARDS = 256
_MOST_WINDOWS_IN_A_MIXTURE = 32
_ROWS_IN_A_MIXTURES_WINDOW = 96
# A change in these leaves each shard's samples in their order, so the pass can go on with what it has not read.
_ASSIGNMENT_FACTS = {"shards", "shard names", "sizes"}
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
    def _steps_left_in_pass(self, position: Position) -> int | None:
        """Return the steps that the pass has left, if they are known. A position that does not fit is refused."""

    @property
    def runs_on(self) -> bool:
        return super().runs_on or self._stream.options.steps_per_epoch is not None

    def prepare(self) -> None:
        if (stream := self._stream).is_uncounted:
            stream.sizes = count_shards(stream, self.settings(), Plan.team(self))
            stream.is_uncounted = False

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
        in_pass = None if cursor.location is None else self._steps_left_in_pass(self._saved(cursor.location))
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

    def report_early_end(self, ledger: Ledger) -> None:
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
        size, _ = self._pass_over(stream, whole_pass(stream, number), most + 1)
        return size if size <= most else None

    def _saved(self, location: Location, num_shards: int | None = None) -> Position:
        return Position.of(location, self._stream, self.settings(), num_shards or self._stream.num_shards)

    def _resumed(self, location: Location) -> Position:
        position = self._saved(location)
        return self._pass_over(self._stream, position._replace(skip=0), position.skip)[1] if position.skip else position

    def _pass_over(self, stream: PlainStream, start: Position, count: int) -> tuple[int, Position]:
        """Read up to so many samples of one queue, in this process. Return how many there were, and what is left."""
        (share,) = start.shares
        reader = Reader(stream, FeedPlan.settings(self), start, share)
        with Isolation():
            size = size_of(reader.draw(count, keep=False))
        return size, start._replace(shares=[Share([unread_after(share.queues[0], reader.progress)])])

    def names_of(self, ids: Sequence[Any]) -> list[Any] | None:
        return shards_and_records(ids)

    def shard_changes(self, saved: SavedData) -> list[str]:
        change = self._shard_change(saved)
        return [] if change is None or change.is_none else [change.description()]

    def adapt(self, location: Location, saved: SavedData, *, strict: bool) -> Adapted:
        stream = self._stream
        changed, change = set(saved.changed_in(self.source._identity())), self._shard_change(saved)
        exact = saved.same_seed and changed <= _ASSIGNMENT_FACTS
        # With sizes a shard makes other groups than without.
        regrouped = stream.grouping is not None and ("sizes" in saved.identity) != stream.has_fixed_windows
        if regrouped or changed & _SHAPE_FACTS or ("shards" in saved.identity) != bool(stream.num_shards):
            return Adapted(None)
        if change is None and not changed & {"shards", "shard names"}:  # the same list, as far as is known
            change = ShardChange(list(range(stream.num_shards)), stream.num_shards)
        if change is None:
            return Adapted(None)
        position: Any = self._saved(location, len(change.new_index))
        if not change.is_none or ("sizes" in changed and position.batch_size):
            position = after_change(position, change, stream, self.settings())
        if position and not (strict and exact):
            position = position.with_pieces(lambda one: one._replace(mark=one.mark and one.mark._replace(strict=False)))
        return Adapted(position.location(), exact) if position else Adapted(None)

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
        start, common_steps = self.start(cursor), math.inf
        if not self.context.training and (size := self._stated_size()) is not None:
            last_rank = replace(self.layout(), rank=self.layout().world_size - 1)
            common_steps = len(evaluation_steps(last_rank, size, start=start.count))
        if not self.context.training and self.context.max_bad_samples:
            common_steps = 1  # a rank that skips a batch asks for the next while the others may be in a collective
        return WholeFeed(self._stream, self.settings(), services, start, common_steps)

    def length(self) -> int | None:
        return super().length() if self._stated_size() is None else self._stated_steps(0)

    def start(self, cursor: Cursor) -> Position:
        if cursor.location is None:
            return whole_pass(self._stream, self.first_pass(cursor))
        position = self._resumed(cursor.location)
        return position._replace(shares=[Share([position.unread], snapshot=position.shares[0].snapshot)], batch_size=0)

    def _steps_left_in_pass(self, position: Position) -> int | None:
        return self._stated_steps(position.count)

    def _stated_size(self) -> int | None:
        size = self._stream.stated_length
        return None if size is None or self.leaves_ranks_idle(size) else size

    def _stated_steps(self, offset: int) -> int | None:
        if (size := self._stated_size()) is None:
            return None
        context = self.context
        options: dict[str, Any] = {"training": context.training, "drop_last": context.drop_last, "pad": context.pads}
        return len(checked_steps(self.layout(), size, start=offset, **options))


class SplitPlan(StreamPlan):
    """Each rank reads its own shards, or its own presplit stream."""

    _is_surveyed = False

    def check(self) -> None:
        if self._stream.presplit and len(self.devices()) > 1:
            raise ValueError(
                f"A presplit stream takes its share from the real rank, so {self.devices().step} devices cannot train "
                f"as virtual_devices={self.layout().world_size} would. Use Stream.from_shards, or that many devices."
            )
        super().check()

    def settings(self) -> ReadSettings:
        settings, stream = super().settings(), self._stream
        if not settings.training:
            return settings
        if not self.is_virtual:
            return replace(settings, open_shards=stream.open_at_once(stream.num_shards))
        devices = settings.layout.world_size
        most = _MOST_WINDOWS_IN_A_MIXTURE if self._is_packed_mixture else _MOST_OPEN_SHARDS
        room = most // self.context.streamed_tasks // devices
        open_shards = stream.open_at_once(stream.num_shards, room)
        readers = min(stream.num_shards // devices, room // open_shards, _MOST_READERS_OF_A_DEVICE)
        return replace(settings, workers=max(readers, 1), open_shards=open_shards)

    @property
    def _is_packed_mixture(self) -> bool:
        return self.context.in_shared_batches and self._stream.grouping is not None

    def repeats_ids(self) -> bool:
        return self.context.training and (self.runs_on or self._stream.options.on_exhausted == "repeat")

    def shard_of(self, sample_id: int) -> int | None:
        return None if self._stream.presplit else sample_id >> POSITION_BITS

    def team(self) -> Team:
        team, world_size = super().team(), self.devices().step
        ends_by_agreement = self.context.training and (self._stream.sizes is None or self.context.in_shared_batches)
        if ends_by_agreement and team.is_alone and world_size > 1 and not self.context.peek:
            raise ValueError(
                f"world_size={world_size}, but there is no process group. Ranks that read shares of "
                "unknown sizes need one to end together. Call torch.distributed.init_process_group first."
            )
        return team

    def open(self, cursor: Cursor, services: Services) -> SplitFeed:
        self.report_risks(services.ledger)
        self._report_unused(services.ledger)
        stream, settings, at_once = self._stream, self.settings(), 1
        if stream.presplit:
            settings = replace(settings, seeded_apart=are_seeded_apart(services.team))
        if settings.in_shared_batches:  # each sample counts as a batch, so that a step can take any number
            at_once = -(-settings.layout.batch_size // self.context.streamed_tasks)
            settings = replace(settings, layout=replace(settings.layout, batch_size=1))
        assigner = Assigner(stream, settings)
        if cursor.location is not None:
            position = assigner.fitted(self._resumed(cursor.location))
        else:
            has_small_windows = self._is_packed_mixture and not stream.has_fixed_windows
            position = assigner.start(self.first_pass(cursor), _ROWS_IN_A_MIXTURES_WINDOW if has_small_windows else 0)
        services.team.require_agreement(
            "a split stream",
            {**stream.agreement(), "num_workers": settings.workers},
            "Give every rank the same. Sort the list, and shuffle a Hugging Face dataset with one seed on all ranks.",
        )
        if stream.num_shards and not self._is_surveyed:
            survey(stream, settings, services, position)
            self._is_surveyed = True
        return SplitFeed(stream, settings, services, position, is_resumed=cursor.location is not None, at_once=at_once)

    def steps_left(self, cursor: Cursor) -> int | None:
        left = super().steps_left(cursor)
        return max(left - cursor.position, 0) if left and self._stream.stated_length is not None else left

    def length(self) -> int | None:
        self.prepare()
        stream, layout = self._stream, self.layout()
        if stream.stated_length is not None:
            return stream.stated_length
        if stream.sizes is None or self.runs_on:
            return super().length()
        samples = int(stream.sizes.sum())
        if not self.context.training and samples < layout.world_size:
            raise layout.too_few_to_evaluate(samples)
        if not (steps := len(Assigner(stream, self.settings()).steps(samples, layout.rank))):
            raise layout.too_few_for_a_batch(samples)
        return steps

    def why_uneven(self) -> str | None:
        if self._stream.presplit and self.layout().world_size > 1:
            return "a presplit stream may give the ranks different step counts. Use Stream.from_shards, or sync"
        return super().why_uneven()

    def _steps_left_in_pass(self, position: Position) -> int | None:
        assigner = Assigner(self._stream, self.settings())
        samples = assigner.samples_left(assigner.fitted(position))
        return None if samples is None else len(assigner.steps(samples, self.layout().rank))
