"""The audit's report as a picture: a panel of verdicts, then panels of each loader's ranks and tasks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from lightning_distpart.audit.results import LoaderReport, Verdict
from lightning_distpart.display import (
    BLUE,
    CYAN,
    GREEN,
    GREY,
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
_SHARED = {"passed": ("by design", CYAN), "not checked": ("shared", GREY)}


def plot_report(verdicts: Mapping[str, Mapping[str, Verdict]], last_passes: list[LoaderReport]) -> Plot:
    with_tasks = [entry for entry in last_passes if entry.tasks]
    figure, axes = panels(1 + len(last_passes) + len(with_tasks))
    unused = iter(axes)
    _draw_verdicts(next(unused), verdicts)
    for entry in last_passes:
        _draw_ranks(next(unused), entry)
    for entry in with_tasks:
        wanted = {task.task: task.wanted for task in entry.tasks if task.wanted is not None}
        actual = {task.task: task.actual for task in entry.tasks}
        compare_shares(next(unused), f"{entry.loader}: tasks", {"wanted": wanted, "actual": actual})
    return figure, axes


def _draw_verdicts(axes: "Axes", verdicts: Mapping[str, Mapping[str, Verdict]]) -> None:
    places = defaultdict(list)
    for loader, of_loader in verdicts.items():
        for check, verdict in of_loader.items():
            places[verdict.status].append((loader, check))
    for status, marks in places.items():
        colour, marker = _MARKS[status]
        loaders, checks = zip(*marks, strict=True)
        axes.scatter(loaders, checks, s=70, c=colour, marker=marker, label=status)
    axes.set(title="Checks", xmargin=0.3)
    axes.tick_params("x", labelrotation=45)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _draw_ranks(axes: "Axes", entry: LoaderReport) -> None:
    # A count that could not be taken becomes NaN.
    seen, repeated, shared = np.array([(rank.seen, rank.repeated, rank.overlap) for rank in entry.ranks], float).T
    own = (seen - repeated - shared).clip(min=0)
    layers = {("seen", BLUE): seen}
    if not np.isnan(own).any():
        cause = _SHARED.get(entry.overlap_status, ("overlap", RED))
        layers = {("its own", BLUE): own, cause: shared, ("repeated", ORANGE): repeated}
    stack(axes, f"{entry.loader}, epoch {entry.epoch}: samples seen", "rank", layers)
