"""Guarding the collectives that a Trainer makes during evaluation.

With one sample in a batch, or a presplit stream, some ranks may take more steps than others, and a collective in a step
would then hang. Under the DataModule it is refused. Under the Strategy the ranks pad instead, at the first collective
that needs it, because the project ran so before it changed one word.
"""

import inspect
import math
import re
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch

from lightning_distpart.core.empty_batches import LARGER_BATCHES
from lightning_distpart.core.schedule import Schedule
from lightning_distpart.core.source import facts_of
from lightning_distpart.data.ids import differ
from lightning_distpart.errors import warn
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer.evaluation.limits import require_safe_limit, require_unsharded_model
from lightning_distpart.trainer.evaluation.padding import counting_for_nothing, padded
from lightning_distpart.trainer.hooks.run import Feature
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import beneath_device_loader, limited, steps_of_loaders
from lightning_distpart.trainer.internals.state import CHECKPOINT_BARRIER, current_hook, shards_the_model
from lightning_distpart.trainer.loaders import flatten, stage_loaders
from lightning_distpart.trainer.watching import RunWatch

_STEP_HOOK = re.compile("(validation|test|predict)_(step|batch_start|batch_end)$")
_GATHER_REMEDY = (
    "Collect values with torchmetrics, as in CatMetric, or with torchmetrics.utilities.distributed.gather_all_tensors."
)


class UnevenStepsGuard(Feature):
    """Refuses or pads what would hang, and keeps logged means exact."""

    order = Order.EVALUATION
    pads = False
    """Whether to pad in place of refusing. The Strategy sets it."""
    _has_warned = False
    _schedule: Schedule | None = None
    """That of the loader being read, if it is ours."""
    _why_uneven: str | None = None
    _own_steps = 0
    """This rank's steps in the pass under way, if it may be padded."""
    _most_steps = 0
    """Those of the longest rank, once a step of the pass has synced."""
    _syncing_stages: frozenset[str] = frozenset()
    """Those in which a step has synced."""

    def around_process_loader(self, process: Callable[[Any], Any], given: Any) -> Any:
        if self.stage != "train":
            self._check(beneath_device_loader(given), self.stage)
        return process(given)

    def _check(self, loader: Any, stage: str) -> None:
        """Refuse what would hang, and say that a direct collective in a step would, since none can be intercepted."""
        trainer = self.trainer
        why = loader.sampler.why_uneven() if isinstance(loader, PartitionedLoader) else None
        limit = getattr(trainer, f"limit_{stage}_batches")
        if why:
            require_unsharded_model(trainer, why)
            require_safe_limit(trainer, loader.sampler, limit)
        length = length_of(loader)
        counts = self.team.gather(length and limited(length, limit))
        if differ(counts) or (why and None in counts[1:]):
            text = self.run.require(RunWatch).hints[stage] = (
                f"The ranks may take uneven steps in the {stage} loader, so a direct torch.distributed collective in "
                f"a step would hang. If you have one: {why or 'Give the ranks equal shares, or sync'} at the epoch's "
                "end alone."
            )
            # Uneven steps are the rule in prediction, and a loader that is not ours runs just as it does without us.
            if why and stage != "predict":
                loader.sampler.ledger.say(text)

    def on_validation_batch_start(
        self, trainer: Any, _: object, __: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:
            loader = stage_loaders(trainer)[dataloader_idx]
            self._schedule = loader.sampler if isinstance(loader, PartitionedLoader) else None
            # In prediction, a repeated batch would be a second prediction.
            self._watch(math.inf if trainer.predicting else steps_of_loaders(trainer)[dataloader_idx])
        if self._schedule is not None and (why := self._schedule.ledger.uneven) and not self._why_uneven:
            # A stream under a token budget learns only near its end that the steps differ. All ranks learn it at once.
            self._watch(math.inf)
            require_unsharded_model(trainer, why)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def around_evaluation_step(self, step: Callable[..., None], batch: Any, batch_idx: int, *args: Any) -> None:
        """After this rank's last batch, repeat it for as long as other ranks sync in steps of their own."""
        step(batch, batch_idx, *args)
        if batch_idx + 1 == self._own_steps < self._most_steps:
            with counting_for_nothing(self.trainer):
                for repeat_idx in range(batch_idx + 1, self._most_steps):
                    step(batch, repeat_idx, *args)

    def on_sync(self) -> None:
        """Raise at the first collective in a step. Every rank takes that step, so every rank raises."""
        if not self._is_in_step():
            return
        self._syncing_stages |= {self.stage}
        if self._schedule is not None and self._schedule.ledger.empty_batches:
            self._require_no_sync(self._schedule)
        if not self._why_uneven or self._most_steps:
            return
        if not self._own_steps:
            raise RuntimeError(
                f"{current_hook(self.trainer)} syncs across ranks, which could hang at the last step: "
                f"{self._why_uneven} at the epoch's end alone (on_step=False)."
            )
        self._most_steps = max(steps := self.team.gather(self._own_steps))
        if min(steps) < self._most_steps:
            self._warn_of_padding()

    def around_broadcast(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.on_sync()
        return collective(*args, **kwargs)

    def around_barrier(self, wait: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A checkpoint may be saved in any step, as on a signal. It is whole without the barrier that follows it."""
        if not (self._why_uneven and self._is_in_step() and args == (CHECKPOINT_BARRIER,)):
            self.around_broadcast(wait, *args, **kwargs)

    def around_reduce(self, reduce: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self.on_sync()
        if getattr(tensor, "dtype", None) is torch.int64 and str(kwargs.get("reduce_op")) == "mean":
            # Lightning divides a logged sum by the ranks' mean sample count, and would truncate that count: 1.0 logged
            # over 5 samples on 2 ranks would come out as 1.25.
            tensor = tensor.to(torch.promote_types(torch.get_default_dtype(), torch.float32))
        return reduce(tensor, *args, **kwargs)

    def around_all_gather(
        self, gather: Callable[..., Any], tensor: Any, group: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Unpadded shards differ in size, and a backend that is asked to gather those aborts the process or hangs."""
        self.on_sync()
        is_whole_job = group in (None, torch.distributed.group.WORLD)
        if is_whole_job and torch.is_tensor(tensor) and self._may_differ_in_size():
            shapes = self.team.gather(tuple(tensor.shape))
            if differ(shapes):
                if not self.pads or (tensor := padded(tensor, shapes)) is None:
                    raise ValueError(
                        f"all_gather needs one shape, but the ranks have {shapes}. Exact evaluation does not pad their "
                        f"shares to one size. {_GATHER_REMEDY}"
                    )
                self._warn_of_padding()
        return gather(tensor, group, *args, **kwargs)

    def skip_step(self, schedule: Schedule) -> float:
        """Let this rank go without a batch whose samples are all bad, unless the others would wait for it there."""
        self._require_no_sync(schedule)
        schedules = [getattr(loader, "sampler", None) for loader in stage_loaders(self.trainer)]
        limit = steps_of_loaders(self.trainer)[schedules.index(schedule)]
        steps = schedule.plan.length()
        return limit if steps is None or limit < steps else math.inf

    def _watch(self, steps: float) -> None:
        """Guard the loader being read, from which this rank will take so many steps."""
        self._own_steps = int(steps) if self.pads and math.isfinite(steps) else 0
        self._most_steps = 0
        self._why_uneven = None if self._schedule is None else self._schedule.why_uneven()
        if not self._why_uneven:
            return
        model = self.model
        if "all_gather" not in vars(model):
            self.run.wrap(model, "all_gather", self._gather_lists)
        self.run.watch_metrics()

    def _gather_lists(self, gather: Callable[..., Any], data: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Lightning gathers each item of a list by itself, so a list with one for each step would hang."""
        if group is None and not self.trainer.training and not self._is_in_step():
            data = self._evened(data)
        return gather(data, group, *args, **kwargs)

    def _evened(self, data: Any) -> Any:
        if type(data) is dict:
            return {key: self._evened(value) for key, value in data.items()}
        if type(data) is not list or not differ(lengths := self.team.gather(len(data))):
            return data
        if not (self.pads and min(lengths)):
            raise ValueError(f"all_gather needs lists of one length, but the ranks have {lengths}. {_GATHER_REMEDY}")
        self._warn_of_padding()
        return list(islice(cycle(data), max(lengths)))

    def _may_differ_in_size(self) -> bool:
        """A training step is spared the check, except for an epoch's last, whose batches may differ in size."""
        trainer = self.trainer
        if not trainer.training:
            return True
        # Only with our loaders is a batch the last on all ranks at once.
        return self.pads and trainer.is_last_batch and all(map(facts_of, flatten(trainer.train_dataloader)))

    def _warn_of_padding(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                "The ranks sync shares of unequal size, so the smaller ones repeat rows or their last batch. As under "
                "plain DDP, a step's synced value and what you collect yourself have those twice. Sync at the epoch's "
                f"end alone. {_GATHER_REMEDY}",
                rank=self.trainer.global_rank,
            )

    def _require_no_sync(self, schedule: Schedule) -> None:
        trainer = self.trainer
        modules = () if trainer.predicting else trainer.lightning_module.modules()
        has_syncing_metric = any(getattr(module, "dist_sync_on_step", False) for module in modules)
        syncs = self.stage in self._syncing_stages or has_syncing_metric or shards_the_model(trainer)
        step = getattr(trainer.lightning_module, f"{self.stage}_step".replace("val_", "validation_"))
        if (syncs or _names_torch_distributed(step)) and trainer.world_size > 1:
            raise RuntimeError(
                f"No sample in a batch of rank {schedule.plan.layout().rank} can be read, and it cannot skip that "
                f"step, because the step, a metric or a sharded model syncs across ranks. {LARGER_BATCHES}"
            )

    def _is_in_step(self) -> bool:
        return _STEP_HOOK.search(current_hook(self.trainer)) is not None


def _names_torch_distributed(method: Callable[..., Any]) -> bool:
    """Whether the method's own code names that module or one of its functions, whose calls cannot be observed."""
    function = inspect.unwrap(method)
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    modules = [inspect.getmodule(function.__globals__.get(name, name)) for name in names]
    return "distributed" in names or any(one and one.__name__.startswith("torch.distributed") for one in modules)
