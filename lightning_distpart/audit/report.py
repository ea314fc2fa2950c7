"""The audit's findings."""

import html
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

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
class AuditReport:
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

    def __repr__(self) -> str:
        if not self.passes:
            return "Nothing has been audited yet."
        return "\n\n".join([*map(_text_table, self._tables()), *self._messages()])

    def _repr_html_(self) -> str:
        if not self.passes:
            return f"<p>{self!r}</p>"
        notes = "".join(f"<p>{html.escape(message)}</p>" for message in self._messages())
        return "".join(map(_html_table, self._tables())) + notes

    def _tables(self) -> list[list[Sequence[str]]]:
        return [rows for rows in (self._counts(), self._tasks(), self._verdicts()) if len(rows) > 1]

    def _tasks(self) -> list[Sequence[str]]:
        rows: list[Sequence[str]] = [("epoch", "loader", "task", "wanted", "actual", "samples", "passes")]
        for entry in self.passes:
            for task in entry.tasks:
                wanted = "-" if task.wanted is None else f"{task.wanted:.1%}"
                passes = "-" if task.passes is None else f"{task.passes:.2f}"
                cells = (entry.epoch, entry.loader, task.task, wanted, f"{task.actual:.1%}", task.samples, passes)
                rows.append(list(map(str, cells)))
        return rows

    def _messages(self) -> list[str]:
        return [f"{verdict.status.capitalize()}: {verdict.detail}" for verdict in self.findings]

    def _counts(self) -> list[Sequence[str]]:
        rows: list[Sequence[str]] = [_COLUMNS]
        for entry in self.passes:
            for counts in entry.ranks:
                values = {"epoch": entry.epoch, "loader": entry.loader, **asdict(counts)}
                rough = ("unique", "repeated", "overlap") if entry.estimated else ()
                rows.append(["-" if values[c] is None else f"{'~' * (c in rough)}{values[c]}" for c in _COLUMNS])
        return rows

    def _verdicts(self) -> list[Sequence[str]]:
        """Return a row for each loader and outcome, with each check's weightiest verdict over all epochs."""
        rows: list[Sequence[str]] = [("loader", "verdict", "checks")]
        for loader in dict.fromkeys(entry.loader for entry in self.passes):
            entries = [entry for entry in self.passes if entry.loader == loader]
            groups: dict[tuple[Status, str], list[str]] = {}
            for check in CHECKS:
                verdicts = [entry.checks[check] for entry in reversed(entries) if check in entry.checks]
                if verdict := min(verdicts, key=lambda v: _BY_WEIGHT.index(v.status), default=None):
                    reason = f": {verdict.detail}" if verdict.status == "not checked" else ""
                    groups.setdefault((verdict.status, reason), []).append(check)
            for status, reason in sorted(groups, key=lambda group: _BY_WEIGHT.index(group[0])):
                rows.append((loader, status, ", ".join(groups[status, reason]) + reason))
        return rows


def _text_table(rows: list[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _html_table(rows: list[Sequence[str]]) -> str:
    lines = [
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(rows, ["th"] + ["td"] * (len(rows) - 1), strict=True)
    ]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
