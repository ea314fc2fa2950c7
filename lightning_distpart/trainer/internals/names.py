"""The names of Lightning that this folder relies on, checked when a run starts.

A name that is gone would not always raise, since an assignment makes a new attribute.
"""

from collections.abc import Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Trainer
from torch import Generator
from torch.utils.data import DataLoader

from lightning_distpart.trainer.namespaces import namespace_of

_EPOCH_LOOP = "trainer.fit_loop.epoch_loop"
_READING = "batch_progress max_batches _combined_loader _data_fetcher"
_EVALUATION = f"{_READING} _max_batches _results reset_restart_stage"
ATTRIBUTES = {
    "trainer": "callbacks overfit_batches reload_dataloaders_every_n_epochs _active_loop _results",
    "trainer._accelerator_connector": "use_distributed_sampler is_distributed _layer_sync",
    "trainer._logger_connector": "_callback_metrics _first_loop_iter",
    "trainer.lightning_module": "_current_fx_name _on_before_batch_transfer _trainer",
    "trainer.strategy": "handles_gradient_accumulation launcher lr_scheduler_configs",
    "trainer.fit_loop": (
        "setup_data epoch_progress restarting restarted_mid_epoch _combined_loader _combined_loader_states_to_load "
        "_data_fetcher _last_train_dl_reload_epoch _load_combined_loader_states _restarting _should_accumulate "
        "max_batches"
    ),
    "trainer.fit_loop.epoch_progress.current": "ready started processed completed",
    _EPOCH_LOOP: (
        "batch_idx on_advance_end reset_restart_stage restarting scheduler_progress update_lr_schedulers "
        "_batches_that_stepped _skip_next_val automatic_optimization.optim_progress.optimizer.step.increment_completed "
        "_build_kwargs _num_ready_batches_reached _results.batch _results.batch_size "
        "automatic_optimization._training_step"
    ),
    f"{_EPOCH_LOOP}.batch_progress": "current.ready current.processed total.processed increment_started is_last_batch",
    f"{_EPOCH_LOOP}.val_loop": f"{_EVALUATION} _data_source.instance",
    "trainer.validate_loop": _EVALUATION,
    "trainer.test_loop": _EVALUATION,
    "trainer.predict_loop": _READING,
    "prefetcher": "batches done fetched length",
    "combined_loader": "flattened limits _flattened _iterator _mode _spec",
    "cycling": "_consumed",
    "ddp": "configure_ddp _ddp_kwargs _timeout",
    "result": "cumulated_batch_size has_reset is_tensor value _computed _forward_cache _update_count",
    "result.meta": "add_dataloader_idx dataloader_idx fx logger name on_epoch on_step prog_bar reduce_fx",
    "result.meta.sync": "fn group rank_zero_only should _generate_sync_fn",
    "index_wrapper": "seen_batch_indices _batch_sampler",
    "sampler_wrapper": "dataset._sampler",
    "mock_optimizer": "step",
    "model_checkpoint": "_last_global_step_saved",
    "signals": "_HandlersCompose",
    "calls": "_call_callback_hooks _call_lightning_module_hook _call_strategy_hook",
}
"""By their owners. A Trainer that has not run holds none of the last kinds, so one of each is made."""


def require_names(trainer: Trainer, wrapped: list[str]) -> None:
    """Refuse a Lightning that lacks any of the names. ``wrapped`` has more, as paths from the Trainer."""
    namespace = namespace_of(trainer)
    paths = [f"{owner}.{name}" for owner, names in ATTRIBUTES.items() for name in names.split()]
    paths += [f"trainer.{path}" for path in wrapped]
    if missing := list(_missing(trainer, paths)):
        raise RuntimeError(
            f"lightning_distpart cannot work with {namespace.__name__} {namespace.__version__}, which lacks "
            f"{', '.join(missing[:5])}. It supports Lightning 2.5.0 to 2.6. Install one of those, or upgrade "
            "lightning_distpart."
        )


def _missing(trainer: Trainer, paths: list[str]) -> Iterator[str]:
    try:
        owners = _owners(trainer)
    except (AttributeError, TypeError) as error:
        yield f"a class as it was ({error})"
        return
    for path in paths:
        try:
            attrgetter(path)(owners)
        except AttributeError:
            yield path


def _owners(trainer: Trainer) -> SimpleNamespace:
    namespace = namespace_of(trainer)
    connectors = namespace.trainer.connectors
    results = connectors.logger_connector.result
    meta = results._Metadata("training_step", "loss")
    meta.sync = results._Sync()
    stock: Any = DataLoader(range(1), generator=Generator())  # type: ignore[arg-type]
    return SimpleNamespace(
        trainer=trainer,
        prefetcher=namespace.loops.fetchers._PrefetchDataFetcher(),
        combined_loader=namespace.utilities.CombinedLoader([]),
        cycling=namespace.utilities.combined_loader._MaxSizeCycle([]),
        ddp=namespace.strategies.DDPStrategy(),
        result=results._ResultMetric(meta, is_tensor=True),
        index_wrapper=iter(namespace.overrides.distributed._IndexBatchSamplerWrapper(stock.batch_sampler)),
        sampler_wrapper=connectors.data_connector.DistributedSamplerWrapper(stock.sampler, 1, 0),
        model_checkpoint=namespace.callbacks.ModelCheckpoint(),
        signals=connectors.signal_connector,
        calls=namespace.trainer.call,
        mock_optimizer=namespace.core.optimizer._MockOptimizer,
    )
