"""Streams of which each device reads a share of its own: shards, and presplit streams.

`assignment.py` says what each device is to read, and a `Device` reads it. The feed here makes steps of their batches,
and ends a pass on all ranks together through `core/sharing.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from operator import ne
from typing import Any

from lightning_distpart.core.feeds import AgreeingFeed, LazyLocation, Services, Step
from lightning_distpart.core.sharing import Fill, Supply, spread
from lightning_distpart.core.state import Location
from lightning_distpart.data.copies import pickled
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import RankMismatchError
from lightning_distpart.sources.libraries.own_state import Snapshot
from lightning_distpart.sources.stream.assignment import Assigner
from lightning_distpart.sources.stream.batching import Part
from lightning_distpart.sources.stream.device import Device, LooseSample, Status, Tail
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reader import unread_after
from lightning_distpart.sources.stream.reading import EMPTY_EPOCH, EMPTY_REMEDY, SAME_LENGTHS, empty_stream

ByDevice = dict[int, list[Any]]
_MOST_EMPTY_PASSES = 100  # a look at one rank's share may well meet a few


@dataclass(eq=False)
class SplitFeed(AgreeingFeed):
    """Makes each step from the devices' own batches, as long as they have any. Then it turns to, in this order:

    1. further batches of the devices that have more;
    2. the samples that all devices have left over;
    3. in a stream that runs on, the next pass, which all begin together; or without ``drop_last``, repeated batches.

    ``on_exhausted="stop"`` ends the pass in place of the first, and ``"repeat"`` has a device read its share again.
    With known sizes the devices run out together.
    """

    assigner: Assigner
    services: Services
    position: Position
    """Where the present devices began to read."""
    is_resumed: bool
    at_once: int
    _ahead = 0
    """The steps that have been asked for and not begun."""
    _is_first = True
    """Whether the ranks have yet to hear from each other."""

    def __post_init__(self) -> None:
        settings = self._settings = self.assigner.settings
        self._stream = self.assigner.stream
        self._team = self.services.team
        self._layout = settings.layout
        self._of_devices = {own.layout.rank: own for own in settings.of_devices()}
        # With sizes the steps can be counted out beforehand, without a tail. A stream that runs on keeps that for its
        # next pass, unless it has no process group to hand it over in.
        can_share = not self._team.is_alone or len(self._of_devices) == self._layout.world_size
        self._is_counted = self.assigner.sizes is not None and not (settings.endless and can_share)
        self._can_borrow = settings.training and not self._is_counted
        self._policy = "stop"
        self._tail = Tail()
        if self._can_borrow:
            self._policy = "share" if settings.endless else self._stream.on_exhausted
            size = self._layout.batch_size
            if self._policy == "repeat":
                self._tail = Tail(is_filled=settings.drop_last)
            elif settings.drop_last or settings.endless:
                self._tail = Tail(size)
            elif self._policy == "share" and size > 1 and not settings.pads:  # unlike plain DDP
                self._tail = Tail(size + 1)
        self._begin(self.position)

    def prefetch(self) -> None:
        self._ahead += 1
        for device in self._devices.values():
            device.prefetch(self._ahead)

    def _start_step(self) -> Fill:
        return self.start_draw(dict.fromkeys(self._devices, 1))

    def _finish_step(self, started: Fill) -> Step | None:
        parts = self.finish_draw(started)
        return Step([own[0] for own in parts.values()], self.location()) if parts else None

    def start_draw(self, wants: Mapping[int, int]) -> Fill:
        """Begin to get so many batches for each of this rank's devices. All ranks call it together."""
        self._ahead = max(self._ahead - 1, 0)
        self._new: Counter[int] = Counter()
        self._repeats: Counter[int] = Counter()
        self._new_at_pass_ends: list[int] = []
        """What all devices had read for this draw at the end of each pass in it. It stands still if they are empty."""
        return self._start_fill(wants, self._batches)

    def finish_draw(self, fill: Fill) -> ByDevice | None:
        """Return the batches of the draw that was begun last, or None at the end."""
        settings = self._settings
        is_start = self._is_first and not self.is_resumed
        parts: ByDevice = defaultdict(list)
        # Even "stop" borrows for a pass's first step, or one empty share would leave no step at all.
        lacking = self._finish_fill(parts, fill, self._batches, must_borrow=is_start and self._can_borrow)
        self._is_first = False
        if not settings.training:
            return self._for_evaluation(parts, lacking, is_start)
        while lacking and (lacking := self._from_leftovers(parts, lacking)) and settings.endless:
            self._next_pass()
            lacking = self._fill(parts, lacking, self._batches)
        if lacking and self._all_new and self._borrows and not settings.drop_last:
            lacking = self._fill(parts, lacking, partial(self._copies, parts))
        if lacking or (self._policy == "repeat" and not self._all_new):
            self._report_end(len(self._statuses) - len(lacking), is_start)
            return None
        self._repeated += sum(status.repeated for status in self._statuses.values())
        return parts

    def location(self) -> Location:
        """Return where all ranks are after the latest draw."""
        return LazyLocation(partial(_location, self.assigner, self.position, self._statuses, self._snapshots))

    @property
    def _all_new(self) -> int:
        return sum(status.new for status in self._statuses.values())

    @property
    def _all_held(self) -> int:
        return sum(status.held for status in self._statuses.values())

    @property
    def _borrows(self) -> bool:
        return self._policy != "stop" or self.position.borrows

    def _begin(self, position: Position) -> None:
        """Read from here on, with new devices."""
        self.position = position
        self._steps = partial(self.assigner.steps, self.assigner.samples_left(position) or 0)
        self._repeated = 0
        """The samples that all devices have repeated since then."""
        self._snapshots: Mapping[int, Snapshot] = {}
        self._heads: dict[tuple[int, int], tuple[str, ...]] = {}
        """The fingerprints of shards' first samples, by lap and place."""
        self._devices = {number: self._device(number, position.shares[number]) for number in self._of_devices}

    def _next_pass(self) -> None:
        if self._is_counted:
            self._report_known_tail()
        self._new_at_pass_ends.append(self._all_new)
        if self._new_at_pass_ends.count(self._all_new) > _MOST_EMPTY_PASSES:
            raise empty_stream(self.position.pass_number + 1 - _MOST_EMPTY_PASSES)
        self.is_resumed = False
        self._begin(self.assigner.start(self.position.pass_number + 1, self.position.window))

    def _device(self, number: int, share: Share) -> Device:
        steps = self._steps(number) if self._is_counted else None
        return Device(
            self._of_devices[number], self.services.pool, self.position, share, self._tail, steps, self.at_once
        )

    def _batches(self, number: int, _: int) -> Iterator[Part]:
        """Yield a device's own batches, and count their samples as new or repeated."""
        while True:
            device = self._devices[number]
            device.prefetch(self._ahead)
            part = device.batch()
            if part is None and self._policy == "repeat":
                # Checkpoints and seeds rely on the laps being odd.
                share = self.assigner.whole_shares(self.position)[number]._replace(lap=(device.share.lap + 1) | 1)
                device = self._devices[number] = self._device(number, share)
                part = device.batch()
            if part is None:
                return
            if self._is_first and self._policy == "share" and not (self._team.is_alone or self._settings.pads):
                pickled(part)  # which fails now, not at the end of the pass
            size = len(part[1])
            repeated = size if device.share.lap else device.repeated
            self._new[number] += size - repeated
            self._repeats[number] += repeated
            yield part

    def _samples(self, number: int, count: int) -> list[LooseSample]:
        loose = self._devices[number].samples(count)
        self._new[number] += len(loose)
        return loose

    def _copies(self, parts: ByDevice, number: int, _: int) -> Iterator[Part]:
        """Repeat the smallest batches that can be had: those that were made of leftovers, if there are any."""
        for part in cycle(parts[number] if number in (self._made_of_leftovers or parts) else ()):
            self._repeats[number] += len(part[1])
            yield part

    def _from_leftovers(self, parts: ByDevice, lacking: Mapping[int, int]) -> Mapping[int, int]:
        """Make batches for those that lack one. Return who still does."""
        held = self._all_held
        size = self._layout.batch_size
        self._made_of_leftovers: Sequence[int] = ()
        if not (held and self._borrows):
            return lacking
        wants = dict.fromkeys(lacking, size)
        if not (self._settings.drop_last or self._settings.endless):
            wants = spread(min(held, size * len(lacking)), list(lacking))
        loose: ByDevice = defaultdict(list)
        short = self._fill(loose, wants, self._samples)
        while short and self._settings.endless:
            self._next_pass()
            short = self._fill(loose, short, self._samples)
        if short:
            return lacking
        self._made_of_leftovers = [device for device in lacking if wants[device]]
        made = dict.fromkeys(self._made_of_leftovers, 1)
        self._fill(parts, made, lambda device, _: [self._devices[device].collated(loose[device])])
        return {device: 1 for device in lacking if device not in made}

    def _fill(self, got: ByDevice, wants: Mapping[int, int], supply: Supply) -> Mapping[int, int]:
        return self._finish_fill(got, self._start_fill(wants, supply), supply)

    def _start_fill(self, wants: Mapping[int, int], supply: Supply) -> Fill:
        return Fill(self._team, {device: wants.get(device, 0) for device in self._devices}, supply, self._status)

    def _status(self, number: int) -> Status:
        return self._devices[number].status(self._new[number], self._repeats[number])

    def _finish_fill(
        self, got: ByDevice, fill: Fill, supply: Supply, *, must_borrow: bool = False
    ) -> Mapping[int, int]:
        """Add to what this rank's devices have got, and hear every device's status. Return what they still lack."""
        lacking = fill.finish(supply, self._status, borrows=must_borrow or self._borrows)
        for number, device in self._devices.items():
            got[number] += fill.items[number]
            device.heads = {}
            device.snapshot = None
        self._statuses: dict[int, Status] = fill.news
        if fill.has_borrowed and not self._borrows:
            self.position = self.position._replace(borrows=True)
        for number, status in self._statuses.items():
            if status.heads:
                self._compare_heads(number, status)
            if status.snapshot:  # a new dict, since earlier steps' locations hold the old one
                self._snapshots = {**self._snapshots, number: status.snapshot}
        return lacking

    def _for_evaluation(self, parts: ByDevice, lacking: Mapping[int, int], is_start: bool) -> ByDevice | None:
        """Nothing may be left out or repeated, so a rank that has more goes on, without a collective."""
        rank = self._layout.rank
        if is_start and lacking and not self._settings.may_be_empty:
            raise ValueError(f"Rank {min(lacking)}'s share of the stream is empty. Use fewer devices. {EMPTY_REMEDY}")
        if not self._is_counted or self._steps(rank).uneven or self._settings.max_bad_samples:
            self._team = Team(1)
        return None if rank in lacking else parts

    def _compare_heads(self, device: int, status: Status) -> None:
        """Refuse readers of one shard that get different samples, and presplit workers that get the same."""
        devices = self._layout.world_size
        for place, head in status.heads.items():
            # A piece may end before the whole head has been read.
            if any(map(ne, self._heads.setdefault((status.lap, place), head), head)):
                raise RankMismatchError(
                    f"Readers that share a shard or a stream, on rank {device}, get different samples from it. Each "
                    "must get the same, in the same order: shuffle with the global generators or shuffle_buffer, and "
                    f"move other randomness into transform. {SAME_LENGTHS}"
                )
        if not self._stream.presplit:
            return
        of_workers = [head for (lap, place), head in self._heads.items() if not lap and place % devices == device]
        if len(set(of_workers)) < len(of_workers):
            raise RankMismatchError(
                f"The presplit stream asks get_worker_info() for num_workers, but gives the workers of rank "
                f"{device} the same samples. Split it by that worker's id and num_workers, or do not ask for that."
            )
        if self._is_first and len(self._heads) == devices > 1 == len(set(self._heads.values())):
            self.services.ledger.warn(
                "With presplit=True, all ranks' streams begin with the same samples. Unless the stream really splits "
                "itself by rank, leave presplit out. If it draws its samples, give each rank a seed of its own."
            )

    def _report_end(self, going: int, is_start: bool) -> None:
        """Say what the pass has left out or repeated. ``going`` devices had a batch for the step that is not taken."""
        layout = self._layout
        ledger = self.services.ledger
        left = self._all_new + self._all_held
        if self._is_counted:
            self._report_known_tail()
        elif is_start and not self._settings.may_be_empty and len(self._statuses) == layout.world_size:
            raise layout.too_few_for_a_batch(left) if left else empty_stream(self.position.pass_number)
        elif is_start and not left:
            ledger.warn(EMPTY_EPOCH)
        elif going and not self._borrows:
            ledger.warn(
                f"on_exhausted='stop' ends all ranks when the first runs out, which leaves out the rest of the stream "
                f"on {going} of {layout.world_size} ranks. That may be most of it. Leave the option out to see it all.",
                dropped=left,
                loss_is_unknown=True,
            )
        else:
            self._report_dropped(left, layout.counted)
        if repeated := self._repeated:
            ledger.say(
                f"So that all ranks ended together, they repeated {repeated} {layout.counted}.", repeated=repeated
            )

    def _report_known_tail(self) -> None:
        """Say what a pass over shards with sizes leaves out."""
        steps = self._steps(0)
        if not (steps or self.is_resumed):
            raise self._layout.too_few_for_a_batch(steps.size)
        self._report_dropped(steps.dropped, self._layout.unit)

    def _report_dropped(self, count: int, unit: str) -> None:
        if count:
            self.services.ledger.say(
                f"The loader leaves out a pass's last {count} {unit}, which do not fill the ranks' batches. "
                "drop_last=False keeps them, unless shards with sizes leave fewer than one for each rank.",
                dropped=count,
            )


def _location(
    assigner: Assigner, start: Position, statuses: Mapping[int, Status], snapshots: Mapping[int, Snapshot]
) -> dict[str, Any]:
    if len(statuses) < len(start.shares):
        raise RuntimeError(
            f"The state of a split stream holds the place of all {len(start.shares)} ranks, which tell it to each "
            "other at each step. Call torch.distributed.init_process_group first, or save between epochs. In "
            "evaluation, ranks that may take uneven steps have no such state."
        )
    whole_shares = cache(partial(assigner.whole_shares, start))
    shares = []
    for device, status in statuses.items():
        share = start.shares[device]
        if status.lap != share.lap:
            share = whole_shares()[device]
        queues = list(map(unread_after, share.queues, status.readers))
        shares.append(Share(queues, status.turn, status.lap, snapshots.get(device, share.snapshot)))
    return start._replace(shares=shares).location()
