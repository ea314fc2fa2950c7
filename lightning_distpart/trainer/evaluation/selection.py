"""Making a limit on evaluation batches select the right samples: the same on any devices, and some of every task.

Evaluation runs on the real devices, since all of it gives the same result on any. A part of it does not. So under a
limit, each rank takes the batches of its virtual devices in turn, and the limit counts for each of those. It also
counts for each task of a mixture, as it would for each of several loaders.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_distpart.core.plan import Plan
from lightning_distpart.core.schedule import Schedule
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer.hooks.reads import Reads
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import batch_limits, limited
from lightning_distpart.trainer.virtual.devices import VirtualDevices


class Selection(Feature):
    order = Order.SUPERVISOR

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._limits: dict[int, int | float] = {}
        """Those of the loaders that Lightning is setting up, by their ids, if they need more than its own cut."""

    def around_process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        if self.stage != "train" and isinstance(loader, PartitionedLoader):
            limit = getattr(self.trainer, f"limit_{self.stage}_batches")
            if isinstance(limit, int) or limit < 1:
                self._prepare(loader, limit)
        return process(loader)

    def on_loaders_ready(self, reads: Reads) -> None:
        for place, loader in enumerate(reads.loaders):
            if (limit := self._limits.pop(id(loader), None)) is not None:
                batch_limits(reads.loop)[place] = self._cut(loader.sampler, limit)

    def _prepare(self, loader: PartitionedLoader, limit: int | float) -> None:
        schedule = loader.sampler
        facts = loader.source._facts()
        devices = self.run.require(VirtualDevices).wanted or 0
        stands_in = loader.world_size < devices and not facts.presplit
        if not (stands_in or facts.tasks):
            return
        real = replace(schedule.plan.context.placement, virtual_devices=None)
        self.run.cleanup.callback(schedule.replan, placement=real, task_steps=None)
        self._limits[id(loader)] = limit
        try:
            schedule.replan(placement=replace(real, virtual_devices=devices if stands_in else None))
            schedule.plan.length()
        except ValueError:  # there is less than a batch for each virtual device, so the smallest limit takes all
            schedule.replan(placement=real)
            self._limits[id(loader)] = 1.0

    def _cut(self, schedule: Schedule, limit: int | float) -> float:
        """Return how many batches this rank takes. All ranks call it together."""
        tasks = list(schedule.plan.task_plans().values())
        if not tasks:
            return sum(limited(length, limit) for length in _lengths(schedule.plan))
        # All ranks leave a task at the same step, so they go by the longest share of it.
        of_ranks = self.team.gather([max(_lengths(task)) for task in tasks])
        steps = [limited(max(of_task), limit) for of_task in zip(*of_ranks, strict=True)]
        schedule.replan(task_steps=tuple(steps))
        if schedule.plan.length() is None:
            return math.inf
        return sum(min(length, most) for task, most in zip(tasks, steps, strict=True) for length in _lengths(task))


def _lengths(plan: Plan) -> list[float]:
    """Return the batches of each of this rank's devices."""
    lengths = (own.length() for own in plan.device_plans())
    return [math.inf if length is None else length for length in lengths]
