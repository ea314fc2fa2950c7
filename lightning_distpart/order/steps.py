"""Cutting an epoch's positions into steps, and each step among the ranks.

Indexed sources and plain streams both cut here, so they treat an epoch's tail alike, and say so in the same words.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise, zip_longest
from typing import TypeVar

from lightning_distpart.order.keys import Ints, int_range

Item = TypeVar("Item")
_BLOCK = 2**13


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
        first_batch = int_range(own.start, own.stop, own.step)
        return int_range(steps)[:, None] * self.global_batch_size + first_batch

    def too_few_for_a_batch(self, size: int) -> ValueError:
        return ValueError(
            f"An epoch of {size} {self.unit} is smaller than one global batch of {self.global_batch_size}, so "
            "drop_last=True would drop all of it. Use smaller batches or fewer devices, or drop_last=False."
        )

    def too_few_to_evaluate(self, size: int) -> ValueError:
        return ValueError(
            f"Cannot evaluate {size} {self.unit} on {self.world_size} devices without leaving one idle. "
            f"Use at most {size} devices, or more samples."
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
            return (
                f"drop_last=True leaves out the last {self.dropped} of an epoch's {self.size} {self.layout.unit}, "
                f"which do not fill a step of {self.layout.global_batch_size}. drop_last=False keeps them."
            )
        if not self.repeated:
            return None
        return (
            f"An epoch's last step repeats {self.repeated} of its {self.size} {self.layout.unit}, to fill the ranks' "
            "batches."
        )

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
        together = _BLOCK // layout.batch_size or 1
        for step in range(0, self.full, together):
            start = self.start + step * layout.global_batch_size
            yield layout.own_positions(start, min(together, self.full - step), strided=self.strided)
        for positions in self.short:
            yield int_range(positions.start, positions.stop, positions.step)[None, :]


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
    if not tail or tail >= layout.world_size or layout.batch_size == 1 or not full:
        bounds = [size - tail, size]
    else:  # the tail cannot feed every rank, so it takes what it lacks from the step before
        bounds = [size - tail - layout.global_batch_size, _last_step_start(layout, size, strided=strided), size]
        full -= 1
    short = (share(layout, low, high - low, strided=strided) for low, high in pairwise(bounds))
    uneven = 0 < size - bounds[0] < layout.world_size
    return Steps(layout, size, start, full, tuple(filter(None, short)), uneven=uneven, strided=strided)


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
    if not training_steps(layout, size, drop_last=drop_last, pad=pad):
        raise layout.too_few_for_a_batch(size)
    return training_steps(layout, size, start=start, drop_last=drop_last, pad=pad)


def in_turn(of_devices: list[Iterator[Item]]) -> Iterator[Item]:
    """Take one item from each virtual device in turn, until all have run out."""
    return (item for step in zip_longest(*of_devices) for item in step if item is not None)


def share(layout: Layout, start: int, count: int, *, strided: bool = False) -> range:
    """Return this rank's part of ``count`` positions."""
    if strided:
        return range(start + layout.rank, start + count, layout.world_size)
    each, extra = divmod(count, layout.world_size)
    first = start + layout.rank * each + min(layout.rank, extra)
    return range(first, first + each + (layout.rank < extra))
