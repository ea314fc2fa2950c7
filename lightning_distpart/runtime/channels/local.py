"""The gloo group of a job on one host, with a quicker way for the small collectives that a step may hold.

Gloo passes each message through threads of its own. Waking those takes longer than the rest of the package's step.
"""

import pickle
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.runtime.channels.base import reduce_into
from lightning_distpart.runtime.channels.gloo import GlooChannel
from lightning_distpart.runtime.channels.links import Links, connect
from lightning_distpart.runtime.timeouts import Timeouts

_MOST_RANKS = 16  # each sends to all the others


class LocalChannel(GlooChannel):
    """Notes and numbers have links of their own, so that ranks in different collectives never misread each other."""

    def __init__(self, group: "dist.ProcessGroup", timeouts: Timeouts, notes: Links, numbers: Links) -> None:
        super().__init__(group, timeouts)
        self._notes, self._numbers = notes, numbers
        self.set_timeouts(timeouts)

    def gather_small(self, message: bytes, room: int) -> list[Any] | None:
        if room > self._notes.room:
            return super().gather_small(message, room)
        messages = self._notes.start_gather(message if len(message) <= self._notes.room else b"")()
        return list(map(pickle.loads, messages)) if all(messages) else None

    def start_combining(self, array: NDArray[Any], operation: "dist.ReduceOp.RedOpType") -> Callable[[], object]:
        if array.nbytes > self._numbers.room:
            return super().start_combining(array, operation)
        return partial(_combine, array, operation, self._numbers.start_gather(array.tobytes()))

    def meet(self, patience: timedelta) -> None:
        try:
            super().meet(patience)
        except RuntimeError:  # gloo has closed its connections, to free the ranks that wait for this one elsewhere
            self.hang_up()
            raise

    def hang_up(self) -> None:
        self._notes.hang_up()
        self._numbers.hang_up()

    def set_timeouts(self, timeouts: Timeouts) -> None:
        super().set_timeouts(timeouts)
        for links in (self._notes, self._numbers):
            links.set_timeout(timeouts.collective.total_seconds())


def local_if_possible(gloo: GlooChannel) -> GlooChannel:
    """All ranks call it together, and get the same kind."""
    if gloo.size > _MOST_RANKS or (notes := connect(gloo)) is None or (numbers := connect(gloo)) is None:
        return gloo
    group = gloo.group()
    assert group is not None
    return LocalChannel(group, gloo.timeouts, notes, numbers)


def _combine(array: NDArray[Any], operation: "dist.ReduceOp.RedOpType", wait: Callable[[], list[bytes]]) -> None:
    reduce_into(array, [np.frombuffer(message, array.dtype).reshape(array.shape) for message in wait()], operation)
