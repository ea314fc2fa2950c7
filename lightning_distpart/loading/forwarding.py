"""Letting an object of ours answer for the user's object that it has replaced.

When the Strategy upgrades a DataLoader (`loading.upgrade`), the user's code may still reach for the old loader's or
sampler's attributes through the Trainer.
"""

from typing import Any

from torch.utils.data import BatchSampler, RandomSampler

from lightning_distpart.core.schedule import Schedule, ScheduledBatches

_DISTRIBUTED = ("rank", "num_replicas", "epoch", "num_samples", "total_size")


class Forwarding:
    """Reads and assigns the original's public attributes, where it has none of that name itself."""

    _original: object = None

    def __getattr__(self, name: str) -> Any:
        if vars(self).get("_pending"):  # a loader that was unpickled is made at its first use
            self._construct()
            return getattr(self, name)
        if self._original is None or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_ours = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if is_ours or not hasattr(self._original, name):
            super().__setattr__(name, value)
        else:
            setattr(self._original, name, value)


class ForwardingSchedule(Forwarding, Schedule):
    """Stands for a user's sampler, and for the `DistributedSampler` that Lightning would have put in its place."""

    def __getattr__(self, name: str) -> Any:
        if name == "num_samples" and isinstance(self._original, RandomSampler):
            return len(self)
        if name not in _DISTRIBUTED or self._original is None or hasattr(self._original, name):
            return super().__getattr__(name)
        devices = self.plan.devices()
        if name in ("num_samples", "total_size"):
            return len(self) * (devices.step if name == "total_size" else 1)
        return {"rank": devices.start, "num_replicas": devices.step, "epoch": self.start.epoch}[name]


class ForwardingBatches(Forwarding, ScheduledBatches):
    """Stands for a user's batch sampler."""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("batch_size", "drop_last") or not hasattr(self._original, name):
            super().__setattr__(name, value)
        elif type(self._original) is BatchSampler and value != getattr(self._original, name):
            raise ValueError(
                f"Assigning {name} would have no effect on an upgraded loader. Return a new loader from "
                "train_dataloader, with reload_dataloaders_every_n_epochs=1."
            )
        else:  # it makes the batches itself
            setattr(self._original, name, value)
