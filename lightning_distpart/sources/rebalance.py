"""Class shares for a stream."""

import copy
import math
import warnings
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch

from lightning_distpart.arguments import one_of, positive_number
from lightning_distpart.errors import PartitionWarning
from lightning_distpart.order.keys import random_fractions
from lightning_distpart.runtime.source import Sample, source_repr
from lightning_distpart.sources.columns import as_weights

_BLOCK = 256
_KEPT_BEHIND = 4096
_MOST_SEARCHED = 100_000
_LARGEST_QUIET_GAP = 0.1


class Rebalance:
    """Brings a `Stream`'s classes to the wanted shares in one pass, without knowing their frequencies beforehand.

    Pass it as a stream's ``rebalance``, for training. Every class must occur all through the stream, or through each
    shard. Shards that are sorted by class are refused. A share that is missed by more than 10 points gives a warning.
    Repeated samples come side by side, so give the stream a ``shuffle_buffer`` too.

    Args:
        label: A function from a raw sample to its class, or the key or index of the field that holds it.
        proportions: A dict from class to share, which names every class. The shares need not sum to 1, and 0 leaves a
            class out. The default is equal shares of the classes met so far.
        method: ``"under"`` only leaves samples out, ``"over"`` only repeats them, and ``"hybrid"`` does both.
        rate: For ``"hybrid"``, the samples that come out for each that goes in. The default is 1.

    Raises:
        TypeError: If ``label`` is not a function, string or int, or ``proportions`` is not a dict.
        ValueError: If ``method`` is unknown, a share is negative or all are zero, or ``rate`` is not positive or is
            given without ``"hybrid"``.

    Examples:
        >>> from lightning_distpart import PartitionedLoader, Rebalance, Stream
        >>> rows = [{"label": "rare" if n % 10 == 0 else "common"} for n in range(2000)]
        >>> source = Stream(rows, rebalance=Rebalance("label"), shuffle_buffer=100)
        >>> drawn = [label for batch in PartitionedLoader(source, batch_size=20) for label in batch["label"]]
        >>> drawn.count("common"), drawn.count("rare")
        (200, 200)
    """

    def __init__(
        self,
        label: Callable[[Any], Hashable] | str | int,
        proportions: Mapping[Any, float] | None = None,
        *,
        method: Literal["under", "over", "hybrid"] = "under",
        rate: float | None = None,
    ) -> None:
        if not (callable(label) or isinstance(label, str | int)):
            raise TypeError(f"label must be a function of a sample, or the key of its class, not {label!r}.")
        self._label = label if callable(label) else itemgetter(label)
        self._method = one_of("method", method, ("under", "over", "hybrid"))
        if rate is not None and method != "hybrid":
            raise ValueError(f"rate={rate!r} needs method='hybrid'; with {method!r} the shares alone set the length.")
        self._rate = 1.0 if rate is None else positive_number("rate", rate)
        self._shares: dict[Hashable, float] | None = None
        if proportions is not None:
            if not hasattr(proportions, "items"):
                raise TypeError(f"proportions must be a dict from class to share, not a {type(proportions).__name__}.")
            given = {plain_label(name): share for name, share in proportions.items()}
            shares = as_weights("proportions", list(given.values()), each="class")
            self._shares = dict(zip(given, shares.tolist(), strict=True))

    def __repr__(self) -> str:
        return source_repr(self, proportions=self._shares, method=self._method)

    def _description(self) -> str:
        shares = "equal shares" if self._shares is None else ", ".join(sorted(map(repr, self._shares.items())))
        return f"{self._method}, rate {self._rate}, {shares}"

    def _apply(self, samples: Iterator[tuple[int, Any]], key: int) -> Iterator[tuple[int, Any]]:
        """Work in blocks. Each class is topped up to its share of all that is out so far, so errors do not add up."""
        seen, given, done = Counter[Hashable](), Counter[Hashable](), 0
        while block := list(islice(samples, _BLOCK)):
            labels = [plain_label(self._label(sample)) for _, sample in block]
            present = Counter(labels)
            seen.update(present)
            targets = self._targets(seen)
            rates = {name: self._bounded((targets[name] - given[name]) / n) for name, n in present.items()}
            # Each class adds its rate to a running sum that starts at random, and a sample goes out at each whole step.
            fractions = random_fractions(key, done + np.arange(len(present), dtype=np.int64))
            sums = dict(zip(present, fractions.tolist(), strict=True))
            for sample, name in zip(block, labels, strict=True):
                whole, sums[name] = divmod(sums[name] + (rates[name] if targets[name] else 0), 1)
                given[name] += int(whole)
                # The original goes last, since a transform may change it in place.
                yield from (copy.deepcopy(sample) for _ in range(int(whole) - 1))
                if whole:
                    yield sample
            done += len(block)
        wanted = self._shares or dict.fromkeys(seen, 1.0)
        gaps = (
            abs(given[name] / (given.total() or 1) - share / math.fsum(wanted.values()))
            for name, share in wanted.items()
        )
        if done and max(gaps) > _LARGEST_QUIET_GAP:
            warnings.warn(
                "Rebalance missed a class's share by more than 10 points. Each class must occur all through the "
                "stream, or through each shard.",
                PartitionWarning,
                stacklevel=2,
            )

    def _require_mixed(self, shards: Mapping[str, Iterator[Any]]) -> None:
        """Refuse shards, given by name, of which half lack a class that is common in another or has a large share."""
        labels = {name: (plain_label(self._label(one)) for one in samples) for name, samples in shards.items()}
        heads = {name: head for name, own in labels.items() if (head := Counter(islice(own, _BLOCK)))}
        common: set[Hashable] = set()
        counts: Mapping[Hashable, float]
        for counts in (*heads.values(), self._shares or {}):  # type: ignore[assignment]
            common |= {name for name, count in counts.items() if count >= _LARGEST_QUIET_GAP * sum(counts.values())}
        fewest = 1 if self._shares else 2
        wanted = {name for name in common if self._shares is None or self._shares.get(name)}

        def lacks_classes(shard: str) -> bool:
            found, rest = set(heads[shard]), islice(labels[shard], _MOST_SEARCHED)
            while len(found) < fewest or not wanted <= found:
                if not (more := set(islice(rest, _BLOCK))):
                    return True
                found |= more
            return False

        if (lacking := list(filter(lacks_classes, heads))) and 2 * len(lacking) >= len(heads):
            raise ValueError(
                f"Rebalance balances each shard by itself, but {lacking[0]} holds only the classes "
                f"{list(heads[lacking[0]])[:5]}. Write shards that each hold all the classes. Or make each class's "
                "shards a task: MultiTask({name: Stream.from_shards(...)}, weights=..., mix='sample')."
            )

    def _targets(self, seen: "Counter[Hashable]") -> dict[Hashable, float]:
        if self._shares is not None and (unknown := [name for name in seen if name not in self._shares]):
            raise ValueError(
                f"The stream has the class {unknown[0]!r}, but proportions name only {list(self._shares)[:5]}. "
                "Give each class a share; 0 leaves it out."
            )
        shares = {name: 1.0 if self._shares is None else self._shares[name] for name in seen}
        scales = [seen[name] / share for name, share in shares.items() if share] or [0.0]
        if self._method == "hybrid":
            scales = [self._rate * seen.total() / (math.fsum(shares.values()) or 1.0)]
        scale = max(scales) if self._method == "over" else min(scales)
        return {name: share * scale for name, share in shares.items()}

    def _bounded(self, rate: float) -> float:
        if self._method == "over":
            return max(rate, 1.0)
        if self._method == "under":
            rate = min(rate, 1.0)
        return max(rate, 0)


class RebalancedRecords:
    """The records of a rebalanced shard's latest samples. They depend on the labels, so they cannot be worked out."""

    def __init__(self) -> None:
        self._records = array("q")
        self._first = 0
        """The position of the first of those."""

    def noting(self, numbered: Iterator[tuple[int, Sample]], start: int) -> Iterator[Sample]:
        """Yield the bare samples, and keep the records of those from position ``start`` on."""
        self._records, self._first = array("q"), start
        note = self._records.append
        for _, sample in islice(numbered, start):
            yield sample
        for record, sample in numbered:
            note(record)
            yield sample

    def at(self, positions: Sequence[int]) -> list[int]:
        """Return the records at these rising positions, and forget those that are far behind them."""
        records = [self._records[position - self._first] for position in positions]
        if (forgotten := positions[0] - self._first - _KEPT_BEHIND) > _KEPT_BEHIND:
            del self._records[:forgotten]
            self._first += forgotten
        return records


def plain_label(label: Any) -> Hashable:
    # A tensor is hashed by its address, so each would be a class of its own.
    label = label.item() if isinstance(label, torch.Tensor | np.ndarray | np.generic) else label
    if label is None or label != label:
        raise ValueError(f"A label is missing ({label}). Filter such samples out, or give them a class.")
    if not isinstance(label, Hashable):
        raise TypeError(f"A label is a {type(label).__name__} ({label}). Give one class, such as tuple(sorted(label)).")
    return label
