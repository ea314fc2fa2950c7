"""`MultiTask`: the mixture as the user describes it.

It checks the arguments, and answers for all its tasks as one source. Its plans, in `plans.py`, read them.
"""

import copy
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal

from torch.utils.data import default_collate

from lightning_distpart.arguments import MOST_STEPS, epoch_length, one_of, positive_number, whole_number
from lightning_distpart.core.plan import Context, Plan
from lightning_distpart.core.source import Facts, Identity, Source, TaskName, source_repr
from lightning_distpart.core.weights import Reweightable
from lightning_distpart.data.copies import copy_with
from lightning_distpart.data.fingerprint import digest_of_text
from lightning_distpart.order.keys import Floats
from lightning_distpart.sources.columns import Name, Shares, as_shares
from lightning_distpart.sources.multitask.plans import EvaluationPlan, Mixture, TrainingPlan, path_of
from lightning_distpart.sources.multitask.task import Task, TaskData, as_task


class MultiTask(Mixture):
    """A source that mixes several datasets or streams, called tasks, in exact shares.

    A batch is ``{"task": name, "batch": ...}``. By default all ranks are on the same task at the same time. Each task
    continues where it stopped in the last epoch. In evaluation the shares are ignored, and every task is read once, in
    turn.

    Set the shares in one way: by size with ``temperature`` and ``size_cap``, with ``weights``, with ``schedule``, or
    with ``max_repeats``. The default is in proportion to the tasks' sizes.

    A task's steps are spread evenly over the epoch. ``limit_train_batches`` meets the shares only on average, so
    shorten epochs with ``steps_per_epoch``. The outermost mixture chooses ``mix``, and an inner ``steps_per_epoch``
    counts towards its default length.

    A batch may span two passes over a task, and can then hold a sample twice. A DataLoader's passes stay apart under
    ``mix="step"``. A dataset's ``set_epoch`` gets the number of its pass, or with ``mix="sample"`` of the epoch.

    At a resume, each task keeps its position if the batch size, the shares or the other tasks have changed. With
    ``mix="sample"``, shards and virtual devices, ``collate_fn`` runs in the training process.

    Args:
        tasks: A dict from a name, which is a string or an int, to a source, a dataset, a DataLoader or a `Task`. The
            tasks of a `MultiTask` among them are named by their paths, such as ``"code/python"``, and their shares
            multiply.
        temperature: Shares follow ``min(size, size_cap) ** (1 / temperature)``. Above 1, they are more even.
        weights: Explicit shares: a dict by name or a list, or a function of the epoch that returns one. They need not
            sum to 1, and must be the same on all ranks.
        schedule: A dict from a step to the weights from that step on. It must have step 0, and a stage leaves out the
            tasks that it does not name. Steps count batches over the whole run.
        size_cap: The largest size that a task counts as when the shares follow the sizes.
        max_repeats: Gives equal shares, except that no task is read more than so many times in an epoch.
        steps_per_epoch: The number of global batches in an epoch. It defaults to as many as the tasks' sizes add up to.
            With a stream of unknown size, the default is one endless epoch.
        mix: ``"step"`` gives one task in a batch, and shares count batches. With ``"sample"`` tasks share a batch,
            ``"task"`` is a list, and shares count samples. The tasks then need one batch size and one ``collate_fn``.

    Raises:
        TypeError: If ``tasks`` is not a dict, or a task is `Scattered`, or a DataLoader that `Task` refuses.
        ValueError: If there is no task, the shares are set in more than one way, ``weights`` do not fit the tasks, or
            the tasks cannot share a batch under ``mix="sample"``. The loader raises it if a stream of unknown size
            lacks ``weights`` or a ``schedule``, or if ``max_repeats`` gives too little data for an epoch.

    Examples:
        >>> from collections import Counter
        >>> from lightning_distpart import MultiTask, PartitionedLoader
        >>> source = MultiTask({"large": range(900), "small": range(100)}, temperature=2, steps_per_epoch=40)
        >>> Counter(batch["task"] for batch in PartitionedLoader(source, batch_size=8))
        Counter({'large': 30, 'small': 10})
    """

    def __init__(
        self,
        tasks: Mapping[Name, TaskData],
        *,
        temperature: float = 1.0,
        weights: Shares | Callable[[int], Any] | None = None,
        schedule: Mapping[int, Shares] | None = None,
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
        self._mix = one_of("mix", mix, ("step", "sample"))
        self._hold({name: as_task(name, task) for name, task in tasks.items()})
        self.dataset = {name: task.source.dataset for name, task in self._leaves.items()}
        self._temperature = positive_number("temperature", temperature, or_infinite=True)
        self._size_cap = None if size_cap is None else whole_number("size_cap", size_cap, minimum=1)
        self._max_repeats = None if max_repeats is None else positive_number("max_repeats", max_repeats)
        if steps_per_epoch is not None:
            steps_per_epoch = epoch_length("steps_per_epoch", steps_per_epoch, MOST_STEPS)
        self._steps_per_epoch = steps_per_epoch
        rules = {
            "weights": weights is not None,
            "schedule": schedule is not None,
            "max_repeats": max_repeats,
            "temperature or size_cap": temperature != 1 or size_cap,
        }
        if len(given := [rule for rule, is_given in rules.items() if is_given]) > 1:
            raise ValueError(f"Got {' and '.join(given)}, which each set the shares. Give one of them.")
        if max_repeats and self._leaves.keys() != self._tasks.keys():
            raise ValueError("max_repeats cannot hold for an inner MultiTask's tasks. Put all the tasks in one dict.")
        self._weights: Any = weights
        if not (weights is None or callable(weights)):
            self._weights = as_shares("weights", weights, list(tasks), each="task").tolist()
        self._schedule = None if schedule is None else _as_stages(schedule, list(tasks))
        self._use(None)
        if mix == "sample":
            self._require_mixable()

    @property
    def tasks(self) -> Mapping[TaskName, Task]:
        """Each task by its name, as a `Task`."""
        return MappingProxyType(self._tasks)

    @property
    def weights(self) -> Any:
        """The latest weights by task, if any. Assign a dict or list on every rank, and it applies from the next epoch.

        It takes the place of any other rule for the shares. Checkpoints hold it, so a resume needs no code of yours.
        """
        weights = self._weights if (latest := self._latest()) is None else latest.tolist()
        if weights is None or callable(weights):
            return weights
        return MappingProxyType(dict(zip(self._tasks, weights, strict=True)))

    @weights.setter
    def weights(self, weights: Any) -> None:
        self._assign(as_shares("weights", weights, list(self._tasks), each="task"))

    def _use(self, values: Floats | None) -> None:
        self._weights_in_force = self._weights if values is None else values

    def _hold(self, tasks: dict[TaskName, Task]) -> None:
        self._tasks = tasks
        leaves: list[tuple[TaskName, Task]] = []
        for name, task in tasks.items():
            if not isinstance(inner := task.source, MultiTask):
                leaves.append((name, task))
            elif inner._mix == "sample" != self._mix:
                raise ValueError(f"Only the task {name!r} has mix='sample'. Give that to the outermost MultiTask.")
            else:
                leaves += [(path_of(name, own), leaf._inside(task)) for own, leaf in inner._leaves.items()]
        self._leaves = dict(leaves)
        if len(self._leaves) < len(leaves):
            raise ValueError(f"Two tasks have the same path, among {[name for name, _ in leaves]}. Rename one.")

    def _reweightable(self) -> dict[str, Reweightable]:
        found = super()._reweightable()
        for name, task in self._tasks.items():
            found |= {f"{path} in {name!r}": one for path, one in task.source._reweightable().items()}
        return found

    def _arguments_digest(self) -> str:
        return digest_of_text([list(self._tasks), self._rules()])

    def _rules(self) -> str:
        weights = "a function" if callable(self._weights) else self._weights
        inner = [task.source._rules() for task in self._tasks.values() if isinstance(task.source, MultiTask)]
        own = weights, self._schedule, self._temperature, self._size_cap, self._max_repeats, self._steps_per_epoch
        return ", ".join(map(str, [*own, *inner]))

    def _identity(self) -> Identity:
        return self._with_tasks(lambda source: source._identity())

    def _agreement(self) -> Identity:
        rules = {"weights, schedule, temperature, size_cap, max_repeats, steps_per_epoch": self._rules()}
        return {**self._with_tasks(lambda source: source._agreement()), **rules}

    def _with_tasks(self, describe: Callable[[Source], Identity]) -> Identity:
        facts: Identity = {"source": "MultiTask", "tasks": ", ".join(map(str, self._leaves)), "mix": self._mix}
        for name, task in self._leaves.items():
            facts |= {f"{name}: {fact}": value for fact, value in describe(task.source).items()}
        return facts

    def __repr__(self) -> str:
        tasks = repr({name: task.source for name, task in self._tasks.items()})
        return source_repr(self, tasks, steps_per_epoch=self._steps_per_epoch, mix=self._mix)

    def _facts(self) -> Facts:
        sources = {name: task.source for name, task in self._leaves.items()}
        tasks = {name: source._facts() for name, source in sources.items()}
        reasons = (f"In the task {name!r}, {t.not_for_evaluation}" for name, t in tasks.items() if t.not_for_evaluation)
        # A DataLoader's pass may end in a step that is too short for all ranks, which then repeat samples.
        has_short_steps = self._mix == "step" and any(task._tail is not None for task in self._leaves.values())
        return Facts(
            type(self).__name__,
            None,
            streamed=any(task.streamed for task in tasks.values()),
            is_uncounted=any(task.is_uncounted for task in tasks.values()),
            own_batches=True,
            slices_global_batches=all(task.slices_global_batches for task in tasks.values()) and not has_short_steps,
            own_share=any(task.own_share for task in tasks.values()),
            presplit=any(task.presplit for task in tasks.values()),
            not_for_evaluation=next(reasons, None),
            tasks=sources,
            mixes_samples=self._mix == "sample",
        )

    def _plan(self, context: Context) -> Plan:
        return TrainingPlan(self, context) if context.training else EvaluationPlan(self, context)

    def _with_each_task(self, change: Callable[[Source], Source], *, collates: bool) -> "MultiTask":
        mixture = copy.copy(self)
        changes = {} if collates else {"collate_fn": None}
        tasks = self._tasks.items()
        mixture._hold({name: copy_with(task, source=change(task.source), **changes) for name, task in tasks})
        return mixture

    def _shard_lists(self) -> dict[str, dict[str, str]]:
        lists = {str(name): task.source._shard_lists() for name, task in self._leaves.items()}
        return {name: of_task[""] for name, of_task in lists.items() if of_task}

    def _reordered_since_version_1(self) -> bool:
        return any(task.source._reordered_since_version_1() for task in self._leaves.values())

    def _for_peek(self) -> Source:
        mixture = self._with_each_task(lambda source: source._for_peek(), collates=True)
        mixture._take_up(0)
        return mixture

    def _without_data(self) -> Source:
        return self._with_each_task(lambda source: source._without_data(), collates=False)

    def _require_mixable(self) -> None:
        first = None
        for name, task in self._leaves.items():
            if kind := task.source._facts().not_mixable:
                raise ValueError(f"The task {name!r} is {kind}, which cannot share a batch. Use mix='step'.")
            settings = task.batch_size, task.global_batch_size, task.collate_fn or default_collate
            first = first or settings
            if settings != first:
                raise ValueError(
                    "With mix='sample' the tasks share a batch, so they need one batch size and one collate_fn, but "
                    f"{name!r} differs from the first. Give those to the DataModule and none to the tasks, or use "
                    "mix='step'."
                )


def _as_stages(schedule: Mapping[int, Shares], names: list[TaskName]) -> dict[int, list[float]]:
    if not isinstance(schedule, Mapping) or 0 not in schedule:
        raise ValueError(f"schedule must be a dict from a step to weights, with one for step 0, not {schedule!r:.60}.")
    stages = {}
    for step, weights in schedule.items():
        named = dict.fromkeys(names, 0.0) | dict(weights) if isinstance(weights, Mapping) else weights
        shares = as_shares(f"schedule[{step}]'s weights", named, names, each="task")
        stages[whole_number("A step of schedule", step, minimum=0)] = shares.tolist()
    return dict(sorted(stages.items()))


def without_collate_fns(source: Source) -> Source:
    """Return a source in which no task has a ``collate_fn`` of its own."""
    return source._with_each_task(without_collate_fns, collates=False) if isinstance(source, MultiTask) else source
