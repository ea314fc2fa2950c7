"""Several tasks in one loader."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from torch.utils.data import DataLoader, default_collate

from lightning_distpart.arguments import check_batch_sizes, function, one_of, positive_number, whole_number
from lightning_distpart.errors import PartitionWarning
from lightning_distpart.order.keys import Floats
from lightning_distpart.order.shares import by_capacity, by_temperature
from lightning_distpart.runtime.datasets import beneath_subsets
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.base import Identity, Source, WholeBatches
from lightning_distpart.sources.bucketed import Bucketed
from lightning_distpart.sources.columns import as_shares
from lightning_distpart.sources.scattered import Scattered
from lightning_distpart.sources.stock import source_behind
from lightning_distpart.sources.stream import Stream


class Task:
    """A task of a `MultiTask` with a batch size or ``collate_fn`` of its own. What is not given is the loader's.

    Args:
        source: A source, a dataset, or a DataLoader, whose sampling, batch size and ``collate_fn`` are kept.
        batch_size: Samples in this task's steps on each device.
        global_batch_size: The same over all ranks, which keeps the batches the same at any device count.
    """

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        check_batch_sizes(batch_size, global_batch_size)
        if isinstance(source, DataLoader):
            loader, source = source, _source_of(source)
            if batch_size is None and global_batch_size is None:
                batch_size, global_batch_size = _sizes_of(loader, source)
            collate_fn = loader.collate_fn if collate_fn is None else collate_fn
        self.source = as_source(source)
        if isinstance(self.source, MultiTask):
            raise TypeError("A task cannot be a MultiTask. Put all the tasks in one dict, and give their weights.")
        if isinstance(self.source, Scattered):
            raise TypeError(
                "A task cannot be Scattered. Give every rank the task's dataset, or use Stream.from_shards."
            )
        if isinstance(self.source, Bucketed) and (batch_size or global_batch_size):
            raise ValueError("A Bucketed task's batches are sized by max_tokens. Leave the batch size out.")
        self.batch_size, self.global_batch_size = batch_size, global_batch_size
        self.collate_fn = None if collate_fn is None else function("collate_fn", collate_fn)


class MultiTask(Source):
    """Mixes tasks in exact shares, with all ranks on the same task at each step. Each task keeps its place for ever.

    A batch is ``{"task": name, "batch": ...}``. In evaluation every task is gone through once, in turn.

    Args:
        tasks: A dict from name to a source, a dataset, a DataLoader or a `Task`.
        temperature, size_cap: Shares follow ``min(size, size_cap) ** (1 / temperature)``.
        weights: Explicit shares instead: a dict or list, or a function of the epoch that returns one.
        max_repeats: Equal shares instead, except that no task is gone through more often than this in an epoch.
        steps_per_epoch: Defaults to what the tasks' summed sizes take.
        mix: ``"step"`` gives one task in a batch, and shares count steps. With ``"sample"`` tasks share a batch,
            ``"task"`` is a list, and shares count samples.
    """

    def __init__(
        self,
        tasks: Mapping[Any, Any],
        *,
        temperature: float = 1.0,
        weights: Any = None,
        size_cap: int | None = None,
        max_repeats: float | None = None,
        steps_per_epoch: int | None = None,
        mix: Literal["step", "sample"] = "step",
    ) -> None:
        if not isinstance(tasks, Mapping):
            raise TypeError(f"tasks must be a dict from name to source, not a {type(tasks).__name__}.")
        if not tasks or len(set(map(str, tasks))) < len(tasks) or not all(isinstance(n, str | int) for n in tasks):
            raise ValueError(
                f"tasks needs at least one task, and distinct strings or ints as names, not {list(tasks)}."
            )
        self.tasks = {name: _as_task(name, task) for name, task in tasks.items()}
        self.dataset = {name: task.source.dataset for name, task in self.tasks.items()}
        self._temperature = positive_number("temperature", temperature, or_infinite=True)
        self._size_cap = None if size_cap is None else whole_number("size_cap", size_cap, minimum=1)
        self._max_repeats = None if max_repeats is None else positive_number("max_repeats", max_repeats)
        self._steps_per_epoch = (
            None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch, minimum=1)
        )
        self._mix = one_of("mix", mix, ("step", "sample"))
        rules = {"weights": weights is not None, "max_repeats": max_repeats is not None}
        rules["temperature or size_cap"] = self._temperature != 1 or size_cap is not None
        if len(given := [rule for rule, is_given in rules.items() if is_given]) > 1:
            raise ValueError(f"Got {given[0]} and {given[1]}, which each set the shares. Give one of them.")
        self._weights = weights if weights is None or callable(weights) else self._as_shares(weights)
        if mix == "sample":
            self._require_mixable()

    def _identity(self) -> Identity:
        return self._with_tasks(lambda source: source._identity())

    def _agreement(self) -> Identity:
        weights = "a function" if callable(self._weights) else str(self._weights is not None and self._weights.tolist())
        shares = f"{weights}, {self._temperature}, {self._size_cap}, {self._max_repeats}, {self._steps_per_epoch}"
        rules = {"weights, temperature, size_cap, max_repeats, steps_per_epoch": shares}
        return {**self._with_tasks(lambda source: source._agreement()), **rules}

    def _with_tasks(self, describe: Callable[[Source], Identity]) -> Identity:
        facts: Identity = {"source": "MultiTask", "tasks": ", ".join(map(str, self.tasks)), "mix": self._mix}
        for name, task in self.tasks.items():
            facts |= {f"{name}: {fact}": value for fact, value in describe(task.source).items()}
        return facts

    def _known_size(self) -> None:
        return None

    def _why_not_for_evaluation(self) -> str | None:
        reasons = ((name, task.source._why_not_for_evaluation()) for name, task in self.tasks.items())
        return next((f"In the task {name!r}, {reason}" for name, reason in reasons if reason), None)

    def _require_trainable(self) -> None:
        unknown = [name for name, task in self.tasks.items() if task.source._known_size() is None]
        if unknown and (self._weights is None or self._steps_per_epoch is None):
            raise ValueError(
                f"The task {unknown[0]!r} is a stream of unknown size, so neither the shares nor an epoch follow from "
                "the sizes. Give MultiTask both weights= and steps_per_epoch=."
            )

    def _shares(self, epoch: int, steps: int, steps_for_a_pass: Callable[[], Floats]) -> Floats:
        """Return each task's share of an epoch of so many steps, summing to 1."""
        if self._weights is not None:
            shares = self._as_shares(self._weights(epoch)) if callable(self._weights) else self._weights
        elif self._max_repeats is None:
            sizes = np.array([task.source._known_size() for task in self.tasks.values()], dtype=np.float64)
            shares = by_temperature(sizes, self._temperature, self._size_cap)
        else:
            capacities = self._max_repeats * steps_for_a_pass()
            if steps > (most := max(math.ceil(math.fsum(capacities)), 1)):
                raise ValueError(
                    f"max_repeats={self._max_repeats:g} gives data for {most} steps, but an epoch has {steps}. "
                    f"Raise max_repeats, or set steps_per_epoch to at most {most}."
                )
            shares = by_capacity(capacities, steps)
        return shares / math.fsum(shares)  # type: ignore[no-any-return]

    def _as_shares(self, weights: Any) -> Floats:
        return as_shares("weights", weights, list(self.tasks), each="task").copy()

    def _require_mixable(self) -> None:
        for name, task in self.tasks.items():
            presplit = isinstance(task.source, Stream) and task.source._presplit
            whole = isinstance(beneath_subsets(task.source.dataset), WholeBatches)
            if presplit or whole or isinstance(task.source, Bucketed):
                kind = "a presplit stream" if presplit else type(task.source).__name__
                raise ValueError(f"The task {name!r} is {kind}, which cannot share a batch. Use mix='step'.")
        settings = {
            name: (task.batch_size, task.global_batch_size, task.collate_fn or default_collate)
            for name, task in self.tasks.items()
        }
        first = next(iter(settings))
        for name, setting in settings.items():
            if setting != settings[first]:
                what = "batch size" if setting[2] == settings[first][2] else "collate_fn"
                raise ValueError(
                    "With mix='sample' the tasks share a batch, so they need one batch size and one collate_fn, but "
                    f"{first!r} and {name!r} differ in their {what}. "
                    "Give those to the DataModule and none to the tasks, or use mix='step'."
                )


def sources_in(source: Source) -> list[Source]:
    """Return a mixture's sources, or else the source itself."""
    return [task.source for task in source.tasks.values()] if isinstance(source, MultiTask) else [source]


def _source_of(loader: DataLoader[Any]) -> Source:
    source = getattr(loader, "source", None) or source_behind(loader)
    if not isinstance(source, Source):
        odd = loader.batch_sampler if loader.batch_size is None else loader.sampler
        raise TypeError(
            "A task's DataLoader must have a batch size and one of PyTorch's own samplers, but this has "
            f"{'batch_size=None' if odd is None else f'a {type(odd).__name__}'}. "
            "Pass Task(source, batch_size=..., collate_fn=...) with Weighted, Balanced or Bucketed."
        )
    if loader.worker_init_fn is not None:
        warnings.warn(
            "A task's worker_init_fn is not run, because all tasks share the mixture's workers. Give it to the "
            "DataModule; seeding needs none.",
            PartitionWarning,
            stacklevel=4,
        )
    return source


def _sizes_of(loader: DataLoader[Any], source: Source) -> tuple[int | None, int | None]:
    if isinstance(source, Bucketed):
        return None, None
    return loader.batch_sampler.batch_size, vars(loader).get("global_batch_size")  # type: ignore[union-attr]


def _as_task(name: Any, task: Any) -> Task:
    try:
        return task if isinstance(task, Task) else Task(task)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Task {name!r}: {error}") from None
