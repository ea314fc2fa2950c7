"""Calling the ``set_epoch`` of a user's dataset or sampler, without overriding the user's own call."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from lightning_distpart.data.datasets import DatasetView


def takes_epoch(target: Any) -> bool:
    """Whether it has a ``set_epoch`` that needs the epoch alone. One that needs more is the user's to call."""
    try:
        with suppress(ValueError):  # a built-in has no signature
            inspect.signature(target.set_epoch).bind(0)
    except (AttributeError, TypeError):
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
    """Call ``set_epoch``, unless the user has been seen to do that."""
    for taker in epoch_takers(target):
        (taker.set_epoch.tell if isinstance(taker.set_epoch, EpochWatch) else taker.set_epoch)(epoch)


class EpochWatch:
    """Stands in for an object's ``set_epoch`` during a run, and goes with the object into every worker."""

    def __init__(self, taker: Any) -> None:
        self.taker = taker
        self.is_set_by_user = False
        self._told: int | None = None

    @staticmethod
    def can_stand_in(taker: object) -> bool:
        has_room = hasattr(taker, "__dict__") and "set_epoch" not in vars(taker)
        return has_room and inspect.isfunction(inspect.getattr_static(taker, "set_epoch", None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.is_set_by_user = True
        return type(self.taker).set_epoch(self.taker, *args, **kwargs)

    def tell(self, epoch: int) -> None:
        if not self.is_set_by_user and epoch != self._told:
            self._told = epoch
            type(self.taker).set_epoch(self.taker, epoch)

    def put_in(self) -> None:
        vars(self.taker)["set_epoch"] = self

    def take_out(self) -> None:
        vars(self.taker).pop("set_epoch", None)
