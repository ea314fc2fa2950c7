"""The tables of docs/performance.md."""

import os
import platform
import re
import subprocess
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.measure import Row, megabytes

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
BEGIN, END = "<!-- make bench writes from here -->\n", "<!-- to here -->\n"
PACKAGES = ("torch", "lightning", "numpy", "accelerate", "datasets", "grain", "pytorch-ignite", "torchdata", "zephon")
Results = list[tuple[Row, ...]]
"""Each case at each scale."""


def setting(pyg_python: str | None) -> str:
    installed = {package.name.lower(): package.version for package in distributions()}
    versions = [f"{name} {installed.get(name, 'missing')}" for name in PACKAGES]
    if pyg_python:
        program = "import pyg_lib, torch; print('pyg-lib', pyg_lib.__version__, 'on torch', torch.__version__)"
        versions.append(subprocess.check_output([pyg_python, "-c", program], text=True).strip())
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()}) with "
        f"{megabytes('MemTotal', 'meminfo') / 1e3:.0f} GB, and Python {platform.python_version()},\n"
        f"{', '.join(versions)}."
    )


def section(topic: str, results: Results, *, with_floors: bool = False) -> str:
    """The floors are the project's own aims, so they are printed and stay out of the manual."""
    header = ["Case", "Peer", "Ours / peer", "Result", "At 10x the size", "Result"][: 2 + 2 * len(results[0])]
    lines = [header, ["---"] * len(header)]
    for rows in results:
        lines.append([rows[0].case, rows[0].peer])
        for row in rows:
            result = f"{row.result} (misses {row.floor})" if row.missed and with_floors else row.result
            lines[-1] += [" / ".join(filter(None, (row.ours, row.theirs))), result]
    return f"## {topic.capitalize()}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write(setting: str, results: dict[str, Results], page: Path = PAGE) -> None:
    before, _, after = re.split(f"{BEGIN}|{END}", page.read_text(encoding="utf-8"))
    parts = [setting + "\n", *(section(topic, rows) for topic, rows in results.items())]
    page.write_text(before + BEGIN + "\n" + "\n".join(parts) + "\n" + END + after, encoding="utf-8")
