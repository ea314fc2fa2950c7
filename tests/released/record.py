"""Writes the fixtures of a release: ``python -m tests.released.record FOLDER``, with that release imported.

It is for pinning a new release beside the old ones. A folder that exists is never written again.
"""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401 (one thread, and loopback)
from tests.ranks import run_ranks
from tests.released import cases


def runs_on(ranks, workers, run, names):
    """Return the digests of each case, by its name and mode."""
    results = run_ranks(ranks, lambda rank: {name: run(name, workers) for name in names}, timeout=200)
    return {
        f"{name}, {mode}": " ".join(cases.digests([result[name][mode] for result in results]).values())
        for name in names
        for mode in results[0][name]
    }


def saved_state(name, workers):
    state = run_ranks(2, lambda rank: cases.state_in_second_epoch(name, workers))[0]
    runs = run_ranks(2, lambda rank: cases.continuation(name, workers, state))
    return {"workers": workers, "state": state, **cases.digests(runs, ("ids", "draws"))}


def write_lines(path, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    folder.mkdir(parents=True)
    for file, run, names in (
        ("loaders.json", cases.run_source, cases.SOURCES),
        ("trainers.json", cases.run_trainer, cases.IN_A_TRAINER),
    ):
        write_lines(folder / file, {f"{r} ranks, {w} workers": runs_on(r, w, run, names) for r, w in cases.LAYOUTS})
    states = {f"{name}, {workers} workers": saved_state(name, workers) for name in cases.SOURCES for workers in (0, 2)}
    write_lines(folder / "states.json", states)
    for number, name in enumerate(cases.IN_A_TRAINER):
        path = str(folder / f"trainer-{number}.ckpt")
        run_ranks(2, lambda rank, name=name, path=path: cases.run_trainer(name, 0, keep=path))
    loaders = {name: cases.make_loader(name, 0) for name in cases.SOURCES}
    for loader in loaders.values():
        list(loader)
    (folder / "loaders.pickle").write_bytes(pickle.dumps(loaders, protocol=2))
    (folder / "sources.pickle").write_bytes(pickle.dumps({name: make() for name, make in cases.SOURCES.items()}))


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(target)
