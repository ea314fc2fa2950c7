"""What a `Team` needs of a transport."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.runtime.timeouts import Timeouts

Wait = Callable[[timedelta], object]
"""Waits at most so long for something that has been begun."""


class Channel(ABC):
    """All ranks call each method together, but for `send` and `receive`. A wait that fails raises `RuntimeError`.

    Everything follows from `gather_bytes`. A subclass overrides what its transport does better.
    """

    can_send = True
    """Whether it has `send` and `receive`."""

    def __init__(self, rank: int, size: int, timeouts: Timeouts) -> None:
        self.rank, self.size, self.timeouts = rank, size, timeouts

    @abstractmethod
    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Return every rank's message."""

    def gather_small(self, message: bytes, room: int) -> list[Any] | None:
        """Gather pickles in one collective. Return None if any is empty; or, optionally, longer than ``room``."""
        messages = self.gather_bytes(message)
        return list(map(pickle.loads, messages)) if all(messages) else None

    def gather(self, value: Any) -> list[Any]:
        return list(map(pickle.loads, self.gather_bytes(pickle.dumps(value))))

    def gather_on_first(self, value: Any) -> list[Any] | None:
        messages = self.gather_bytes(pickle.dumps(value))
        return None if self.rank else list(map(pickle.loads, messages))

    def from_first(self, value: Any) -> Any:
        return self.gather(None if self.rank else value)[0]

    def broadcast(self, raw: torch.Tensor, src: int) -> None:
        fill(raw, self.gather_bytes(bytes_of(raw) if self.rank == src else b"")[src])

    def start_combining(self, array: NDArray[Any], operation: "dist.ReduceOp.RedOpType") -> Callable[[], object]:
        """Reduce in place, at the latest when the returned function is called."""
        operations = {dist.ReduceOp.SUM: np.add, dist.ReduceOp.MAX: np.maximum, dist.ReduceOp.BOR: np.bitwise_or}
        array[...] = reduce(operations[operation], self.gather(array))
        return tuple

    def start_vote(self, flags: int) -> Callable[[], int]:
        """Give up to 8 flags. Return the function that waits for those that any rank has set."""
        array = np.array([flags], np.uint8)
        return partial(_when_combined, self.start_combining(array, dist.ReduceOp.BOR), array)

    def meet(self, patience: timedelta) -> None:
        """Wait for all ranks."""
        self.gather_bytes(b"")

    def send(self, tensor: torch.Tensor, rank: int) -> Wait:
        raise NotImplementedError

    def receive(self, tensor: torch.Tensor, rank: int) -> Wait:
        raise NotImplementedError

    def renew_votes(self) -> None:
        """Forget any vote that only some ranks have given, as in a run that was interrupted."""

    def hang_up(self) -> None:
        """End the other ranks' waits for this one on this channel, which is of no use afterwards."""

    def set_timeouts(self, timeouts: Timeouts) -> None:
        self.timeouts = timeouts

    @property
    def is_open(self) -> bool:
        return True


def _when_combined(wait: Callable[[], object], array: NDArray[Any]) -> int:
    wait()
    return int(array[0])


def bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.view(-1).view(torch.uint8).numpy().tobytes()


def fill(tensor: torch.Tensor, data: bytes) -> None:
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
