"""What an epoch's batches add up to: distinct samples, shares of classes or tasks, and padding."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_distpart.core.source import Classes, Source
from lightning_distpart.order.keys import Ints, bounds_of, int_array
from lightning_distpart.previewing.simulation import GlobalBatch
from lightning_distpart.sources.columns import as_classes, as_counts
from lightning_distpart.sources.rebalance import plain_label


class Traits(NamedTuple):
    """The samples' classes and lengths: columns for indexed data, functions of a raw sample for a stream."""

    classes: Classes | Callable[[Any], Any] | None
    lengths: Ints | Callable[[Any], int] | None


def traits_of(source: Source, labels: Any, lengths: Any) -> Traits:
    """Take what the user has given to `preview`, or else the source's own."""
    facts = source._facts()
    given = [one for one in (labels, lengths) if one is not None]
    if given and (facts.tasks or facts.row_length):
        raise ValueError(
            "Leave labels and lengths out: Packed knows its lengths, a row has no one label, and a MultiTask's shares "
            "are its tasks'. For a task's classes or padding, preview that one task alone."
        )
    if (size := facts.dataset_size) is None:
        if not all(map(callable, given)):
            raise TypeError("For a stream, labels and lengths must be functions of a sample, such as len.")
        return Traits(labels or facts.label, lengths or facts.lengths)
    return Traits(
        source._classes() if labels is None else as_classes(labels, size),
        facts.lengths if lengths is None else as_counts("lengths", lengths, size, each="sample"),
    )


def shares_in_the_data(source: Source, traits: Traits) -> dict[Any, float]:
    if isinstance(traits.classes, tuple):
        return _class_shares(traits.classes, slice(None))
    sizes = {name: task._facts().dataset_size or task._facts().size for name, task in source._facts().tasks.items()}
    return as_fractions(sizes) if all(sizes.values()) else {}


def _class_shares(classes: Classes, indices: Ints | slice) -> dict[Any, float]:
    names, codes = classes
    return as_fractions(dict(zip(names, np.bincount(codes[indices], minlength=len(names)).tolist(), strict=True)))


def as_fractions(counts: dict[Any, Any]) -> dict[Any, float]:
    total = sum(counts.values())
    return {name: count / total for name, count in counts.items()}


def _numbers_first(item: tuple[Any, int]) -> tuple[bool, Any]:
    label, _ = item
    return (False, label) if isinstance(label, int | float) else (True, str(label))


class Counts:
    """One epoch's distinct samples, shares and padding."""

    def __init__(self, source: Source, traits: Traits) -> None:
        self._facts = source._facts()
        self._classes, self._lengths = traits
        self._tasks = {name: task._facts() for name, task in self._facts.tasks.items()}
        self._turns = Counter[Any](dict.fromkeys(self._tasks, 0))
        """The draws of each task, or of each class of a stream."""
        self._drawn: defaultdict[Any, list[Ints]] = defaultdict(list)
        """Blocks of indices, by task."""
        self._real_tokens = self._padded_tokens = 0
        self._shards = Counter[int]()
        self.rows = Counter[Any]()
        self.tokens = Counter[Any]()
        """These two are of each packed task."""

    def add(self, samples: Any, sizes: Sequence[int], task: Any = None) -> None:
        """Count batches of these sizes, one after another. The samples are indices, or a stream's raw ones."""
        facts = self._tasks.get(task, self._facts)
        lengths: Any = self._lengths if task is None else facts.lengths
        if not facts.streamed:
            samples = int_array(samples)
            if facts.row_length:
                samples %= facts.dataset_size
            self._drawn[task].append(samples)
        elif callable(self._classes):
            self._turns.update(map(plain_label, map(self._classes, samples)))
        if lengths is None:
            return
        lengths = int_array(list(map(lengths, samples))) if callable(lengths) else lengths[samples]
        tokens = int(lengths.sum())
        self._real_tokens += tokens
        if not facts.row_length:
            longest = np.maximum.reduceat(lengths, bounds_of(sizes)[:-1])
            self._padded_tokens += int(np.dot(sizes, longest).sum())
            return
        self._padded_tokens += facts.row_length * len(lengths)
        if self._tasks:
            self.rows[task] += len(lengths)
            self.tokens[task] += tokens

    def add_step(self, step: GlobalBatch) -> None:
        samples, sizes, shards = step
        self._shards.update(filter(None, shards))
        if not self._tasks:
            self.add(samples, sizes)
            return
        by_task = defaultdict(list)
        for task, sample in samples:
            by_task[task].append(sample)
        for task, drawn in by_task.items():
            self._turns[task] += len(drawn) if self._facts.mixes_samples else 1
            self.add(drawn, sizes, task)

    def unique(self) -> int | None:
        """A stream's samples have no names to tell repeats by."""
        if self._facts.streamed:
            return None
        sorted_draws = (np.sort(np.concatenate(blocks)) for blocks in self._drawn.values())
        return sum(1 + int(np.count_nonzero(np.diff(draws))) for draws in sorted_draws)

    def shares(self) -> dict[Any, float]:
        if isinstance(self._classes, tuple):
            return _class_shares(self._classes, np.concatenate(self._drawn[None]))
        return as_fractions(self._turns if self._tasks else dict(sorted(self._turns.items(), key=_numbers_first)))

    def shards_in_a_batch(self) -> int | None:
        return statistics.median_low(self._shards.elements()) if self._shards else None

    def padding(self) -> float | None:
        return 1 - self._real_tokens / self._padded_tokens if self._padded_tokens else None
