"""How a Trainer sets up its loaders and reads them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import or_
from typing import Any

from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from torch.utils._pytree import tree_unflatten

from lightning_distpart.trainer.namespaces import namespace_of


def loader_prefix(trainer: Trainer) -> str:
    """Return "train", "val", "test" or "predict": whose loaders are being set up or read."""
    stage = trainer.state.stage
    return (stage and stage.dataloader_prefix) or "train"


def injects_samplers(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def overfits(trainer: Trainer) -> bool:
    return bool(trainer.overfit_batches)  # type: ignore[attr-defined]


def reloads_loaders(trainer: Trainer) -> bool:
    return bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]


def hide_val_dataloader(trainer: Trainer) -> None:
    """Make this run behave as if its DataModule had no ``val_dataloader``, which Lightning tells from the class."""
    stand_in = namespace_of(trainer).LightningDataModule()
    stand_in.trainer = trainer
    trainer.fit_loop.epoch_loop.val_loop._data_source.instance = stand_in


def predicted_indices(loader: Any) -> list[list[Any]] | None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    is_wrapped = type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"  # it has no list until it is iterated
    return getattr(batch_sampler, "seen_batch_indices", [] if is_wrapped else None)


def beneath_device_loader(loader: Any) -> Any:
    """See through the wrapper that the XLA strategies put round a loader."""
    return loader._loader if type(loader).__name__ == "MpDeviceLoader" else loader


def shards_its_inputs(device_loader: Any) -> bool:
    return vars(device_loader).get("_parallel_loader_kwargs", {}).get("input_sharding") is not None


def worker_init_fn_under_ddp(loader: Any, rank: int) -> Any:
    """Return the loader's own, or the seeding that Lightning gives a loader without one."""
    if loader.worker_init_fn is None and int(os.environ.get("PL_SEED_WORKERS", 0)):
        return partial(pl_worker_init_function, rank=rank)
    return loader.worker_init_fn


def sampler_inside_wrapper(sampler: Any) -> Any:
    """Return the user's sampler if Lightning has wrapped it to deal out its indices, else None."""
    kind = type(sampler)
    is_wrapper = kind.__name__ == "DistributedSamplerWrapper" and kind.__module__.startswith("lightning")
    return sampler.dataset._sampler if is_wrapper else None


def epoch_length(loaders: Any, lengths: Any) -> int:
    """Return the steps of a ``CombinedLoader`` for training, if its loaders have these lengths."""
    return int(min(lengths) if loaders._mode == "min_size" else max(lengths))


def note_laps(combined: Any, have_run_out: list[bool]) -> None:
    """Tell a pass that cycles its shorter loaders which had run out before a resume. It ends when all have."""
    if hasattr(combined._iterator, "_consumed"):
        combined._iterator._consumed = list(map(or_, combined._iterator._consumed, have_run_out))


def active_loop(trainer: Trainer) -> Any:
    return trainer._active_loop


def limited(length: Any, limit: int | float) -> Any:
    """Return how many of so many batches a ``limit_*_batches`` leaves. The length may be infinite."""
    if isinstance(limit, int):
        return min(length, limit)
    return length if limit == 1 else max(int(length * limit), 1)


def batch_limits(loop: Any) -> list[int | float]:
    """Return the list, which may be changed, of how many batches an evaluation loop takes from each loader."""
    return loop._max_batches if hasattr(loop, "_max_batches") else loop.max_batches  # type: ignore[no-any-return]


def steps_of_loaders(trainer: Any) -> list[float]:
    """Return how many batches the evaluation under way takes from each loader. A sanity check takes fewer."""
    return trainer._active_loop.max_batches  # type: ignore[no-any-return]


def combined_loader_of(loop: Any) -> Any:
    return loop._combined_loader


def batches_completed(loop: Any) -> int:
    """Return the number of batches whose last hook has run in this loop."""
    return getattr(loop, "epoch_loop", loop).batch_progress.total.completed  # type: ignore[no-any-return]


def prefetches(loop: Any) -> bool:
    """Whether the loop fetches one batch ahead, as it does to notice the end of loaders without a length."""
    fetcher = loop._data_fetcher
    return hasattr(fetcher, "batches") and fetcher.length is None


@contextmanager
def iterating(combined: Any, stand_ins: list[Any]) -> Iterator[None]:
    """Have a pass that a ``CombinedLoader`` begins in the block read these in place of its loaders."""
    loaders = combined._flattened
    combined._flattened = stand_ins
    try:
        yield
    finally:
        combined._flattened = loaders


def is_sequential(combined: Any) -> bool:
    """Whether each batch of a ``CombinedLoader`` is from one of its loaders, as in evaluation."""
    return bool(combined._mode == "sequential")


def shaped_as_batch(combined: Any, parts: list[Any]) -> Any:
    """Return a value for each loader, in the list or dict that the batches of a ``CombinedLoader`` have."""
    return tree_unflatten(parts, combined._spec)
