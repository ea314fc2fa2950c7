"""Calling the ``set_epoch`` of a user's dataset or sampler, without overriding the user's own call."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from lightning_distpart.runtime.datasets import DatasetView


def takes_epoch(target: object) -> bool:
    """Whether it has a ``set_epoch`` that needs the epoch alone. One that needs more is the user's to call."""
    if not callable(set_epoch := getattr(target, "set_epoch", None)):
        return False
    with suppress(ValueError):  # a built-in has no signature
        try:
            inspect.signature(set_epoch).bind(0)
        except TypeError:
            return False
    return True


def epoch_takers(target: Any) -> Iterator[Any]:
    """Yield the target if it takes an epoch, and else those of the datasets that it wraps which do."""
    if takes_epoch(target):
        yield target
    elif isinstance(target, Subset | DatasetView):
        yield from epoch_takers(target.dataset)
    elif isinstance(target, ConcatDataset):
        for part in target.datasets:
            yield from epoch_takers(part)


def tell_epoch(target: Any, epoch: int) -> None:
    """Call ``set_epoch``, unless a Trainer has announced this epoch already."""
    for taker in epoch_takers(target):
        if not isinstance(announcement := taker.set_epoch, Announcement):
            taker.set_epoch(epoch)
        elif announcement.epoch != epoch:  # the taker is a persistent worker's copy
            type(taker).set_epoch(taker, epoch)


class Announcement:
    """Calls ``set_epoch`` before the user's hooks, and stands in for that method until it is withdrawn.

    It goes with the object into every worker. So no reader calls the method again, and a call from a hook wins.
    """

    def __init__(self, taker: Any, epoch: int) -> None:
        taker.set_epoch(epoch)
        self._taker = taker
        self.epoch = epoch
        self.was_overridden = False
        vars(taker)["set_epoch"] = self

    @staticmethod
    def can_stand_in(taker: object) -> bool:
        has_room = hasattr(taker, "__dict__") and "set_epoch" not in vars(taker)
        return has_room and inspect.isfunction(inspect.getattr_static(taker, "set_epoch", None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_overridden = True
        return type(self._taker).set_epoch(self._taker, *args, **kwargs)

    def withdraw(self) -> None:
        vars(self._taker).pop("set_epoch", None)
