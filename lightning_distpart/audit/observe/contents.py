"""Telling the samples of a batch apart by their contents, where no indices come with it.

To digest every sample in full would slow a step of large images. So each gets a quick key from a few of its values. A
sketch keeps a part of the keys, the same part on every rank, and only the samples with those are digested in full.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_distpart.audit.idsets import Sketch
from lightning_distpart.data.fingerprint import fingerprint, is_flat, leaves
from lightning_distpart.data.ids import differ
from lightning_distpart.order.keys import Bits, random_bits

ANY_BATCH_SIZE = 2**31
"""The batch size of a loader that does not state one."""
_MOST_KEY_FIELDS = 32
# Which of a sample's values make its key: the first 16, then ever further apart. They do not depend on its length, so
# neither does the key of a padded sequence.
_PLACES = np.array([*range(16), *(int(16 * 1.07**step) for step in range(256))], dtype=np.uint64)

Table = NDArray[Any]
"""One field as numbers: a row for each sample, or one row that counts towards all of them. Padding is zeros."""


def count_samples(batch: object, batch_size: int | None) -> int:
    """Return the first field's length, held to the loader's batch size. An unbatched sample counts as one."""
    if batch is None:
        return 0
    if batch_size is None:
        return 1
    if _is_list_of_samples(batch, batch_size):
        return len(batch)
    lengths = (_length_of_field(field) for _, field in leaves(batch))
    return next((length for length in lengths if length and length <= batch_size), batch_size)


class Contents:
    """The samples of one batch, each with a quick key, and on demand a full digest."""

    def __init__(self, batch: object, batch_size: int | None) -> None:
        if batch_size is None:
            groups = [_tables(batch)]
        elif _is_list_of_samples(batch, batch_size):
            groups = list(map(_tables, batch))
        else:
            groups = [_tables(batch, count_samples(batch, batch_size))]
        self.keys: list[int] = []
        self._rows: list[tuple[list[Table], int]] = []
        for tables in groups:
            keys = _keys_of_rows(tables).tolist()
            self.keys += keys
            self._rows += [(tables, row) for row in range(len(keys))]

    def digest(self, sample: int) -> bytes:
        tables, row = self._rows[sample]
        return fingerprint([bytearray(table[row % len(table)].tobytes().rstrip(b"\0")) for table in tables])


class ContentSketch(Sketch):
    """Counts of the quick keys that one reader has given, each with the digest of its first sample."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._digests: dict[Hashable, bytes] = {}

    def add_samples(self, keys: Sequence[Hashable], digest: Callable[[int], bytes]) -> None:
        """``digest`` takes a place in ``keys``."""
        self.add(keys)
        known = self._digests
        self._digests = {key: known.get(key) or digest(keys.index(key)) for key in self.counts}

    def by_contents(self, scale: int) -> Counter[Hashable]:
        """Return the counts under names that two readers share only for samples that are equal in full."""
        return Counter({(key, self._digests[key]): count for key, count in self.at_scale(scale).items()})


def is_on_accelerator(batch: object) -> bool:
    return any(isinstance(field, torch.Tensor) and not field.is_cpu for _, field in leaves(batch))


def _length_of_field(field: Any) -> int | None:
    is_array = isinstance(field, np.ndarray) or (isinstance(field, torch.Tensor) and field.layout is torch.strided)
    return len(field) if (is_array and field.ndim) or is_flat(field) else None


def _is_list_of_samples(batch: object, batch_size: int) -> TypeGuard[Sequence[object]]:
    """Tell samples that were left uncollated from the fields of collated ones."""
    if not isinstance(batch, list | tuple) or not 0 < len(batch) <= batch_size:
        return False
    lengths: set[Any] = set(map(_length_of_field, batch))
    if None not in lengths:
        # Collated fields would all have one length, which is at most the batch size.
        return len(lengths) > 1 or lengths.pop() > batch_size
    # Samples are all of one type, and dicts among them have the same keys.
    if differ(map(type, batch)):
        return False
    return not isinstance(batch[0], Mapping) or not differ(map(tuple, batch))


def _tables(value: object, samples: int = -1) -> list[Table]:
    """Return the fields of one sample, or of a collated batch of so many ``samples``."""
    return [_as_table(field, has_rows=_length_of_field(field) == samples) for _, field in leaves(value)]


def _as_table(field: Any, *, has_rows: bool) -> Table:
    if isinstance(field, torch.Tensor):
        if field.dtype is torch.bfloat16:
            field = field.float()
        with suppress(TypeError, RuntimeError):  # NumPy has no such tensor, as a sparse one
            field = field.numpy(force=True)
    if not isinstance(field, np.ndarray) or field.dtype.kind not in "biuf" or not field.size:
        rows = field if has_rows else [field]
        return np.frombuffer(b"".join(map(fingerprint, rows)), np.uint64)[:, None]
    if not has_rows:
        return field.reshape(1, -1)
    if field.ndim == 2 and field.dtype.kind == "i":
        return _zero_padded(field)
    return field.reshape(len(field), -1)


def _zero_padded(tokens: Table) -> Table:
    """Take a value for padding if most of three or more sequences end in it, and one ends in a run of it."""
    value, count = Counter(tokens[:, -1].tolist()).most_common(1)[0]
    is_padding = tokens == value
    if 2 * count > len(tokens) > 2 and tokens.shape[1] > 3 and is_padding[:, -2:].all(axis=1).any():
        return tokens * ~is_padding  # type: ignore[no-any-return]
    return tokens


def _keys_of_rows(tables: list[Table]) -> Bits:
    """Zeros add nothing to a key, so it is the same however far a row is padded."""
    keys = np.zeros(1, dtype=np.uint64)
    for table in tables[:_MOST_KEY_FIELDS]:
        places = _PLACES[table.shape[1] > _PLACES]
        bits = table[:, places].astype(np.float64).view(np.uint64)
        keys = random_bits(0, keys) + (random_bits(places, bits) * (bits != 0)).sum(axis=1)
    return keys
