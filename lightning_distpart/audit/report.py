"""The audit's report: all the passes of a run, as tables, JSON or a picture, and the summary that ends a run."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_distpart.audit.plots import plot_report
from lightning_distpart.audit.results import LoaderReport, RankCounts, Status, TaskCounts, Verdict
from lightning_distpart.display import Plot, Table, Tabular, percent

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
_FINDINGS = ("failed", "warning")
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
                if verdict.status in _FINDINGS:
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
        return plot_report(_most_severe(self.passes), list(last_passes.values()))

    def _tables(self) -> list[Table]:
        counts: Table = [
            ("epoch", "loader", "rank", "steps", "seen", "unique", "repeated", "dropped", "shared by design", "overlap")
        ]
        tasks: Table = [("epoch", "loader", "task", "wanted", "actual", "samples", "passes")]
        errors: dict[tuple[str, str], str] = {}
        waits: dict[tuple[str, int], float] = defaultdict(float)
        for entry in self.passes:
            for rank in entry.ranks:
                counts.append((entry.epoch, entry.loader, *_cells_of_rank(entry, rank)))
                waits[entry.loader, rank.rank] += rank.data_wait or 0
            tasks += [(entry.epoch, entry.loader, *_cells_of_task(task)) for task in entry.tasks]
            errors |= {(entry.loader, repr(one.id)): one.error for one in entry.bad_samples}
        verdicts: Table = [("loader", "verdict", "checks")]
        for (loader, status, detail), checks in _grouped(self.passes).items():
            verdicts.append((loader, status, ", ".join(checks) + ("" if status in _FINDINGS else detail)))
        return [
            counts,
            tasks,
            [("loader", "rank", "waited for data"), *((*key, f"{seconds:.2f} s") for key, seconds in waits.items())],
            [("loader", "bad sample", "error"), *((*key, error) for key, error in errors.items())],
            verdicts,
        ]

    def _notes(self) -> list[str]:
        notes = [f"{verdict.status.capitalize()}: {verdict.detail}" for verdict in self.findings]
        notes += [f"Note: {note}" for note in _notes_of(self.passes)]
        return notes if self.passes else ["Nothing has been audited yet."]


def summary(stage: str, passes: list[LoaderReport]) -> str:
    """Return the few lines that are printed when a run ends."""
    if not passes:
        return f"PartitionAudit ({stage}): nothing was checked, because no loader gave a batch."
    lines = []
    found = 0
    for (loader, status, detail), checks in _grouped(passes).items():
        is_finding = status in _FINDINGS
        found += is_finding
        line = f"{loader}: {status.upper() if is_finding else status} {', '.join(checks)}{detail}"
        lines.append(line.replace("\n", " "))
    lines += [f"note: {note}" for note in _notes_of(passes)]
    headline = "1 finding" if found == 1 else f"{found or 'no'} findings"
    return "\n  ".join([f"PartitionAudit ({stage}): {headline}.", *lines])


def _grouped(passes: list[LoaderReport]) -> dict[tuple[str, Status, str], list[str]]:
    """Return the checks by their loader, status and reason. Those that have no meaning in the run are left out."""
    groups = defaultdict(list)
    for loader, verdicts in _most_severe(passes).items():
        for check, verdict in verdicts.items():
            if verdict.applies:
                groups[loader, verdict.status, "" if verdict.status == "passed" else f": {verdict.detail}"].append(
                    check
                )
    return groups


def _notes_of(passes: list[LoaderReport]) -> list[str]:
    return list(dict.fromkeys(note for entry in passes for note in entry.notes))


def _most_severe(passes: Sequence[LoaderReport]) -> dict[str, dict[str, Verdict]]:
    """Return each loader's and check's most severe verdict over all epochs. Of equal ones the latest counts."""
    found: dict[str, dict[str, Verdict]] = {entry.loader: {} for entry in passes}
    for check in CHECKS:
        for entry in passes:
            if verdict := entry.checks.get(check):
                worst = found[entry.loader]
                worst[check] = min(verdict, worst.get(check, verdict), key=lambda one: _BY_SEVERITY.index(one.status))
    return found


def _cells_of_rank(entry: LoaderReport, counts: RankCounts) -> Sequence[object]:
    """The samples that other ranks saw too go under their cause. A question mark says that it is not known."""
    overlap: object = counts.overlap
    by_design: object = None if overlap is None else 0
    if overlap and entry.overlap_status == "passed":
        by_design = overlap
        overlap = 0
    elif overlap and entry.overlap_status == "not checked":
        by_design = None
        overlap = f"{overlap}?"
    unique, repeated, *shared = (
        f"~{count}" if entry.estimated and count is not None else count
        for count in (counts.unique, counts.repeated, by_design, overlap)
    )
    return counts.rank, counts.steps, counts.seen, unique, repeated, counts.dropped, *shared


def _cells_of_task(task: TaskCounts) -> Sequence[object]:
    passes = None if task.passes is None else f"{task.passes:.2f}"
    return task.task, percent(task.wanted), percent(task.actual), task.samples, passes
