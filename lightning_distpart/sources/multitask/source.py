"""The mixture as the user describes it."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from torch.utils.data import default_collate

from lightning_distpart.arguments import MOST_STEPS, epoch_length, one_of, positive_number, whole_number
from lightning_distpart.order.keys import Floats
from lightning_distpart.order.shares import by_capacity, by_temperature
from lightning_distpart.runtime.fetch import unchanged
from lightning_distpart.runtime.plan import Context, Plan
from lightning_distpart.runtime.source import Facts, Identity, Source, TaskName, source_repr
from lightning_distpart.sources.columns import as_shares
from lightning_distpart.sources.multitask.plans import EvaluationPlan, TrainingPlan
from lightning_distpart.sources.multitask.task import Task


class MultiTask(Source):
    """A source that mixes several datasets or streams, called tasks, in exact shares.

    A batch is ``{"task": name, "batch": ...}``. By default all ranks are on the same task at the same time. Each task
    continues where it stopped in the last epoch. In evaluation the shares are ignored, and every task is read once, in
    turn.

    Set the shares in one of three ways: by size with ``temperature`` and ``size_cap``, with ``weights``, or with
    ``max_repeats``. The default is in proportion to the tasks' sizes.

    Args:
        tasks: A dict from a name, which is a string or an int, to a source, a dataset, a DataLoader or a `Task`.
        temperature: Shares follow ``min(size, size_cap) ** (1 / temperature)``. Above 1, they are more even.
        weights: Explicit shares: a dict by name or a list, or a function of the epoch that returns one. They need not
            sum to 1, and must be the same on all ranks.
        size_cap: The largest size that a task counts as when the shares follow the sizes.
        max_repeats: Gives equal shares, except that no task is read more than so many times in an epoch.
        steps_per_epoch: The number of global batches in an epoch. It defaults to as many as the tasks' sizes add up to.
            With a stream of unknown size, give both this and ``weights``.
        mix: ``"step"`` gives one task in a batch, and shares count batches. With ``"sample"`` tasks share a batch,
            ``"task"`` is a list, and shares count samples. The tasks then need one batch size and one ``collate_fn``.

    Raises:
        TypeError: If ``tasks`` is not a dict, or a task is a `MultiTask`, `Scattered`, or a DataLoader that `Task`
            refuses.
        ValueError: If there is no task, the shares are set in more than one way, ``weights`` do not fit the tasks, or
            the tasks cannot share a batch under ``mix="sample"``. The loader raises it if a stream of unknown size
            lacks ``weights`` or ``steps_per_epoch``, or if ``max_repeats`` gives too little data for an epoch.

    Examples:
        >>> from collections import Counter
        >>> from lightning_distpart import MultiTask, PartitionedLoader
        >>> source = MultiTask({"large": range(900), "small": range(100)}, temperature=2, steps_per_epoch=40)
        >>> Counter(batch["task"] for batch in PartitionedLoader(source, batch_size=8))
        Counter({'large': 30, 'small': 10})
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
            None if steps_per_epoch is None else epoch_length("steps_per_epoch", steps_per_epoch, MOST_STEPS)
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

    def __repr__(self) -> str:
        tasks = repr({name: task.source for name, task in self.tasks.items()})
        return source_repr(self, tasks, steps_per_epoch=self._steps_per_epoch, mix=self._mix)

    def _facts(self) -> Facts:
        sources = {name: task.source for name, task in self.tasks.items()}
        tasks = {name: source._facts() for name, source in sources.items()}
        reasons = (f"In the task {name!r}, {t.not_for_evaluation}" for name, t in tasks.items() if t.not_for_evaluation)
        # A DataLoader's pass may end in a step that is too short for all ranks, which then repeat samples.
        has_short_steps = self._mix == "step" and any(task._tail is not None for task in self.tasks.values())
        return Facts(
            type(self).__name__,
            None,
            streamed=any(task.streamed for task in tasks.values()),
            is_uncounted=any(task.is_uncounted for task in tasks.values()),
            own_batches=True,
            slices_global_batches=all(task.slices_global_batches for task in tasks.values()) and not has_short_steps,
            own_device_batch_size=any(task.batch_size is not None for task in self.tasks.values()),
            own_share=any(task.own_share for task in tasks.values()),
            presplit=any(task.presplit for task in tasks.values()),
            not_for_evaluation=next(reasons, None),
            not_a_task="A task cannot be a MultiTask. Put all the tasks in one dict, and give their weights.",
            tasks=sources,
            mixes_samples=self._mix == "sample",
        )

    def _plan(self, context: Context) -> Plan:
        return TrainingPlan(self, context) if context.training else EvaluationPlan(self, context)

    def _with_each_task(self, change: Callable[[Source], Source], *, collates: bool) -> "MultiTask":
        mixture = copy.copy(self)
        mixture.tasks = {name: copy.copy(task) for name, task in self.tasks.items()}
        for task in mixture.tasks.values():
            task.source, task.collate_fn = change(task.source), task.collate_fn if collates else None
        return mixture

    def _without_collate_fns(self) -> "MultiTask":
        return self._with_each_task(unchanged, collates=False)

    def _shard_lists(self) -> dict[str, dict[str, str]]:
        lists = {str(name): task.source._shard_lists() for name, task in self.tasks.items()}
        return {name: of_task[""] for name, of_task in lists.items() if of_task}

    def _reordered_since_version_1(self) -> bool:
        return any(task.source._reordered_since_version_1() for task in self.tasks.values())

    def _for_peek(self) -> Source:
        return self._with_each_task(lambda source: source._for_peek(), collates=True)

    def _without_data(self) -> Source:
        return self._with_each_task(lambda source: source._without_data(), collates=False)

    def _require_trainable(self) -> None:
        unknown = [name for name, task in self.tasks.items() if task.source._facts().size is None]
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
            sizes = np.array([task.source._facts().size for task in self.tasks.values()], dtype=np.float64)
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
            if kind := task.source._facts().not_mixable:
                raise ValueError(f"The task {name!r} is {kind}, which cannot share a batch. Use mix='step'.")
        settings = {
            name: (task.batch_size, task.global_batch_size, task.collate_fn or default_collate)
            for name, task in self.tasks.items()
        }
        first = next(iter(settings))
        for name, own in settings.items():
            if own != settings[first]:
                what = "batch size" if own[2] == settings[first][2] else "collate_fn"
                raise ValueError(
                    "With mix='sample' the tasks share a batch, so they need one batch size and one collate_fn, but "
                    f"{first!r} and {name!r} differ in their {what}. "
                    "Give those to the DataModule and none to the tasks, or use mix='step'."
                )


def _as_task(name: TaskName, task: object) -> Task:
    try:
        return task if isinstance(task, Task) else Task(task)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Task {name!r}: {error}") from None
