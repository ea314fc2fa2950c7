"""The schedule of a `Stream`."""

from collections.abc import Hashable, Mapping
from typing import Any

from lightning_distpart.loading.feeds.base import Feed, Services, Setting
from lightning_distpart.loading.feeds.dealing import Dealer
from lightning_distpart.loading.feeds.schedule import FeedSchedule
from lightning_distpart.loading.feeds.sharded import ShardedFeed
from lightning_distpart.loading.feeds.whole import Place, WholeFeed
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.fetch import Collate, SeedSamples
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.runtime.workers import Job
from lightning_distpart.sources.stream import Stream


def is_dealt(stream: Stream, *, training: bool) -> bool:
    """Whether each rank reads a share of its own. Shares of unknown sizes could not be evaluated in equal steps."""
    return stream._presplit or (stream._shards is not None and (training or stream._sizes is not None))


def open_stream(
    stream: Stream, setting: Setting, services: Services, location: Mapping[str, Any] | None, first_pass: int
) -> Feed:
    if is_dealt(stream, training=setting.training):
        return ShardedFeed(stream, setting, services, location, first_pass)
    return WholeFeed(stream, setting, services, Place.of(location, first_pass))


def require_team(stream: Stream, setting: Setting, team: Team) -> None:
    needs_agreement = setting.training and stream._sizes is None and is_dealt(stream, training=True)
    if needs_agreement and team.is_alone and setting.layout.world_size > 1:
        raise ValueError(
            f"world_size={setting.layout.world_size}, but there is no process group. Ranks that read shares of "
            "unknown sizes need one to end together. Call torch.distributed.init_process_group first."
        )


class StreamSchedule(FeedSchedule):
    source: Stream

    @property
    def runs_on(self) -> bool:
        return super().runs_on or self.source._steps_per_epoch is not None

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        return {self.task: Job(self.source, collate, seed_samples)}

    def open_feed(self, cursor: Cursor, services: Services) -> Feed:
        return open_stream(self.source, self.setting(), services, cursor.location, self.first_pass(cursor))

    def repeats(self) -> bool:
        dealt = self.training and is_dealt(self.source, training=True)
        return dealt and (self.runs_on or self.source._on_exhausted == "repeat")

    def has_true_ids(self) -> bool:
        return not self.source._presplit

    def team(self) -> Team:
        require_team(self.source, self.setting(), team := super().team())
        return team

    def length(self) -> int | None:
        stream, setting = self.source, self.setting()
        if stream._sizes is None or self.runs_on:
            return stream._steps_per_epoch
        samples, layout = int(stream._sizes.sum()), setting.layout
        if not self.training and samples < layout.world_size:
            raise layout.too_few_to_evaluate(samples)
        if not (steps := len(Dealer(stream, setting).steps(samples, layout.rank))):
            raise layout.too_few_for_a_batch(samples)
        return steps

    def steps_left(self, cursor: Cursor) -> int | None:
        stream, setting, samples = self.source, self.setting(), None
        if cursor.ended and not self.runs_on:
            return 0
        # Reading the location here refuses a damaged or unfit one before any step.
        if cursor.location is not None and is_dealt(stream, training=self.training):
            samples = Dealer(stream, setting).deal(cursor.location, 0).samples
        elif cursor.location is not None:
            Place.of(cursor.location, 0)
        if stream._steps_per_epoch is not None:
            return 0 if cursor.ended else max(stream._steps_per_epoch - cursor.position, 0)
        return self.length() if samples is None else len(Dealer(stream, setting).steps(samples, setting.layout.rank))

    def why_uneven(self) -> str | None:
        stream, layout = self.source, self.placement.layout()
        if layout.world_size > 1 and stream._presplit:
            return "a presplit stream may give the ranks different step counts. Use Stream.from_shards, or sync"
        divides = stream._sizes is not None and stream._sizes.sum() % layout.world_size == 0
        return None if layout.batch_size > 1 or layout.world_size == 1 or divides else layout.why_uneven("the stream")
