"""How a Trainer sets up its loaders and reads them."""

import os
import sys
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol

from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_distpart.trainer.namespaces import namespace_of
from lightning_distpart.trainer.patches import Patches


def loader_prefix(trainer: Trainer) -> str:
    """Return "train", "val", "test" or "predict": whose loaders are being set up or read."""
    stage = trainer.state.stage
    return (stage and stage.dataloader_prefix) or "train"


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


def shards_its_inputs(device_loader: Any) -> bool:
    return vars(device_loader).get("_parallel_loader_kwargs", {}).get("input_sharding") is not None


def wrap_before_fetch(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap what precedes each fetch of a batch. A loop hands it to its fetcher when a pass begins."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        patches.wrap(loop, "_on_before_fetch", wrapper)


def overfits(trainer: Trainer) -> bool:
    return bool(trainer.overfit_batches)  # type: ignore[attr-defined]


def reloads_loaders(trainer: Trainer) -> bool:
    return bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]


def hide_val_dataloader(trainer: Trainer) -> None:
    """Make this run behave as if its DataModule had no ``val_dataloader``, which Lightning tells from the class."""
    stand_in = namespace_of(trainer).LightningDataModule()
    stand_in.trainer = trainer
    trainer.fit_loop.epoch_loop.val_loop._data_source.instance = stand_in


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


def has_own_worker_init_fn(loader: Any) -> bool:
    """Lightning's seeding stays on a loader that an earlier run has used."""
    function = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    return function is not None and getattr(function, "__name__", "") != pl_worker_init_function.__name__


def worker_init_fn_under_ddp(loader: Any, rank: int) -> Any:
    """Return the loader's own, or the seeding that Lightning gives a loader without one."""
    if loader.worker_init_fn is None and int(os.environ.get("PL_SEED_WORKERS", 0)):
        return partial(pl_worker_init_function, rank=rank)
    return loader.worker_init_fn


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", None)


def wrap_evaluation_steps(patches: Patches, trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap what runs the hooks for one batch. It takes the batch, its index and its loader's index."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        patches.wrap(loop, "_evaluation_step", wrapper)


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
