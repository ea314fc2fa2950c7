"""Lightning comes as two packages with equal contents and unrelated classes."""

import importlib
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import lightning.pytorch

NAMESPACES: list[Any] = [lightning.pytorch]
with suppress(ImportError):
    NAMESPACES.append(importlib.import_module("pytorch_lightning"))


def in_each(path: str) -> tuple[Any, ...]:
    """Return a class, such as "callbacks.ProgressBar", from each namespace."""
    return tuple(map(attrgetter(path), NAMESPACES))


def namespace_of(trainer: Any) -> Any:
    return next(namespace for namespace in NAMESPACES if isinstance(trainer, namespace.Trainer))


if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
    from lightning.pytorch import LightningDataModule as EitherDataModule
else:

    class EitherCallback(*in_each("Callback")):
        """A callback that the Trainers of both packages accept."""

    class EitherDataModule(*in_each("LightningDataModule")):
        """A DataModule that the Trainers of both packages accept."""


__all__ = ["NAMESPACES", "EitherCallback", "EitherDataModule", "in_each", "namespace_of"]
