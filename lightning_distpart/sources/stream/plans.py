"""The two plans of a stream: every reader passes over all of it, or each rank reads a share of its own.

A plan knows an epoch's length, fits a saved position to the present data, and opens the feed: that of
`whole.py` or that of `split.py`.
"""

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, cast

from lightning_distpart.core.feeds import Feed, FeedPlan, ReadSettings, Services
from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Adapted, Plan, SavedData
from lightning_distpart.core.state import Cursor, Location
from lightning_distpart.data.ids import TracedIds
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.order.steps import checked_steps, evaluation_steps
from lightning_distpart.seeding.isolation import Isolation
from lightning_distpart.seeding.rank_seeds import are_seeded_apart
from lightning_distpart.sources.stream.assignment import Assigner, after_change, whole_pass
from lightning_distpart.sources.stream.kinds import StreamKind
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reader import Reader, size_of, unread_after
from lightning_distpart.sources.stream.reading import POSITION_BITS, longer_than_stated, shorter_than_stated
from lightning_distpart.sources.stream.shard_list import ShardList
from lightning_distpart.sources.stream.split import SplitFeed
from lightning_distpart.sources.stream.survey import count_shards, survey
from lightning_distpart.sources.stream.whole import WholeFeed
from lightning_distpart.workers.fetch import Collate, SeedSamples
from lightning_distpart.workers.pool import Job

# With virtual devices these numbers decide the batches. All readers together open at most so many shards, unless there
# are more devices than that. An open shard of a packed mixture holds a window of tokens, so it has fewer, and smaller.
_MOST_READERS_OF_A_DEVICE = 4
_MOST_OPEN_SHARDS = 256
_MOST_WINDOWS_IN_A_MIXTURE = 32
_ROWS_IN_A_MIXTURES_WINDOW = 96
# A change in these leaves each shard's samples in their order, so the pass can go on with what it has not read.
_ASSIGNMENT_FACTS = {"shards", "shard names", "sizes"}
# After a change in these, a place counts other things.
_SHAPE_FACTS = {"source", "method", "presplit", "max_length", "max_tokens", "on_oversize"}


class StreamPlan(FeedPlan):
    """What the two plans have in common."""

    hides_workers = True
    _is_longer_than_stated = False

    @property
    def _stream(self) -> StreamKind:
        return self.source._kind  # type: ignore[attr-defined, no-any-return]

    @abstractmethod
    def _steps_left_in_pass(self, position: Position) -> int | None:
        """Return the steps that the pass has left, if they are known. A position that does not fit is refused."""

    @property
    def runs_on(self) -> bool:
        return super().runs_on or self._stream.steps_per_epoch is not None

    def can_look_ahead(self) -> bool:
        return self.context.workers > 0 or not self._stream.must_be_fresh

    def prepare(self) -> None:
        stream = self._stream
        if stream.is_uncounted:
            stream.sizes = count_shards(stream, self.settings(), Plan.team(self))
            stream.is_uncounted = False

    def report_risks(self, ledger: Ledger) -> None:
        listed = self._stream.shard_list
        if self.context.training and listed and listed.is_ambiguous:
            ledger.warn(
                "These shards cannot be told apart, so another order of them on another rank or after a restart would "
                "go unnoticed. Give from_shards paths, numbers or tuples of those, and open each in read."
            )

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        return {self.context.task: Job(self._stream, collate, seed_samples)}

    def length(self) -> int | None:
        self.layout()
        return self._stream.steps_per_epoch

    def steps_left(self, cursor: Cursor) -> int | None:
        self.prepare()
        if cursor.ended and not self.runs_on:
            return 0
        in_pass = None if cursor.location is None else self._steps_left_in_pass(self._saved(cursor.location))
        if steps_per_epoch := self._stream.steps_per_epoch:
            return 0 if cursor.ended else max(steps_per_epoch - cursor.position, 0)
        return self.length() if in_pass is None else in_pass

    def finish(self, feed: Feed, ledger: Ledger) -> None:
        if self._stream.stated_length is None:
            super().finish(feed, ledger)
        elif not self._is_longer_than_stated and feed.take() is not None:
            self._is_longer_than_stated = True  # looking again would only cost a batch in each epoch
            ledger.warn(longer_than_stated(self._stream.dataset), loss_is_unknown=True)

    def report_early_end(self, ledger: Ledger) -> None:
        if self._stream.stated_length is not None:
            ledger.warn(shorter_than_stated(self._stream.dataset))

    def why_uneven(self) -> str | None:
        self.prepare()
        if self._stream.makes_batches:  # the last ones are divided; where that fails, the ledger says so in time
            return None
        layout = self.layout()
        sizes = self._stream.sizes
        size = self._stream.stated_length if sizes is None else sizes.sum()
        divides = size is not None and size % layout.world_size == 0
        return None if layout.batch_size > 1 or layout.world_size == 1 or divides else layout.why_uneven("the stream")

    def count_pass(self, number: int, most: int) -> int | None:
        stream = self._stream
        if stream.makes_batches:
            stream = stream.changed(grouping=None, makes_batches=False, sizes=stream.sample_sizes)
        size, _ = self._pass_over(stream, whole_pass(stream, number), most + 1)
        return size if size <= most else None

    def _saved(self, location: Location, num_shards: int | None = None) -> Position:
        return Position.of(location, self._stream, self.settings(), num_shards or self._stream.num_shards)

    def _resumed(self, location: Location) -> Position:
        position = self._saved(location)
        if position.skip:  # the first format counts samples, so their shard is found by reading
            _, position = self._pass_over(self._stream, position._replace(skip=0), position.skip)
        return position

    def _pass_over(self, stream: StreamKind, start: Position, count: int) -> tuple[int, Position]:
        """Read up to so many samples of one queue, in this process. Return how many there were, and what is left."""
        (share,) = start.shares
        reader = Reader(stream, FeedPlan.settings(self), start, share)
        with Isolation():
            size = size_of(reader.draw(count, keep=False))
        return size, start._replace(shares=[Share([unread_after(share.queues[0], reader.progress)])])

    def names_of(self, ids: Sequence[Any]) -> list[Any] | None:
        return list(cast(TracedIds, ids).trace)

    def shard_changes(self, saved: SavedData) -> list[str]:
        shards = self._stream.num_shards
        new_index = self._new_index(saved)
        if not new_index or new_index == list(range(shards)):
            return []
        removed = new_index.count(None)
        added = shards - len(new_index) + removed
        if added or removed:
            return [f"{added} of the {shards} shards are new, and {removed} of the saved ones are gone"]
        return ["the shards are listed in another order"]

    def adapt(self, location: Location, saved: SavedData, *, strict: bool) -> Adapted:
        stream = self._stream
        changed = set(saved.changed_in(stream.identity()))
        same_list: list[int | None] = list(range(stream.num_shards))
        new_index = self._new_index(saved)
        if new_index is None and not changed & {"shards", "shard names"}:  # as far as is known
            new_index = same_list
        # With sizes a shard makes other groups than without.
        regrouped = stream.grouping and ("sizes" in saved.identity) != stream.has_fixed_windows
        if new_index is None or regrouped or changed & _SHAPE_FACTS:
            return Adapted(None)
        position: Any = self._saved(location, len(new_index))
        if new_index != same_list or ("sizes" in changed and position.batch_size):
            position = after_change(position, new_index, stream, self.settings())
        if position is None:
            return Adapted(None)
        exact = saved.same_seed and changed <= _ASSIGNMENT_FACTS
        if not (strict and exact):
            position = position.with_marks(lambda piece: piece.mark and piece.mark._replace(strict=False))
        return Adapted(position.location(), exact)

    def location_for_restart(self, location: Location) -> Location | None:
        return location if self.runs_on else None

    def _new_index(self, saved: SavedData) -> list[int | None] | None:
        """Return each saved shard's index now, or None for one that is gone. If that cannot be told, None."""
        if (listed := self._stream.shard_list) and (before := saved.shards.get("")) is not None:
            return ShardList.from_dict(before).positions_in(listed, same_folders=saved.same_folders)
        return None


class WholePlan(StreamPlan):
    """Every reader passes over the whole stream, so the global batches are the same on any layout."""

    def repeats_ids(self) -> bool:
        # An id is a running position, except in a whole batch, where it is a place in a shard.
        return self.runs_on and self._stream.makes_batches

    def open(self, cursor: Cursor, services: Services) -> Feed:
        start = self.start(cursor)
        common_steps = math.inf
        if not self.context.training and (size := self._stated_size()) is not None:
            last_rank = replace(self.layout(), rank=self.world_size - 1)
            common_steps = len(evaluation_steps(last_rank, size, start=start.count))
        if not self.context.training and self.context.max_bad_samples:
            common_steps = 1  # a rank that skips a batch asks for the next while the others may be in a collective
        return WholeFeed(self.settings(), services, start, common_steps)

    def length(self) -> int | None:
        return super().length() if self._stated_size() is None else self._stated_steps(0)

    def start(self, cursor: Cursor) -> Position:
        """Return what is left of the pass as one queue, however it was shared out when it was saved."""
        if cursor.location is None:
            return whole_pass(self._stream, self.first_pass(cursor))
        position = self._resumed(cursor.location)
        return position._replace(shares=[Share([position.unread], snapshot=position.shares[0].snapshot)], batch_size=0)

    def _steps_left_in_pass(self, position: Position) -> int | None:
        return self._stated_steps(position.count)

    def _stated_size(self) -> int | None:
        """Return the samples that the ``__len__`` behind a user's DataLoader promises, if the epoch goes by that."""
        size = self._stream.stated_length
        return None if size is None or self.leaves_ranks_idle(size) else size

    def _stated_steps(self, offset: int) -> int | None:
        if (size := self._stated_size()) is None:
            return None
        context = self.context
        steps = checked_steps(
            self.layout(), size, start=offset, training=context.training, drop_last=context.drop_last, pad=context.pads
        )
        return len(steps)


class SplitPlan(StreamPlan):
    """Each rank reads its own shards, or its own presplit stream."""

    _is_surveyed = False

    def check(self) -> None:
        if self._stream.presplit and self.devices().stop > self.devices().step:
            raise ValueError(
                f"A presplit stream takes its share from the real rank, so {self.devices().step} devices cannot train "
                f"as virtual_devices={self.world_size} would. Use Stream.from_shards, or that many devices."
            )
        super().check()

    def settings(self) -> ReadSettings:
        settings = super().settings()
        stream = self._stream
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
        return self.context.training and (self.runs_on or self._stream.on_exhausted == "repeat")

    def shard_of(self, sample_id: int) -> int | None:
        return None if self._stream.presplit else sample_id >> POSITION_BITS

    def team(self) -> Team:
        team = super().team()
        world_size = self.devices().step
        ends_by_agreement = self.context.training and (self._stream.sizes is None or self.context.in_shared_batches)
        if ends_by_agreement and team.is_alone and world_size > 1 and not self.context.peek:
            raise ValueError(
                f"world_size={world_size}, but there is no process group. Ranks that read shares of "
                "unknown sizes need one to end together. Call torch.distributed.init_process_group first."
            )
        return team

    def open(self, cursor: Cursor, services: Services) -> SplitFeed:
        self.report_risks(services.ledger)
        stream = self._stream
        settings = self.settings()
        at_once = 1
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
        return SplitFeed(assigner, services, position, is_resumed=cursor.location is not None, at_once=at_once)

    def steps_left(self, cursor: Cursor) -> int | None:
        left = super().steps_left(cursor)
        return max(left - cursor.position, 0) if left and self._stream.stated_length is not None else left

    def length(self) -> int | None:
        self.prepare()
        stream = self._stream
        layout = self.layout()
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
        if self._stream.presplit and self.world_size > 1:
            return "a presplit stream may give the ranks different step counts. Use Stream.from_shards, or sync"
        return super().why_uneven()

    def _steps_left_in_pass(self, position: Position) -> int | None:
        assigner = Assigner(self._stream, self.settings())
        samples = assigner.samples_left(assigner.fitted(position))
        return None if samples is None else len(assigner.steps(samples, self.layout().rank))
