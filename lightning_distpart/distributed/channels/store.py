"""Messages through the process group's store, for a job in which gloo cannot connect. It is slow, but always there."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.distributed.channels.base import Channel, Wait
from lightning_distpart.distributed.store import connect, name_attempt, wait_until
from lightning_distpart.distributed.timeouts import Timeouts

_PART_BYTES = 2**22  # a TCPStore takes at most 8 MB in one request


class StoreChannel(Channel):
    """A message lies under a key, beside which "KEY/written" and "KEY/read" are set in turn. Then all are deleted."""

    def __init__(self, timeouts: Timeouts) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size(), timeouts)
        self._store: Any = dist.PrefixStore(name_attempt(timeouts.collective), connect())
        self._counts: Counter[str] = Counter()

    def start_bytes(self, message: bytes, room: int, patience: timedelta) -> Callable[[], list[bytes]]:
        name = self._next_key("gather")
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        self._write(keys[self.rank], message)
        self._await(keys, "written", patience)
        messages: list[bytes] = self._store.multi_get(keys)
        # All ranks have begun this round, so they have read the last.
        self._delete(f"gather/{self._counts['gather'] - 1}/{self.rank}")
        self._store.set(f"{keys[self.rank]}/read", "")
        if self.rank == 0:  # the store may end with this process, which may be about to raise
            self._await(keys, "read", patience)
        return lambda: messages

    def send(self, tensor: torch.Tensor, rank: int) -> Wait:
        key = self._next_key(f"{self.rank} to {rank}")
        self._write(key, _bytes_of(tensor).tobytes())

        def wait(patience: timedelta) -> None:
            self._await([key], "read", patience)
            self._delete(key)

        return wait

    def receive(self, tensor: torch.Tensor, rank: int) -> Wait:
        key = self._next_key(f"{rank} to {self.rank}")

        def wait(patience: timedelta) -> None:
            self._await([key], "written", patience)
            _bytes_of(tensor)[:] = np.frombuffer(self._store.get(key), np.uint8)
            self._store.set(f"{key}/read", "")

        return wait

    def _next_key(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}/{self._counts[kind]}"

    def _write(self, key: str, message: bytes) -> None:
        for start in range(0, len(message), _PART_BYTES):
            self._store.append(key, message[start : start + _PART_BYTES])
        self._store.set(f"{key}/written", "")

    def _delete(self, key: str) -> None:
        for suffix in ("", "/written", "/read"):
            self._store.delete_key(key + suffix)

    def _await(self, keys: list[str], state: str, patience: timedelta) -> None:
        flags = [f"{key}/{state}" for key in keys]
        wait_until(lambda: self._store.check(flags), patience)


def _bytes_of(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return tensor.view(-1).view(torch.uint8).numpy()
