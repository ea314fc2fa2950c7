"""The three kinds of stream behind `Stream`: plain, presplit and sharded. Each knows how to open the user's data."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from torch.utils.data import get_worker_info

from lightning_distpart.order.keys import Ints
from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.epochs import tell_epoch
from lightning_distpart.runtime.feeds import ReadSettings
from lightning_distpart.runtime.fetch import Collate
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.own_generators import OwnGenerators
from lightning_distpart.runtime.ranks import Placement
from lightning_distpart.runtime.source import Facts, Identity, Sample, digest, digest_of_text
from lightning_distpart.sources.libraries import for_pass, is_hugging_face_stream, shard_names
from lightning_distpart.sources.libraries.own_state import has_own_state, private_copy
from lightning_distpart.sources.libraries.pass_settings import PassSettings
from lightning_distpart.sources.rebalance import Rebalance
from lightning_distpart.sources.stream.records import Group
from lightning_distpart.sources.stream.shard_list import ShardList, list_shards

OnExhausted = Literal["share", "stop", "repeat"]
_MOST_OPEN_SHARDS = 4


@dataclass(frozen=True)
class StreamOptions:
    """The options that all kinds of stream have. See `Stream`."""

    transform: Callable[[Sample], Sample] | None
    shuffle_buffer: int
    steps_per_epoch: int | None
    rebalance: Rebalance | None
    on_exhausted: OnExhausted


class Grouping(ABC):
    """How `Packed` or `Bucketed` joins a stream's samples. To a reader, each row or batch is then one sample."""

    name: str
    makes_batches = False
    """Whether a group is a device's whole batch, and not one of its samples."""

    @abstractmethod
    def options(self) -> Identity:
        """Return the user's arguments that decide the groups."""

    @abstractmethod
    def facts(self, of_stream: Facts) -> Facts: ...

    @abstractmethod
    def open(self, stream: "PlainStream", settings: ReadSettings, ref: Any, place: int, window: int) -> Any:
        """Return what is read in place of a `ShardPass`."""

    @abstractmethod
    def require_steady_count(self, stream: "PlainStream", settings: ReadSettings, shard: int) -> None:
        """Refuse a shard that makes other groups in each pass, before they are counted."""

    @abstractmethod
    def finish(self, group: Group) -> Sample:
        """Do the work that only the reader who keeps the group need do."""

    def watched(self, collate: Collate) -> Collate:
        """As `Source._watched`."""
        return collate

    def report_unused(self, placement: Placement, ledger: Ledger, rank: int) -> None:
        """Say that a batch size which the user gave has no effect."""


class PlainStream:
    """One iterable, of which every reader reads the whole."""

    presplit = False
    num_shards = 0
    sizes: Ints | None = None
    is_uncounted = False
    """Whether the sizes are to be counted, and that has not been done."""
    sees_workers = False
    """Whether ``get_worker_info()`` works in it, so that it can split itself among a rank's workers."""
    stated_length: int | None = None
    """From the ``__len__`` behind a user's DataLoader: the samples, or for a presplit stream this rank's batches."""
    grouping: Grouping | None = None
    """With one, ``sizes`` and all positions count its rows or batches."""
    has_fixed_windows = False
    """Whether those must be equally many in every pass, because they are counted."""
    begun: Iterator[Sample] | None = None
    """The raw samples of the first pass, if the Strategy has begun it to look at them."""
    looked_at = 0
    """The most that it has read of those."""
    restarts_if_changed = False
    """Whether a resume that finds other samples starts the pass again, as plain DDP does, and does not raise."""
    may_use_samples_up = False
    """Whether such a resume must make sure that the stream repeats itself, before it skips any sample."""
    catch_up: Callable[[int], None] | None = None
    """After a pass that was read from a copy of the user's stream: prepares that for the pass with this number."""
    _generators: OwnGenerators | None = None
    _given_sizes: Ints | None = None
    _unread: object = None
    """A copy of a stream that has a state, from before it was first read."""

    def __init__(self, dataset: Any, options: StreamOptions) -> None:
        self.dataset, self.options = dataset, options

    def identity(self) -> Identity:
        options = self.options
        identity: Identity = {"source": "Stream", "shuffle_buffer": options.shuffle_buffer, "presplit": self.presplit}
        if options.rebalance is not None:
            identity["rebalance"] = options.rebalance._description()
        if self.grouping is not None:
            identity |= {"source": f"{self.grouping.name} Stream", **self.grouping.options()}
        return identity

    @property
    def makes_batches(self) -> bool:
        return self.grouping is not None and self.grouping.makes_batches

    def grouped_by(self, grouping: Grouping) -> "PlainStream":
        """The shards' sizes do not tell how many groups each makes, so where there are sizes those are counted."""
        stream = copy.copy(self)
        stream.grouping, stream._given_sizes, stream.sizes = grouping, self.sizes, None
        stream.has_fixed_windows = stream.is_uncounted = self.is_uncounted or self.sizes is not None
        return stream

    def ungrouped(self) -> "PlainStream":
        stream = copy.copy(self)
        stream.grouping, stream.sizes = None, self._given_sizes
        return stream

    def with_options(self, **changes: Any) -> "PlainStream":
        stream = copy.copy(self)
        stream.options = replace(self.options, **changes)
        return stream

    def records_in(self, shard: int | None) -> int | None:
        """Return how many samples the user's code should give for a shard, if that is known."""
        sizes = self.sizes if self.grouping is None else self._given_sizes
        return None if sizes is None else int(sizes[shard])

    def agreement(self) -> Identity:
        options = self.options
        return {
            **self.identity(),
            "steps_per_epoch": options.steps_per_epoch or 0,
            "on_exhausted": options.on_exhausted,
        }

    def is_split(self, *, training: bool) -> bool:
        """Whether each rank reads a share of its own."""
        return False

    def must_be_fresh(self) -> bool:
        """Whether to read no more than each batch needs. In the training process, it may act with the model.

        Shards, and a share that is there to be repeated, are stored data. They are read ahead, which is quicker.
        """
        is_stored = self.num_shards or self.options.on_exhausted == "repeat"
        return get_worker_info() is None and not is_stored and self.grouping is None

    def open_at_once(self, num_shards: int, room: int = _MOST_OPEN_SHARDS) -> int:
        """Return how many of so many shards a reader takes turns with in training. They share the shuffle buffer."""
        return 1

    def shard_list(self) -> ShardList | None:
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "catch_up": None, "begun": None, "_generators": None}

    def own_generators(self) -> OwnGenerators:
        if self._generators is None:
            self._generators = OwnGenerators(self.dataset)
        return self._generators

    def for_peek(self) -> "PlainStream":
        """Return a copy, so that a stream which keeps its place in its own attributes is not disturbed."""
        stream = copy.copy(self)
        stream.dataset = private_copy(self.dataset if self._unread is None else self._unread)
        return stream

    def name(self, shard: int | None) -> str:
        return "the stream"

    def faster_form(self) -> str:
        """Return the advice for when several readers pass over all of it."""
        shards = "dataset" if is_hugging_face_stream(self.dataset) else "shards, read"
        return f"Stream.from_shards({shards}) reads each part once."

    def open(self, pass_number: int, shard: int | None, key: int, layout: Layout) -> Iterable[Sample]:
        """Return the stream, or one shard, ready for a pass. ``key`` is the same for all who read that pass."""
        if self._unread is None and has_own_state(self.dataset):
            self._unread = private_copy(self.dataset)
        if self._is_function():
            tell_epoch(self.dataset, pass_number)
        settings = PassSettings(
            pass_number,
            key,
            presplit=self.presplit,
            rank=layout.rank if self.presplit else 0,
            world_size=layout.world_size,
            is_shard=shard is not None,
            made_for_the_pass=self._is_function(),
        )
        opened = for_pass(self._iterable(shard), settings)
        if isinstance(opened, str | bytes | Mapping):
            raise TypeError(f"it returned one {type(opened).__name__}; it must yield samples")
        return opened  # type: ignore[no-any-return]

    def _iterable(self, shard: int | None) -> Any:
        return self.dataset() if self._is_function() else self.dataset

    def _is_function(self) -> bool:
        return bool(self.num_shards) or (callable(self.dataset) and not isinstance(self.dataset, Iterable))


class PresplitStream(PlainStream):
    """An iterable that yields only this rank's share. Each worker reads the whole of that, unless it splits itself."""

    presplit = sees_workers = True

    def is_split(self, *, training: bool) -> bool:
        return True


class ShardedStream(PlainStream):
    """A list of shards. ``dataset`` is the function that reads one."""

    def __init__(
        self,
        shards: list[Any],
        read: Any,
        sizes: Ints | Literal["count"] | None,
        options: StreamOptions,
        open_shards: int | None = None,
    ) -> None:
        super().__init__(read, options)
        self.shards, self.num_shards, self._open_shards = shards, len(shards), open_shards
        self.is_uncounted = isinstance(sizes, str)
        self.sizes = None if isinstance(sizes, str) else sizes

    def identity(self) -> Identity:
        identity = super().identity() | self._names_identity
        if self._open_shards is not None:
            identity["open_shards"] = self._open_shards
        return identity if self.sizes is None else {**identity, "sizes": digest(self.sizes)}

    def agreement(self) -> Identity:
        return {**super().agreement(), "shard list": self._listed[1]}

    def shard_list(self) -> ShardList:
        return self._listed[0]

    def is_split(self, *, training: bool) -> bool:
        # Shares of unknown sizes could not be evaluated in equal steps, and neither could whole batches.
        return training or ((self.sizes is not None or self.is_uncounted) and not self.makes_batches)

    def open_at_once(self, num_shards: int, room: int = _MOST_OPEN_SHARDS) -> int:
        if self._open_shards is not None:
            return min(self._open_shards, num_shards)
        return max(min(_MOST_OPEN_SHARDS, room, num_shards, self.options.shuffle_buffer // 2), 1)

    def name(self, shard: int | None) -> str:
        if shard is None:
            return "the stream"
        is_path = isinstance(self.shards[shard], str | os.PathLike)
        return f"shard {shard} ({self.shards[shard]})" if is_path else f"shard {shard}"

    def faster_form(self) -> str:
        if self.makes_batches:
            return "Evaluation in equal steps needs that."
        return "Exact evaluation needs that unless from_shards is given sizes=, such as 'count'."

    def _iterable(self, shard: int | None) -> Any:
        assert shard is not None
        return self.dataset(self.shards[shard])

    @cached_property
    def _listed(self) -> tuple[ShardList, str]:
        return list_shards(shard_names(self.dataset, self.shards))

    @cached_property
    def _names_identity(self) -> Identity:
        identity: Identity = {"shards": self.num_shards}
        if all(isinstance(shard, str | os.PathLike) for shard in self.shards):
            # The folder may differ between machines.
            names = [str(shard).replace("\\", "/") for shard in self.shards]
            folder = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (these may be URLs)
            identity["shard names"] = digest_of_text([name[folder:] for name in names])
        return identity
