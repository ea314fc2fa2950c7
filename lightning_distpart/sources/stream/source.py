"""The public face of all three kinds of stream."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from lightning_distpart.arguments import MOST_STEPS, epoch_length, flag, function, one_of, whole_number
from lightning_distpart.runtime.fetch import Collate
from lightning_distpart.runtime.own_generators import find_generators
from lightning_distpart.runtime.plan import Context, Plan
from lightning_distpart.runtime.source import AnySource, Facts, Identity, Sample, Source, source_repr
from lightning_distpart.runtime.tables import is_read_once, is_table, rows_of
from lightning_distpart.sources.columns import Weights, as_counts
from lightning_distpart.sources.libraries import HuggingFaceShards, is_hugging_face_stream, reordered_since_version_1
from lightning_distpart.sources.rebalance import Rebalance
from lightning_distpart.sources.stream.kinds import (
    Grouping,
    OnExhausted,
    PlainStream,
    PresplitStream,
    ShardedStream,
    StreamOptions,
)
from lightning_distpart.sources.stream.plans import SplitPlan, WholePlan


class Stream(Source):
    """A source that gives each sample of an iterable once, in the same global batches for any devices and workers.

    This is what a bare ``IterableDataset`` means. It ends on all ranks together and resumes exactly. In a loop of your
    own, all ranks must iterate together.

    Every reader (each worker of each rank) passes over the whole raw stream, and transforms only the samples that it
    keeps. For data that is too large for that, see `from_shards`.

    Args:
        iterable: Anything that can be iterated again and again, or a function that returns an iterator. A WebDataset, a
            Hugging Face ``IterableDataset`` and a pandas, polars or pyarrow table work as they are. One that splits
            itself by ``get_worker_info()`` needs no change.
        transform: A function that runs on each kept sample, with the global generators seeded by the sample's position.
            Put decoding and augmentation here.
        shuffle_buffer: The number of samples that each reader holds for shuffling. With 0, and in evaluation, nothing
            is shuffled.
        steps_per_epoch: The number of global batches in an epoch, for training only. Each epoch continues where the
            last stopped, and a stream that ends starts again. Without it an epoch is one pass, and the loader has no
            length.
        rebalance: The wanted class shares, as a `Rebalance`. It is for training only.
        presplit: Whether the iterable already yields only this rank's share. The global batches then depend on the
            device count. It may split itself among the workers too, by ``get_worker_info()``.
        on_exhausted: What to do when some ranks of a presplit stream run out first, in an epoch of one pass.
            ``"share"`` has the others make batches for them, so that every sample comes once. ``"stop"`` ends the epoch
            on all ranks. ``"repeat"`` starts their shares again until the others are through.

    Raises:
        TypeError: If ``iterable`` can be read only once, as a generator object can, or is a string, path, dict, set,
            DataLoader or source.
        ValueError: From the loader, if the stream is empty.
        StreamError: From the loader, on every rank, if the iterable or ``transform`` raises an exception.
        RankMismatchError: From the loader, if readers get different samples from a stream that is not presplit.

    Examples:
        >>> from lightning_distpart import PartitionedLoader, Stream
        >>> def lines():
        ...     yield from ["1", "2", "3", "4", "5", "6"]
        >>> [batch.tolist() for batch in PartitionedLoader(Stream(lines, transform=int), batch_size=2)]
        [[1, 2], [3, 4], [5, 6]]

        With ``steps_per_epoch``, the next epoch continues the stream:

        >>> loader = PartitionedLoader(Stream(lines, transform=int, steps_per_epoch=2), batch_size=2)
        >>> [[batch.tolist() for batch in loader] for epoch in range(2)]
        [[[1, 2], [3, 4]], [[5, 6], [1, 2]]]
    """

    def __init__(
        self,
        iterable: Iterable[Sample] | Callable[[], Iterable[Sample]],
        *,
        transform: Callable[[Sample], Sample] | None = None,
        shuffle_buffer: int = 0,
        steps_per_epoch: int | None = None,
        rebalance: Rebalance | None = None,
        presplit: bool = False,
        on_exhausted: OnExhausted = "share",
    ) -> None:
        _require_repeatable(iterable)
        if not (rebalance is None or isinstance(rebalance, Rebalance)):
            raise TypeError(f"rebalance must be a Rebalance(label, proportions), not {rebalance!r}.")
        options = StreamOptions(
            None if transform is None else function("transform", transform),
            whole_number("shuffle_buffer", shuffle_buffer, minimum=0),
            None if steps_per_epoch is None else epoch_length("steps_per_epoch", steps_per_epoch, MOST_STEPS),
            rebalance,
            one_of("on_exhausted", on_exhausted, ("share", "stop", "repeat")),
        )
        kind = PresplitStream if flag("presplit", presplit) else PlainStream
        self._kind = kind(iterable, options)

    @classmethod
    def from_shards(
        cls,
        shards: Any,
        read: Callable[[Any], Iterable[Sample]] | None = None,
        *,
        sizes: Weights | Literal["count"] | None = None,
        transform: Callable[[Sample], Sample] | None = None,
        shuffle_buffer: int = 0,
        steps_per_epoch: int | None = None,
        rebalance: Rebalance | None = None,
        on_exhausted: OnExhausted = "share",
        open_shards: int | None = None,
    ) -> "Stream":
        """Return a stream over shards, such as files, in which each reader opens only its own.

        Shards are reassigned to the readers for each pass, so that each is read once. Without virtual devices, the
        batches therefore depend on the numbers of devices and workers. A resume opens no finished shard.

        Args:
            shards: A list that is the same on all ranks, such as sorted paths; or a Hugging Face ``IterableDataset``.
            read: A function that takes one shard and yields its samples, in the same order each time. For a Hugging
                Face dataset, leave it out.
            sizes: Each shard's number of samples, or ``"count"`` to count them at the start. With them, ranks get equal
                shares and the loader has a length.
            transform: A function that runs on each kept sample, with the global generators seeded by the sample's
                position. Put decoding and augmentation here.
            shuffle_buffer: The number of samples that each reader holds for shuffling. Evaluation ignores it.
            steps_per_epoch: The number of global batches in an epoch, for training only. Each epoch continues where the
                last stopped, and a stream that ends starts again.
            rebalance: The wanted class shares, as a `Rebalance`. Each shard must hold all the classes. It is for
                training only, and cannot be combined with ``sizes``.
            on_exhausted: What to do when some ranks run out first, in an epoch of one pass. ``"share"`` has the others
                make batches for them, so that every sample comes once. ``"stop"`` ends the epoch on all ranks.
                ``"repeat"`` starts their shares again until the others are through.
            open_shards: The most shards that one batch mixes. Each reader has so many open at once. The default is 4
                with a ``shuffle_buffer``, and else 1.

        Returns:
            A `Stream`.

        Raises:
            TypeError: If ``shards`` is a string, set, dict or table in place of a list. Also if ``read`` is missing, or
                is given for a Hugging Face dataset.
            ValueError: If there are no shards, or ``sizes`` does not fit them or is given with ``rebalance``.
            StreamError: From the loader, on every rank, if ``read`` or ``transform`` raises an exception, or a size is
                wrong.

        Examples:
            >>> from lightning_distpart import PartitionedLoader, Stream
            >>> def read(shard):  # usually it opens a file
            ...     yield from (f"{shard}{record}" for record in range(2))
            >>> loader = PartitionedLoader(Stream.from_shards(["a", "b", "c"], read, sizes="count"), batch_size=2)
            >>> len(loader), sorted(sample for batch in loader for sample in batch)
            (3, ['a0', 'a1', 'b0', 'b1', 'c0', 'c1'])
        """
        if is_hugging_face_stream(shards):
            if read is not None:
                raise TypeError("A Hugging Face dataset reads its own shards. Leave read out, or use transform=.")
            read = HuggingFaceShards(shards)
            shards = range(read.num_shards)
        if is_table(shards):
            raise TypeError(
                f"shards is a {type(shards).__name__}, but must be a list. For the table's rows as samples, use "
                "Stream(table); for a column of paths, pass that column as a list."
            )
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
        read, shards = function("read", read), list(shards)
        if not shards:
            raise ValueError("shards is empty. Check the pattern or the folder that they were listed from.")
        if sizes is not None and rebalance is not None:
            raise ValueError("rebalance changes the shards' sizes. Leave sizes out, and use steps_per_epoch.")
        if isinstance(sizes, str) and sizes != "count":
            raise ValueError(f'sizes must be a number for each shard, or "count", not {sizes!r}.')
        if not (sizes is None or isinstance(sizes, str)):
            sizes = as_counts("sizes", sizes, len(shards), each="shard")
        if open_shards is not None:
            open_shards = whole_number("open_shards", open_shards, minimum=1)
        stream._kind = ShardedStream(shards, read, sizes, stream._kind.options, open_shards)
        return stream

    @property
    def dataset(self) -> Any:
        """The iterable that was given, or for shards the function that reads one."""
        return self._kind.dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._kind.dataset = dataset

    def __repr__(self) -> str:
        kind, options = self._kind, self._kind.options
        text = source_repr(
            self,
            f"<{kind.num_shards} shards>" if kind.num_shards else f"<{type(kind.dataset).__name__}>",
            samples=None if kind.grouping else self._facts().size,
            shuffle_buffer=options.shuffle_buffer or None,
            steps_per_epoch=options.steps_per_epoch,
            presplit=kind.presplit or None,
        )
        return text if kind.grouping is None else source_repr(kind.grouping.name, text, **kind.grouping.options())

    def _with(self, kind: PlainStream) -> "Stream":
        stream = copy.copy(self)
        stream._kind = kind
        return stream

    def _grouped_by(self, grouping: Grouping) -> "Stream":
        """Return a stream of this one's rows or batches."""
        return self._with(self._kind.grouped_by(grouping))

    def _facts(self) -> Facts:
        kind, options = self._kind, self._kind.options
        not_for_evaluation = None
        if options.rebalance is not None:
            not_for_evaluation = "A rebalanced Stream draws at random"
        elif options.steps_per_epoch is not None:
            not_for_evaluation = "A Stream with steps_per_epoch is cut short or repeated"
        facts = Facts(
            type(self).__name__,
            None if kind.sizes is None else int(kind.sizes.sum()),
            streamed=True,
            is_uncounted=kind.is_uncounted,
            repeats=not_for_evaluation is not None,
            slices_global_batches=not kind.is_split(training=True),
            own_share=kind.is_split(training=True),
            presplit=kind.presplit,
            not_for_evaluation=not_for_evaluation,
            not_mixable="a presplit stream" if kind.presplit else None,
            label=None if options.rebalance is None else options.rebalance._label,
        )
        return (
            facts if kind.grouping is None else kind.grouping.facts(facts._replace(name=kind.grouping.name, label=None))
        )

    def _identity(self) -> Identity:
        return self._kind.identity()

    def _agreement(self) -> Identity:
        return self._kind.agreement()

    def _shard_lists(self) -> dict[str, dict[str, str]]:
        listed = self._kind.shard_list()
        return {} if listed is None else {"": listed.to_dict()}

    def _reordered_since_version_1(self) -> bool:
        return reordered_since_version_1(self._kind.dataset) or bool(find_generators(self._kind.dataset))

    def _plan(self, context: Context) -> Plan:
        # Without virtual devices, a mixture by sample must not depend on the number of readers.
        is_virtual = context.placement.virtual_devices is not None and not context.placement.stands_for_real
        is_split = self._kind.is_split(training=context.training) and (is_virtual or not context.in_shared_batches)
        return (SplitPlan if is_split else WholePlan)(self, context, self._kind)

    def _watched(self, collate: Collate) -> Collate:
        return collate if self._kind.grouping is None else self._kind.grouping.watched(collate)

    def _for_peek(self) -> Source:
        return self._with(self._kind.for_peek())

    def _without_data(self) -> Source:
        # Rows and batches depend on what the transform gives.
        return self if self._kind.grouping else self._with(self._kind.with_options(transform=None))


def _require_repeatable(iterable: object) -> None:
    kind = type(iterable).__name__
    if isinstance(iterable, DataLoader | AnySource):
        raise TypeError(f"Expected an iterable of samples, but got a {kind}. Pass its .dataset.")
    if is_read_once(iterable) or (isinstance(iterable, Iterator) and not isinstance(iterable, IterableDataset)):
        raise TypeError(
            f"A {kind} object can be read only once, but each reader and each epoch reads the stream anew. "
            "Pass the function that makes it, as in Stream(lambda: open(path))."
        )
    if isinstance(iterable, str | bytes | os.PathLike | Mapping | Set):
        raise TypeError(f"A {kind} is not a stream of samples. Pass a function that yields them in a fixed order.")
    if is_table(iterable):
        rows_of(iterable)  # which refuses an unknown kind now, not in a worker
    elif not (isinstance(iterable, Iterable) or callable(iterable)):
        raise TypeError(f"Expected an iterable, or a function that returns one, but got {kind}.")
