"""Several tasks in one loader."""

from lightning_distpart.sources.multitask.source import MultiTask
from lightning_distpart.sources.multitask.task import Task

__all__ = ["MultiTask", "Task"]
