"""What a `Stream` was made of: the user's data and options, and how to open the data for one pass.

There are three kinds. Every reader reads the whole of a *plain* stream. A *presplit* one yields only its rank's share.
A *sharded* one has a list of shards, and a function that reads one. Workers get a copy of this object when they start.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from lightning_distpart.core.source import Identity
from lightning_distpart.data import Sample
from lightning_distpart.data.copies import copy_with
from lightning_distpart.data.epochs import tell_epoch
from lightning_distpart.data.fingerprint import digest, digest_of_text
from lightning_distpart.order.keys import Ints
from lightning_distpart.order.steps import Layout
from lightning_distpart.seeding.own_generators import OwnGenerators
from lightning_distpart.sources.libraries import for_pass
from lightning_distpart.sources.libraries.files import Decoding, Files
from lightning_distpart.sources.libraries.hugging_face_shards import HuggingFaceShards
from lightning_distpart.sources.libraries.own_state import has_own_state, private_copy
from lightning_distpart.sources.libraries.pass_settings import PassSettings
from lightning_distpart.sources.rebalance import Rebalance
from lightning_distpart.sources.stream.shard_list import ShardList, list_shards
from lightning_distpart.sources.windows import WindowGrouping

OnExhausted = Literal["share", "stop", "repeat"]
_MOST_OPEN_SHARDS = 4


@dataclass(eq=False, repr=False)
class StreamKind:
    """A stream's data and options. The fields up to ``open_shards`` are the arguments of `Stream`."""

    dataset: Any
    """The iterable, or the function that makes it or reads a shard."""
    transform: Callable[[Sample], Sample] | None
    shuffle_buffer: int
    steps_per_epoch: int | None
    rebalance: Rebalance | None
    on_exhausted: OnExhausted
    presplit: bool
    shards: Sequence[Any] = ()
    sizes: Ints | None = None
    open_shards: int | None = None
    is_uncounted: bool = False
    """Whether the sizes are to be counted, and that has not been done."""

    has_told_sizes: bool = False
    """Whether the sizes are from the data itself. They are then no reason to count rows or batches."""

    # Packed and Bucketed set these.
    grouping: WindowGrouping | None = None
    """With one, ``sizes`` and all positions count its rows or batches."""
    makes_batches: bool = False
    has_fixed_windows: bool = False
    """Whether the groups must be equally many in every pass, because they are counted."""
    sample_sizes: Ints | None = None
    """The ``sizes`` that the user gave, which count samples."""

    # The Strategy sets these, for the dataset of a user's DataLoader.
    sees_workers: bool = True
    """Whether ``get_worker_info()`` works in a presplit stream, so that it can split itself among a rank's workers."""
    stated_length: int | None = None
    """From its ``__len__``: the samples, or for a presplit stream this rank's batches."""
    begun: Iterator[Sample] | None = None
    """The raw samples of the first pass, if that has been begun to look at them."""
    looked_at: int = 0
    """The most that have been read of those."""
    restarts_if_changed: bool = False
    """Whether a resume that finds other samples starts the pass again, as plain DDP does, and does not raise."""
    may_use_samples_up: bool = False
    """Whether such a resume must make sure that the stream repeats itself, before it skips any sample."""

    # Reading sets these.
    catch_up: Callable[[int], None] | None = None
    """After a pass that was read from a copy of the user's stream: prepares that for the pass with this number."""
    _unread: object = None
    """A copy of a stream that has a state, from before it was first read."""

    def __getstate__(self) -> dict[str, Any]:
        """Copies and workers go without what belongs to this object's reading."""
        return {
            name: value for name, value in vars(self).items() if name not in ("catch_up", "begun", "own_generators")
        }

    def changed(self, **fields: Any) -> "StreamKind":
        """Return a copy with other values in these fields."""
        return copy_with(self, **fields)

    def private_dataset(self) -> Any:
        """Return a copy, so that a stream which keeps its place in its own attributes is not disturbed."""
        return private_copy(self.dataset if self._unread is None else self._unread)

    def identity(self) -> Identity:
        """Return the plain values that fix the order. Checkpoints store them."""
        identity: Identity = {"source": "Stream", "shuffle_buffer": self.shuffle_buffer, "presplit": self.presplit}
        if self.rebalance:
            identity["rebalance"] = self.rebalance._description()
        if self.grouping:
            identity |= {"source": f"{self.grouping.name} Stream", **self.grouping.options()}
        if self.shards:
            identity |= self._names_identity
        if self.open_shards:
            identity["open_shards"] = self.open_shards
        if self.sizes is not None:
            identity["sizes"] = digest(self.sizes)
        return identity

    def agreement(self) -> Identity:
        """Return all that the ranks must have in common."""
        facts = self.identity() | {"steps_per_epoch": self.steps_per_epoch or 0, "on_exhausted": self.on_exhausted}
        if self.shard_list:
            facts["shard list"] = self.shard_list.digest
        return facts

    @property
    def num_shards(self) -> int:
        return len(self.shards)

    @property
    def given_sizes(self) -> Ints | None:
        return None if self.has_told_sizes else self.sizes

    @property
    def only_decodes(self) -> bool:
        return isinstance(self.transform, Decoding) and self.transform.transform is None

    @property
    def must_be_fresh(self) -> bool:
        """Whether the training process must read no more than each batch needs, because it may act with the model.

        Shards, and a share that is there to be repeated, are stored data. Rows and batches need a window anyway.
        """
        return not (self.shards or self.on_exhausted == "repeat" or self.grouping)

    @cached_property
    def own_generators(self) -> OwnGenerators:
        return OwnGenerators(self.dataset)

    @cached_property
    def shard_list(self) -> ShardList | None:
        if not self.shards:
            return None
        return list_shards(self.dataset.names() if isinstance(self.dataset, HuggingFaceShards) else self.shards)

    def is_split(self, *, training: bool) -> bool:
        """Whether each rank reads a share of its own."""
        # Shares of unknown sizes could not be evaluated in equal steps, and neither could whole batches.
        has_equal_shares = (self.sizes is not None or self.is_uncounted) and not self.makes_batches
        return self.presplit or has_equal_shares or (training and bool(self.shards))

    def open_at_once(self, num_shards: int, room: int = _MOST_OPEN_SHARDS) -> int:
        """Return how many of so many shards a reader takes turns with in training."""
        wanted = self.open_shards or min(_MOST_OPEN_SHARDS, room, self.shuffle_buffer // 2)
        return max(min(wanted, num_shards), 1)

    def buffer_of_a_shard(self, num_shards: int) -> int:
        """Return each open shard's part of the shuffle buffer."""
        return self.shuffle_buffer // self.open_at_once(num_shards)

    def name(self, shard: int | None) -> str:
        """Return what to call a shard in a message."""
        if shard is None:
            return "the stream"
        is_path = isinstance(self.shards[shard], str | os.PathLike) or isinstance(self.dataset, Files)
        return f"shard {shard} ({self.shards[shard]})" if is_path else f"shard {shard}"

    def open(self, pass_number: int, shard: int | None, key: int, layout: Layout) -> Iterable[Sample]:
        """Return the stream, or one shard, ready for a pass. ``key`` is the same for all who read that pass."""
        data = self.dataset
        if self._unread is None and has_own_state(data):
            self._unread = private_copy(data)
        is_function = shard is not None or (callable(data) and not isinstance(data, Iterable))
        if is_function:
            tell_epoch(data, pass_number)
            data = data() if shard is None else data(self.shards[shard])
        settings = PassSettings(
            pass_number,
            key,
            presplit=self.presplit,
            rank=layout.rank if self.presplit else 0,
            world_size=layout.world_size,
            is_shard=shard is not None,
            made_for_the_pass=is_function,
        )
        opened = for_pass(data, settings)
        if isinstance(opened, str | bytes | Mapping):
            raise TypeError(f"it returned one {type(opened).__name__}; it must yield samples")
        return opened  # type: ignore[no-any-return]

    @cached_property
    def _names_identity(self) -> Identity:
        identity: Identity = {"shards": self.num_shards}
        if all(isinstance(shard, str | os.PathLike) for shard in self.shards):
            # The folder may differ between machines.
            names = [str(shard).replace("\\", "/") for shard in self.shards]
            folder = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (these may be URLs)
            identity["shard names"] = digest_of_text([name[folder:] for name in names])
        return identity
