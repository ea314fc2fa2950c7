"""Standing between one of a Trainer's loops and its loaders.

That is how the package knows a Trainer's own reads from a look at the data, and which batch the Trainer has in hand.
"""

from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from lightning_distpart.core.schedule import GivenBatch
from lightning_distpart.loading.driver import trainer_is_reading
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer.internals.loaders import batches_completed, iterating, prefetches


class Relay:
    """Takes part in a loop's reads."""

    def begin_pass(self, loaders: list[Any]) -> list[Any]:
        """Return what to iterate in place of each loader."""
        return loaders

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        """Return what ``fetch`` does, or raise its ``StopIteration``."""
        return fetch()


class Fetched(NamedTuple):
    """One batch of a ``CombinedLoader``."""

    batch_idx: int
    dataloader_idx: int
    given: list[tuple[GivenBatch, ...]]
    """What each loader gave, for each virtual device in training. It is empty for one that is not ours or has ended."""


class Reads:
    """Intercepts a loop's ``CombinedLoader``. ``trainer.train_dataloader`` and its kin stay as they are."""

    def __init__(self, loop: Any, combined: Any) -> None:
        self.combined = combined
        self.loaders: list[Any] = combined.flattened
        self.loop = loop
        self.in_steps: Callable[[Any], Any] | None = None
        """Returns what gives a loader's batches for all of a rank's virtual devices at once. Relays see each alone."""
        self._kind = type(combined)
        self._relays: list[Relay] = []
        self._fetch = partial(self._kind.__next__, combined)
        self._schedules = [loader.sampler if isinstance(loader, PartitionedLoader) else None for loader in self.loaders]
        self._latest: deque[Fetched | None] = deque([None, None], maxlen=2)
        self._completed = 0
        """The batches that the loop had finished at the latest fetch."""
        combined.__class__ = _intercepted(self._kind)  # type: ignore[arg-type]
        combined.reads = self

    def add(self, relay: Relay) -> None:
        """Put a relay round those that were added before."""
        self._relays.append(relay)
        self._fetch = partial(relay.fetch, self._fetch)

    def remove(self) -> None:
        self.combined.__class__ = self._kind
        del self.combined.reads

    def in_hand(self) -> Fetched | None:
        """Return the batch that the Trainer's hooks are being given, if they are."""
        if trainer_is_reading.get() or batches_completed(self.loop) != self._completed:
            return None
        return self._latest[0 if prefetches(self.loop) else 1]

    def begin_pass(self) -> Any:
        self._latest.extend([None, None])
        loaders = self.loaders
        for relay in self._relays:
            loaders = relay.begin_pass(loaders)
        if self.in_steps is not None:
            loaders = list(map(self.in_steps, loaders))
        token = trainer_is_reading.set(True)
        try:
            with iterating(self.combined, loaders):
                return self._kind.__iter__(self.combined)
        finally:
            trainer_is_reading.reset(token)

    def fetch(self) -> Any:
        self._completed = batches_completed(self.loop)
        self._latest.append(None)
        token = trainer_is_reading.set(True)
        try:
            batch, batch_idx, dataloader_idx = self._fetch()
        finally:
            trainer_is_reading.reset(token)
        given = [() if one is None or one.has_run_out else one.last_step() for one in self._schedules]
        self._latest[1] = Fetched(batch_idx, dataloader_idx, given)
        return batch, batch_idx, dataloader_idx


@cache
def _intercepted(kind: type) -> type:
    """Return a subclass, because Python looks for ``__iter__`` and ``__next__`` only in an object's class."""

    class Intercepted(kind):  # type: ignore[misc,valid-type]
        def __iter__(self) -> Any:
            return self.reads.begin_pass()

        def __next__(self) -> Any:
            return self.reads.fetch()

        def __reduce__(self) -> tuple[Any, ...]:
            return object.__new__, (kind,), {**vars(self), "reads": None}

    return Intercepted
