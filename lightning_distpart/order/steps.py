"""Cutting an epoch's positions into steps, and each step among the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from typing import TypeVar

import numpy as np

from lightning_distpart.order.keys import Ints

Item = TypeVar("Item")
_FIRST_BLOCK = 2**10
_LARGEST_BLOCK = 2**15


class Padding(IntEnum):
    """Which samples a short last training step repeats."""

    NONE = 0
    """One for each rank that would have none."""
    SPARING = 1
    """Also those that fill a batch which ``drop_last`` would drop, or save a rank from a batch of one."""
    EQUAL = 2
    """As many as give all ranks batches of one size, as a ``DistributedSampler`` does."""


@dataclass(frozen=True)
class Layout:
    """One rank's place among the data-parallel ranks, and the batch size of each."""

    rank: int
    world_size: int
    batch_size: int
    unit: str = "samples"
    """What the batch size counts: "samples", packed "rows", or whole "batches" under a token budget."""

    @property
    def global_batch_size(self) -> int:
        return self.world_size * self.batch_size

    @property
    def counted(self) -> str:
        """What a batch has ids for."""
        return "samples" if self.unit == "batches" else self.unit

    def own_positions(self, start: int, steps: int, *, strided: bool = False) -> Ints:
        """Return this rank's part of full steps that begin at ``start``, of shape (steps, batch)."""
        own = share(self, start, self.global_batch_size, strided=strided)
        first_batch = np.arange(own.start, own.stop, own.step, dtype=np.int64)
        return np.arange(steps, dtype=np.int64)[:, None] * self.global_batch_size + first_batch

    def too_few_for_a_batch(self, size: int) -> ValueError:
        product = f" ({self.world_size} x {self.batch_size})" if self.world_size > 1 else ""
        if self.unit == "batches":
            return ValueError(
                f"The data makes {size} batches, fewer than the {self.world_size} devices. Use a smaller max_tokens."
            )
        return ValueError(
            f"An epoch of {size} {self.unit} is smaller than one global batch of {self.global_batch_size}{product}, so "
            "drop_last=True would drop all of it. Use a smaller batch size, or drop_last=False."
        )

    def too_few_to_evaluate(self, size: int) -> ValueError:
        return ValueError(
            f"Cannot evaluate {size} {self.unit} on {self.world_size} devices without leaving one idle. "
            f"Use at most {size} devices, or more samples."
        )

    def dropped_line(self, dropped: int, size: int) -> str:
        whole = f"a {'step' if self.unit == 'batches' else 'global batch'} of {self.global_batch_size}"
        return (
            f"drop_last=True leaves out the last {dropped} of an epoch's {size} {self.unit}, which do not "
            f"fill {whole}. drop_last=False keeps them."
        )

    def repeated_line(self, repeated: int, size: int) -> str:
        return (
            f"An epoch's last step repeats {repeated} of its {size} {self.unit}, so that each of the "
            f"{self.world_size} ranks has one. drop_last=True leaves that step out."
        )

    def padded_line(self, repeated: int, size: int) -> str:
        return (
            f"An epoch's last step repeats {repeated} of its {size} {self.unit}, so that the {self.world_size} ranks "
            "have batches of one size, as with a DistributedSampler."
        )

    def why_uneven(self, samples: str) -> str:
        return (
            f"{samples} in batches of 1 may not give {self.world_size} ranks equal step counts. "
            "Set the loader's batch_size or the DataModule's eval_batch_size to 2 or more, or sync"
        )


@dataclass(frozen=True)
class Steps:
    """One rank's share of positions ``start`` to ``size``: some full steps, then its slices of the short ones."""

    layout: Layout
    size: int
    start: int
    full: int
    short: tuple[range, ...] = ()
    dropped: int = 0
    repeated: int = 0
    uneven: bool = False
    """Whether some ranks take one step more than the others."""
    strided: bool = False
    """Whether a rank has every R-th position of a step, and not neighbouring ones."""

    def __len__(self) -> int:
        return self.full + len(self.short)

    @property
    def num_samples(self) -> int:
        return self.full * self.layout.batch_size + sum(map(len, self.short))

    def why_uneven(self) -> str | None:
        return self.layout.why_uneven(f"{self.size} {self.layout.unit}") if self.uneven else None

    def tail_line(self) -> str | None:
        if self.dropped:
            return self.layout.dropped_line(self.dropped, self.size)
        if not self.repeated:
            return None
        line = self.layout.repeated_line if len(self.short[0]) == 1 else self.layout.padded_line
        return line(self.repeated, self.size)

    def position_after(self, count: int) -> int:
        """Return where the epoch goes on after ``count`` steps. The last step takes the dropped tail with it."""
        if count >= len(self):
            return self.size
        if count > self.full:
            return _last_step_start(self.layout, self.size, strided=self.strided)
        return self.start + count * self.layout.global_batch_size

    def positions(self, step: int) -> range:
        if step >= self.full:
            return self.short[step - self.full]
        size = self.layout.global_batch_size
        return share(self.layout, self.start + step * size, size, strided=self.strided)

    def blocks(self) -> Iterator[Ints]:
        """Yield this rank's positions, several steps at a time, each block of shape (steps, batch)."""
        layout = self.layout
        step, block_size = 0, _FIRST_BLOCK
        while step < self.full:
            stop = min(step + max(block_size // layout.batch_size, 1), self.full)
            yield layout.own_positions(self.start + step * layout.global_batch_size, stop - step, strided=self.strided)
            # Blocks start small, so that the first batch is quick, and grow to what the cache holds.
            step, block_size = stop, min(4 * block_size, _LARGEST_BLOCK)
        for positions in self.short:
            yield np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)[None, :]


def training_steps(layout: Layout, size: int, *, start: int = 0, drop_last: bool, pad: Padding = Padding.NONE) -> Steps:
    """Cut positions ``start`` to ``size`` into steps that every rank has a part in."""
    full, tail = divmod(max(size - start, 0), layout.global_batch_size)
    longest = -(-tail // layout.world_size)
    is_filled = pad and longest == layout.batch_size
    if not tail or (drop_last and not is_filled):
        return Steps(layout, size, start, full, dropped=tail)
    is_padded = longest == 1 or pad == Padding.EQUAL or (pad and (drop_last or longest == 2))
    last = share(layout, size - tail, tail)
    if not last:
        borrowed = (layout.rank - tail) % size
        last = range(borrowed, borrowed + 1)
    elif is_padded:
        last = range(last.stop - longest, last.stop)
    return Steps(layout, size, start, full, (last,), repeated=longest * layout.world_size - tail if is_padded else 0)


def evaluation_steps(layout: Layout, size: int, *, start: int = 0, strided: bool = False) -> Steps:
    """Cut positions ``start`` to ``size`` with no padding, into equal step counts wherever that is possible."""
    full, tail = divmod(max(size - start, 0), layout.global_batch_size)
    if not tail:
        return Steps(layout, size, start, full, strided=strided)
    if tail >= layout.world_size or layout.batch_size == 1 or not full:
        last = share(layout, size - tail, tail, strided=strided)
        return Steps(
            layout, size, start, full, (last,) if last else (), uneven=tail < layout.world_size, strided=strided
        )
    # The tail cannot feed every rank, so it takes what it lacks from the step before.
    before_start = size - tail - layout.global_batch_size
    last_start = _last_step_start(layout, size, strided=strided)
    before = share(layout, before_start, last_start - before_start, strided=strided)
    last = share(layout, last_start, size - last_start, strided=strided)
    return Steps(layout, size, start, full - 1, (before, last), strided=strided)


def _last_step_start(layout: Layout, size: int, *, strided: bool) -> int:
    """A strided step borrows one position from every rank, so that each keeps every R-th."""
    return size - layout.world_size - (size % layout.world_size if strided else 0)


def checked_steps(
    layout: Layout,
    size: int,
    *,
    start: int,
    training: bool,
    drop_last: bool,
    pad: Padding = Padding.NONE,
    strided: bool = False,
) -> Steps:
    """Cut an epoch for training or evaluation, and refuse one that is too small."""
    if not training:
        if size < layout.world_size:
            raise layout.too_few_to_evaluate(size)
        return evaluation_steps(layout, size, start=start, strided=strided)
    if size < layout.global_batch_size and not training_steps(layout, size, drop_last=drop_last, pad=pad):
        raise layout.too_few_for_a_batch(size)
    return training_steps(layout, size, start=start, drop_last=drop_last, pad=pad)


def in_turn(of_devices: list[Iterator[Item]]) -> Iterator[Item]:
    """Take one item from each virtual device in turn. They all have equally many."""
    return of_devices[0] if len(of_devices) == 1 else chain.from_iterable(zip(*of_devices, strict=True))


def share(layout: Layout, start: int, count: int, *, strided: bool = False) -> range:
    """Return this rank's part of ``count`` positions."""
    if strided:
        return range(start + layout.rank, start + count, layout.world_size)
    each, extra = divmod(count, layout.world_size)
    first = start + layout.rank * each + min(layout.rank, extra)
    return range(first, first + each + (layout.rank < extra))
