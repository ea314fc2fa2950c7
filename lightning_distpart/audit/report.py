"""The audit's findings."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from lightning_distpart.audit.plots import plot_report
from lightning_distpart.display import Table, Tabular

CHECKS = (
    "agreement",
    "determinism",
    "reseeding",
    "overlap",
    "steps",
    "leakage",
    "peers",
    "coverage",
    "reshuffle",
    "padding",
    "replicas",
    "tasks",
)
Status = Literal["passed", "failed", "warning", "not checked"]
_COLUMNS = ("epoch", "loader", "rank", "steps", "seen", "unique", "repeated", "dropped", "overlap")
_BY_WEIGHT: tuple[Status, ...] = ("failed", "warning", "passed", "not checked")


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str = ""


PASSED = Verdict("passed")


def not_checked(reason: str) -> Verdict:
    return Verdict("not checked", reason)


def failed(*sentences: str) -> Verdict:
    return Verdict("failed", "\n".join(filter(None, sentences)))


def warning(*sentences: str) -> Verdict:
    return Verdict("warning", " ".join(sentences))


def listed(values: Iterable[Any], limit: int = 4) -> str:
    """Return "0 and 1", or "0, 1, 2, 3 and 4 more"."""
    names = [str(value) for value in values]
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


@dataclass(frozen=True)
class RankCounts:
    """One rank's samples. A count that could not be taken is None."""

    rank: int
    steps: int
    seen: int
    unique: int | None
    repeated: int | None
    dropped: int | None
    """The samples that no rank saw, so it is the same for all."""
    overlap: int | None
    """This rank's samples that another data-parallel rank saw too."""


@dataclass(frozen=True)
class TaskCounts:
    """One task over all ranks. Shares count steps, or samples where tasks share a batch."""

    task: Any
    wanted: float | None
    actual: float
    samples: int
    passes: float | None
    """The samples, as a multiple of the task's size."""


@dataclass(frozen=True)
class LoaderReport:
    """One pass over one loader."""

    loader: str
    epoch: int
    global_step: int
    checks: dict[str, Verdict]
    ranks: list[RankCounts] = field(default_factory=list)
    estimated: bool = False
    """Whether unique, repeated and overlap come from a sample of the ids."""
    tasks: list[TaskCounts] = field(default_factory=list)


@dataclass(repr=False)
class AuditReport(Tabular):
    """Counts for each epoch, loader and rank, and each check's verdict. It is the same on all ranks."""

    passes: list[LoaderReport] = field(default_factory=list)

    @property
    def findings(self) -> list[Verdict]:
        """The first failure or warning of each check on each loader."""
        found: dict[tuple[str, str], Verdict] = {}
        for entry in self.passes:
            for check, verdict in entry.checks.items():
                if verdict.status in ("failed", "warning"):
                    found.setdefault((entry.loader, check), verdict)
        return list(found.values())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def plot(self) -> tuple[Any, list[Any]]:
        """Return a matplotlib figure and its axes: the verdicts, and what each rank saw in each loader's last pass."""
        if not self.passes:
            raise ValueError("Nothing has been audited yet. Run a Trainer with this callback first.")
        return plot_report(self._weightiest(), list({e.loader: e for e in self.passes if e.ranks}.values()))

    def _tables(self) -> list[Table]:
        return [self._counts(), self._tasks(), self._verdicts()]

    def _tasks(self) -> Table:
        rows: Table = [("epoch", "loader", "task", "wanted", "actual", "samples", "passes")]
        for entry in self.passes:
            for task in entry.tasks:
                wanted = "-" if task.wanted is None else f"{task.wanted:.1%}"
                passes = "-" if task.passes is None else f"{task.passes:.2f}"
                cells = (entry.epoch, entry.loader, task.task, wanted, f"{task.actual:.1%}", task.samples, passes)
                rows.append(list(map(str, cells)))
        return rows

    def _notes(self) -> list[str]:
        notes = [f"{verdict.status.capitalize()}: {verdict.detail}" for verdict in self.findings]
        return notes if self.passes else ["Nothing has been audited yet."]

    def _counts(self) -> Table:
        rows: Table = [_COLUMNS]
        for entry in self.passes:
            for counts in entry.ranks:
                values = {"epoch": entry.epoch, "loader": entry.loader, **asdict(counts)}
                rough = ("unique", "repeated", "overlap") if entry.estimated else ()
                rows.append(["-" if values[c] is None else f"{'~' * (c in rough)}{values[c]}" for c in _COLUMNS])
        return rows

    def _verdicts(self) -> Table:
        """Return a row for each loader and outcome."""
        rows: Table = [("loader", "verdict", "checks")]
        for loader, verdicts in self._weightiest().items():
            groups: dict[tuple[Status, str], list[str]] = {}
            for check, verdict in verdicts.items():
                reason = f": {verdict.detail}" if verdict.status == "not checked" else ""
                groups.setdefault((verdict.status, reason), []).append(check)
            for status, reason in sorted(groups, key=lambda group: _BY_WEIGHT.index(group[0])):
                rows.append((loader, status, ", ".join(groups[status, reason]) + reason))
        return rows

    def _weightiest(self) -> dict[str, dict[str, Verdict]]:
        """Return each loader's and check's weightiest verdict over all epochs."""
        found: dict[str, dict[str, Verdict]] = {entry.loader: {} for entry in self.passes}
        for loader, check in itertools.product(found, CHECKS):
            verdicts = [e.checks[check] for e in reversed(self.passes) if e.loader == loader and check in e.checks]
            if verdicts:
                found[loader][check] = min(verdicts, key=lambda verdict: _BY_WEIGHT.index(verdict.status))
        return found
