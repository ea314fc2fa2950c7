"""Making ``self.log`` give in a step what it would on the virtual devices.

A value without ``sync_dist`` is that of the rank's own device. One with it is held back until the step's end, and then
reduced over all devices in their order.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.data import extract_batch_size

from lightning_distpart.trainer.hooks.run import Feature
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.logged import (
    already_reduced,
    batch_being_logged,
    drops_sync_dist,
    forget_reduced,
    keeping_sync_dist,
    log_reduced,
)
from lightning_distpart.trainer.internals.totals import reduced
from lightning_distpart.trainer.skipping.votes import StepLeft
from lightning_distpart.trainer.virtual.turns import Turns


class _Logged(NamedTuple):
    """One call of ``self.log`` with ``sync_dist=True``."""

    device: int
    hook: str
    name: str
    value: Any
    batch_size: int
    options: dict[str, Any]


class DeviceLogs(Feature):
    """Every step ends with one small gather, since a rank cannot know what the others have logged."""

    order = Order.VIRTUAL

    def __init__(self, turns: Turns) -> None:
        super().__init__(turns.run)
        self._devices = turns.devices
        self.run.cleanup.callback(forget_reduced, self.trainer)
        self._is_one_device = drops_sync_dist(self.trainer)

    def around_training_batch(self, advance: Callable[..., None], *args: Any) -> None:
        self._calls: list[_Logged] = []
        with keeping_sync_dist(self.trainer) if self._is_one_device else nullcontext():
            advance(*args)

    def around_training_log(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        is_synced = options["sync_dist"] and not options["rank_zero_only"] and options["sync_dist_group"] is None
        is_of_a_device = self.run.turn is not None and options["sync_dist_fn"] is not already_reduced
        if not (is_synced and is_of_a_device and isinstance(value, torch.Tensor)):
            if not self.run.turn:
                log(hook, name, value, **options | ({"sync_dist": False} if self._is_one_device else {}))
            return
        del options["sync_dist_fn"]
        batch_size = options.pop("batch_size")
        if batch_size is None and options["on_epoch"] and _reduction(options) == "mean":
            batch_size = extract_batch_size(batch_being_logged(self.trainer))
        device = self._devices[self.run.turn or 0]
        size = 1 if batch_size is None else int(batch_size)
        self._calls.append(_Logged(device, hook, name, value.detach().clone(), size, options))

    def around_optimization(self, optimize: Callable[..., Any], *args: Any) -> Any:
        if self.run.turn:
            return optimize(*args)
        try:
            outputs = optimize(*args)
        except StepLeft:  # which all ranks raise
            self._reduce()
            raise
        self._reduce()
        return outputs

    def _reduce(self) -> None:
        own = [call._replace(value=call.value.item()) for call in self._calls]
        # Under tensor parallelism several ranks speak for the same devices.
        of_ranks = dict(self.team.gather((self._devices.start, own))).values()
        by_name: dict[tuple[str, str], list[_Logged]] = defaultdict(list)
        for call in sorted(chain(*of_ranks), key=attrgetter("device")):
            by_name[call.hook, call.name].append(call)
        for (hook, name), calls in by_name.items():
            options = calls[0].options
            reduction = _reduction(options)
            size = sum(call.batch_size for call in calls)
            latest = list({call.device: call.value for call in calls}.values())
            of_step = reduced(reduction, latest)
            for_epoch = reduced(reduction, [call.value for call in calls])
            if reduction == "mean":
                of_step /= len(latest)
                for_epoch = sum(call.value * call.batch_size for call in calls if call.batch_size) / (size or 1)
            log_reduced(self.trainer, hook, name, of_step, for_epoch, batch_size=size, **options)


def _reduction(options: dict[str, Any]) -> str:
    """Lightning refuses one that it does not know, when it is given the reduced value."""
    given = options["reduce_fx"]
    return str(getattr(given, "__name__", given)).lower().replace("avg", "mean")
