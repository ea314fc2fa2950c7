"""How long a rank waits for the others, going by what the user has given the strategy and the process group."""

from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_distpart.distributed.store import job_store

DEFAULT_TIMEOUT = timedelta(minutes=30)
"""That of Lightning's strategies, and of PyTorch for every backend but NCCL."""
_NCCL_DEFAULT = timedelta(minutes=10)
# A rank that dies closes its connections, so a long wait only ever covers a peer that is slow.
_LONG_WAIT = timedelta(days=1)

of_strategy: timedelta | None = None
"""What the user gave the running Trainer's strategy. Lightning ignores it if the process group was there before."""


class Timeouts(NamedTuple):
    """The limits of a job's waits."""

    group: timedelta
    """For the default process group's collectives, such as DDP's."""
    collective: timedelta
    """For this package's."""
    long_wait: timedelta
    """For work that may rightly take hours, such as ``setup``."""


def job_timeouts() -> Timeouts:
    """Return the limits. A group does not record whether its timeout was given, so the default counts as not given."""
    world: Any = dist.group.WORLD
    found = []
    for device in getattr(world, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):  # not every backend shows its options
            found.append(world._get_backend(device).options._timeout)
    defaults = [DEFAULT_TIMEOUT]
    if not found:  # init_process_group gives its store the same timeout
        found = [job_store().timeout]
        defaults += [_NCCL_DEFAULT, timedelta(minutes=5)]  # the last is a store's own
    elif "nccl" in str(dist.get_backend()):
        defaults.append(_NCCL_DEFAULT)
    given = [timeout for timeout in found if timeout not in defaults]
    if of_strategy is not None:
        given.append(of_strategy)
    return Timeouts(min(found), min(given, default=DEFAULT_TIMEOUT), min(given, default=_LONG_WAIT))
