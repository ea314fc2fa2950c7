"""Opening a gloo group beside the job's own, or finding out together that this cannot be done."""

import os
import warnings
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.runtime.channels.base import Channel
from lightning_distpart.runtime.channels.gloo import GlooChannel
from lightning_distpart.runtime.channels.local import local_if_possible
from lightning_distpart.runtime.channels.store import StoreChannel
from lightning_distpart.runtime.timeouts import Timeouts, can_set_timeout

_TO_CONNECT, _FOR_EACH_RANK = timedelta(seconds=15), timedelta(seconds=0.1)


def open_channel(timeouts: Timeouts) -> Channel:
    """All ranks call it together, and get the same kind."""
    store = StoreChannel(timeouts)
    gloo, faults = None, store.gather(_interface_fault())
    if not any(faults):
        gloo, fault = _connect(timeouts, store.size)
        faults = store.gather(fault)
    if gloo is not None and not any(faults):
        return local_if_possible(gloo)
    if gloo is not None:
        dist.destroy_process_group(gloo.group())
    if store.rank == 0:
        rank, fault = next((rank, fault) for rank, fault in enumerate(faults) if fault)
        warnings.warn(
            f"Gloo cannot connect on rank {rank} ({fault}). The ranks agree on their data through the process group's "
            "store instead, which is slower for streams and for Scattered. To use gloo, set GLOO_SOCKET_IFNAME to a "
            "network interface that joins all nodes.",
            PartitionWarning,
            stacklevel=2,
        )
    return store


def _interface_fault() -> str | None:
    """Looked for first, because the ranks that do have the interface would wait for the one that does not."""
    if not dist.is_gloo_available():
        return "this build of PyTorch has no gloo"
    gloo: Any = dist.ProcessGroupGloo
    for name in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        try:
            gloo.create_device(interface=name)
        except RuntimeError:
            return f"it finds no interface {name!r}"
    return None


def _connect(timeouts: Timeouts, size: int) -> tuple[GlooChannel | None, str | None]:
    """The ranks have just met, so a long wait here means an address that cannot be reached."""
    patience = min(_TO_CONNECT + size * _FOR_EACH_RANK, timeouts.collective / 2)
    try:
        group = dist.new_group(backend="gloo", timeout=patience if can_set_timeout() else timeouts.collective)
        channel = GlooChannel(group, timeouts)
        channel.set_timeouts(timeouts)
    except RuntimeError as error:
        return None, " ".join(str(error).split())[:200]
    return channel, None
