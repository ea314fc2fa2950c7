"""Readers that do not depend on the number of workers, as virtual devices need.

Each virtual device has a fixed number of readers, and so the same batches everywhere. The readers are spread over
whatever workers there are. With workers to spare, several hold a copy of one reader: all the copies read, and they take
turns to transform and collate.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lightning_distpart.runtime.pool import Call, Job, PendingCall, Pool, Reader

_MOST_READERS, _MOST_IN_A_MIXTURE = 4, 8


def readers_for_each_device(num_shards: int, devices: int) -> int:
    """As many as can each have a shard of their own. Checkpoints rely on this rule."""
    return max(min(num_shards // devices, _MOST_READERS), 1)


def readers_in_a_mixture(shards_of_tasks: list[int], devices: int) -> int:
    """The same where a device draws equally from all its readers, so they must have nearly equal shares too."""

    def excess(readers: int) -> float:
        """The largest share over the mean one."""
        return max(-(-shards // (readers * devices)) * readers * devices / shards for shards in shards_of_tasks)

    most = max(min(min(shards_of_tasks) // devices, _MOST_IN_A_MIXTURE), 1)
    return max(readers for readers in range(1, most + 1) if excess(readers) <= 1.05 * excess(1))


class DeviceReaders:
    """Stands in for the pool, for one virtual device. ``turn`` is its place among ``turns`` on this rank."""

    def __init__(self, pool: Pool, turn: int, turns: int, readers: int) -> None:
        self._pool, self._turn, self._turns = pool, turn, turns
        self.jobs: Mapping[Any, Job] = pool.jobs
        self._copies = max(pool.size // (turns * readers), 1)
        self._starts: dict[int, Callable[[Job], Reader]] = {}
        self._asked: dict[int, int] = {}
        self._missed: dict[tuple[int, int], list[int]] = {}
        """For each copy of a reader, the sizes of the requests that have gone to the others since its last."""

    def submit(self, reader: int, call: Call) -> PendingCall:
        if call.start_reader is not None:
            self._starts[reader], self._asked[reader] = call.start_reader, 0
            self._missed |= {(reader, copy): [] for copy in range(self._copies)}
        asked = self._asked[reader]
        self._asked[reader], own = asked + 1, asked % self._copies
        request = call.request._replace(missed=tuple(self._missed[reader, own]), is_copied=self._copies > 1)
        for copy in range(self._copies):
            self._missed[reader, copy] = [] if copy == own else [*self._missed[reader, copy], call.request.samples]
        number = reader * self._turns + self._turn  # so that one step's batches come from different workers
        start = self._starts[reader] if asked < self._copies else None
        worker = (number * self._copies + own) % self._pool.size
        return self._pool.submit(worker, replace(call, start_reader=start, request=request, reader=number))

    def result(self, pending: PendingCall) -> Any:
        return self._pool.result(pending)
