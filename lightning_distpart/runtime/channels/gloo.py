"""A gloo group beside the job's own, which never waits on a GPU."""

import pickle
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.runtime.channels.base import Channel, Wait
from lightning_distpart.runtime.timeouts import Timeouts, set_timeout

_SHORTEST_WAIT_SECONDS = 0.1  # to gloo, none at all means its default
_DATA_TAG = 1  # apart from the meetings, which a rank that has its data goes on to
_NOTES_TAG = 2
_UNUSED_TAG = 2**20
_MOST_RANKS_THROUGH_FIRST = 16  # what rank 0 sends grows with the square of their number


class GlooChannel(Channel):
    """Collectives leave inference mode, because gloo's threads cannot write to inference tensors."""

    def __init__(self, group: "dist.ProcessGroup", timeouts: Timeouts) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size(), timeouts)
        self.group = weakref.ref(group)  # so that destroy_process_group() really frees it

    def gather_bytes(self, message: bytes) -> list[bytes]:
        return self.gather(message)

    def gather_small(self, message: bytes, room: int) -> list[Any] | None:
        with torch.inference_mode(False):
            # A pickle never begins with a zero byte, so a slot of zeros says that this rank's did not fit.
            mine = bytearray(message.ljust(room, b"\0")) if len(message) <= room else bytearray(room)
            slots = torch.empty((self.size, room), dtype=torch.uint8, device="cpu")
            if self.size <= _MOST_RANKS_THROUGH_FIRST:
                self._gather_through_first(slots, torch.frombuffer(mine, dtype=torch.uint8))
            else:
                dist.all_gather(list(slots), torch.frombuffer(mine, dtype=torch.uint8), group=self.group())
        rows = slots.numpy()
        return [pickle.loads(row) for row in rows] if rows[:, 0].all() else None

    def _gather_through_first(self, slots: torch.Tensor, mine: torch.Tensor) -> None:
        """Streams do this at every step. Direct messages pass through fewer threads than a collective does."""
        group: Any = self.group()
        if self.rank:
            answer = group.recv([slots], 0, _NOTES_TAG)
            self._wait_for([group.send([mine], 0, _NOTES_TAG), answer])
        else:
            slots[0], peers = mine, range(1, self.size)
            self._wait_for([group.recv([slots[peer]], peer, _NOTES_TAG) for peer in peers])
            self._wait_for([group.send([slots], peer, _NOTES_TAG) for peer in peers])

    def _wait_for(self, requests: list[Any]) -> None:
        for request in requests:
            request.wait(self.timeouts.collective)

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with torch.inference_mode(False), torch.device("cpu"):
            dist.all_gather_object(values, value, group=self.group())
        return values

    def gather_on_first(self, value: Any) -> list[Any] | None:
        values = None if self.rank else [None] * self.size
        with torch.inference_mode(False), torch.device("cpu"):
            dist.gather_object(value, values, group=self.group())
        return values

    def from_first(self, value: Any) -> Any:
        values = [value]
        with torch.inference_mode(False), torch.device("cpu"):
            dist.broadcast_object_list(values, 0, self.group())
        return values[0]

    def broadcast(self, raw: torch.Tensor, src: int) -> None:
        dist.broadcast(raw, src, self.group())

    def start_combining(self, array: NDArray[Any], operation: "dist.ReduceOp.RedOpType") -> Callable[[], object]:
        with torch.inference_mode(False):
            work: Any = dist.all_reduce(torch.from_numpy(array), operation, self.group(), async_op=True)
        return work.wait  # type: ignore[no-any-return]

    def meet(self, patience: timedelta) -> None:
        """Unlike PyTorch's barriers it gives up on any rank, and leaves no thread waiting."""
        if self.rank == 0:
            turns = [(exchange, peer) for exchange in (dist.irecv, dist.isend) for peer in range(1, self.size)]
        else:
            turns = [(dist.isend, 0), (dist.irecv, 0)]
        deadline = time.monotonic() + patience.total_seconds()
        try:
            for exchange, peer in turns:
                request: Any = exchange(torch.zeros(1, device="cpu"), peer, self.group())
                request.wait(timedelta(seconds=max(deadline - time.monotonic(), _SHORTEST_WAIT_SECONDS)))
        except RuntimeError:
            self.hang_up()
            raise

    def hang_up(self) -> None:
        close_connections(self.group())

    def send(self, tensor: torch.Tensor, rank: int) -> Wait:
        return dist.isend(tensor, rank, self.group(), _DATA_TAG).wait  # type: ignore[union-attr]

    def receive(self, tensor: torch.Tensor, rank: int) -> Wait:
        return dist.irecv(tensor, rank, self.group(), _DATA_TAG).wait  # type: ignore[union-attr]

    def set_timeouts(self, timeouts: Timeouts) -> None:
        super().set_timeouts(timeouts)
        if (group := self.group()) is not None:
            set_timeout(group, timeouts.collective)

    @property
    def is_open(self) -> bool:
        return self.group() is not None


def close_connections(group: "dist.ProcessGroup | None") -> None:
    """End the other ranks' waits for this one in a group of all ranks, if it has gloo.

    Gloo closes all of a rank's connections when a wait runs out. A wait for a peer that has closed its own fails
    before it can run out, so every peer is tried.
    """
    if group is None or "gloo" not in dist.get_backend(group):
        return
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            request: Any = dist.irecv(torch.zeros(1, device="cpu"), peer, group, _UNUSED_TAG)
            request.wait(timedelta(milliseconds=1))
