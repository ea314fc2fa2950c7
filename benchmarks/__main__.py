"""Runs each case beside its peers."""

import argparse
import importlib
import logging
from functools import partial

import torch

from benchmarks import page
from benchmarks.measure import Row, Run, in_a_fork

TOPICS = (
    "indices",
    "loading",
    "resume",
    "training",
    "virtual",
    "skipping",
    "audit",
    "failures",
    "streams",
    "shards",
    "mixing",
    "packing",
    "scatter",
    "graphs",
)
ONE_SIZE = ("virtual", "skipping", "failures")  # what they add to a step does not depend on the number of steps


def rows_of(topic: str, run: Run) -> list[Row]:
    return list(importlib.import_module(f"benchmarks.{topic}").rows(run))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="topic", help=f"any of {', '.join(TOPICS)}; all by default")
    parser.add_argument("--large", action="store_true", help="also run at ten times the size")
    parser.add_argument("--pyg-python", metavar="PATH", help="an interpreter that has pyg-lib, for the graphs' peer")
    options = parser.parse_args()
    if unknown := set(options.topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(sorted(unknown))}. Choose from {', '.join(TOPICS)}.")
    runs = [Run(scale, options.pyg_python) for scale in ((1, 10) if options.large else (1,))]
    torch.set_num_threads(1)
    importlib.import_module("lightning_distpart")  # once, for all the forks
    logging.getLogger("lightning_distpart").setLevel(logging.ERROR)
    print(setting := page.setting(options.pyg_python), end="\n\n", flush=True)
    results = {}
    for topic in options.topics or TOPICS:
        own_runs = runs[:1] if topic in ONE_SIZE else runs
        results[topic] = list(zip(*(in_a_fork(partial(rows_of, topic, run)) for run in own_runs), strict=True))
        print(page.section(topic, results[topic], with_floors=True), flush=True)
    if not options.topics and not options.large:
        page.write(setting, results)


if __name__ == "__main__":
    main()
