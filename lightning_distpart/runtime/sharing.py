"""How ranks with uneven shares end together: those that still have data make batches for those that have none.

Every decision is made from what all ranks have told each other, so all make the same collectives in the same order.
A device is a rank, or one of the virtual devices that a rank stands for.
"""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, cycle, islice
from operator import itemgetter
from typing import Any, NamedTuple

from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.copies import detached, pickled

Supply = Callable[[int, int], Iterable[Any]]
"""Gives a device's own batches or samples. It is told how many will be taken, and gives fewer once it has run out."""


class Filled(NamedTuple):
    """The outcome of `fill`."""

    items: dict[int, list[Any]]
    """For each of this rank's devices."""
    lacking: dict[int, int]
    """How many are missing, for those devices of all ranks that have too few."""
    news: dict[int, Any]
    """What each device of all ranks has told last."""
    has_borrowed: bool


def spread(count: int, devices: Sequence[int]) -> dict[int, int]:
    each, extra = divmod(count, len(devices))
    return {device: each + (place < extra) for place, device in enumerate(devices)}


def fill(
    team: Team,
    wants: Mapping[int, int],
    supply: Supply,
    *,
    borrows: bool = True,
    tell: Callable[[int], Any] = bool,
    room: int = 96,
) -> Filled:
    """Get each of this rank's devices as many items as it wants: its own first, then those of devices that have more.

    As long as every device has enough of its own, that takes one small collective, which also carries what ``tell``
    returns. The outcome depends only on what the devices have left, so a resume has the same.
    """
    items: dict[int, list[Any]] = {device: [] for device in wants}
    has_more = dict.fromkeys(wants, True)

    def take_turn(quotas: Mapping[int, int]) -> tuple[None, dict[int, tuple[Any, ...]]]:
        told = {}
        for device, own in items.items():
            if quota := quotas.get(device):
                goal, more = len(own) + quota, islice(supply(device, quota), quota)
                if quotas is not wants:  # they are held while their stream reads on
                    own[:], more = map(detached, own), map(detached, more)  # type: ignore[assignment]
                own += more
                has_more[device] = len(own) == goal
            told[device] = wants[device] - len(own), has_more[device], tell(device)
        return None, told

    quotas, has_borrowed = wants, False
    while True:
        _, of_ranks = team.exchange(partial(take_turn, quotas), room=room)
        told = dict(sorted(chain.from_iterable(map(dict.items, of_ranks)), key=itemgetter(0)))
        lacking = {device: count for device, (count, _, _) in told.items() if count}
        missing = sum(lacking.values())
        if not (missing and borrows and (lenders := [device for device, (_, has, _) in told.items() if has])):
            break
        quotas, has_borrowed = spread(missing, lenders), True
    if has_borrowed:
        needs = Counter(lacking)  # negative for a lender
        moves = Counter(zip((-needs).elements(), needs.elements(), strict=False))
        _move(team, items, wants, moves, of_ranks)
        lacking = needs - Counter(borrower for _, borrower in moves.elements())
    return Filled(items, lacking, {device: news for device, (_, _, news) in told.items()}, has_borrowed)


def _move(
    team: Team,
    items: dict[int, list[Any]],
    wants: Mapping[int, int],
    moves: Mapping[tuple[int, int], int],
    devices_of_ranks: Sequence[Mapping[int, Any]],
) -> None:
    """Move so many items from each lender to each borrower."""
    hosts = defaultdict(list)  # several, under tensor parallelism
    for rank, devices in enumerate(devices_of_ranks):
        for device in devices:
            hosts[device].append(rank)
    parcels = defaultdict(list)
    for (lender, borrower), count in moves.items():
        if lender not in items:
            continue
        spare = slice(wants[lender], wants[lender] + count)
        for place, rank in enumerate(hosts[borrower]):
            if hosts[lender][place % len(hosts[lender])] == team.rank:
                parcels[rank].append((lender, borrower, items[lender][spare]))
        del items[lender][spare]
    received = parcels.pop(team.rank, [])
    for message in team.deliver(lambda: {rank: pickled(parcel) for rank, parcel in parcels.items()}):
        received += pickle.loads(message)
    for _, borrower, more in sorted(received, key=lambda parcel: parcel[0]):
        items[borrower] += more


def shared_batches(batches: Iterator[Any], team: Team, say: Callable[[str], None], *, drop_last: bool) -> Iterator[Any]:
    """Yield one batch for each step, until all ranks' iterators have run out. ``batches`` may be of any kind."""
    rank, batches = team.rank, chain(batches)  # a chain does not ask an iterator again that has ended
    lacking: dict[int, int] = {}
    while not lacking:
        filled = fill(team, {rank: 1}, lambda *_: batches)
        own, lacking = filled.items[rank], filled.lacking
        if len(lacking) == team.size:
            return
        if lacking and drop_last:
            say(f"drop_last=True leaves out the last {team.size - len(lacking)} batches, too few for a step.")
            return
        if lacking:
            say(f"So that all ranks take equal steps, {len(lacking)} batches are repeated.")
            own += fill(team, {rank: lacking.get(rank, 0)}, lambda *_, own=own: cycle(own)).items[rank]  # type: ignore[misc]
        yield own[0]
