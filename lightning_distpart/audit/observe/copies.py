"""Reading a copy of a dataset, so that whatever a read changes stays out of the run.

The copy is a worker's if the loader has workers, or else a forked process's, or as a last resort a pickled one.
"""

import io
import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset

from lightning_distpart.data.datasets import beneath_subsets
from lightning_distpart.distributed.agreement import settle_before_fork
from lightning_distpart.seeding.indexing import only_indexes
from lightning_distpart.seeding.own_generators import find_generators
from lightning_distpart.seeding.reachable import reachable
from lightning_distpart.workers import child
from lightning_distpart.workers.child import LookFailed, in_child, shared_channel
from lightning_distpart.workers.fetch import start_worker, unchanged

Value = TypeVar("Value")
_LARGEST_COPY = 2**26  # bytes
_CHANGEABLE = (list, dict, set, deque, Iterator)
_seconds_for_a_read = 0
"""Set in a forked process alone."""


def on_copy(look: Callable[[Any], Value], dataset: Any, loader: DataLoader[Any], *, seconds: int = 20) -> Value:
    """Return ``look`` of a copy of the loader's dataset. Raise `LookFailed` if there is no safe way to have one.

    A forked process is given so many seconds for each read.
    """
    if is_plain(dataset) or (only_indexes(dataset) and not loader.num_workers):
        return look(dataset)
    if channel := shared_channel(dataset):
        raise LookFailed(f"it holds a {channel}, from which a copy could take what the run needs")
    if loader.num_workers:
        # Such a dataset may open its files at the first read, or be set up by worker_init_fn.
        in_worker = partial(_in_worker, look, dataset, loader)
        has_files = any(issubclass(type(part), io.IOBase) for part in reachable(dataset))
        # A forked worker moves its parent's place in an open file, which in_child puts back.
        return in_child(in_worker, dataset) if has_files and child.CAN_FORK else in_worker()
    try:
        return in_child(partial(_watched, look, dataset, seconds), dataset)
    except LookFailed as failure:
        if child.CAN_FORK and "CUDA" not in str(failure):  # a forked process cannot use CUDA
            raise LookFailed(f"{failure}; it is ended if a read takes over {seconds} s") from None
    return look(_copied(dataset))


def begin_read() -> None:
    """Give a forked process time for one more read. It would wait for ever on a library's threads, which it lacks."""
    if _seconds_for_a_read:
        signal.alarm(_seconds_for_a_read)


def _watched(look: Callable[[Any], Value], dataset: Any, seconds: int) -> Value:
    global _seconds_for_a_read
    _seconds_for_a_read = seconds
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process even inside native code
    return look(dataset)


def is_plain(dataset: object) -> bool:
    """Whether a read runs none of the user's code, and so changes nothing."""
    root = beneath_subsets(dataset)
    if type(root) is ConcatDataset:
        return all(map(is_plain, root.datasets))
    return type(root) in (TensorDataset, torch.Tensor, np.ndarray, np.memmap, list, tuple, range)


class _OneLook(Dataset[Value]):
    """A dataset whose one item is a look at another, so that a DataLoader can take it in a worker."""

    def __init__(self, look: Callable[[Any], Value], dataset: Any) -> None:
        self.dataset = dataset
        self._look = look

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> Value:
        return self._look(self.dataset)


def _in_worker(look: Callable[[Any], Value], dataset: Any, loader: DataLoader[Any]) -> Value:
    one_worker = DataLoader(
        _OneLook(look, dataset),
        batch_size=None,
        collate_fn=unchanged,
        num_workers=1,
        worker_init_fn=partial(start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        generator=torch.Generator(),
    )
    settle_before_fork()
    with torch.device("cpu"):  # for its generator, whatever the default device is
        (value,) = one_worker
    return value  # type: ignore[no-any-return]


class _BoundedBuffer(io.BytesIO):
    """Stops a pickle that grows too large."""

    def write(self, data: Any) -> int:
        if self.tell() > _LARGEST_COPY:
            raise MemoryError
        return super().write(data)


def _copied(dataset: object) -> object:
    """Copy a small dataset in this process, as a spawned worker would get it."""
    originals = list(reachable(dataset))
    if sum(map(_bytes_in, originals)) <= _LARGEST_COPY:
        with suppress(Exception):  # it is too large after all, or cannot be pickled
            pickle.dump(dataset, buffer := _BoundedBuffer())
            copy = pickle.loads(buffer.getvalue())
            # A pickle leaves out globals and class attributes, so the copy shares those with the run.
            changeable: list[object] = [part for part in originals if isinstance(part, _CHANGEABLE)]
            changeable += find_generators(dataset)
            in_copy = [*reachable(copy), *find_generators(copy)]
            if set(map(id, changeable)).isdisjoint(map(id, in_copy)):
                return copy
    raise LookFailed("it cannot be read in a forked process, and is too large to copy or cannot be copied whole")


def _bytes_in(part: object) -> int:
    if isinstance(part, torch.Tensor):
        return part.numel() * part.element_size()
    return part.nbytes if isinstance(part, np.ndarray) else 0
