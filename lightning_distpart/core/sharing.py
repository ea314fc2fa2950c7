"""How ranks with uneven shares end together: those that still have data make batches for those that have none.

This is the one protocol for it. Shards and presplit streams use it through `sources/stream/split.py`, and a user's own
loader through `shared_batches`. Every decision is made from what all ranks have told each other, so all make the same
collectives in the same order. A device is a rank, or one of the virtual devices that a rank stands for.
"""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

from lightning_distpart.data.copies import detached, pickled
from lightning_distpart.distributed.agreement import Team

Supply = Callable[[int, int], Iterable[Any]]
"""Gives a device's own batches or samples. It is told how many will be taken, and gives fewer once it has run out."""
Tell = Callable[[int], Any]
"""Returns what all ranks are to hear of a device, once it has taken its items."""


def spread(count: int, devices: Sequence[int]) -> dict[int, int]:
    """Divide a number among the devices as evenly as can be."""
    each, extra = divmod(count, len(devices))
    return {device: each + (place < extra) for place, device in enumerate(devices)}


class Fill:
    """Gets each of this rank's devices as many items as it wants: its own first, then those of devices that have more.

    The devices take their own items when this is made, and one small collective begins in the background. It also
    carries what ``tell`` returns for each device. `finish` waits for that, and makes more collectives only if some
    device has run out. The outcome depends only on what the devices have left, so a resume has the same.

    ``supply`` and ``tell`` are given to both, and are not kept: they belong to whoever holds this in between.
    """

    def __init__(self, team: Team, wants: Mapping[int, int], supply: Supply, tell: Tell = bool) -> None:
        self.items: dict[int, list[Any]] = {device: [] for device in wants}
        """For each of this rank's devices."""
        self.news: dict[int, Any] = {}
        """What each device of all ranks has told last."""
        self.has_borrowed = False
        self._team = team
        self._wants = wants
        self._has_more = dict.fromkeys(wants, True)
        self._collect = team.start_exchange(partial(self._take, wants, supply, tell))

    def finish(self, supply: Supply, tell: Tell = bool, *, borrows: bool = True) -> Mapping[int, int]:
        """Return how many items are missing, for those devices of all ranks that have too few."""
        _, of_ranks = self._collect()
        while True:
            needs: Counter[int] = Counter()  # negative for a lender
            lenders = []
            # Under tensor parallelism several ranks speak for one device, and say the same.
            for device, (need, has_more, news) in sorted(dict(chain(*map(dict.items, of_ranks))).items()):
                needs[device] = need
                self.news[device] = news
                if has_more:
                    lenders.append(device)
            if not (borrows and lenders and needs.total()):
                break
            self.has_borrowed = True
            _, of_ranks = self._team.exchange(partial(self._take, spread(needs.total(), lenders), supply, tell))
        return needs - self._hand_over(needs, of_ranks) if self.has_borrowed else +needs

    def _take(self, quotas: Mapping[int, int], supply: Supply, tell: Tell) -> tuple[None, dict[int, Any]]:
        """Have the devices take so many more items. Return what each then tells the others, as an exchange wants it."""
        reports = {}
        for device, own in self.items.items():
            if quota := quotas.get(device):
                goal = len(own) + quota
                more: Iterable[Any] = islice(supply(device, quota), quota)
                if self.has_borrowed:  # a lender holds them while its stream reads on
                    own[:] = map(detached, own)
                    more = map(detached, more)
                own += more
                self._has_more[device] = len(own) == goal
            reports[device] = self._wants[device] - len(own), self._has_more[device], tell(device)
        return None, reports

    def _hand_over(self, needs: Counter[int], devices_of_ranks: Sequence[Mapping[int, Any]]) -> Counter[int]:
        """Move the lenders' spare items to the devices that need them. Return how many each of those has got."""
        own_rank = self._team.rank
        moves = list(zip((-needs).elements(), needs.elements(), strict=False))
        # Of several ranks that speak for a lender, the first sends.
        sent_by_others = set(chain(*devices_of_ranks[:own_rank]))
        parcels = defaultdict(list)
        for lender, borrower in moves:
            if lender in self.items:
                item = self.items[lender].pop(self._wants[lender])
                for rank, devices in enumerate(devices_of_ranks):
                    if borrower in devices and lender not in sent_by_others:
                        parcels[rank].append((lender, borrower, item))
        received = parcels.pop(own_rank, [])
        for message in self._team.deliver(lambda: {rank: pickled(parcel) for rank, parcel in parcels.items()}):
            received += pickle.loads(message)
        for _, borrower, item in sorted(received, key=lambda move: move[0]):
            self.items[borrower].append(item)
        return Counter(borrower for _, borrower in moves)


def shared_batches(batches: Iterator[Any], team: Team, say: Callable[[str], None], *, drop_last: bool) -> Iterator[Any]:
    """Yield one batch for each step, until all ranks' iterators have run out. ``batches`` may be of any kind.

    It reads no batch before its step, since the user's iterator may keep a state or use the model.
    """

    def step(wanted: int, items: Iterable[Any]) -> tuple[list[Any], int]:
        """Return what this rank has got, and how many ranks go without."""
        fill = Fill(team, {team.rank: wanted}, lambda *_: items)
        lacking = fill.finish(lambda *_: items)
        return fill.items[team.rank], len(lacking)

    batches = chain(batches)  # a chain does not ask an iterator again that has ended
    own, missing = step(1, batches)
    while not missing:
        yield own[0]
        own, missing = step(1, batches)
    if missing == team.size:
        return
    if drop_last:
        say(f"drop_last=True leaves out the last {team.size - missing} batches, too few for a step.")
        return
    say(f"So that all ranks take equal steps, {missing} batches are repeated.")
    repeats, _ = step(1 - len(own), cycle(own))
    yield from own + repeats
