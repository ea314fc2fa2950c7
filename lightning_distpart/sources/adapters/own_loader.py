"""A user's DataLoader over a stream, read by its own iterator and workers.

The Strategy falls back on this for a stream that cannot become a `Stream`. Either each rank has batches of its own, and
`core.sharing` makes the ranks end together, or all ranks have the same batches, which are *dealt* out among them.
`own_workers` has the part that runs in the loader's workers.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, cycle, islice
from typing import Any

from torch.utils.data import DataLoader

from lightning_distpart.core.feeds import StepPlan
from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Batch, Context, Plan, Runtime
from lightning_distpart.core.sharing import shared_batches
from lightning_distpart.core.source import Facts, Identity, Source, source_repr
from lightning_distpart.core.state import Cursor, read_count, read_field
from lightning_distpart.data.copies import detached
from lightning_distpart.data.epochs import tell_epoch
from lightning_distpart.data.fingerprint import digest_of_text, fingerprint, is_readable
from lightning_distpart.data.ids import differ
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.order.keys import derive_key
from lightning_distpart.seeding.generators import generators_preserved, seed_generators, seeds_from_key, set_sample_key
from lightning_distpart.seeding.isolation import isolated
from lightning_distpart.sources.adapters.own_workers import ShortBatch, WorkerStart, collated, with_short_batches_joined
from lightning_distpart.sources.stream.reading import EMPTY_EPOCH, longer_than_stated, shorter_than_stated
from lightning_distpart.sources.stream.whole import mismatch

_END = object()
_UNREADABLE = "unreadable"
_INEXACT = (
    "The resume is not exact: the train loader is not seen to give the batches that it gave before the checkpoint, so "
    "the rest of this epoch may repeat some samples and miss others. An exact one needs the same devices and workers, "
    "and a stream that repeats itself."
)


class OwnLoader(Source):
    """For a stream that cannot be read in any other way than the user's.

    Args:
        batches: The loader's length, if it has one.
        is_dealt: Whether it gives the same batches on all ranks, which then take them in turn.
        begun: The first pass, if that has been begun.
    """

    def __init__(
        self, loader: DataLoader[Any], batches: int | None, *, is_dealt: bool, begun: Iterator[Batch] | None
    ) -> None:
        self.loader = copy.copy(loader)
        if is_dealt and begun is None:  # persistent workers would keep the first pass's seeds
            vars(self.loader)["persistent_workers"] = False
        self.dataset = loader.dataset
        self.batches = batches
        self.is_dealt = is_dealt
        self.begun = begun
        is_present = isinstance(loader.worker_init_fn, WorkerStart)  # a run of an earlier release keeps its batches
        self.joins = is_present and (getattr(loader.batch_sampler, "drop_last", False) or batches is not None)
        """Whether the workers' short batches are joined, because they would be dropped or go beyond the length."""

    def __repr__(self) -> str:
        return source_repr(self, f"<{type(self.dataset).__name__}>")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "begun": None}

    def _facts(self) -> Facts:
        return Facts(
            type(self.dataset).__name__,
            None,
            streamed=True,
            own_batches=True,
            slices_global_batches=False,
            own_share=True,
            presplit=True,
            not_for_evaluation="It is for training alone",
        )

    def _identity(self) -> Identity:
        return {"source": "DataLoader", "dealt": True} if self.is_dealt else {"source": "DataLoader"}

    def _plan(self, context: Context) -> Plan:
        return OwnLoaderPlan(self, context)

    def _for_peek(self) -> Source:
        return OwnLoader(self.loader, self.batches, is_dealt=self.is_dealt, begun=None)

    def _without_data(self) -> Source:
        return self


class OwnLoaderPlan(StepPlan):
    """A resume reads the epoch's batches again without training, as long as they prove the same.

    The proof is a digest of all ranks' batches 1, 2, 4, 8 and so on, since a large batch is slow to digest. A stream
    that never repeats itself fails at the first, so none of its samples are skipped.
    """

    source: OwnLoader

    def steps_left(self, cursor: Cursor) -> int | None:
        if cursor.ended:
            return 0
        if self.source.batches is None:
            return None
        whole, rest = divmod(max(self.source.batches - _batches_read(cursor), 0), self._batches_in_a_step)
        return whole + 1 if rest and not self.context.drop_last else whole

    def why_uneven(self) -> str | None:
        return None

    def names_of(self, ids: Sequence[Any]) -> None:
        return None

    def run(self, start: Cursor, runtime: Runtime) -> Iterator[tuple[Batch, Sequence[Any], Cursor]]:
        if (left := self.steps_left(start)) == 0:
            return
        source = self.source
        ledger = runtime.ledger
        # Workers have read ahead anyway. Without them, a batch that is read and not used could be lost for good.
        may_look_on = (
            source.loader.num_workers and not start.position and not (source.is_dealt and self.context.drop_last)
        )
        digests: list[str] = []
        batches = self._unread(self._agreed(self._new_pass(start), digests, ledger), start, digests, ledger)
        cursor = start
        read = _batches_read(start)
        for taken, step in enumerate(self._steps(batches, ledger), 1):
            if taken == left and may_look_on and next(batches, _END) is not _END:
                ledger.warn(longer_than_stated(source.dataset), loss_is_unknown=True)
            for batch in step[:-1]:
                yield batch, (), cursor
            read += self._batches_in_a_step
            place = {"batches": read} if source.is_dealt else {"ranks": self.world_size}
            location = {"digests": list(digests), **place}
            cursor = Cursor(start.epoch, start.position + taken, location, taken == left)
            yield step[-1], (), cursor
            if taken == left:
                return
        if left is not None:
            ledger.warn(shorter_than_stated(source.dataset))
        elif not read:
            ledger.warn(EMPTY_EPOCH)

    @property
    def _batches_in_a_step(self) -> int:
        return self.world_size if self.source.is_dealt else 1

    def _new_pass(self, start: Cursor) -> Iterator[Batch]:
        """Return the loader's batches for the pass that this cursor is in."""
        source = self.source
        number = self.first_pass(start)
        batches = source.begun or source.loader
        source.begun = None
        if isinstance(worker_start := source.loader.worker_init_fn, WorkerStart):
            worker_start.seed = self.context.seed
            worker_start.epoch = number
            worker_start.transforms_only = not source.is_dealt
        if not source.is_dealt:
            return map(collated, with_short_batches_joined(batches, source.loader) if source.joins else batches)
        return isolated(self._seeded_pass(number, batches), at_once=1)

    def _seeded_pass(self, number: int, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The ranks' generators must stay alike, whatever the model draws. A DataLoader seeds its workers from them."""
        seed_generators(seeds_from_key(derive_key(self.context.seed, "dealt loader", number)))
        set_sample_key(None)
        tell_epoch(self.source.dataset, number)
        yield from with_short_batches_joined(batches, self.source.loader)

    def _agreed(self, batches: Iterator[Batch], digests: list[str], ledger: Ledger) -> Iterator[Batch]:
        """Yield this rank's batches until all ranks have run out, and add to ``digests`` on the way."""
        team = self.team()
        is_dealt = self.source.is_dealt
        if not is_dealt:
            batches = shared_batches(batches, team, ledger.say, drop_last=self.context.drop_last)
        for number in count(1):
            is_saved = number.bit_count() == 1
            is_compared = is_dealt and number % self._batches_in_a_step == 0 and not team.is_alone
            among = team if is_dealt or is_saved else Team(1)
            batch, notes = among.exchange(partial(_next_batch, batches, is_saved or is_compared))
            if is_dealt and differ(notes):
                raise mismatch("The ranks", (number - 1) * (self.source.loader.batch_size or 1))
            if None in notes:
                break
            if is_saved:
                digest = digest_of_text(notes[:1] if is_dealt else notes)
                digests.append(_UNREADABLE if _UNREADABLE in notes else digest)
            yield batch

    def _unread(self, batches: Iterator[Batch], start: Cursor, digests: list[str], ledger: Ledger) -> Iterator[Batch]:
        """Pass over the batches that were trained on before the checkpoint, up to the first that differs."""
        saved = [] if start.location is None else read_field(start.location, "digests", list)
        for batch in islice(batches, _batches_read(start)):
            if digests != saved[: len(digests)] or _UNREADABLE in digests:
                ledger.warn(_INEXACT)
                digests[:] = [_UNREADABLE]  # a later checkpoint of this epoch cannot be exact either
                yield batch
                break
        yield from batches

    def _steps(self, batches: Iterator[Batch], ledger: Ledger) -> Iterator[list[Batch]]:
        """Yield this rank's batches of each step: one, or one for each of its virtual devices."""
        size = self._batches_in_a_step
        while step := list(islice(batches, size)):
            if len(step) < size or type(step[-1]) is ShortBatch:
                if self.context.drop_last:
                    return
                ledger.say("So that all ranks have batches of one size, an epoch's last step may repeat samples.")
                step[-1] = self._evened(step[-1], is_alone=len(step) == 1)
            yield [step[device % len(step)] for device in self.devices()] if self.source.is_dealt else step

    def _evened(self, batch: Batch, *, is_alone: bool) -> Batch:
        """Fill up a short batch with repeats, if its step has full ones."""
        loader = self.source.loader
        if is_alone or type(batch) is not ShortBatch:
            return collated(batch)
        with generators_preserved():
            return loader.collate_fn(list(map(detached, islice(cycle(batch.samples), loader.batch_size))))


def _batches_read(cursor: Cursor) -> int:
    """Where they are dealt, the count is saved, so that it holds on any number of ranks."""
    is_saved = cursor.location is not None and "batches" in cursor.location
    return read_count(cursor.location, "batches") if is_saved else cursor.position


def _next_batch(batches: Iterator[Batch], is_digested: bool) -> tuple[Batch, bytes | str | None]:
    """Return the next batch, and what to tell the other ranks of it, which is None at the end."""
    if (batch := next(batches, _END)) is _END:
        return None, None
    if not is_digested:
        return batch, b""
    return batch, fingerprint(collated(batch)) if is_readable(collated(batch)) else _UNREADABLE
