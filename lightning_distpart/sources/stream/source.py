"""`Stream`, the public face of all three kinds of stream.

It checks the user's arguments and keeps them in a `StreamKind`. How they are read is up to its plan, in `plans.py`.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from itertools import accumulate, pairwise
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from lightning_distpart.arguments import MOST_STEPS, epoch_length, flag, function, one_of, whole_number
from lightning_distpart.core.plan import Context, Plan
from lightning_distpart.core.source import AnySource, Facts, Identity, Source, source_repr
from lightning_distpart.data import Sample
from lightning_distpart.data.copies import copy_with
from lightning_distpart.data.tables import is_read_once, is_table, rows_of
from lightning_distpart.seeding.own_generators import find_generators
from lightning_distpart.sources.columns import Weights, as_counts
from lightning_distpart.sources.libraries import is_hugging_face_stream, is_repeatable
from lightning_distpart.sources.libraries.chunked import Chunks, is_chunked
from lightning_distpart.sources.libraries.files import FORMATS, Decoding, Files, find_files
from lightning_distpart.sources.libraries.hugging_face_shards import HuggingFaceShards
from lightning_distpart.sources.rebalance import Rebalance
from lightning_distpart.sources.stream.kinds import OnExhausted, StreamKind
from lightning_distpart.sources.stream.plans import SplitPlan, WholePlan
from lightning_distpart.sources.windows import WindowGrouping

_MOST_SHARDS = 10**7  # each rank lists them, and a checkpoint names them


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

    _made_by: dict[str, Any] | None = None
    """The arguments of `from_files`."""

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
        if not isinstance(rebalance, Rebalance | None):
            raise TypeError(f"rebalance must be a Rebalance(label, proportions), not {rebalance!r}.")
        if steps_per_epoch is not None:
            steps_per_epoch = epoch_length("steps_per_epoch", steps_per_epoch, MOST_STEPS)
        self._kind = StreamKind(
            dataset=iterable,
            transform=None if transform is None else function("transform", transform),
            shuffle_buffer=whole_number("shuffle_buffer", shuffle_buffer, minimum=0),
            steps_per_epoch=steps_per_epoch,
            rebalance=rebalance,
            on_exhausted=one_of("on_exhausted", on_exhausted, ("share", "stop", "repeat")),
            presplit=flag("presplit", presplit),
        )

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

        A shard is recognised by its value, such as a path, a tuple or a number. If it is unclear at a resume which is
        which, as when files have both moved and changed, the stream starts again, with a warning. With fewer shards
        than readers, they are shared by sample. With ``sizes``, they are cut where one rank's share ends.

        Outside a Trainer, shards need a process group, unless they have ``sizes`` and are not saved inside an epoch.

        Args:
            shards: A list that is the same on all ranks, such as sorted paths. Or a Hugging Face ``IterableDataset``,
                or the ``StreamingDataset`` of litdata or Mosaic Streaming.
            read: A function that takes one shard and yields its samples, in the same order each time. For a library's
                dataset, leave it out.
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
        if (is_hugging_face_stream(shards) or is_chunked(shards)) and read is not None:
            raise TypeError(f"A {type(shards).__name__} reads its own shards. Leave read out, or use transform=.")
        if is_hugging_face_stream(shards):
            read = HuggingFaceShards(shards)
            shards = range(read.num_shards)
        elif is_chunked(shards):
            read = Chunks(shards)
            shards = list(pairwise(accumulate(read.sizes(), initial=0)))
        is_unfit = is_table(shards) or isinstance(shards, str | bytes | Set | Mapping | IterableDataset)
        if is_unfit or not isinstance(shards, Iterable):
            raise TypeError(
                f"shards must be a list in a fixed order, not a {type(shards).__name__}. Use sorted(glob(pattern)); "
                "for a table's column of paths, pass that column as a list."
            )
        stream = cls(
            (),
            transform=transform,
            shuffle_buffer=shuffle_buffer,
            steps_per_epoch=steps_per_epoch,
            rebalance=rebalance,
            on_exhausted=on_exhausted,
        )
        kind = stream._kind
        kind.dataset = function("read, which yields one shard's samples,", read)
        if isinstance(shards, Sized) and len(shards) > _MOST_SHARDS:
            raise ValueError(f"Got {len(shards):,} shards, and the limit is {_MOST_SHARDS:,}. Put more into each.")
        kind.shards = list(shards)
        if not kind.shards:
            raise ValueError("shards is empty. Check the pattern or the folder that they were listed from.")
        if sizes is not None and rebalance:
            raise ValueError("rebalance changes the shards' sizes. Leave sizes out, and use steps_per_epoch.")
        if isinstance(sizes, str):
            if sizes != "count":
                raise ValueError(f'sizes must be a number for each shard, or "count", not {sizes!r}.')
            kind.is_uncounted = True
        elif sizes is not None:
            kind.sizes = as_counts("sizes", sizes, kind.num_shards, each="shard")
        if isinstance(read, Chunks):
            stream._tell_sizes(read.sizes())
        if open_shards is not None:
            kind.open_shards = whole_number("open_shards", open_shards, minimum=1)
        return stream

    @classmethod
    def from_files(
        cls,
        pattern: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        format: Literal["jsonl", "parquet", "text"] | None = None,
        columns: list[str] | None = None,
        sizes: Weights | Literal["count"] | None = None,
        transform: Callable[[Sample], Sample] | None = None,
        shuffle_buffer: int = 0,
        steps_per_epoch: int | None = None,
        rebalance: Rebalance | None = None,
        on_exhausted: OnExhausted = "share",
        open_shards: int | None = None,
    ) -> "Stream":
        """Return a stream over JSON Lines, Parquet or text files, which may be compressed.

        A sample is a line's JSON value, a row as a dict, or a line of text without its ending. Blank lines are left
        out. Each file is a shard, and so is each row group of a Parquet file. See `from_shards`.

        Args:
            pattern: A file, a folder, a glob or a list of those, local or as fsspec URLs. The files are sorted, and
                each is read once. Names that begin with a dot or an underscore are left out, unless they are given.
            format: The format of all files. By default each one's extension tells it: ``.jsonl``, ``.ndjson``,
                ``.json``, ``.parquet`` or ``.txt``, before any such as ``.gz``.
            columns: The fields to keep of each sample. The default is all.
            sizes: As for `from_shards`. Parquet files tell theirs.
            transform: A function that runs on each kept sample, with the global generators seeded by its position.
            shuffle_buffer: As for `from_shards`.
            steps_per_epoch: As for `from_shards`.
            rebalance: As for `from_shards`.
            on_exhausted: As for `from_shards`.
            open_shards: As for `from_shards`.

        Returns:
            A `Stream`.

        Raises:
            FileNotFoundError: If a pattern matches no file.
            ValueError: If a file's extension is unknown, or it cannot have the ``columns``.
            ImportError: For Parquet, if pyarrow is not installed. The ``parquet`` extra installs it.
            StreamError: From the loader, for a bad line, which it names. Those count under ``max_bad_samples``.

        Examples:
            >>> import pathlib, tempfile
            >>> from lightning_distpart import PartitionedLoader, Stream
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     _ = pathlib.Path(folder, "a.jsonl").write_text('{"text": "one", "id": 1}')
            ...     list(PartitionedLoader(Stream.from_files(folder, columns=["text"]), batch_size=1))
            [{'text': ['one']}]
        """
        one_of("format", format, (None, *dict.fromkeys(FORMATS.values())))
        if isinstance(columns, str):
            raise TypeError(f"columns must be a list of names, such as [{columns!r}].")
        paths = find_files([pattern] if isinstance(pattern, str | os.PathLike) else pattern)
        files = Files(format, None if columns is None else list(columns), decodes=rebalance is not None)
        shards, told_sizes = files.shards_and_sizes(paths)
        options: dict[str, Any] = {
            "sizes": sizes,
            "transform": transform,
            "shuffle_buffer": shuffle_buffer,
            "steps_per_epoch": steps_per_epoch,
            "rebalance": rebalance,
            "on_exhausted": on_exhausted,
            "open_shards": open_shards,
        }
        stream = cls.from_shards(shards, files, **options)
        stream._made_by = {
            "classmethod": "from_files",
            "pattern": paths,
            "format": format,
            "columns": columns,
            **options,
        }
        if not files.decodes:
            stream._kind.transform = Decoding(files, transform)
            stream._tell_sizes(told_sizes)
        return stream

    def _tell_sizes(self, sizes: list[int] | None) -> None:
        """Take the sizes that the data tells, unless the user has said how to get them."""
        kind = self._kind
        if sizes and any(sizes) and kind.sizes is None and not (kind.is_uncounted or kind.rebalance):
            kind.sizes = as_counts("sizes", sizes, kind.num_shards, each="shard")
            kind.has_told_sizes = True

    @property
    def dataset(self) -> Any:
        """The iterable that was given, or for shards the function that reads one."""
        return self._kind.dataset

    def __repr__(self) -> str:
        kind = self._kind
        text = source_repr(
            self,
            f"<{kind.num_shards} shards>" if kind.num_shards else f"<{type(kind.dataset).__name__}>",
            samples=None if kind.grouping else self._facts().size,
            shuffle_buffer=kind.shuffle_buffer or None,
            steps_per_epoch=kind.steps_per_epoch,
            presplit=kind.presplit or None,
        )
        return source_repr(kind.grouping.name, text, **kind.grouping.options()) if kind.grouping else text

    def _arguments(self) -> dict[str, Any]:
        kind = self._kind
        if kind.grouping or kind.restarts_if_changed:  # no constructor makes those of Packed or the Strategy
            return {}
        if self._made_by:
            return self._made_by
        names = ("transform", "shuffle_buffer", "steps_per_epoch", "rebalance", "on_exhausted")
        options = {name: getattr(kind, name) for name in names}
        if not kind.shards:
            return {"iterable": kind.dataset, "presplit": kind.presplit, **options}
        data = {"shards": kind.shards, "read": kind.dataset}
        if isinstance(kind.dataset, HuggingFaceShards | Chunks):
            data = {"shards": kind.dataset.dataset}
        sizes = "count" if kind.is_uncounted else kind.given_sizes
        return {"classmethod": "from_shards", "sizes": sizes, "open_shards": kind.open_shards, **data, **options}

    def _with(self, **fields: Any) -> "Stream":
        """Return a copy with other values in these fields of its kind."""
        return copy_with(self, _kind=self._kind.changed(**fields))

    def _grouped_by(self, grouping: WindowGrouping) -> "Stream":
        """Return a stream of this one's rows or batches. If the user gave sizes, these are counted too."""
        kind = self._kind
        counts = kind.is_uncounted or kind.given_sizes is not None
        return self._with(
            grouping=grouping,
            makes_batches=grouping.makes_batches,
            sample_sizes=kind.sizes,
            sizes=None,
            is_uncounted=counts,
            has_fixed_windows=counts,
        )

    def _facts(self) -> Facts:
        kind = self._kind
        repeats = bool(kind.rebalance or kind.steps_per_epoch)
        is_split = kind.is_split(training=True)
        facts = Facts(
            type(self).__name__,
            None if kind.sizes is None else int(kind.sizes.sum()),
            streamed=True,
            is_uncounted=kind.is_uncounted,
            repeats=repeats,
            slices_global_batches=not is_split,
            own_share=is_split,
            presplit=kind.presplit,
            not_for_evaluation="A Stream with rebalance or steps_per_epoch leaves samples out or repeats them"
            if repeats
            else None,
            not_mixable="a presplit stream" if kind.presplit else None,
            label=kind.rebalance._label if kind.rebalance else None,
        )
        return kind.grouping.facts(facts._replace(name=kind.grouping.name, label=None)) if kind.grouping else facts

    def _identity(self) -> Identity:
        return self._kind.identity()

    def _agreement(self) -> Identity:
        return self._kind.agreement()

    def _shard_lists(self) -> dict[str, dict[str, str]]:
        listed = self._kind.shard_list
        return {"": listed.to_dict()} if listed else {}

    def _reordered_since_version_1(self) -> bool:
        return is_repeatable(self.dataset) or bool(find_generators(self.dataset))

    def _plan(self, context: Context) -> Plan:
        # Without virtual devices, a mixture by sample must not depend on the number of readers.
        is_virtual = context.placement.virtual_devices is not None and not context.placement.stands_for_real
        is_split = self._kind.is_split(training=context.training) and (is_virtual or not context.in_shared_batches)
        return (SplitPlan if is_split else WholePlan)(self, context)

    def _for_peek(self) -> Source:
        return self._with(dataset=self._kind.private_dataset())

    def _without_data(self) -> Source:
        # Rows and batches depend on what the transform gives.
        kind = self._kind
        decoding = Decoding(kind.dataset) if isinstance(kind.transform, Decoding) else None
        return self if kind.grouping else self._with(transform=decoding)


def _require_repeatable(iterable: object) -> None:
    kind = type(iterable).__name__
    if is_read_once(iterable) or (isinstance(iterable, Iterator) and not isinstance(iterable, IterableDataset)):
        raise TypeError(
            f"A {kind} object can be read only once, but each reader and each epoch reads the stream anew. "
            "Pass the function that makes it, as in Stream(lambda: open(path))."
        )
    is_unfit = isinstance(iterable, DataLoader | AnySource | str | bytes | Mapping | Set)
    if is_table(iterable):
        rows_of(iterable)  # which refuses an unknown kind now, not in a worker
    elif is_unfit or not isinstance(iterable, Iterable | Callable):  # type: ignore[arg-type]
        raise TypeError(
            f"A {kind} is not a stream of samples. Pass an iterable or a function that yields them in a fixed order; "
            "for a loader or a source, its .dataset."
        )
