"""Every use of a private or undocumented name of Lightning. tests/trainer/test_internals.py pins each of them."""

import logging
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.parallel import DistributedDataParallel

from lightning_distpart.trainer.namespaces import in_each, namespace_of
from lightning_distpart.trainer.patches import Patches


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


def loader_prefix(trainer: Trainer) -> str:
    """Return "train", "val", "test" or "predict": whose loaders are being set up or read."""
    stage = trainer.state.stage
    return (stage and stage.dataloader_prefix) or "train"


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


def injects_samplers(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def wrap_loader_preparation(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap the step that is given each loader as the user made it, and injects Lightning's sampler."""
    patches.wrap(trainer._data_connector, "_prepare_dataloader", wrapper)


def predicted_indices(loader: Any) -> list[list[Any]] | None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    is_wrapped = type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"  # it has no list until it is iterated
    return getattr(batch_sampler, "seen_batch_indices", [] if is_wrapped else None)


def beneath_device_loader(loader: Any) -> Any:
    """See through the wrapper that the XLA strategies put round a loader."""
    return loader._loader if type(loader).__name__ == "MpDeviceLoader" else loader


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


def overfits(trainer: Trainer) -> bool:
    return bool(trainer.overfit_batches)  # type: ignore[attr-defined]


def reloads_loaders(trainer: Trainer) -> bool:
    return bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]


def last_reload_epoch(trainer: Trainer) -> int:
    return int(max(trainer.fit_loop._last_train_dl_reload_epoch, 0))


def has_validation_step(trainer: Trainer) -> bool:
    return bool(
        namespace_of(trainer).utilities.model_helpers.is_overridden("validation_step", trainer.lightning_module)
    )


def hide_val_dataloader(trainer: Trainer) -> None:
    """Make this run behave as if its DataModule had no ``val_dataloader``, which Lightning tells from the class."""
    stand_in = namespace_of(trainer).LightningDataModule()
    stand_in.trainer = trainer
    trainer.fit_loop.epoch_loop.val_loop._data_source.instance = stand_in


def current_hook(trainer: Trainer) -> str:
    return trainer.lightning_module._current_fx_name or ""


def who_reads() -> Literal["fetcher", "hook"] | None:
    """Return what is nearest on this thread's stack: a Trainer's data fetcher, or its call of one of the user's hooks.

    Lightning keeps the name of only some hooks, and none of the DataModule's. A step that is given ``dataloader_iter``
    is a hook that calls the fetcher.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module in ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"):
            return "fetcher"
        is_call = module in ("lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call")
        if is_call and frame.f_code.co_name != "_call_and_handle_interrupt":
            return "hook"
    return None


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


def wrap_fit(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap the training loop. It runs once everything has been restored, and before it asks whether it is done."""
    patches.wrap(trainer.fit_loop, "run", wrapper)


def wrap_epoch_reset(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap the reset of the batch counters, which follows every hook at an epoch's start and precedes its batches."""
    patches.wrap(trainer.fit_loop.epoch_loop, "reset", wrapper)


def load_training_data(trainer: Trainer, *, restored_elsewhere: type) -> None:
    """Make the training loader. A single loader of the given type is not handed the checkpoint's loader states."""
    loop = trainer.fit_loop
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    loop.setup_data()
    if not isinstance(beneath_device_loader(trainer.train_dataloader), restored_elsewhere):
        loop._combined_loader_states_to_load = states
        loop._load_combined_loader_states()


class Counters(NamedTuple):
    """Lightning's own count of its progress."""

    epochs_started: int
    epochs_ended: int
    epoch_batches: int
    """The batches that were trained on, in the epoch that was started last."""
    total_batches: int


def counters(trainer: Trainer) -> Counters:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress
    return Counters(epochs.started, epochs.processed, batches.current.processed, batches.total.processed)


def batches_used(trainer: Trainer) -> int:
    """Return the batches that this epoch's steps have been given, those before a resume included."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    return fetcher.fetched - len(getattr(fetcher, "batches", ()))


def used_last_batch(trainer: Trainer) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    return fetcher.done or fetcher.fetched >= trainer.num_training_batches


def wrap_fetch_start(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap what follows the reset at an epoch's start, where Lightning may begin a pass over the loader."""
    patches.wrap(trainer.fit_loop.epoch_loop, "on_run_start", wrapper)


def begin_pass_again(trainer: Trainer) -> None:
    """Iterate the training loader anew, which prefetches a batch if it has no length."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    iter(fetcher)
    fetcher.fetched += trainer.fit_loop.epoch_loop.batch_progress.current.ready


def training_length(trainer: Trainer) -> int | None:
    """Return the batches in an epoch after any limit. Unlike ``num_training_batches``, it is set by the first fetch."""
    fetcher = trainer.fit_loop._data_fetcher
    return None if fetcher is None else fetcher.length


def set_epoch_counters(trainer: Trainer, epoch: int, *, started: bool) -> None:
    """Put the loop before ``epoch``, or inside it, so that its start hooks do not run again."""
    loop = trainer.fit_loop
    for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
        vars(tracker).update(ready=epoch + started, started=epoch + started, processed=epoch, completed=epoch)
    loop.epoch_loop.batch_progress.is_last_batch = False
    loop.restarting = started


def set_total_batches(trainer: Trainer, total_batches: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    _fill(loop.batch_progress.total, total_batches)
    # The loggers' step.
    loop._batches_that_stepped = (
        trainer.global_step if trainer.lightning_module.automatic_optimization else total_batches
    )


def skipped_epoch_start(trainer: Trainer) -> bool:
    """Whether Lightning has left out this epoch's start hooks, because they ran before the checkpoint."""
    return trainer.fit_loop.restarted_mid_epoch


def start_epoch_at(trainer: Trainer, reset: Callable[[], None], batch_index: int, *, ended: bool = False) -> None:
    """Start an epoch as an unbroken run does, then move on to ``batch_index``.

    Lightning's own restart guesses from its counters where the checkpoint was taken, and some guesses lose an epoch.
    """
    loop = trainer.fit_loop.epoch_loop
    loop.restarting = False
    loop.reset_restart_stage()
    loop.val_loop.reset_restart_stage()
    counts: list[Any] = [loop.automatic_optimization.optim_progress, loop.scheduler_progress]
    saved, validated = [count.state_dict() for count in counts], loop.val_loop.batch_progress.total.state_dict()
    reset()
    if batch_index:  # the epoch's counts of steps go on too
        for count, state in zip(counts, saved, strict=True):
            count.load_state_dict(state)
            count.reset_on_restart()
        loop.val_loop.batch_progress.total.load_state_dict(validated)
    _fill(loop.batch_progress.current, batch_index)
    loop.batch_progress.is_last_batch = ended or batch_index >= trainer.num_training_batches


def run_due_validation(trainer: Trainer) -> None:
    """Do what follows a training batch, which is to validate if that is due."""
    loop = trainer.fit_loop.epoch_loop
    assert trainer.fit_loop._data_fetcher is not None
    loop._batches_that_stepped -= 1  # it is counted again
    loop.on_advance_end(trainer.fit_loop._data_fetcher)


def skip_due_validation(trainer: Trainer) -> None:
    """Leave out the validation that follows this training batch, if one does."""
    trainer.fit_loop.epoch_loop._skip_next_val = True


def wrap_evaluation_steps(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap what runs the hooks for one batch. It takes the batch, its index and its loader's index."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        patches.wrap(loop, "_evaluation_step", wrapper)


def step_epoch_schedulers(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def allow_plateau_step(trainer: Trainer) -> None:
    """Let ``ReduceLROnPlateau`` step at the end of a resumed epoch, which Lightning skips, if its metric is there."""
    loop = trainer.fit_loop
    plateaus = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    if loop.restarting and plateaus and all(config.monitor in trainer.callback_metrics for config in plateaus):
        loop._restarting = False


def sampler_inside_wrapper(sampler: Any) -> Any:
    """Return the user's sampler if Lightning has wrapped it to deal out its indices, else None."""
    is_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper" and type(sampler).__module__.startswith(
        "lightning"
    )
    return sampler.dataset._sampler if is_wrapper else None


def on_loaders_ready(patches: Patches, trainer: Trainer, listener: Callable[[CombinedLoader], None]) -> None:
    """Call ``listener`` with the training or evaluation loaders once they are processed, before they are iterated.

    It may be called again with loaders that it has met.
    """

    fit_loop = trainer.fit_loop
    patches.wrap(fit_loop, "_load_combined_loader_states", partial(_then_listen, fit_loop, listener))
    for loop in (fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        patches.wrap(loop, "setup_data", partial(_then_listen, loop, listener))


def _then_listen(loop: Any, listener: Callable[[CombinedLoader], None], call: Callable[[], None]) -> None:
    call()
    if loop._combined_loader is not None:
        listener(loop._combined_loader)


class Relay(Protocol):
    """Stands between the Trainer and its loaders."""

    def stand_ins(self) -> list[Any]:
        """Return what to iterate in place of each loader, in the pass that begins."""

    def step(self, fetch: Callable[[], Any]) -> Any:
        """Return what ``fetch`` does, or raise its ``StopIteration``."""


def _relayed_iter(loaders: Any) -> Any:
    real, loaders._flattened = loaders._flattened, loaders.relay.stand_ins()
    try:
        return super(type(loaders), loaders).__iter__()
    finally:
        loaders._flattened = real


def _relayed_next(loaders: Any) -> Any:
    return loaders.relay.step(super(type(loaders), loaders).__next__)


def _pickled_as_its_own_class(loaders: Any) -> tuple[Any, ...]:
    return object.__new__, (type(loaders).__base__,), vars(loaders)


def relay_reads(patches: Patches, loaders: CombinedLoader, relay: Relay) -> None:
    """Send the Trainer's own reads through ``relay``. ``trainer.train_dataloader`` and its kin stay as they are."""
    kind = type(loaders)
    if kind.__iter__ is not _relayed_iter:
        methods = {"__iter__": _relayed_iter, "__next__": _relayed_next, "__reduce__": _pickled_as_its_own_class}
        loaders.__class__ = type(kind.__name__, (kind,), methods)
    loaders.relay = relay  # type: ignore[attr-defined]
    patches.on_undo(partial(_stop_relaying, weakref.ref(loaders)))  # weakly, or reloaded loaders would pile up


def _stop_relaying(reference: "weakref.ref[Any]") -> None:
    if (loaders := reference()) is not None and type(loaders).__iter__ is _relayed_iter:
        loaders.__class__ = type(loaders).__base__
        del loaders.relay


def has_optimizers(trainer: Trainer) -> bool:
    """Lightning puts a stand-in where ``configure_optimizers`` returns none."""
    return any(type(optimizer).__name__ != "_MockOptimizer" for optimizer in trainer.optimizers)


def send_to_launching_process(trainer: Trainer, make_parcel: Callable[[], Any]) -> None:
    """Have a spawned or forked rank's results carry one more object, which is unpickled in the launching process.

    The results are collected after teardown, by a process that then ends, so this is never undone.
    """
    launcher = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):
        Patches().wrap(launcher, "get_extra_results", partial(_with_parcel, make_parcel))


def _with_parcel(make_parcel: Callable[[], Any], collect: Callable[[Trainer], Any], trainer: Trainer) -> Any:
    results = collect(trainer)
    return {**results, f"parcel {len(results)}": make_parcel()}


def _fill(tracker: Any, count: int) -> None:
    for field in fields(tracker):
        setattr(tracker, field.name, count)
