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

    def __init__(self, group: "dist.ProcessGroup", timeouts: Timeouts, notes: Links, votes: Links) -> None:
        super().__init__(group, timeouts)
        self._notes, self._votes = notes, votes
        self.set_timeouts(timeouts)
        weakref.finalize(group, self._hang_up_links)  # as gloo does at destroy_process_group()

    def gather_small(self, message: bytes, room: int) -> list[Any] | None:
        if room > self._notes.room:
            return super().gather_small(message, room)
        messages = self._notes.start_gather(message if len(message) <= self._notes.room else b"")()
        return list(map(pickle.loads, messages)) if all(messages) else None

    def start_vote(self, flags: int) -> Callable[[], int]:
        wait = self._votes.start_gather(flags.to_bytes(1, "little"))
        return lambda: reduce(or_, b"".join(wait()))

    def renew_votes(self) -> None:
        self._votes = connect(self) or self._votes
        self._votes.set_timeout(self.timeouts.collective.total_seconds())

    def hang_up(self) -> None:
        super().hang_up()
        self._hang_up_links()

    def _hang_up_links(self) -> None:
        self._notes.hang_up()
        self._votes.hang_up()

    def set_timeouts(self, timeouts: Timeouts) -> None:
        super().set_timeouts(timeouts)
        for links in (self._notes, self._votes):
            links.set_timeout(timeouts.collective.total_seconds())


def local_if_possible(gloo: GlooChannel) -> GlooChannel:
    """All ranks call it together, and get the same kind."""
    if gloo.size > _MOST_RANKS or (notes := connect(gloo)) is None or (votes := connect(gloo)) is None:
        return gloo
    group = gloo.group()
    assert group is not None
    return LocalChannel(group, gloo.timeouts, notes, votes)
