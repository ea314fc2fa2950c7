"""Streams of which each device reads a share of its own, and how the devices end a pass together."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from operator import ne
from typing import Any, NamedTuple

from lightning_distpart.errors import RankMismatchError
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.copies import pickled
from lightning_distpart.runtime.feeds import LazyLocation, ReadSettings, Services, Step
from lightning_distpart.runtime.sharing import Supply, fill, spread
from lightning_distpart.runtime.state import Location
from lightning_distpart.sources.libraries.own_state import Snapshot
from lightning_distpart.sources.stream.assignment import Assigner
from lightning_distpart.sources.stream.batching import Part
from lightning_distpart.sources.stream.device import Device, LooseSample, Tail, share_after
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.position import Position, Share
from lightning_distpart.sources.stream.reading import EMPTY_EPOCH, EMPTY_REMEDY, SAME_LENGTHS, empty_stream

ByDevice = dict[int, list[Any]]
_MOST_EMPTY_PASSES = 100  # a look at one rank's share may well meet a few


class _Status(NamedTuple):
    """What a device tells all ranks."""

    new: int
    """The samples that it has read for the step under way, and has not given before."""
    repeated: int
    held: int
    lap: int
    progress: tuple[Any, ...]
    heads: dict[int, tuple[str, ...]]
    snapshot: Snapshot | None


class SplitFeed:
    """Makes each step from the devices' own batches, as long as they have any. Then it turns to, in this order:

    1. further batches of the devices that have more;
    2. the samples that all devices have left over;
    3. in a stream that runs on, the next pass, which all begin together; or without ``drop_last``, repeated batches.

    ``on_exhausted="stop"`` ends the pass in place of the first, and ``"repeat"`` has a device read its share again.
    With known sizes the devices run out together.
    """

    def __init__(
        self,
        stream: PlainStream,
        settings: ReadSettings,
        services: Services,
        position: Position,
        *,
        is_resumed: bool,
        at_once: int = 1,
    ) -> None:
        self._stream, self._settings, self._services, self._team = stream, settings, services, services.team
        self._assigner, self._layout, self._at_once = Assigner(stream, settings), settings.layout, at_once
        self._of_devices = {own.layout.rank: own for own in settings.of_devices()}
        # With sizes the steps can be counted out beforehand, without a tail. A stream that runs on keeps that for its
        # next pass, unless it has no process group to hand it over in.
        can_share = not self._team.is_alone or len(self._of_devices) == self._layout.world_size
        self._is_counted = self._assigner.sizes is not None and not (settings.endless and can_share)
        self._can_borrow = settings.training and not self._is_counted
        self._policy = "share" if settings.endless else stream.options.on_exhausted
        if not self._can_borrow:
            self._policy = "stop"
        piece_bytes = 80 if stream.grouping is None else 120
        self._room = len(self._of_devices) * (320 + settings.workers * (16 + piece_bytes * settings.open_shards))
        self._ahead = 0
        self._is_first, self._is_resumed = True, is_resumed
        self._begin(position)

    def prefetch(self) -> None:
        self._ahead += 1
        for device in self._devices.values():
            device.prefetch(self._ahead)

    def take(self) -> Step | None:
        parts = self.draw(dict.fromkeys(self._devices, 1))
        return parts and Step([own[0] for own in parts.values()], self.location())  # type: ignore[return-value]

    def draw(self, wants: Mapping[int, int]) -> ByDevice | None:
        """Return so many batches for each of this rank's devices, or None at the end. All ranks call it together."""
        self._ahead = max(self._ahead - 1, 0)
        self._new, self._repeats = dict.fromkeys(self._devices, 0), dict.fromkeys(self._devices, 0)
        self._new_at_pass_ends: list[int] = []
        parts: ByDevice = {device: [] for device in self._devices}
        is_start = self._is_first and not self._is_resumed
        lacking = self._fill(parts, wants, self._batches, borrows=self._borrows or (is_start and self._can_borrow))
        self._is_first = False
        if not self._settings.training:
            return self._for_evaluation(parts, lacking, is_start)
        while lacking and (lacking := self._from_leftovers(parts, lacking)) and self._settings.endless:
            self._next_pass()
            lacking = self._fill(parts, lacking, self._batches, borrows=self._borrows)
        if lacking and self._all_new and self._borrows and not self._settings.drop_last:
            lacking = self._fill(parts, lacking, partial(self._copies, parts))
        if lacking or (self._policy == "repeat" and not self._all_new):
            self._report_end(len(self._statuses) - len(lacking), is_start)
            return None
        self._repeated += sum(status.repeated for status in self._statuses.values())
        return parts

    def location(self) -> Location:
        return LazyLocation(partial(_location, self._assigner, self._position, self._statuses, self._snapshots))

    @property
    def _all_new(self) -> int:
        return sum(status.new for status in self._statuses.values())

    @property
    def _borrows(self) -> bool:
        return self._policy != "stop" or self._position.borrows

    def _begin(self, position: Position) -> None:
        self._position, self._steps = (
            position,
            partial(self._assigner.steps, self._assigner.samples_left(position) or 0),
        )
        self._repeated = 0
        self._snapshots: Mapping[int, Snapshot] = {}
        self._heads: dict[tuple[int, int], tuple[str, ...]] = {}
        """By lap and place."""
        self._devices = {number: self._device(number, position.shares[number]) for number in self._of_devices}

    def _next_pass(self) -> None:
        if self._is_counted:
            self._report_known_tail()
        self._new_at_pass_ends.append(self._all_new)
        if self._new_at_pass_ends.count(self._all_new) > _MOST_EMPTY_PASSES:
            raise empty_stream(self._position.pass_number + 1 - _MOST_EMPTY_PASSES)
        self._is_resumed = False
        self._begin(self._assigner.start(self._position.pass_number + 1, self._position.window))

    def _device(self, number: int, share: Share) -> Device:
        settings = self._of_devices[number]
        tail: Tail = "short"
        if self._policy == "repeat" and settings.drop_last:
            tail = "filled"
        elif self._can_borrow and (settings.drop_last or settings.endless):
            tail = "held"
        elif self._policy == "share" and settings.layout.batch_size > 1 and not settings.pads:  # unlike plain DDP
            tail = "held with a batch"
        steps = self._steps(number) if self._is_counted else None
        return Device(settings, self._services.pool, self._position, share, tail, steps, self._at_once)

    def _batches(self, number: int, _: int) -> Iterator[Part]:
        while True:
            device = self._devices[number]
            if self._ahead:
                device.prefetch(self._ahead)
            part = device.batch()
            if part is None and self._policy == "repeat":
                # Checkpoints and seeds rely on the laps being odd.
                share = self._assigner.whole_shares(self._position)[number]._replace(lap=(device.lap + 1) | 1)
                device = self._devices[number] = self._device(number, share)
                part = device.batch()
            if part is None:
                return
            if self._is_first and self._policy == "share" and not (self._team.is_alone or self._settings.pads):
                pickled(part)  # which fails now, not at the end of the pass
            size = len(part[1])
            repeated = size if device.lap else device.repeated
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

    def _from_leftovers(self, parts: ByDevice, lacking: dict[int, int]) -> dict[int, int]:
        """Make batches for those that lack one. Return who still does."""
        held, size = sum(status.held for status in self._statuses.values()), self._layout.batch_size
        self._made_of_leftovers: Sequence[int] = ()
        if not (held and self._borrows):
            return lacking
        wants = dict.fromkeys(lacking, size)
        if not (self._settings.drop_last or self._settings.endless):
            wants = spread(min(held, size * len(lacking)), list(lacking))
        loose: ByDevice = {device: [] for device in self._devices}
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

    def _fill(self, got: ByDevice, wants: Mapping[int, int], supply: Supply, *, borrows: bool = True) -> dict[int, int]:
        """Add to what this rank's devices have got, and hear every device's status. Return what they still lack."""
        own_wants = {device: wants.get(device, 0) for device in got}
        filled = fill(self._team, own_wants, supply, borrows=borrows, tell=self._status, room=self._room)
        for number, device in self._devices.items():
            got[number] += filled.items[number]
            device.heads, device.snapshot = {}, None
        self._statuses: dict[int, _Status] = filled.news
        if filled.has_borrowed and not self._borrows:
            self._position = self._position._replace(borrows=True)
        for number, status in self._statuses.items():
            if status.heads:
                self._compare_heads(number, status)
            if status.snapshot:  # a new dict, since earlier steps' locations hold the old one
                self._snapshots = {**self._snapshots, number: status.snapshot}
        return filled.lacking

    def _status(self, number: int) -> _Status:
        own = self._devices[number]
        return _Status(
            self._new[number], self._repeats[number], len(own.held), own.lap, own.progress(), own.heads, own.snapshot
        )

    def _for_evaluation(self, parts: ByDevice, lacking: dict[int, int], is_start: bool) -> ByDevice | None:
        """Nothing may be left out or repeated, so a rank that has more goes on, without a collective."""
        rank = self._layout.rank
        if is_start and lacking and not self._settings.may_be_empty:
            raise ValueError(f"Rank {min(lacking)}'s share of the stream is empty. Use fewer devices. {EMPTY_REMEDY}")
        if not self._is_counted or self._steps(rank).uneven or self._settings.max_bad_samples:
            self._team = Team(1)
        return None if rank in lacking else parts

    def _compare_heads(self, device: int, status: _Status) -> None:
        stream, devices = self._stream, self._layout.world_size
        for place, head in status.heads.items():
            # A piece may end before the whole head has been read.
            if any(map(ne, self._heads.setdefault((status.lap, place), head), head)):
                name = stream.name(self._position.shards(stream, self._settings)[place].shard)
                raise RankMismatchError(
                    f"Readers that share {name}, on rank {device}, get different samples from it. Each must get the "
                    "same, in the same order: shuffle with the global generators or shuffle_buffer, and move other "
                    f"randomness into transform. {SAME_LENGTHS}"
                )
        if not stream.presplit:
            return
        of_workers = [head for (lap, place), head in self._heads.items() if not lap and place % devices == device]
        if len(set(of_workers)) < len(of_workers):
            raise RankMismatchError(
                f"The presplit stream asks get_worker_info() for num_workers, but gives the workers of rank "
                f"{device} the same samples. Split it by that worker's id and num_workers, or do not ask for that."
            )
        if self._is_first and len(self._heads) == devices > 1 == len(set(self._heads.values())):
            line = (
                "With presplit=True, all ranks' streams begin with the same samples. Unless the stream really splits "
                "itself by rank, leave presplit out. If it draws its samples, give each rank a seed of its own."
            )
            self._services.ledger.warn(line, rank=self._layout.rank, dropped=0)

    def _report_end(self, going: int, is_start: bool) -> None:
        """Say what the pass has left out or repeated. ``going`` devices had a batch for the step that is not taken."""
        layout, ledger, rank = self._layout, self._services.ledger, self._layout.rank
        left = self._all_new + sum(status.held for status in self._statuses.values())
        if self._is_counted:
            self._report_known_tail()
        elif is_start and not self._settings.may_be_empty and len(self._statuses) == layout.world_size:
            raise layout.too_few_for_a_batch(left) if left else empty_stream(self._position.pass_number)
        elif is_start and not left:
            ledger.warn(EMPTY_EPOCH, rank=rank, dropped=0)
        elif going and not self._borrows:
            line = (
                f"on_exhausted='stop' ends all ranks when the first runs out, which leaves out the rest of the stream "
                f"on {going} of {layout.world_size} ranks. That may be most of it. Leave the option out to see it all."
            )
            ledger.warn(line, rank=rank, dropped=left, loss_is_unknown=True)
        elif left:
            line = f"drop_last=True leaves out a pass's last {left} {layout.counted}, which do not fill the ranks'"
            ledger.say(f"{line} batches. drop_last=False keeps them.", rank=rank, dropped=left)
        if repeated := self._repeated:
            line = f"So that all ranks ended together, the pass repeated {repeated} {layout.counted}"
            ledger.say(f"{line}{' since the resume' * self._is_resumed}.", rank=rank, repeated=repeated)

    def _report_known_tail(self) -> None:
        layout, steps = self._layout, self._steps(0)
        if not (len(steps) or self._is_resumed):
            raise layout.too_few_for_a_batch(steps.size)
        line = layout.dropped_line(steps.dropped, int(self._stream.sizes.sum()))  # type: ignore[union-attr]
        if not self._settings.drop_last or self._stream.options.on_exhausted == "repeat":
            line = f"So that all ranks take equal steps, a pass's last {steps.dropped} {layout.unit} are left out."
        if steps.dropped:
            self._services.ledger.say(line, rank=layout.rank, dropped=steps.dropped)


def _location(
    assigner: Assigner, start: Position, statuses: Mapping[int, _Status], snapshots: Mapping[int, Snapshot]
) -> dict[str, Any]:
    if len(statuses) < len(start.shares):
        raise RuntimeError(
            f"The state of a split stream holds the place of all {len(start.shares)} ranks, which tell it to each "
            "other at each step. Call torch.distributed.init_process_group first, or save between epochs. In "
            "evaluation, ranks that may take uneven steps have no such state."
        )
    shares, whole_shares = [], assigner.whole_shares(start) if any(one.lap for one in statuses.values()) else []
    for device, share in enumerate(start.shares):
        if (lap := statuses[device].lap) != share.lap:
            share = whole_shares[device]._replace(lap=lap)
        shares.append(
            share_after(share, statuses[device].progress)._replace(snapshot=snapshots.get(device, share.snapshot))
        )
    return start._replace(shares=shares).location()
