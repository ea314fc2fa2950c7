"""Which samples may take the place of one that cannot be read.

Each function yields a few candidates, the best first. They follow from the bad sample's index, the key of its position,
and ``beside``, which is whatever else its plan knows. None depends on the rank.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_distpart.order.keys import Ints, Order, derive_key, int_range
from lightning_distpart.order.permutation import Permutation

Substitutes = Callable[[Any, int, Any], Iterable[Any]]
_MOST = 256


def some_draws(order: Order, num_samples: int, seed: int) -> list[Any]:
    """Return a few of an epoch's draws. A sample that the source never draws cannot be among them."""
    return order(np.sort(_some_places(num_samples, derive_key(seed, "substitutes")))).tolist()  # type: ignore[no-any-return]


def any_beside(index: Any, key: int, beside: Sequence[Any]) -> Iterator[Any]:
    return (beside[place] for place in _some_places(len(beside), key).tolist())


def of_same_class(codes: Ints, index: int, key: int, beside: Sequence[int]) -> Iterator[int]:
    yield from _some(np.flatnonzero(codes == codes[index]), key)
    yield from any_beside(index, key, beside)


def of_same_key(codes: Ints, index: int, key: int, global_batch: Ints) -> Iterator[int]:
    """Prefer one that is not in the batch already."""
    same = global_batch[codes[global_batch] == codes[index]]
    yield from _some(np.setdiff1d(np.flatnonzero(codes == codes[index]), same), key)
    if len(same) > 1:
        yield from _some(same, key)
        return
    # A sample that is alone with its key can give way to any key that the batch lacks. Each row has keys of its own to
    # choose from, so that two substitutes never share one.
    row = global_batch.tolist().index(index)
    free = np.setdiff1d(codes, codes[global_batch])[row :: len(global_batch)]
    yield from _some(np.flatnonzero(np.isin(codes, free)), key)


def within_budget(lengths: Ints, max_tokens: int, index: int, key: int, batch: Sequence[int]) -> list[int]:
    """Prefer one that is no longer. Any of them fits, also beside other substitutes in the same batch."""
    sides = lengths.reshape(len(lengths), -1)
    widths = sides[list(batch)].max(axis=0)
    room = widths + max(max_tokens // len(batch) - int(widths.sum()), 0) // len(widths)
    fitting = np.flatnonzero((sides <= room).all(axis=1))
    excess = sides[fitting] - sides[index]
    return _nearest(fitting, np.abs(excess).sum(axis=1), (excess > 0).any(axis=1), key)


def of_similar_length(lengths: Ints, key: int, wanted: int) -> list[int]:
    """Prefer a document that can be cut to the wanted length, to one that leaves padding."""
    return _nearest(int_range(len(lengths)), np.abs(lengths - wanted), lengths < wanted, key)


def _nearest(indices: Ints, distances: Ints, is_worse: Any, key: int) -> list[int]:
    ties = (int_range(len(indices)) + key) % len(indices)
    return indices[np.lexsort((ties, distances, is_worse))[:_MOST]].tolist()  # type: ignore[no-any-return]


def _some(indices: Ints, key: int) -> list[int]:
    return indices[_some_places(len(indices), key)].tolist()  # type: ignore[no-any-return]


def _some_places(count: int, key: int) -> Ints:
    first = int_range(min(count, _MOST))
    return Permutation(count, key)(first) if count else first
