"""The gloo group of a job on one host, with a quicker way for the small collectives that a step may hold.

Gloo passes each message through threads of its own. Waking those can take longer than all else in a step of ours.
"""

import pickle
import weakref
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch.distributed as dist

from lightning_distpart.runtime.channels.gloo import GlooChannel
from lightning_distpart.runtime.channels.links import Links, connect
from lightning_distpart.runtime.timeouts import Timeouts

_MOST_RANKS = 16  # each sends to all the others


class LocalChannel(GlooChannel):
    """Notes and votes have links of their own, so that ranks in different collectives never misread each other."""

    def __init__(self, group: "dist.ProcessGroup", timeouts: Timeouts, notes: Links) -> None:
        super().__init__(group, timeouts)
        self._notes = notes
        self._votes: Links | None = None
        """Connected for each run that votes."""
        self.set_timeouts(timeouts)
        weakref.finalize(group, self._hang_up_links)  # as gloo does at destroy_process_group()

    def gather_small(self, message: bytes, room: int) -> list[Any] | None:
        if room > self._notes.room:
            return super().gather_small(message, room)
        messages = self._notes.start_gather(message if len(message) <= self._notes.room else b"")()
        return list(map(pickle.loads, messages)) if all(messages) else None

    def start_vote(self, flags: int) -> Callable[[], int]:
        if self._votes is None:
            return super().start_vote(flags)
        wait = self._votes.start_gather(flags.to_bytes(1, "little"))
        return lambda: reduce(or_, b"".join(wait()))

    def renew_votes(self) -> None:
        self._votes = connect(self)
        self.set_timeouts(self.timeouts)

    def hang_up(self) -> None:
        super().hang_up()
        self._hang_up_links()

    def _hang_up_links(self) -> None:
        for links in filter(None, (self._notes, self._votes)):
            links.hang_up()

    def set_timeouts(self, timeouts: Timeouts) -> None:
        super().set_timeouts(timeouts)
        for links in filter(None, (self._notes, self._votes)):
            links.set_timeout(timeouts.collective.total_seconds())


def local_if_possible(gloo: GlooChannel) -> GlooChannel:
    """All ranks call it together, and get the same kind."""
    if gloo.size > _MOST_RANKS or (notes := connect(gloo)) is None:
        return gloo
    group = gloo.group()
    assert group is not None
    return LocalChannel(group, gloo.timeouts, notes)
