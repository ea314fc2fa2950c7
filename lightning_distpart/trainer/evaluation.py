"""Keeping logged values exact, and collectives safe, when evaluation shards are not padded."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, cycle, islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.empty_batches import LARGER_BATCHES
from lightning_distpart.runtime.ledger import log
from lightning_distpart.runtime.schedule import Schedule
from lightning_distpart.runtime.source import facts_of
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.patches import Patches


def reduce_without_truncating(reduce: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Average integers as floats.

    Lightning divides a logged sum by the ranks' mean sample count, and truncates that count: 1.0 logged over 5 samples
    on 2 ranks would come out as 1.25.
    """
    _, operation = _reduce_options(*args, **kwargs)
    is_mean = isinstance(operation, str) and operation.lower() in ("mean", "avg")
    if is_mean and isinstance(tensor, torch.Tensor) and not (tensor.is_floating_point() or tensor.is_complex()):
        tensor = tensor.to(torch.promote_types(torch.get_default_dtype(), torch.float32))
    return reduce(tensor, *args, **kwargs)


def _reduce_options(group: object = None, reduce_op: object = "mean", *_: object, **__: object) -> tuple[Any, Any]:
    return group, reduce_op


def _padded(tensor: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor | None:
    """Repeat the first rows up to the longest rank's size. Return None unless the shapes differ as shares would."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    uneven = [(dim, sizes) for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if len(uneven) != 1 or not min(uneven[0][1]):
        return None
    dim, sizes = uneven[0]
    return tensor.index_select(dim, torch.arange(max(sizes), device=tensor.device) % tensor.shape[dim])


@contextmanager
def _counting_for_nothing(trainer: Trainer) -> Iterator[None]:
    """Take back what the block adds to the epoch's logged values, and to the model's metrics."""
    restore_totals = internals.save_epoch_totals(trainer)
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


def _names_torch_distributed(method: Callable[..., Any]) -> bool:
    """Whether the method's own code uses that module or one of its functions. What it calls is not looked at."""
    function = inspect.unwrap(method)
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    used = [getattr(function, "__globals__", {}).get(name) for name in names]
    modules = [value if inspect.ismodule(value) else inspect.getmodule(value) for value in used if value is not None]
    return "distributed" in names or any(
        module is not None and module.__name__.startswith("torch.distributed") for module in modules
    )


def _step_name(prefix: str) -> str:
    return "validation_step" if prefix == "val" else f"{prefix}_step"


class _ListGather:
    """Stands in for the model's ``all_gather``. A copy or a pickle of the model has the plain method."""

    def __init__(self, model: Any, prepare: Callable[[Any], Any]) -> None:
        self._gather = partial(type(model).all_gather, model)
        self._prepare = prepare

    def __call__(self, data: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._gather(self._prepare(data) if group is None else data, group, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._gather.func, *self._gather.args)


class UnevenStepsGuard:
    """With one sample in a batch, or a presplit stream, some ranks may take more steps. Refuses what would hang.

    Under the Strategy it pads instead, at the first sync that needs it: the project ran so before it changed one word.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._why_uneven: str | None = None
        self._schedule: Schedule | None = None
        self._pads = self._has_warned = False
        self._announced: set[str] = set()
        self._own_steps: int | None = None
        """This rank's steps in the pass under way, if it may be padded."""
        self._steps_of_ranks: list[int] = []
        """Those of all ranks, once a step of the pass has synced."""
        self._batch_idx = 0
        self._syncing_hooks: dict[str, str] = {}
        """For each stage, a hook that has synced in a step."""

    def pad_in_place_of_refusing(self) -> None:
        self._pads = True
        internals.wrap_evaluation_steps(self._patches, self._trainer, self._step)

    def all_gather(self, gather: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Unpadded shards differ in size, and a backend that is asked to gather those aborts the process or hangs."""
        trainer, group = self._trainer, kwargs.get("group", args[0] if args else None)
        if (
            group in (None, torch.distributed.group.WORLD)
            and isinstance(tensor, torch.Tensor)
            and self._may_be_uneven()
        ):
            shapes = Team(trainer.world_size).gather(tuple(tensor.shape))
            if other := next((rank for rank, shape in enumerate(shapes) if shape != shapes[0]), None):
                if not self._pads or (tensor := _padded(tensor, shapes)) is None:
                    raise ValueError(
                        f"all_gather needs one shape, but got {shapes[0]} on rank 0 and {shapes[other]} on rank "
                        f"{other}. Exact evaluation does not pad the ranks' shares to one size. {_GATHER_REMEDY}"
                    )
                self._warn_of_padding(
                    "all_gather needs one shape on all ranks, so the smaller shares repeat rows", _GATHER_REMEDY
                )
        return gather(tensor, *args, **kwargs)

    def _evened(self, data: Any) -> Any:
        """Lightning gathers each item of a list by itself, so a list with one for each step would hang."""
        if self._trainer.training or self._step_hook():
            return data
        if type(data) is dict:
            return {key: self._evened(value) for key, value in data.items()}
        if type(data) is not list or len(set(lengths := Team(self._trainer.world_size).gather(len(data)))) == 1:
            return data
        if not (self._pads and min(lengths)):
            raise ValueError(f"all_gather needs lists of one length, but the ranks have {lengths}. {_GATHER_REMEDY}")
        self._warn_of_padding("all_gather needs lists of one length, so the shorter repeat items", _GATHER_REMEDY)
        return list(islice(cycle(data), max(lengths)))

    def _may_be_uneven(self) -> bool:
        """A training step is spared the check, except for an epoch's last, whose batches may differ in size."""
        trainer = self._trainer
        if not trainer.training:
            return True
        # Only with our loaders is a batch the last on all ranks at once.
        return self._pads and trainer.is_last_batch and all(map(facts_of, flatten(trainer.train_dataloader)))

    def _warn_of_padding(self, what: str, remedy: str) -> None:
        if self._trainer.is_global_zero and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{what}. As under plain DDP, what you collect yourself has those twice. {remedy}",
                PartitionWarning,
                stacklevel=2,
            )

    def _step(self, step: Callable[..., None], batch: Any, batch_idx: int, *args: Any, **kwargs: Any) -> None:
        self._batch_idx = batch_idx
        step(batch, batch_idx, *args, **kwargs)
        if batch_idx + 1 == self._own_steps and max(self._steps_of_ranks, default=0) > self._own_steps:
            with _counting_for_nothing(self._trainer):
                for extra in range(self._own_steps, max(self._steps_of_ranks)):
                    self._batch_idx = extra
                    step(batch, extra, *args, **kwargs)

    def reduce(self, reduce: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave the ranks that repeat a batch out of a step's value."""
        group, reduce_op = _reduce_options(*args, **kwargs)
        real = [steps > self._batch_idx for steps in self._steps_of_ranks]
        operation = str(getattr(reduce_op, "name", reduce_op)).lower()
        is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
        if not all(real) and self._step_hook() and group is None and is_float and operation in _NEUTRAL:
            if not real[self._trainer.global_rank]:
                tensor.fill_(_NEUTRAL[operation])
            elif operation in ("mean", "avg"):
                tensor.mul_(len(real) / sum(real))
        return reduce(tensor, *args, **kwargs)

    def check_model(self, schedule: Schedule) -> None:
        if (why := schedule.why_uneven()) and internals.shards_the_model(self._trainer):
            raise ValueError(
                "The model is sharded, so all ranks must take each evaluation step, but "
                f"{why.removesuffix(', or sync')}."
            )

    def _check_tasks_reached(self, schedule: Schedule, limit: int | float) -> None:
        """Ranks that are cut off in different tasks would sync different logged values."""
        if not ((tasks := schedule.plan.task_plans()) and schedule.why_uneven()):
            return
        lengths = [plan.length() for plan in tasks.values()]
        if None in lengths or (limit == 1 and isinstance(limit, float)):
            return
        starts = list(accumulate(filter(None, lengths), initial=0))
        steps = limit if isinstance(limit, int) else int(starts[-1] * min(limit, 1.0))
        if len(set(Team(self._trainer.world_size).gather(sum(start < steps for start in starts[:-1])))) > 1:
            raise ValueError(
                f"Evaluation that is cut off after {steps} steps would end in different tasks on different ranks, and "
                "hang. Give each task batches of 2 or more, or change limit_*_batches or num_sanity_val_steps."
            )

    def check_limit(self, schedule: Schedule, limit: int | float) -> None:
        self._check_tasks_reached(schedule, limit)
        if self._trainer.sanity_checking:
            self._check_tasks_reached(schedule, self._trainer.num_sanity_val_steps)  # type: ignore[attr-defined]
        if not (schedule.why_uneven() and isinstance(limit, float) and 0 < limit < 1 and schedule.plan.length()):
            return
        fewest = min(Team(self._trainer.world_size).gather(schedule.plan.length() or 0))
        if int(fewest * limit) == 0:
            raise ValueError(
                f"A limit of {limit} of {fewest} evaluation batches leaves some ranks with none. "
                "Raise the limit, or give it as a number of batches."
            )

    def announce_uneven_steps(self, loader: object, prefix: str) -> str | None:
        """Warn that a direct collective in a step would hang, since none can be intercepted. Return the text."""
        trainer, limit = self._trainer, getattr(self._trainer, f"limit_{prefix}_batches")
        why = loader.sampler.why_uneven() if isinstance(loader, PartitionedLoader) else None
        steps = length_of(loader)
        if steps is not None and limit is not None:
            steps = min(steps, limit) if isinstance(limit, int) else int(steps * limit)
        of_ranks = Team(trainer.world_size).gather(steps)
        if None not in of_ranks and len(set(of_ranks)) > 1:
            counts = [count or 0 for count in of_ranks]
            fact = f"The ranks take uneven steps in the {prefix} loader, from {min(counts)} to {max(counts)}"
        elif None in of_ranks and why and len(of_ranks) > 1:
            fact = f"The ranks may take uneven steps in the {prefix} loader"
        else:
            return None
        remedy = f"{why or 'Give the ranks equal shares, or sync'} at the epoch's end alone."
        step = _step_name(prefix)
        text = f"{fact}, so a direct torch.distributed collective in {step} would hang. If you have one: {remedy}"
        # Uneven steps are the rule in prediction, and a loader that is not ours runs just as it does without us.
        if why and prefix != "predict" and trainer.is_global_zero and prefix not in self._announced:
            self._announced.add(prefix)
            if _names_torch_distributed(getattr(trainer.lightning_module, step)):
                warnings.warn(text, PartitionWarning, stacklevel=2)
            else:  # most such runs are healthy, and some make our warnings fatal
                log.warning(text)
        return text

    def watch(self, schedule: Schedule | None, steps: int | float) -> None:
        """``steps`` are those that this rank will take from the loader."""
        self._own_steps = int(steps) if self._pads and math.isfinite(steps) else None
        self._steps_of_ranks = []
        self._schedule = schedule
        self._why_uneven = None if schedule is None else schedule.why_uneven()
        model = self._trainer.lightning_module
        if self._why_uneven and "all_gather" not in vars(model):
            vars(model)["all_gather"] = _ListGather(model, self._evened)
            self._patches.on_undo(partial(vars(model).pop, "all_gather", None))
        for module in model.modules() if self._why_uneven else ():
            if isinstance(module, Metric) and module.dist_sync_on_step and "sync" not in vars(module):
                self._patches.wrap(module, "sync", self.collective)

    def watch_for_uneven_end(self) -> None:
        """A stream under a token budget learns only near its end that the ranks' steps differ. All learn it at once."""
        if (schedule := self._schedule) is not None and schedule.ledger.uneven and not self._why_uneven:
            self.watch(schedule, math.inf)
            self.check_model(schedule)

    def skip_step(self, schedule: Schedule) -> float:
        """Let this rank go without a batch whose samples are all bad, unless the others would wait for it there."""
        self._require_no_sync(schedule)
        trainer, steps = self._trainer, schedule.plan.length()
        prefix = internals.loader_prefix(trainer)
        schedules = [getattr(loader, "sampler", None) for loader in flatten(getattr(trainer, f"{prefix}_dataloaders"))]
        name = "sanity_val" if trainer.sanity_checking else prefix
        limit = getattr(trainer, f"num_{name}_batches")[schedules.index(schedule)]
        return limit if steps is None or limit < steps else math.inf  # type: ignore[no-any-return]

    def _require_no_sync(self, schedule: Schedule) -> None:
        if self._trainer.world_size > 1 and (reason := self._why_steps_sync()):
            raise RuntimeError(
                f"No sample in a batch of rank {schedule.plan.layout().rank} can be read, and it cannot skip that "
                f"step, because {reason}. {LARGER_BATCHES}"
            )

    def _why_steps_sync(self) -> str | None:
        module, prefix = self._trainer.lightning_module, internals.loader_prefix(self._trainer)
        if prefix in self._syncing_hooks:
            return f"{self._syncing_hooks[prefix]} syncs across ranks"
        if internals.shards_the_model(self._trainer):
            return "the model is sharded"
        if _names_torch_distributed(getattr(module, _step_name(prefix))):
            return f"{_step_name(prefix)} uses torch.distributed"
        syncs = any(isinstance(part, Metric) and part.dist_sync_on_step for part in module.modules())
        return "a metric has dist_sync_on_step=True" if syncs and prefix != "predict" else None

    def collective(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.check_sync()
        return call(*args, **kwargs)

    def barrier(self, wait: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A checkpoint may be saved in any step, as on a signal. It is whole without the barrier that follows it."""
        if not (self._why_uneven and self._step_hook() and args == (internals.CHECKPOINT_BARRIER,)):
            self.collective(wait, *args, **kwargs)

    def _step_hook(self) -> str | None:
        return hook if (hook := internals.current_hook(self._trainer)).endswith(_STEP_HOOKS) else None

    def check_sync(self) -> None:
        """Raise at the first collective in a step. Every rank takes that step, so every rank raises."""
        if (hook := self._step_hook()) is None:
            return
        self._syncing_hooks[internals.loader_prefix(self._trainer)] = hook
        if self._schedule is not None and self._schedule.ledger.empty_batches:
            self._require_no_sync(self._schedule)
        if not self._why_uneven:
            return
        remedy = f"{self._why_uneven} at the epoch's end alone (on_step=False)."
        if self._own_steps is None:
            raise RuntimeError(f"{hook} syncs across ranks, which could hang at the last step: {remedy}")
        if not self._steps_of_ranks:
            steps = self._steps_of_ranks = Team(self._trainer.world_size).gather(self._own_steps)
            if min(steps) < max(steps):
                self._warn_of_padding(f"{hook} syncs across ranks, so some ranks repeat their last batch", remedy)


_NEUTRAL = {"mean": 0.0, "avg": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}
_GATHER_REMEDY = (
    "Collect values with torchmetrics, as in CatMetric, or with torchmetrics.utilities.distributed.gather_all_tensors."
)
_STEP_HOOKS = tuple(
    hook
    for stage in ("validation", "test", "predict")
    for hook in (f"{stage}_step", f"{stage}_batch_start", f"{stage}_batch_end")
)
