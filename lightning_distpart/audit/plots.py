"""The audit's report as a picture."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning_distpart.display import BLUE, CYAN, GREEN, GREY, MOST_GROUPS, ORANGE, RED, compare_shares, panels, stack

if TYPE_CHECKING:
    from lightning_distpart.audit.report import LoaderReport, Verdict

_MARKS = {"passed": (GREEN, "o"), "warning": (ORANGE, "^"), "failed": (RED, "X"), "not checked": (GREY, "_")}


def plot_report(
    verdicts: Mapping[str, Mapping[str, "Verdict"]], last_passes: list["LoaderReport"]
) -> tuple[Any, list[Any]]:
    with_tasks = [entry for entry in last_passes if entry.tasks]
    figure, axes = panels(1 + len(last_passes) + len(with_tasks))
    _draw_verdicts(axes[0], verdicts)
    for panel, entry in zip(axes[1:], last_passes, strict=False):
        _draw_ranks(panel, entry)
    for panel, entry in zip(axes[1 + len(last_passes) :], with_tasks, strict=True):
        tasks = entry.tasks[:MOST_GROUPS]
        wanted = {} if tasks[0].wanted is None else {"wanted": [task.wanted or 0 for task in tasks]}
        title = f"{entry.loader}: tasks" + f" ({len(tasks)} of {len(entry.tasks)})" * (len(tasks) < len(entry.tasks))
        compare_shares(panel, title, [task.task for task in tasks], {**wanted, "actual": [t.actual for t in tasks]})
    return figure, axes


def _draw_verdicts(axes: Any, verdicts: Mapping[str, Mapping[str, "Verdict"]]) -> None:
    checks = list(dict.fromkeys(check for of_loader in verdicts.values() for check in of_loader))
    for status, (colour, marker) in _MARKS.items():
        places = [
            (column, checks.index(check))
            for column, of_loader in enumerate(verdicts.values())
            for check, verdict in of_loader.items()
            if verdict.status == status
        ]
        axes.scatter([x for x, _ in places], [y for _, y in places], 70, colour, marker=marker, label=status)
    axes.set_xticks(range(len(verdicts)), list(verdicts), rotation=90 * (len(verdicts) > 3))
    axes.set_yticks(range(len(checks)), checks)
    axes.set(title="Checks", xlim=(-0.5, len(verdicts) - 0.5), ylim=(len(checks) - 0.4, -0.6))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small", handletextpad=0)


def _draw_ranks(axes: Any, entry: "LoaderReport") -> None:
    title = f"{entry.loader}, epoch {entry.epoch}: samples seen"
    if any(counts.repeated is None or counts.overlap is None for counts in entry.ranks):
        return stack(axes, title, "rank", {("seen", BLUE): [counts.seen for counts in entry.ranks]})
    repeated, shared = [c.repeated or 0 for c in entry.ranks], [c.overlap or 0 for c in entry.ranks]
    own = [max(c.seen - again - others, 0) for c, again, others in zip(entry.ranks, repeated, shared, strict=True)]
    colour = RED if "overlap" in entry.checks and entry.checks["overlap"].status == "failed" else CYAN
    stack(axes, title, "rank", {("its own", BLUE): own, ("overlap", colour): shared, ("repeated", ORANGE): repeated})
