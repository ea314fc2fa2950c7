"""The parts of a training batch's way through Lightning, for a batch that its loop does not take itself."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_distpart.trainer.internals.state import callbacks_of
from lightning_distpart.trainer.internals.training import training_batch_index
from lightning_distpart.trainer.namespaces import NAMESPACES, namespace_of

_OF_LIGHTNING = tuple(f"{namespace.__name__}." for namespace in NAMESPACES)


def transferred(trainer: Trainer, batch: Any) -> Any:
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return _calls(trainer)._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)


@contextmanager
def counted_as_ready(trainer: Trainer) -> Iterator[None]:
    """Have the loop's counters be as they will be for the step's own batch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    connector = trainer._logger_connector
    was_first = connector._first_loop_iter
    progress.increment_ready()
    connector._first_loop_iter = False  # or self.log would clear what the epoch's first step has logged
    try:
        yield
    finally:
        connector._first_loop_iter = was_first
        progress.current.ready -= 1
        progress.total.ready -= 1


def start_batch(trainer: Any, batch: Any) -> object:
    """Call ``on_train_batch_start``, and return the model's answer. Lightning's own callbacks only log or count."""
    batch_idx = training_batch_index(trainer)
    results = trainer._results
    results.batch = batch
    results.batch_size = None
    callbacks = callbacks_of(trainer)
    trainer.callbacks = [one for one in callbacks if not _is_lightnings(one.on_train_batch_start)]
    try:
        _calls(trainer)._call_callback_hooks(trainer, "on_train_batch_start", batch, batch_idx)
    finally:
        trainer.callbacks = callbacks
    return _calls(trainer)._call_lightning_module_hook(trainer, "on_train_batch_start", batch, batch_idx)


def optimize(trainer: Trainer, batch: Any) -> None:
    loop = trainer.fit_loop.epoch_loop
    kwargs = loop._build_kwargs(OrderedDict(), batch, loop.batch_idx)
    loop.automatic_optimization.run(trainer.optimizers[0], loop.batch_idx, kwargs)


def optimize_without_batch(trainer: Trainer) -> None:
    """Do that for the loop's own batch where it is None, which Lightning passes over."""
    trainer.fit_loop.epoch_loop.batch_progress.increment_started()
    optimize(trainer, None)


@torch.enable_grad()  # type: ignore[no-untyped-call]
def forward_and_backward(trainer: Trainer, optimizer: Any, kwargs: Any, *, tells_after: bool) -> None:
    """Compute a batch's gradients. ``tells_after`` says whether ``on_after_backward`` is called."""
    model = trainer.lightning_module
    precision = trainer.precision_plugin
    loss: Any = trainer.fit_loop.epoch_loop.automatic_optimization._training_step(kwargs).closure_loss
    loss = precision.pre_backward(loss, model)
    precision.backward(loss, model, optimizer)
    if tells_after:
        precision.post_backward(loss, model)


def starts_window(trainer: Trainer) -> bool:
    """Whether Lightning clears the gradients for the batch that it is about to count."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready % trainer.accumulate_grad_batches == 0


def zero_gradients(trainer: Trainer) -> None:
    arguments = trainer.current_epoch, training_batch_index(trainer) + 1, trainer.optimizers[0]
    _calls(trainer)._call_lightning_module_hook(trainer, "optimizer_zero_grad", *arguments)


def customises_reduction(ddp: Any) -> bool:
    """Whether the user has told DDP to do anything but average all gradients over all ranks."""
    is_whole_job = ddp.process_group.size() == torch.distributed.get_world_size()
    return bool(ddp._get_ddp_logging_data().get("comm_hook") or ddp.parameters_to_ignore or not is_whole_job)


def broadcast_from_first(ddp: Any, tensors: list[torch.Tensor]) -> None:
    ddp._distributed_broadcast_coalesced(tensors, ddp.broadcast_bucket_size)


def syncs_batch_norm(trainer: Trainer) -> bool:
    """Whether BatchNorm is synced, or would be on several devices."""
    layers = trainer.lightning_module.modules()
    is_asked_for = trainer._accelerator_connector._layer_sync is not None
    kind = torch.nn.modules.batchnorm._BatchNorm if is_asked_for else torch.nn.SyncBatchNorm
    return any(isinstance(layer, kind) for layer in layers)


def _is_lightnings(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_OF_LIGHTNING)


def _calls(trainer: Trainer) -> Any:
    return namespace_of(trainer).trainer.call
