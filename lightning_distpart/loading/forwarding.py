"""Letting an object of ours answer for the user's object that it has replaced."""

from typing import Any

from lightning_distpart.runtime.schedule import Schedule, ScheduledBatches


class Forwarding:
    """Reads and assigns the original's public attributes, where it has none of that name itself."""

    _original: object = None

    def __getattr__(self, name: str) -> Any:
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
    """Stands for a user's sampler."""


class ForwardingBatches(Forwarding, ScheduledBatches):
    """Stands for a user's batch sampler."""
