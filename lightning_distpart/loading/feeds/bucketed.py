"""The schedule of `Bucketed`. An epoch is an order of batches, and a step is one of them for each rank."""

from collections.abc import Iterator
from itertools import chain, count, islice

import numpy as np

from lightning_distpart.loading.feeds.base import Services
from lightning_distpart.loading.feeds.indexed import MapSchedule, Planned, saved_position
from lightning_distpart.order.buckets import split_batches
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.order.permutation import Permutation
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.sources.bucketed import Bucketed

_BLOCK = 256


class BucketedSchedule(MapSchedule):
    """A position counts batches: those of this pass, or as a task of a mixture those of all passes."""

    source: Bucketed
    sizes_its_own_batches = True

    @property
    def _batches(self) -> int:
        return len(self.source._bounds) - 1

    def repeats(self) -> bool:
        return self.runs_on

    def steps_for_a_pass(self) -> float:
        return self._batches / self.placement.layout().world_size

    def length(self) -> int | None:
        layout = self.placement.layout()
        if not self.training and self.source._known_size() < layout.world_size:
            raise layout.too_few_to_evaluate(self.source._known_size())
        if (steps := self.steps_left(Cursor(0, 0))) == 0:
            raise ValueError(
                f"The data makes {self._batches} batches of max_tokens={self.source._max_tokens}, fewer than the "
                f"{layout.world_size} devices. Use a smaller max_tokens, or drop_last=False."
            )
        return steps

    def steps_left(self, cursor: Cursor) -> int | None:
        position = saved_position(cursor.location)
        if self.runs_on:
            return None
        if cursor.ended:
            return 0
        layout, (whole_until, tail) = self.placement.layout(), self._ending(position, 0)
        if self.training:
            return (whole_until - position) // layout.world_size + (bool(tail) and not self.drop_last)
        return (whole_until - position) // layout.world_size + len(self._spread(tail)[layout.rank :: layout.world_size])

    def why_uneven(self) -> str | None:
        world_size = self.placement.layout().world_size
        if len(self._spread(self._ending(0, 0)[1])) % world_size == 0:
            return None
        return "batches of one sample cannot give the ranks equal step counts. Raise max_tokens, or sync"

    def plan(self, cursor: Cursor, services: Services) -> Iterator[Planned]:
        layout, source, pass_number = self.placement.layout(), self.source, self.first_pass(cursor)
        if source._skipped:
            line = f"on_oversize='skip' leaves out {source._skipped} samples longer than {source._max_tokens} tokens."
            services.ledger.say(line, rank=layout.rank)
        if self.runs_on:
            yield from self._whole_steps(
                count(saved_position(cursor.location, pass_number * self._batches), layout.world_size), 0
            )
            return
        position = saved_position(cursor.location)
        whole_until, tail = self._ending(position, pass_number)
        if tail and self.training and self.drop_last:
            dropped = sum(map(len, tail))
            line = "drop_last=True leaves out an epoch's last batches, which are fewer than the ranks"
            services.ledger.say(f"{line}. drop_last=False keeps them.", rank=layout.rank, dropped=dropped)
            tail = []
        yield from self._whole_steps(iter(range(position, whole_until, layout.world_size)), pass_number)
        parts = self._spread(tail)
        if self.training and 0 < len(parts) < layout.world_size:
            repeated = layout.world_size - len(parts)
            services.ledger.say(
                layout.repeated_line(repeated, source._known_size()), rank=layout.rank, repeated=repeated
            )
            parts = [parts[rank % len(parts)] for rank in range(layout.world_size)]
        mine = parts[layout.rank :: layout.world_size]
        for step, planned in enumerate(self._planned(mine, pass_number), 1):
            # A tail of several steps has no place between them, so it is replayed whole.
            yield planned._replace(location={"position": self._batches if step == len(mine) else whole_until})

    def _whole_steps(self, starts: Iterator[int], first_pass: int) -> Iterator[Planned]:
        layout = self.placement.layout()
        while len(block := np.fromiter(islice(starts, _BLOCK), np.int64)):
            passes, offsets = np.divmod(block + layout.rank, self._batches)
            planned = chain.from_iterable(
                self._planned(self._slots(offsets[passes == lap], first_pass + lap), first_pass + lap)
                for lap in np.unique(passes).tolist()
            )
            for start, one in zip(block.tolist(), planned, strict=True):
                yield one._replace(location={"position": start + layout.world_size})

    def _slots(self, positions: Ints, pass_number: int) -> list[range]:
        if self.training:
            positions = Permutation(self._batches, derive_key(self.seed, "batches", pass_number))(positions)
        bounds = self.source._bounds
        return list(map(range, bounds[positions].tolist(), bounds[positions + 1].tolist()))

    def _planned(self, batches: list[range], pass_number: int) -> Iterator[Planned]:
        slots = np.fromiter(chain.from_iterable(batches), np.int64)
        key = derive_key(self.seed, "buckets", pass_number) if self.training else None
        indices, stop = self.source._buckets.indices(slots, key).tolist() if batches else [], 0
        slots += pass_number << 32
        for batch in batches:
            start, stop = stop, stop + len(batch)
            yield Planned(indices[start:stop], slots[start:stop], pass_number, {})

    def _ending(self, position: int, pass_number: int) -> tuple[int, list[range]]:
        """Return where the whole steps end, and the batches after that."""
        world_size, total, bounds = self.placement.layout().world_size, self._batches, self.source._bounds
        until = total - max(total - position, 0) % world_size
        # Evaluation takes in earlier steps, until its tail has a sample for each rank in each of them.
        steps = 1
        while not self.training and position < until < total and bounds[-1] - bounds[until] < steps * world_size:
            if bounds[until] - bounds[until - world_size] == world_size:  # earlier batches are no larger
                break
            until, steps = until - world_size, steps + 1
        return max(until, position), self._slots(np.arange(until, total), pass_number)

    def _spread(self, tail: list[range]) -> list[range]:
        world_size = self.placement.layout().world_size
        return split_batches(tail, -(-len(tail) // world_size) * world_size) if tail else []
