"""The names of Lightning that this folder relies on, checked when a run starts.

A name that is gone would not always raise: an assignment makes a new attribute, and a look at the stack finds nothing.
"""

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_distpart.trainer.namespaces import NAMESPACES, namespace_of

_SUPPORTED = "2.5.0 to 2.6"
_EPOCH_LOOP = "trainer.fit_loop.epoch_loop"
_EVALUATION = (
    "setup_data batch_progress _combined_loader _data_source _evaluation_step _max_batches _on_before_fetch _results "
    "_results.update_metrics reset_restart_stage"
)
ATTRIBUTES = {
    "trainer": "callbacks overfit_batches reload_dataloaders_every_n_epochs _active_loop _results _run_stage",
    "trainer._accelerator_connector": "use_distributed_sampler",
    "trainer._data_connector": "_prepare_dataloader",
    "trainer._logger_connector": "epoch_end_reached on_batch_start on_epoch_end",
    "trainer.lightning_module": "_current_fx_name _trainer",
    "trainer.strategy": "handles_gradient_accumulation launcher lr_scheduler_configs",
    "trainer.fit_loop": (
        "run setup_data epoch_progress restarting restarted_mid_epoch _combined_loader _combined_loader_states_to_load "
        "_data_fetcher _last_train_dl_reload_epoch _load_combined_loader_states _restarting _should_accumulate "
        "max_batches"
    ),
    "trainer.fit_loop.epoch_progress.current": "ready started processed completed",
    _EPOCH_LOOP: (
        "advance batch_idx on_advance_end on_run_start reset reset_restart_stage restarting scheduler_progress "
        "update_lr_schedulers _batches_that_stepped _on_before_fetch _results _skip_next_val _update_learning_rates"
    ),
    f"{_EPOCH_LOOP}.batch_progress": "current.ready current.processed total.processed increment_started is_last_batch",
    f"{_EPOCH_LOOP}.automatic_optimization": "run optim_progress.optimizer.step.increment_completed",
    f"{_EPOCH_LOOP}.val_loop": f"{_EVALUATION} _data_source.instance",
    "trainer.validate_loop": _EVALUATION,
    "trainer.test_loop": _EVALUATION,
    "trainer.predict_loop": "batch_progress _on_before_fetch",
    "prefetcher": "batches done fetched length",
    "iterator_fetcher": "done fetched length _batch_idx _dataloader_idx",
    "combined_loader": "flattened limits _flattened _iterator._idx _mode _spec",
    "ddp": "configure_ddp _ddp_kwargs _timeout",
    "result": "cumulated_batch_size has_reset is_tensor value meta.name meta.on_epoch meta.on_step",
    "result.meta.sync": "fn group rank_zero_only should _generate_sync_fn",
    "index_wrapper": "seen_batch_indices _batch_sampler",
    "sampler_wrapper": "dataset._sampler",
}
"""By their owners. A Trainer that has not run holds none of the last kinds, so one of each is made."""

VARIABLES = {
    "trainer.call:_call_and_handle_interrupt": "",
    "trainer.call:_call_strategy_hook": "hook_name trainer",
    "core.optimizer:_MockOptimizer.step": "",
    "loops.fetchers:_DataFetcher.__next__": "",
    "loops.training_epoch_loop:_TrainingEpochLoop.advance": "batch data_fetcher",
    "loops.evaluation_loop:_EvaluationLoop.run": "batch batch_idx data_fetcher dataloader_idx",
    "loops.evaluation_loop:_EvaluationLoop.on_run_end": "",
    "loops.prediction_loop:_PredictionLoop.run": "batch batch_idx data_fetcher dataloader_idx",
}
"""The functions that are recognised on the stack, and the local variables that are read there."""


def require_names(trainer: Trainer) -> None:
    namespace = namespace_of(trainer)
    _refuse(namespace, [*_missing_attributes(trainer, namespace.__name__), *_missing_variables(namespace.__name__)])


def require_stack_names() -> None:
    """For a function that finds its Trainer on the stack, and so has no part in the start of a run."""
    for namespace in NAMESPACES:
        _refuse(namespace, _missing_variables(namespace.__name__))


def _refuse(namespace: Any, missing: list[str]) -> None:
    if missing:
        raise RuntimeError(
            f"lightning_distpart cannot work with {namespace.__name__} {namespace.__version__}, which lacks "
            f"{', '.join(missing[:5])}. It supports Lightning {_SUPPORTED}. Install one of those, or upgrade "
            "lightning_distpart."
        )


def _missing_attributes(trainer: Trainer, package: str) -> Iterator[str]:
    try:
        owners = _owners(trainer, lambda path: _imported(package, path))
    except (AttributeError, ImportError, TypeError) as error:
        yield f"a class as it was ({error})"
        return
    for owner, names in ATTRIBUTES.items():
        for path in (f"{owner}.{name}" for name in names.split()):
            try:
                attrgetter(path)(owners)
            except AttributeError:
                yield path


def _owners(trainer: Trainer, find: Callable[[str], Any]) -> SimpleNamespace:
    results = "trainer.connectors.logger_connector.result"
    meta = find(f"{results}:_Metadata")("training_step", "loss")
    meta.sync = find(f"{results}:_Sync")()
    stock = torch.utils.data.DataLoader(range(1), generator=torch.Generator())  # type: ignore[arg-type,var-annotated]
    return SimpleNamespace(
        trainer=trainer,
        prefetcher=find("loops.fetchers:_PrefetchDataFetcher")(),
        iterator_fetcher=find("loops.fetchers:_DataLoaderIterDataFetcher")(),
        combined_loader=iter(find("utilities:CombinedLoader")([range(1)])),
        ddp=find("strategies:DDPStrategy")(),
        result=find(f"{results}:_ResultMetric")(meta, is_tensor=True),
        index_wrapper=iter(find("overrides.distributed:_IndexBatchSamplerWrapper")(stock.batch_sampler)),
        sampler_wrapper=find("trainer.connectors.data_connector:DistributedSamplerWrapper")(stock.sampler, 1, 0),
    )


@cache
def _missing_variables(package: str) -> list[str]:
    missing = []
    for path, names in VARIABLES.items():
        if (code := _code_of(package, path)) is None:
            missing.append(path)
        else:
            missing += [f"{name} in {path}" for name in names.split() if name not in code.co_varnames]
    return missing


def _code_of(package: str, path: str) -> CodeType | None:
    """From the module's file, because decorators and other libraries wrap the live functions."""
    module, _, function = path.partition(":")
    spec: Any = find_spec(f"{package}.{module}")
    code = spec and spec.loader.get_code(spec.name)
    for name in function.split("."):
        inner = (part for part in code.co_consts if isinstance(part, CodeType)) if code else ()
        code = next((part for part in inner if part.co_name == name), None)
    return code  # type: ignore[no-any-return]


def _imported(package: str, path: str) -> Any:
    module, _, name = path.partition(":")
    return attrgetter(name)(import_module(f"{package}.{module}"))
