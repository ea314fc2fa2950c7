"""The values that ``self.log`` has been given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric


def rebind_logged_values(trainer: Trainer, old_reduce: Any) -> None:
    """Point values logged in earlier runs at the strategy's present ``reduce``. Each keeps the one it met first."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        for result in loop._results.values():
            sync = result.meta.sync
            if sync.fn == old_reduce:
                sync.fn = trainer.strategy.reduce
                sync._generate_sync_fn()


def drops_sync_dist(trainer: Trainer) -> bool:
    """Whether ``self.log`` ignores that option, as it does on one device."""
    return not trainer._accelerator_connector.is_distributed


@contextmanager
def keeping_sync_dist(trainer: Any) -> Iterator[None]:
    """No loader may be set up in the block, since Lightning would give it a distributed sampler."""
    trainer.strategy.is_distributed = True
    try:
        yield
    finally:
        del trainer.strategy.is_distributed


def batch_being_logged(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results.batch


def log_reduced(trainer: Trainer, hook: str, name: str, of_step: float, for_epoch: float, **options: Any) -> None:
    """Log what all ranks have reduced. The two values differ where the epoch weights batches by their sizes."""
    results: Any = trainer.fit_loop.epoch_loop._results
    as_tensor = partial(torch.tensor, device=trainer.strategy.root_device)
    value = as_tensor(for_epoch if options["on_epoch"] else of_step)
    results.log(hook, name, value, sync_dist_fn=already_reduced, **options)
    if options["on_step"]:
        results[f"{hook}.{name}"]._forward_cache = as_tensor(of_step)


def forget_reduced(trainer: Trainer) -> None:
    """A later fit may log those names in the ordinary way, which Lightning would refuse as a change."""
    results = trainer.fit_loop.epoch_loop._results
    for key in [key for key, result in results.items() if result.meta.sync.fn is already_reduced]:
        del results[key]


def already_reduced(value: Any, *_: object, **__: object) -> Any:
    return value


def logger_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs the values of the pass that is ending."""
    stepped = trainer.fit_loop.epoch_loop._batches_that_stepped
    return max(stepped - 1, 0) if trainer.training else stepped


def save_epoch_totals(trainer: Trainer) -> Callable[[], None]:
    """Note what ``self.log`` has summed up for the pass under way. Return the function that goes back to that."""
    results: Any = trainer._results
    # Lightning replaces these tensors and never changes them in place, so they need no copy.
    saved = {
        key: {name: vars(one)[name] for name in ("value", "cumulated_batch_size", "has_reset") if name in vars(one)}
        for key, one in results.items()
        if one.meta.on_epoch
    }

    def restore() -> None:
        for key, result in results.items():
            if result.is_tensor and key in saved:
                vars(result).update(saved[key])
            elif result.is_tensor and result.meta.on_epoch:
                result.reset()

    return restore


def name_if_synced_now(trainer: Trainer, key: str) -> str | None:
    """Return the name of the value with this key, if all ranks reduce it each time that it is logged."""
    results: Any = trainer._results or {}
    result = results.get(key)
    is_synced = result is not None and result.meta.on_step and result.is_tensor and _is_synced(result)
    return result.meta.name if is_synced else None


def names_synced_at_the_end(trainer: Trainer) -> list[str]:
    """Return the names of the values that all ranks reduce for the pass, in the order in which that is done."""
    results = (one for one in (trainer._results or {}).values() if not one.is_tensor or one._computed is None)
    return [one.meta.name for one in results if not one.has_reset and one.meta.on_epoch and _is_synced(one)]


def _is_synced(result: Any) -> bool:
    if isinstance(metric := getattr(result, "value", None), Metric):
        return bool(metric.sync_on_compute) and metric.process_group is None
    sync = result.meta.sync
    return bool(sync.should) and not sync.rank_zero_only and sync.group is None
