"""This package's connection to the process group's store, the key-value server through which the ranks have met.

Unlike a collective, the store needs no other rank to take part, so it serves when one is stuck. It usually lives in
rank 0's process. Its methods raise `RuntimeError` once that has ended.
"""

import pickle
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

LOOKS_IN_A_SECOND = 1000
"""By all ranks together, which bounds the load on the store."""
_LONGEST_PAUSE = 0.25
_connections: "weakref.WeakKeyDictionary[object, Any]" = weakref.WeakKeyDictionary()
_attempts: "weakref.WeakKeyDictionary[object, str]" = weakref.WeakKeyDictionary()


def job_store() -> Any:
    """Return the process group's own connection. Unlike the group, which a model may hold, it goes when that ends."""
    return dist.distributed_c10d._get_default_store()


def connect() -> Any:
    """Return a connection of our own where torch can make one. The group's is blocked while any thread waits on it."""
    world = dist.group.WORLD
    if world not in _connections:
        store = job_store()
        store.check(["lightning_distpart"])  # fails at once if the host is gone, where a new connection would wait
        with suppress(AttributeError, RuntimeError):
            store = store.clone()
        _connections[world] = dist.PrefixStore("lightning_distpart", store)
    return _connections[world]


def poll(condition: Callable[[], object], seconds: float, ranks: int) -> bool:
    """Return whether the condition comes true in time. The store's own wait would block the watchdog's connection."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited > seconds:
            return False
        time.sleep(max(min(waited / 8, _LONGEST_PAUSE), ranks / LOOKS_IN_A_SECOND))
    return True


def wait_until(condition: Callable[[], object], patience: timedelta) -> None:
    seconds = patience.total_seconds()
    if not poll(condition, seconds, dist.get_world_size()):
        raise RuntimeError(f"Timed out after {seconds:g} s, waiting for the other ranks.")


def attempt() -> str:
    """Return the name that the ranks have last agreed on. It is empty until they have."""
    return _attempts.get(dist.group.WORLD, "") if dist.is_initialized() else ""


def name_attempt(patience: timedelta) -> str:
    """Agree on a name that is new to the store. All ranks call it together.

    Under ``torchrun`` the store outlives a restart, with whatever the last attempt has left there. Rank 0 offers a
    random name, and confirms it once all have joined. An old offer either was confirmed before this rank came, or
    never will be, so a rank accepts only a name that is confirmed after it has joined.
    """
    store = connect()
    offered = joined = ""

    def is_confirmed() -> bool:
        nonlocal offered, joined
        # The offer is read first. Otherwise rank 0 could confirm our name and offer its next between the two reads.
        name = store.get("offer").decode() if store.check(["offer"]) else ""
        if joined and store.check([f"{joined}/confirmed"]):
            return True
        if name != offered:
            offered = name
            if not store.check([f"{name}/confirmed"]):
                joined = name
                store.add(f"{name}/joined", 1)
        return False

    if dist.get_rank():
        wait_until(is_confirmed, patience)
    else:
        joined = uuid.uuid4().hex
        store.set("offer", joined)
        wait_until(lambda: store.add(f"{joined}/joined", 0) == dist.get_world_size() - 1, patience)
        store.set(f"{joined}/confirmed", "")
    _attempts[dist.group.WORLD] = joined
    return joined


class SharedSet:
    """Values that any rank may add and read at any time. Sets with the same name are the same."""

    def __init__(self, name: str) -> None:
        self._name = f"{attempt()}/{name}"

    def add(self, key: str, value: object) -> int | None:
        """Return how many there are now, or None if some rank has added this key before."""
        store = self._store()
        if store.add(f"key/{key}", 1) > 1:
            return None
        count: int = store.add("count", 1)
        store.set(str(count), pickle.dumps(value))
        return count

    def __len__(self) -> int:
        return int(self._store().add("count", 0))

    def values(self) -> list[Any]:
        return [pickle.loads(self._store().get(str(number + 1))) for number in range(len(self))]

    def _store(self) -> Any:
        return dist.PrefixStore(self._name, connect())
