"""Prints the table in docs/performance.md."""

import argparse
import importlib
import logging
import platform
from importlib.metadata import version

import torch

TOPICS = ("indexed", "resume", "audit", "streams", "mixing", "scatter")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="topic", help=f"any of {', '.join(TOPICS)}; all by default")
    topics = parser.parse_args().topics or TOPICS
    if unknown := set(topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(sorted(unknown))}. Choose from {', '.join(TOPICS)}.")
    torch.set_num_threads(1)
    logging.getLogger("lightning_distpart").setLevel(logging.ERROR)
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "numpy"))
    print(f"Python {platform.python_version()}, {packages}\n")
    print("| Case | Ours | Peer | Result |\n|---|---|---|---|")
    for topic in topics:
        for row in importlib.import_module(f"benchmarks.{topic}").rows():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
