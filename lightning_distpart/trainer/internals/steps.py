"""One batch's way through automatic optimisation, and leaving it half-way."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_distpart.trainer.internals.training import steps_take_an_iterator
from lightning_distpart.trainer.patches import Patches


def on_training_batch(patches: Patches, trainer: Trainer, listener: Callable[[Any], None]) -> None:
    """Call ``listener`` with each training batch before its hooks. Lightning calls none of them for a batch of None."""
    if not steps_take_an_iterator(trainer):  # then the batch is None until the step has taken one
        patches.wrap(trainer._logger_connector, "on_batch_start", partial(_then_show_batch, trainer, listener))


def _then_show_batch(
    trainer: Trainer, listener: Callable[[Any], None], start: Callable[..., None], batch: Any, *args: Any, **kwargs: Any
) -> None:
    start(batch, *args, **kwargs)
    if trainer.training:
        listener(batch)


def wrap_optimization(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap a batch's forward, backward and optimiser step. It returns the outputs that the batch's last hooks get."""
    patches.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "run", wrapper)


def optimize_without_batch(trainer: Trainer) -> None:
    loop = trainer.fit_loop.epoch_loop
    loop.batch_progress.increment_started()
    loop.automatic_optimization.run(trainer.optimizers[0], loop.batch_idx, OrderedDict(batch=None))


def training_batch_index(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def ends_window(trainer: Trainer) -> bool:
    """Whether an optimiser step follows this batch."""
    return not trainer.fit_loop._should_accumulate()


def count_optimizer_step(trainer: Trainer) -> None:
    """Advance ``global_step`` for a step that has been begun and left."""
    trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()


def hold_step_schedulers(patches: Patches, trainer: Trainer, when: Callable[[], bool]) -> None:
    """Leave out the schedulers that follow every optimiser step, at the times when ``when`` says so."""
    patches.wrap(trainer.fit_loop.epoch_loop, "_update_learning_rates", partial(_unless_held, trainer, when))


def _unless_held(trainer: Trainer, is_held: Callable[[], bool], update: Callable[..., None], **kwargs: Any) -> None:
    strategy, configs = trainer.strategy, trainer.strategy.lr_scheduler_configs
    if is_held():
        strategy.lr_scheduler_configs = [one for one in configs if one.interval != "step" or one.frequency > 1]
    try:
        update(**kwargs)
    finally:
        strategy.lr_scheduler_configs = configs


def save_epoch_totals(trainer: Trainer) -> Callable[[], None]:
    """Note what ``self.log`` has summed up for the pass under way. Return the function that goes back to that."""
    results: Any = trainer._results
    # Lightning replaces these tensors and never changes them in place, so they need no copy.
    saved = {
        key: {name: vars(one)[name] for name in ("value", "cumulated_batch_size", "has_reset") if name in vars(one)}
        for key, one in results.items()
        if one.meta.on_epoch
    }
    return partial(_restore_totals, results, saved)


def _restore_totals(results: Any, saved: dict[str, dict[str, Any]]) -> None:
    for key, result in results.items():
        if result.is_tensor and key in saved:
            vars(result).update(saved[key])
        elif result.is_tensor and result.meta.on_epoch:
            result.reset()


def end_ddp_window(trainer: Trainer, *, has_gradients: bool) -> None:
    """Leave DDP as an optimiser step would, after a window whose last backward pass was left out on all ranks."""
    ddp: Any = trainer.strategy.model
    if not isinstance(ddp, DistributedDataParallel):
        return
    ddp.require_forward_param_sync = True
    if has_gradients and ddp.find_unused_parameters and not ddp.static_graph:
        # Only a reduction makes it forget which parameters the window has used. It would give those gradients of zero
        # in the next window, where they may be unused, and so weight decay and momentum.
        dense = (one for one in ddp.parameters() if one.grad is None or not one.grad.is_sparse)
        parameter = next((one for one in dense if one.requires_grad and one.is_floating_point()), None)
        if parameter is not None:
            with torch.enable_grad():
                nothing = parameter.sum() * 0
            ddp.reducer.prepare_for_backward([nothing])
            nothing.backward()  # type: ignore[no-untyped-call]


def default_store() -> Any:
    """Return the store through which the ranks have found each other."""
    return dist.distributed_c10d._get_default_store()


def seconds_to_wait(trainer: Trainer) -> float:
    """Return the job's timeout: the strategy's if the user has set that, else the one that its store was given."""
    given = getattr(trainer.strategy, "_timeout", None)
    timeout = default_store().timeout if given is None or given == default_pg_timeout else given
    return float(timeout.total_seconds())
