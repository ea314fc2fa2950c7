"""What ``self.log`` has summed up for the pass under way, taken out of Lightning's results and put back."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_distpart.trainer.internals.logged import already_reduced
from lightning_distpart.trainer.namespaces import namespace_of

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "dataloader_idx")


class Total(NamedTuple):
    """One logged name's."""

    value: Any
    """For a mean, the sum of the values times their batch sizes."""
    size: Any
    reduction: str
    is_synced: bool
    is_for_some_ranks: bool
    """Whether it has ``rank_zero_only``, or a process group of its own."""
    options: dict[str, Any]

    @property
    def hook(self) -> str:
        return str(self.options["fx"]).partition(".")[0]

    def plain(self) -> "Total":
        """Return it with numbers in place of tensors, which waits for an accelerator."""
        return self._replace(value=float(self.value), size=float(self.size))


def reduced(reduction: str, values: Sequence[float]) -> float:
    """Return their maximum, their minimum, or else their sum, in their order."""
    if reduction not in ("max", "min") or any(map(math.isnan, values)):
        return sum(values)
    return max(values) if reduction == "max" else min(values)


def joined(totals: Sequence[Total]) -> Total:
    value = reduced(totals[0].reduction, [total.value for total in totals])
    return totals[0]._replace(value=value, size=sum(total.size for total in totals))


def totals_of_pass(trainer: Trainer, *, training: bool = False) -> dict[str, Total]:
    """Return those of the loader that was read last, or of training, by Lightning's keys. A Metric has none."""
    results: Any = trainer.fit_loop.epoch_loop._results if training else trainer._results
    totals = {}
    for key, result in results.valid_items():
        meta = result.meta
        if result.is_tensor and meta.on_epoch:
            totals[key] = Total(
                result.value,
                getattr(result, "cumulated_batch_size", 0),
                meta.reduce_fx.__name__,
                bool(meta.sync.should) and meta.sync.fn is not already_reduced,
                meta.sync.rank_zero_only or meta.sync.group is not None,
                {name: getattr(meta, name) for name in _OPTIONS},
            )
    return totals


def set_final(trainer: Trainer, key: str, total: Total, cleanup: ExitStack) -> None:
    """Give the pass this result, so that Lightning neither works it out nor syncs it."""
    result = set_total(trainer, key, total, cleanup)
    value = total.value
    if total.reduction == "mean":
        value = value / total.size if total.size else math.nan
    result._computed = result.value.new_tensor(value)


def set_total(trainer: Trainer, key: str, total: Total, cleanup: ExitStack) -> Any:
    """A name that this rank has not logged is there only until ``cleanup``, since its real options may differ."""
    results: Any = trainer._results
    if key not in results:
        module = namespace_of(trainer).trainer.connectors.logger_connector.result
        meta = module._Metadata(**total.options, reduce_fx=total.reduction)
        meta.sync = module._Sync(trainer.strategy.reduce, total.is_synced and not total.is_for_some_ranks)
        results[key] = module._ResultMetric(meta, is_tensor=True).to(trainer.strategy.root_device)
        cleanup.callback(results.pop, key, None)
    result = results[key]
    result.value = result.value.new_tensor(total.value)
    if total.reduction == "mean":
        result.cumulated_batch_size = result.value.new_tensor(total.size)
    vars(result).update(has_reset=False, _computed=None, _update_count=1)
    return result


def latest_metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return ``callback_metrics``, which may be changed, as it stands. To update it could need other ranks."""
    return trainer._logger_connector._callback_metrics
