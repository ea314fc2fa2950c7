"""`preview`, and what it returns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from heapq import nlargest
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lightning_distpart.arguments import whole_number
from lightning_distpart.display import (
    BLUE,
    GREY,
    MOST_GROUPS,
    ORANGE,
    Table,
    Tabular,
    compare_shares,
    panels,
    percent,
    stack,
)
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.previewing.counting import shares_in_the_data, traits_of
from lightning_distpart.previewing.runs import EpochPreview, RandomAccessRun, SimulatedRun
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.indexed import EpochPlan

_MOST_EPOCHS = 6
_MOST_SAMPLES = 10**7
_MOST_OF_AN_ENDLESS_EPOCH = 10**4


def preview(
    source: Any,
    *,
    world_size: int,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    virtual_devices: int | None = None,
    epochs: int = 1,
    seed: int = 0,
    drop_last: bool = True,
    num_workers: int = 0,
    max_bad_samples: int = 0,
    labels: Any = None,
    lengths: Any = None,
    max_samples: int = _MOST_SAMPLES,
) -> "Preview":
    """Work out what each rank of a run would train on, without starting the run.

    Use it to check a cluster's batches on a laptop, or to find the samples of one batch afterwards. It starts no
    process, and loads no sample of an indexed dataset. A stream is read. Evaluation is not previewed.

    The limits are 10^6 epochs and 2^20 ranks, or 2^14 for shards and `Scattered`, whose ranks are all simulated. A
    stream's ``transform`` runs only if lengths are needed. `Scattered` calls its ``load``. Of a DataModule with several
    training sources, preview one at a time.

    Args:
        source: A source or a bare dataset, as you would give it for training. Or a `PartitionedDataModule`, which
            brings its own batch size, seed and other options. Its ``setup`` is called if it has no ``train`` yet.
        world_size: The run's number of data-parallel ranks.
        batch_size: The samples in each device's batch. Give this or ``global_batch_size``. `Bucketed` needs neither.
        global_batch_size: The samples in the batches of all ranks together.
        virtual_devices: The run's virtual devices. A rank's part of a global batch is then the batches of its virtual
            devices, joined.
        epochs: How many epochs to count.
        seed: The run's seed. Note that a DataModule's defaults to the one given to ``seed_everything``.
        drop_last: Whether the run leaves out the samples that do not fill a last global batch.
        num_workers: The run's workers on each rank. Only the assignment of shards depends on it.
        max_bad_samples: The run's limit. It matters for a stream whose samples must be decoded, as for packing.
        labels: Each sample's class, for counting class shares. For a stream, a function of a raw sample. A source that
            has its own, such as `Balanced`, needs none.
        lengths: Each sample's length, for counting padding. For a stream, a function of a raw sample. A source that has
            its own, such as `Bucketed`, needs none.
        max_samples: The most draws of an epoch to go through. A note says when it cuts a count short. Of an endless
            epoch, the default takes 10,000.

    Returns:
        A `Preview`. Print it, plot it, read the counts in its ``epochs``, or ask for the ``samples`` of any batch.

    Raises:
        TypeError: If ``source`` is neither a source nor a dataset, or a stream's ``labels`` or ``lengths`` is not a
            function.
        ValueError: For a presplit stream, or for settings that the run would refuse, such as a ``global_batch_size``
            that the ranks do not divide. Also if ``labels`` or ``lengths`` do not fit the data, or are given for a
            `MultiTask` or `Packed`.

    Examples:
        >>> from lightning_distpart import preview
        >>> plan = preview(range(10**9), world_size=512, global_batch_size=4096)
        >>> plan.epochs[0].steps, plan.epochs[0].dropped, len(plan.samples(step=1234, rank=3))
        (244140, 2560, 8)
    """
    if hasattr(source, "_for_preview"):
        if (
            batch_size
            or global_batch_size
            or virtual_devices
            or seed
            or num_workers
            or max_bad_samples
            or not drop_last
        ):
            raise TypeError("A DataModule brings its own batch size, seed and other options. Set them on it.")
        source, options = source._for_preview()
        rest: dict[str, Any] = {"epochs": epochs, "labels": labels, "lengths": lengths, "max_samples": max_samples}
        return preview(source, world_size=world_size, **options, **rest)
    if isinstance(source, Mapping) and 0 not in source:
        raise TypeError("preview takes one source. Call it for each of a dict's.")
    source = as_source(source)._for_peek()
    facts = source._facts()
    if facts.presplit:
        raise ValueError("A presplit stream takes its share from the real rank, so it cannot be previewed. Audit it.")
    # Each epoch, rank and worker takes time and memory, and a rank that reads a share of its own takes much more.
    epochs = whole_number("epochs", epochs, minimum=1, maximum=10**6)
    world_size = whole_number("world_size", world_size, minimum=1, maximum=2**14 if facts.own_share else 2**20)
    max_samples = whole_number("max_samples", max_samples, minimum=1)
    # A real loader refuses what the run would refuse.
    plan = PartitionedLoader(
        source,
        rank=0,
        world_size=world_size,
        batch_size=batch_size,
        global_batch_size=global_batch_size,
        virtual_devices=virtual_devices,
        seed=seed,
        drop_last=drop_last,
        max_bad_samples=max_bad_samples,
        num_workers=whole_number("num_workers", num_workers, minimum=0, maximum=2**12),
    ).sampler.plan
    if plan.is_endless() and max_samples == _MOST_SAMPLES:
        max_samples = _MOST_OF_AN_ENDLESS_EPOCH
    run = RandomAccessRun(plan) if isinstance(plan, EpochPlan) else SimulatedRun(source, plan.context)
    traits = traits_of(run.source, labels, lengths)
    counts = list(run.epochs(epochs, traits, max_samples))
    if virtual_devices:  # the run has counted each of them as a rank
        counts = [
            replace(epoch, samples_by_rank=[sum(epoch.samples_by_rank[rank::world_size]) for rank in range(world_size)])
            for epoch in counts
        ]
    return Preview(run, counts, "task" if facts.tasks else "class", shares_in_the_data(run.source, traits))


class Preview(Tabular):
    """What `preview` returns: the counts of each epoch, and the samples of any batch.

    It prints as a table, renders in a notebook and plots. Get one from `preview`, not from this class.

    Attributes:
        epochs: An `EpochPreview` for each epoch, with counts such as ``steps``, ``samples``, ``unique``, ``repeated``,
            ``dropped`` and ``shares``.

    Examples:
        >>> from lightning_distpart import preview
        >>> print(preview(range(103), world_size=4, batch_size=5))  # doctest: +ELLIPSIS
        epoch  steps  samples  for each rank  unique  repeated  dropped
        0      5      100      25             100     0         3
        ...
    """

    def __init__(
        self, run: RandomAccessRun | SimulatedRun, epochs: list[EpochPreview], group: str, in_the_data: dict[Any, float]
    ) -> None:
        self.epochs = epochs
        self._run = run
        self._group = group
        self._in_the_data = in_the_data

    def samples(self, step: int, rank: int | None = None, *, epoch: int | None = None) -> list[Any]:
        """Return the samples of one rank's batch, or of the global batch, at any point of the run.

        Args:
            step: The batch's number, counting from 0 over the whole run, or within ``epoch`` if that is given. Without
                gradient accumulation, the first is ``trainer.global_step`` and the second is ``batch_idx``.
            rank: The rank whose batch you want. With None, the result is the global batch.
            epoch: The epoch in which ``step`` counts.

        Returns:
            A list of indices of the dataset, of a graph's seed nodes, or of a stream's raw samples. A packed row
                is a list of its documents, as in `sample_ids`. Those of a `MultiTask` are paired with their task.

        Raises:
            ValueError: If there is no such rank, or ``epoch`` has no such step.

        Examples:
            >>> from lightning_distpart import Uniform, preview
            >>> plan = preview(Uniform(range(8), shuffle=False), world_size=2, batch_size=2)
            >>> plan.samples(1), plan.samples(1, rank=0)
            ([4, 5, 6, 7], [4, 5])
        """
        world_size = len(self.epochs[0].samples_by_rank)
        if rank is not None and whole_number("rank", rank, minimum=0) >= world_size:
            raise ValueError(f"rank={rank} does not exist with world_size={world_size}. Ranks count from 0.")
        epoch = None if epoch is None else whole_number("epoch", epoch, minimum=0)
        samples, sizes, _ = self._run.step(whole_number("step", step, minimum=0), epoch)
        if rank is None:
            return samples
        batches = list(pairwise(accumulate(sizes, initial=0)))[rank::world_size]
        return [sample for start, stop in batches for sample in samples[start:stop]]

    def plot(self) -> tuple[Any, list[Any]]:
        """Plot the samples of each rank and epoch, and where they are known, the shares and the padding.

        Returns:
            A matplotlib figure and a list of its axes.

        Raises:
            ImportError: If matplotlib is not installed. The ``plot`` extra installs it.
        """
        epochs = self.epochs
        drawn = self._mean_shares()
        padded = epochs[0].padding is not None
        figure, axes = panels(2 + bool(drawn) + padded)
        stack(axes[0], "Samples for each rank in epoch 0", "rank", {("samples", BLUE): epochs[0].samples_by_rank})
        layers = {("drawn", BLUE): [epoch.samples for epoch in epochs]}
        if epochs[0].unique is not None:
            layers = {("unique", BLUE): [epoch.unique or 0 for epoch in epochs]}
            layers["repeated", ORANGE] = [epoch.repeated or 0 for epoch in epochs]
        layers["dropped", GREY] = [epoch.dropped or 0 for epoch in epochs]
        stack(axes[1], "Samples over all ranks", "epoch", layers)
        if drawn:
            label = "drawn" if len(epochs) == 1 else f"drawn, mean of {len(epochs)} epochs"
            compare_shares(axes[2], f"Share of each {self._group}", {"in the data": self._in_the_data, label: drawn})
        if padded:
            waste = 100 * np.array([epoch.padding or 0 for epoch in epochs], dtype=np.float64)
            tokens = {("real", BLUE): 100 - waste, ("padding", ORANGE): waste}
            stack(axes[-1], "Tokens in the batches, %", "epoch", tokens)
        if self._run.cut:
            figure.supxlabel(self._run.cut, fontsize="medium")
        return figure, axes

    def _tables(self) -> list[Table]:
        epochs = self.epochs
        counts: Table = [("epoch", "steps", "samples", "for each rank", "unique", "repeated", "dropped", "padding")]
        counts += map(_row, epochs)
        if epochs[0].padding is None:
            counts = [row[:-1] for row in counts]
        if len(epochs) > _MOST_EPOCHS:
            epochs = [*epochs[: _MOST_EPOCHS - 1], epochs[-1]]
        columns = {"in the data": self._in_the_data} | {f"epoch {epoch.epoch}": epoch.shares for epoch in epochs}
        if epochs[0].token_shares:
            columns |= {"packed rows in epoch 0": epochs[0].row_shares, "their tokens": epochs[0].token_shares}
        names = list(self._mean_shares())
        groups = [(str(name), [name]) for name in names[:MOST_GROUPS]]
        if others := names[MOST_GROUPS:]:
            groups.append((f"{len(others):,} more", others))
        shares: Table = [(self._group, *columns)]
        for label, members in groups:
            totals = (sum(column.get(name, 0) for name in members) if column else None for column in columns.values())
            shares.append((label, *map(percent, totals)))
        return [counts, shares]

    def _notes(self) -> list[str]:
        shards = self.epochs[0].shards_in_a_batch
        mixing = shards and f"Shards in a typical batch: {shards}. open_shards sets how many a batch can mix."
        return [note for note in (self._run.cut, mixing, *self._run.notes) if note]

    def _mean_shares(self) -> dict[Any, float]:
        """Return each class's or task's mean share over the epochs.

        Only the first few are shown, so those are the rarest and the largest, in the data or in the draws.
        """
        totals: Counter[Any] = Counter()
        for epoch in self.epochs:
            totals.update(epoch.shares)
        means = {name: total / len(self.epochs) for name, total in totals.items()}
        both = {name: (mean, self._in_the_data.get(name, mean)) for name, mean in means.items()}
        half = MOST_GROUPS // 2
        rising = sorted(means, key=lambda name: min(both[name]))
        shown = {*rising[:half], *nlargest(half, rising[half:], key=lambda name: max(both[name]))}
        return dict(sorted(means.items(), key=lambda item: item[0] not in shown))


def _row(epoch: EpochPreview) -> Sequence[object]:
    each = " to ".join(map(_count, sorted({min(epoch.samples_by_rank), max(epoch.samples_by_rank)})))
    totals = map(_count, (epoch.unique, epoch.repeated, epoch.dropped))
    return epoch.epoch, _count(epoch.steps), _count(epoch.samples), each, *totals, percent(epoch.padding)


def _count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"
