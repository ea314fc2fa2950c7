"""A pass's batches, where some samples may be unreadable.

A reader marks a batch in which it has replaced or left out a sample. Here those samples are counted. In evaluation, a
batch that has no sample left is skipped, which leaves its rank a step short.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning_distpart.core.plan import Batch, Plan, Runtime
from lightning_distpart.core.state import Cursor
from lightning_distpart.workers.tolerance import Changes, PatchedBatch

OnSkip = Callable[[], float]
"""Raises if a step may not be skipped. Returns after how many steps the pass is cut off, which may be infinite."""
LARGER_BATCHES = (
    "Mend the samples, or take them out of the data. Or sync at the epoch's end alone, or choose an eval_batch_size "
    "that leaves each rank several samples in every step, the last one included."
)


def no_limit() -> float:
    return math.inf


def readable_batches(
    plan: Plan, start: Cursor, runtime: Runtime, on_skip: OnSkip
) -> Iterator[tuple[Batch, Changes | None, Sequence[Any], Cursor]]:
    """Yield what `Plan.run` does, with what has been changed in each batch.

    A skipped step counts towards a limit, so the pass ends where the other ranks' passes do.
    """
    context = plan.context
    ledger = runtime.ledger
    layout = plan.layout()
    may_skip = context.max_bad_samples and not context.training
    by_task = may_skip and plan.task_plans()
    has_batch: dict[object, bool] = {}
    limit = math.inf
    for taken, (batch, ids, cursor) in enumerate(plan.run(start, runtime), 1):
        task = ids[0][0] if by_task else None
        changes = None
        if type(batch) is PatchedBatch:
            batch, changes = batch
            ledger.bad_samples.add(changes.bad, replaced=context.training)
        if may_skip and changes is not None and not changes.kept(ids):
            has_batch.setdefault(task, False)
            ledger.empty_batches += 1
            limit = on_skip()
            line = f"Rank {layout.rank} skips a batch in which no sample can be read."
            ledger.say(f"{line} On several ranks, a collective in each step would hang.", rank=0)
        else:
            has_batch[task] = True
            yield batch, changes, ids, cursor
        if taken >= limit:
            break
    may_be_idle = context.idle_ranks or context.peek or layout.world_size == 1
    if (unread := [task for task, found in has_batch.items() if not found]) and not may_be_idle:
        of_task = f" of the task {unread[0]!r}" if by_task else ""
        raise RuntimeError(
            f"Rank {layout.rank} can read none of its samples{of_task} in this pass, so the other ranks would wait for "
            "its metrics for ever. Mend the samples, or give it more: with a larger eval_batch_size, limit_*_batches "
            "or num_sanity_val_steps, or with fewer devices."
        )
