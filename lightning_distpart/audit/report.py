"""The audit's report: all the passes of a run, as tables, JSON or a picture."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_distpart.audit.plots import plot_report
from lightning_distpart.audit.results import LoaderReport, RankCounts, Status, TaskCounts, Verdict, listed
from lightning_distpart.display import Plot, Table, Tabular

# Pickled reports name the classes of the results by this module.
__all__ = ["CHECKS", "AuditReport", "LoaderReport", "RankCounts", "TaskCounts", "Verdict", "listed"]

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
    "logging",
)
_COLUMNS = ("epoch", "loader", "rank", "steps", "seen", "unique", "repeated", "dropped", "shared by design", "overlap")
_ESTIMATED_COLUMNS = ("unique", "repeated", "shared by design", "overlap")
_BY_SEVERITY: tuple[Status, ...] = ("failed", "warning", "passed", "not checked")


@dataclass(repr=False)
class AuditReport(Tabular):
    """What a `PartitionAudit` found: counts for each epoch, loader and rank, and each check's verdict.

    Get it as the callback's ``report``. It prints as tables, renders in a notebook, and is the same on all ranks. Under
    a spawn or notebook strategy, it comes back to the launching process, also after an error of the audit's.

    Attributes:
        passes: A `LoaderReport` for each pass over a loader, with its ``loader``, ``epoch``, ``checks`` by name, and
            the counts of its ``ranks``.

    Examples:
        >>> import lightning as L
        >>> import torch
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning_distpart import PartitionAudit, PartitionedDataModule
        >>> audit = PartitionAudit()
        >>> trainer = L.Trainer(
        ...     accelerator="cpu", devices=1, max_epochs=1, callbacks=[audit],
        ...     logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(BoringModel(), PartitionedDataModule(torch.randn(22, 32), batch_size=5))  # doctest: +ELLIPSIS
        PartitionAudit (fit): no findings...
        >>> entry = audit.report.passes[0]
        >>> entry.loader, entry.ranks[0].seen, entry.ranks[0].dropped, entry.checks["determinism"].status
        ('train', 20, 2, 'passed')
    """

    passes: list[LoaderReport] = field(default_factory=list)

    @property
    def findings(self) -> list[Verdict]:
        """The first failure or warning of each check on each loader, each with its ``status`` and ``detail``."""
        found: dict[tuple[str, str], Verdict] = {}
        for entry in self.passes:
            for check, verdict in entry.checks.items():
                if verdict.status in ("failed", "warning"):
                    found.setdefault((entry.loader, check), verdict)
        return list(found.values())

    def to_dict(self) -> dict[str, Any]:
        """Return the report as nested dicts and lists.

        Returns:
            A dict whose ``"passes"`` holds a dict for each pass, with the fields of `LoaderReport`.
        """
        return asdict(self)

    def to_json(self) -> str:
        """Return the report as JSON.

        Returns:
            The result of `to_dict` as indented text. A value that JSON cannot hold becomes a string.
        """
        return json.dumps(self.to_dict(), indent=2, default=str)

    def plot(self) -> Plot:
        """Plot the verdicts, and what each rank saw in each loader's last pass.

        Returns:
            A matplotlib figure and a list of its axes.

        Raises:
            ValueError: If nothing has been audited yet.
            ImportError: If matplotlib is not installed. The ``plot`` extra installs it.
        """
        if not self.passes:
            raise ValueError("Nothing has been audited yet. Run a Trainer with this callback first.")
        last_passes = {entry.loader: entry for entry in self.passes if entry.ranks}
        return plot_report(most_severe(self.passes), list(last_passes.values()))

    def _tables(self) -> list[Table]:
        return [self._counts(), self._tasks(), self._waits(), self._bad_samples(), self._verdicts()]

    def _bad_samples(self) -> Table:
        errors = {(entry.loader, repr(one.id)): one.error for entry in self.passes for one in entry.bad_samples}
        return [("loader", "bad sample", "error"), *((*key, error) for key, error in errors.items())]

    def _waits(self) -> Table:
        """Return each rank's wait for each loader, over all its passes."""
        totals: dict[tuple[str, int], tuple[float, int]] = {}
        for entry in self.passes:
            for counts in entry.ranks:
                if counts.data_wait is not None:
                    seconds, steps = totals.get((entry.loader, counts.rank), (0.0, 0))
                    totals[entry.loader, counts.rank] = seconds + counts.data_wait, steps + counts.steps
        rows: Table = [("loader", "rank", "waited for data", "for each step")]
        for (loader, rank), (seconds, steps) in totals.items():
            rows.append((loader, str(rank), f"{seconds:.2f} s", f"{seconds / max(steps, 1) * 1e3:.1f} ms"))
        return rows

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
        notes += [f"Note: {note}" for note in notes_of(self.passes)]
        return notes if self.passes else ["Nothing has been audited yet."]

    def _counts(self) -> Table:
        rows: Table = [_COLUMNS]
        for entry in self.passes:
            for counts in entry.ranks:
                values = {"epoch": entry.epoch, "loader": entry.loader, **asdict(counts), **_shared(entry, counts)}
                estimated = _ESTIMATED_COLUMNS if entry.estimated else ()
                rows.append([_cell(values[column], estimated=column in estimated) for column in _COLUMNS])
        return rows

    def _verdicts(self) -> Table:
        """Return a row for each loader and outcome."""
        rows: Table = [("loader", "verdict", "checks")]
        for loader, verdicts in most_severe(self.passes).items():
            groups: dict[tuple[Status, str], list[str]] = {}
            for check, verdict in verdicts.items():
                reason = f": {verdict.detail}" if verdict.status == "not checked" else ""
                groups.setdefault((verdict.status, reason), []).append(check)
            for status, reason in sorted(groups, key=lambda group: _BY_SEVERITY.index(group[0])):
                rows.append((loader, status, ", ".join(groups[status, reason]) + reason))
        return rows


def notes_of(passes: list[LoaderReport]) -> list[str]:
    return list(dict.fromkeys(note for entry in passes for note in entry.notes))


def most_severe(passes: Sequence[LoaderReport]) -> dict[str, dict[str, Verdict]]:
    """Return each loader's and check's most severe verdict over all epochs."""
    found: dict[str, dict[str, Verdict]] = {entry.loader: {} for entry in passes}
    for loader, checks in found.items():
        for check in CHECKS:
            verdicts = [e.checks[check] for e in reversed(passes) if e.loader == loader and check in e.checks]
            if verdicts:
                checks[check] = min(verdicts, key=lambda verdict: _BY_SEVERITY.index(verdict.status))
    return found


def _shared(entry: LoaderReport, counts: RankCounts) -> dict[str, object]:
    """Put the samples that other ranks saw too under their cause. A question mark says that it is not known."""
    if not counts.overlap:
        return {"shared by design": counts.overlap}
    if entry.overlap_status == "passed":
        return {"shared by design": counts.overlap, "overlap": 0}
    if entry.overlap_status == "not checked":
        return {"shared by design": None, "overlap": f"{counts.overlap}?"}
    return {"shared by design": 0}


def _cell(value: object, *, estimated: bool) -> str:
    if value is None:
        return "-"
    return f"~{value}" if estimated else str(value)
