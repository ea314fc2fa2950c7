"""The two plans of a stream: every reader passes over all of it, or each rank reads a share of its own."""

from abc import abstractmethod
from collections.abc import Hashable
from itertools import islice

from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.feeds import Feed, FeedPlan, Services
from lightning_distpart.runtime.fetch import Collate, SeedSamples
from lightning_distpart.runtime.isolation import isolated
from lightning_distpart.runtime.plan import Context
from lightning_distpart.runtime.pool import Job
from lightning_distpart.runtime.source import Source
from lightning_distpart.runtime.state import Cursor, Location
from lightning_distpart.sources.stream.assignment import ShardAssigner
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.reading import read_whole_pass
from lightning_distpart.sources.stream.split_feed import SplitFeed
from lightning_distpart.sources.stream.whole import StreamPosition, WholeFeed


class StreamPlan(FeedPlan):
    """What the two plans have in common."""

    hides_workers = True

    def __init__(self, source: Source, context: Context, stream: PlainStream) -> None:
        super().__init__(source, context)
        self._stream = stream

    @abstractmethod
    def _steps_left_in_pass(self, location: Location) -> int | None:
        """Return the steps that the pass has left, if they are known. A damaged or unfit location is refused."""

    @property
    def runs_on(self) -> bool:
        return super().runs_on or self._stream.options.steps_per_epoch is not None

    def jobs(self, collate: Collate, seed_samples: SeedSamples) -> dict[Hashable, Job]:
        return {self.context.task: Job(self._stream, collate, seed_samples)}

    def length(self) -> int | None:
        self.layout()
        return self._stream.options.steps_per_epoch

    def steps_left(self, cursor: Cursor) -> int | None:
        if cursor.ended and not self.runs_on:
            return 0
        in_pass = None if cursor.location is None else self._steps_left_in_pass(cursor.location)
        if (steps_per_epoch := self._stream.options.steps_per_epoch) is not None:
            return 0 if cursor.ended else max(steps_per_epoch - cursor.position, 0)
        return self.length() if in_pass is None else in_pass

    def why_uneven(self) -> str | None:
        layout, sizes = self.layout(), self._stream.sizes
        divides = sizes is not None and sizes.sum() % layout.world_size == 0
        return None if layout.batch_size > 1 or layout.world_size == 1 or divides else layout.why_uneven("the stream")

    def count_pass(self, number: int, most: int) -> int | None:
        samples = isolated(read_whole_pass(self._stream, self.settings(), number))
        size = sum(1 for _ in islice(samples, most + 1))
        return size if size <= most else None


class WholePlan(StreamPlan):
    """Every reader passes over the whole stream, so the global batches are the same on any layout."""

    def repeats_ids(self) -> bool:
        return False  # an id is a running position

    def open(self, cursor: Cursor, services: Services) -> Feed:
        start = StreamPosition.of(cursor.location, self.first_pass(cursor))
        return WholeFeed(self._stream, self.settings(), services, start)

    def _steps_left_in_pass(self, location: Location) -> None:
        StreamPosition.of(location, 0)


class SplitPlan(StreamPlan):
    """Each rank reads its own shards, or its own presplit stream."""

    def repeats_ids(self) -> bool:
        return self.context.training and (self.runs_on or self._stream.options.on_exhausted == "repeat")

    def team(self) -> Team:
        team, world_size = super().team(), self.layout().world_size
        if self.context.training and self._stream.sizes is None and team.is_alone and world_size > 1:
            raise ValueError(
                f"world_size={world_size}, but there is no process group. Ranks that read shares of "
                "unknown sizes need one to end together. Call torch.distributed.init_process_group first."
            )
        return team

    def open(self, cursor: Cursor, services: Services) -> Feed:
        return SplitFeed(self._stream, self.settings(), services, cursor.location, self.first_pass(cursor))

    def length(self) -> int | None:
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
