"""The usual transport: a gloo group beside the job's own, which never waits on a GPU.

`open_channel` connects it, or finds out on all ranks that this cannot be done, and falls back on the store.

The group is not made by ``new_group``, which would look for its peers' addresses where an earlier attempt of the job
may have left its own. Gloo's own timeout is out of the way, since older torch cannot change it. Each wait brings one.
"""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_distpart.distributed.channels.base import Channel, Wait, as_tensor
from lightning_distpart.distributed.channels.store import StoreChannel
from lightning_distpart.distributed.store import attempt, job_store
from lightning_distpart.distributed.timeouts import Timeouts
from lightning_distpart.errors import warn

_SECONDS_TO_CONNECT = 15.0
_SECONDS_FOR_EACH_RANK = 0.1
_GLOO_WAITS_LONGER = 5
"""While it connects, it waits so many times the timeout that it is given."""
_NO_TIMEOUT = timedelta(days=20)
_DATA_TAG = 1
_UNUSED_TAG = 2**20


class GlooChannel(Channel):
    """Collectives leave inference mode, because gloo's threads cannot write to inference tensors."""

    def __init__(self, group: Any, timeouts: Timeouts) -> None:
        super().__init__(group.rank(), group.size(), timeouts)
        self._group = group

    def start_bytes(self, message: bytes, room: int, patience: timedelta) -> Callable[[], list[bytes]]:
        """Gloo's ``all_gather`` goes round a ring. Here rank 0 hears all at once, and its answer goes down a tree."""
        with torch.inference_mode(False):
            mine = as_tensor(bytearray(message.ljust(room)))
            slots = mine.new_zeros((self.size, room))
            works = self._group.gather([] if self.rank else [list(slots)], [mine]), self._group.broadcast([slots])

        def finish() -> list[bytes]:
            for work in works:
                self._wait(work, patience)
            rows = slots.numpy()
            if not rows[0, 0]:  # no message begins with 0, but rank 0 answers even if its gather has failed
                self.close()
                raise RuntimeError("Connection closed by peer.")
            return [row.tobytes() for row in rows]

        return finish

    def broadcast(self, value: Any, src: int) -> Any:
        message = bytearray(pickle.dumps(value) if self.rank == src else 0)
        message = message.ljust(self.gather(len(message))[src])
        with torch.inference_mode(False):
            self._wait(self._group.broadcast(as_tensor(message), src), self.timeouts.collective)
        return pickle.loads(message)

    def combine(self, array: NDArray[Any], operation: "dist.ReduceOp.RedOpType") -> None:
        with torch.inference_mode(False):
            self._wait(self._group.allreduce(torch.from_numpy(array), operation), self.timeouts.collective)

    def send(self, tensor: torch.Tensor, rank: int) -> Wait:
        return partial(self._wait, self._group.send([tensor], rank, _DATA_TAG))

    def receive(self, tensor: torch.Tensor, rank: int) -> Wait:
        return partial(self._wait, self._group.recv([tensor], rank, _DATA_TAG))

    def close(self) -> None:
        super().close()
        close_connections(self._group)

    def _wait(self, work: Any, patience: timedelta) -> None:
        try:
            work.wait(patience)
        except RuntimeError:
            self.close()  # which frees the ranks that wait for this one, and gloo's thread
            raise


def close_connections(group: Any) -> None:
    """End the other ranks' waits for this one in a gloo group.

    Gloo closes all of a rank's connections when a wait runs out. A wait for a peer that has closed its own fails
    before it can run out, so every peer is tried.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def open_channel(timeouts: Timeouts) -> Channel:
    """Return a gloo channel if it works on all ranks, and else the store's. All ranks call it together."""
    store = StoreChannel(timeouts)
    # First the interface alone, because the ranks that do have it would wait for the one that does not.
    faults = store.gather(_fault_of(_device))
    if not any(faults):
        # The ranks have just met, so a long wait here means an address that cannot be reached.
        patience = timedelta(seconds=_SECONDS_TO_CONNECT + store.size * _SECONDS_FOR_EACH_RANK)
        timeout = min(patience, timeouts.collective * 3 / 4) / _GLOO_WAITS_LONGER
        trial: list[Any] = []  # kept until all ranks have connected
        faults = store.gather(_fault_of(lambda: trial.append(_connected("trial", timeout))))
    fault = next(filter(None, faults), None)
    if fault is None:
        return GlooChannel(_connected("group", _NO_TIMEOUT), timeouts)
    warn(
        f"Gloo cannot connect on rank {faults.index(fault)} ({fault}). The ranks agree on their data through the "
        "process group's store instead, which is slower for streams and for Scattered. To use gloo, set "
        "GLOO_SOCKET_IFNAME to a network interface that joins all nodes.",
        rank=store.rank,
    )
    return store


def _fault_of(step: Callable[[], object]) -> str | None:
    try:
        step()
    except (AttributeError, RuntimeError) as error:  # the first in a build of torch without gloo
        return " ".join(str(error).split())[-200:]
    return None


def _device() -> Any:
    gloo: Any = dist.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    return gloo.create_device(interface=interface) if interface else gloo.create_default_device()


def _connected(name: str, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [_device()]
    options._timeout = timeout
    options._threads = 1  # so that a broadcast follows its gather
    return gloo(dist.PrefixStore(f"{attempt()}/{name}", job_store()), dist.get_rank(), dist.get_world_size(), options)
