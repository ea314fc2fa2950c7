"""What the batches' ``"task"`` field shows."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from lightning_distpart.audit.observations import Shard
from lightning_distpart.audit.results import PASSED, TaskCounts, Verdict, not_applicable, warning

Wanted = Mapping[Hashable, tuple[float | None, int | None]]
"""Each task's share and size, where they are known."""


def count_tasks(shards: Sequence[Shard], wanted: Wanted) -> list[TaskCounts]:
    turns = sum((shard.consumed.tasks.turns for shard in shards), Counter[Hashable]())
    samples = sum((shard.consumed.tasks.samples for shard in shards), Counter[Hashable]())
    if any(shard.consumed.tasks.mixed for shard in shards):
        turns = samples
    if not turns:
        return []
    rows = []
    for task in {**wanted, **turns}:
        share, size = wanted.get(task, (None, None))
        passes = samples[task] / size if size else None
        rows.append(TaskCounts(task, share, turns[task] / turns.total(), samples[task], passes))
    return rows


def check_same_task(loader: str, shards: Sequence[Shard]) -> Verdict:
    first = shards[0].consumed.tasks
    if len(shards) == 1:
        return not_applicable("one data-parallel rank")
    if any(shard.consumed.tasks.mixed for shard in shards):
        return not_applicable("tasks share a batch")
    for setup, consumed in shards:
        pairs = enumerate(zip(first.head, consumed.tasks.head, strict=False))
        example = next((f" (at step {step}, {a!r} and {b!r})" for step, (a, b) in pairs if a != b), "")
        if example or (first.order != consumed.tasks.order and shards[0].consumed.steps == consumed.steps):
            return warning(
                f"Ranks 0 and {setup.rank} are on different tasks in the {loader} loader{example}.",
                "Values that are logged for each task with sync_dist=True are then mixed up between tasks.",
                "Choose the task from one seed on all ranks, or use MultiTask.",
            )
    return PASSED
