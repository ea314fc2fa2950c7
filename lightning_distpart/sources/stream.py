"""Data that can only be iterated."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, Literal

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from lightning_distpart.arguments import flag, function, one_of, whole_number
from lightning_distpart.order.buffer import shuffle_through_buffer
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.sources.base import AnySource, Identity, Source, digest, digest_of_text
from lightning_distpart.sources.columns import as_counts
from lightning_distpart.sources.libraries import HuggingFaceShards, is_hugging_face_stream, without_single_node_check
from lightning_distpart.sources.rebalance import Rebalance

OnExhausted = Literal["stop", "repeat"]
_MOST_OPEN_SHARDS = 4


class Stream(Source):
    """Gives each sample of an iterable once, in the same global batches for any number of devices and workers.

    Every reader (each worker of each rank) passes over the whole raw stream, and transforms only the samples it keeps.
    For data that is too large for that, see `from_shards`.

    Args:
        iterable: Anything that can be iterated again and again, or a function that returns an iterator. One that
            splits itself by ``get_worker_info()`` needs no change.
        transform: Runs on each kept sample, with the global generators seeded by its position.
        shuffle_buffer: The samples that each reader holds for shuffling.
        steps_per_epoch: Gives epochs a length. Each goes on where the last stopped; a stream that ends starts again.
        rebalance: Class shares, as a `Rebalance`.
        presplit: Whether the iterable already yields only this rank's share.
        on_exhausted: When some ranks run out first: ``"stop"`` ends the pass on all, and ``"repeat"`` refills them
            until the others are through.
    """

    def __init__(
        self,
        iterable: Iterable[Any] | Callable[[], Iterable[Any]],
        *,
        transform: Callable[[Any], Any] | None = None,
        shuffle_buffer: int = 0,
        steps_per_epoch: int | None = None,
        rebalance: Rebalance | None = None,
        presplit: bool = False,
        on_exhausted: OnExhausted = "stop",
    ) -> None:
        _require_repeatable(iterable)
        self.dataset: Any = without_single_node_check(iterable)
        self._transform = None if transform is None else function("transform", transform)
        self._shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer, minimum=0)
        self._steps_per_epoch = (
            None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
        )
        if not (rebalance is None or isinstance(rebalance, Rebalance)):
            raise TypeError(f"rebalance must be a Rebalance(label, proportions), not {rebalance!r}.")
        self._rebalance = rebalance
        self._presplit = flag("presplit", presplit)
        self._on_exhausted = one_of("on_exhausted", on_exhausted, ("stop", "repeat"))
        self._shards: Sequence[Any] | None = None
        self._sizes: Ints | None = None
        self._owner: int | None = None

    @classmethod
    def from_shards(
        cls,
        shards: Any,
        read: Callable[[Any], Iterable[Any]] | None = None,
        *,
        sizes: Any = None,
        transform: Callable[[Any], Any] | None = None,
        shuffle_buffer: int = 0,
        steps_per_epoch: int | None = None,
        rebalance: Rebalance | None = None,
        on_exhausted: OnExhausted = "stop",
    ) -> "Stream":
        """Deal shards to the readers anew for each pass, so that each is read once. Batches depend on the layout.

        Args:
            shards: A list that is the same on all ranks, such as sorted paths; or a Hugging Face ``IterableDataset``.
            read: Yields one shard's samples. A Hugging Face dataset needs none.
            sizes: Each shard's number of samples. With them, ranks get equal shares and the loader has a length.

        The other arguments are `Stream`'s.
        """
        if is_hugging_face_stream(shards):
            if read is not None:
                raise TypeError("A Hugging Face dataset reads its own shards. Leave read out, or use transform=.")
            shards, read = range(shards.num_shards), HuggingFaceShards(shards)
        if isinstance(shards, str | bytes | Set | Mapping | IterableDataset) or not isinstance(shards, Iterable):
            raise TypeError(
                f"shards must be a list in a fixed order, such as sorted(glob(pattern)), not a {type(shards).__name__}."
            )
        if read is None:
            raise TypeError("read is missing. Give a function that takes one shard and yields its samples.")
        stream = cls(
            (None,),
            transform=transform,
            shuffle_buffer=shuffle_buffer,
            steps_per_epoch=steps_per_epoch,
            rebalance=rebalance,
            on_exhausted=on_exhausted,
        )
        stream.dataset, stream._shards = function("read", read), list(shards)
        if not stream._shards:
            raise ValueError("shards is empty. Check the pattern or the folder that they were listed from.")
        if sizes is not None:
            if rebalance is not None:
                raise ValueError("rebalance changes the shards' sizes. Leave sizes out, and use steps_per_epoch.")
            stream._sizes = as_counts("sizes", sizes, len(stream._shards), each="shard")
        return stream

    def _identity(self) -> Identity:
        identity: Identity = {"source": "Stream", "shuffle_buffer": self._shuffle_buffer, "presplit": self._presplit}
        if self._presplit or self._shards is not None:
            identity["on_exhausted"] = self._on_exhausted
        if self._rebalance is not None:
            identity["rebalance"] = self._rebalance._description()
        return identity | self._shard_identity

    @cached_property
    def _shard_identity(self) -> Identity:
        if self._shards is None:
            return {}
        identity: Identity = {"shards": len(self._shards)}
        if all(isinstance(shard, str | os.PathLike) for shard in self._shards):
            # The folder may differ between machines.
            names = [str(shard).replace("\\", "/") for shard in self._shards]
            folder = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (these may be URLs)
            identity["shard names"] = digest_of_text([name[folder:] for name in names])
        return identity if self._sizes is None else {**identity, "sizes": digest(self._sizes)}

    def _agreement(self) -> Identity:
        facts = {**self._identity(), "steps_per_epoch": self._steps_per_epoch or 0}
        if self._shards is not None and "shard names" not in facts:  # this digest need not outlast a release
            facts["shard list"] = fingerprint([_without_folders(shard) for shard in self._shards]).hex()
        return facts

    def _known_size(self) -> int | None:
        return None if self._sizes is None else int(self._sizes.sum())

    def _why_not_for_evaluation(self) -> str | None:
        if self._rebalance is not None:
            return "A rebalanced Stream draws at random"
        return None if self._steps_per_epoch is None else "A Stream with steps_per_epoch is cut short or repeated"

    def _shard_order(self, seed: int, pass_number: int, *, training: bool) -> Ints:
        places = np.arange(len(self._shards or ()))
        shuffled = training and len(places) > 0
        return Permutation(len(places), derive_key(seed, "shards", pass_number))(places) if shuffled else places

    def _open_at_once(self, *, training: bool) -> int:
        """Return how many shards a reader takes turns with. They share the shuffle buffer."""
        return max(min(_MOST_OPEN_SHARDS, len(self._shards or ()), self._shuffle_buffer // 2 * training), 1)

    def _name(self, shard: int | None) -> str:
        if shard is None or self._shards is None:
            return "the stream"
        name = self._shards[shard]
        return f"shard {shard}" + (f" ({name})" if isinstance(name, str | os.PathLike) else "")

    def _raw(self, pass_number: int, shard: int | None) -> Iterator[Any]:
        """Open the stream, or one shard, as the user gave it."""
        if is_hugging_face_stream(self.dataset) and self._owner != os.getpid():
            # Its epoch is in memory that forked readers share, and they may be in different passes.
            self.dataset, self._owner = copy.deepcopy(self.dataset), os.getpid()
        _tell_epoch(opened := self.dataset, pass_number)
        if self._shards is not None and shard is not None:
            _tell_epoch(opened := without_single_node_check(opened(self._shards[shard])), pass_number)
        elif callable(opened) and not isinstance(opened, Iterable):
            _tell_epoch(opened := without_single_node_check(opened()), pass_number)
        if isinstance(opened, str | bytes | Mapping):
            raise TypeError(f"it returned one {type(opened).__name__}; it must yield samples")
        return iter(opened)

    def _arranged(self, raw: Iterator[Any], key: int, *, training: bool) -> Iterator[Any]:
        if self._rebalance is not None:
            raw = self._rebalance._apply(raw, derive_key(key, "rebalance"))
        size = self._shuffle_buffer // self._open_at_once(training=training)
        return shuffle_through_buffer(raw, size, derive_key(key, "buffer")) if training and size > 1 else raw


def _tell_epoch(iterable: Any, epoch: int) -> None:
    if callable(getattr(iterable, "set_epoch", None)):
        iterable.set_epoch(epoch)


def _without_folders(shard: Any) -> Any:
    if isinstance(shard, tuple):
        return [os.path.basename(part) if isinstance(part, str | os.PathLike) else part for part in shard]
    return shard


def _require_repeatable(iterable: Any) -> None:
    kind = type(iterable).__name__
    if isinstance(iterable, DataLoader | AnySource):
        raise TypeError(f"Expected an iterable of samples, but got a {kind}. Pass its .dataset.")
    if isinstance(iterable, Iterator) and not isinstance(iterable, IterableDataset):
        raise TypeError(
            f"A {kind} object can be read only once, but each reader and each epoch reads the stream anew. "
            "Pass the function that makes it, as in Stream(lambda: open(path))."
        )
    if isinstance(iterable, str | bytes | os.PathLike | Mapping | Set):
        raise TypeError(f"A {kind} is not a stream of samples. Pass a function that yields them in a fixed order.")
    if not (isinstance(iterable, Iterable) or callable(iterable)):
        raise TypeError(f"Expected an iterable, or a function that returns one, but got {kind}.")
