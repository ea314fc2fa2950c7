"""What the checks give for one pass over one loader: verdicts and counts.

Users' pickles name these classes by this module, and hold their fields.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lightning_distpart.workers.tolerance import BadSample

Status = Literal["passed", "failed", "warning", "not checked"]


@dataclass(frozen=True)
class Verdict:
    """The outcome of one check.

    Attributes:
        status: ``"passed"``, ``"failed"``, ``"warning"`` or ``"not checked"``.
        detail: The finding and its remedy, or why it was not checked.
        applies: False for a check that has no meaning in this run, such as one between ranks on a single device.
    """

    status: Status
    detail: str = ""
    applies: bool = field(default=True, compare=False)


PASSED = Verdict("passed")


def not_checked(reason: str) -> Verdict:
    return Verdict("not checked", reason)


def not_applicable(reason: str) -> Verdict:
    return Verdict("not checked", reason, applies=False)


ONE_RANK = not_applicable("one data-parallel rank")


def failed(detail: str) -> Verdict:
    return Verdict("failed", detail)


def warning(detail: str) -> Verdict:
    return Verdict("warning", detail)


def listed(values: Iterable[object]) -> str:
    """Return "0 and 1", or "0, 1, 2, 3 and 4 more"."""
    names = list(map(str, values))
    if len(names) > 4:
        names[4:] = [f"{len(names) - 4} more"]
    return ", ".join([*names[:-2], " and ".join(names[-2:])])


def for_example(ids: Sequence[object]) -> str:
    return f" (e.g. {', '.join(map(repr, ids[:3]))})"


@dataclass(frozen=True)
class RankCounts:
    """One rank's samples in one pass. A count that could not be taken is None.

    Attributes:
        rank: The rank.
        steps: The number of steps that it took.
        seen: The number of samples in them.
        unique: The number of distinct samples.
        repeated: The difference between ``seen`` and ``unique``.
        dropped: The samples that no rank saw, so it is the same for all ranks.
        overlap: This rank's samples that another data-parallel rank saw too, by design or not.
        data_wait: The seconds for which it waited for its loader's batches.
    """

    rank: int
    steps: int
    seen: int
    unique: int | None
    repeated: int | None
    dropped: int | None
    overlap: int | None
    data_wait: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class TaskCounts:
    """One task in one pass, over all ranks. Shares count batches, or samples where tasks share a batch.

    Attributes:
        task: The task's name.
        wanted: The share that it should have, from 0 to 1, or None if that is not known.
        actual: The share that it had.
        samples: The number of its samples that were seen.
        passes: The samples, as a multiple of the task's size, or None if that is not known.
    """

    task: Hashable
    wanted: float | None
    actual: float
    samples: int
    passes: float | None


@dataclass(frozen=True)
class LoaderReport:
    """One pass over one loader.

    Attributes:
        loader: The loader's name, such as ``"train"`` or ``"val"``.
        epoch: The Trainer's epoch.
        global_step: The Trainer's count of optimiser steps.
        checks: A dict from each check's name to its `Verdict`.
        ranks: The `RankCounts` of each rank.
        estimated: Whether ``unique``, ``repeated`` and ``overlap`` are estimated from a sample of the ids.
        tasks: The `TaskCounts` of each task, where batches name their task.
        notes: What is worth knowing, and is no fault.
        slow_ranks: The ranks that waited for data much longer than the others, all through the pass.
        bad_samples: The samples that could not be read, over all ranks, each with its ``id`` and ``error``.
    """

    loader: str
    epoch: int
    global_step: int
    checks: dict[str, Verdict]
    ranks: list[RankCounts] = field(default_factory=list)
    estimated: bool = False
    tasks: list[TaskCounts] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    slow_ranks: tuple[int, ...] = ()
    bad_samples: tuple[BadSample, ...] = ()

    @property
    def overlap_status(self) -> Status:
        """Where it is "passed", what the ranks share is by design: draws with replacement, or padding."""
        return self.checks["overlap"].status if "overlap" in self.checks else "not checked"
