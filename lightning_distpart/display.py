"""Tables as text and HTML, and figures. The audit's report and `preview` both show themselves through these."""

import html
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # matplotlib is an optional dependency
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Table = list[Sequence[object]]
"""A header, then rows. None is shown as a dash."""
Plot = tuple["Figure", list["Axes"]]

BLUE = "#4477aa"
ORANGE = "#eeaa44"
RED = "#cc3311"
GREEN = "#228833"
CYAN = "#66ccee"
GREY = "#bbbbbb"
MOST_GROUPS = 20


class Tabular(ABC):
    """Prints as tables with notes beneath, and renders so in a notebook."""

    @abstractmethod
    def _tables(self) -> list[Table]: ...

    @abstractmethod
    def _notes(self) -> list[str]: ...

    def __repr__(self) -> str:
        return "\n\n".join([*map(_text_table, self._cells()), *self._notes()])

    def _repr_html_(self) -> str:
        return "".join(map(_html_table, self._cells())) + _html_elements("p", self._notes())

    def _cells(self) -> list[list[list[str]]]:
        """Return the tables that have rows, as text."""
        tables = [table for table in self._tables() if table[1:]]
        return [[["-" if cell is None else str(cell) for cell in row] for row in table] for table in tables]


def percent(share: float | None) -> str | None:
    if share is None:
        return None
    return f"{100 * share:.2g}%" if 0 < share < 0.001 else f"{share:.1%}"


def _text_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _html_table(rows: list[list[str]]) -> str:
    lines = (f"<tr>{_html_elements('td' if number else 'th', row)}</tr>" for number, row in enumerate(rows))
    return f"<table>{''.join(lines)}</table>"


def _html_elements(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def panels(count: int) -> Plot:
    """Return a pyplot figure and its axes."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib, which the 'plot' extra installs: pip install matplotlib") from error
    rows = math.ceil(count / 3)
    columns = math.ceil(count / rows)
    figure = pyplot.figure(figsize=(4.4 * columns, 3.4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def stack(axes: "Axes", title: str, unit: str, layers: Mapping[tuple[str, str], Any]) -> None:
    """Draw a column for each rank or epoch. ``layers`` maps a label and a colour to their heights."""
    base: Any = 0
    for (label, colour), heights in layers.items():
        axes.bar(range(len(heights)), heights, bottom=base, color=colour, label=label)
        base = np.add(base, heights)
    axes.set(title=title, xlabel=unit, ylim=(0, 1.25 * base.max(initial=1)))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    _add_legend(axes)


def compare_shares(axes: "Axes", title: str, shares: Mapping[str, Mapping[Any, float]]) -> None:
    """Draw two labelled shares of each class or task: one to compare with, which may be empty, and the drawn one."""
    _, drawn = shares.values()
    names = list(drawn)[:MOST_GROUPS]
    if len(names) < len(drawn):
        title += f" ({len(names)} of {len(drawn)})"
    places = range(len(names))
    # A negative width puts a bar to the left of its place.
    for (label, values), colour, width in zip(shares.items(), (GREY, BLUE), (-0.4, 0.4), strict=True):
        if values:
            axes.bar(places, [values.get(name, 0) for name in names], width, align="edge", color=colour, label=label)
    axes.set_xticks(places, [f"{name!s:.24}" for name in names], rotation=45, ha="right", parse_math=False)
    axes.set(title=title, ymargin=0.25)  # room for the legend
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    _add_legend(axes)


def _add_legend(axes: "Axes") -> None:
    axes.legend(loc="upper center", ncols=3, frameon=False, fontsize="small", columnspacing=1, handlelength=1)
