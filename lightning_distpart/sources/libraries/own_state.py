"""The state that a stream keeps itself: saving it as torchdata does, and copying the stream so as not to move it."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_distpart.runtime.copies import is_plain_object
from lightning_distpart.runtime.epochs import tell_epoch
from lightning_distpart.runtime.seeding import generator_states, generators_unused_since, set_generator_states
from lightning_distpart.runtime.source import Sample
from lightning_distpart.sources.libraries import hugging_face

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 1000
_FEWEST_BETWEEN_SNAPSHOTS = 16
_MOST_BETWEEN_SNAPSHOTS = 1024
_SNAPSHOT_LAG = 8


class Snapshot(NamedTuple):
    """A stream's own ``state_dict()`` from just before the sample at ``position``."""

    position: int
    digest: str
    """Of that sample, to check that loading the state leads to it."""
    state: Any
    first: str
    """The fingerprint of the pass's first sample, to check that the stream carries nothing from earlier passes."""


class Snapshots:
    """Those of one pass. Make it when the global generators have just been seeded. ``digest`` fingerprints a sample."""

    def __init__(self, digest: Callable[[Sample], str]) -> None:
        self._digest, self._seeded = digest, generator_states()
        self._taken: deque[Snapshot] = deque()
        self._first = ""

    def taking(self, samples: Iterator[Sample], holder: object, position: int) -> Iterator[Sample]:
        """Yield the samples, and take the stream's state now and then: less often later on, and if it is large.

        The state does not hold the global generators, so it is of no use once the stream has drawn from them.
        """
        while generators_unused_since(self._seeded) and (taken := _state_of(holder)):
            state, values = taken
            gap = max(min(position // 16, _MOST_BETWEEN_SNAPSHOTS), values, _FEWEST_BETWEEN_SNAPSHOTS)
            given = 0
            for given, sample in enumerate(islice(samples, gap), 1):
                if given == 1:
                    digest = self._digest(sample)
                    self._first = self._first or digest
                    self._taken.append(Snapshot(position, digest, state, self._first))
                yield sample
            if given < gap:
                return
            position += gap
        yield from samples

    def before(self, position: int) -> Snapshot | None:
        """Return the latest that is some way before this position, so that a resume has two samples to check."""
        while len(self._taken) > 1 and self._taken[1].position + _SNAPSHOT_LAG <= position:
            self._taken.popleft()
        return self._taken[0] if self._taken else None

    def load(self, stream: Any, snapshot: Snapshot) -> tuple[Iterable[Sample], Iterator[Sample] | None]:
        """Return a copy of the stream in that state, and its iterator if that holds the state. Raise if it is unfit.

        It is a copy because some streams begin every later pass at a state that was once loaded.
        """
        self._first = self._first_digest(private_copy(stream))
        set_generator_states(self._seeded)  # reading that sample may have drawn from them
        iterable = private_copy(stream)
        iterator = None if has_own_state(iterable) else iter(iterable)
        holder: Any = iterable if iterator is None else iterator
        if self._first != snapshot.first or holder is stream:
            raise ValueError("The stream begins with another sample, or cannot be copied.")
        holder.load_state_dict(copy.deepcopy(snapshot.state))
        return iterable, iterator

    def begin_alike(self, stream: Any, resumed: Iterable[Sample], pass_number: int) -> bool:
        """Whether a stream begins that pass as does the copy which has read the pass before in its place."""
        untouched = private_copy(stream)
        for one in (untouched, resumed):
            tell_epoch(one, pass_number)
        with suppress(Exception):
            return self._first_digest(untouched) == self._first_digest(resumed)
        return False

    def _first_digest(self, iterable: Iterable[Sample]) -> str:
        return next(map(self._digest, islice(iterable, 1)), "")


def private_copy(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy objects, containers and generators. Unlike ``deepcopy``, share the data, models, functions and files."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if hugging_face.is_hugging_face_stream(value):
        copies[id(value)] = hugging_face.private_copy(value)
        copies[id(value)].set_epoch(getattr(value, "epoch", 0))
    elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        copies[id(value)] = copy.deepcopy(value)
    elif type(value) in (list, dict, set, deque):
        container = copies[id(value)] = copy.copy(value)
        if type(value) in (list, dict) and len(value) <= _MOST_ITEMS:  # a longer one is data, not streams within it
            for key in value if type(value) is dict else range(len(value)):
                container[key] = private_copy(value[key], copies)
    elif is_plain_object(value):
        own = copies[id(value)] = object.__new__(type(value))
        vars(own).update({name: private_copy(part, copies) for name, part in vars(value).items()})
    return copies.get(id(value), value)


def has_own_state(value: object) -> bool:
    """Whether it follows torchdata's convention. A model that is also iterable means its weights by that."""
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(value, torch.nn.Module)


def _state_of(holder: Any) -> tuple[Any, int] | None:
    """Return a copy of a stream's state and its number of values, unless a checkpoint could not hold it."""
    try:
        state = holder.state_dict()
        return (copy.deepcopy(state), _count_plain_values(state)) if type(state) is dict else None
    except Exception:  # then a resume reads the stream again, which gives the same samples
        return None


def _count_plain_values(value: Any) -> int:
    """Raise for what ``torch.load(weights_only=True)`` would refuse."""
    if type(value) is dict:
        return sum(map(_count_plain_values, value.items()))
    if type(value) in (list, tuple):
        return sum(map(_count_plain_values, value))
    if type(value) is torch.Tensor:
        return 1 + value.numel() // 256
    if value is None or type(value) in (bool, int, float, str):
        return 1
    raise TypeError(f"{type(value).__name__} is not a plain value")
