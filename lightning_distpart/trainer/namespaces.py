"""Lightning comes as two packages with equal contents and unrelated classes."""

import importlib
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import lightning.pytorch

from lightning_distpart.core.pickling import PickledByArguments

NAMESPACES: list[Any] = [lightning.pytorch]
with suppress(ImportError):
    NAMESPACES.append(importlib.import_module("pytorch_lightning"))


def in_each(path: str) -> tuple[Any, ...]:
    """Return a class, such as "callbacks.ProgressBar", from each namespace."""
    return tuple(map(attrgetter(path), NAMESPACES))


def namespace_of(trainer: Any) -> Any:
    return next(namespace for namespace in NAMESPACES if isinstance(trainer, namespace.Trainer))


if TYPE_CHECKING:
    EitherCallback = lightning.pytorch.Callback
    EitherDataModule = lightning.pytorch.LightningDataModule
else:

    class EitherCallback(*in_each("Callback")):
        """A callback that the Trainers of both packages accept."""

    class EitherDataModule(*in_each("LightningDataModule")):
        """A DataModule that the Trainers of both packages accept."""


class InternalCallback(EitherCallback):
    """The base of the callbacks that the package adds to a Trainer by itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker or a checkpoint may be given the whole Trainer. That copy takes no steps."""
        return lightning.pytorch.Callback, ()


class PickledCallback(PickledByArguments, EitherCallback):
    """The base of the exported callbacks."""

    def _is_own(self, name: str) -> bool:
        # Lightning lends each callback these methods of the model, anew in each run.
        return name in ("log", "log_dict") or super()._is_own(name)
