"""Draws the README's picture from real runs of the language-model example, and of the same with a stock DataLoader."""

import csv
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

PICTURE = Path(__file__).parent.parent / "docs" / "same-run.png"
PROGRAMS = {
    "lightning_distpart": "lightning_distpart.examples.language_model",
    "Stock Lightning": "benchmarks.stock_language_model",
}
STEPS, KILL_AT, SECONDS = 150, 70, 900
# Each line is thinner than the one before, so that lines which lie on top of each other can all be seen.
STYLES = (("#b8cbe3", 5.0), ("#ee9933", 3.0), ("#228833", 1.6), ("#000000", 0.7))


def losses(output: Path) -> dict[int, float]:
    """Return each step's loss. A step that a resumed run took again has the later value."""
    found = {}
    for path in sorted(output.glob("logs/*/metrics.csv")):
        with path.open() as lines:
            found |= {int(row["step"]): float(row["train_loss"]) for row in csv.DictReader(lines) if row["train_loss"]}
    return found


def train(program: str, devices: int, output: Path, kill_at: int | None = None) -> None:
    command = [sys.executable, "-m", program, f"--devices={devices}", f"--steps={STEPS}", f"--output={output}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    deadline = time.monotonic() + SECONDS
    try:
        while process.poll() is None and time.monotonic() < deadline:
            if kill_at is not None and len(losses(output)) >= kill_at:
                return
            time.sleep(0.2)
        if process.returncode != 0:
            raise SystemExit(f"{' '.join(command)} failed, or took over {SECONDS} s.")
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def curves_of(program: str) -> dict[str, np.ndarray]:
    curves = {}
    runs = {"1 device": [1], "2 devices": [2], "4 devices": [4], "killed on 4, resumed on 2": [4, 2]}
    for label, (*killed, last) in runs.items():
        with tempfile.TemporaryDirectory() as folder:
            for devices in killed:
                train(program, devices, Path(folder), KILL_AT)
            train(program, last, Path(folder))
            by_step = losses(Path(folder))
        curves[label] = np.array([by_step[step] for step in range(STEPS)])
    return curves


def draw(results: dict[str, dict[str, np.ndarray]]) -> None:
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (name, curves) in zip(panels, results.items(), strict=True):
        for (label, curve), (colour, width) in zip(curves.items(), STYLES, strict=True):
            axes.plot(curve, color=colour, linewidth=width, label=label)
        spread = np.ptp(list(curves.values()), axis=0).max()
        verdict = f"runs differ by up to {spread:.2g}" if spread else "the runs are identical"
        axes.set(title=f"{name}: {verdict}", xlabel="optimiser step", xlim=(0, STEPS))
        axes.spines[["top", "right"]].set_visible(False)
        print(axes.get_title())
    panels[0].set(ylabel="training loss", ylim=(2.2, 3.8))
    panels[0].legend(frameon=False)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    draw({name: curves_of(program) for name, program in PROGRAMS.items()})
