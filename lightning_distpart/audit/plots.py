"""The audit's report as a picture."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from lightning_distpart.audit.results import LoaderReport, Verdict
from lightning_distpart.display import (
    BLUE,
    CYAN,
    GREEN,
    GREY,
    MOST_GROUPS,
    ORANGE,
    RED,
    Plot,
    compare_shares,
    panels,
    stack,
)

if TYPE_CHECKING:  # matplotlib is an optional dependency
    from matplotlib.axes import Axes

_MARKS = {"passed": (GREEN, "o"), "warning": (ORANGE, "^"), "failed": (RED, "X"), "not checked": (GREY, "_")}


def plot_report(verdicts: Mapping[str, Mapping[str, Verdict]], last_passes: list[LoaderReport]) -> Plot:
    with_tasks = [entry for entry in last_passes if entry.tasks]
    figure, axes = panels(1 + len(last_passes) + len(with_tasks))
    _draw_verdicts(axes[0], verdicts)
    for panel, entry in zip(axes[1:], last_passes, strict=False):
        _draw_ranks(panel, entry)
    for panel, entry in zip(axes[1 + len(last_passes) :], with_tasks, strict=True):
        _draw_tasks(panel, entry)
    return figure, axes


def _draw_verdicts(axes: "Axes", verdicts: Mapping[str, Mapping[str, Verdict]]) -> None:
    checks = list(dict.fromkeys(check for of_loader in verdicts.values() for check in of_loader))
    for status, (colour, marker) in _MARKS.items():
        places = [
            (column, checks.index(check))
            for column, of_loader in enumerate(verdicts.values())
            for check, verdict in of_loader.items()
            if verdict.status == status
        ]
        axes.scatter([x for x, _ in places], [y for _, y in places], 70, colour, marker=marker, label=status)
    axes.set_xticks(range(len(verdicts)), list(verdicts), rotation=90 if len(verdicts) > 3 else 0)
    axes.set_yticks(range(len(checks)), checks)
    axes.set(title="Checks", xlim=(-0.5, len(verdicts) - 0.5), ylim=(len(checks) - 0.4, -0.6))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small", handletextpad=0)


def _draw_ranks(axes: "Axes", entry: LoaderReport) -> None:
    title = f"{entry.loader}, epoch {entry.epoch}: samples seen"
    if any(counts.repeated is None or counts.overlap is None for counts in entry.ranks):
        stack(axes, title, "rank", {("seen", BLUE): [counts.seen for counts in entry.ranks]})
        return
    repeated = [counts.repeated or 0 for counts in entry.ranks]
    shared = [counts.overlap or 0 for counts in entry.ranks]
    own = [max(counts.seen - (counts.repeated or 0) - (counts.overlap or 0), 0) for counts in entry.ranks]
    looks = {"passed": ("by design", CYAN), "not checked": ("shared", GREY)}
    layers = {
        ("its own", BLUE): own,
        looks.get(entry.overlap_status, ("overlap", RED)): shared,
        ("repeated", ORANGE): repeated,
    }
    stack(axes, title, "rank", layers)


def _draw_tasks(axes: "Axes", entry: LoaderReport) -> None:
    tasks = entry.tasks[:MOST_GROUPS]
    title = f"{entry.loader}: tasks"
    if len(tasks) < len(entry.tasks):
        title += f" ({len(tasks)} of {len(entry.tasks)})"
    shares = {}
    if tasks[0].wanted is not None:
        shares["wanted"] = [task.wanted or 0 for task in tasks]
    shares["actual"] = [task.actual for task in tasks]
    compare_shares(axes, title, [task.task for task in tasks], shares)
