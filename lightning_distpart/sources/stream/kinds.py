"""The three kinds of stream behind `Stream`: plain, presplit and sharded. Each knows how to open the user's data."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.ranks import resolve_rank
from lightning_distpart.runtime.source import Identity, Sample, digest, digest_of_text
from lightning_distpart.sources.libraries import for_pass, is_hugging_face_stream, tell_epoch
from lightning_distpart.sources.pass_settings import PassSettings
from lightning_distpart.sources.rebalance import Rebalance

OnExhausted = Literal["stop", "repeat"]
_MOST_OPEN_SHARDS = 4


@dataclass(frozen=True)
class StreamOptions:
    """The options that all kinds of stream have. See `Stream`."""

    transform: Callable[[Sample], Sample] | None
    shuffle_buffer: int
    steps_per_epoch: int | None
    rebalance: Rebalance | None
    on_exhausted: OnExhausted


class PlainStream:
    """One iterable, of which every reader reads the whole."""

    presplit = False
    num_shards = 0
    sizes: Ints | None = None

    def __init__(self, dataset: Any, options: StreamOptions) -> None:
        self.dataset, self.options = dataset, options

    def identity(self) -> Identity:
        options = self.options
        identity: Identity = {"source": "Stream", "shuffle_buffer": options.shuffle_buffer, "presplit": self.presplit}
        if self.is_split(training=True):
            identity["on_exhausted"] = options.on_exhausted
        if options.rebalance is not None:
            identity["rebalance"] = options.rebalance._description()
        return identity

    def agreement(self) -> Identity:
        return {**self.identity(), "steps_per_epoch": self.options.steps_per_epoch or 0}

    def is_split(self, *, training: bool) -> bool:
        """Whether each rank reads a share of its own."""
        return False

    def pass_order(self, seed: int, pass_number: int, *, training: bool) -> Sequence[int | None]:
        """Return the shards of a pass in order. None stands for a stream that has none."""
        return [None]

    def open_at_once(self, *, training: bool) -> int:
        """Return how many shards a reader takes turns with. They share the shuffle buffer."""
        return 1

    def name(self, shard: int | None) -> str:
        return "the stream"

    def faster_form(self) -> str:
        """Return the advice for when several readers pass over all of it."""
        shards = "dataset" if is_hugging_face_stream(self.dataset) else "shards, read"
        return f"Stream.from_shards({shards}) reads each part once."

    def open(self, pass_number: int, shard: int | None, key: int, layout: Layout | None = None) -> Iterable[Sample]:
        """Return the stream, or one shard, ready for a pass. ``key`` is the same for all who read that pass.

        A presplit stream takes its rank from ``layout``, or without one from the process group.
        """
        if self._is_function():
            tell_epoch(self.dataset, pass_number)
        rank = 0
        if self.presplit:
            rank = resolve_rank(None, None)[0] if layout is None else layout.rank
        settings = PassSettings(
            pass_number,
            key,
            presplit=self.presplit,
            rank=rank,
            world_size=None if layout is None else layout.world_size,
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
    """An iterable that yields only this rank's share. The rank's workers each read the whole of that."""

    presplit = True

    def is_split(self, *, training: bool) -> bool:
        return True


class ShardedStream(PlainStream):
    """A list of shards. ``dataset`` is the function that reads one."""

    def __init__(self, shards: list[Any], read: Any, sizes: Ints | None, options: StreamOptions) -> None:
        super().__init__(read, options)
        self.shards, self.num_shards, self.sizes = shards, len(shards), sizes

    def identity(self) -> Identity:
        return super().identity() | self._shard_identity

    def agreement(self) -> Identity:
        facts = super().agreement()
        if "shard names" not in facts:  # this digest need not outlast a release
            facts["shard list"] = fingerprint([_without_folders(shard) for shard in self.shards]).hex()
        return facts

    def is_split(self, *, training: bool) -> bool:
        # Shares of unknown sizes could not be evaluated in equal steps.
        return training or self.sizes is not None

    def pass_order(self, seed: int, pass_number: int, *, training: bool) -> list[int]:
        places = np.arange(self.num_shards)
        if training:
            places = Permutation(self.num_shards, derive_key(seed, "shards", pass_number))(places)
        return places.tolist()  # type: ignore[no-any-return]

    def open_at_once(self, *, training: bool) -> int:
        if not training:
            return 1
        return max(min(_MOST_OPEN_SHARDS, self.num_shards, self.options.shuffle_buffer // 2), 1)

    def name(self, shard: int | None) -> str:
        if shard is None:
            return "the stream"
        is_path = isinstance(self.shards[shard], str | os.PathLike)
        return f"shard {shard} ({self.shards[shard]})" if is_path else f"shard {shard}"

    def faster_form(self) -> str:
        return "Exact evaluation needs that unless from_shards is given sizes=."

    def _iterable(self, shard: int | None) -> Any:
        assert shard is not None
        return self.dataset(self.shards[shard])

    @cached_property
    def _shard_identity(self) -> Identity:
        identity: Identity = {"shards": self.num_shards}
        if all(isinstance(shard, str | os.PathLike) for shard in self.shards):
            # The folder may differ between machines.
            names = [str(shard).replace("\\", "/") for shard in self.shards]
            folder = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (these may be URLs)
            identity["shard names"] = digest_of_text([name[folder:] for name in names])
        return identity if self.sizes is None else {**identity, "sizes": digest(self.sizes)}


def _without_folders(shard: object) -> object:
    if isinstance(shard, tuple):
        return [os.path.basename(part) if isinstance(part, str | os.PathLike) else part for part in shard]
    return shard
