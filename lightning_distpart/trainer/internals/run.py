"""A Trainer's state, callbacks, strategy and logged values."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_distpart.trainer.namespaces import in_each, namespace_of
from lightning_distpart.trainer.patches import Patches

CHECKPOINT_BARRIER = "Trainer.save_checkpoint"


def speak_as(namespace: Any) -> None:
    """The two Lightning packages share one logger and one warning category, which the last to be imported takes."""
    own = namespace.utilities.rank_zero
    own.rank_zero_module.log = logging.getLogger(own.__name__)
    own.rank_zero_module.rank_zero_deprecation_category = own.LightningDeprecationWarning


def is_running(trainer: Any) -> bool:
    return isinstance(trainer, in_each("Trainer")) and trainer.state.status == "running"


def trainer_of(model: Any) -> Any:
    return model._trainer


def entry_point(trainer: Trainer) -> str:
    """Return "fit", "validate", "test" or "predict"."""
    return trainer.state.fn.value if trainer.state.fn else "fit"


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def set_callbacks(trainer: Trainer, callbacks: list[Any]) -> None:
    # A new list, because Lightning may be looping over the old one.
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def shards_the_model(trainer: Trainer) -> bool:
    """Whether each forward pass gathers parameters from the other data-parallel ranks."""
    kinds = {kind.__name__ for module in trainer.strategy.model.modules() for kind in type(module).__mro__}  # type: ignore[union-attr]
    return getattr(trainer.strategy, "zero_stage_3", False) or any(
        name == "FSDPModule" or name.endswith("FullyShardedDataParallel") for name in kinds
    )


def use_default_hooks_of(patches: Patches, trainer: Trainer, datamodule: Any) -> None:
    """Lightning tells an overridden hook by its code, so the other namespace's default would hide the model's hook."""
    first, own = in_each("LightningDataModule")[0], namespace_of(trainer).LightningDataModule
    for name in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer", "prepare_data"):
        if (
            own is not first
            and name not in vars(datamodule)
            and getattr(type(datamodule), name) is getattr(first, name)
        ):
            setattr(datamodule, name, partial(getattr(own, name), datamodule))
            patches.on_undo(partial(delattr, datamodule, name))


def replicates_with_ddp(trainer: Trainer) -> bool:
    strategies = namespace_of(trainer).strategies
    return isinstance(trainer.strategy, strategies.DDPStrategy) and not isinstance(
        trainer.strategy, strategies.DeepSpeedStrategy
    )


def broadcasts_buffers(trainer: Trainer) -> bool:
    """Whether each optimiser step begins with rank 0's buffers. One device stands for DDP with its default."""
    if isinstance(model := trainer.strategy.model, DistributedDataParallel):
        return bool(model.broadcast_buffers)
    return trainer.distributed_sampler_kwargs is None


def find_unused_parameters(patches: Patches, trainer: Trainer) -> None:
    """Have DDP look for parameters that a step leaves unused, unless the user has made a choice."""
    options = getattr(trainer.strategy, "_ddp_kwargs", {})
    if replicates_with_ddp(trainer) and "find_unused_parameters" not in options and not options.get("static_graph"):
        options["find_unused_parameters"] = True
        patches.on_undo(partial(options.pop, "find_unused_parameters"))
        strategy: Any = trainer.strategy
        if isinstance(strategy.model, DistributedDataParallel):  # it reads the option only when it is made
            strategy.model._remove_autograd_hooks()
            strategy.model = strategy.model.module
            strategy.configure_ddp()


def has_validation_step(trainer: Trainer) -> bool:
    return bool(
        namespace_of(trainer).utilities.model_helpers.is_overridden("validation_step", trainer.lightning_module)
    )


def current_hook(trainer: Trainer) -> str:
    return trainer.lightning_module._current_fx_name or ""


def forget_interrupted_hook(trainer: Trainer) -> None:
    trainer.lightning_module._current_fx_name = None


def data_parallel_rank(trainer: Trainer) -> tuple[int, int]:
    """Return this process's rank among the data-parallel ranks, and their number."""
    place = trainer.distributed_sampler_kwargs
    return (0, 1) if place is None else (place["rank"], place["num_replicas"])


def rebind_logged_values(trainer: Trainer, old_reduce: Any) -> None:
    """Point values logged in earlier runs at the strategy's present ``reduce``. Each keeps the one it met first."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        for result in loop._results.values():
            sync = result.meta.sync
            if sync.fn == old_reduce:
                sync.fn = trainer.strategy.reduce
                sync._generate_sync_fn()


def launches_ranks_anew(trainer: Trainer) -> bool:
    """Whether each call of the Trainer spawns or forks its ranks."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def send_to_launching_process(trainer: Trainer, make_parcel: Callable[[], Any]) -> None:
    """Have a spawned or forked rank's results carry one more object, which is unpickled in the launching process.

    The results are collected after teardown, by a process that then ends, so this is never undone.
    """
    if launches_ranks_anew(trainer):
        Patches().wrap(trainer.strategy.launcher, "get_extra_results", partial(_with_parcel, make_parcel))


def _with_parcel(make_parcel: Callable[[], Any], collect: Callable[[Trainer], Any], trainer: Trainer) -> Any:
    results = collect(trainer)
    return {**results, f"parcel {len(results)}": make_parcel()}
