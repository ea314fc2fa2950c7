"""`Grouped`: batches that are built by a key.

`order.groups` arranges a pass into global batches. The two plans here give a rank its share of those, keep its place,
and say what is left out.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.arguments import whole_number
from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Context, Plan
from lightning_distpart.core.source import Classes, Facts, Identity
from lightning_distpart.core.state import START, Cursor, damaged, read_count, read_field
from lightning_distpart.data.fingerprint import digest
from lightning_distpart.order.draws import draws_of, in_whole_groups, with_repeats_apart
from lightning_distpart.order.groups import Batches, Shape, arrange, batch_sizes, evaluation_bounds
from lightning_distpart.order.keys import Ints, derive_key, int_range, stable_order
from lightning_distpart.order.steps import Layout, share
from lightning_distpart.order.substitutes import Substitutes, of_same_key
from lightning_distpart.sources.batcher import Batcher, dataset_and_order
from lightning_distpart.sources.columns import Data, Labels, as_keys
from lightning_distpart.sources.index_feed import IndexFeedPlan, PlannedBatch, saved_position

_BY_CHANCE = 5  # standard deviations


class Part(NamedTuple):
    """Some steps of a pass. After a resume with another global batch, the samples that are left make a new part."""

    shape: Shape
    steps: int


class Grouped(Batcher):
    """A source that builds batches by a key: one key in each global batch, or a few samples for each of several keys.

    Use one key in a batch to stack images of one resolution. Use ``per_group`` for metric learning or a contrastive
    loss. The batch size is the loader's. Groups are formed again in each epoch, and global batches are the same at any
    device count. The samples that fill no batch are as few as possible, are reported, and are chosen again in each
    epoch.

    With ``drop_last=True``, each key leaves out less than a global batch, or with ``per_group`` less than a group. With
    ``drop_last=False``, each key may have two short batches, or the last groups make one short step. Those depend on
    the device count. A step has at most one group of a key, so only a part of a very large key is used in each epoch.
    If the batch size has changed at a resume, the rest of the epoch is grouped again.

    Evaluation gives each sample once, key after key. Each rank plans the whole epoch, and keeps one index for each
    sample.

    Args:
        dataset: Anything with a length and the indices 0, 1, 2 and so on: a ``Dataset``, list, range, array or tensor.
            Or a `Uniform`, `Weighted`, `Balanced` or `CustomSource`, whose draws are then grouped. All batches are then
            full: each key's draws are rounded up or down to whole groups, at random, so that its share holds.
        keys: An int, string or tuple for each sample of the dataset, as a list, array, tensor or Series. A row of a
            two-dimensional array counts as a tuple.
        per_group: If given, each device's batch is made of runs of so many samples with one key, and a key comes once
            in a global batch. With 1, no two samples of a global batch share a key. It is for training only.

    Raises:
        TypeError: If ``dataset`` cannot be indexed by position, or the keys cannot be sorted.
        ValueError: If the keys are not one for each sample, or some are missing. The loader raises it if the keys
            cannot fill a batch, a key is too small ever to be trained on, or ``per_group`` does not divide a device's
            batch.

    Examples:
        >>> from lightning_distpart import Grouped, PartitionedLoader
        >>> source = Grouped(range(5), ["wide", "tall", "wide", "tall", "wide"])
        >>> [batch.tolist() for batch in PartitionedLoader(source, mode="eval", batch_size=4)]
        [[1, 3], [0, 2, 4]]

        Three people in a batch, with two samples each:

        >>> people = [n % 6 for n in range(24)]
        >>> batch = next(iter(PartitionedLoader(Grouped(people, people, per_group=2), batch_size=6)))
        >>> batch.unique(return_counts=True)[1].tolist()
        [2, 2, 2]
    """

    _KEPT = ("_keys",)

    def __init__(self, dataset: Data, keys: Labels, *, per_group: int | None = None) -> None:
        self._data = dataset
        dataset, self._drawn = dataset_and_order("Grouped", dataset)
        super().__init__(dataset)
        self._per_group = None if per_group is None else whole_number("per_group", per_group, minimum=1)
        self._keys, self._codes = as_keys(keys, self._size)
        self._counts = np.bincount(self._codes)
        self._digest = digest(self._codes)

    def __repr__(self) -> str:
        return self._repr_with(keys=len(self._keys), per_group=self._per_group)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"dataset": self._data, "keys": self._codes}

    def _identity(self) -> Identity:
        own: Identity = {"keys": self._digest, "per_group": self._per_group or "None"}
        return {"source": "Grouped", **self._selection, **own, **self._of_draws()}

    def _describe(self) -> Facts:
        facts = super()._describe()._replace(size=self._num_samples, not_mixable="Grouped")
        if self._drawn:  # a key's last group may repeat its draws
            facts = facts._replace(repeats=True, covers_dataset=False)
        if self._per_group is None:
            return facts
        reason = f"Grouped(per_group={self._per_group}) leaves out the samples that fit no batch"
        return facts._replace(not_for_evaluation=reason)

    def _classes(self) -> Classes:
        return super()._classes() or (self._keys, self._codes)

    def _substitutes(self) -> Substitutes:
        return partial(of_same_key, self._codes)

    def _plan(self, context: Context) -> Plan:
        return GroupedTraining(self, context) if context.training else GroupedEvaluation(self, context)

    @property
    def _num_samples(self) -> int:
        return self._drawn.num_samples if self._drawn else self._size

    def _batch_sizes(self, shape: Shape) -> Ints:
        if self._drawn:
            return np.full(max(self._num_samples // shape.size, 1), shape.size, dtype=np.int64)
        return batch_sizes(self._counts, shape)

    def _batches(self, seed: int, number: int, parts: tuple[Part, ...]) -> Batches:
        """Return the batches of a pass's last part, made of the samples that the earlier ones have left."""
        left = self._draws(seed, number, parts[0].shape) if self._drawn else int_range(self._size)
        for place, part in enumerate(parts):
            key = derive_key(seed, "groups", number, place)
            samples, bounds, _ = arrange(self._codes[left], part.shape, key, keeps_order=self._drawn is not None)
            batches = Batches(left[samples], bounds, len(left))
            left = np.delete(left, samples[: bounds[min(part.steps, len(bounds) - 1)]])
        return batches

    def _draws(self, seed: int, number: int, shape: Shape) -> Ints:
        """Return a pass's draws, rounded so that they fill its batches exactly."""
        assert self._drawn is not None
        draws = draws_of(self._drawn._order(seed, number), 0, self._num_samples)
        codes = self._codes[draws]
        counts = np.bincount(codes)
        size = shape.per_group or shape.size
        width = shape.size // size
        most = len(draws) / width
        if np.count_nonzero(counts) < width or counts.max() > most + _BY_CHANCE * most**0.5:
            raise ValueError(
                f"A global batch needs {width} different keys, but {self._drawn!r} has drawn the key "
                f"{self._keys[counts.argmax()]!r} in {counts.max() / len(draws):.0%} of its draws. Draw no key in more "
                f"than 1/{width}, as Balanced(dataset, keys) does, or use smaller batches."
            )
        batches = len(self._batch_sizes(shape))
        key = derive_key(seed, "whole groups", number)
        draws = draws[in_whole_groups(codes, batches, width, size, key)]
        # A sample that is paired with itself teaches nothing. An order of the user's own is left as it is.
        return with_repeats_apart(draws, self._codes[draws], size) if self._reweightable() else draws

    def _require_fit(self, layout: Layout, shape: Shape) -> None:
        """Refuse a layout for which there is no batch, and name the batch sizes for which there is."""
        per_group = self._per_group
        if per_group is None:
            if not len(self._batch_sizes(shape)):
                raise ValueError(
                    f"No key has samples for a global batch of {shape.size}. Use drop_last=False, or a global batch of "
                    f"at most {self._counts.min()}."
                )
            return
        usable = np.count_nonzero(self._counts >= (1 if self._drawn else per_group))
        most = usable // layout.world_size * per_group
        if layout.batch_size % per_group or layout.batch_size > most:
            raise ValueError(
                f"Each device's batch of {layout.batch_size} must be a multiple of per_group={per_group}, and at most "
                f"{most}: a key comes once in a global batch, and {usable} keys have samples for a group. Change the "
                "batch size, or use a smaller per_group or fewer devices."
            )


class Place(NamedTuple):
    """A pass, the parts of it that had other shapes, and the steps taken since."""

    number: int
    earlier: tuple[Part, ...] = ()
    steps: int = 0


_FIRST_PASS = Place(0)


class Leftovers(NamedTuple):
    """The samples that a pass leaves out and repeats, because they do not fit its batches."""

    dropped: int
    repeated: int


class GroupedTraining(IndexFeedPlan):
    """A step is one global batch, and a rank takes its share of the groups in it.

    Which samples are behind depends on the shape of the batches that they came in, so a location lists the shapes too.
    """

    source: Grouped

    def length(self) -> int | None:
        steps = self.steps_for_a_pass()
        return None if self.runs_on else steps

    def steps_for_a_pass(self) -> int:
        return len(self._sizes(_FIRST_PASS))

    def steps_left(self, cursor: Cursor) -> int | None:
        place = self._place(cursor)
        if self.runs_on:
            return None
        return 0 if cursor.ended else max(len(self._sizes(place)) - place.steps, 0)

    def why_uneven(self) -> None:
        return None

    def report_tail(self, cursor: Cursor, ledger: Ledger) -> None:
        leftovers = self.leftovers(self._place(cursor))
        ledger.count(dropped=leftovers.dropped, repeated=leftovers.repeated)
        self._explain(leftovers, "an epoch", ledger)

    def planned(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]:
        place = self._place(cursor)
        self._require_no_small_keys(ledger, has_begun=place != _FIRST_PASS)
        while self.runs_on:
            # A task's passes do not line up with the epochs, whose counts the ledger keeps.
            self._explain(self.leftovers(place), f"a pass of the task {self.context.task!r}", ledger)
            yield from self._rest_of_pass(place)
            place = Place(place.number + 1)
        yield from self._rest_of_pass(place)

    def _rest_of_pass(self, place: Place) -> Iterator[PlannedBatch]:
        layout = self.layout()
        shape = self._shape()
        unit = self.source._per_group or 1
        samples, bounds, available = self._batches(place)
        first_seed_id = (place.number << 32) + self.source._num_samples - available
        for step in range(place.steps, len(self._sizes(place))):
            start, stop = bounds[step : step + 2].tolist()
            units = (stop - start) // unit
            mine = share(layout, 0, units) or range(layout.rank % units, layout.rank % units + 1)
            slots = int_range(start + mine.start * unit, start + mine.stop * unit)
            parts = [_as_plain_values(part) for part in (*place.earlier, Part(shape, step + 1))]
            location = {"pass": place.number, "parts": parts}
            indices = samples[slots].tolist()
            yield PlannedBatch(indices, first_seed_id + slots, place.number, location, beside=samples[start:stop])

    def _shape(self) -> Shape:
        context = self.context
        drop_last = context.drop_last if context.task_tail is None else context.task_tail == "dropped"
        return Shape(self.layout().global_batch_size, self.source._per_group, drop_last)

    def _place(self, cursor: Cursor) -> Place:
        if cursor.location is None:
            return Place(self.first_pass(cursor))
        number = read_count(cursor.location, "pass") if self.runs_on else self.first_pass(cursor)
        parts = [_read_part(saved, self.source._per_group) for saved in read_field(cursor.location, "parts", list)]
        if not parts or parts[0].steps > len(self.source._batch_sizes(parts[0].shape)):
            raise damaged(f"a pass over {self.source!r} has no such place as {cursor.location['parts']}")
        if parts[-1].shape == self._shape():
            return Place(number, tuple(parts[:-1]), parts[-1].steps)
        return Place(number, tuple(parts))

    def _batches(self, place: Place) -> Batches:
        arguments = self.context.seed, place.number, (*place.earlier, Part(self._shape(), 0))
        return self.source._kept(arguments, partial(self.source._batches, *arguments))

    def _sizes(self, place: Place) -> Ints:
        """Return the sizes of the global batches that follow the earlier parts."""
        layout = self.layout()
        shape = self._shape()
        self.source._require_fit(layout, shape)
        sizes = np.diff(self._batches(place).bounds) if place.earlier else self.source._batch_sizes(shape)
        # A last step without a group for each rank is left out. A repeat would put a key into it twice.
        return sizes if shape.per_group is None else sizes[sizes >= shape.per_group * layout.world_size]

    def leftovers(self, place: Place = _FIRST_PASS) -> Leftovers:
        """Return what the rest of a pass leaves out and repeats."""
        sizes = self._sizes(place)
        available = self._batches(place).available if place.earlier else self.source._num_samples
        return Leftovers(max(available - int(sizes.sum()), 0), int(np.maximum(self.world_size - sizes, 0).sum()))

    def _explain(self, leftovers: Leftovers, when: str, ledger: Ledger) -> None:
        of_all = f"of its {self.source._num_samples} samples in {when}"
        if leftovers.dropped:
            ledger.say(
                f"Grouped leaves out {leftovers.dropped} {of_all}, which fill no global batch. Smaller batches or "
                "drop_last=False leave out fewer."
            )
        if leftovers.repeated:
            ledger.say(
                f"Grouped repeats {leftovers.repeated} {of_all}, where a key's batch has fewer samples than there are "
                "ranks. drop_last=True leaves short batches out."
            )

    def _require_no_small_keys(self, ledger: Ledger, *, has_begun: bool) -> None:
        """A run that an earlier release began with such keys is allowed to go on."""
        source = self.source
        shape = self._shape()
        needed = shape.per_group or (shape.size if shape.drop_last else 1)
        if source._drawn or not len(small := np.flatnonzero(source._counts < needed)):
            return
        line = (
            f"Grouped would never train on {source._counts[small].sum()} samples, because {len(small)} keys, such as "
            f"{source._keys[small[0]]!r}, have fewer than {needed} each. Use drop_last=False for batches of one key, "
            "or a smaller per_group, or leave those samples out with a Subset. Or pass Weighted(dataset, weights) for "
            "the dataset, whose draws fill each group with repeats."
        )
        if not has_begun:
            raise ValueError(line)
        ledger.warn(line)


def _as_plain_values(part: Part) -> dict[str, int]:
    return {"global_batch_size": part.shape.size, "drop_last": int(part.shape.drop_last), "steps": part.steps}


def _read_part(saved: object, per_group: int | None) -> Part:
    size = read_count(saved, "global_batch_size")
    if not size or size % (per_group or 1):
        raise damaged(f"a global batch of {size} cannot have been made with per_group={per_group}")
    return Part(Shape(size, per_group, bool(read_count(saved, "drop_last"))), read_count(saved, "steps"))


class GroupedEvaluation(IndexFeedPlan):
    """Each sample once, key after key. A position counts samples, so it holds on any layout.

    The ranks take batches of one key in turn. A key may have fewer samples than there are ranks, so a step can hold
    several keys.
    """

    source: Grouped

    def length(self) -> int | None:
        layout = self.layout()
        size = self.source._size
        if self.leaves_ranks_idle(size) and self.context.task is None:
            return None
        if size < layout.world_size:
            raise layout.too_few_to_evaluate(size)
        return super().length()

    def steps_left(self, cursor: Cursor) -> int:
        layout = self.layout()
        ends = self._bounds(cursor)[1:]
        return 0 if cursor.ended else len(ends[layout.rank :: layout.world_size])

    def why_uneven(self) -> str | None:
        batches = len(self._bounds(START)) - 1
        world_size = self.world_size
        if not batches % world_size:
            return None
        return (
            f"{batches} batches of one key cannot give {world_size} ranks equal step counts. Use larger batches and "
            "coarser keys, or sync"
        )

    def planned(self, cursor: Cursor, ledger: Ledger) -> Iterator[PlannedBatch]:
        layout = self.layout()
        bounds = self._bounds(cursor).tolist()
        by_key = stable_order(self.source._codes)
        batches = len(bounds) - 1
        for batch in range(layout.rank, batches, layout.world_size):
            slots = int_range(bounds[batch], bounds[batch + 1])
            after_step = bounds[min(batch - layout.rank + layout.world_size, batches)]
            yield PlannedBatch(by_key[slots].tolist(), slots, 0, {"position": after_step})

    def _bounds(self, cursor: Cursor) -> Ints:
        layout = self.layout()
        position = saved_position(cursor)
        if position > self.source._size:
            raise damaged(f"position {position} lies beyond the {self.source._size} samples")
        return evaluation_bounds(self.source._counts, layout.batch_size, layout.world_size, position)
