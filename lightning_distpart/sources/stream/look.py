"""What the start of a user's stream shows, read in a forked process as a `Stream` would read it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.child import LookFailed, in_child, shared_channel
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.isolation import OutsideAnyWorker
from lightning_distpart.runtime.seeding import generator_states, seed_generators, seeds_from_key, set_sample_key
from lightning_distpart.sources.libraries import is_repeatable
from lightning_distpart.sources.stream.kinds import PlainStream
from lightning_distpart.sources.stream.marks import has_own_state, sample_digest
from lightning_distpart.sources.stream.source import Stream

_HEAD_SAMPLES, _LONG_HEAD_SAMPLES = 32, 1024


@dataclass(frozen=True)
class StreamLook:
    """All ranks read from the same global seeds."""

    head: tuple[str, ...] = ()
    """The fingerprints of the first samples."""
    size: int | None = None
    """Known only for a short stream."""
    repeats_itself: bool = False
    uses_model: bool = False
    generators: tuple[bytes, ...] = ()
    """Digests of the run's own global generators, for those that the stream draws from."""
    failure: str | None = None


def look_at(loader: DataLoader[Any], layout: Layout, parameters: Collection[torch.Tensor]) -> StreamLook:
    """``parameters`` are those that are being trained."""
    dataset = loader.dataset
    is_known = is_repeatable(dataset)
    if not is_known and (channel := shared_channel(dataset)):
        return StreamLook(failure=f"it reads from a {channel}")
    try:
        # One sample first: a stream that takes from a server or a queue gives another each time, and loses no more.
        first = None if is_known else in_child(partial(_first_sample, loader, layout), dataset)
        return in_child(partial(_look, loader, layout, parameters, first), dataset)
    except LookFailed as failure:
        return StreamLook(failure=str(failure))


@dataclass(frozen=True)
class LongLook:
    """The fingerprints of a stream's first samples from two global seeds."""

    samples: tuple[str, ...]
    reseeded: tuple[str, ...]

    @property
    def is_whole(self) -> bool:
        return max(len(self.samples), len(self.reseeded)) < _LONG_HEAD_SAMPLES


def look_further(loader: DataLoader[Any], layout: Layout) -> LongLook | None:
    """For a stream that has been looked at without harm. Return None if this fails."""

    def read(seed: int) -> tuple[str, ...]:
        return _head(_as_in_a_reader(loader), layout, _LONG_HEAD_SAMPLES, seed=seed)

    try:
        return LongLook(*(in_child(partial(read, seed), loader.dataset) for seed in (0, 1)))
    except LookFailed:
        return None


def head_in_last_worker(loader: DataLoader[Any]) -> tuple[str, ...]:
    """Return the fingerprints of the first samples that the loader's last worker would give, or none if that fails."""

    def read() -> tuple[str, ...]:
        _as_worker(loader, loader.num_workers - 1, loader.num_workers)
        seed_generators(seeds_from_key(0))
        return tuple(map(sample_digest, islice(loader.dataset, _HEAD_SAMPLES)))  # type: ignore[call-overload]

    try:
        return in_child(read, loader.dataset)
    except LookFailed:
        return ()


def _as_worker(loader: DataLoader[Any], number: int, workers: int) -> None:
    """A ``worker_init_fn`` may open the data, or choose this rank's share."""
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=0, dataset=loader.dataset)
    if loader.worker_init_fn is not None:
        loader.worker_init_fn(number)


def _first_sample(loader: DataLoader[Any], layout: Layout) -> tuple[str, ...]:
    return _head(_as_in_a_reader(loader), layout, 1)


def _look(
    loader: DataLoader[Any], layout: Layout, parameters: Collection[torch.Tensor], first: tuple[str, ...] | None
) -> StreamLook:
    own = _generator_digests()
    seed_generators(seeds_from_key(0))
    seeded, stream, count = _generator_digests(), _as_in_a_reader(loader), max(_HEAD_SAMPLES, layout.global_batch_size)
    with _ParameterWatch(parameters) as watch:
        head = _head(stream, layout, count, first)
    if first is not None and head[:1] != first:
        return StreamLook(head)
    drawn = tuple(mine for mine, before, now in zip(own, seeded, _generator_digests(), strict=True) if now != before)
    # One that has a state of its own may well go on where the first read stopped.
    repeats = first is None or has_own_state(loader.dataset) or _head(stream, layout, count) == head
    return StreamLook(head, len(head) if len(head) < count else None, repeats, watch.has_seen_one, drawn)


def _as_in_a_reader(loader: DataLoader[Any]) -> PlainStream:
    if loader.num_workers:
        _as_worker(loader, 0, 1)
    return Stream(loader.dataset)._kind  # type: ignore[arg-type]


def _head(
    stream: PlainStream, layout: Layout, count: int, first: tuple[str, ...] | None = None, *, seed: int = 0
) -> tuple[str, ...]:
    """Stop after one sample if that is not ``first``."""
    with OutsideAnyWorker():
        seed_generators(seeds_from_key(seed))
        set_sample_key(None)
        digests = map(sample_digest, stream.open(0, None, 0, layout))
        head = tuple(islice(digests, 1))
        return head if first not in (None, head) else (*head, *islice(digests, count - 1))


def _generator_digests() -> list[bytes]:
    return [fingerprint(state) for state in generator_states()]


class _ParameterWatch(TorchFunctionMode):
    """Notices any operation on one of the parameters."""

    def __init__(self, parameters: Collection[torch.Tensor]) -> None:
        super().__init__()
        self._ids, self.has_seen_one = set(map(id, parameters)), False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        reads_no_values = isinstance(result, torch.device | torch.dtype | torch.Size)
        for argument in () if reads_no_values else (*args, *kwargs.values()):
            parts = argument if isinstance(argument, list | tuple) else (argument,)
            self.has_seen_one |= not self._ids.isdisjoint(map(id, parts))
        return result
