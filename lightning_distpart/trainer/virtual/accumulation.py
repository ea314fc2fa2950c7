"""Making a Trainer's options that count batches count the steps of virtual devices."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_distpart.loading.inspection import length_of
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.namespaces import in_each
from lightning_distpart.trainer.patches import Patches

_OPTIONS = ("accumulate_grad_batches", "limit_train_batches", "val_check_interval")


class _Scaled(int):
    """A count that has been multiplied. A plain int in its place is one that the user has assigned since."""

    def __mul__(self, factor: int) -> int:
        """Keep the mark through ``accumulate_grad_batches *= 2``."""
        product = int(self) * factor
        return _Scaled(product) if type(product) is int else product

    __rmul__ = __mul__


class Accumulation:
    """For the length of a run in which each step is ``turns`` batches on every rank."""

    def __init__(self, trainer: Trainer, patches: Patches, turns: int) -> None:
        self._trainer, self._turns = trainer, turns
        self.scale()
        patches.on_undo(self._unscale)
        patches.wrap(trainer, "save_checkpoint", self._in_the_users_units)  # a hook may store these
        internals.on_loaders_ready(patches, trainer, self._limit_to_whole_steps)
        for callback in internals.callbacks_of(trainer):
            if isinstance(callback, in_each("callbacks.GradientAccumulationScheduler")):
                for hook in ("on_train_start", "on_train_epoch_start"):
                    patches.wrap(callback, hook, self._in_the_users_units)

    def scale(self) -> None:
        for owner, name in self._counts():
            if type(count := getattr(owner, name)) is int:
                setattr(owner, name, _Scaled(count * self._turns))

    def start_batch(self) -> None:
        if type(self._trainer.accumulate_grad_batches) is int:
            self.scale()

    def start_epoch(self) -> None:
        """Lightning has taken a fraction of the batches, which may end in the middle of a step."""
        trainer: Any = self._trainer
        self.scale()
        fraction, batches = trainer.val_check_interval, trainer.num_training_batches
        if isinstance(fraction, float) and trainer.val_check_batch is not None and math.isfinite(batches):
            trainer.val_check_batch = max(int(batches // self._turns * fraction), 1) * self._turns

    def _counts(self) -> list[tuple[Any, str]]:
        trainer = self._trainer
        # A frequency of 1 means at every optimiser step, whatever its batch.
        configs = [one for one in trainer.lr_scheduler_configs if one.interval == "step" and one.frequency > 1]
        schedulers = [(config, "frequency") for config in configs]
        return [*((trainer, name) for name in _OPTIONS), *schedulers]

    def _unscale(self) -> None:
        for owner, name in self._counts():
            if isinstance(count := getattr(owner, name), _Scaled):
                setattr(owner, name, count // self._turns)

    def _in_the_users_units(self, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._unscale()
        try:
            hook(*args, **kwargs)
        finally:
            self.scale()

    def _limit_to_whole_steps(self, loaders: CombinedLoader) -> None:
        fraction = self._trainer.limit_train_batches
        if internals.loader_prefix(self._trainer) == "train" and isinstance(fraction, float) and fraction < 1:
            loaders.limits = list(map(partial(self._part_of, fraction), loaders.flattened))

    def _part_of(self, fraction: float, loader: object) -> int:
        steps = (length_of(loader) or 0) // self._turns
        if not int(steps * fraction):
            raise ValueError(f"limit_train_batches={fraction} of {steps} steps is less than one. Raise the limit.")
        return int(steps * fraction) * self._turns
