"""Evening out what the ranks gather, or the steps that they take, for a project that relies on Lightning's padding."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from lightning_distpart.data.ids import differ
from lightning_distpart.trainer.internals.logged import save_epoch_totals


def padded(tensor: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor | None:
    """Repeat the first rows up to the longest rank's size. Return None unless the shapes differ as shares would."""
    if differ(map(len, shapes)):
        return None
    (dim, sizes), *others = ((dim, sizes) for dim, sizes in enumerate(zip(*shapes, strict=True)) if differ(sizes))
    if others or 0 in sizes:
        return None
    return tensor.index_select(dim, torch.arange(max(sizes), device=tensor.device) % tensor.shape[dim])


@contextmanager
def counting_for_nothing(trainer: Trainer) -> Iterator[None]:
    """Take back what the block adds to the epoch's logged values, and to the model's metrics."""
    restore_totals = save_epoch_totals(trainer)
    metrics = [module for module in trainer.lightning_module.modules() if isinstance(module, Metric)]
    states = [{name: _copied(value) for name, value in vars(metric).items()} for metric in metrics]
    yield
    restore_totals()
    for metric, state in zip(metrics, states, strict=True):
        vars(metric).update(state)


def _copied(state: object) -> object:
    if isinstance(state, torch.Tensor):
        return state.clone()
    return list(state) if isinstance(state, list) else state
