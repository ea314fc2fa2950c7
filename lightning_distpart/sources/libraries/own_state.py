"""The state that a stream keeps itself, in torchdata's ``state_dict`` and ``load_state_dict``.

A pass takes snapshots of it, so that a resume can skip most of the reading. It is loaded only into a private copy of
the stream, which leaves the user's own object where it is.
"""

import copy
import io
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_distpart.data import Sample
from lightning_distpart.data.copies import is_plain_object
from lightning_distpart.data.epochs import tell_epoch
from lightning_distpart.seeding.generators import generator_states, generators_unused_since, set_generator_states
from lightning_distpart.sources.libraries import hugging_face
from lightning_distpart.sources.libraries.digests import sample_digest

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_ITEMS = 1000
_BYTES_FOR_A_SAMPLE = 32  # a state of so many bytes more is taken one sample later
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
    """Those of one pass. Make it when the global generators have just been seeded."""

    def __init__(self) -> None:
        self._seeded = generator_states()
        self._taken: deque[Snapshot] = deque()
        self._first = ""

    def taking(self, samples: Iterator[Sample], holder: Any, position: int) -> Iterator[Sample]:
        """Yield the samples, and take the stream's state now and then: less often later on, and if it is large.

        The state does not hold the global generators, so it is of no use once the stream has drawn from them.
        """
        samples = chain(samples)  # a chain does not ask an iterator again that has ended
        while generators_unused_since(self._seeded):
            saved = io.BytesIO()
            try:  # this copies the state, and shows that a checkpoint can hold it
                torch.save(holder.state_dict(), saved)
                state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
            except Exception:  # then a resume reads the stream again, which gives the same samples
                break
            gap = max(min(position // 16, _MOST_BETWEEN_SNAPSHOTS), saved.tell() // _BYTES_FOR_A_SAMPLE)
            first = list(islice(samples, 1))
            if not first:
                return
            digest = sample_digest(*first)
            self._first = self._first or digest
            self._taken.append(Snapshot(position, digest, state, self._first))
            yield from chain(first, islice(samples, gap - 1))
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
        self._first = _first_digest(private_copy(stream))
        set_generator_states(self._seeded)  # reading that sample may have drawn from them
        iterable = private_copy(stream)
        iterator = None if has_own_state(iterable) else iter(iterable)
        holder: Any = iterable if iterator is None else iterator
        if self._first != snapshot.first or holder is stream:
            raise ValueError("The stream begins with another sample, or cannot be copied.")
        holder.load_state_dict(copy.deepcopy(snapshot.state))
        return iterable, iterator


def begin_alike(stream: Any, resumed: Iterable[Sample], pass_number: int) -> bool:
    """Whether a stream begins that pass as does the copy which has read the pass before in its place."""
    untouched = private_copy(stream)
    for one in (untouched, resumed):
        tell_epoch(one, pass_number)
    with suppress(Exception):
        return _first_digest(untouched) == _first_digest(resumed)
    return False


def _first_digest(iterable: Iterable[Sample]) -> str:
    return next(map(sample_digest, iterable), "")


def private_copy(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Copy objects, containers and generators. Unlike ``deepcopy``, share the data, models, functions and files."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    own = value
    parts: Any = None
    if hugging_face.is_hugging_face_stream(value):
        own = hugging_face.private_copy(value)
        own.set_epoch(getattr(value, "epoch", 0))
    elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        own = copy.deepcopy(value)
    elif type(value) in (list, dict, set, deque):
        own = parts = value.copy()
    elif is_plain_object(value):
        own = object.__new__(type(value))
        parts = vars(own)
        parts |= vars(value)
    copies[id(value)] = own  # before its parts, which may refer back to it
    if isinstance(parts, list | dict) and len(parts) <= _MOST_ITEMS:  # a longer one is data, not streams within it
        for key in parts if isinstance(parts, dict) else range(len(parts)):
            parts[key] = private_copy(parts[key], copies)
    return own


def has_own_state(value: object) -> bool:
    """Whether it follows torchdata's convention. A model that is also iterable means its weights by that."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, torch.nn.Module)
