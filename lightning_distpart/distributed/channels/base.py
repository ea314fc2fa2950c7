"""What a `Team` needs of a transport, and the collectives that follow from that."""

import pickle
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.data.ids import differ
from lightning_distpart.distributed.timeouts import Timeouts

Wait = Callable[[timedelta], object]
"""Waits at most so long for something that has been begun."""

_LARGEST_SLOT = 2**16
_HEADER = struct.Struct("<bq")  # the purpose, and the length of the pickle that follows


class Purpose(IntEnum):
    """Travels with a gather, so that ranks in different collectives do not misread each other."""

    MEETING = 1
    BLOCKING = 2
    EXCHANGE = 3
    """This and the next run in the background."""
    VOTE = 4


@dataclass(eq=False)
class Channel(ABC):
    """All ranks call each method together, but for `send` and `receive`. A wait that fails raises `RuntimeError`.

    Everything follows from `start_bytes`. A subclass overrides what its transport does better.
    """

    rank: int
    size: int
    timeouts: Timeouts

    can_send = True
    """Whether it has `send` and `receive`."""
    is_closed = False
    _slot_bytes = 1024
    """Gathers of every purpose begin with a slot of this size, because gloo aborts if the ranks' sizes differ."""

    @abstractmethod
    def start_bytes(self, message: bytes, room: int, patience: timedelta) -> Callable[[], list[bytes]]:
        """Begin to gather messages of at most ``room`` bytes. Return the function that gives them, maybe padded."""

    def start_gather(self, value: Any, purpose: Purpose, patience: timedelta) -> Callable[[], list[Any]]:
        """Return the function that waits for every rank's value. For large values it holds a second collective."""
        message = pickle.dumps(value)
        room = self._slot_bytes - _HEADER.size
        wait = self.start_bytes(_HEADER.pack(purpose, len(message)) + message[:room], self._slot_bytes, patience)

        def finish() -> list[Any]:
            slots = wait()
            purposes, lengths = zip(*map(_HEADER.unpack_from, slots), strict=True)
            if differ(purposes):
                if purpose < Purpose.EXCHANGE <= max(purposes):  # only some ranks began it, in a pass that was left
                    return self.start_gather(value, purpose, patience)()
                raise RuntimeError("The ranks have not made the same collectives in the same order.")
            longest = max(lengths)
            if longest <= room:
                return [pickle.loads(slot[_HEADER.size :]) for slot in slots]
            if purpose is Purpose.EXCHANGE:  # each step has one, so make room for the next
                self._slot_bytes = min(2 * longest, _LARGEST_SLOT)
            return list(map(pickle.loads, self.start_bytes(message, longest, patience)()))

        return finish

    def gather(self, value: Any) -> list[Any]:
        return self.start_gather(value, Purpose.BLOCKING, self.timeouts.collective)()

    def broadcast(self, value: Any, src: int) -> Any:
        return self.gather(value)[src]

    def combine(self, array: NDArray[Any], operation: "dist.ReduceOp.RedOpType") -> None:
        """Reduce in place."""
        operations = {dist.ReduceOp.SUM: np.add, dist.ReduceOp.MAX: np.maximum, dist.ReduceOp.BOR: np.bitwise_or}
        array[...] = reduce(operations[operation], self.gather(array))

    def close(self) -> None:
        """End the other ranks' waits for this one, where the transport can."""
        self.is_closed = True

    def send(self, tensor: torch.Tensor, rank: int) -> Wait:
        raise NotImplementedError

    def receive(self, tensor: torch.Tensor, rank: int) -> Wait:
        raise NotImplementedError


def as_tensor(message: bytearray) -> torch.Tensor:
    return torch.frombuffer(message, dtype=torch.uint8)
