"""`Rebalance`: class shares for a stream, reached by leaving samples out and repeating them.

A stream applies it to each shard's raw samples, before the shuffle buffer. For indexed data there is `Balanced`.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain, islice
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import torch

from lightning_distpart.arguments import one_of, positive_number
from lightning_distpart.core.pickling import PickledByArguments
from lightning_distpart.core.source import source_repr
from lightning_distpart.errors import warn
from lightning_distpart.order.keys import int_range, random_fractions
from lightning_distpart.sources.columns import as_weights

_BLOCK = 256
_MOST_SEARCHED = 100_000
_LARGEST_QUIET_GAP = 0.1


class Rebalance(PickledByArguments):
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
        self._rate = None if rate is None else positive_number("rate", rate)
        self._proportions: dict[Hashable, float] | None = None
        if proportions is not None:
            if not hasattr(proportions, "items"):
                raise TypeError(f"proportions must be a dict from class to share, not a {type(proportions).__name__}.")
            given = {plain_label(name): share for name, share in proportions.items()}
            shares = as_weights("proportions", list(given.values()), each="class")
            self._proportions = dict(zip(given, shares.tolist(), strict=True))

    def __repr__(self) -> str:
        return source_repr(self, proportions=self._proportions, method=self._method)

    def _description(self) -> str:
        shares = (
            "equal shares" if self._proportions is None else ", ".join(sorted(map(repr, self._proportions.items())))
        )
        return f"{self._method}, rate {self._rate or 1.0}, {shares}"

    def _apply(self, samples: Iterator[tuple[int, Any]], key: int) -> Iterator[tuple[int, Any]]:
        """Leave out and repeat samples, each of which comes after its record's number.

        It works in blocks. Each class is topped up to its share of all that is out so far, so errors do not add up.
        """
        seen = Counter[Hashable]()
        given = Counter[Hashable]()
        done = 0
        # The copies of a sample that the method allows.
        fewest = 1 if self._method == "over" else 0
        most = 1 if self._method == "under" else math.inf
        while block := list(islice(samples, _BLOCK)):
            labels = [plain_label(self._label(sample)) for _, sample in block]
            present = Counter(labels)
            seen.update(present)
            targets = self._targets(seen)
            rates = {name: min(max((targets[name] - given[name]) / n, fewest), most) for name, n in present.items()}
            # Each class adds its rate to a running sum that starts at random, and a sample goes out at each whole step.
            fractions = random_fractions(key, done + int_range(len(present)))
            sums = dict(zip(present, fractions.tolist(), strict=True))
            for sample, name in zip(block, labels, strict=True):
                whole, sums[name] = divmod(sums[name] + (rates[name] if targets[name] else 0), 1)
                given[name] += int(whole)
                # The original goes last, since a transform may change it in place.
                yield from (copy.deepcopy(sample) for _ in range(int(whole) - 1))
                if whole:
                    yield sample
            done += len(block)
        wanted = self._proportions or dict.fromkeys(seen, 1.0)
        gaps = (
            abs(given[name] / (given.total() or 1) - share / math.fsum(wanted.values()))
            for name, share in wanted.items()
        )
        if done and max(gaps) > _LARGEST_QUIET_GAP:
            warn(
                "Rebalance missed a class's share by more than 10 points. Each class must occur all through the "
                "stream, or through each shard."
            )

    def _require_mixed(self, shards: Mapping[str, Iterator[Any]]) -> None:
        """Refuse shards, given by name, of which half have one class alone, or lack one that is to be common."""
        labels = {name: (plain_label(self._label(one)) for one in samples) for name, samples in shards.items()}
        heads = {name: head for name, own in labels.items() if (head := Counter(islice(own, _BLOCK)))}
        tallies: Any = [self._proportions] if self._proportions else heads.values()
        wanted = {
            name for one in tallies for name, count in one.items() if count >= _LARGEST_QUIET_GAP * sum(one.values())
        }

        def lacks_classes(shard: str) -> bool:
            found = set()
            for label in chain(heads[shard], islice(labels[shard], _MOST_SEARCHED)):
                found.add(label)
                if (self._proportions or len(found) > 1) and wanted <= found:
                    return False
            return True

        if (lacking := list(filter(lacks_classes, heads))) and 2 * len(lacking) >= len(heads):
            raise ValueError(
                f"Rebalance balances each shard by itself, but {lacking[0]} holds only the classes "
                f"{list(heads[lacking[0]])[:5]}. Write shards that each hold all the classes. Or make each class's "
                "shards a task: MultiTask({name: Stream.from_shards(...)}, weights=..., mix='sample')."
            )

    def _targets(self, seen: Counter[Hashable]) -> dict[Hashable, float]:
        """Return how many samples of each class should have gone out after these have come in."""
        if self._proportions is not None and (unknown := [name for name in seen if name not in self._proportions]):
            raise ValueError(
                f"The stream has the class {unknown[0]!r}, but proportions name only {list(self._proportions)[:5]}. "
                "Give each class a share; 0 leaves it out."
            )
        shares = {name: 1.0 if self._proportions is None else self._proportions[name] for name in seen}
        scales = [seen[name] / share for name, share in shares.items() if share] or [0.0]
        if self._method == "hybrid":
            scales = [(self._rate or 1.0) * seen.total() / (math.fsum(shares.values()) or 1.0)]
        scale = max(scales) if self._method == "over" else min(scales)
        return {name: share * scale for name, share in shares.items()}


def plain_label(label: Any) -> Hashable:
    # A tensor is hashed by its address, so each would be a class of its own.
    label = label.item() if isinstance(label, torch.Tensor | np.ndarray | np.generic) else label
    if label is None or label != label or not isinstance(label, Hashable):
        raise ValueError(f"A label is {label!r}. Give each sample one class, such as a number, a string or a tuple.")
    return label
